import math
import pickle
import threading
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import metrana
from metrana.metrics import LambdaMetric, SimpleAgentMetric, SimpleEnvMetric
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from metrana.recording import (
    EnvironmentRecorder,
    LoopClock,
    Recorder,
    RecordingOptions,
    VectorRecorder,
    flatten_results,
)
from metrana.write.control import control_of
from tests.support.journal import stored_points, stored_results, stored_rows


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


def record_episodes(path, episodes, **options):
    """Record episodes of (environment, reward, info), and return the points of all but the standard episode series."""
    with metrana.init("run", store=path) as run:
        environment = EnvironmentRecorder(Recorder(run, RecordingOptions(**options)), "e")
        for steps in episodes:
            environment.reset()
            for step in steps:
                environment.step(*step)
            environment.end()
    points = stored_points(path, "run", options.get("evaluation", False))
    return {key[1:]: value for key, value in points.items() if key[1] not in ("episode_length", "episode_truncated")}


def states(*values, **others):
    return [(SimpleNamespace(x=value, **others), None, None) for value in values]


def test_agents_have_labels_and_gaps_on_the_environments_clock(store):
    options = RecordingOptions({"cash": SimpleAgentMetric("a", "cash", "last")}, {"cost": "sum"}, strict=True)
    env = SimpleNamespace(agents={"a": SimpleNamespace(cash=7)})
    with metrana.init("run", store=store) as run:
        environment = EnvironmentRecorder(Recorder(run, options), "e")
        environment.reset(env)
        policies = {"a": "p", 1: "q"}
        environment.step_agents(env, {"a": 1.0, 1: None}, {"a": {"cost": 2}, "__common__": {"cost": 9}}, policies)
        environment.step_agents(env, {}, {1: {"cost": 4}}, policies.get)
        environment.step_agents(env, {"a": 0.5, 1: -3}, {"a": {"cost": 3}}, policies)
        environment.end(truncated=True)
    a, b = "{agent=a,policy=p}", "{agent=1,policy=q}"
    assert {(key[1], key[3]): value for key, value in stored_points(store, "run").items()} == {
        (f"reward{a}", 0): 1,
        (f"reward{a}", 2): 0.5,
        (f"reward{b}", 2): -3,
        (f"info/cost{a}", 0): 2,
        (f"info/cost{a}", 2): 3,
        (f"info/cost{b}", 1): 4,
        (f"info/cost{a}", None): 5,
        (f"info/cost{b}", None): 4,
        (f"episode_reward{a}", None): 1.5,
        (f"episode_reward{b}", None): -3,
        ("episode_length", None): 3,
        ("episode_truncated", None): 1,
        **{("cash{agent=a}", step): 7 for step in (0, 1, 2, None)},
    }


def test_absent_and_off_stage_steps_are_left_out_of_the_reduction(path):
    class NotRecorded:
        pass

    steps = states(1, None, NotRecorded(), 5, current_stage="buy") + states(100, current_stage="sell")
    metrics = {"m": SimpleEnvMetric("x", "mean", fsm_stages=["buy"])}
    points = record_episodes(path, [steps, steps[-1:]], metrics=metrics, strict=True)
    assert points == {("m", 0, 0): 1, ("m", 0, 3): 5, ("m", 0, None): 3}


@pytest.mark.parametrize("reduce", [lambda values: values, np.array, lambda values: None])
def test_a_metric_that_does_not_reduce_has_no_episode_point(path, reduce):
    metrics = {"m": LambdaMetric(lambda env: env.x, sum, reduce)}
    points = record_episodes(path, [states(1, math.nan), states(2)], metrics=metrics, evaluation=True, strict=True)
    assert points.keys() == {("m", 0, 0), ("m", 0, 1), ("m", 1, 0)}


def test_a_reduction_may_be_an_array_or_count_what_is_not_numeric(path):
    metrics = {
        "range": LambdaMetric(lambda env: env.x, lambda values: [min(values), max(values)], sum),
        "words": LambdaMetric(lambda env: "word", len, len),
    }
    with pytest.warns(MetranaWarning, match="'words'.*not numeric"):
        points = record_episodes(path, [states(3, 1)], metrics=metrics)
    assert {key[0]: value for key, value in points.items() if key[2] is None} == {
        "range/0": 1,
        "range/1": 3,
        "words": 2,
    }


