"""The one comparison of a store with what a trainer saw. It is exact: anything more or less fails it."""

import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pytest

from metrana.model.errors import MissingTracesWarning, NoMatchingSeriesWarning
from metrana.query import QueryClient, SeriesQuery


@dataclass
class Episode:
    """What a store must hold of one episode. Names are those of `fetch_episode`, such as `reward{agent=red}`."""

    steps: dict  # {series: {env_step: value}}
    results: dict  # empty if the episode did not end
    rl_steps: list | None = None  # of each env_step; results stand at the last. None leaves them unchecked.
    attributes: dict = field(default_factory=dict)
    traces: dict = field(default_factory=dict)  # {name: {env_step: array}}; an array's type counts, a float's does not
    final: dict = field(default_factory=dict)
    texts: dict = field(default_factory=dict)
    summaries: dict = field(default_factory=dict)  # by names such as `action[0]/max{agent=red}`, to float32's precision


def assert_stored(store, episodes, *, run="run", evaluation=False):
    """`episodes` maps each (environment id, number) of the run's training, or of its evaluation, to an `Episode`."""
    assert episodes, "nothing was played"
    with QueryClient(store) as client, warnings.catch_warnings():
        warnings.simplefilter("ignore", MissingTracesWarning)  # as under `step_every`; the traces are compared
        listed = client.fetch_rl_episodes(run, evaluation=evaluation)
        present = [key for key, episode in episodes.items() if episode.steps or episode.results]
        assert sorted(zip(listed["environment_id"], listed["episode"], strict=True)) == sorted(present)
        points = _points(client, run, evaluation)
        summaries = _summaries(client, run, evaluation)
        assert summaries.keys() <= set(present)
        for key in present:
            try:
                _assert_summaries(summaries[key], episodes[key])
                _assert_episode(client.fetch_episode(run, *key, evaluation=evaluation), points[key], episodes[key])
            except AssertionError as error:
                raise AssertionError(f"in episode {key[1]} of {key[0]}: {error}") from error


def assert_total_env_steps(store, histories, *, run="run", series="total_env_steps"):
    """At each RL step, the count must be that of all the steps in these histories up to its end."""
    taken = Counter(rl_step for history in histories.values() for play in history for rl_step in play.rl_steps)
    totals = dict(zip(sorted(taken), np.cumsum([taken[rl_step] for rl_step in sorted(taken)]), strict=True))
    assert run_series(store, series, run=run) == totals


def run_series(store, key, *, run="run"):
    """The `ML_STEP` series of that name and exactly those labels, as `{step: value}`."""
    with QueryClient(store) as client:
        frame = client.fetch_float_series(run, SeriesQuery(key.partition("{")[0]))
    return {step: value for (_, step), value in frame[key].dropna().items()}


def stored_events(store, *, run="run"):
    """Each as `(rl_step, kind, text)`, with "" for no text."""
    with QueryClient(store) as client:
        events = client.fetch_events(run)
    return list(zip(events["rl_step"], events["kind"], events["text"].fillna(""), strict=True))


def _points(client, run, evaluation):
    """By episode, `{(series, env_step or None): (value, rl_step)}`."""
    points = defaultdict(dict)
    definitions = client.list_rl_env_metric_definitions(run)
    for scale in {definition.scale for definition in definitions}:
        names = {definition.metric_name for definition in definitions if definition.scale == scale}
        series = [SeriesQuery(name).with_scale(scale).with_evaluation(evaluation) for name in names]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NoMatchingSeriesWarning)  # a series of training alone, or of evaluation
            rows = client.fetch_rl_env_points(run, series)
        for row in rows.itertuples():
            position = _without_evaluation(row.series), None if scale == "EPISODE" else row.env_step
            assert position not in points[row.environment_id, row.episode]
            points[row.environment_id, row.episode][position] = row.value, row.rl_step
    return points


def _summaries(client, run, evaluation):
    """By episode, `{name: (value, rl_step)}`."""
    summaries, listed = defaultdict(dict), client.list_episode_summaries(run, evaluation=evaluation)
    names = {f"{row.component}/{statistic}" for row in listed.itertuples() for statistic in row.statistics}
    series = [SeriesQuery(name).with_scale("EPISODE").with_evaluation(evaluation) for name in names]
    for row in client.fetch_rl_env_points(run, series).itertuples() if series else ():
        summaries[row.environment_id, row.episode][_without_evaluation(row.series)] = row.value, row.rl_step
    return summaries


def _without_evaluation(name):
    return name.replace("{evaluation=true}", "").replace(",evaluation=true", "").replace("evaluation=true,", "")


def _assert_summaries(stored, episode):
    assert {name: value for name, (value, _) in stored.items()} == pytest.approx(episode.summaries, rel=1e-6, abs=1e-7)
    if stored and episode.rl_steps is not None:
        assert {rl_step for _, rl_step in stored.values()} == {episode.rl_steps[-1]}, "the RL step of the summaries"


def _assert_episode(stored, points, episode):
    values = {(name, step): value for name, series in episode.steps.items() for step, value in series.items()}
    values |= {(name, None): value for name, value in episode.results.items()}
    assert points.keys() == values.keys()
    for (name, step), (value, rl_step) in points.items():
        np.testing.assert_equal(value, float(values[name, step]), err_msg=f"{name} at step {step}")
        if episode.rl_steps is not None:
            assert rl_step == episode.rl_steps[-1 if step is None else step], f"the RL step of {name} at step {step}"
    assert stored.attributes == episode.attributes
    assert stored.texts == episode.texts
    assert sorted(stored.traces) == sorted(episode.traces)
    for name, rows in episode.traces.items():
        assert list(stored.traced_steps[name]) == list(rows), f"the steps of {name}"
        typed = all(isinstance(row, np.ndarray) for row in rows.values())
        np.testing.assert_array_equal(stored.traces[name], np.array([*rows.values()]), err_msg=name, strict=typed)
    assert sorted(stored.final) == sorted(episode.final)
    for name, array in episode.final.items():
        np.testing.assert_array_equal(stored.final[name], array, err_msg=f"the final {name}", strict=True)
