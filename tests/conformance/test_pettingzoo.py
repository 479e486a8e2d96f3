"""PettingZoo's two wrappers against the script, for games that keep to its rules and for the many that do not."""

import multiprocessing
import os
import threading

import numpy as np
import pytest
from pettingzoo import AECEnv, ParallelEnv

import metrana
from metrana import MetranaWarning
from metrana.integrations.pettingzoo import MetranaAECWrapper, MetranaParallelWrapper
from tests.conformance import script
from tests.conformance.comparison import Episode, assert_stored, assert_total_env_steps
from tests.conformance.gymnasium_envs import STRUCTURES
from tests.conformance.script import AGENTS, ScriptedTeam, expected, options

PERIOD = 4
POLICIES = {"red": "attack", "green": "defend"}


class Together(ParallelEnv):
    """By `leaving`, an agent that is done is "removed" from `agents`, only "listed" there, or "padded" with zeros."""

    metadata, possible_agents = {"name": "together"}, list(AGENTS)

    def __init__(self, leaving="removed", **arguments):
        self.script, self.leaving = ScriptedTeam(**arguments), leaving

    height = property(lambda self: self.script.height)
    level = property(lambda self: self.script.level)

    def reset(self, seed=None, options=None):
        result = self.script.reset()
        self.agents = list(self.script.agents)
        return result

    def step(self, actions):
        done = [agent for agent in self.agents if agent not in self.script.agents]
        result = self.script.step(actions)
        for agent in done if self.leaving == "padded" else ():
            padding = self.script.structure(np.zeros(3, np.float32)), 0.0, True, False, {"energy": 0.0}
            for by_agent, value in zip(result, padding, strict=True):
                by_agent[agent] = value
        result[4]["red"]["lock"] = threading.Lock()
        stay = [] if self.leaving == "removed" else self.agents
        self.agents = list(dict.fromkeys([*stay, *self.script.agents]))
        return result


class InTurns(AECEnv):
    """A step of the script is one move. Half of its reward comes at once, and half at the next move of the game.

    `leaving` is as in `Together`. "listed" also has flags for agents that have yet to join, or never do.
    """

    metadata, possible_agents = {"name": "in_turns"}, list(AGENTS)

    def __init__(self, leaving="removed", **arguments):
        self.script, self.leaving = ScriptedTeam(**arguments), leaving

    height = property(lambda self: self.script.height)
    level = property(lambda self: self.script.level)

    def reset(self, seed=None, options=None):
        self.script.reset()
        self.agents, self.agent_selection, self.late, self.left = ["red", "green"], "red", {}, set()
        flagged = AGENTS if self.leaving == "listed" else self.agents
        self.terminations, self.truncations = dict.fromkeys(flagged, False), dict.fromkeys(flagged, False)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.script.observe(AGENTS.index(agent))

    def step(self, action):
        agent = self.agent_selection
        if action is None:
            self.left.add(agent)
            if self.leaving != "padded":
                self.agents.remove(agent)
                self._clear_rewards()
                for by_agent in (self.terminations, self.truncations, self.rewards, self._cumulative_rewards):
                    del by_agent[agent]
            self.agent_selection = "green" if agent == "red" else "red"
            return
        at = self.script.advance({agent: action})
        ended, half = self.script.history[-1].ended, script.reward(*at, AGENTS.index(agent)) / 2
        self._cumulative_rewards[agent] = 0.0
        self.rewards = dict.fromkeys(self.agents, 0.0) | self.late
        self.agent_selection = "green" if agent == "red" and "green" not in self.left else "red"
        dies = agent == "green" and at[2] == 1
        self.late = {} if ended or dies or self.agent_selection == agent else {agent: half}
        self.rewards[agent] += half if self.late else 2 * half
        self._accumulate_rewards()
        self.infos[agent] = {**script.info(*at, AGENTS.index(agent)), "lock": threading.Lock()}
        for name in set(self.agents) - self.left if ended else ():
            self.terminations[name] |= bool(script.terminated(*at))
            self.truncations[name] = bool(script.truncated(*at))
        if dies and not ended:
            self.terminations[agent], self.agent_selection = True, agent


def play(env, steps, first_rl_step=0):
    """As a trainer would, by the flags alone. The eleventh step is followed by a reset, in mid-episode or not."""
    game = env.unwrapped.script
    env.reset()
    env.rl_step = first_rl_step
    for step in range(steps):
        game.rl_step = first_rl_step + step // PERIOD
        if isinstance(env, ParallelEnv):
            env.step({agent: (step + index) % 3 for index, agent in enumerate(env.agents)})
        else:
            env.last()
            env.step(step % 3)
            while env.agent_selection not in env.left and any(env.last()[2:4]):
                env.step(None)
        if game.history[-1].ended or (step == 10 and isinstance(env, ParallelEnv)):
            env.reset()
    return game.history


