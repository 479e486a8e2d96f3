"""Readings of a job's machine. They are stored, rewound and copied as run-level points.

They travel as a kind of their own because they are not the program's work: they count as none of its points, and a
job that has hung goes on sending them.
"""

from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import insert_rows
from metrana.store.records.contexts import WriteContext
from metrana.store.records.kind import Rows
from metrana.store.records.run_points import RunColumns, RunPoints
from metrana.store.tables import idle_batches


class SystemPoint(NamedTuple):
    metric: str
    labels: str
    step: int  # seconds since the run was created, so that no writer has to ask where another left off
    rl_step: int  # -1 before the writer's first
    timestamp: int
    logged_at: int
    value: float

    @property
    def identity(self) -> SeriesIdentity:
        return SeriesIdentity.from_row(self.metric, Scale.ML_STEP, self.labels)


class SystemPoints(Rows[SystemPoint]):
    name = "system_points"
    row = staticmethod(SystemPoint)

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        numbers: dict[SeriesIdentity, int] = {}
        places = [(numbers.setdefault(row.identity, len(numbers)), *row[2:6]) for row in self.rows]
        values = np.array([row.value for row in self.rows], np.float64)
        columns = RunColumns._make([*np.array(places, np.int64).T.copy(), values])
        RunPoints(list(numbers), columns).write(connection, context)


def count_idle_batch(connection: sa.Connection, run_id: int) -> None:
    """For a batch that held nothing else, which must not pass for a sign of progress."""
    one_more = f"DO UPDATE SET batches = {idle_batches.name}.batches + 1"
    insert_rows(connection, idle_batches, {"run_id": [run_id], "batches": [1]}, one_more)
