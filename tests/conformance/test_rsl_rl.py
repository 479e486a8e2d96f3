"""The `VecEnv` wrapper against the script, under rsl_rl's real runner."""

import multiprocessing
import os

import gymnasium
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from tests.conformance import script
from tests.conformance.comparison import assert_stored, assert_total_env_steps, run_series, stored_events
from tests.support.in_process import assert_docstrings_run, run_example

pytestmark = pytest.mark.training

ROLLOUT = 4


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global Managed, MetranaVecEnvWrapper, ScriptedVecEnv, torch
    import torch

    from metrana.integrations.rsl_rl import MetranaVecEnvWrapper
    from tests.conformance.rsl_rl_envs import Managed, ScriptedVecEnv


def options(**changes):
    return script.options(**{"metrics": None} | changes)


def expected(histories, given=None):
    return script.expected(histories, given or options(), structure=lambda array: {"policy": array})


def histories(simulator, prefix="env"):
    return {f"{prefix}-{slot}": env.history for slot, env in enumerate(simulator.envs)}


def wrapped(simulator, run, given=None, steps_per_rl_step=ROLLOUT):
    return MetranaVecEnvWrapper(simulator, run, steps_per_rl_step=steps_per_rl_step, **(given or options()))


def runner_of(env, **settings):
    from rsl_rl.runners import OnPolicyRunner

    from examples.rsl_rl_balance import runner_settings

    torch.manual_seed(0)
    algorithm = {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1}
    return OnPolicyRunner(env, {**runner_settings(), "num_steps_per_env": ROLLOUT, "algorithm": algorithm, **settings})


def walk(env, steps):
    env.get_observations()
    for _ in range(steps):
        env.step(torch.randn(env.num_envs, 2, device=env.device))


def up_to(history, rl_step):
    """What a rewind to that RL step leaves of a history."""
    counts = [sum(step <= rl_step for step in play.rl_steps) for play in history]
    return [
        script.Played(play.slot, play.episode, play.rl_steps[:count], play.actions[:count])
        for play, count in zip(history, counts, strict=True)
    ]


@pytest.mark.parametrize("step_every", [1, 2])
def test_training_and_evaluation(store, step_every):
    training, evaluation, losses = ScriptedVecEnv(), ScriptedVecEnv(2, 4, 100), {}
    given = options(step_every=step_every)
    with metrana.init("run", store=store) as run:
        runner = runner_of(wrapped(training, run, given))
        runner.iteration_callbacks.append(lambda _, it, loss, __: losses.update({it: loss["value"]}))
        runner.learn(5)
        walk(wrapped(evaluation, run, options(evaluation=True), None), 7)
    assert_stored(store, expected(histories(training), given))
    assert_stored(store, expected(histories(evaluation, "eval")), evaluation=True)
    assert_total_env_steps(store, histories(training))
    assert run_series(store, "Loss/value") == losses


@pytest.mark.parametrize("as_a_callback_too", [False, True])
def test_the_learner_its_normaliser_and_its_checkpoints(store, tmp_path, as_a_callback_too):
    from examples.rsl_rl_balance import runner_settings

    with metrana.init("run", store=store) as run:
        env = wrapped(ScriptedVecEnv(), run, {"strict": True})
        runner = runner_of(env, actor={**runner_settings()["actor"], "obs_normalization": True})
        runner.iteration_callbacks += [env.log_iteration] * as_a_callback_too
        runner.learn(2)
        runner.save(tmp_path / "model.pt")
    runner.save(tmp_path / "after the run.pt")
    normaliser = runner.alg.actor.obs_normalizer
    assert run_series(store, "actor/normaliser/count") == {0: 3 * ROLLOUT, 1: 6 * ROLLOUT}
    assert run_series(store, "actor/normaliser/mean")[1] == pytest.approx(normaliser.mean.mean().item())
    assert run_series(store, "Optimizer/learning_rate")[1] == runner.alg.learning_rate
    assert stored_events(store) == [(1, "checkpoint", str(tmp_path / "model.pt"))]


@pytest.mark.parametrize(("checkpoint", "rewind"), [(1, None), (1, 1), (3, None), (-1, None)])
def test_a_requeued_job_follows_its_runner(store, tmp_path, checkpoint, rewind):
    first, second = ScriptedVecEnv(), ScriptedVecEnv(first_rl_step=checkpoint + 1)
    with metrana.init("run", store=store) as run:
        runner = runner_of(wrapped(first, run))
        runner.iteration_callbacks.append(lambda runner, it, *_: runner.save(tmp_path / f"{it}.pt"))
        runner.learn(4)
    with metrana.init("run", store=store, resume_strategy="allow", rewind_to_rl_step=rewind) as run:
        runner = runner_of(wrapped(second, run))
        if checkpoint >= 0:
            runner.load(tmp_path / f"{checkpoint}.pt")
        runner.learn(2)
    played = {name: up_to(history, checkpoint) + histories(second)[name] for name, history in histories(first).items()}
    assert_stored(store, expected(played))
    assert_total_env_steps(store, played)
    assert list(run_series(store, "Loss/value")) == list(range(checkpoint + 3))


