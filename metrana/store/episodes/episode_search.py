"""The episodes table as SQL: from its rows to single episodes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, index_within_groups
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.store import tables
from metrana.store.databases.bulk import read_columns
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.spans import pair_keys


class Facts(NamedTuple):
    """Of one episode."""

    first_rl_step: Expression
    last_rl_step: Expression
    ended_at: Expression  # the RL step of its earliest EPISODE point; NULL if it has none
    length: Expression  # from its lowest env step to its highest, both included; NULL if it has no step


def is_evaluation(series: sa.FromClause) -> Expression:
    """1 or 0. Labels are compact JSON, in which this text can only be a key; LIKE would ignore its case."""
    labels: Expression = series.c.labels
    for before in "{,":
        labels = sa.func.replace(labels, f'{before}"{EVALUATION_LABEL}":', "")
    return sa.case((labels == series.c.labels, whole(0)), else_=whole(1))


def step_streams(left: sa.FromClause | None, environment_id: Expression) -> tuple[sa.FromClause, ...]:
    """A join that holds an environment's streams of steps, and its aliases of streams and series."""
    stream, series = alias_of(tables.streams), alias_of(tables.series)
    joined = stream if left is None else join_in_order(left, stream, stream.c.environment_id == environment_id)
    of_steps = series.c.id == stream.c.series_id, series.c.scale == Scale.ENVIRONMENT_STEP.value
    return join_in_order(joined, series, *of_steps), stream, series


