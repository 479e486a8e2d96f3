"""Histograms of the run as a whole. As with its points, the one logged last at a step holds."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import as_columns, insert_rows, replacing_older
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import (
    ENTRY_WEIGHT,
    WEIGHT_BYTES,
    Arrays,
    Records,
    Rows,
    decode_with_data,
    encode_with_data,
)
from metrana.store.records.parts import table_part
from metrana.store.tables import histograms

_HIGHEST_STEP = sa.select(sa.func.max(histograms.c.step)).where(
    *(histograms.c[name] == sa.bindparam(name) for name in ("run_id", "metric", "digest"))
)


class HistogramRow(NamedTuple):
    """From `size` on, it is a `model.histograms.Histogram`."""

    metric: str
    step: int | None  # None for the one after the highest, which the store works out, so that no call has to ask it
    labels: str
    rl_step: int | None  # None if a rewind is to go by `step`
    timestamp: int
    logged_at: int
    size: float
    nan: int
    inf: int
    neg_inf: int
    low: float | None
    high: float | None
    mean: float | None
    std: float | None
    data: bytes

    @property
    def weight(self) -> int:
        return 2 * ENTRY_WEIGHT + len(self.data) // WEIGHT_BYTES

    def is_after(self, rl_step: int) -> bool:
        """With no step yet, it follows all that its writer had logged, so it belongs with what a rewind moved."""
        position = self.step if self.rl_step is None else self.rl_step
        return position is None or position > rl_step


class Histograms(Rows[HistogramRow]):
    name = "histograms"
    parts = (table_part(name, histograms, " ".join(histograms.c.keys()[1:]), rows_per_batch=2000),)
    row = staticmethod(HistogramRow)

    @property
    def weight(self) -> int:
        return sum(row.weight for row in self.rows)

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return Histograms(row for row in self.rows if row.is_after(rl_step) == after)

    def encode(self) -> tuple[Any, Arrays]:
        return encode_with_data(self.rows)

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(decode_with_data([HistogramRow(*row) for row in fields], arrays))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        by_series: dict[tuple[str, str], list[HistogramRow]] = {}
        for row in self.rows:
            by_series.setdefault((row.metric, row.labels), []).append(row)
        latest = {}
        for (metric, labels), rows in by_series.items():
            digest = SeriesIdentity.from_row(metric, Scale.ML_STEP, labels).digest
            key, highest = {"run_id": context.run_id, "metric": metric, "digest": digest}, -1
            if any(row.step is None for row in rows) and (stored := connection.scalar(_HIGHEST_STEP, key)) is not None:
                highest = stored
            for row in rows:
                step = min(highest + 1, MAX_POSITION) if row.step is None else row.step
                highest = max(highest, step)
                placed = row._replace(step=step, rl_step=step if row.rl_step is None else row.rl_step)
                latest[digest, step] = (*key.values(), *placed[1:])
        insert_rows(
            connection, histograms, as_columns(histograms.c.keys(), latest.values()), replacing_older(histograms)
        )

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        later = histograms.c.run_id == run_id, histograms.c.rl_step > rl_step
        return bool(connection.scalar(sa.select(sa.exists().where(*later))))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        later = histograms.c.run_id == context.run_id, histograms.c.rl_step > context.rl_step
        context.connection.execute(sa.update(histograms).where(*later).values(run_id=context.sibling.run_id))