def test_a_further_training_in_the_same_run_carries_on(store):
    simulator = ScriptedVecEnv()
    with metrana.init("run", store=store) as run:
        env = wrapped(simulator, run)
        for _ in range(2):
            runner_of(env).learn(2)
    assert_stored(store, expected(histories(simulator)))


@pytest.mark.parametrize("rewind", [None, 1])
def test_two_ranks_are_requeued_twice(store, tmp_path, monkeypatch, rewind):
    """rsl_rl's own ranks need GPUs, so these two runners take turns."""
    played = {}
    for attempt in range(3):
        simulators = [ScriptedVecEnv(2, 2 if attempt else 0) for _ in range(2)]
        arguments = {"resume_strategy": "allow", "rewind_to_rl_step": rewind if attempt else None}
        runs, envs = [], []
        with monkeypatch.context() as patch:
            patch.setenv("WORLD_SIZE", "2")
            for rank, simulator in enumerate(simulators):
                patch.setenv("RANK", str(rank))
                runs.append(metrana.init("run", store=store, **arguments))
                envs.append(wrapped(simulator, runs[-1]))
        for runner, run in zip(map(runner_of, envs), runs, strict=True):
            if attempt:
                runner.load(tmp_path / "checkpoint.pt")
            runner.learn(2)
            if not attempt:
                runner.save(tmp_path / "checkpoint.pt")
                runner.learn(1)
            run.flush()
        for run in runs:
            run.close()
        latest = histories(simulators[0]) | histories(simulators[1], "rank1")
        played = {name: up_to(played.get(name, []), 1) + history for name, history in latest.items()}
        assert_stored(store, expected(played))
    assert list(run_series(store, "rank1/Loss/value")) == list(run_series(store, "Loss/value")) == [0, 1, 2, 3]


@pytest.mark.parametrize("after_reset", [False, True])
def test_episodes_that_the_runner_shortens_get_no_results(store, after_reset):
    simulator = Managed()
    with metrana.init("run", store=store) as run:
        env = wrapped(simulator, run, {"strict": True})
        if after_reset:
            simulator.reset = dict
            env.reset()
        env.episode_length_buf = torch.tensor([0, 3])  # as `init_at_random_ep_len` does
        runner_of(env).learn(2)
    with QueryClient(store) as client:
        lengths = client.fetch_rl_env_points("run", "episode_length")
        assert sorted(lengths[["environment_id", "episode", "value"]].values.tolist()) == [
            ["env-0", 0, 3],
            ["env-0", 1, 3],
            ["env-1", 1, 5],
        ]
        assert len(client.fetch_episode("run", "env-1", 0).steps) == 2


def test_the_managers_and_the_terrain_are_read(store):
    given = {
        "env_attributes": lambda env, extras: {"mass": env.mass},
        "record": "observation/policy",
        "info_keys": True,
    }
    with metrana.init("run", store=store) as run:
        walk(wrapped(Managed(), run, given | {"strict": True}), 10)
    with QueryClient(store) as client:
        fall, time_out = (client.fetch_episode("run", name, 1) for name in ("env-0", "env-1"))
    ends = {"episode_truncated": 0, "terminations/fell": 1, "terminations/time_out": 0}
    assert (
        fall.results == {"episode_reward": -0.75, "episode_length": 3, "terms/speed": 0.75, "terms/effort": -1.5} | ends
    )
    assert {name: 1 - time_out.results[name] for name in ends} == ends
    assert fall.attributes == {"terrain_level": 1, "mass/0": 1, "mass/1": 2}
    assert fall.traces["terms/speed"].tolist() == [0, 0.25, 0.5]
    assert fall.steps.to_dict("list") == {"info/slip": [0, 1, 2], "reward": [-0.5, -0.25, 0]}
    assert [name for name in fall.traces if name.startswith("observation")] == ["observation/policy"]