def shift(row: sa.FromClause, episode: Expression) -> Expression:
    """By how many RL steps an episode is later than the first of its row."""
    return ((episode - row.c.episode) // row.c.stride).self_group() * row.c.jump


def last_episode(row: sa.FromClause) -> Expression:
    return row.c.episode + row.c["count"] - whole(1)


def facts_of(dialect: Dialect, row: sa.FromClause, episode: Expression, *, with_length: bool = True) -> Facts:
    """The length takes long to build, and is NULL unless it is wanted."""
    c, later = row.c, shift(row, episode)

    def grown(stored: Expression, name: str) -> Expression:
        joined, stream, series = step_streams(None, c.environment_id)
        in_episode = stream.c.environment_id == c.environment_id, stream.c.last_episode == episode
        latest = sa.select(sa.func.max(stream.c[name])).select_from(joined).correlate_except(stream, series)
        latest = latest.where(*in_episode, is_evaluation(series) == c.evaluation)
        end = dialect.greatest(stored, sa.func.coalesce(latest.scalar_subquery(), stored))
        return sa.case((c.growing == whole(0), stored), else_=end)

    length: Expression = sa.null()
    if with_length:
        steps = grown(c.last_env_step, "last_env_step") - c.first_env_step + whole(1)
        length = sa.case((c.first_step_at >= whole(0), steps))
    return Facts(
        first_rl_step(dialect, row) + later,
        grown(dialect.greatest(c.last_step_at, c.last_result_at) + later, "last_rl_step"),
        sa.case((c.first_result_at >= whole(0), c.first_result_at + later)),
        length,
    )


def first_rl_step(dialect: Dialect, row: sa.FromClause) -> Expression:
    """Of a row's first episode."""
    step, result = row.c.first_step_at, row.c.first_result_at
    return sa.case((step < whole(0), result), (result < whole(0), step), else_=dialect.least(step, result))


def last_stored_rl_step(dialect: Dialect, row: sa.FromClause) -> Expression:
    """Of a row's last episode. One that is growing may reach further."""
    return dialect.greatest(row.c.last_step_at, row.c.last_result_at) + shift(row, last_episode(row))


def each_episode(joined: sa.FromClause, row: sa.FromClause) -> Iterator[tuple[sa.Select[tuple[()]], Expression]]:
    """Statements with no columns yet that, together, have a row for each episode of these rows; and that episode."""
    count, base = row.c["count"], whole(tables.MAX_POSITIONS)
    yield sa.select().select_from(joined).where(count == whole(1)), row.c.episode
    high, low = alias_of(tables.numbers), alias_of(tables.numbers)
    joined = join_in_order(joined, high, count > whole(1), high.c.n <= (count - whole(1)) // base)
    joined = join_in_order(joined, low, low.c.n < sa.case((count > base, count - high.c.n * base), else_=count))
    yield sa.select().select_from(joined).where(low.c.n < base), row.c.episode + high.c.n * base + low.c.n


def read_ends(connection: sa.Connection, sources: Iterable[tuple[sa.Select[Any], sa.FromClause]]) -> list[Ints]:
    """The environment, number and `ended_at` (or NONE) of each episode in some rows, sorted by the first two.

    A source is a statement with no columns yet, and its alias of the table.
    """
    parts = []
    for statement, row in sources:
        c, is_single = row.c, row.c["count"] == whole(1)
        first = statement.add_columns(c.environment_id, c.episode, c.first_result_at)
        # A run of uneven episodes has a row for each, and those need only half of the columns.
        single = read_columns(connection, first.where(is_single))
        parts.append([*single, *[np.ones(len(single[0]), dtype=np.int64)] * 3])
        parts.append(read_columns(connection, first.add_columns(c["count"], c.stride, c.jump).where(~is_single)))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(pair_keys(*columns[:2]), kind="stable")
    environment_id, episode, first_end, count, stride, jump = (column[order] for column in columns)
    if count.sum() == len(count):
        return [environment_id, episode, first_end]
    strides = count // stride
    ends = np.repeat(first_end, strides) + index_within_groups(strides) * np.repeat(jump * (first_end >= 0), strides)
    numbers = np.repeat(episode - (np.cumsum(count) - count), count) + np.arange(count.sum())
    return [np.repeat(environment_id, count), numbers, np.repeat(ends, np.repeat(stride, strides))]


def row_start(environment_id: Expression, evaluation: Expression, episode: Expression, back: int = 0) -> Expression:
    """Where the last row that begins by this episode begins, or the one so many rows before it; else 0."""
    search, row = _last_row(environment_id, evaluation, episode)
    return sa.func.coalesce(search.add_columns(row.c.episode).offset(whole(back)).scalar_subquery(), whole(0))


def ended_at(environment_id: Expression, evaluation: Expression, episode: Expression) -> Expression:
    """As in `Facts`, and NULL too if there is no such episode."""
    search, row = _last_row(environment_id, evaluation, episode)
    has_ended = (row.c.first_result_at >= whole(0)) & (episode <= last_episode(row))
    return search.add_columns(sa.case((has_ended, row.c.first_result_at + shift(row, episode)))).scalar_subquery()


def highest_ended_episode(
    dialect: Dialect, environment_id: Expression, evaluation: int, limit: int, *, by_rl_step: bool
) -> Expression:
    """The highest episode with an EPISODE point at or before `limit`, an RL step or else an episode; NONE if none."""
    row = alias_of(tables.episodes)
    c, end = row.c, whole(limit)
    reached = end
    if by_rl_step:
        strides = dialect.least((end - c.first_result_at) // c.jump, c["count"]) + whole(1)
        reached = sa.case((c.jump > whole(0), c.episode + strides * c.stride - whole(1)), else_=last_episode(row))
    ended = c.first_result_at >= whole(0), (c.first_result_at if by_rl_step else c.episode) <= end
    search = sa.select(dialect.least(last_episode(row), reached)).where(*ended)
    search = search.where(c.environment_id == environment_id, c.evaluation == whole(evaluation))
    search = search.order_by(c.episode.desc()).limit(whole(1)).correlate_except(row)
    return sa.func.coalesce(search.scalar_subquery(), whole(tables.NONE))


def _last_row(environment_id: Expression, evaluation: Expression, episode: Expression) -> tuple[Any, sa.FromClause]:
    row = alias_of(tables.episodes)
    begun = row.c.environment_id == environment_id, row.c.evaluation == evaluation, row.c.episode <= episode
    search = sa.select().select_from(row).where(*begun).order_by(row.c.episode.desc()).limit(whole(1))
    return search.correlate_except(row), row
