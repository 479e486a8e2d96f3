"""One run, and its peers, read from a snapshot into the arrays that checks take."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.diagnose import signals, summary_reading
from metrana.diagnose.figures import Axis
from metrana.diagnose.run_data import Episodes, Event, Example, ListedChange, NonFinite, RunData
from metrana.diagnose.series import Series
from metrana.explain import run_series
from metrana.explain.calls import WHOLE_RUN, searched
from metrana.explain.measuring import Measurer
from metrana.explain.narrating import Narrator
from metrana.explain.source import Source
from metrana.explain.stats.changes import Search
from metrana.model.errors import QueryValueError, suggest
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.read import listings
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesQuery
from metrana.read.within.non_finite_traces import non_finite_with_traces
from metrana.store.databases.expressions import among_ids
from metrana.store.public_tables import run_points
from metrana.store.records.events import read_events

_MOST_TERMS = 30  # each costs a column of the episodes
_NON_FINITE_READ = 300  # points; the first NaN of a series that comes after so many others is missed
_EVALUATION = f'label({EVALUATION_LABEL}) == "true"'
_OF_PEERS = ("return", "success")


class RunReader:
    """Reads a run in two stages, since a peer's signals matter only if the run turns out to be behind it."""

    def __init__(
        self,
        scope: Scope,
        run: StoredRun,
        given: Mapping[str, str],
        most: int,
        *,
        is_peer: bool,
        evaluation: bool = False,
    ) -> None:
        self._scope, self._run, self._most, self._is_peer = replace(scope, evaluation=evaluation), run, most, is_peer
        stored = Catalog(self._scope, [run.id], (Scale.EPISODE, Scale.ML_STEP)).everything()
        self._run_level = [one for one in stored if one.identity.scale is Scale.ML_STEP]
        results = {one.identity.metric for one in stored if one.identity.scale is Scale.EPISODE and one.episodic}
        metrics = {one.identity.metric for one in self._run_level}
        self._result_roles, self._run_roles = signals.assign(results, given), signals.assign(metrics, given)
        self._terms = sorted(name for name in results if name.startswith(signals.TERMS))[:_MOST_TERMS]
        for role, name in given.items():
            if not is_peer and role not in {*self._result_roles, *self._run_roles}:
                known = sorted(results | metrics)
                raise QueryValueError(
                    f"signals names {name!r}, which the run {run.name!r} lacks.{suggest(name, known)}"
                )

    @property
    def has_episodes(self) -> bool:
        return "return" in self._result_roles

    @cached_property
    def source(self) -> Source | None:
        for name in self._result_roles.get("return", ()):
            return Source(self._scope, self._run.name, SeriesQuery(name).with_scale(Scale.EPISODE), None)
        return None

    @cached_property
    def measurer(self) -> Measurer | None:
        """None if the run has no episodes with a return."""
        if (source := self.source) is None:
            return None
        if self._is_peer:
            return Measurer(source, source.read([WHOLE_RUN], self._most, with_attributes=False))
        return self._search[0]

    @cached_property
    def _search(self) -> tuple[Measurer, Search]:
        assert self.source is not None
        return searched(self.source, self._most)

    def widen(self, most: int) -> None:
        """From now on it reads up to this many episodes. A sample that held them all is kept."""
        if most > self._most and self.sampled < 1:
            self._most = most
            del self.measurer

    @property
    def sampled(self) -> float:
        return self.measurer.sample.fraction if self.measurer else 1.0

    def outline(self) -> RunData:
        """Only its return and its success."""
        return self._data(_OF_PEERS, [])

    def in_full(self, *, defers_terms: bool = False) -> RunData:
        """Built-in checks need most terms only to describe a fault, so those can wait while the snapshot lasts."""
        judged = [name for name in self._terms if signals.stands_for_success(name) or signals.may_set_the_task(name)]
        data = self._data(tuple(signals.ROLES), judged if defers_terms else self._terms)
        if (measurer := self.measurer) and defers_terms:
            deferred = set(self._terms) - set(judged)
            data = replace(data, _other_terms=cache(lambda: dict(self._results(measurer, deferred))))
        layouts = summary_reading.layouts_of(self._scope, self._run)
        if self.measurer and data.episodes:
            observations, actions = (
                summary_reading.read(self._scope, layouts, self.measurer, name) for name in ("observation", "action")
            )
            data = replace(data, observations=observations, actions=actions)
        if self._is_peer:
            return data
        attributes = listings.run_attributes(self._scope, self._run.name, None)
        # Observations first, since within an RL step they tend to hold the cause.
        points = [*summary_reading.non_finite(self._scope, layouts[::-1]), *self._non_finite(data)]
        firsts: dict[str, NonFinite] = {}
        for point in sorted(points, key=lambda one: one.rl_step):
            firsts.setdefault(point.name, point)
        return replace(
            data,
            events=[_told(Event._make(one[:6])) for one in read_events(self._scope.connection, self._run.id)],
            non_finite=list(firsts.values()),
            config={path: value for path, value in attributes.items() if path.startswith("config/")},
            is_live=attributes["sys/status"] == "running",
        )

    def _data(self, roles: Sequence[str], terms: Sequence[str]) -> RunData:
        measurer = self.measurer
        by_result = {role: names for role, names in self._result_roles.items() if role in roles and measurer}
        by_run = {role: names for role, names in self._run_roles.items() if role in roles and role not in by_result}
        wanted = {name for names in by_result.values() for name in names} | set(terms)
        results = dict(self._results(measurer, wanted)) if measurer else {}
        wanted = {name for names in by_run.values() for name in names}
        stored = [
            one for one in self._run_level if one.identity.metric in wanted or not (self._is_peer or _is_idle(one))
        ]
        curves = {curve.name: curve for curve in run_series.read(self._scope, self._run, stored) if len(curve.steps)}
        # Without episodes nothing has RL steps, and the series' own steps are what they have in common.
        axis: Axis = "RL step" if measurer or any(one.axis == "RL step" for one in curves.values()) else "step"
        points = {
            name: Series(self._run.name, name, one.steps, one.means, weights=one.counts, axis=axis)
            for name, one in curves.items()
            if one.axis == axis
        }
        keys = [(one.identity.metric, one.identity.key) for one in stored]
        filled = {
            **{role: [(results.get(name), sign) for name, sign in names.items()] for role, names in by_result.items()},
            **{
                role: [(points.get(key), names[name]) for name, key in keys if name in names]
                for role, names in by_run.items()
            },
        }
        signed = {role: [_signed(one, sign, role) for one, sign in pairs if one] for role, pairs in filled.items()}
        episodes = None
        if measurer and len(measurer.sample.values):
            episodes = Episodes(measurer.population, measurer.sample.episode, measurer.source.selector)
        return RunData(self._run.name, points | results, signed, episodes, axis=axis)

    def _results(self, measurer: Measurer, wanted: set[str]) -> Iterator[tuple[str, Series]]:
        source, sample = measurer.source, measurer.sample
        has_others = bool(wanted - {source.selector.metric})
        others = source.results(sample, np.arange(len(sample.values)), wanted.__contains__) if has_others else ()
        for name, values in [(source.selector.metric, sample.values), *others]:
            # Larger values are left out as in a run-level series, since their squares could overflow.
            if len(rows := np.flatnonzero(np.abs(values) <= 1e100)):
                steps, where = sample.population.step[rows], _EVALUATION * source.is_evaluation
                yield name, Series(self._run.name, name, steps, values[rows], rows, where=where)

    def listed_changes(self) -> list[ListedChange]:
        if (measurer := self.measurer) is None:
            return []
        listed = []
        for change in self._search[1].changes:
            clauses, steps = change.assessment.clauses, (change.first, change.last)
            condition, text = measurer.condition(clauses), Narrator(measurer, change.assessment).summary(change)
            series = "" if condition.series == measurer.source.selector.render() else condition.series
            inside = measurer.population.holds(clauses) if clauses else None
            listed.append(ListedChange(change.kind, steps, condition.filter, " ".join(text), series, inside))
        return listed

    def _non_finite(self, data: RunData) -> Iterator[NonFinite]:
        points = non_finite_with_traces(self._scope, self._run, None, _NON_FINITE_READ)
        firsts = points[points["environment_id"].notna()].drop_duplicates("series").to_dict("records")
        # An episode's result comes after its steps.
        for point in sorted(firsts, key=lambda point: pd.isna(point["env_step"])):
            example = Example(point["environment_id"], 0 if pd.isna(point["episode"]) else int(point["episode"]))
            yield NonFinite(point["series"], int(point["rl_step"]), math.isnan(point["value"]), example)
        if len(points):
            yield from self._non_finite_run_level(data)

    def _non_finite_run_level(self, data: RunData) -> Iterator[NonFinite]:
        c, roles = run_points.c, {name: role for role, names in self._run_roles.items() for name in names}
        is_bad = sa.or_(c.value.is_(None), c.value.in_([self._scope.dialect.infinity, -self._scope.dialect.infinity]))
        bad_step, good_step = sa.case((is_bad, c.step)), sa.case((is_bad, None), else_=c.step)
        columns = (
            sa.func.min(bad_step),
            sa.func.min(sa.case((is_bad, c.rl_step))),
            sa.func.min(sa.case((c.value.is_(None), c.step))),
            sa.func.max(good_step),
            sa.func.max(c.step),
        )
        by_id = {one.id: one for one in self._run_level}
        is_exact = run_series.has_exact_rl_steps(self._scope, self._run)
        statement = sa.select(c.series_id, *columns).where(among_ids(c.series_id, list(by_id))).group_by(c.series_id)
        for series_id, step, rl_step, first_nan, last_good, last in self._scope.rows(statement):
            if step is not None:
                identity, curve = by_id[series_id].identity, data.series.get(by_id[series_id].identity.key)
                is_like_rl_step = abs(step - rl_step) <= 2 or (curve and curve.span[1] == last_good)
                is_by_own_step = data.axis == "step" or (is_like_rl_step and not is_exact)
                role, is_lasting = (
                    roles.get(identity.metric),
                    last_good != last,
                )
                yield NonFinite(
                    identity.key, step if is_by_own_step else rl_step, first_nan == step, None, role, is_lasting
                )


_IDLE = re.compile(
    r"time|fps|_per_s|throughput|perf/|^by_timestep/|total_env_steps|num_|_ms$|n_updates|global_step|epochs?$|/iter$",
    re.IGNORECASE,
)


def _is_idle(series: StoredSeries) -> bool:
    """A clock or a counter, which has no place on the timeline."""
    return bool(_IDLE.search(series.identity.metric))


def _told(event: Event) -> Event:
    """With a sentence for its text."""
    when = f"after RL step {event.rl_step}" if event.rl_step >= 0 else "before the first RL step"
    sentences = {
        "config": f"{event.subject} changed from {event.before!r} to {event.after!r} {when}.",
        "resume": f"The run was resumed {when}.",
        "rewind": f"The run was rewound to {f'RL step {event.rl_step}' if event.rl_step >= 0 else 'its start'}.",
    }
    return event._replace(text=sentences.get(event.kind, event.text or event.kind))


def _signed(series: Series, sign: int, role: str) -> Series:
    return series if sign > 0 else replace(series, values=-series.values, negated_as=role)
