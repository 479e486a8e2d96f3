"""The episodes of one run and one series, read from a snapshot into arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.explain.columns import columns_of, label_columns
from metrana.explain.facts import Span
from metrana.explain.stats.population import Column, Floats, Ints, Mask, Population
from metrana.model.errors import Advice, NoMatchingSeriesWarning, QueryValueError
from metrana.model.series import Scale
from metrana.read import arguments
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import ENV_ID
from metrana.read.frames import dtypes, episode_columns
from metrana.read.scope import Scope
from metrana.read.selections import AttributeFilter
from metrana.read.selectors import Selector, SeriesSummary, SummaryFunction
from metrana.read.sql import episodes, pieces, table
from metrana.read.sql.attributes import EnvironmentAttributes
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.sql.summaries import pool_by
from metrana.read.sql.windows import Window
from metrana.read.timeline import RLStepRange
from metrana.store.databases.expressions import Expression, whole
from metrana.store.episodes.episode_values import EpisodeValues
from metrana.store.episodes.value_lists import in_lists

_BATCH = 20_000  # episodes that are read at a time; more take fewer statements, and more memory
_MOST_RESULTS = 200  # other results that are tested as symptoms, each of which costs a column of the episodes
_RUN_LENGTH = 16  # consecutive episodes of an environment in a sample; longer runs read faster, and are less even
_CIRCLE, _GOLDEN_TURN = 2**24, 10_368_889  # multiples of the golden ratio spread most evenly round a circle


@dataclass(frozen=True)
class Sample:
    """A population, with what identifies each of its rows. An episode has a row for each agent."""

    population: Population
    values: Floats  # as stored: the population's are scaled by `1 / unit`, and their extremes clipped
    unit: float
    keys: Ints  # the environments' keys in the store
    episode: Ints
    stream: Ints  # places in `Source.streams`
    fraction: float  # of the episodes that were read
    non_finite_steps: Ints  # the RL step of each episode that was left out for its NaN or infinite value
    spans: Sequence[Span]  # that were asked for

    @property
    def steps(self) -> Span:
        """The first and last RL step in which any of its episodes ended, with a finite value or not."""
        ends = [
            int(step) for steps in (self.population.step, self.non_finite_steps) for step in (*steps[:1], *steps[-1:])
        ]
        return min(ends, default=0), max(ends, default=0)


class Source:
    def __init__(self, scope: Scope, run: str, series: object, filter: object) -> None:
        self.scope, self.run, self.filter = scope, scope.run(run), arguments.condition(filter)
        given = arguments.selector(series, "series")
        self.selector: Selector = given if given.scale else given.with_scale(Scale.EPISODE)
        self.function = given.function if isinstance(given, SeriesSummary) else SummaryFunction.AVG
        if self.selector.scale is Scale.EPISODE:
            self.selector = self.selector._query()
        elif self.selector.scale is Scale.ML_STEP:
            raise QueryValueError(f"{given.render()} is a run-level series, and this takes a value for each episode")
        elif not isinstance(given, SeriesSummary):
            raise QueryValueError(f"a series of steps needs a function, for one value an episode: {given.render()}:sum")
        self.streams = self._matching()
        self.is_evaluation = scope.evaluation = self.streams[0].is_evaluation
        if self.is_evaluation:
            self.selector = self.selector.with_evaluation()

    @property
    def name(self) -> str:
        """The series as a sentence calls it."""
        metric = self.selector.metric
        name = metric if self.selector.scale is Scale.EPISODE else f"{metric}:{self.function.value}"
        return f"evaluation {name}" if self.is_evaluation else name

    def _matching(self) -> list[StoredSeries]:
        found = Catalog(self.scope, [self.run.id], by_episode=True).match(self.selector._query())
        if not found:
            said = [one for one in self.scope.warnings.values() if isinstance(one, NoMatchingSeriesWarning)]
            raise NothingToExplainError(f"{said[-1]} An explanation needs a value for each episode.")
        if len({one.is_evaluation for one in found}) > 1:
            raise QueryValueError(
                f"{self.selector.render()} matches training and evaluation, which are explained apart.",
                advice=Advice(*["Leave out the test of that label."] * 3),
            )
        return found

    def _episodes(self, x_range: RLStepRange | None = None) -> sa.Subquery:
        if self.filter is None:
            return EpisodeRows(self.scope, self.run, None, x_range, True).select(["ended_at"]).subquery()
        request = table.Request(self.filter)
        built = episodes.build(self.scope, self.run, None, x_range, request, completed=True, extra=["ended_at"])
        return built.page.order_by(None).subquery()

    @cached_property
    def counts(self) -> tuple[Ints, Ints]:
        """The RL steps in which episodes ended, and how many."""
        step = self._episodes().c.ended_at
        rows = self.scope.rows(sa.select(step, sa.func.count()).where(step.is_not(None)).group_by(step).order_by(step))
        steps, counts = (np.array(column, dtype=np.int64) for column in dtypes.transposed(rows, 2))
        return steps, counts

    def rows_in(self, spans: Sequence[Span]) -> int:
        """At most how many rows the episodes that ended in these spans have: one for each agent."""
        steps, counts = self.counts
        return len(self.streams) * sum(int(counts[(steps >= first) & (steps <= last)].sum()) for first, last in spans)

    def read(
        self, spans: Sequence[Span], most: int, *, is_finite: bool = False, with_attributes: bool = True
    ) -> Sample:
        """The episodes that ended in these spans, or an even sample that gives about `most` rows.

        With `is_finite`, each value is replaced by 1 if it is finite and 0 if not.
        """
        fraction = min(most / max(self.rows_in(spans), 1), 1.0)
        x_range = RLStepRange(min(spans)[0], max(last for _, last in spans))
        c = self._episodes(x_range).c
        wanted = sa.or_(*(c.ended_at.between(whole(first), whole(last)) for first, last in spans))
        listed = sa.select(c.ended_at, c.environment_key, c.episode, c.environment_id).where(wanted)
        if fraction < 1:
            listed = listed.where(_in_sample(c.environment_key, c.episode, fraction))
        *numbers, names = dtypes.transposed(self.scope.rows(listed), 4)
        step, keys, episode = (np.array(column, dtype=np.int64) for column in numbers)
        environment, ids = pd.factorize(np.array(names, dtype=object), sort=True)
        order = np.lexsort((episode, environment, step))
        step, keys, episode, environment = step[order], keys[order], episode[order], environment[order]

        values, is_logged = self._values(self.streams, self.function, keys, episode)
        if is_finite:
            values = np.where(is_logged, np.isfinite(values), np.nan)
        row, stream = np.nonzero(np.isfinite(values))
        columns = [Column(ENV_ID, environment[row], list(ids), "environment"), *label_columns(self.streams, stream)]
        for path, stored in self._attributes(keys, episode) if with_attributes else ():
            columns += columns_of(path, stored, row)
        scaled, unit = _rescaled(values[row, stream])
        left_out = step[np.nonzero(is_logged & ~np.isfinite(values))[0]]
        population = Population(step[row], scaled, columns)
        return Sample(population, values[row, stream], unit, keys[row], episode[row], stream, fraction, left_out, spans)

    def _attributes(self, keys: Ints, episode: Ints) -> Iterator[tuple[str, pd.Series]]:
        attributes, episodes = (
            EnvironmentAttributes(self.scope, [self.run.id]),
            EpisodeValues(self.scope.connection, keys, episode),
        )
        paths = [path for path in attributes.paths(AttributeFilter()) if len(keys) and path not in attributes.fields]
        for path, column in episode_columns.attributes(episodes, attributes, paths):
            yield path, pd.Series(column)

    def _values(
        self, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints
    ) -> tuple[Floats, Mask]:
        """For these episodes, a column of each series' value, and whether it has a point at all."""
        values = np.full((len(keys), len(series)), np.nan)
        is_logged = np.zeros(values.shape, dtype=bool)
        for rows in _batches(keys, episode) if series else ():
            if series[0].identity.scale is Scale.EPISODE:
                gatherer = EpisodeValues(self.scope.connection, keys[rows], episode[rows])
                found = gatherer.results({one.id: one.column for one in series if one.column})
                for column, one in enumerate(series):
                    values[rows, column], is_logged[rows, column] = found[one.id]
            else:
                place, columns, summaries = self._summaries(series, function, keys[rows], episode[rows])
                values[rows[place], columns], is_logged[rows[place], columns] = summaries, True
        return values, is_logged

    def _summaries(
        self, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints
    ) -> tuple[Ints, Ints, Floats]:
        """Of series of steps: each summary's place among these episodes and among the series, and its value."""
        names, dialect, parts = ["series_id", "environment_id", "episode"], self.scope.dialect, []
        for listed in in_lists(keys, episode):
            targets = sa.select(listed.c[0].label("environment_key"), listed.c[1].label("episode")).subquery()
            found = pieces.pieces(dialect, series, Window(targets=targets), [*names, *pieces.columns_for([function])])
            parts += self.scope.rows(pool_by(dialect, found, names, [function], huge=pieces.any_huge(series)))
        ids, *place, value, _ = dtypes.transposed(parts, 5)
        row = pd.MultiIndex.from_arrays([keys, episode]).get_indexer(pd.MultiIndex.from_arrays(place))
        return row, pd.Index([one.id for one in series]).get_indexer(ids), dtypes.floats(value)

    def results(
        self, sample: Sample, rows: Ints, wanted: Callable[[str], bool] | None = None
    ) -> Iterator[tuple[str, Floats]]:
        """The run's other EPISODE series at these rows, or those whose names are `wanted`.

        A row gets its agent's value, or else the whole episode's.
        """
        explained = {one.id for one in self.streams}
        others = [
            one
            for one in Catalog(self.scope, [self.run.id], [Scale.EPISODE]).everything()
            if one.id not in explained and one.episodic and (wanted is None or wanted(one.identity.metric))
        ]
        serving: dict[str, dict[int, StoredSeries]] = {}
        for one in sorted(others, key=lambda one: len(one.labels)):
            for place, stream in enumerate(self.streams):
                if one.labels.items() <= stream.labels.items():
                    serving.setdefault(one.identity.metric, {})[place] = one
        serving.pop(self.selector.metric, None)
        first = sorted(serving, key=lambda name: (name != "episode_length", not name.startswith("terms/")))
        serving = {name: serving[name] for name in first[:_MOST_RESULTS]}
        series = list(dict.fromkeys(one for by_stream in serving.values() for one in by_stream.values()))
        distinct, row = np.unique(np.stack([sample.keys[rows], sample.episode[rows]]), axis=1, return_inverse=True)
        values, _ = self._values(series, SummaryFunction.AVG, *distinct)
        values = np.column_stack([values, np.full(len(values), np.nan)])
        for metric, by_stream in sorted(serving.items()):
            column = [
                series.index(by_stream[place]) if place in by_stream else -1 for place in range(len(self.streams))
            ]
            yield metric, values[row.ravel(), np.array(column)[sample.stream[rows]]]


