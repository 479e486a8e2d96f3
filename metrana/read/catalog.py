"""Which stored series a selector means."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

import re2
import sqlalchemy as sa

from metrana.model.errors import Advice, NoMatchingSeriesWarning, QueryValueError, SampledSummariesWarning, suggest
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity, asks_for_system, is_listed
from metrana.model.summaries import ROOTS, SummaryLayout
from metrana.read import arguments, checks
from metrana.read.scope import Scope
from metrana.read.selections import MetricFilter
from metrana.read.selectors import Selector, SeriesQuery, SeriesSummary, SummaryFunction
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, among_ids, whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes.result_search import ResultColumn, series_with_places
from metrana.store.episodes.summary_search import SummaryColumn
from metrana.store.summaries.reading import StoredLayout, read_layouts

_Selector = TypeVar("_Selector", bound=Selector)

RL_SCALES = (Scale.ENVIRONMENT_STEP, Scale.EPISODE)
RUN_SCALES = (Scale.ML_STEP,)


class StoredSeries(NamedTuple):
    id: int
    run_id: int
    identity: SeriesIdentity
    episodic: bool
    has_huge: bool
    description: str | None
    column: ResultColumn | None = None  # of an EPISODE series
    summary: SummaryColumn | None = None  # of a value of episodes' summaries, whose `id` is negative

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.identity.labels)

    @property
    def is_evaluation(self) -> bool:
        return EVALUATION_LABEL in self.labels


def stored_series(scope: Scope, *conditions: Expression) -> list[StoredSeries]:
    return _read_series(scope, _all_series().where(*conditions))


@cache
def _all_series() -> sa.Select[Any]:
    c = tables.series.c
    columns = (c.id, c.run_id, c.metric, c.scale, c.labels, c.episodic, c.has_huge, c.description)
    return series_with_places(*columns)


@lru_cache(maxsize=64)
def _series_among(run_ids: tuple[int, ...], column: str, values: tuple[str, ...]) -> sa.Select[Any]:
    """Nearly every call begins with this statement, which takes longer to build than to run."""
    c = tables.series.c
    return _all_series().where(among_ids(c.run_id, run_ids), sa.or_(*(c[column] == one for one in values)))


def _read_series(scope: Scope, statement: sa.Select[Any]) -> list[StoredSeries]:
    stored = []
    for id_, run_id, metric, scale, labels, *rest, sheet_id, slot in scope.rows(statement):
        column = None if sheet_id is None else ResultColumn(sheet_id, slot)
        stored.append(
            StoredSeries._make((id_, run_id, SeriesIdentity.from_row(metric, scale, labels), *rest, column, None))
        )
    return sorted(stored, key=lambda series: (series.identity, series.run_id))


def _layouts(scope: Scope, run_ids: tuple[int, ...]) -> list[StoredLayout]:
    return scope.once((StoredLayout, run_ids), lambda: read_layouts(scope.connection, run_ids))


def _summary_series(scope: Scope, run_ids: tuple[int, ...], metric: str) -> list[StoredSeries]:
    """The values of summaries that have this name, as series. Only a selector that names them ever sees them."""
    matched = []
    for stored in _layouts(scope, run_ids) if metric.startswith(ROOTS) else ():
        places = _places(stored.layout) if metric.startswith(stored.layout.name) else {}
        if metric in places:
            column = SummaryColumn(stored.run_id, stored.key, places[metric], len(places), scope.dialect)
            ids: dict[SummaryColumn, int] = scope.once(SummaryColumn, dict)
            identity, series_id = stored.layout.identity(metric), ids.setdefault(column, -1 - len(ids))
            # Nothing records whether a summary holds a value so large that a sum could overflow.
            matched.append(StoredSeries(series_id, stored.run_id, identity, True, True, None, None, column))
    return matched


@lru_cache(maxsize=32)
def _places(layout: SummaryLayout) -> dict[str, int]:
    return {metric: place for place, metric in enumerate(layout.metrics())}


def result_keys(selected: Iterable[StoredSeries]) -> dict[int, str]:
    """Each series' name in a result, by id."""
    identities = {series.id: series.identity for series in selected}
    elsewhere = {identity.metric for identity in identities.values() if identity.scale is not Scale.EPISODE}
    return {
        id_: identity.key + ("@EPISODE" if identity.scale is Scale.EPISODE and identity.metric in elsewhere else "")
        for id_, identity in identities.items()
    }


