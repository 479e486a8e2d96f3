"""Run-level points, such as a loss. Each is a row, and the one logged last at a step holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Floats, Ints, last_of_each
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import copy_rows, replacing_older
from metrana.store.ids import ids_in_run
from metrana.store.names import Names, identity_from_json, identity_to_json, pick
from metrana.store.points import joined_columns, split_values
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import Arrays, Entry, Records
from metrana.store.segments.rows import note_huge_values
from metrana.store.tables import run_points, series


class RunColumns(NamedTuple):
    series: Ints  # an index into the names
    step: Ints
    rl_step: Ints  # what a rewind goes by
    timestamp: Ints
    logged_at: Ints
    value: Floats

    def take(self, selection: Any) -> "RunColumns":
        return RunColumns(*(column[selection] for column in self))


class RunPoints(Records):
    """An entry holds the bytes of the six columns."""

    name = "run_points"
    id_columns = (run_points.c.series_id,)

    def __init__(self, names: Sequence[SeriesIdentity], columns: RunColumns) -> None:
        used, indexes = np.unique(columns.series, return_inverse=True)
        self.series: tuple[SeriesIdentity, ...] = pick(names, used)
        self.columns = columns._replace(series=indexes)

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        return cls(names.run_series, RunColumns(*joined_columns(entries)))

    @property
    def points(self) -> int:
        return len(self.columns.value)

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return RunPoints(self.series, self.columns.take((self.columns.rl_step > rl_step) == after))

    def encode(self) -> tuple[Any, Arrays]:
        return list(map(identity_to_json, self.series)), self.columns

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(list(map(identity_from_json, fields)), RunColumns(*arrays))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        points = self.columns.take(last_of_each(self.columns.series, self.columns.step))
        series_ids = context.ids.series_ids(connection, self.series, episodic=False)[points.series]
        value, bits = split_values(points.value)
        rows = {"series_id": series_ids, **points._asdict(), "value": value, "bits": bits}
        del rows["series"]
        copy_rows(connection, run_points, rows, replacing_older(run_points))
        note_huge_values(connection, series_ids, points.value)

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        later = run_points.c.series_id.in_(ids_in_run(series, run_id)), run_points.c.rl_step > rl_step
        return bool(connection.scalar(sa.select(sa.exists().where(*later))))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        for row in context.series(Scale.ML_STEP):
            later = (run_points.c.series_id == row.id) & (run_points.c.rl_step > context.rl_step)
            if context.connection.scalar(sa.select(sa.exists().where(later))):
                context.connection.execute(
                    sa.update(run_points).where(later).values(series_id=context.sibling_series_id(row))
                )