def _in_sample(key: Expression, episode: Expression, fraction: float) -> Expression:
    """Keeps runs of an environment's episodes, since the store reads scattered ones no faster than all of them.

    Each environment's runs begin at another point, so that about `fraction` of them are kept at any time.
    """
    circle, stride = whole(_CIRCLE), whole(max(round(fraction * _CIRCLE / _RUN_LENGTH), 1))
    point = (key % circle * whole(_GOLDEN_TURN) + episode % circle * stride).self_group()
    return point % circle < whole(max(round(fraction * _CIRCLE), 1))


def _batches(keys: Ints, episode: Ints) -> Iterator[Ints]:
    """The rows by environment, some at a time, to bound the memory that reading them takes."""
    order = np.lexsort((episode, keys))
    return (order[first : first + _BATCH] for first in range(0, len(order), _BATCH))


class NothingToExplainError(QueryValueError):
    """The run has no such series, or none yet."""


def _rescaled(values: Floats) -> tuple[Floats, float]:
    """The values in a unit near their size, with extreme ones clipped: one return of 1e30 would hide all else."""
    if not len(values):
        return values, 1.0
    ordered = np.sort(values)
    margin = max(len(values) // 1000, 1) if len(values) >= 100 else 0
    low, high = float(ordered[margin]), float(ordered[-1 - margin])
    if high > low:
        values = np.clip(values, low - 3 * (high - low), high + 3 * (high - low))
    unit = 2.0 ** (math.frexp(float(np.abs(values).max()))[1] - 1)
    return values / unit, unit
