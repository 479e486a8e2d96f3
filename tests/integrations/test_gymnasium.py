import copy
import signal
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from metrana.metrics import SimpleEnvMetric
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient, SeriesQuery
from metrana.write.control import control_of
from tests.support.journal import (
    Walk,
    every_option,
    expected_points,
    stored_points,
    stored_results,
    stored_rows,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


def walks(kind=SyncVectorEnv, mode=AutoresetMode.NEXT_STEP, size=3, **arguments):
    if kind is AsyncVectorEnv:
        arguments["context"] = "fork"
    return kind([partial(Walk, seed) for seed in range(size)], autoreset_mode=mode, **arguments)


def play(env, steps):
    env.reset()
    for _ in range(steps):
        if any(env.step(1)[2:4]):
            env.reset()


def play_vector(envs, steps, *, interrupt_every=None):
    envs.reset()
    for step in range(1, steps + 1):
        envs.step(np.ones(envs.num_envs, dtype=int))
        if interrupt_every and step % interrupt_every == 0:
            envs.reset(options={"reset_mask": np.arange(envs.num_envs) == step % envs.num_envs})
    return envs.unwrapped.get_attr("journal")


def test_every_kind_of_metric_and_reduction_in_a_vector_whose_metadata_has_changed(store):
    inner = walks(mode=AutoresetMode.SAME_STEP)
    walks(mode=AutoresetMode.NEXT_STEP)  # vectors of one class share their metadata
    with metrana.init("run", store=store) as run:
        journals = play_vector(MetranaVectorWrapper(inner, run, **every_option(), step_every=2), 30, interrupt_every=4)
    assert stored_points(store, "run") == expected_points(journals, step_every=2)
    with QueryClient(store) as client:
        assert client.list_run_attributes("run")["recording/step_every"] == 2


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("as_list", [False, True])
def test_every_numeric_info_entry_and_no_reset_info(path, mode, as_list):
    inner = gymnasium.wrappers.vector.DictInfoToList(walks(mode=mode)) if as_list else walks(mode=mode)
    with metrana.init("run", store=path) as run:
        journals = play_vector(MetranaVectorWrapper(inner, run, info_keys=True, strict=True), 20, interrupt_every=3)
    expected = expected_points(journals, ["reward", "info/energy", "info/costs/fuel", "info/success"])
    expected = {key: value for key, value in expected.items() if key[3] is not None or "info" not in key[1]}
    assert stored_points(path, "run") == expected


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_metric_of_the_whole_vector_has_environments_on_its_leading_axis(path, kind):
    class Position:
        def extract(self, envs):
            return {"x": [body.position for body in envs.get_attr("body")]}

        def reduce(self, values, mode):
            return {"x": np.mean([value["x"] for value in values])}

    metrics = {"position": Position(), "forces": lambda envs: np.stack(envs.get_attr("forces"))}
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(walks(kind), run, metrics=metrics, strict=True)
        journals = play_vector(envs, 30, interrupt_every=7)
        envs.close()
    stored = {
        (env, name.removesuffix("/x"), *at): value for (env, name, *at), value in stored_points(path, "run").items()
    }
    assert stored == expected_points(journals, ["reward", "position", "forces/0", "forces/1"])


def test_a_metric_with_a_default_is_still_given_each_sub_environment(path):
    with metrana.init("run", store=path) as run:
        metrics = {"forces": lambda env: getattr(env.unwrapped, "forces", 0)}
        journals = play_vector(MetranaVectorWrapper(walks(), run, metrics=metrics, strict=True), 10)
    assert stored_points(path, "run") == expected_points(journals, ["reward", "forces/0", "forces/1"])


class Simulator(gymnasium.vector.VectorEnv):
    """Like a GPU simulator: tensors that it reuses, a reset within the last step, and no `final_info`."""

    def __init__(self, size):
        import torch

        self.num_envs, self.torch = size, torch
        self.slots = torch.arange(size)
        self.limits = 2 + self.slots % 3
        self.age, self.rewards = torch.zeros(size, dtype=torch.int64), torch.zeros(size)

    def reset(self, *, seed=None, options=None):
        self.age[:] = 0
        return self.age, {}

    def step(self, actions):
        self.age += 1
        self.rewards[:] = self.slots + self.age / 8
        done = self.age == self.limits
        info = {"age": self.age.to(self.torch.bfloat16)}
        self.age[done] = 0
        return self.age, self.rewards.clone().requires_grad_(), done, self.torch.zeros_like(done), info


def test_tensors_from_thousands_of_environments(path):
    size, steps = 2048, 5
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(
            Simulator(size),
            run,
            autoreset_mode="SameStep",
            info_keys={"age": "mean"},
            metrics={"age": SimpleEnvMetric("age", "last")},
            env_attributes=lambda simulator, info: {"limit": simulator.limits, "robot": "ant"},
            strict=True,
        )
        envs.reset()
        with pytest.warns(MetranaWarning, match="last step is left out") as caught:
            for _ in range(steps):
                envs.step(None)
    assert len(caught) == 1
    expected = {}
    for slot in range(size):
        limit, env_id = 2 + slot % 3, f"env-{slot}"
        for step in range(steps):
            episode, env_step = divmod(step, limit)
            expected[env_id, "reward", episode, env_step] = slot + (env_step + 1) / 8
            expected[env_id, "info/age", episode, env_step] = env_step + 1
            if env_step < limit - 1:
                expected[env_id, "age", episode, env_step] = env_step + 1
                continue
            results = {"episode_reward": limit * (slot + (limit + 1) / 16), "episode_length": limit}
            results |= {"episode_truncated": 0, "info/age": (limit + 1) / 2, "age": limit - 1}
            expected |= {(env_id, name, episode, None): value for name, value in results.items()}
    assert stored_points(path, "run") == expected
    with QueryClient(path) as client:
        assert client.list_rl_env_attributes("run", "env-2047") == {"limit": 3, "robot": "ant"}


def test_gymnasiums_own_vectorised_cartpole(path):
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(gymnasium.make_vec("CartPole-v1", 4), run, strict=True)
        envs.reset(seed=0)
        ends = sum(int(envs.step(np.ones(4, dtype=int))[2].sum()) for _ in range(40))
    points = stored_points(path, "run")
    assert {value for key, value in points.items() if key[1] == "reward"} == {1.0}
    lengths = {(key[0], key[2]): value for key, value in points.items() if key[1] == "episode_length"}
    assert len(lengths) == ends > 8
    assert all(points[env, "episode_reward", episode, None] == length for (env, episode), length in lengths.items())


def test_wrappers_share_a_run_by_prefix_and_evaluation_follows_training(path):
    with metrana.init("run", store=path) as run:
        first, second = MetranaWrapper(Walk(0), run), MetranaWrapper(Walk(1), run, env_prefix="rank1")
        evaluation = MetranaWrapper(Walk(2), run, evaluation=True, metrics={"x": SimpleEnvMetric("body.position")})
        first.rl_step = second.rl_step = 5
        for env, steps in ((first, 12), (second, 9), (evaluation, 14)):
            play(env, steps)
    expected = expected_points([first.unwrapped.journal], ["reward"])
    assert stored_points(path, "run") == expected | expected_points(
        [second.unwrapped.journal], ["reward"], prefix="rank1"
    )
    rows = stored_rows(path, "run", evaluation=True)
    assert {(key[0], row.rl_step) for key, row in rows.items()} == {("eval-0", 5)}
    assert sorted(key[3] is None for key in rows if key[1] == "x") == [False] * 14  # "none" in evaluation
    with QueryClient(path) as client:
        totals = client.fetch_float_series("run", SeriesQuery("total_env_steps"))
    assert totals.iloc[0].to_dict() == {"total_env_steps": 12, "total_env_steps{env_prefix=rank1}": 9}


def test_two_wrappers_with_one_prefix_never_mix_their_steps(path):
    with metrana.init("run", store=path) as run:
        first, second = MetranaWrapper(Walk(0), run), MetranaWrapper(Walk(1), run)
        play(first, 3)
        play(second, 9)
        with pytest.warns(MetranaWarning, match="its own env_prefix"):
            first.step(0)
    first.unwrapped.journal[-1]["steps"].pop()
    journal = first.unwrapped.journal + second.unwrapped.journal
    assert stored_points(path, "run") == expected_points([journal], ["reward"])
    assert stored_results(path, "run", "total_env_steps") == {0: 12}


@pytest.mark.parametrize("make", [walks, partial(walks, AsyncVectorEnv)])
def test_bad_metrics_warn_once_each_and_harm_nothing_else(path, make):
    class Unpicklable:
        def extract(self, env):
            return env.body and (lambda: None)

        def reduce(self, values, mode):
            return values[-1]

    options = every_option() | {"strict": False}
    bad = {"misspelt": SimpleEnvMetric("body.positoin"), "raises": lambda env: 1 / 0, "text": lambda env: "1"}
    options["metrics"] = bad | {"function": Unpicklable()} | options["metrics"]
    options["info_keys"] |= {"note": "sum", "enregy": None}
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning) as caught:
        envs = MetranaVectorWrapper(make(), run, **options)
        journals = play_vector(envs, 20)
        envs.close()
    messages = [str(warning.message) for warning in caught if warning.category is MetranaWarning]
    causes = {"misspelt": "positoin", "raises": "by zero", "text": "not numeric", "note": "not numeric"}
    causes |= {"function": "not numeric" if make is walks else "pickle", "enregy": "no step's info"}
    assert len(messages) == len(causes)
    for name, cause in causes.items():
        assert any(repr(name) in message and cause in message for message in messages), (name, messages)
    assert stored_points(path, "run") == expected_points(journals)


