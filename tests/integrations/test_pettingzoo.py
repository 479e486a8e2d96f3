"""Both wrappers, against what the environments gave their agents."""

import copy
import importlib
import itertools
import pickle
from collections import defaultdict

import gymnasium
import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError
from tests.support.in_process import assert_docstrings_run, run_example
from tests.support.journal import stored_results, stored_rows
from tests.support.whole_episodes import run_series, stored_episodes

pytestmark = pytest.mark.training


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global MetranaAECWrapper, MetranaParallelWrapper, spread
    from mpe2 import simple_spread_v4 as spread

    from metrana.integrations.pettingzoo import MetranaAECWrapper, MetranaParallelWrapper


def changing_cast(api, cycles=12):
    """PettingZoo's own environments in which agents join and leave."""
    module = importlib.import_module(f"pettingzoo.test.example_envs.generated_agents_{api}_v0")
    return getattr(module, "raw_env" if api == "env" else "parallel_env")(max_cycles=cycles)


def tic_tac_toe():
    from pettingzoo.classic.tictactoe import tictactoe

    return tictactoe.env()


def points(episode, name, agent):
    return episode.steps[f"{name}{{agent={agent}}}"].dropna().to_dict()


def returns(episode):
    return {name[21:-1]: value for name, value in episode.results.items() if name.startswith("episode_reward")}


