"""How far back in a run each batch reached, so that a reader with an earlier answer need read only from there on.

A batch reaches its environment points' RL steps, and the ends of the completed episodes whose results it changes.
A rewind is not listed.
"""

from typing import NamedTuple

import sqlalchemy as sa

from metrana.store.databases.expressions import whole
from metrana.store.tables import batch_reach

_c = batch_reach.c
_OF_RUN = _c.run_id == sa.bindparam("run")
_LATEST = sa.select(sa.func.coalesce(sa.func.max(_c.number), whole(0))).where(_OF_RUN)
_LOWEST = sa.select(sa.func.min(_c.rl_step)).where(_OF_RUN, _c.number > sa.bindparam("after"))
_INSERT = sa.insert(batch_reach).inline()
_RECORD = _INSERT.values(run_id=sa.bindparam("run"), number=_LATEST.scalar_subquery() + whole(1))


class Reach(NamedTuple):
    latest: int  # the number of the run's latest batch; 0 if none is listed, as in a store of an earlier format
    rl_step: int | None  # the lowest that the batches in question reached; None if there were none


def record(connection: sa.Connection, run_id: int, rl_step: int) -> None:
    """The run must be locked."""
    connection.execute(_RECORD, {"run": run_id, "rl_step": rl_step})


def since(connection: sa.Connection, run_id: int, number: int | None) -> Reach:
    """Of the batches after the one with this number. With None, only `latest` is read."""
    latest = connection.execute(_LATEST, {"run": run_id}).scalar_one()
    if number is None or number == latest:
        return Reach(latest, None)
    return Reach(latest, connection.execute(_LOWEST, {"run": run_id, "after": number}).scalar_one())
