"""A run's writers, and the clock that orders them.

Hosts' clocks differ, so whatever decides which of two writers came later is in *store time*: microseconds by the
database's clock, but never before a time that one of the run's writers has used.
"""

import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.store.databases.dialects import Dialect
from metrana.store.databases.engine import database_of
from metrana.store.tables import writers

_UPDATE = sa.update(writers).where(writers.c.id == sa.bindparam("writer_id"))


class WriterRow(NamedTuple):
    id: int
    sequence: int
    diverted_to: int | None
    latest_time: int
    peers: int  # how many writers the run has had, with this one
    clock: int  # the database's time, in microseconds
    store_time: int


def database_millis(connection: sa.Connection) -> int:
    """The clock that heartbeats go by."""
    return int(connection.execute(sa.select(database_of(connection).dialect.now_micros())).scalar_one()) // 1000


def store_time(connection: sa.Connection, run_id: int) -> int:
    return int(connection.scalar(_statements(database_of(connection).dialect)[0], {"run_id": run_id}))


def enrol(connection: sa.Connection, run_id: int, uid: str) -> WriterRow:
    """The writer's row, added if need be. The run must be locked."""
    statement, key = _statements(database_of(connection).dialect)[1], {"run_id": run_id, "uid": uid}
    if (row := connection.execute(statement, key).first()) is None:
        connection.execute(sa.insert(writers), {**key, "sequence": 0, "closed": 0, "latest_time": 0})
        row = connection.execute(statement, key).one()
    return WriterRow._make(row)


def update_writer(connection: sa.Connection, writer: WriterRow, used_time: int, **columns: Any) -> None:
    connection.execute(_UPDATE, {"writer_id": writer.id, "latest_time": max(writer.latest_time, used_time), **columns})


@functools.cache
def _statements(dialect: Dialect) -> tuple[sa.Select[Any], sa.Select[Any]]:
    """Built once, since building them takes longer than running them, and every batch does."""
    peers = writers.alias()
    latest = sa.func.coalesce(sa.func.max(peers.c.latest_time), 0)
    of_run = peers.c.run_id == sa.bindparam("run_id")
    time = sa.select(dialect.greatest(dialect.now_micros(), latest + 1)).where(of_run)
    count = sa.select(sa.func.count()).where(of_run)
    stored = (writers.c[name] for name in WriterRow._fields[:4])
    writer = sa.select(*stored, count.scalar_subquery(), dialect.now_micros(), time.scalar_subquery())
    return time, writer.where(writers.c.run_id == sa.bindparam("run_id"), writers.c.uid == sa.bindparam("uid"))
