"""Cutting the episodes table back, once a rewind has moved the points."""

from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, index_within_groups
from metrana.store.databases.bulk import in_batches, read_rows
from metrana.store.databases.engine import database_of
from metrana.store.databases.expressions import whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes import spans as s
from metrana.store.episodes.episode_rows import EpisodeRowWriter, by_episode, replace_rows, select_rows
from metrana.store.episodes.episode_search import first_rl_step, is_evaluation, last_stored_rl_step, step_streams
from metrana.store.episodes.value_lists import in_lists
from metrana.store.ids import ids_in_run
from metrana.store.segments.reading import decode, point_rows
from metrana.store.segments.searching import Region
from metrana.store.tables import NONE, environments, episode_counts, episodes

_SEGMENTS_PER_FETCH = 1000  # more would take fewer round trips, and more memory


def rewind_episodes(connection: sa.Connection, run_id: int, rl_step: int) -> None:
    """The sibling's episodes need nothing: its points were written as any others are."""
    dialect, episode_rows = database_of(connection).dialect, EpisodeRowWriter()
    of_run = episodes.c.environment_id.in_(ids_in_run(environments, run_id))
    connection.execute(sa.delete(episodes).where(of_run, first_rl_step(dialect, episodes) > whole(rl_step)))
    reaching = select_rows(episodes).where(
        of_run, (last_stored_rl_step(dialect, episodes) > whole(rl_step)) | (episodes.c.growing == 1)
    )
    old = _read(connection, reaching)

    spans = s.from_rows(old)
    spans[s.RESULTS, spans[s.FIRST_RESULT_AT] > rl_step] = NONE
    for row in (s.LAST_ENV_STEP, s.FIRST_ENV_STEP, s.LAST_STEP_AT, s.FIRST_STEP_AT):
        spans[row, spans[s.FIRST_STEP_AT] > rl_step] = NONE
    episode_rows.note_replaced(*_singly(spans[:, spans[s.LAST_RESULT_AT] > rl_step]))
    # These lose their ends, which the steps that are left then give back.
    cut = spans[s.LAST_STEP_AT] > rl_step
    spans[s.LAST_STEP_AT, cut], spans[s.LAST_ENV_STEP, cut] = spans[s.FIRST_STEP_AT, cut], spans[s.FIRST_ENV_STEP, cut]
    _note_steps_left_behind(connection, episode_rows, *_singly(spans[:, cut]))
    spans[s.GROWING] = 0
    replace_rows(connection, run_id, old, s.to_rows(spans[:, (spans[s.RL_STEPS] != NONE).any(axis=0)]))
    _note_latest_steps(connection, episode_rows, run_id)
    episode_rows.save(connection, run_id)
    _count_again(connection, run_id)


def _read(connection: sa.Connection, statement: sa.Select[Any]) -> Ints:
    rows = np.array(read_rows(connection, statement), dtype=np.int64)
    return by_episode(rows.reshape(-1, len(statement.selected_columns)).T)


def _singly(spans: Ints) -> tuple[Ints, Ints]:
    counts = spans[s.COUNT]
    return np.repeat(spans[s.OWNER], counts), np.repeat(spans[s.EPISODE], counts) + index_within_groups(counts)


def _note_latest_steps(connection: sa.Connection, episode_rows: EpisodeRowWriter, run_id: int) -> None:
    joined, stream, series = step_streams(environments, environments.c.id)
    c = stream.c
    owner = (c.environment_id * whole(2) + is_evaluation(series)).label("owner")
    latest = sa.select(owner, c.last_episode, c.last_env_step, c.last_rl_step).distinct().select_from(joined)
    latest = latest.where(environments.c.run_id == run_id, c.last_episode >= whole(0))
    positions = _read(connection, latest)
    facts = {s.LAST_ENV_STEP: positions[2], s.LAST_STEP_AT: positions[3], s.GROWING: np.ones_like(positions[0])}
    episode_rows.note(s.spans_of(positions[0], positions[1], facts))


def _note_steps_left_behind(
    connection: sa.Connection, episode_rows: EpisodeRowWriter, owner: Ints, episode: Ints
) -> None:
    """Of the series that had gone on to later episodes while another was still in these. Most runs have none."""
    dialect = database_of(connection).dialect
    for named in in_lists(owner // 2, owner % 2, episode):
        environment_id, evaluation, number = named.c
        joined, stream, series = step_streams(named, environment_id)
        further = sa.select(series.c.id, evaluation).distinct().select_from(joined)
        further = further.where(stream.c.last_episode > number, is_evaluation(series) == evaluation)
        for series_id, kind in connection.execute(further).all():
            targets = sa.select(environment_id.label("environment_key"), number.label("episode"))
            region = Region(targets=targets.where(evaluation == whole(kind)).subquery())
            statement = sa.select(point_rows(dialect, [series_id], region, ()))
            for rows in in_batches(connection, statement, _SEGMENTS_PER_FETCH):
                points = decode(rows, dialect.name)
                facts = {s.LAST_ENV_STEP: points.env_step, s.LAST_STEP_AT: points.rl_step}
                episode_rows.note(s.merged(s.spans_of(points.environment_id * 2 + kind, points.episode, facts)))


def _count_again(connection: sa.Connection, run_id: int) -> None:
    row = episodes.alias()
    count, joined = row.c["count"], join_in_order(environments, row, row.c.environment_id == environments.c.id)
    completed = sa.func.sum(sa.case((row.c.first_result_at >= whole(0), count), else_=whole(0)))
    counts = sa.select(whole(run_id), row.c.evaluation, sa.func.sum(count), completed).select_from(joined)
    counts = counts.where(environments.c.run_id == run_id).group_by(row.c.evaluation)
    connection.execute(sa.delete(episode_counts).filter_by(run_id=run_id))
    connection.execute(sa.insert(episode_counts).from_select(list(episode_counts.c), counts))
