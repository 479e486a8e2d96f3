"""Roll-ups: one row for the unstrided segments that an episode has in a block of RL steps.

They only repeat what the segments say, so a change to any segment of a block withdraws the block's roll-ups first.
"""

from collections import Counter

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, distinct, group_sizes, group_starts
from metrana.store.points import SERIES_SHIFT
from metrana.store.segments.cutting import Columns
from metrana.store.tables import BLOCK_RL_STEPS, rollups, segments, series, zones

# A block is worth rolling up when one writer has given it this many segments, and this many for each episode begun.
MIN_SEGMENTS = 256
MIN_SEGMENTS_PER_EPISODE = 4
_LAG_RL_STEPS = 2  # the run's other writers may be this far behind, and would withdraw it again

_Block = tuple[int, int]  # a series' id, and the block's first RL step


class RollupPlanner:
    """Counts one writer's segments by block. Forgetting them costs queries time, and nothing else."""

    def __init__(self) -> None:
        self._segments: Counter[_Block] = Counter()
        self._episodes: Counter[_Block] = Counter()
        self._newest_rl_steps: dict[int, int] = {}
        self._allowance = 0  # segments noted since the last roll-up, which is about how many the next may read

    def note(self, series_groups: Ints, columns: Columns) -> None:
        """Count segments that `cut` made, for each series of their groups."""
        flat = np.flatnonzero((columns["rl_span"] | columns["episode_span"]) == 0)
        leads, rl_steps = columns["environment_id"][flat] >> SERIES_SHIFT, columns["rl_step"][flat]
        order = np.lexsort((rl_steps, leads))
        leads, rl_steps = leads[order], rl_steps[order]
        first = np.union1d(group_starts(leads), group_starts(rl_steps // BLOCK_RL_STEPS))
        if not len(first):
            return
        counts, episodes = (
            group_sizes(first, len(flat)),
            np.add.reduceat(columns["starts_episode"][flat[order]], first),
        )
        members = {group[0]: group for group in series_groups.tolist()}
        blocks = leads[first], rl_steps[first + counts - 1], counts, episodes
        for lead, rl_step, count, begun in zip(*(column.tolist() for column in blocks), strict=True):
            for series_id in members[lead]:
                block = series_id, _block_of(rl_step)
                self._segments[block] += count
                self._allowance += count
                self._episodes[block] += begun
                self._newest_rl_steps[series_id] = max(rl_step, self._newest_rl_steps.get(series_id, 0))

    def roll_up(self, connection: sa.Connection, *, finishing: bool) -> None:
        """Roll up the worthwhile ones among the blocks that this writer has left; when `finishing`, among all.

        The series of a wide run all leave a block at once, so each call does only about as much as has come since.
        """
        allowance, self._allowance = self._allowance, 0
        for block in list(self._segments):
            series_id, first = block
            is_left = self._newest_rl_steps[series_id] >= first + BLOCK_RL_STEPS + _LAG_RL_STEPS
            if finishing or (is_left and allowance > 0):
                count, episodes = self._segments.pop(block), self._episodes.pop(block)
                if count >= max(MIN_SEGMENTS, MIN_SEGMENTS_PER_EPISODE * episodes):
                    _roll_up(connection, block)
                    allowance -= count


def withdraw_rollups(connection: sa.Connection, series_ids: Ints, rl_steps: Ints) -> None:
    """Call it before adding or deleting segments that begin at these places."""
    first, last = _block_of(int(rl_steps.min())), _block_of(int(rl_steps.max())) + BLOCK_RL_STEPS - 1
    # As text, since every batch asks, and building the statement would cost more than running it.
    rolled = connection.exec_driver_sql(
        f"SELECT DISTINCT series_id, rl_step / {BLOCK_RL_STEPS} * {BLOCK_RL_STEPS} FROM {zones.name} "
        f"WHERE series_id IN ({','.join(map(str, distinct(series_ids).tolist()))}) "
        f"AND rl_step BETWEEN {first} AND {last} AND rolled_up = 1"
    )
    if blocks := set(map(tuple, rolled)):
        for block in blocks.intersection(zip(series_ids.tolist(), map(_block_of, rl_steps.tolist()), strict=True)):
            connection.execute(sa.update(zones).where(_in_block(zones, block)).values(rolled_up=0))
            connection.execute(sa.delete(rollups).where(rollups.c.series_id == block[0], rollups.c.block == block[1]))


def _block_of(rl_step: int) -> int:
    return rl_step - rl_step % BLOCK_RL_STEPS


def _in_block(table: sa.Table, block: _Block) -> sa.ColumnElement[bool]:
    series_id, first = block
    return (table.c.series_id == series_id) & table.c.rl_step.between(first, first + BLOCK_RL_STEPS - 1)


def _roll_up(connection: sa.Connection, block: _Block) -> None:
    series_id, first = block
    could_overflow = sa.exists().where(series.c.id == series_id, series.c.has_huge)
    marking = sa.update(zones).where(_in_block(zones, block), zones.c.rolled_up == 0, ~could_overflow)
    if not connection.execute(marking.values(rolled_up=1)).rowcount:
        return
    c = segments.c
    columns = {
        "series_id": sa.literal(series_id, sa.BigInteger),
        "block": sa.literal(first, sa.BigInteger),
        "environment_id": c.environment_id,
        "episode": c.episode,
        "rl_step": sa.func.min(c.rl_step),
        "last_rl_step": sa.func.max(c.rl_step),
        "size": sa.func.sum(c.size),
        "non_finite": sa.func.sum(c.non_finite),
        "total": sa.func.sum(c.total),
        "low": sa.func.min(c.low),
        "high": sa.func.max(c.high),
    }
    pooled = sa.select(*columns.values()).where(_in_block(segments, block), c.rl_span == 0, c.episode_span == 0)
    connection.execute(sa.insert(rollups).from_select(list(columns), pooled.group_by(c.environment_id, c.episode)))
