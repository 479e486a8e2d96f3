"""Wrappers that record every step of every agent of a PettingZoo environment."""

import copy
import weakref
from collections.abc import Collection, Iterable, Mapping
from time import time
from typing import Any, NoReturn

import numpy as np
from typing_extensions import Unpack

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.recording import EnvironmentRecorder
from metrana.recording.environment import Policies
from metrana.recording.options import RecordingKeywords, RecordingOptions
from metrana.recording.values import USUAL_NUMBERS, snapshot
from metrana.write.control import control_of
from metrana.write.gathering.shortcut import NO_SHORTCUT

with needs_extra("pettingzoo"):
    from pettingzoo import AECEnv, ParallelEnv
    from pettingzoo.utils import wrappers
    from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from ._clocked import Clocked
from ._turns import PendingTurns, Turn

__all__ = ["MetranaAECWrapper", "MetranaParallelWrapper"]

# Most environments come inside some of these, which keep no rewards or agents of their own.
_ONLY_CHECKING = (
    wrappers.AssertOutOfBoundsWrapper,
    wrappers.CaptureStdoutWrapper,
    wrappers.ClipOutOfBoundsWrapper,
    wrappers.OrderEnforcingWrapper,
    wrappers.TerminateIllegalWrapper,
)


class _Recording(Clocked):
    """What the two wrappers share."""

    env: Any
    _takes: type[Any]

    def __init__(
        self,
        env: Any,
        run: Run,
        *,
        steps_per_rl_step: int | None = None,
        policies: Policies = None,
        **options: Unpack[RecordingKeywords],
    ) -> None:
        if not isinstance(env, self._takes):
            raise MetranaValidationError(f"env is {_kind_of(env)}.")
        if not (policies is None or callable(policies) or isinstance(policies, Mapping)):
            raise MetranaValidationError(f"policies must be a mapping or a function of the agent, not {policies!r}.")
        super().__init__(env)  # type: ignore[call-arg]
        (self._env_id,) = self._set_up(run, RecordingOptions.of(type(self).__name__, options), 1, steps_per_rl_step)
        self._policies, self._unwrapped, self._state = policies, env.unwrapped, _holder_of_state(env)
        self._watches, self._shortcut = self._recorder.options.watches, NO_SHORTCUT

    def close(self) -> Any:
        """Store all that was recorded, then close the environment."""
        self._stop()
        return self.env.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, such as a planner's, has no wrapper: its steps would be taken for the original's."""
        return copy.deepcopy(self.env, memo)

    def __reduce__(self) -> NoReturn:
        raise MetranaValidationError(
            "Copies of this wrapper would all be recorded as one environment. Wrap each copy, with its own env_prefix."
        )

    def _begin(self, infos: Any) -> bool:
        """After a reset. False if the run is disabled."""
        self._shortcut.room = 0
        if self._clock.start():
            self._recorder.forget_environments()
            self._environment = EnvironmentRecorder(self._recorder, self._env_id)
            self._environment.action_space_of = self.env.action_space
            self._hand_over_when_the_run_closes()
        if self._clock.started:
            self._environment.reset(self._unwrapped, infos)
        return self._clock.started

    def _hand_over_when_the_run_closes(self) -> None:
        hand_over = weakref.WeakMethod(self._hand_over)  # the run must not keep every environment alive
        control_of(self._recorder.run).before_close(lambda: (method := hand_over()) and method())

    def _after_rewind(self) -> None:
        super()._after_rewind()
        self._hand_over_when_the_run_closes()  # a rewind closes the run and opens it again

    def _counts(self) -> bool:
        """Count a step, and say whether it belongs to an episode."""
        running = self._clock.started and self._environment.running
        if self._clock.tick(int(running)) and not running:
            self._report_step_after_end()
        return running

    def _open_shortcut(self, agents: list[Any], per_step: int) -> None:
        channels = self._environment.reward_channels(agents, self._policies)
        if len(channels) == len(agents) > 0:
            self._shortcut = self._clock.open_shortcut((0,), channels, per_step)

    def _drop_episode(self, error: Exception) -> None:
        self._environment.abandon()  # it may lack a step now
        self._recorder.guard.report("a step", error)


class MetranaParallelWrapper(_Recording, BaseParallelWrapper):
    """Records a `ParallelEnv` as `env-0`, with the label `agent`, and changes nothing that it returns.

    An episode ends when every agent is done. Agents may join and leave on the way.

    Args:
        env: The environment, whose rewards are stored as this wrapper sees them.
        run: What `metrana.init` returned. Closing the wrapper leaves it open.
        steps_per_rl_step: Advance `rl_step` after this many steps. By default you set it yourself.
        policies: A mapping, or a function, from an agent to its `policy` label.
        **options: The recording options, which `RecordingKeywords` lists. `info_keys` and `terms` are read from each
            agent's `info`, and `env_attributes` is given all the agents' `infos`.

    Examples:
        >>> from mpe2 import simple_spread_v4
        >>> with metrana.init("spread") as run:
        ...     env = MetranaParallelWrapper(simple_spread_v4.parallel_env(), run)
        ...     _ = env.reset(seed=0)
        ...     _ = env.step(dict.fromkeys(env.agents, 0))
        >>> list(QueryClient().fetch_episode("spread", "env-0", 0).steps)
        ['reward{agent=agent_0}', 'reward{agent=agent_1}', 'reward{agent=agent_2}']
    """

    _takes = ParallelEnv
    _agents: list[Any]  # those of the shortcut, in the order of their rewards
    _done: frozenset[Any] = frozenset()  # agents that are done, though the environment still lists them

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        """Reset the environment. An episode that had not ended keeps its steps, and gets no episode series."""
        result, self._done = self.env.reset(*arguments, **keywords), frozenset()
        with self._recorder.guard.watch("a reset"):
            if self._begin(result[1]):
                self._observe(result[0])
        return result

    def step(self, actions: Any) -> Any:
        """Step the environment, and record the step."""
        if self._watches and self._clock.started:
            with self._recorder.guard.watch("the actions"):
                for agent in self.env.agents:
                    if agent not in self._done:
                        self._environment.act(actions.get(agent), agent, self._policies)
        result, shortcut = self.env.step(actions), self._shortcut
        if len(shortcut) < shortcut.room:
            try:
                row = [time(), *result[1].values()]
                if [*result[1]] == self._agents and USUAL_NUMBERS.issuperset(map(type, row)):
                    if not self._state.agents:
                        shortcut += row
                        self._environment.end(truncated=_cut_short(result[3], result[2], result[3]), infos=result[4])
                        return result
                    if True not in result[2].values() and True not in result[3].values():
                        shortcut += row
                        self._observe(result[0])
                        return result
            except Exception as error:
                self._drop_episode(error)
        if self._counts():
            try:
                self._record(*result)
            except Exception as error:
                self._drop_episode(error)
            self._clock.tock()
            if self._environment.only_rewards and self._environment.running and not self._done:
                self._agents = list(result[1])
                self._open_shortcut(self._agents, len(self._agents))
        return result

    def _record(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> None:
        if self._state.agents and not (self._done or any(terminations.values()) or any(truncations.values())):
            self._environment.step_agents(self._unwrapped, rewards, infos, self._policies)
            self._observe(observations)
            return
        flagged = {agent for flags in (terminations, truncations) for agent, flag in flags.items() if flag}
        # Many environments never take an agent out of `agents`, and pad its steps with zeros once it is done. One that
        # is no longer flagged has come back to life.
        padded = {agent for agent in self._done if agent in flagged or agent not in terminations}
        if padded:  # a real reward, such as a team's for winning, still counts
            rewards = {agent: reward for agent, reward in rewards.items() if agent not in padded or np.any(reward)}
            infos = {agent: info for agent, info in infos.items() if agent not in padded or agent in rewards}
        self._environment.step_agents(self._unwrapped, rewards, infos, self._policies)
        self._observe(observations, padded)
        agents = frozenset(self._state.agents)
        self._done = agents & (flagged | padded)
        if self._done == agents or "__all__" in flagged:
            self._environment.end(truncated=_cut_short(flagged - padded, terminations, truncations))

    def _observe(self, observations: Any, padded: Collection[Any] = ()) -> None:
        if not self._watches:
            return
        with self._recorder.guard.watch("the observations"):
            for agent in observations:
                if agent not in padded:
                    self._environment.observe(observations[agent], agent, self._policies)


class MetranaAECWrapper(_Recording, BaseWrapper):
    """Records a turn-based `AECEnv` as `env-0`, with the label `agent`, and changes nothing that it returns.

    A step is one agent's move. Its reward and `info` are those that `last()` gives that agent at its next turn. The
    `step(None)` of an agent that is done is not a step. It takes the arguments of `MetranaParallelWrapper`.

    Examples:
        >>> from mpe2 import simple_spread_v4
        >>> with metrana.init("spread") as run:
        ...     env = MetranaAECWrapper(simple_spread_v4.env(max_cycles=2), run)
        ...     env.reset(seed=0)
        ...     for agent in env.agent_iter():
        ...         observation, reward, terminated, truncated, info = env.last()
        ...         env.step(None if terminated or truncated else 0)
        >>> QueryClient().fetch_episode("spread", "env-0", 0).results["episode_length"]
        6.0
    """

    _takes = AECEnv
    _turns: PendingTurns | None = None
    _owed: dict[Any, Any]  # what `last()` would have given each agent before a `step(None)`

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        """Reset the environment. An episode that had not ended keeps its steps, and gets no episode series."""
        self._hand_over()
        result = self.env.reset(*arguments, **keywords)
        with self._recorder.guard.watch("a reset"):
            if self._begin(self._state.infos):
                self._turns, self._observed = PendingTurns(self._recorder, self._environment, self._policies), None
        return result

    def observe(self, agent: Any) -> Any:
        """The agent's observation. The wrapper never asks for one itself, since that could draw random numbers."""
        observation = self.env.observe(agent)
        if self._watches and self._turns is not None and agent == self._state.agent_selection:
            with self._recorder.guard.watch("an observation"):
                self._observed = snapshot(observation)
        return observation

    def step(self, action: Any) -> Any:
        """Make the selected agent's move, and record it."""
        turns, move = self._turns, None
        if turns is None:
            if not self._clock.started:
                self._clock.tick(0)  # reports it
            elif action is not None:
                self._report_step_after_end()
            return self.env.step(action)
        shortcut, state = self._shortcut, self._state
        if len(shortcut) < shortcut.room and action is not None and (agent := turns.up_next) == state.agent_selection:
            made, self._observed = (self._observed, snapshot(action) if self._watches else None), None
            result = self.env.step(action)
            try:
                turns.go_round(shortcut, state.rewards, *made)
                if state.terminations.get(agent, True) or state.truncations.get(agent):
                    self._end_if_over(turns)
            except Exception as error:
                self._drop_episode(error)
            return result
        shortcut.room = 0
        try:
            move = self._begin_turn(turns, action)
        except Exception as error:
            self._drop_episode(error)
        result = self.env.step(action)
        try:
            self._end_turn(turns, move)
        except Exception as error:
            self._drop_episode(error)
        return result

    def _begin_turn(self, turns: PendingTurns, action: Any) -> Turn | None:
        """None for an agent that is done, and only leaves."""
        env, observed = self._state, self._observed
        agent, self._observed = env.agent_selection, None
        turns.settle(agent, env.infos.get(agent) if turns.reads_info else None)
        if action is None and (env.terminations[agent] or env.truncations[agent]):
            self._owed = dict(env._cumulative_rewards)
            return None
        return Turn(agent, 0, observed, snapshot(action) if self._watches else None)

    def _end_turn(self, turns: PendingTurns, move: Turn | None) -> None:
        env, recorder = self._state, self._recorder
        if move is None:  # some environments leave the previous move's `rewards` standing at such a step
            owed, before = env._cumulative_rewards, self._owed
            turns.earn({agent: pay for agent, pay in env.rewards.items() if owed.get(agent) != before.get(agent)})
        else:
            turns.earn(env.rewards)
        if move is not None and self._counts():
            move.rl_step = recorder.rl_step
            for metric in recorder.metrics:
                move.readings[metric.name] = metric.read(self._unwrapped)
            turns.add(move)
        if not self._end_if_over(turns):
            turns.release()
        if move is not None:
            self._clock.tock()
            environment = self._environment
            if environment.only_rewards and environment.running and (agents := turns.begin_round(env.agent_selection)):
                self._open_shortcut(agents, 1)

    def _end_if_over(self, turns: PendingTurns) -> bool:
        terminations, truncations = self._state.terminations, self._state.truncations
        for agent in self._state.agents:
            if not (terminations.get(agent) or truncations.get(agent)):
                return False
        self._turns = None
        turns.finish(self._state.infos, ended=True)
        self._environment.end(truncated=_cut_short(truncations, terminations, truncations), infos=self._state.infos)
        return True

    def _hand_over(self) -> None:
        if (turns := self._turns) is not None and turns.moved:
            self._turns = None
            with self._recorder.guard.watch("the last moves"):
                turns.finish(self._state.infos, ended=False)


def _holder_of_state(env: Any) -> Any:
    """The outermost layer that may have agents and rewards of its own. Reading them through wrappers is slow."""
    while type(env) in _ONLY_CHECKING:
        env = env.env
    return env


def _cut_short(last_agents: Iterable[Any], terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]) -> bool:
    return any(truncations.get(agent) and not terminations.get(agent) for agent in last_agents)


def _kind_of(env: Any) -> str:
    if isinstance(env, AECEnv):
        return "turn-based: wrap it in MetranaAECWrapper"
    if isinstance(env, ParallelEnv):
        return "a ParallelEnv: wrap it in MetranaParallelWrapper"
    return f"a {type(env).__name__}, not a PettingZoo environment. For Gymnasium's, use metrana.integrations.gymnasium"