def test_an_episode_that_lacks_a_step_has_no_sum(path):
    broken = [(SimpleNamespace(x=1), 1, {"k": 1}), (SimpleNamespace(), "1", {"k": "1"})]
    with pytest.warns(MetranaWarning) as caught:
        points = record_episodes(
            path, [broken, broken[:1], broken], metrics={"m": SimpleEnvMetric("x", "sum")}, info_keys={"k": "sum"}
        )
    assert len(caught) == 3
    steps = {(name, episode, 0) for name in ("reward", "m", "info/k") for episode in range(3)}
    assert points.keys() == steps | {(name, 1, None) for name in ("episode_reward", "m", "info/k")}


def test_a_term_that_comes_late_is_zero_in_the_episodes_that_were_read_whole(path):
    infos = [{}, {"parts": {"pace": "unreadable"}}, {"parts": {"pace": 2}}, {"parts": {"pace": 1, "goal": 5}}]
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match="term 'parts'"):
        environment = EnvironmentRecorder(Recorder(run, RecordingOptions(terms="parts")), "e")
        for info in infos:
            environment.reset()
            environment.step(None, 1, info)
            environment.end()
            run.flush()
    terms = {key[1:3]: value for key, value in stored_points(path, "run").items() if key[1].startswith("terms/")}
    assert terms == {
        ("terms/pace", 0): 0,
        ("terms/pace", 2): 2,
        ("terms/pace", 3): 1,
        ("terms/goal", 0): 0,
        ("terms/goal", 2): 0,
        ("terms/goal", 3): 5,
    }


def test_an_open_episode_goes_on_when_its_run_is_reopened(path):
    with metrana.init("run", store=path) as run:
        environment = EnvironmentRecorder(Recorder(run), "e")
        environment.reset()
        environment.step(None, 1.0)
        control_of(run).reopen()
        environment.step(None, 2.0)
        environment.end()
    assert stored_points(path, "run")["e", "episode_reward", 0, None] == 3


def test_a_bad_entry_spares_its_neighbours(path):
    value = {"good": [1, 2], "text": "a", "image": np.zeros((64, 64)), "bad\0name": 1}
    with pytest.warns(MetranaWarning) as caught:
        points = record_episodes(path, [states(value, value)], metrics={"m": lambda env: env.x})
    assert len(caught) == 3
    assert points == {(f"m/good/{index}", 0, step): index + 1 for index in (0, 1) for step in (0, 1, None)}


@pytest.mark.parametrize("reduction", ["sum", "mean", "min", "max", "first", "last"])
def test_info_reductions_agree_with_numpy_on_both_routes(path, reduction):
    episodes = [[2.0, -1.0, 5.0, 3.0], [1.0, math.nan, 2.0], [math.inf, -math.inf]]
    function = {"first": lambda values: values[0], "last": lambda values: values[-1]}.get(reduction)
    with np.errstate(all="ignore"):
        expected = [(function or getattr(np, reduction))(values) for values in episodes]
    one = np.ones(1, dtype=bool)
    with metrana.init("run", store=path) as run, warnings.catch_warnings():
        warnings.simplefilter("error")
        options = RecordingOptions(info_keys={"k": reduction})
        single = EnvironmentRecorder(Recorder(run, options), "single")
        vector = VectorRecorder(Recorder(run, options), ["vector"])
        for values in episodes:
            single.reset()
            vector.reset(one)
            for step, value in enumerate(values, 1):
                single.step(None, value, {"k": value})
                vector.step(one, [value])
                vector.add_info(one, {"k": np.array([value])})
                vector.finish(one & (step == len(values)), ~one)
            single.end()
    points = stored_points(path, "run")
    for env_id in ("single", "vector"):
        np.testing.assert_equal([points[env_id, "info/k", episode, None] for episode in range(3)], expected)


def test_attributes_describe_their_own_episode_alone(path):
    maps = ["a"]
    infos = [{"n": 1, "maps": maps}, {"n": True, "maps": maps}, None, {"n": 2}]
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match="env_attributes.*Zero"):
        options = RecordingOptions(env_attributes=lambda env, info: info or 1 / 0)
        environment = EnvironmentRecorder(Recorder(run, options), "e")
        for info in infos:
            environment.reset(None, info, attributes={"own": {"x": 0.5}})
            environment.step(None, 1)
            maps[0] = "b"
    with QueryClient(path) as client:
        stored = [client.list_rl_env_attributes("run", "e", episode=episode) for episode in range(4)]
    assert [attributes.pop("own/x") for attributes in stored] == [0.5] * 4
    assert stored == [{"n": 1, "maps": '["a"]'}, {"n": True, "maps": '["b"]'}, {}, {"n": 2}]
    assert stored[1]["n"] is True


