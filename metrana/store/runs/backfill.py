"""Storing a spooled batch in front of the points that a newer writer has stored since, where it fills a gap."""

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import group_starts
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.episode_rows import EpisodeRowWriter
from metrana.store.names import StreamSet
from metrana.store.points import Points, concatenate, first_out_of_order
from metrana.store.records.batch import Batch
from metrana.store.records.contexts import WriteContext, next_generation
from metrana.store.records.kind import DoesNotFitError, write_records
from metrana.store.records.step_points import StepPoints, follows, positions_at
from metrana.store.segments.rows import (
    Flags,
    delete_segments,
    episode_starts,
    read_edges,
    read_segments,
    write_segments,
)
from metrana.store.tables import NO_EPISODE, segments


def backfill(connection: sa.Connection, run_id: int, batch: Batch, new: StreamSet, taken: StreamSet) -> None:
    """Write the batch without replacing or contradicting any point, or raise `DoesNotFitError` and write nothing.

    The `taken` streams have a newer writer, which may be about to append to them, so only a gap will do there.
    """
    context, plans = WriteContext(run_id), []
    if steps := batch.get(StepPoints):
        named = steps.named
        points, first = context.ids.coded(connection, named), group_starts(named.points.stream)
        ahead = follows(positions_at(points, first), context.ids.positions(connection, points.stream[first]))
        for identity, environment in map(named.name_of, named.points.stream[first[ahead]].tolist()):
            if environment in taken.get(identity, ()):
                raise DoesNotFitError("a newer writer has the stream")
        ahead = np.repeat(ahead, np.diff(first, append=len(points.value)))
        late = points.take(~ahead)
        series_ids = late.series_id
        context.memory(EpisodeRowWriter).note_steps(context.ids, late, None)
        plans = [_plan(connection, i, late.take(series_ids == i)) for i in np.unique(series_ids).tolist()]
        batch = Batch(*(records for records in batch if records is not steps), StepPoints(named.take(ahead)))

    write_records(connection, context, batch, new, taken)
    for old_firsts, points, starts_episode in plans:
        delete_segments(connection, old_firsts)
        write_segments(connection, points, starts_episode)
    next_generation(connection, run_id)


def _plan(connection: sa.Connection, series_id: int, late: Points) -> tuple[Points, Points, Flags]:
    """The first points of the segments around the gap, and the points and episode starts that replace them."""
    low, high = int(late.rl_step.min()), int(late.rl_step.max())
    of_environments = among_ids(segments.c.environment_id, np.unique(late.environment_id).tolist())
    parts = [
        read_edges(connection, series_id, of_environments, segments.c.rl_step < low, last=True),
        read_segments(connection, series_id, of_environments, segments.c.rl_step.between(low, high)),
        read_edges(connection, series_id, of_environments, segments.c.rl_step > high, last=False),
    ]
    points = concatenate([*(part.points for part in parts), late])
    starts = np.concatenate([*(part.starts_episode for part in parts), np.ones(len(late.value), dtype=bool)])
    is_late = np.arange(len(starts)) >= len(starts) - len(late.value)
    order = np.lexsort((points.env_step, points.episode, points.stream))
    points, starts, is_late = points.take(order), starts[order], is_late[order]
    first = group_starts(points.stream)
    ends = np.append(first[1:], len(order)) - 1
    gaps_filled = np.count_nonzero(is_late[1:] & ~is_late[:-1]) + is_late[0]
    mixed = 0 < np.count_nonzero(points.episode == NO_EPISODE) < len(order)
    if first_out_of_order(points) or mixed or is_late[ends].any() or gaps_filled != len(first):
        raise DoesNotFitError("a newer writer has logged the same positions")
    old_firsts = concatenate([part.points.take(part.starts_segment) for part in parts])
    return old_firsts, points, episode_starts(points, first, starts[first])
