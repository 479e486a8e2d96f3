"""The episodes of one run and one series, read from a snapshot into arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.explain.columns import columns_of, label_columns
from metrana.explain.stats.population import Column, Floats, Ints, Population
from metrana.model.errors import Advice, NoMatchingSeriesWarning, QueryValueError
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.query import arguments
from metrana.query.catalog import Catalog, StoredSeries
from metrana.query.conditions import ENV_ID
from metrana.query.frames import dtypes, table_frames
from metrana.query.scope import Scope
from metrana.query.selections import AttributeFilter
from metrana.query.selectors import Selector, SeriesSummary, SummaryFunction
from metrana.query.sql import episodes, pieces, table
from metrana.query.sql.summaries import pool_by
from metrana.query.sql.windows import EACH, EPISODE, Window
from metrana.query.timeline import RLStepRange
from metrana.store.databases.dialects import whole

Span = tuple[int, int]  # RL steps, both included
_PRIME = 1_000_003


@dataclass(frozen=True)
class Sample:
    """A population, with what identifies each of its rows. An episode has a row for each agent."""

    population: Population
    values: Floats  # as stored: the population's are scaled by `1 / unit`, and their extremes drawn in
    unit: float
    keys: Ints  # the environments' keys in the store
    episode: Ints
    stream: Ints  # places in `Source.streams`
    fraction: float  # of the episodes that were read
    non_finite_steps: Ints  # the RL step of each episode that was left out for its NaN or infinite value


class Source:
    def __init__(self, scope: Scope, run: str, series: object, filter: object) -> None:
        self.scope, self.run, self.filter = scope, scope.run(run), arguments.condition(filter)
        given = arguments.selector(series, "series")
        self.selector: Selector = given if given.scale else given.with_scale(Scale.EPISODE)
        self.function = given.function if isinstance(given, SeriesSummary) else SummaryFunction.AVG
        if self.selector.scale is Scale.EPISODE:
            self.selector = self.selector._query()
        elif self.selector.scale is Scale.ML_STEP:
            raise QueryValueError(f"{given.render()} is a run-level series, which has no episodes to tell apart")
        elif not isinstance(given, SeriesSummary):
            raise QueryValueError(f"a series of steps needs a function, for one value an episode: {given.render()}:sum")
        self.streams = self._matching()
        self.is_evaluation = scope.evaluation = EVALUATION_LABEL in self.streams[0].labels

    def _matching(self) -> list[StoredSeries]:
        found = Catalog(self.scope, [self.run.id], by_episode=True).match(self.selector._query())
        if not found:
            said = [one for one in self.scope.warnings.values() if isinstance(one, NoMatchingSeriesWarning)]
            raise NothingToExplainError(f"{said[-1]} An explanation needs a value for each episode.")
        if len({EVALUATION_LABEL in one.labels for one in found}) > 1:
            raise QueryValueError(
                f"{self.selector.render()} matches training and evaluation, which are explained apart.",
                advice=Advice("Use .with_evaluation() for evaluation, and no test of that label for training."),
            )
        return found

    @cached_property
    def _episodes(self) -> sa.Subquery:
        built = episodes.build(self.scope, self.run, None, None, table.Request(self.filter), completed=True)
        return built.page.order_by(None).subquery()

    @cached_property
    def counts(self) -> tuple[Ints, Ints]:
        """The RL steps in which episodes ended, and how many."""
        step = self._episodes.c.last_rl_step
        rows = self.scope.rows(sa.select(step, sa.func.count()).group_by(step).order_by(step))
        steps, counts = (np.array(column, dtype=np.int64) for column in dtypes.transposed(rows, 2))
        return steps, counts

    def read(self, spans: Sequence[Span], most: int) -> Sample:
        """The episodes that ended in these spans, or an even sample of about `most` of them."""
        steps, counts = self.counts
        total = sum(int(counts[(steps >= first) & (steps <= last)].sum()) for first, last in spans)
        fraction = min(most / max(total, 1), 1.0)
        c = self._episodes.c
        wanted = sa.or_(*(c.last_rl_step.between(whole(first), whole(last)) for first, last in spans))
        listed = sa.select(c.last_rl_step, c.environment_key, c.episode, c.environment_id).where(wanted)
        if fraction < 1:
            # A hash, so that the sample is the same on each call and follows neither environment nor time.
            mixed = (c.environment_key * whole(7919) + c.episode % whole(_PRIME) * whole(104_729)) % whole(_PRIME)
            listed = listed.where(mixed * (mixed + whole(12_345)) % whole(_PRIME) < whole(int(fraction * _PRIME)))
        *numbers, names = dtypes.transposed(self.scope.rows(listed), 4)
        step, keys, episode = (np.array(column, dtype=np.int64) for column in numbers)
        environment, ids = pd.factorize(np.array(names, dtype=object), sort=True)
        order = np.lexsort((episode, environment, step))
        step, keys, episode, environment = step[order], keys[order], episode[order], environment[order]

        values, is_logged = self._values(self.streams, self.function, keys, episode)
        row, stream = np.nonzero(np.isfinite(values))
        columns = [Column(ENV_ID, environment[row], list(ids), "environment"), *label_columns(self.streams, stream)]
        for path, stored in self._attributes(spans, ids[environment], episode):
            columns += columns_of(path, stored, row)
        scaled, unit = _tamed(values[row, stream])
        left_out = step[np.nonzero(is_logged & ~np.isfinite(values))[0]]
        population = Population(step[row], scaled, columns)
        return Sample(population, values[row, stream], unit, keys[row], episode[row], stream, fraction, left_out)

    def _attributes(self, spans: Sequence[Span], names: Any, episode: Ints) -> Iterator[tuple[str, pd.Series]]:
        request = table.Request(attributes=AttributeFilter())
        x_range = RLStepRange(min(spans)[0], max(last for _, last in spans))
        built = episodes.build(self.scope, self.run, None, x_range, request, completed=True)
        frame = table_frames.read(self.scope, built)
        index = pd.MultiIndex.from_arrays([frame.iloc[:, 0], frame.iloc[:, 1]])
        place = index.get_indexer(pd.MultiIndex.from_arrays([names, episode]))
        for offset, path in enumerate(built.paths, start=len(built.shown)):
            yield path, frame.iloc[place, offset]

    def _values(
        self, series: Sequence[StoredSeries], function: SummaryFunction, keys: Ints, episode: Ints
    ) -> tuple[Floats, Any]:
        """For these episodes, a column of each series' summary, and whether it has a point at all."""
        values = np.full((len(keys), len(series)), np.nan)
        is_logged = np.zeros(values.shape, dtype=bool)
        if not len(keys) or not series:
            return values, is_logged
        names, dialect = ["series_id", "environment_id", "episode"], self.scope.dialect
        found = pieces.pieces(dialect, series, Window({EPISODE: EACH}), [*names, *pieces.columns_for([function])])
        rows = self.scope.rows(pool_by(dialect, found, names, [function], huge=pieces.any_huge(series)))
        ids, *place, value, _ = dtypes.transposed(rows, 5)
        row = pd.MultiIndex.from_arrays([keys, episode]).get_indexer(pd.MultiIndex.from_arrays(place))
        column = pd.Index([one.id for one in series]).get_indexer(ids)
        cells = row[row >= 0], column[row >= 0]
        values[cells], is_logged[cells] = dtypes.floats(value)[row >= 0], True
        return values, is_logged

    def results(self, sample: Sample, rows: Ints) -> Iterator[tuple[str, Floats]]:
        """The run's other EPISODE series at these rows: each agent's own, or else the whole episode's."""
        own = {one.id for one in self.streams}
        others = [
            one
            for one in Catalog(self.scope, [self.run.id], [Scale.EPISODE]).everything()
            if one.id not in own and one.episodic and (EVALUATION_LABEL in one.labels) == self.is_evaluation
        ]
        serving: dict[str, dict[int, StoredSeries]] = {}
        for one in sorted(others, key=lambda one: len(one.labels)):
            for place, stream in enumerate(self.streams):
                if one.labels.items() <= stream.labels.items():
                    serving.setdefault(one.identity.metric, {})[place] = one
        serving.pop(self.selector.metric, None)
        series = list(dict.fromkeys(one for by_stream in serving.values() for one in by_stream.values()))
        distinct, row = np.unique(np.stack([sample.keys[rows], sample.episode[rows]]), axis=1, return_inverse=True)
        values, _ = self._values(series, SummaryFunction.AVG, *distinct)
        values = np.column_stack([values, np.full(len(values), np.nan)])
        for metric, by_stream in sorted(serving.items()):
            column = [
                series.index(by_stream[place]) if place in by_stream else -1 for place in range(len(self.streams))
            ]
            yield metric, values[row.ravel(), np.array(column)[sample.stream[rows]]]


class NothingToExplainError(QueryValueError):
    """The run has no such series, or none yet."""


def _tamed(values: Floats) -> tuple[Floats, float]:
    """The values in a unit near their size, with wild ones drawn in: one return of 1e30 would hide all else."""
    if not len(values):
        return values, 1.0
    ordered = np.sort(values)
    margin = max(len(values) // 1000, 1) if len(values) >= 100 else 0
    low, high = float(ordered[margin]), float(ordered[-1 - margin])
    if high > low:
        values = np.clip(values, low - 3 * (high - low), high + 3 * (high - low))
    unit = 2.0 ** (math.frexp(float(np.abs(values).max()))[1] - 1)
    return values / unit, unit
