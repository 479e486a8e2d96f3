"""The moves of a turn-based environment. A move waits here until its agent's next turn shows what it earned."""

from collections import deque
from dataclasses import dataclass, field
from time import time
from typing import Any

from metrana.recording import EnvironmentRecorder, Recorder
from metrana.recording.environment import Policies
from metrana.recording.values import USUAL_NUMBERS, as_float, snapshot
from metrana.write.gathering.shortcut import RewardShortcut


@dataclass(slots=True)
class Turn:
    """One agent's move, with its metrics' `readings`, and the `rewards` and `infos` by agent to store with it."""

    agent: Any
    rl_step: int
    observation: Any
    action: Any
    readings: dict[str, Any] = field(default_factory=dict)
    rewards: dict[Any, Any] = field(default_factory=dict)
    infos: dict[Any, Any] = field(default_factory=dict)


class PendingTurns:
    """Hands one episode's moves to an `EnvironmentRecorder`, in order.

    Attributes:
        moved: The agents that have moved in this episode.
        up_next: After `begin_round`, the agent whose move has waited longest.
    """

    __slots__ = (
        "_earned",
        "_environment",
        "_open",
        "_policies",
        "_recorder",
        "_waiting",
        "moved",
        "reads_info",
        "up_next",
    )

    def __init__(self, recorder: Recorder, environment: EnvironmentRecorder, policies: Policies) -> None:
        self._recorder, self._environment, self._policies = recorder, environment, policies
        self.reads_info = bool(recorder.options.info_keys or recorder.options.terms)
        self.up_next: Any = None
        self._waiting: deque[Turn] = deque()
        self._open: dict[Any, Turn] = {}  # each agent's latest move, until its next turn
        self._earned: dict[Any, Any] = {}  # since that move; text, if one of the rewards was not a number
        self.moved: set[Any] = set()

    def add(self, move: Turn) -> None:
        self._waiting.append(move)
        self._open[move.agent] = move
        self.moved.add(move.agent)

    def earn(self, rewards: Any) -> None:
        earned = self._earned
        for agent, reward in rewards.items():
            try:
                earned[agent] = earned.get(agent, 0.0) + as_float(reward)
            except (TypeError, ValueError):  # the recorder reports it, and withholds the return
                earned[agent] = repr(reward)

    def settle(self, agent: Any, info: Any) -> None:
        """The agent's turn has come. What it earned before its first move counts towards that."""
        if (move := self._open.pop(agent, None)) is not None:
            move.rewards[agent] = self._earned.pop(agent, 0.0)
            if self.reads_info:
                move.infos[agent] = snapshot(info)

    def release(self) -> None:
        """Record the moves that are settled, up to the first that is not."""
        waiting, recorder, environment = self._waiting, self._recorder, self._environment
        while waiting and self._open.get(waiting[0].agent) is not waiting[0]:
            move = waiting.popleft()
            now, recorder.rl_step = recorder.rl_step, move.rl_step
            try:
                if move.action is not None:
                    environment.observe(move.observation, move.agent, self._policies)
                    environment.act(move.action, move.agent, self._policies)
                environment.step_agents(None, move.rewards, move.infos, self._policies, readings=move.readings)
            finally:
                recorder.rl_step = now

    def begin_round(self, agent: Any) -> list[Any]:
        """The agents that wait, if `go_round` can serve them: this one is first, and all moved at this RL step."""
        waiting, self.up_next = self._waiting, agent
        if not waiting or waiting[0].agent != agent or waiting[0].rl_step != self._recorder.rl_step:
            return []
        all_is_usual = len(waiting) == len(self._open) and str not in map(type, self._earned.values())
        return [move.agent for move in waiting] if all_is_usual else []

    def go_round(self, shortcut: RewardShortcut, rewards: Any, observation: Any, action: Any) -> None:
        """`up_next` has moved again. Record its earlier move, which then stands for the new one."""
        agent, earned, waiting = self.up_next, self._earned, self._waiting
        shortcut += time(), earned.pop(agent, 0.0)
        if (move := waiting[0]).action is not None:
            self._environment.observe(move.observation, agent, self._policies)
            self._environment.act(move.action, agent, self._policies)
        move.observation, move.action = observation, action
        waiting.rotate(-1)
        self.up_next = waiting[0].agent
        for agent in rewards:
            if type(reward := rewards[agent]) in USUAL_NUMBERS:
                earned[agent] = earned.get(agent, 0.0) + float(reward)
            else:
                shortcut.room = 0
                self.earn({agent: reward})

    def finish(self, infos: Any, *, ended: bool) -> None:
        """Record every move. If the episode has ended, an agent that never moved gets its reward at the last one."""
        for agent in list(self._open):
            self.settle(agent, infos.get(agent))
        if ended and self._waiting:
            last = self._waiting[-1]
            # An agent that is done but still listed is padded with zeros, which are no rewards.
            unpaid = {agent: reward for agent, reward in self._earned.items() if reward or agent not in self.moved}
            last.rewards = unpaid | last.rewards
        self.release()
