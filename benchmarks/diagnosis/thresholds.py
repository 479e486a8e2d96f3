"""The baseline: alerts on a dashboard, each of which compares one reading with a fixed limit.

To be fair to it, it reads the same store as `diagnose` through the same table of names, its limits and their order are
tuned on the same trainings, and an alert that a solved task would set off waits for low success. It has no alert for
slices of episodes, curricula, time limits or peers, since no one reading shows those.
"""

import functools
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from benchmarks.diagnosis.finding import Finding
from metrana.diagnose import signals
from metrana.model.errors import NonFiniteWarning, SampledSummariesWarning
from metrana.query import QueryClient, RLStepRange

Readings = Iterator[tuple[str, float]]  # each with its subject


class Dashboard:
    """The charts of one run."""

    def __init__(self, client: QueryClient, run: str) -> None:
        self.client, self.run = client, run
        self._of_run = {one.metric_name for one in client.list_metric_definitions(run)}
        self.results = {one.metric_name for one in client.list_rl_env_metric_definitions(run, scales="EPISODE")}
        self.components = client.list_episode_summaries(run, evaluation=False).drop_duplicates("component")
        self._roles = signals.assign(self._of_run | self.results, {})
        self.chart = functools.cache(self._chart)

    def _chart(self, metric: str, aggregation: str = "avg") -> pd.Series:
        if metric in self._of_run - self.results:
            values = self.client.fetch_float_series(self.run, metric).droplevel("run").mean(axis=1)
        else:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", NonFiniteWarning)
                warnings.simplefilter("ignore", SampledSummariesWarning)
                values = self.client.aggregate_rl_episodes(
                    self.run, f"{metric}:avg", RLStepRange(), aggregations=[aggregation], evaluation=False
                )[aggregation]
        return values[np.isfinite(values)]

    def charts(self, role: str) -> Iterator[tuple[str, pd.Series]]:
        for metric, sign in self._roles.get(role, {}).items():
            if len(values := self.chart(metric)):
                yield metric, sign * values

    def success(self) -> pd.Series | None:
        goals = [name for name in sorted(self.results) if name.startswith(signals.TERMS)]
        charts = [values for _, values in self.charts("success")]
        charts = charts or [self.chart(name) for name in goals if signals.stands_for_success(name)]
        return charts[0] if charts else None

    def is_solved(self) -> bool:
        return (success := self.success()) is not None and _late(success) > 0.5


def _early(values: pd.Series) -> float:
    return values.head(len(values) // 10 + 1).mean()


def _late(values: pd.Series) -> float:
    return values.tail(len(values) // 10 + 1).mean()


def _smooth(values: pd.Series) -> pd.Series:
    return values.rolling(min(5, len(values))).median()


def _non_finite(board: Dashboard) -> Readings:
    for series in board.client.find_non_finite(board.run)["series"]:
        if "explained_var" not in series:  # it is NaN whenever the returns are equal
            yield series, 1


def _fall_after_resume(board: Dashboard) -> Readings:
    events = board.client.fetch_events(board.run)
    for name, returns in board.charts("return"):
        for step in events["rl_step"][events["kind"].isin(["resume", "rewind", "config"])]:
            fall = returns.loc[:step].tail(5).mean() - returns.loc[step + 1 :].head(5).mean()
            yield name, fall / (returns.max() - returns.min() or 1)


def _observations(board: Dashboard) -> list[str]:
    return [name for name in board.components["component"] if name.startswith("observation")]


def _stuck_observation(board: Dashboard) -> Readings:
    for name in _observations(board):
        yield name, _late(board.chart(f"{name}/min")) == _late(board.chart(f"{name}/max"))


def _grown_observation(board: Dashboard) -> Readings:
    for name in _observations(board):
        span = board.chart(f"{name}/max", "max") - board.chart(f"{name}/min", "min")
        yield name, _late(span) / (span.head(len(span) // 3 + 1).max() or np.inf)


def _return_without_success(board: Dashboard) -> Readings:
    """How far success is below its best, in a run whose return rose."""
    success = board.success()
    if success is not None and any(_late(values) > _early(values) for _, values in board.charts("return")):
        terms = {name: board.chart(name) for name in sorted(board.results) if name.startswith(signals.TERMS)}
        grown = max(terms, key=lambda name: _late(terms[name]) - _early(terms[name]), default="")
        if not signals.stands_for_success(grown):
            yield grown, 1 - _late(success) / (_smooth(success).max() or np.nan)


def _peak(role: str) -> Callable[[Dashboard], Readings]:
    return lambda board: ((name, _smooth(values).max()) for name, values in board.charts(role))


def _growth(role: str) -> Callable[[Dashboard], Readings]:
    return lambda board: ((name, abs(_late(each) / (_early(each) or np.inf))) for name, each in board.charts(role))


def _level_unsolved(role: str, sign: int = 1) -> Callable[[Dashboard], Readings]:
    return lambda board: ((name, sign * _late(each)) for name, each in board.charts(role) if not board.is_solved())


def _actions_at_bounds(board: Dashboard) -> Readings:
    for name, statistics, low in board.components[["component", "statistics", "low"]].itertuples(index=False):
        if "at_bound" in statistics and np.isfinite(low):
            yield name, _late(board.chart(f"{name}/at_bound"))


def _never_succeeds(board: Dashboard) -> Readings:
    if (success := board.success()) is not None:
        yield "success", 1 - _smooth(success).max()


# The check that an alert stands for, its reading, and the limit above which it fires. The first to fire is the answer.
# The limits and the order trade causes named against wrong ones, with alarms in at most 2% of the seen healthy runs.
ALERTS: dict[str, tuple[str, Callable[[Dashboard], Readings], float]] = {
    "share of the return lost at a resume": ("resume", _fall_after_resume, 0.2),
    "constant observation": ("observation", _stuck_observation, 0),
    "growth of an observation's range": ("observation", _grown_observation, 10),
    "minus the entropy": ("policy_collapse", _level_unsolved("entropy", -1), 2),
    "KL": ("unstable_updates", _peak("kl"), 0.2),
    "NaN or infinity": ("non_finite", _non_finite, 0),
    "share of success lost while the return rose": ("reward_hacking", _return_without_success, 0.7),
    "share of completions cut off": ("no_signal", _level_unsolved("cut_off"), 0.5),
    "share of groups with equal rewards": ("no_signal", _level_unsolved("equal_groups"), 0.9),
    "growth of the value loss": ("value_function", _growth("value_loss"), 100),
    "share of actions at a bound": ("action_saturation", _actions_at_bounds, 0.9),
    "share of episodes that fail, at its lowest": ("no_signal", _never_succeeds, 0.99),
    "minus the explained variance": ("value_function", _level_unsolved("explained_variance", -1), -0.2),
}


def diagnose(client: QueryClient, run: str) -> list[Finding]:
    board, findings = Dashboard(client, run), []
    for title, (check, read, limit) in ALERTS.items():
        if over := [(float(reading), subject) for subject, reading in read(board) if reading > limit]:
            reading, subject = max(over)
            findings.append(Finding(check, subject=subject, text=f"{title} is {reading:.3g}"))
    return findings
