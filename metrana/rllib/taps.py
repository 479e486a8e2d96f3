"""What a runner's environments returned, on each of RLlib's API stacks.

RLlib's episodes cannot tell: connectors have clipped their rewards before any callback sees them, and a turn-based
agent's reward is held back until it next observes. So a tap reads the results where they enter the runner, and takes
only the clock and the policies from the episode.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from metrana.rllib.patching import watch, wrap

_ONLY_AGENT = "agent0"  # what the old stack calls the agent of a single-agent environment


class Step(NamedTuple):
    """One environment's step. With `policies`, the reward and the info map agents to theirs."""

    env_step: int
    reward: Any
    info: Any
    cut_short: bool
    policies: Callable[[Any], Any] | None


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
    """An episode that terminates on its last allowed step was not."""
    if isinstance(truncated, dict):
        return bool(truncated.get("__all__")) and not terminated.get("__all__")
    return bool(truncated) and not terminated


class VectorTap:
    """The current stack, whose runners step one vector environment."""

    def __init__(self, vector: Any) -> None:
        self._environments = getattr(vector.unwrapped, "envs", None)
        self._multi_agent = hasattr(vector.unwrapped, "single_action_spaces")
        self._rewards: Any = ()
        self._terminated: Any = ()
        self._truncated: Any = ()
        self._infos: Any = ()
        self._unreported: set[int] = set()
        self._episodes: dict[int, Any] = {}
        watch(vector, "reset", self._on_reset)
        watch(vector, "step", self._on_step)

    def environment(self, slot: int) -> Any:
        return _unwrapped(self._environments, slot)

    def reset_info(self, slot: int, episode: Any) -> Any:
        self._unreported.discard(slot)  # under next-step autoreset, a reset arrives as a step
        self._episodes[slot] = episode
        return self._infos[slot]

    def step(self, slot: int, episode: Any) -> Step:
        self._unreported.discard(slot)
        self._episodes[slot] = episode
        reward, info = self._rewards[slot], self._infos[slot]
        cut_short = _cut_short(self._terminated[slot], self._truncated[slot])
        # `len(episode)` would count only this sample's chunk.
        if self._multi_agent:
            return Step(episode.env_t - 1, reward, info, cut_short, episode.module_for)
        return Step(episode.t - 1, reward, info, cut_short, None)

    def forget(self, slot: int) -> None:
        self._episodes.pop(slot, None)

    def unreported_steps(self) -> Iterator[tuple[int, Step]]:
        """Sampling by episodes stops in the middle of a round of callbacks, when all slots have already stepped."""
        for slot in sorted(self._unreported & self._episodes.keys()):
            yield slot, self.step(slot, self._episodes[slot])

    def _on_reset(self, result: Any) -> None:
        self._infos = result[1]
        self._unreported.clear()

    def _on_step(self, result: Any) -> None:
        _, self._rewards, self._terminated, self._truncated, self._infos = result
        self._unreported.update(range(len(self._rewards)))


class BaseEnvTap:
    """The old stack, whose workers poll a `BaseEnv`."""

    def __init__(self, base_env: Any, multi_agent: bool) -> None:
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

    @classmethod
    def of(cls, worker: Any) -> "BaseEnvTap":
        base_env = worker.async_env
        if hasattr(base_env, "vector_env"):
            return cls(base_env, multi_agent=False)
        has_agents = hasattr(base_env, "env_states") or getattr(base_env, "multiagent", False)
        return cls(base_env, multi_agent=has_agents or set(worker.policy_dict) != {"default_policy"})

    def environment(self, slot: int) -> Any:
        return _unwrapped(self._base_env.get_sub_environments(), slot)

    def reset_info(self, slot: int, episode: Any) -> Any:
        infos = self._infos.get(slot) or {}
        return infos if self._multi_agent else infos.get(_ONLY_AGENT)

    def step(self, slot: int, episode: Any) -> Step:
        (rewards, cut_short), infos = self._results[slot], self._infos.get(slot) or {}
        env_step = episode.length - 1
        if self._multi_agent:
            return Step(env_step, rewards, infos, cut_short, episode.policy_for)
        return Step(env_step, rewards.get(_ONLY_AGENT), infos.get(_ONLY_AGENT), cut_short, None)

    def forget(self, slot: int) -> None:
        pass

    def unreported_steps(self) -> Iterator[tuple[int, Step]]:
        return iter(())

    def _on_observe(
        self, slot: int, observe: Any, obs: Any, rewards: Any, ends: Any, truncated: Any, infos: Any
    ) -> None:
        self._results[slot] = dict(rewards), _cut_short(ends, truncated)
        observe(obs, rewards, ends, truncated, infos)

    def _on_poll(self, result: Any) -> None:
        _, rewards, ends, truncated, infos, _ = result
        self._infos.update(infos)
        if not self._states:
            for slot in rewards:
                self._results[slot] = rewards[slot], _cut_short(ends.get(slot), truncated.get(slot))

    def _on_reset(self, result: Any) -> None:
        if isinstance(result, tuple) and isinstance(result[1], Mapping):
            self._infos.update(result[1])


Tap = VectorTap | BaseEnvTap