@pytest.mark.parametrize("make", [lambda: changing_cast("parallel", 30), lambda: spread.parallel_env(max_cycles=7)])
def test_parallel_steps_are_stored(path, make):
    with metrana.init("run", store=path) as run:
        env = MetranaParallelWrapper(make(), run, record=["observation", "action"], steps_per_rl_step=5, strict=True)
        noted = []
        for seed in (0, 0):  # another would give the same agents other spaces
            seen, _ = env.reset(seed=seed)
            rewards, traces, step = defaultdict(dict), defaultdict(list), 0
            while env.agents:
                actions = {agent: env.action_space(agent).sample() for agent in env.agents}
                for agent, action in actions.items():
                    traces[f"action{{agent={agent}}}"].append(action)
                    traces[f"observation{{agent={agent}}}"].append(seen[agent])
                seen, earned, *_ = env.step(actions)
                for agent, reward in earned.items():
                    rewards[agent][step] = reward
                step += 1
                env.unwrapped.num_steps = step  # the one with a changing cast forgets to count
            noted.append((rewards, traces, step))
    stored = stored_episodes(path)
    assert len(stored) == 2
    for number, (rewards, traces, length) in enumerate(noted):
        episode, _ = stored["env-0", number]
        assert {agent: points(episode, "reward", agent) for agent in rewards} == rewards
        assert returns(episode) == pytest.approx({agent: sum(own.values()) for agent, own in rewards.items()})
        assert (episode.results["episode_length"], episode.results["episode_truncated"]) == (length, 1)
        assert episode.traces.keys() == traces.keys()
        assert all(np.array_equal(episode.traces[name], trace) for name, trace in traces.items())
    if len(rewards) > 3:
        assert any(min(own) > 0 for own in rewards.values()), "nobody joined"
        assert any(max(own) < length - 1 for own in rewards.values()), "nobody left"
    total = sum(length for _, _, length in noted)
    assert run_series(path, "total_env_steps") == {k: min(5 * k + 5, total) for k in range(-(-total // 5))}


def play_in_turns(env, seed, most=10**6):
    """What `last()` gave each agent: in all, and for each move at its next turn."""
    env.reset(seed=seed)
    totals, by_move, traces, latest, step = defaultdict(float), defaultdict(dict), defaultdict(list), {}, 0
    for agent in env.agent_iter(most):
        observation, reward, terminated, truncated, _ = env.last()
        totals[agent] += reward
        if agent in latest:
            by_move[agent][latest[agent]] = totals[agent] - sum(by_move[agent].values())
        if terminated or truncated:
            env.step(None)
            continue
        mask = observation["action_mask"] if isinstance(observation, dict) else None
        env.action_space(agent).seed(seed + step)
        action = env.action_space(agent).sample(mask)
        traces[f"action{{agent={agent}}}"].append(action)
        name, seen = ("observation", observation) if mask is None else ("observation/action_mask", mask)
        traces[f"{name}{{agent={agent}}}"].append(seen)
        env.step(action)
        latest[agent], step = step, step + 1
    return totals, by_move, traces, step


@pytest.mark.parametrize(
    ("make", "truncated"),
    [(lambda: changing_cast("env", 45), 1), (lambda: spread.env(max_cycles=4), 1), (tic_tac_toe, 0)],
)
def test_moves_are_stored_with_what_last_gave(path, make, truncated):
    with metrana.init("run", store=path) as run:
        env = MetranaAECWrapper(make(), run, record=["observation", "action"], steps_per_rl_step=4, strict=True)
        noted = [play_in_turns(env, seed) for seed in (0, 0)]
    stored, taken = stored_episodes(path), 0
    assert len(stored) == 2
    for number, (totals, by_move, traces, length) in enumerate(noted):
        episode, rl_steps = stored["env-0", number]
        assert returns(episode) == pytest.approx(totals)
        assert (episode.results["episode_length"], episode.results["episode_truncated"]) == (length, truncated)
        assert rl_steps[0] == taken // 4
        taken += length
        assert rl_steps[1] == (taken - 1) // 4
        for agent, rewards in by_move.items():
            assert points(episode, "reward", agent) == pytest.approx(rewards)
        assert all(np.array_equal(episode.traces[name], trace) for name, trace in traces.items())
    if len(totals) > 3:
        assert any(min(own) > 20 for own in by_move.values()), "nobody joined"
        assert any(max(own) < length - 100 for own in by_move.values()), "nobody left"
    assert max(run_series(path, "total_env_steps").values()) == taken


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrana.db"


def play_together(env, seed):
    env.reset(seed=seed)
    for step in range(40):
        if env.agents:
            env.step(dict.fromkeys(env.agents, 0))
            env.unwrapped.num_steps = step + 1


@pytest.mark.parametrize(
    ("make", "steps_per_rl_step"),
    [
        (lambda: spread.parallel_env(max_cycles=9), 11),
        (lambda: changing_cast("parallel", 30), None),
        (lambda: spread.env(max_cycles=9), 11),
        (lambda: changing_cast("env", 20), None),
        (tic_tac_toe, None),
    ],
)
def test_the_short_cut_for_bare_rewards_stores_what_the_long_way_does(path, monkeypatch, make, steps_per_rl_step):
    from metrana.write.gathering.shortcut import RewardShortcut

    def stored(name, **options):
        with metrana.init(name, store=path) as run:
            env, calls, totals = make(), itertools.count(1), []
            wrapper, play = (
                (MetranaAECWrapper, play_in_turns) if hasattr(env, "last") else (MetranaParallelWrapper, play_together)
            )
            env = wrapper(env, run, steps_per_rl_step=steps_per_rl_step, policies=str, strict=True, **options)

            def step(action, step=env.step):
                step(action)
                if (call := next(calls)) % 13 == 0 and call < 50:
                    run.flush()
                    totals.append(stored_results(path, name, "total_env_steps"))
                env.rl_step += call % 17 == 0

            env.step = step
            for _ in range(3):
                play(env, 0)
        rows = {key: (row.rl_step, row.value) for key, row in stored_rows(path, name).items()}
        return rows, totals, stored_results(path, name, "total_env_steps")

    shortcuts, add_to = [], RewardShortcut.add_to
    monkeypatch.setattr(RewardShortcut, "add_to", lambda self, stack: shortcuts.append(self) or add_to(self, stack))
    in_full = stored("long", metrics={"nothing": lambda env: None})
    assert not shortcuts
    assert stored("short") == in_full
    assert any(shortcuts)


def test_unfinished_episodes_keep_their_last_moves(path):
    with metrana.init("run", store=path) as run:
        env = MetranaAECWrapper(spread.env(), run, strict=True)
        play_in_turns(env, 0, most=5)  # ended by a reset
        play_in_turns(env, 1, most=4)  # and by the run
    assert [(len(one.steps), one.results) for one, _ in stored_episodes(path).values()] == [(5, {}), (4, {})]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoos_own_api_tests_pass(path):
    from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

    with metrana.init("run", store=path) as run:
        prefixes = iter("abcdefghijkl")

        def wrapped(wrapper, env):
            return wrapper(env, run, record=["observation", "action"], strict=True, env_prefix=next(prefixes))

        for env in (spread.env(max_cycles=5), changing_cast("env", 5), tic_tac_toe()):
            api_test(wrapped(MetranaAECWrapper, env), num_cycles=30)
        for env in (spread.parallel_env(max_cycles=5), changing_cast("parallel")):
            parallel_api_test(wrapped(MetranaParallelWrapper, env), num_cycles=30)
        seed_test(lambda: wrapped(MetranaAECWrapper, spread.env(max_cycles=3)), num_cycles=12)
        parallel_seed_test(lambda: wrapped(MetranaParallelWrapper, spread.parallel_env(max_cycles=3)), num_cycles=5)
    assert {env_id for env_id, _ in stored_episodes(path)} == {f"{prefix}-0" for prefix in "abcdefghi"}


def test_copies_are_not_recorded_as_the_original(path):
    with metrana.init("run", store=path) as run:
        env = MetranaAECWrapper(tic_tac_toe(), run)
        assert not isinstance(copy.deepcopy(env), MetranaAECWrapper)
        with pytest.raises(MetranaValidationError, match="its own env_prefix"):
            pickle.dumps(env)


def test_a_disabled_run_changes_nothing():
    run = metrana.init(disabled=True)
    env = MetranaAECWrapper(tic_tac_toe(), run, record="observation", metrics={"never": lambda env: 1 / 0}, strict=True)
    assert play_in_turns(env, 0)[0] == play_in_turns(tic_tac_toe(), 0)[0]
    env = MetranaParallelWrapper(spread.parallel_env(), run, record="action", strict=True)
    env.reset()
    assert len(env.step(dict.fromkeys(env.agents, 0))[1]) == 3


def test_the_wrong_kind_is_refused_with_the_right_adapter():
    for wrapper, env, advice in [
        (MetranaAECWrapper, spread.parallel_env(), "MetranaParallelWrapper"),
        (MetranaParallelWrapper, spread.env(), "MetranaAECWrapper"),
        (MetranaParallelWrapper, gymnasium.make("CartPole-v1"), "metrana.integrations.gymnasium"),
    ]:
        with pytest.raises(MetranaValidationError, match=advice):
            wrapper(env, metrana.init(disabled=True))


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.pettingzoo", tmp_path, monkeypatch)
    run_example("pettingzoo_spread.py", tmp_path, monkeypatch, "--updates", 2)
    assert "agent_2" in capsys.readouterr().out
