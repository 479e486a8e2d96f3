"""Playing an episode's recorded actions again in an environment that the caller has made.

The store gives numbers and plain JSON only. It never names a class, a module or an environment to load.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metrana.model.errors import MetranaQueryError, MetranaWarning
from metrana.model.video import Video, encode

_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
}
_TOLERANCE = 1e-6  # relative; trainers round rewards and observations to float32


class ReplayError(MetranaQueryError):
    """An episode cannot be replayed, or went another way. `env_step` is where it did, or None."""

    def __init__(self, message: str, env_step: int | None = None) -> None:
        super().__init__(message)
        self.env_step = env_step


class Recording(NamedTuple):
    """What a replay needs of a `FetchedEpisode`. `name` is for messages."""

    name: str
    steps: pd.DataFrame
    results: Mapping[str, float]
    traces: Mapping[str, np.ndarray]
    traced_steps: Mapping[str, np.ndarray]
    missing_traces: str | None
    reset_state: Mapping[str, Any] | None


def replay(episode: Recording, env: Any, fps: float | None) -> Video:
    if hasattr(env, "num_envs") or not (hasattr(env, "step") and hasattr(env, "action_space")):
        raise ReplayError(f"a replay needs one Gymnasium environment, not {type(env).__name__}")
    if getattr(env, "render_mode", None) != "rgb_array":
        raise ReplayError('a replay needs an environment that was made with render_mode="rgb_array"')
    count = _replayable_steps(episode)
    rate = (env.metadata.get("render_fps") or 30) if fps is None else fps
    return encode(_frames(episode, env, count), rate).result()


def _replayable_steps(episode: Recording) -> int:
    def refuse(cause: str) -> ReplayError:
        return ReplayError(f"{episode.name} cannot be replayed: {cause}")

    acted = [steps for name, steps in episode.traced_steps.items() if name.partition("/")[0] == "action"]
    if not episode.traces:
        cause = episode.missing_traces or "it has no traces."
        raise refuse(f'{cause} Record with record=["action"]; keep="all" keeps those of every episode.')
    if not acted:
        raise refuse('its actions were not recorded. Pass record=["action"] to the wrapper.')
    if acted[0][0]:
        raise refuse(f"its actions begin at step {acted[0][0]}. Give open episodes more memory, with Keep(open_mb=).")
    if episode.reset_state is None:
        raise refuse("what its reset depended on was not kept. Only the Gymnasium wrappers keep it.")
    count = max(len(episode.steps), len(acted[0]))
    if any(not np.array_equal(steps, np.arange(len(acted[0]))) for steps in acted) or len(acted[0]) < count:
        raise refuse("some of its steps have no recorded action.")
    if "reward" not in episode.steps or not np.array_equal(episode.steps.index, np.arange(count)):
        raise refuse("some of its steps have no stored reward to check against.")
    return count


def _frames(episode: Recording, env: Any, count: int) -> Iterator[np.ndarray]:
    rewards, agrees = episode.steps["reward"].to_numpy(), True
    observation = _reset(env, episode.reset_state or {})
    yield np.asarray(env.render())
    for step in range(count):
        if agrees and not (agrees := _is_recorded(observation, "observation", episode, step)):
            warnings.warn(
                f"the replay's observation differs from the recorded one at step {step}. Unless a wrapper changed the "
                "observations in training, the video does not show this episode.",
                MetranaWarning,
                stacklevel=5,
            )
        observation, reward, terminated, truncated, _ = env.step(_action(env.action_space, "action", episode, step))
        if not _is_close(reward, rewards[step]):
            raise _diverged(step, f"its reward is {float(reward)!r}, and the stored one {float(rewards[step])!r}")
        if (terminated or truncated) and step < count - 1:
            raise _diverged(step, f"it ends there, and the stored episode goes on to step {count - 1}")
        if step == count - 1 and not terminated and episode.results.get("episode_truncated") == 0:
            raise _diverged(step, "the stored episode terminates there, and the replay does not")
        yield np.asarray(env.render())


def _diverged(step: int, how: str) -> ReplayError:
    return ReplayError(
        f"the replay diverges at step {step}: {how}. The environment must be made and wrapped as in training, and "
        "take all its randomness from np_random.",
        step,
    )


def _reset(env: Any, state: Mapping[str, Any]) -> Any:
    if (random_state := state.get("np_random")) is not None:
        try:
            generator = _GENERATORS[random_state["bit_generator"]](0)
            generator.state = random_state
        except (KeyError, TypeError, ValueError, OverflowError, IndexError) as error:
            raise ReplayError(f"the stored state of np_random is not that of a NumPy generator: {error!r}") from error
        env.unwrapped.np_random = np.random.Generator(generator)
    return env.reset(seed=state.get("seed"), options=state.get("options"))[0]


def _action(space: Any, name: str, episode: Recording, step: int) -> Any:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        return {key: _action(part, f"{name}/{key}", episode, step) for key, part in parts.items()}
    if isinstance(parts, tuple):
        return tuple(_action(part, f"{name}/{index}", episode, step) for index, part in enumerate(parts))
    if name not in episode.traces or np.size(episode.traces[name][step]) != np.prod(space.shape or ()):
        raise ReplayError(f"the recorded actions do not fit this environment, whose {name} is {space}")
    return episode.traces[name][step].copy()


def _is_recorded(value: Any, name: str, episode: Recording, step: int) -> bool:
    """True as well for what was not recorded, or was cut."""
    if name in episode.traces:
        steps = episode.traced_steps[name]
        row = int(steps.searchsorted(step))
        return row == len(steps) or steps[row] != step or _is_close(value, episode.traces[name][row])
    parts = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple) else ()
    return all(_is_recorded(part, f"{name}/{key}", episode, step) for key, part in parts)


def _is_close(given: Any, stored: Any) -> bool:
    given, stored = np.ravel(given), np.ravel(stored)
    return given.shape == stored.shape and np.allclose(given, stored, rtol=_TOLERANCE, atol=1e-12, equal_nan=True)
