"""Episodes' summaries of observations and actions. A later one for the same episode replaces the earlier."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.model.summaries import layout_key
from metrana.store.databases.bulk import as_columns, copy_rows, insert_rows, replacing
from metrana.store.names import Names, pick
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import ENTRY_WEIGHT, WEIGHT_BYTES, Arrays, Entry, Records
from metrana.store.records.parts import table_part
from metrana.store.tables import summaries, summary_layouts

_PLACE = ("episode", "rl_step", "timestamp", "whole", "finite")
_STAYS_SAMPLED = f"{replacing('sampled')} WHERE excluded.sampled > {summary_layouts.name}.sampled"


class SummaryBlock(NamedTuple):
    """Summaries of one layout and one type of float."""

    layout: str  # as JSON
    sampled: bool
    environments: Sequence[str]  # one for each summary
    place: Ints  # a row for each of `_PLACE`
    values: np.ndarray

    @property
    def weight(self) -> int:
        return ENTRY_WEIGHT + 2 * len(self.values) + self.values.nbytes // WEIGHT_BYTES

    def take(self, at: Ints) -> "SummaryBlock":
        return SummaryBlock(*self[:2], pick(self.environments, at), self.place[:, at], self.values[at])


class Summaries(Records):
    """An entry ends with a `SummaryBlock`."""

    name = "summaries"
    parts = (
        table_part("summary_layouts", summary_layouts, "layout sampled description"),
        table_part(name, summaries, " ".join(["layout", *_PLACE, "data"]), rows_per_batch=1000),
    )
    id_columns = (summaries.c.environment_id,)

    def __init__(self, blocks: Iterable[SummaryBlock]) -> None:
        self.blocks = [block for block in blocks if len(block.values)]

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        alike: dict[tuple[str, int], list[SummaryBlock]] = defaultdict(list)
        for *_, block in entries:
            alike[block.layout, block.values.itemsize].append(block)
        return cls(map(_joined, alike.values()))

    @property
    def changes(self) -> int:
        return sum(len(block.values) for block in self.blocks)

    @property
    def weight(self) -> int:
        return sum(block.weight for block in self.blocks)

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return Summaries(block.take(np.flatnonzero((block.place[1] > rl_step) == after)) for block in self.blocks)

    def encode(self) -> tuple[Any, Arrays]:
        return [block[:3] for block in self.blocks], [array for block in self.blocks for array in block[3:]]

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(SummaryBlock._make([*named, *arrays[2 * at : 2 * at + 2]]) for at, named in enumerate(fields))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        for block in self.blocks:
            key = context.run_id, layout_key(block.layout)
            _store_layouts(connection, [(*key, int(block.sampled), block.layout)])
            ids = context.ids.environment_ids(connection, block.environments, create=True)
            # Of one episode's summaries the last is taken. The order of the key is the quickest to insert.
            order = np.lexsort((block.place[0], ids))
            order = order[np.append((np.diff(ids[order]) != 0) | (np.diff(block.place[0, order]) != 0), True)]
            values = block.values[order].astype(block.values.dtype.newbyteorder(">"))
            columns = {
                "run_id": [key[0]] * len(order),
                "layout": [key[1]] * len(order),
                "environment_id": ids[order].tolist(),
                **dict(zip(_PLACE, block.place[:, order].tolist(), strict=True)),
                "data": [row.tobytes() for row in values],
            }
            keeps_whole = f"{replacing(*_PLACE[1:], 'data')} WHERE excluded.whole >= {summaries.name}.whole"
            copy_rows(connection, summaries, columns, keeps_whole)

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        later = summaries.c.run_id == run_id, summaries.c.rl_step > rl_step
        return bool(connection.scalar(sa.select(sa.exists().where(*later))))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        connection, c, sibling_id = context.connection, summaries.c, context.sibling.run_id
        later = c.run_id == context.run_id, c.rl_step > context.rl_step
        if not (ids := list(connection.scalars(sa.select(c.environment_id).where(*later).distinct()))):
            return
        of_run, of_layout = summary_layouts.c.run_id == context.run_id, c.layout == summary_layouts.c.layout
        moving = connection.execute(sa.select(summary_layouts).where(of_run, sa.exists().where(of_layout, *later)))
        _store_layouts(connection, [(sibling_id, *row[1:]) for row in moving])
        in_sibling = context.sibling_environment_column(c.environment_id, ids)
        connection.execute(sa.update(summaries).where(*later).values(run_id=sibling_id, environment_id=in_sibling))
        unused = ~sa.exists().where(c.run_id == context.run_id, of_layout)
        connection.execute(sa.delete(summary_layouts).where(of_run, unused))


def _joined(blocks: list[SummaryBlock]) -> SummaryBlock:
    return SummaryBlock(
        blocks[0].layout,
        any(block.sampled for block in blocks),
        [name for block in blocks for name in block.environments],
        np.concatenate([block.place for block in blocks], axis=1),
        np.concatenate([block.values for block in blocks]),
    )


def _store_layouts(connection: sa.Connection, rows: Sequence[Sequence[object]]) -> None:
    insert_rows(connection, summary_layouts, as_columns(summary_layouts.c.keys(), rows), _STAYS_SAMPLED)
