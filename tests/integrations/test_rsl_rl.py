"""The `VecEnv` wrapper under rsl_rl's real runner, against what the environment noted itself."""

import gymnasium
import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from metrana.metrics import SimpleEnvMetric
from tests.support.in_process import assert_docstrings_run, run_example
from tests.support.whole_episodes import run_series, stored_episodes

pytestmark = pytest.mark.training

ROLLOUT = 6


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global Legged, MetranaVecEnvWrapper, torch
    import torch

    from metrana.integrations.rsl_rl import MetranaVecEnvWrapper
    from tests.integrations.legged import Legged


@pytest.fixture(autouse=True)
def _seeded(_libraries):
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrana.db"


def runner_of(env):
    from rsl_rl.runners import OnPolicyRunner

    from examples.rsl_rl_balance import runner_settings

    return OnPolicyRunner(env, {**runner_settings(), "num_steps_per_env": ROLLOUT})


def wrapped(simulator, run, **options):
    def attributes(env, extras):
        return {"mass": env.mass}

    defaults = {"steps_per_rl_step": ROLLOUT, "env_attributes": attributes, "strict": True}
    return MetranaVecEnvWrapper(simulator, run, **{**defaults, **options})


def walk(env, steps):
    for _ in range(steps):
        env.step(torch.randn(env.num_envs, 2, device=env.device))


def compared_episodes(store, simulator):
    """Checks what is always recorded, and gives each stored episode with its noted steps by name."""
    stored, pairs = stored_episodes(store), []
    for slot, episodes in enumerate(simulator.episodes):
        for number, noted in enumerate(episode for episode in episodes if episode["steps"]):
            episode, rl_steps = stored.pop((f"env-{slot}", number))
            steps = {name: np.array([step[name] for step in noted["steps"]]) for name in noted["steps"][0]}
            assert rl_steps == (steps["at"][0] // ROLLOUT, steps["at"][-1] // ROLLOUT)
            assert episode.steps["reward"].tolist() == steps["reward"].tolist()
            assert episode.attributes == noted["attributes"]
            terms = {f"terms/term_{index}": term for index, term in enumerate(steps["terms"].T)}
            assert all(np.array_equal(episode.traces[name], term) for name, term in terms.items())
            fell, timed_out = steps["fell"][-1], steps["time_out"][-1]
            expected = {name: pytest.approx(values.sum()) for name, values in terms.items()} | {
                "episode_reward": pytest.approx(steps["reward"].sum()),
                "episode_length": len(steps["reward"]),
                "episode_truncated": not fell,
                "terminations/fell": fell,
                "terminations/time_out": timed_out,
            }
            assert episode.results.items() >= expected.items() if fell or timed_out else episode.results == {}
            pairs.append((episode, steps))
    assert not stored
    return pairs


def test_training_is_stored_point_for_point(store):
    simulator, losses = Legged(8), {}
    simulator.max_episode_length = 4
    with metrana.init("run", store=store) as run:
        options = {"record": ["observation/policy", "action"], "info_keys": {"slip": "max"}}
        runner = runner_of(env := wrapped(simulator, run, **options))
        runner.iteration_callbacks += [env.log_iteration, lambda _, it, loss, __: losses.update({it: loss["value"]})]
        runner.learn(5, init_at_random_ep_len=True)
    endings = set()
    for episode, steps in compared_episodes(store, simulator):
        assert np.array_equal(episode.traces["observation/policy"], steps["observation"])
        assert np.array_equal(episode.traces["action"], steps["action"])
        assert "observation/critic" not in episode.traces
        assert episode.steps["info/slip"].tolist() == steps["after"][:, 1].tolist()
        if episode.results:
            assert episode.results["info/slip"] == steps["after"][:, 1].max()
            assert np.array_equal(episode.final["observation/policy"], steps["after"][-1])
            endings.add((steps["fell"][-1], steps["time_out"][-1], episode.episode == 0 and len(episode.steps) < 4))
    assert endings >= {(True, False, False), (False, True, False), (True, True, False), (False, True, True)}
    assert run_series(store, "total_env_steps") == {it: 8 * ROLLOUT * (it + 1) for it in range(5)}
    assert run_series(store, "Loss/value") == losses


def test_the_wrapper_does_not_change_training(path):
    def weights(wrap):
        torch.manual_seed(1)
        (runner := runner_of(wrap(Legged()))).learn(2, init_at_random_ep_len=True)
        return torch.nn.utils.parameters_to_vector(runner.alg.get_policy().parameters())

    with metrana.init("run", store=path) as run:
        plain = weights(lambda env: env)
        assert torch.equal(plain, weights(lambda env: wrapped(env, run, record=["observation", "action"])))
        assert torch.equal(plain, weights(lambda env: wrapped(env, metrana.init(disabled=True))))


def test_nothing_leaves_the_device_within_a_rollout(path):
    """A tensor on the "meta" device has no values, so whatever would wait for a GPU raises."""
    with metrana.init("run", store=path) as run:
        options = {
            "record": ["observation", "action"],
            "info_keys": True,
            "metrics": {"x": lambda env: env.state[:, 0]},
        }
        env = wrapped(Legged(device="meta", notes=False), run, **options)
        env.get_observations()
        walk(env, ROLLOUT - 1)
        with pytest.raises(MetranaValidationError, match="meta tensor"):
            walk(env, 1)


def test_a_reset_and_a_crash_lose_no_step(path):
    simulator = Legged()
    with pytest.raises(ZeroDivisionError), metrana.init("run", store=path) as run:
        env = wrapped(simulator, run)
        walk(env, 8)
        env.reset()
        walk(env, 7)
        raise ZeroDivisionError
    assert sum(len(episode.steps) for episode, _ in compared_episodes(path, simulator)) == 4 * 15


def test_the_rl_step_can_be_set_by_hand(path):
    simulator = Legged()
    with metrana.init("run", store=path) as run:
        env = wrapped(simulator, run, steps_per_rl_step=None)
        for env.rl_step in range(3):
            walk(env, ROLLOUT)
        env.close()
    assert len(compared_episodes(path, simulator)) > 4


def test_metrics_leave_out_the_step_that_resets(path):
    simulator = Legged()
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match="last step is left out"):
        walk(wrapped(simulator, run, metrics={"load": SimpleEnvMetric("reward", "sum")}, info_keys=True), 20)
    ended = [(one, steps) for one, steps in compared_episodes(path, simulator) if one.results and len(one.steps) > 1]
    assert ended
    for episode, steps in ended:
        assert list(episode.steps) == ["info/slip", "load", "reward"]
        assert episode.results["load"] == pytest.approx(steps["reward"][:-1].sum(), abs=1e-5)