def test_the_wrapper_does_not_change_training(store):
    def weights(env):
        (runner := runner_of(env)).learn(2, init_at_random_ep_len=True)
        return torch.nn.utils.parameters_to_vector(runner.alg.get_policy().parameters())

    with metrana.init("run", store=store) as run:
        plain, given = weights(Managed()), {"record": ["observation", "action"]}
        assert torch.equal(plain, weights(wrapped(Managed(), run, given)))
        assert torch.equal(plain, weights(wrapped(Managed(), metrana.init(disabled=True), given)))


def test_nothing_leaves_the_device_within_a_rollout(store):
    """A tensor on the "meta" device has no values, so whatever would wait for a GPU raises."""
    given = {"record": ["observation", "action"], "info_keys": True, "metrics": {"x": lambda env: env.mass[:, 0]}}
    with metrana.init("run", store=store) as run:
        walk(env := wrapped(Managed("meta"), run, given | {"strict": True}), ROLLOUT - 1)
        with pytest.raises(MetranaValidationError, match="meta tensor"):
            walk(env, 1)


def test_a_reset_and_a_crash_lose_no_step(store):
    simulator = ScriptedVecEnv()
    with pytest.raises(ZeroDivisionError), metrana.init("run", store=store) as run:
        walk(env := wrapped(simulator, run), 6)
        env.reset()
        walk(env, 7)
        raise ZeroDivisionError
    assert_stored(store, expected(histories(simulator)))


def test_closing_the_environment_stores_everything(store):
    """Isaac Sim then ends the process without running `atexit`."""

    def play(env):
        torch.manual_seed(0)
        for env.rl_step, steps in enumerate([ROLLOUT, 2]):
            walk(env, steps)
        env.close()

    def job():
        play(wrapped(ScriptedVecEnv(), metrana.init("run", store=store), steps_per_rl_step=None))
        os._exit(0)

    (process := multiprocessing.get_context("fork").Process(target=job)).start()
    process.join()
    play(wrapped(twin := ScriptedVecEnv(), metrana.init(disabled=True), steps_per_rl_step=None))
    assert_stored(store, expected(histories(twin)))


def test_metrics_leave_out_the_step_that_resets(store):
    simulator = ScriptedVecEnv()
    with metrana.init("run", store=store) as run, pytest.warns(MetranaWarning, match="last step is left out"):
        walk(wrapped(simulator, run, script.options()), 12)
    episodes = expected(histories(simulator), script.options())
    for episode in episodes.values():
        if episode.results:
            del episode.results["height"], episode.steps["height"][len(episode.steps["height"]) - 1]
            if heights := list(episode.steps["height"].values()):
                episode.results["height"] = heights[-1]
    assert_stored(store, episodes)


def test_legged_gyms_five_results_and_terrain(store):
    class Older:
        num_envs, terrain_levels = 2, torch.tensor([3, 4])

        def get_observations(self):
            return torch.zeros(2, 1)

        def step(self, actions):
            return actions + 1, None, actions[:, 0], torch.ones(2), {"time_outs": torch.tensor([True, False])}

    with metrana.init("run", store=store) as run:
        env = wrapped(Older(), run, {"record": "observation", "strict": True})
        env.get_observations()
        for reward in (1.0, 5.0):
            env.step(torch.full((2, 1), reward))
    episode = QueryClient(store).fetch_episode("run", "env-0", 1)
    assert episode.results == {"episode_reward": 5, "episode_length": 1, "episode_truncated": 1}
    assert (episode.attributes, episode.traces["observation"].tolist()) == ({"terrain_level": 3}, [[2]])


def test_faults_warn_once_and_cost_only_themselves(store):
    simulator = Managed()
    with metrana.init("run", store=store) as run, pytest.warns(MetranaWarning) as caught:
        env = wrapped(simulator, run, {"env_attributes": lambda env, extras: env.mas})
        simulator.step_dt = 0.5  # as if a new version scaled its terms in another way
        walk(env, 3 * ROLLOUT)
    first, second = (str(warning.message) for warning in caught)
    assert "env_attributes" in first and "do not add up" in second
    assert len(QueryClient(store).fetch_rl_env_points("run", "reward")) == 2 * 3 * ROLLOUT


def test_what_it_would_misread_is_refused():
    run, simulator = metrana.init(disabled=True), Managed()
    with pytest.raises(MetranaValidationError, match="MetranaVectorWrapper"):
        wrapped(gymnasium.make_vec("CartPole-v1", 2), run)
    del simulator.reward_manager._step_reward
    with pytest.raises(MetranaValidationError, match="This version of the simulator"):
        wrapped(simulator, run)


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.rsl_rl", tmp_path, monkeypatch)
    run_example("rsl_rl_balance.py", tmp_path, monkeypatch, "--iterations", 2)
    assert "terms/upright" in capsys.readouterr().out