class Catalog:
    """The series of some runs, at the scales that a call reads, and of the kind that it asks for.

    `by_episode` refuses non-episodic series. `ranks_runs` also allows EPISODE series that are named, and scores.
    """

    def __init__(
        self,
        scope: Scope,
        run_ids: Sequence[int],
        scales: Sequence[Scale] = RL_SCALES,
        *,
        by_episode: bool = False,
        ranks_runs: bool = False,
    ) -> None:
        self._scope, self._scales, self._by_episode, self._ranks_runs = scope, scales, by_episode, ranks_runs
        self._readable = (*scales, Scale.EPISODE) if ranks_runs else scales
        self._run_ids = tuple(run_ids)

    def everything(self, *, with_system: bool = False) -> list[StoredSeries]:
        stored, kind = self._at(self._scales, with_system), self._scope.evaluation
        return stored if kind is None else [series for series in stored if series.is_evaluation == kind]

    def match(self, selector: Selector) -> list[StoredSeries]:
        namesakes = self._named(selector.metric)
        scale = selector.scale or self._scale_among(selector, namesakes)
        if scale not in self._readable:
            raise _wrong_scale(selector, scale)
        distinct = {series.identity: series for series in namesakes}  # the runs of a sweep have the same series
        fitting = {key for key, series in distinct.items() if key.scale is scale and self._accepts(selector, series)}
        matched = [series for series in namesakes if series.identity in fitting]
        if not matched:
            self._warn_of_no_match(selector, scale, namesakes)
        elif self._scope.evaluation is None:
            self._scope.kinds_read.update(distinct[key].is_evaluation for key in fitting)
        self._warn_of_sampling(matched)
        if self._by_episode and not all(series.episodic for series in matched):
            raise QueryValueError(
                f"series {selector.metric!r} is non-episodic (it was logged with episode=None), so it cannot be "
                "read by episode:",
                advice=Advice(
                    "use RLStep or RLStepRange",
                    "use --rl-steps FROM:TO, or --rl-step N (in envs, with --exact).",
                    "go by RL step.",
                ),
            )
        if isinstance(selector, SeriesSummary):
            self._check_function(selector, scale, matched)
        return matched

    def select(self, series: object) -> list[StoredSeries]:
        """The distinct series that an argument of one or several selectors, patterns and metric filters means."""
        by_id: dict[int, StoredSeries] = {}
        if not (items := checks.listed(series)):
            raise QueryValueError("series is empty: give at least one selector")
        for item in items:
            is_filter = isinstance(item, MetricFilter)
            for query in self._expand(item) if is_filter else self._spell_out(arguments.series_query(item)):
                by_id.update((match.id, match) for match in self.match(query))
        return list(by_id.values())

    def summaries(self, series_summaries: object, what: str = "series_summaries") -> list[SeriesSummary]:
        """The distinct summaries that an argument of summaries, patterns and metric filters means."""
        summaries: list[SeriesSummary] = []
        for item in checks.listed(series_summaries):
            if isinstance(item, MetricFilter):
                summaries += [query._summary(function) for query in self._expand(item) for function in item.functions]
            else:
                summaries += self._spell_out(arguments.summary(item, what))
        return list(dict.fromkeys(summaries))

    def is_pattern(self, selector: Selector) -> bool:
        """A metric that really has a `*` in its name means itself."""
        return "*" in selector.metric and not self._named(selector.metric)

    def _at(self, scales: Sequence[Scale], with_system: bool) -> list[StoredSeries]:
        stored = self._having("scale", *(scale.value for scale in scales))
        return [series for series in stored if is_listed(series.identity.metric, with_system)]

    def _named(self, metric: str) -> list[StoredSeries]:
        logged = self._having("metric", metric)
        taken = {(series.run_id, series.identity) for series in logged}
        summaries = _summary_series(self._scope, self._run_ids, metric)
        return logged + [series for series in summaries if (series.run_id, series.identity) not in taken]

    def _summary_metrics(self, selector: Selector) -> list[str]:
        """The names of summaries' values that the selector could mean, if it begins as they do."""
        if not selector.metric.startswith(ROOTS) or selector.scale not in (None, Scale.EPISODE):
            return []
        layouts = [stored.layout for stored in _layouts(self._scope, self._run_ids) if Scale.EPISODE in self._readable]
        kind = bool(self._scope.evaluation)
        return [metric for one in layouts if selector._accepts(dict(one.labels), kind) for metric in _places(one)]

    def _warn_of_sampling(self, matched: list[StoredSeries]) -> None:
        if used := {series.summary[:2] for series in matched if series.summary}:
            for stored in _layouts(self._scope, self._run_ids):
                if stored.sampled and stored[:2] in used:
                    self._scope.warn(
                        SampledSummariesWarning,
                        f"only a sample of the episodes has summaries of {stored.layout.name!r}, to save space. "
                        "The others have no value, and pass no comparison.",
                    )

    def _having(self, column: str, *values: str) -> list[StoredSeries]:
        scope = self._scope
        statement = _series_among(self._run_ids, column, values)
        return list(scope.once(statement, lambda: _read_series(scope, statement)))

    def _accepts(self, selector: Selector, series: StoredSeries) -> bool:
        return selector._accepts(series.labels, bool(self._scope.evaluation))

    def _scale_among(self, selector: Selector, namesakes: list[StoredSeries]) -> Scale:
        """The scale of a selector that gives none: the only one that the call can read, else ML_STEP."""
        scales = {series.identity.scale for series in namesakes}.intersection(self._readable)
        if not namesakes and Scale.ML_STEP not in self._readable:
            return Scale.EPISODE  # any will do, to be told that nothing has this name
        if len(scales) > 1 and Scale.ML_STEP not in scales:
            raise _wrong_scale(selector, Scale.ML_STEP)
        return scales.pop() if len(scales) == 1 else Scale.ML_STEP

    def _spell_out(self, selector: _Selector) -> list[_Selector]:
        """The selector, or for a pattern one for each metric that fits it."""
        if not self.is_pattern(selector):
            return [selector]
        pattern = checks.compiled("(?s)" + ".*".join(map(re2.escape, selector.metric.split("*"))))
        fitting = (
            series.identity.metric
            for series in self._at(
                [selector.scale] if selector.scale else self._readable, asks_for_system(selector.metric)
            )
            if pattern.fullmatch(series.identity.metric) and self._accepts(selector, series)
        )
        # So that `action*` does not bring hundreds of values, a pattern must name a component or a statistic.
        is_exact = "[" in selector.metric or not selector.metric.endswith("*")
        summaries = filter(pattern.fullmatch, self._summary_metrics(selector) if is_exact else ())
        return [selector._with(metric=metric) for metric in dict.fromkeys([*fitting, *summaries])] or [selector]

    def _expand(self, wanted: MetricFilter) -> list[SeriesQuery]:
        stored = self.everything(with_system=asks_for_system(*wanted.prefixes, wanted.regex))
        of_kind = (series.identity[:2] for series in stored if series.is_evaluation == bool(self._scope.evaluation))
        queries = [SeriesQuery(name).with_scale(at) for name, at in dict.fromkeys(of_kind) if wanted._accepts(name, at)]
        if not queries:
            hint = suggest("".join(wanted.prefixes[:1]), (series.identity.metric for series in stored))
            self._scope.warn(NoMatchingSeriesWarning, f"no series matches {wanted!r}.{hint}")
        return queries

    def _check_function(self, summary: SeriesSummary, scale: Scale, matched: list[StoredSeries]) -> None:
        if summary._score and not self._ranks_runs:
            raise QueryValueError(
                f"{summary.render()}: {summary._score} is a number for a whole run; here use a function such as avg.",
                advice=Advice("It works in fetch_runs and compare_scores.", "It works in `runs` and `scores`."),
            )
        if summary.function not in (SummaryFunction.FIRST, SummaryFunction.LAST):
            return
        if self._ranks_runs and scale is Scale.EPISODE:
            raise QueryValueError(
                f"{summary.render()}: each environment has its own {summary.function} episode. "
                f"For the mean at the end of a run, write {summary._query().render()}:final"
            )
        if self._is_ambiguous(matched):
            raise QueryValueError(
                f"{summary.render()}: {summary.function} needs one series, but this matches several in one "
                f"{'run' if scale is Scale.ML_STEP else 'environment'} ({_some_keys(matched)}). "
                "Use a function that pools, such as avg or sum, or pin the labels",
                advice=Advice("with with_label.", *['as in NAME(filter=(agent="red")).'] * 2),
            )

    def _is_ambiguous(self, matched: list[StoredSeries]) -> bool:
        if max(Counter(series.run_id for series in matched).values(), default=0) < 2:
            return False
        if matched[0].identity.scale is Scale.ML_STEP or any(series.summary for series in matched):
            return True
        environments, streams = tables.environments, tables.streams
        of_selector = among_ids(streams.c.series_id, [series.id for series in matched])
        shared = (
            sa.select(environments.c.id)
            .select_from(join_in_order(environments, streams, streams.c.environment_id == environments.c.id))
            .where(among_ids(environments.c.run_id, {series.run_id for series in matched}), of_selector)
            .group_by(environments.c.id)
            .having(sa.func.count() > whole(1))
        )
        return bool(self._scope.rows(shared.limit(1)))

    def _warn_of_no_match(self, selector: Selector, scale: Scale, namesakes: list[StoredSeries]) -> None:
        at_scale, advice = [series for series in namesakes if series.identity.scale is scale], None
        if not namesakes:
            c = tables.series.c
            metrics = self._scope.values(sa.select(c.metric).where(among_ids(c.run_id, self._run_ids)).distinct())
            metrics = [metric for metric in metrics if is_listed(metric, asks_for_system(selector.metric))]
            exists = (
                suggest(selector.metric, [*metrics, *self._summary_metrics(selector)]) or " Nothing has been logged."
            )
        elif not at_scale:
            scales = sorted({series.identity.scale.value for series in namesakes})
            exists = f" {selector.metric!r} exists at the scale {' and '.join(scales)}."
        elif any(selector.with_evaluation()._accepts(series.labels) for series in at_scale):
            exists = " It exists as evaluation data:"
            advice = Advice("pass evaluation=True, or add .with_evaluation().", "add --evaluation.", "ask for that.")
        elif self._scope.evaluation and any(selector._accepts(series.labels) for series in at_scale):
            exists = " It exists as training data only."
        else:
            exists = f" There is {_some_keys(at_scale)}."
        self._scope.warn(NoMatchingSeriesWarning, f"no series matches {selector._query().render()}.{exists}", advice)


def _some_keys(matched: list[StoredSeries]) -> str:
    keys = list(dict.fromkeys(series.identity.key for series in matched))
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


def _wrong_scale(selector: Selector, scale: Scale) -> QueryValueError:
    if scale is Scale.ML_STEP:
        as_text = "write NAME(scale=ENV_STEP) or NAME(scale=EPISODE)."
        return QueryValueError(
            f"series {selector.metric!r}: RL series carry the ENVIRONMENT_STEP or EPISODE scale, never the default "
            "ML_STEP;",
            advice=Advice('set one with .with_scale("ENVIRONMENT_STEP") or .with_scale("EPISODE")', as_text, as_text),
        )
    return QueryValueError(
        f"series {selector.metric!r}: run-level reads take ML_STEP series, not {scale}.",
        advice=Advice(
            "Read it with aggregate_rl_episodes, compare_runs or another fetch_rl_ call.", "Read it with `aggregate`."
        ),
    )
