"""The episodes of one run and one series, read from a snapshot into arrays."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.explain.columns import columns_of, label_columns
from metrana.explain.facts import Span
from metrana.explain.stats.population import Column, Floats, Ints, Mask, Population
from metrana.explain.step_summaries import step_summaries
from metrana.model.errors import Advice, MetranaWarning, NoMatchingSeriesWarning, QueryValueError
from metrana.model.series import Scale
from metrana.read import arguments
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.conditions import ENV_ID
from metrana.read.episode_arrays import ListedEpisodes, environment_names, listed_episodes
from metrana.read.frames import dtypes, episode_columns
from metrana.read.scope import Scope
from metrana.read.selections import AttributeFilter
from metrana.read.selectors import Selector, SeriesSummary, SummaryFunction
from metrana.read.sql import episodes, table
from metrana.read.sql.attributes import EnvironmentAttributes
from metrana.read.sql.episode_rows import EpisodeRows
from metrana.read.timeline import RLStepRange
from metrana.store.databases.bulk import read_columns
from metrana.store.episodes.episode_values import EpisodeValues
from metrana.store.episodes.spans import pair_keys
from metrana.store.public_tables import episode_counts
from metrana.store.runs.rows import latest_rl_step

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
        self._filter_warnings: dict[str, MetranaWarning] = {}
        self.since = 0  # the RL step from which it has episodes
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

    @property
    def identity(self) -> Hashable:
        """What it reads, whichever words asked for that."""
        return (
            tuple(one.id for one in self.streams),
            self.function,
            None if self.filter is None else self.filter.render(),
        )

    @cached_property
    def _episodes(self) -> ListedEpisodes:
        ended_in = RLStepRange(self.since, None) if self.since else None
        if self.filter is None:
            return listed_episodes(EpisodeRows(self.scope, self.run, completed=True, ended_in=ended_in))
        request, scope = table.Request(self.filter), replace(self.scope, warnings=self._filter_warnings)
        built = episodes.build(
            scope, self.run, None, None, request, completed=True, ended_in=ended_in, extra=["ended_at"]
        )
        self.scope.warnings.update(self._filter_warnings)
        c = built.page.order_by(None).subquery().c
        passing = sa.select(*(c[name] for name in ListedEpisodes._fields)).where(c.ended_at.is_not(None))
        return ListedEpisodes(*read_columns(self.scope.connection, passing))

    @cached_property
    def counts(self) -> tuple[Ints, Ints]:
        """The RL steps in which episodes ended, and how many."""
        return np.unique(self._episodes.ended_at, return_counts=True)

    def newest(self, fewest_episodes: int, fewest_steps: int) -> "Source":
        """Only the episodes of the last RL steps: so many of each at least. It lists few of the others."""
        c = episode_counts.c
        completed = sum(self.scope.values(sa.select(c.completed).where(c.run_id == self.run.id)))
        end = (latest_rl_step(self.scope.connection, self.run.id) or 0) + 1
        # A quarter more than an even pace would take, so that the first try is mostly enough.
        width = max(end * fewest_episodes // max(completed, 1), fewest_steps) * 5 // 4
        while True:
            steps, counts = (newest := self._from(max(end - width, 0))).counts
            wanted = max(int(np.searchsorted(np.cumsum(counts[::-1]), fewest_episodes)) + 1, fewest_steps)
            if wanted < len(steps):
                since = int(steps[-wanted])
                return self._from(since, newest._episodes.take(newest._episodes.ended_at >= since))
            if not newest.since:
                return newest
            width *= 3

    def _from(self, since: int, listed: ListedEpisodes | None = None) -> "Source":
        narrowed = copy(self)
        narrowed.since = since
        for cached in ("counts", "_episodes"):
            vars(narrowed).pop(cached, None)
        if listed is not None:
            narrowed._episodes = listed
        return narrowed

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
        keys, episode, step = self._episodes
        # The episodes may have been listed earlier, and a sample that is kept must carry their warnings too.
        self.scope.warnings.update(self._filter_warnings)
        is_read = np.any([(step >= first) & (step <= last) for first, last in spans], axis=0)
        if fraction < 1:
            is_read &= _in_sample(keys, episode, fraction)
        step, keys, episode = step[is_read], keys[is_read], episode[is_read]
        environment, ids = self._environments(keys)
        order = np.argsort(pair_keys(pair_keys(step, environment), episode))
        step, keys, episode, environment = step[order], keys[order], episode[order], environment[order]

        values, is_logged = self._values(self.streams, self.function, keys, episode)
        if is_finite:
            values = np.where(is_logged, np.isfinite(values), np.nan)
        row, stream = np.nonzero(np.isfinite(values))
        columns = [Column(ENV_ID, environment[row], list(ids), "environment"), *label_columns(self.streams, stream)]
        if with_attributes and len(keys):
            columns += self._attributes(keys, episode, row)
        scaled, unit = _rescaled(values[row, stream])
        left_out = step[np.nonzero(is_logged & ~np.isfinite(values))[0]]
        population = Population(step[row], scaled, columns)
        return Sample(population, values[row, stream], unit, keys[row], episode[row], stream, fraction, left_out, spans)

    def _environments(self, keys: Ints) -> tuple[Ints, list[str]]:
        """Each episode's place among the names, which are sorted."""
        place, distinct = pd.factorize(keys)
        names = environment_names(self.scope, self.run)
        rank, ids = pd.factorize(np.array([names[key] for key in distinct.tolist()], dtype=object), sort=True)
        return rank[place], list(ids)

    def _attributes(self, keys: Ints, episode: Ints, rows: Ints) -> Iterator[Column]:
        """The columns for these rows among the episodes. What never changes is read once for each environment."""
        stored = EnvironmentAttributes(self.scope, [self.run.id])
        paths = [path for path in stored.paths(AttributeFilter()) if path not in stored.fields]
        constant = {path for path in paths if stored.search.is_constant(path)}
        place, distinct = pd.factorize(keys)

        def read(wanted: list[str], keys: Ints, episode: Ints) -> Iterator[tuple[str, dtypes.Column]]:
            return episode_columns.attributes(EpisodeValues(self.scope.connection, keys, episode), stored, wanted)

        of_environments = read([path for path in paths if path in constant], distinct, np.zeros_like(distinct))
        of_episodes = read([path for path in paths if path not in constant], keys, episode)
        for path in paths:
            (_, values), at = (next(of_environments), place[rows]) if path in constant else (next(of_episodes), rows)
            yield from columns_of(path, pd.Series(values, copy=False), at)

    def _values(
        self, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints
    ) -> tuple[Floats, Mask]:
        """For these episodes, a column of each series' value, and whether it has a point at all."""
        if series and series[0].identity.scale is not Scale.EPISODE:
            return step_summaries(self.scope, series, function, keys, episode)
        values = np.full((len(keys), len(series)), np.nan, order="F")
        is_logged = np.zeros(values.shape, dtype=bool, order="F")
        if values.size:
            gatherer = EpisodeValues(self.scope.connection, keys, episode)
            by_id = gatherer.results({one.id: one.column for one in series if one.column})
            for column, one in enumerate(series):
                values[:, column], is_logged[:, column] = by_id[one.id]
        return values, is_logged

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
        values, _ = self._values(series, SummaryFunction.AVG, sample.keys[rows], sample.episode[rows])
        of_stream = sample.stream[rows]
        for metric, by_stream in sorted(serving.items()):
            of_rows = np.full(len(rows), np.nan)
            for place, one in by_stream.items():
                np.copyto(of_rows, values[:, series.index(one)], where=of_stream == place)
            yield metric, of_rows


def _in_sample(keys: Ints, episode: Ints, fraction: float) -> Mask:
    """Keeps runs of an environment's episodes, since the store reads scattered ones no faster than all of them.

    Each environment's runs begin at another point, so that about `fraction` of them are kept at any time.
    """
    stride = max(round(fraction * _CIRCLE / _RUN_LENGTH), 1)
    # A product that overflows still has the right low bits.
    return (keys * _GOLDEN_TURN + episode * stride) & (_CIRCLE - 1) < max(round(fraction * _CIRCLE), 1)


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