def test_legged_gyms_five_results_and_terrain(path):
    class Older:
        num_envs, terrain_levels = 2, torch.tensor([3, 4])

        def get_observations(self):
            return torch.zeros(2, 1)

        def step(self, actions):
            return actions + 1, None, actions[:, 0], torch.ones(2), {"time_outs": torch.tensor([True, False])}

    with metrana.init("run", store=path) as run:
        env = wrapped(Older(), run, env_attributes=None, record="observation")
        env.get_observations()
        for reward in (1.0, 5.0):
            env.step(torch.full((2, 1), reward))
    episode, _ = stored_episodes(path)["env-0", 1]
    assert episode.results == {"episode_reward": 5, "episode_length": 1, "episode_truncated": 1}
    assert (episode.attributes, episode.traces["observation"].tolist()) == ({"terrain_level": 3}, [[2]])


def test_faults_warn_once_and_cost_only_themselves(path):
    simulator = Legged()
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning) as caught:
        env = wrapped(simulator, run, env_attributes=lambda env, extras: env.mas, strict=False)
        simulator.step_dt = 0.5  # as if a new version scaled its terms in another way
        walk(env, 3 * ROLLOUT)
    first, second = (str(warning.message) for warning in caught)
    assert "env_attributes" in first and "do not add up" in second
    assert sum(len(episode.steps) for episode, _ in stored_episodes(path).values()) == 4 * 3 * ROLLOUT


def test_what_it_would_misread_is_refused():
    run, simulator = metrana.init(disabled=True), Legged()
    with pytest.raises(MetranaValidationError, match="MetranaVectorWrapper"):
        wrapped(gymnasium.make_vec("CartPole-v1", 2), run)
    del simulator.reward_manager._step_reward
    with pytest.raises(MetranaValidationError, match="This version of the simulator"):
        wrapped(simulator, run)


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.rsl_rl", tmp_path, monkeypatch)
    run_example("rsl_rl_balance.py", tmp_path, monkeypatch, "--iterations", 2)
    assert "terms/upright" in capsys.readouterr().out
