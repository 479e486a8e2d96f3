"""What a runner's environments returned, on each of RLlib's API stacks.

RLlib's episodes cannot tell: connectors have clipped their rewards before any callback sees them, and a turn-based
agent's reward is held back until it next observes. So a tap reads the results where they enter the runner, and takes
only the clock and the policies from the episode.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from metrana.recording.batches import shares
from metrana.recording.values import snapshot
from metrana.rllib.patching import watch, wrap

_ONLY_AGENT = "agent0"  # what the old stack calls the agent of a single-agent environment


# One environment's step: its env step, reward and info, whether it cut the episode short, and a function from agents to
# policies. Where there is such a function, the reward and the info map agents to theirs.
Step = tuple[int, Any, Any, bool, Callable[[Any], Any] | None]


class PendingTraces:
    """Observations and actions for traces and summaries, by slot and then by agent. A single agent is None."""

    def __init__(self) -> None:
        self.pending: dict[int, dict[Any, Any]] = {}  # what each agent has seen and not yet acted on
        self.acted: dict[int, list[tuple[Any, Any, Any]]] = {}  # in the latest step: agent, observation, action

    def see(self, slot: int, observations: Any, *, reset: bool) -> None:
        if isinstance(observations, Mapping):  # the old stack passes an error in their place
            self.pending[slot] = ({} if reset else self.pending.get(slot, {})) | snapshot(observations)

    def act(self, slot: int, actions: Mapping[Any, Any]) -> None:
        pending = self.pending.get(slot, {})
        self.acted[slot] = [(agent, pending.pop(agent, None), action) for agent, action in actions.items()]


class OutOfReach:
    """Stands in for an environment that is no object in the runner's process."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"cannot read {name!r}: the environment runs in another process or is natively vectorised. "
            "Put the value in its info and name it in info_keys."
        )


def _unwrapped(environments: Any, slot: int) -> Any:
    if not environments or type(environments[slot]).__name__ == "ActorHandle":
        return OutOfReach()
    return getattr(environments[slot], "unwrapped", environments[slot])


def _cut_short(terminated: Any, truncated: Any) -> bool:
    """An episode that terminates on its last allowed step does not count as cut short."""
    if isinstance(truncated, dict):
        return bool(truncated.get("__all__")) and not terminated.get("__all__")
    return bool(truncated) and not terminated


class VectorTap:
    """The current stack, whose runners step one vector environment.

    Attributes:
        traces: For several agents, whose observations wait for their turns.
        actions: For a single agent, in place of `traces`: each slot's latest. None if they are not wanted.
        observations: Likewise, what each slot's latest step or reset returned.
        earlier_observations: Likewise, what those actions were chosen from.
    """

    def __init__(self, vector: Any, offer: Callable[[Any, Any, int], bool], *, traced: bool) -> None:
        """`offer` gets the actions, the result and the size of a step of single agents, and says if it has taken it."""
        self._offer = offer
        self._multi_agent = hasattr(vector.unwrapped, "single_action_spaces")
        self.traces = PendingTraces() if traced and self._multi_agent else None
        self.actions: Any = () if traced and not self._multi_agent else None
        self.observations: Any = None
        self.earlier_observations: Any = None
        self._actions_by_agent: Any = None
        self._environments = getattr(vector.unwrapped, "envs", None)
        self._slots = list(range(vector.num_envs))
        self._spaces = [getattr(vector, f"single_{kind}_space", None) for kind in ("observation", "action")]
        self._rewards: Any = ()
        self._terminated: Any = ()
        self._truncated: Any = ()
        self._infos: Any = ()
        self._unreported: set[int] = set()
        self._episodes: dict[int, Any] = {}
        watch(vector, "reset", self._on_reset)
        wrap(vector, "step", self._step)

    def environment(self, slot: int) -> Any:
        return _unwrapped(self._environments, slot)

    def action_space_of(self, agent: Any) -> Any:
        return self._spaces[1] if agent is None else self.environment(0).get_action_space(agent)

    def reset_info(self, slot: int, episode: Any) -> Any:
        self._unreported.discard(slot)  # under next-step autoreset, a reset arrives as a step
        self._episodes[slot] = episode
        if self.traces:
            self.traces.see(slot, self.observations[slot], reset=True)
        return self._infos[slot]

    def step(self, slot: int, episode: Any) -> Step:
        self._unreported.discard(slot)
        self._episodes[slot] = episode
        if self.traces:
            self.traces.act(slot, self._actions_by_agent[slot])
            self.traces.see(slot, self.observations[slot], reset=False)
        reward, info = self._rewards[slot], self._infos[slot]
        # `len(episode)` would count only this sample's chunk.
        if self._multi_agent:
            cut_short = _cut_short(self._terminated[slot], self._truncated[slot])
            return episode.env_t - 1, reward, info, cut_short, episode.module_for
        return episode.t - 1, reward, info, self._truncated[slot] and not self._terminated[slot], None

    def forget(self, slot: int) -> None:
        self._episodes.pop(slot, None)

    def unreported(self) -> list[tuple[int, Any]]:
        """Sampling by episodes stops in the middle of a round of callbacks, when all slots have already stepped."""
        return [(slot, self._episodes[slot]) for slot in sorted(self._unreported & self._episodes.keys())]

    def _by_slot(self, batch: Any, space: Any) -> Any:
        """A copy, since connectors and the vector itself may write to the batch."""
        if type(batch) is not np.ndarray or batch.dtype.kind not in "biuf":
            return shares(snapshot(batch), self._slots, space)
        return batch.copy()

    def _on_reset(self, result: Any) -> None:
        self.observations, self._infos = result
        if self.actions is not None:
            self.observations = self._by_slot(self.observations, self._spaces[0])
        self._unreported.clear()

    def _step(self, step: Callable[[Any], Any], actions: Any) -> Any:
        if self.actions is not None:
            self.actions, self.earlier_observations = self._by_slot(actions, self._spaces[1]), self.observations
        elif self.traces:
            self._actions_by_agent = snapshot(actions)
        result = step(actions)
        self.observations, self._rewards, self._terminated, self._truncated, self._infos = result
        if self.actions is not None:
            self.observations = self._by_slot(self.observations, self._spaces[0])
        if self._multi_agent or not self._offer(self.actions, result, len(self._slots)):
            self._unreported.update(self._slots)
        return result


