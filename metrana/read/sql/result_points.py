"""The statements behind `frames/result_curves.py`: the points of one EPISODE series, in given ranges of episodes."""

import hashlib
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats, Ints
from metrana.read import extending
from metrana.read.catalog import StoredSeries
from metrana.read.conditions import AttributeTest, Condition, leaves
from metrana.read.selectors import SummaryFunction
from metrana.read.sql import lines, predicates
from metrana.read.sql.aggregate import Plan
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.summaries import Joined, join_episode_summaries, pool_window, single_result_series
from metrana.read.sql.windows import results_of
from metrana.store.databases.bulk import aggregate_for_each, read_columns
from metrana.store.databases.expressions import Expression, fenced, whole
from metrana.store.databases.joins import join_by_keys
from metrana.store.episodes.result_search import ResultSearch
from metrana.store.episodes.value_lists import listed

Grouping = tuple[Ints, list[Hashable]]  # each row's place among the distinct keys, and those in order with None last


class ResultPoints:
    """Reads the points that pass the plan's filter. A range is an environment's id, and its first and last episode."""

    def __init__(self, plan: Plan, series: StoredSeries, episodes: EpisodeRows) -> None:
        self._plan, self._series, self._episodes, self._connection = plan, series, episodes, episodes.scope.connection
        self._varying = [index for index, grouping in enumerate(plan.groupings) if not self._is_constant(grouping)]

    def _is_constant(self, grouping: object) -> bool:
        """Whether all of an environment's episodes are in one group."""
        if isinstance(grouping, Condition) and not all(isinstance(test, AttributeTest) for test in leaves(grouping)):
            return False
        paths = [*predicates.paths_in([grouping]), *lines.grouped_paths([grouping])]
        return all(map(self._plan.attributes.is_constant, paths))

    @property
    def can_pool(self) -> bool:
        """Whether `pooled` may be asked: a range lies in one group, and the filter needs no join."""
        plan = self._plan
        tested = single_result_series(plan.catalog, plan.tested).values()
        sheets = {one.column and one.column.sheet_id for one in (self._series, *tested)}
        is_local = len(tested) == len(plan.tested) and len(sheets) == 1 and not predicates.tests_content([plan.filter])
        return is_local and not self._varying and not plan.huge

    def pooled(self, ranges: Sequence[Ints], functions: Sequence[str]) -> Floats:
        """For each range, a row: its number of points, of those that are not NaN, and these SQL functions of them."""
        rows, points, within, owner, index = self._in_ranges(ranges, np.arange(len(ranges[0])))
        _, passes = self._filtered(rows, points, owner)
        value = points.c.value
        aggregates = [sa.func.count(), sa.func.count(value), *(getattr(sa.func, name)(value) for name in functions)]
        read = partial(aggregate_for_each, self._connection, rows, index, points.select(*within, passes), aggregates)
        if self._plan.filter is not None or self._series.summary:  # whose id means nothing outside this call
            return read()
        # The portal's curve and its heatmap pool the same ranges.
        question = "pooled", self._series.id, tuple(functions), hashlib.sha256(np.concatenate(ranges).data).digest()
        return extending.shared(self._episodes.scope, self._episodes.run, question, read).copy()

    def each(self, ranges: Sequence[Ints], offsets: Ints) -> tuple[Ints, Floats, dict[int, Grouping]]:
        """Each point's episode plus its range's offset, its value, and by index the groupings that are not constant."""
        rows, points, within, owner, offset = self._in_ranges(ranges, offsets)
        joined, passes = self._filtered(points.after(rows, *within), points, owner)
        lookup = self._plan.attributes.as_of(owner, points.c.episode)
        keys = [_nullable(self._plan.group_key(index, lookup, {}, joined.values)[0]) for index in self._varying]
        statement = sa.select(offset + points.c.episode, points.c.value, *keys).select_from(joined.rows).where(passes)
        places, values, *columns = read_columns(self._connection, fenced(statement) if keys else statement)
        return places, values, dict(zip(self._varying, map(_coded, columns), strict=True))

    def constant_groupings(self, environment_ids: Ints) -> dict[int, Grouping]:
        """By index, the other groupings, with a row for each of these environments."""
        plan = self._plan
        if not (indexes := [index for index in range(len(plan.groupings)) if index not in self._varying]):
            return {}
        owner = plan.environments.c.id
        lookup = plan.attributes.as_of(owner, whole(0))
        labels = plan.label_keys(results_of([self._series]))  # type: ignore[arg-type]
        keys = (_nullable(plan.group_key(index, lookup, labels, {})[0]) for index in indexes)
        ids, *columns = read_columns(self._connection, sa.select(owner, *keys))
        at = pd.Index(ids).get_indexer(pd.Index(environment_ids))
        return {index: (codes[at], keys) for index, (codes, keys) in zip(indexes, map(_coded, columns), strict=True)}

    def _in_ranges(
        self, ranges: Sequence[Ints], numbers: Ints
    ) -> tuple[sa.FromClause, ResultSearch, list[Expression], Expression, Expression]:
        """A row for each range; the points; the conditions that join the two; the environment; the range's number."""
        owners, points = self._plan.environments, results_of([self._series])
        key, low, high, number = (table := listed(*ranges, numbers)).c
        within = [points.c.environment_id == owners.c.id, points.c.episode.between(low, high)]
        return join_by_keys(table, owners, {"id": key}), points, within, owners.c.id, number

    def _filtered(self, rows: sa.FromClause, points: ResultSearch, owner: Expression) -> tuple[Joined, Expression]:
        plan, place = self._plan, (owner, points.c.episode)

        def pool(matched: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
            return pool_window(plan.dialect, self._episodes.window, ["environment_id", "episode"])(matched, functions)

        joined = join_episode_summaries(rows, place, plan.tested, plan.catalog, pool, points=(self._series, points))
        return joined, predicates.to_sql(plan.filter, plan.attributes, plan.attributes.as_of(*place), joined.values)


def _nullable(key: Expression) -> Expression:
    """So that `read_columns` takes it, though it may be an integer that is NULL."""
    return (key if isinstance(key.type, sa.Float) else sa.type_coerce(key, sa.Text)).label(None)


def _coded(keys: NDArray[Any]) -> Grouping:
    codes, distinct = pd.factorize(keys, sort=True)
    return np.where(codes < 0, len(distinct), codes), [*distinct.tolist(), None]