def test_a_planners_copy_is_not_recorded(path):
    with metrana.init("run", store=path) as run:
        env = gymnasium.Wrapper(MetranaWrapper(Walk(), run, strict=True))
        play(env, 5)
        play(copy.deepcopy(env), 9)
        play(env, 5)
    assert stored_points(path, "run") == expected_points([env.unwrapped.journal], ["reward"])


def test_strict_raises_from_the_step(path):
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(walks(), run, metrics={"speed": SimpleEnvMetric("sped")}, strict=True)
        with pytest.raises(MetranaValidationError, match=r"metric 'speed'.*sped"):
            play_vector(envs, 1)


def test_misuse_is_named(path):
    with metrana.init("run", store=path) as run:
        for make, cause in [
            (lambda: MetranaWrapper(walks(), run), "MetranaVectorWrapper"),
            (lambda: MetranaVectorWrapper(Walk(), run), "in MetranaWrapper"),
            (lambda: MetranaWrapper(Walk(), run, info_key="x"), "MetranaWrapper has no option 'info_key'.*'info_keys'"),
            (lambda: MetranaWrapper(Walk(), "run"), "metrana.init"),
            (lambda: MetranaWrapper(Walk(), run, steps_per_rl_step=0), "steps_per_rl_step"),
            (lambda: MetranaVectorWrapper(walks(), run, autoreset_mode="sometimes"), "autoreset_mode"),
            (lambda: setattr(MetranaWrapper(Walk(), run), "rl_step", 1.5), "rl_step"),
        ]:
            with pytest.raises(MetranaValidationError, match=cause):
                make()
        env = MetranaWrapper(Walk(), run)
        env.rl_step = 3
        play(env, 2)
        with pytest.warns(MetranaWarning, match="cannot go back"):
            env.rl_step = 2
        assert env.rl_step == 3
        with pytest.warns(MetranaWarning, match="episode had ended"):
            for _ in range(10):
                env.step(0)