def test_results_are_flattened_and_one_bad_key_spares_the_rest(path):
    results = {"a": {"b": np.float32(0.5), 0: True, "list": [1], "text": "1", "none": None}, "c": np.array(2)}
    assert flatten_results(results) == {"a/b": 0.5, "a/0": 1, "c": 2}
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match="result 'bad"):
        Recorder(run, rl_step=4).log_results({"bad\0": 1} | results)
    assert stored_results(path, "run", "a/b") == {4: 0.5}


def test_a_description_reaches_every_entry(path):
    metric = SimpleEnvMetric("x", description="Where it is")
    record_episodes(path, [states([1, 2])], metrics={"m": metric}, strict=True)
    with QueryClient(path) as client, client.engine.connect() as connection:
        described = connection.exec_driver_sql("SELECT metric FROM mt_series WHERE description = 'Where it is'")
        assert set(described.scalars()) == {"m/0", "m/1"}


def test_batched_steps_keep_their_order_and_times_while_another_thread_flushes(path):
    def keep_flushing():
        while environment.length < 12_000:
            run.flush()

    with metrana.init("run", store=path) as run:
        recorder = Recorder(run, RecordingOptions(strict=True))
        environment = EnvironmentRecorder(recorder, "e")
        environment.reset()
        flusher = threading.Thread(target=keep_flushing)
        flusher.start()
        for step in range(22_000):
            recorder.rl_step = step // 1000
            environment.step(None, step)
        last_step_at = time.time()
        flusher.join()
        time.sleep(0.01)
    rows = stored_rows(path, "run")
    assert [(row.env_step, row.value, row.rl_step) for row in rows.values()] == [
        (n, n, n // 1000) for n in range(22_000)
    ]
    assert rows["e", "reward", 0, 21_999].timestamp.timestamp() <= last_step_at


def test_a_step_that_joins_a_shortcut_just_after_a_drain_is_stored_and_counted(path):
    with metrana.init("run", store=path) as run:
        recorder = Recorder(run, RecordingOptions(strict=True))
        clock, environment = LoopClock(recorder, ["e"]), EnvironmentRecorder(recorder, "e")
        clock.start()
        environment.reset()
        clock.tick()
        environment.step_agents(None, {"b": 0.0})
        shortcut = clock.open_shortcut([0], environment.reward_channels("ab", None))
        for step in (1, 2, 3):
            shortcut += time.time(), step
            run.flush()
            assert shortcut.room == 0
            assert stored_results(path, "run", "total_env_steps") == {0: step + 1}
        clock.tick()
        environment.step_agents(None, {"b": 4.0})
        environment.end()
    assert stored_results(path, "run", "total_env_steps") == {0: 5}
    assert {(key[1], key[3]): value for key, value in stored_points(path, "run").items()} == {
        **{(f"reward{{agent={agent}}}", step): step for step, agent in enumerate("babab")},
        ("episode_reward{agent=a}", None): 4,
        ("episode_reward{agent=b}", None): 6,
        ("episode_length", None): 5,
        ("episode_truncated", None): 0,
    }


def test_options_pickle():
    options, rest = RecordingOptions.split({"info_keys": iter(["a"]), "evaluation": True, "run_name": "r"})
    assert pickle.loads(pickle.dumps(options)) == options
    assert (options.info_keys, options.prefix, rest) == ({"a": None}, "eval", {"run_name": "r"})


@pytest.mark.parametrize(
    "options",
    [
        {"metrics": [len]},
        {"metrics": {"m": 3}},
        {"metrics": {"m": SimpleEnvMetric}},
        {"metrics": {"reward": len}},
        {"info_keys": {"k": "median"}},
        {"info_keys": [1]},
        {"info_keys": 1.5},
        {"env_attributes": {"a": 1}},
        {"step_every": 0},
        {"step_every": 1.5},
        {"env_prefix": ""},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(MetranaValidationError, match=next(iter(options))):
        RecordingOptions(**options)
