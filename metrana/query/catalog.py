"""Which stored series a selector means."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from metrana.model.errors import Advice, NoMatchingSeriesWarning, QueryValueError, suggest
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.query import arguments, checks
from metrana.query.scope import Scope
from metrana.query.selections import MetricFilter
from metrana.query.selectors import Selector, SeriesQuery, SeriesSummary, SummaryFunction
from metrana.store import tables
from metrana.store.databases.dialects import Expression, among_ids, join_in_order, whole

RL_SCALES = (Scale.ENVIRONMENT_STEP, Scale.EPISODE)
RUN_SCALES = (Scale.ML_STEP,)


class StoredSeries(NamedTuple):
    id: int
    run_id: int
    identity: SeriesIdentity
    episodic: bool
    has_huge: bool
    description: str | None

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.identity.labels)


def stored_series(scope: Scope, *conditions: Expression) -> list[StoredSeries]:
    c = tables.series.c
    columns = (c.id, c.run_id, c.metric, c.scale, c.labels, c.episodic, c.has_huge, c.description)
    found = [
        StoredSeries(id_, run_id, SeriesIdentity.from_row(metric, scale, labels), *rest)
        for id_, run_id, metric, scale, labels, *rest in scope.rows(sa.select(*columns).where(*conditions))
    ]
    return sorted(found, key=lambda series: (series.identity, series.run_id))


def result_keys(selected: Iterable[StoredSeries]) -> dict[int, str]:
    """Each series' name in a result, by id."""
    identities = {series.id: series.identity for series in selected}
    elsewhere = {identity.metric for identity in identities.values() if identity.scale is not Scale.EPISODE}
    return {
        id_: identity.key + ("@EPISODE" if identity.scale is Scale.EPISODE and identity.metric in elsewhere else "")
        for id_, identity in identities.items()
    }


class Catalog:
    """The series of some runs, at the scales that a call reads. `by_episode` refuses non-episodic ones."""

    def __init__(
        self, scope: Scope, run_ids: Sequence[int], scales: Sequence[Scale] = RL_SCALES, *, by_episode: bool = False
    ) -> None:
        self._scope, self._scales, self._by_episode = scope, scales, by_episode
        self._in_runs = among_ids(tables.series.c.run_id, run_ids)
        self._by_metric: dict[str, list[StoredSeries]] = {}

    def everything(self) -> list[StoredSeries]:
        scales = [scale.value for scale in self._scales]
        return stored_series(self._scope, self._in_runs, tables.series.c.scale.in_(scales))

    def match(self, selector: Selector) -> list[StoredSeries]:
        scale = selector.scale or Scale.ML_STEP
        if scale not in self._scales:
            raise _wrong_scale(selector, scale)
        if selector.metric not in self._by_metric:
            named = tables.series.c.metric == selector.metric
            self._by_metric[selector.metric] = stored_series(self._scope, self._in_runs, named)
        namesakes = self._by_metric[selector.metric]
        found = [series for series in namesakes if series.identity.scale is scale and selector._accepts(series.labels)]
        if not found:
            message = f"no series matches {selector._query().render()}.{self._what_exists(selector, scale, namesakes)}"
            self._scope.warn(NoMatchingSeriesWarning, message)
        if self._by_episode and not all(series.episodic for series in found):
            raise QueryValueError(
                f"series {selector.metric!r} is non-episodic (it was logged with episode=None), so it cannot be "
                "read by episode:",
                advice=Advice(
                    "use RLStep or RLStepRange",
                    "use --rl-steps FROM:TO, or --rl-step N (in envs, with --exact).",
                    "go by RL step.",
                ),
            )
        if isinstance(selector, SeriesSummary) and self._is_ambiguous(selector, found):
            raise QueryValueError(
                f"{selector.render()}: {selector.function} needs one series, but this matches several in one "
                f"{'run' if scale is Scale.ML_STEP else 'environment'} ({_some_keys(found)}). "
                "Pin the labels with with_label, or use a function that pools, such as avg or sum."
            )
        return found

    def select(self, series: object) -> list[StoredSeries]:
        """The distinct series that an argument of one or several selectors and metric filters means."""
        found: dict[int, StoredSeries] = {}
        if not (items := checks.listed(series)):
            raise QueryValueError("series is empty: give at least one selector")
        for item in items:
            for query in self._expand(item) if isinstance(item, MetricFilter) else [arguments.series_query(item)]:
                found.update((match.id, match) for match in self.match(query))
        return list(found.values())

    def summaries(self, series_summaries: object) -> list[SeriesSummary]:
        """The distinct summaries that a `series_summaries` argument means."""
        found: list[SeriesSummary] = []
        for item in checks.listed(series_summaries):
            if isinstance(item, MetricFilter):
                found += [query._summary(function) for query in self._expand(item) for function in item.functions]
            else:
                found.append(arguments.summary(item, "series_summaries"))
        return list(dict.fromkeys(found))

    def _expand(self, wanted: MetricFilter) -> list[SeriesQuery]:
        stored = self.everything()
        training = (series.identity[:2] for series in stored if EVALUATION_LABEL not in series.labels)
        found = [SeriesQuery(name).with_scale(at) for name, at in dict.fromkeys(training) if wanted._accepts(name, at)]
        if not found:
            hint = suggest("".join(wanted.prefixes[:1]), (series.identity.metric for series in stored))
            self._scope.warn(NoMatchingSeriesWarning, f"no series matches {wanted!r}.{hint}")
        return found

    def _is_ambiguous(self, summary: SeriesSummary, found: list[StoredSeries]) -> bool:
        if summary.function not in (SummaryFunction.FIRST, SummaryFunction.LAST):
            return False
        if max(Counter(series.run_id for series in found).values(), default=0) < 2:
            return False
        if found[0].identity.scale is Scale.ML_STEP:
            return True
        environments, streams = tables.environments, tables.streams
        of_selector = among_ids(streams.c.series_id, [series.id for series in found])
        shared = (
            sa.select(environments.c.id)
            .select_from(join_in_order(environments, streams, streams.c.environment_id == environments.c.id))
            .where(among_ids(environments.c.run_id, {series.run_id for series in found}), of_selector)
            .group_by(environments.c.id)
            .having(sa.func.count() > whole(1))
        )
        return bool(self._scope.rows(shared.limit(1)))

    def _what_exists(self, selector: Selector, scale: Scale, namesakes: list[StoredSeries]) -> str:
        if not namesakes:
            metrics = self._scope.values(sa.select(tables.series.c.metric).where(self._in_runs).distinct())
            return suggest(selector.metric, metrics) or " Nothing has been logged."
        at_scale = [series for series in namesakes if series.identity.scale is scale]
        if not at_scale:
            scales = sorted({series.identity.scale.value for series in namesakes})
            return f" {selector.metric!r} exists at the scale {' and '.join(scales)}."
        if any(selector.with_evaluation()._accepts(series.labels) for series in at_scale):
            return " It exists as evaluation data: add .with_evaluation()."
        return f" There is {_some_keys(at_scale)}."


def _some_keys(found: list[StoredSeries]) -> str:
    keys = list(dict.fromkeys(series.identity.key for series in found))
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
        advice=Advice("Read it with aggregate_rl_episodes, compare_runs or another fetch_rl_ call."),
    )