def wrapped(game, run, given):
    wrapper = MetranaParallelWrapper if isinstance(game, ParallelEnv) else MetranaAECWrapper
    return wrapper(game, run, steps_per_rl_step=PERIOD, policies=POLICIES, **given)


def episodes_of(game, histories, given, structure=np.array):
    in_turns = isinstance(game, AECEnv)
    episodes = expected(histories, given, structure=structure, policies=POLICIES, finals=not in_turns)
    for episode in episodes.values() if in_turns else ():
        if episode.results.get("episode_length") == 1:  # green never moved, and gets its reward of 0 at the last step
            green, zero = script.labels_of("green", POLICIES), {0: 0.0}
            episode.results[f"episode_reward{green}"] = 0.0
            episode.steps[f"reward{green}"] = zero
            for term in script.terms(0, 0, 0) if "terms" in given else ():
                episode.results[f"terms/{term}{green}"], episode.traces[f"terms/{term}{green}"] = 0.0, zero
    return episodes


games = pytest.mark.parametrize("kind", [Together, InTurns])
WHOLE_EPISODES = 30  # steps: the script's first ten episodes


@games
@pytest.mark.parametrize("leaving", ["removed", "listed", "padded"])
@pytest.mark.parametrize("given", [options(), {"strict": True}], ids=["everything", "bare"])
def test_agents_that_join_and_die(store, kind, leaving, given):
    with metrana.init("run", store=store) as run:
        played = {"env-0": play(wrapped(game := kind(leaving), run, given), WHOLE_EPISODES)}
    assert_stored(store, episodes_of(game, played, given))
    assert_total_env_steps(store, played)


@games
@pytest.mark.parametrize("structure", ["discrete", "dict", "nested"])
def test_every_structure_as_evaluation(store, kind, structure):
    game = kind(structure=STRUCTURES[structure][1])
    with metrana.init("run", store=store) as run:
        played = {"eval-0": play(wrapped(game, run, options(evaluation=True)), 15)}
    assert_stored(store, episodes_of(game, played, options(), STRUCTURES[structure][1]), evaluation=True)


@games
def test_a_part_that_is_no_array_costs_only_itself(store, kind):
    game = kind(structure=lambda array: {"position": array, "order": "go", "lock": threading.Lock()})
    with metrana.init("run", store=store) as run, pytest.warns(MetranaWarning, match="observation/(order|lock)"):
        played = {"env-0": play(wrapped(game, run, options(strict=False)), 15)}
    assert_stored(store, episodes_of(game, played, options(), lambda array: {"position": array}))


@games
@pytest.mark.parametrize("checkpoint", [3, 1, -1], ids=["from the end", "from a checkpoint", "from the start"])
def test_a_resumed_run_holds_one_history(store, kind, checkpoint):
    given = options(record=None, terms=None)
    with metrana.init("run", store=store) as run:
        first = {"env-0": play(wrapped(kind(), run, given), 15)}
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        second = {"env-0": play(wrapped(game := kind(first_episode=50), run, given), 15, checkpoint + 1)}
    joined = script.resumed(first, checkpoint, second)
    assert_stored(store, episodes_of(game, joined, given))
    assert_total_env_steps(store, joined)


def _rank(run, rank, game, results):
    env = wrapped(game, run, options(env_prefix=f"rank{rank}"))
    results.send(play(env, 15))
    env.close()
    os._exit(0)


@games
def test_ranks_that_exit_right_after_closing_their_environments(store, kind):
    context, played = multiprocessing.get_context("fork"), {}
    with metrana.init("run", store=store) as run:
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(run, rank, game := kind(slot=3 * rank), theirs))
            process.start()
            process.join()
            assert process.exitcode == 0
            played[f"rank{rank}-0"] = ours.recv()
    assert_stored(store, episodes_of(game, played, options()))


def test_a_reward_after_death_counts_and_an_agent_can_come_back(store):
    class Respawning(Together):
        def step(self, actions):
            green_pay, green_done, red_done = next(self.steps)
            flags = {"red": red_done, "green": green_done}
            return {}, {"red": 1.0, "green": green_pay}, flags, dict.fromkeys(flags, False), {}

    game = Respawning()
    game.steps = iter(
        [(1.0, True, False), (0.0, True, False), (0.0, False, False), (2.0, True, False), (5.0, True, True)]
    )
    with metrana.init("run", store=store) as run:
        env = MetranaParallelWrapper(game, run, strict=True)
        env.reset()
        for _ in range(5):
            env.step({})
    steps = {"reward{agent=red}": dict.fromkeys(range(5), 1), "reward{agent=green}": {0: 1, 2: 0, 3: 2, 4: 5}}
    results = {"episode_reward{agent=red}": 5, "episode_reward{agent=green}": 8}
    assert_stored(store, {("env-0", 0): Episode(steps, results | {"episode_length": 5, "episode_truncated": 0})})
