"""Which writer a stream belongs to."""

from collections.abc import Iterable

import sqlalchemy as sa

from metrana.model.series import SeriesIdentity
from metrana.store.databases.bulk import as_columns, in_groups, insert_rows, read_rows, replacing
from metrana.store.runs.rows import next_generation
from metrana.store.tables import claims, writers

StreamName = tuple[SeriesIdentity, str]
Claims = dict[StreamName, dict[int, int]]  # for each stream, when each writer claimed it


def read_claims(connection: sa.Connection, run_id: int, names: Iterable[StreamName]) -> Claims:
    found: Claims = {name: {} for name in names}
    identities = {identity.digest: identity for identity in {identity for identity, _ in found}}
    columns = sa.select(claims.c.digest, claims.c.environment, claims.c.writer_id, claims.c.claimed_at)
    for digests in in_groups(list(identities), 100):
        for environments in in_groups(list({environment for _, environment in found}), 800):
            statement = columns.where(
                claims.c.run_id == run_id, claims.c.digest.in_(digests), claims.c.environment.in_(environments)
            )
            for digest, environment, writer_id, claimed_at in read_rows(connection, statement):
                found.get((identities[digest], environment), {})[writer_id] = claimed_at
    return found


def write_claims(connection: sa.Connection, run_id: int, writer_id: int, earlier: Claims, claimed_at: int) -> None:
    """Take these streams, whatever the clocks of their earlier writers said."""
    digests = {identity: identity.digest for identity in {identity for identity, _ in earlier}}
    rows = [
        (run_id, digests[identity], environment, writer_id, max(claimed_at, max(times.values(), default=0) + 1))
        for (identity, environment), times in earlier.items()
    ]
    insert_rows(connection, claims, as_columns(claims.c.keys(), rows), replacing("claimed_at"))
    others = {other for times in earlier.values() for other in times} - {writer_id}
    if others and others - _closed_writers(connection, run_id):
        next_generation(connection, run_id)


def contested_environments(
    connection: sa.Connection, run_id: int, identity: SeriesIdentity, rivals: sa.ColumnElement[bool]
) -> list[str]:
    """The environments in which one of these writers has claimed the series."""
    statement = sa.select(claims.c.environment).where(
        claims.c.run_id == run_id,
        claims.c.digest == identity.digest,
        claims.c.writer_id.in_(sa.select(writers.c.id).where(rivals)),
    )
    return [environment for (environment,) in read_rows(connection, statement)]


def _closed_writers(connection: sa.Connection, run_id: int) -> set[int]:
    closed = sa.select(writers.c.id).where(writers.c.run_id == run_id, writers.c.closed == 1)
    return {writer_id for (writer_id,) in read_rows(connection, closed)}