class BaseEnvTap:
    """The old stack, whose workers poll a `BaseEnv`."""

    # It has `traces` for a single agent too.
    actions: Any = None
    observations: Any = None
    earlier_observations: Any = None

    def __init__(self, base_env: Any, multi_agent: bool, traced: bool) -> None:
        self.traces = PendingTraces() if traced else None
        self._observations: dict[int, Any] = {}
        self._base_env = base_env
        self._multi_agent = multi_agent
        self._results: dict[int, tuple[Any, bool]] = {}  # the rewards by agent, and whether it was cut short
        self._infos: dict[int, Any] = {}
        # These see a multi-agent step before its rewards are held back.
        self._states = getattr(base_env, "env_states", ())
        for slot, state in enumerate(self._states):
            wrap(state, "observe", partial(self._on_observe, slot))
        watch(base_env, "poll", self._on_poll)
        watch(base_env, "try_reset", self._on_reset)
        if traced:
            wrap(base_env, "send_actions", self._send_actions)

    @classmethod
    def of(cls, worker: Any, *, traced: bool) -> "BaseEnvTap":
        base_env = worker.async_env
        if hasattr(base_env, "vector_env"):
            return cls(base_env, False, traced)
        has_agents = hasattr(base_env, "env_states") or getattr(base_env, "multiagent", False)
        return cls(base_env, has_agents or set(worker.policy_dict) != {"default_policy"}, traced)

    def environment(self, slot: int) -> Any:
        return _unwrapped(self._base_env.get_sub_environments(), slot)

    def action_space_of(self, agent: Any) -> Any:
        space = self._base_env.action_space
        by_agent = getattr(space, "spaces", space)
        return by_agent[agent] if isinstance(by_agent, Mapping) and agent in by_agent else space

    def reset_info(self, slot: int, episode: Any) -> Any:
        if self.traces:
            self.traces.see(slot, self._by_agent(self._observations.get(slot)), reset=True)
        infos = self._infos.get(slot) or {}
        return infos if self._multi_agent else infos.get(_ONLY_AGENT)

    def step(self, slot: int, episode: Any) -> Step:
        (rewards, cut_short), infos = self._results[slot], self._infos.get(slot) or {}
        env_step = episode.length - 1
        if self.traces:
            self.traces.see(slot, self._by_agent(self._observations.get(slot)), reset=False)
        if self._multi_agent:
            return env_step, rewards, infos, cut_short, episode.policy_for
        return env_step, rewards.get(_ONLY_AGENT), infos.get(_ONLY_AGENT), cut_short, None

    def forget(self, slot: int) -> None:
        pass

    def unreported(self) -> list[tuple[int, Any]]:
        return []

    def _by_agent(self, values: Any) -> Any:
        return values if self._multi_agent or not isinstance(values, Mapping) else {None: values.get(_ONLY_AGENT)}

    def _send_actions(self, send: Callable[[Any], None], actions: Mapping[int, Any]) -> None:
        assert self.traces is not None
        for slot, by_agent in snapshot(actions).items():
            self.traces.act(slot, self._by_agent(by_agent))
        send(actions)

    def _on_observe(
        self, slot: int, observe: Any, obs: Any, rewards: Any, ends: Any, truncated: Any, infos: Any
    ) -> None:
        self._results[slot] = dict(rewards), _cut_short(ends, truncated)
        observe(obs, rewards, ends, truncated, infos)

    def _on_poll(self, result: Any) -> None:
        observations, rewards, ends, truncated, infos, _ = result
        self._observations.update(observations)
        self._infos.update(infos)
        if not self._states:
            for slot in rewards:
                self._results[slot] = rewards[slot], _cut_short(ends.get(slot), truncated.get(slot))

    def _on_reset(self, result: Any) -> None:
        if isinstance(result, tuple) and isinstance(result[1], Mapping):
            self._observations.update(result[0] or {})
            self._infos.update(result[1])


Tap = VectorTap | BaseEnvTap