def test_wrappers_that_are_dropped_unclosed_lose_nothing_and_do_not_pile_up(path):
    journal = []
    with metrana.init("run", store=path) as run:
        for seed in range(10):
            play(MetranaWrapper(walk := Walk(seed), run), 4)
            journal += walk.journal
        assert len(control_of(run).writer.backlogs) <= 4
    assert stored_points(path, "run") == expected_points([journal], ["reward"])


def test_the_runs_own_calls_see_the_steps_that_still_wait(path):
    with metrana.init("run", store=path) as run:
        env = MetranaWrapper(gymnasium.make("MountainCar-v0", max_episode_steps=3), run)
        play(env, 4)
        run.log_env_attributes("env-0", {"note": "mine"})
        play(env, 1)
        run.log_text("remark", "stuck", env_id="env-0")
        play(env, 1)
        assert run.get_env_last_rl_step_and_episode("env-0") == (0, 3)
    with QueryClient(path) as client:
        episodes = [client.fetch_episode("run", "env-0", number) for number in range(3)]
    assert [episode.attributes for episode in episodes] == [{}, {"note": "mine"}, {"note": "mine"}]
    assert [episode.texts for episode in episodes] == [{}, {}, {"remark": "stuck"}]


def test_a_closed_run_costs_one_warning(path):
    with metrana.init("run", store=path) as run:
        env = MetranaWrapper(Walk(), run, **every_option() | {"strict": False})
        play(env, 5)
    with pytest.warns(MetranaWarning, match="closed") as caught:
        play(env, 20)
        env.close()
    assert len(caught) == 1


def test_a_disabled_run_does_nothing(path):
    options = {"metrics": {"never": lambda env: 1 / 0}, "env_attributes": lambda env, info: 1 / 0, "strict": True}
    with metrana.init("run", store=path, disabled=True) as run, warnings.catch_warnings():
        warnings.simplefilter("error")
        play(MetranaWrapper(Walk(), run, **options), 10)
        envs = MetranaVectorWrapper(walks(), run, **options)
        play_vector(envs, 10)
        envs.close()
    assert not Path(path).exists()


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("os.kill(os.getpid(), 15); time.sleep(60)", -signal.SIGTERM)]
)
def test_nothing_is_lost_when_nothing_is_closed(path, ending, code):
    script = f"""
import os, time, gymnasium, metrana
from metrana.integrations.gymnasium import MetranaWrapper
env = MetranaWrapper(gymnasium.make("MountainCar-v0"), metrana.init("run", store={path!r}), steps_per_rl_step=20)
env.reset()
for _ in range(30):
    env.step(0)
{ending}
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode in (code, 128 - code)
    assert stored_points(path, "run") == {("env-0", "reward", 0, step): -1 for step in range(30)}
    assert stored_results(path, "run", "total_env_steps") == {0: 20, 1: 30}


def test_the_example(tmp_path):
    command = [sys.executable, ROOT / "examples/gymnasium_vector.py", "--updates", "3"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "episodes" in output
    with QueryClient(tmp_path / "metrana.db") as client:
        (name,) = client.fetch_runs()["name"]
    assert list(stored_results(tmp_path / "metrana.db", name, "total_env_steps")) == [0, 1, 2]
