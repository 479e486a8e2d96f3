"""A run's series, environments and streams: from names to ids, and each one's latest position."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import sqlalchemy as sa

from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_SERIES_PER_RUN
from metrana.model.series import SeriesIdentity
from metrana.store.databases.bulk import among, as_columns, in_groups, insert_rows, read_rows, replacing
from metrana.store.records.batch import StreamName
from metrana.store.tables import NO_EPISODE, descriptions, environments, series, streams

Position = tuple[int, int, int]  # episode, env step, RL step

# A stream's code is its series' id and its environment's in one integer, so that all series are cut in one pass.
SERIES_SHIFT = 34
ENVIRONMENT_MASK = 2**SERIES_SHIFT - 1

_POSITION_COLUMNS = ("last_episode", "last_env_step", "last_rl_step")


class SeriesRow(NamedTuple):
    id: int
    episodic: bool


class Catalog:
    """Remembers what it has read and written. Discard it after a rollback, or when the run's generation changes."""

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.series: dict[SeriesIdentity, SeriesRow] = {}
        self.environments: dict[str, int] = {}
        self.codes: dict[StreamName, int] = {}
        self.positions: dict[int, Position] = {}

    def find_series(self, connection: sa.Connection, identities: Iterable[SeriesIdentity]) -> None:
        wanted = {identity.digest: identity for identity in set(identities) if identity not in self.series}
        columns = sa.select(series.c.digest, series.c.id, sa.cast(series.c.episodic, sa.Integer))
        for group in in_groups(list(wanted)):
            found = columns.where(series.c.run_id == self.run_id, series.c.digest.in_(group))
            for digest, series_id, episodic in read_rows(connection, found):
                self.series[wanted[digest]] = SeriesRow(series_id, bool(episodic))

    def find_environments(self, connection: sa.Connection, names: Iterable[str]) -> None:
        columns = sa.select(environments.c.name, environments.c.id).where(environments.c.run_id == self.run_id)
        for group in in_groups(list(set(names).difference(self.environments))):
            self.environments.update(read_rows(connection, columns.where(environments.c.name.in_(group))))

    def find_streams(self, connection: sa.Connection, names: Iterable[StreamName]) -> None:
        """Learn the codes and positions of those that exist."""
        wanted = [name for name in names if name not in self.codes]
        self.find_series(connection, (identity for identity, _ in wanted))
        self.find_environments(connection, (environment for _, environment in wanted))
        codes = self._assign_codes(name for name in wanted if name[0] in self.series and name[1] in self.environments)
        if not codes:
            return
        statement = sa.select(streams).where(
            among(streams.c.environment_id, {code & ENVIRONMENT_MASK for code in codes}),
            among(streams.c.series_id, {code >> SERIES_SHIFT for code in codes}),
        )
        for environment_id, series_id, episode, env_step, rl_step in read_rows(connection, statement):
            if (code := series_id << SERIES_SHIFT | environment_id) in codes:
                self.positions[code] = (episode, env_step, rl_step)

    def position(self, name: StreamName) -> Position | None:
        return self.positions.get(self.codes.get(name, -1))

    def add_series(self, connection: sa.Connection, episodic: dict[SeriesIdentity, bool]) -> None:
        self.find_series(connection, episodic)
        new = [identity for identity in episodic if identity not in self.series]
        if not new:
            return
        of_run = sa.select(descriptions.c.metric, descriptions.c.description).where(
            descriptions.c.run_id == self.run_id
        )
        described = dict(read_rows(connection, of_run))
        names = ["run_id", "digest", "metric", "scale", "labels", "description", "episodic", "has_huge", "rl_span"]
        rows = [
            (
                self.run_id,
                s.digest,
                s.metric,
                s.scale.value,
                s.labels_json,
                described.get(s.metric),
                episodic[s],
                False,
                0,
            )
            for s in new
        ]
        insert_rows(connection, series, as_columns(names, rows))
        self.find_series(connection, new)

    def add_environments(self, connection: sa.Connection, names: Collection[str]) -> None:
        self.find_environments(connection, names)
        new = [name for name in dict.fromkeys(names) if name not in self.environments]
        insert_rows(connection, environments, {"run_id": [self.run_id] * len(new), "name": new})
        self.find_environments(connection, new)

    def add_streams(self, connection: sa.Connection, names: Iterable[StreamName]) -> None:
        """Give codes to streams that `find_streams` did not find. Their series must exist."""
        new = [name for name in names if name not in self.codes]
        self.add_environments(connection, [environment for _, environment in new])
        self._assign_codes(new)

    def move(self, connection: sa.Connection, positions: dict[int, Position]) -> None:
        """Store the streams' new latest positions, and their environments'."""
        self.positions.update(positions)
        rows = [(code & ENVIRONMENT_MASK, code >> SERIES_SHIFT, *position) for code, position in positions.items()]
        columns = as_columns(["environment_id", "series_id", *_POSITION_COLUMNS], rows)
        insert_rows(connection, streams, columns, replacing(*_POSITION_COLUMNS))
        if rows:
            refresh_environments(connection, among(environments.c.id, set(columns["environment_id"])))

    def _assign_codes(self, names: Iterable[StreamName]) -> set[int]:
        codes = {name: self.series[name[0]].id << SERIES_SHIFT | self.environments[name[1]] for name in names}
        self.codes.update(codes)
        return set(codes.values())


def series_digests(connection: sa.Connection, run_id: int) -> list[str]:
    return [digest for (digest,) in read_rows(connection, sa.select(series.c.digest).where(series.c.run_id == run_id))]


class SeriesLimit:
    """Counts the series of a run: those that it had, and those that one writer adds."""

    def __init__(self) -> None:
        self.digests: set[str] = set()

    def admit(self, identity: SeriesIdentity) -> None:
        digest = identity.digest
        if len(self.digests) >= MAX_SERIES_PER_RUN and digest not in self.digests:
            raise MetranaValidationError(
                f"the metric name and labels make a new series, {identity.key!r}, but a run holds at most "
                f"{MAX_SERIES_PER_RUN:,}. Does a name or a label contain a step or an episode?"
            )
        self.digests.add(digest)


def refresh_environments(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Set the environments' `latest_*` from their streams."""
    latest = sa.select(
        sa.func.nullif(sa.func.max(streams.c.last_episode), NO_EPISODE), sa.func.max(streams.c.last_rl_step)
    ).where(streams.c.environment_id == environments.c.id)
    episode, rl_step = (latest.with_only_columns(column).scalar_subquery() for column in latest.selected_columns)
    connection.execute(sa.update(environments).where(which).values(latest_episode=episode, latest_rl_step=rl_step))
