"""Deleting runs in short transactions.

One deletes on a full disk, and a database logs all that a transaction changes, so a single transaction would need as
much room again as the run has. The first transaction therefore removes only the run's own row, which hides the run,
and lists its id in `deleted_runs`. `purge_deleted_runs` then removes the rest, and takes over after a kill.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate

import sqlalchemy as sa

from metrana.model.errors import MetranaValidationError
from metrana.store import tables
from metrana.store.databases.engine import database_of
from metrana.store.databases.expressions import among_ids
from metrana.store.runs.enrolment import database_millis
from metrana.store.runs.rows import RunRow
from metrana.store.tables import deleted_runs, runs

# Larger transactions are quicker, but need more free disk space, and keep the store's writers waiting for longer.
_ROWS_AT_ONCE = 2000
_BYTES_AT_ONCE = 1 << 20
_OWNERS_AT_ONCE = 500

# A table without a `run_id` belongs to its run through one of these columns. Each is given with where its ids are.
_OWNERS = {
    "sheet_id": tables.result_columns.c.sheet_id,
    "series_id": tables.series.c.id,
    "environment_id": tables.environments.c.id,
}
_LARGE_COLUMNS = ("data", "text", "text_value", "values32", "values64")

_Transaction = Callable[[], AbstractContextManager[sa.Connection]]


def hide_family(connection: sa.Connection, family: list[RunRow], *, force: bool) -> None:
    """The runs must be locked. Their names are free at once, and a writer that is still alive gets an error."""
    heard_since = database_millis(connection) - tables.CRASHED_AFTER_MILLIS
    for member in family:
        if not force and member.status == "running" and member.heartbeat_at >= heard_since:
            raise MetranaValidationError(
                f"the run {member.name!r} is still running. Stop it first, or pass force=True (--force)."
            )
    for member in family:
        connection.execute(sa.insert(deleted_runs).values(run_id=member.id))
        connection.execute(sa.delete(runs).where(runs.c.id == member.id))


def purge_deleted_runs(engine: sa.Engine) -> None:
    """Remove the rows of every hidden run. It may be stopped at any moment, and several processes may be at it."""
    with engine.begin() as connection:
        run_ids = connection.scalars(sa.select(deleted_runs.c.run_id)).all()

    @contextmanager
    def short_transaction() -> Iterator[sa.Connection]:
        with engine.begin() as connection:
            yield connection
        database_of(engine).release_log(engine)

    for run_id in run_ids:
        _purge(short_transaction, run_id)


def delete_at_once(connection: sa.Connection, run: RunRow) -> None:
    """For a run that this very transaction has made."""
    connection.execute(sa.delete(runs).where(runs.c.id == run.id))
    _purge(lambda: nullcontext(connection), run.id)


def _purge(transaction: _Transaction, run_id: int) -> None:
    by_owner: dict[str, list[sa.Table]] = {name: [] for name in (*_OWNERS, "run_id")}
    for table in tables.metadata.tables.values():
        if table not in (runs, deleted_runs, tables.numbers, tables.tokens):
            # The first such column leads the table's key, or an index.
            owner = next(column.name for column in table.c if column.name in by_owner)
            by_owner["run_id" if "run_id" in table.c else owner].append(table)
    for name, ids in _OWNERS.items():
        while owners := _some_owners(transaction, ids, run_id):
            for table in by_owner[name]:
                _delete_in_pieces(transaction, table, among_ids(table.c[name], owners))
            _delete_in_pieces(transaction, ids.table, (ids.table.c.run_id == run_id) & among_ids(ids, owners))
    for table in (*by_owner["run_id"], deleted_runs):
        _delete_in_pieces(transaction, table, table.c.run_id == run_id)


def _some_owners(transaction: _Transaction, ids: sa.Column[int], run_id: int) -> Sequence[int]:
    with transaction() as connection:
        return connection.scalars(sa.select(ids).where(ids.table.c.run_id == run_id).limit(_OWNERS_AT_ONCE)).all()


def _delete_in_pieces(transaction: _Transaction, table: sa.Table, chosen: sa.ColumnElement[bool]) -> None:
    key, large = list(table.primary_key), [table.c[name] for name in _LARGE_COLUMNS if name in table.c]
    while True:
        with transaction() as connection:
            sizes = [sa.func.coalesce(database_of(connection).stored_size(column), 0) for column in large]
            first_rows = sa.select(sum(sizes, sa.literal(0))).select_from(table).where(chosen).order_by(*key)
            if not (row_sizes := connection.scalars(first_rows.limit(_ROWS_AT_ONCE)).all()):
                return
            count = max(sum(total <= _BYTES_AT_ONCE for total in accumulate(row_sizes)), 1)
            keys = sa.select(*key).where(chosen).order_by(*key).limit(count)
            connection.execute(sa.delete(table).where(sa.tuple_(*key).in_(keys.correlate(None))))
