"""The methods of `Run` that log rollouts, text and video."""

from collections.abc import Mapping, Sequence
from typing import Any

from metrana.write.lifecycle.base import RunBase
from metrana.write.traces import media_calls, rollout_calls
from metrana.write.traces.media_calls import Placing, VideoWriter
from metrana.write.traces.rollout_arguments import checked_rollout

Arrays = Mapping[str, Any] | None
Labels = Mapping[str, str] | None


class RolloutMethods(RunBase):
    def log_rollout(
        self,
        rewards: Any,
        terminated: Any,
        truncated: Any = None,
        *,
        rl_step: int,
        time_axis: int | None,
        env_id: Sequence[str] | None = None,
        autoreset: Any = "SameStep",
        valid: Any = None,
        series: Arrays = None,
        terms: Arrays = None,
        traces: Arrays = None,
        attributes: Arrays = None,
        evaluation: bool | None = None,
        labels: Labels = None,
        finals: Arrays = None,
        after_reset: bool = False,
    ) -> None:
        """Log a trainer's buffer. Episodes, their steps and their returns are counted for you, from call to call.

        It writes `reward`, `episode_reward`, `episode_length`, `episode_truncated` and `total_env_steps`, as every
        integration does. Arrays may be NumPy's, torch's or JAX's, on any device, and are copied.

        Args:
            rewards: `[T, N]` or `[N, T]`, for T steps of N environments.
            terminated: Shaped like `rewards`: True at the last step of an episode that reached its end.
            truncated: Likewise, for an episode that was cut short.
            rl_step: The training iteration in which the steps were sampled.
            time_axis: 0 or 1. None says that the arrays are one step, `[N]`.
            env_id: N ids. By default `env-0` and so on, or `eval-0` for evaluation.
            autoreset: Under "NextStep", the entry after an episode's end is only a reset, and is dropped.
            valid: False where an entry is padding, or the agent did not act.
            series: Names to arrays shaped like `rewards`: further series of steps.
            terms: Names to arrays shaped like `rewards`: the parts of the reward. Each becomes the trace
                `terms/<name>`, and its sum the episode result of that name.
            traces: Names to arrays shaped like `rewards`, with any further axes, such as observations and actions.
            attributes: Names to `[N]` arrays, or arrays shaped like `rewards`. An episode takes its first step's.
            evaluation: Whether these are evaluation episodes.
            labels: Which agent this is. Make one call for each agent, before those of the next rollout.
            finals: Like `traces`, but read only where an episode ends: what the trace was after that step.
            after_reset: All these environments were reset before this rollout, so open episodes are abandoned.

        Examples:
            >>> rewards, done = np.ones((5, 2)), np.zeros((5, 2), bool)
            >>> done[2] = True
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_rollout(rewards, done, rl_step=0, time_axis=0, traces={"action": np.zeros((5, 2, 3))})
            >>> episode = QueryClient().fetch_episode("ppo-1", "env-1", 0)
            >>> episode.results["episode_reward"], episode.traces["action"].shape
            (3.0, (3, 3))
        """
        if self._control.active():
            rollout = checked_rollout(
                rewards,
                terminated,
                truncated,
                rl_step=rl_step,
                time_axis=time_axis,
                env_id=env_id,
                autoreset=autoreset,
                valid=valid,
                series=series,
                terms=terms,
                traces=traces,
                finals=finals,
                attributes=attributes,
                evaluation=evaluation,
                labels=labels,
                after_reset=after_reset,
            )
            self._control.log(rollout_calls.log_rollout, rollout, self._control.keep)

    def log_text(
        self,
        name: str,
        text: str | Sequence[str],
        rl_step: int | None = None,
        *,
        episode: Any = None,
        env_id: str | Sequence[str] | None = None,
        env_step: Any = None,
        labels: Labels = None,
        evaluation: bool | None = None,
    ) -> None:
        """Attach text to an episode, or to one of its steps. It is always kept. The same name and place replaces.

        Args:
            name: Such as "prompt" or "completion".
            text: A string, or for a list of ids a string for each.
            rl_step: What a rewind goes by. By default the highest so far.
            episode: One, or one for each id. By default that of the environment's latest step.
            env_id: An id, or a list of ids. The default is `"default"`.
            env_step: One, or one for each id. By default the text belongs to the whole episode.
            labels: Such as the agent that it is from.
            evaluation: Whether the episode is one of evaluation.

        Examples:
            >>> with metrana.init("grpo-1") as run:
            ...     run.log_rollout([1.0], [True], rl_step=0, time_axis=None, env_id=["sum"])
            ...     run.log_text("completion", "It is 4.", env_id="sum")
            >>> QueryClient().fetch_episode("grpo-1", "sum", 0).texts
            {'completion': 'It is 4.'}
        """
        placing = self._placing(name, rl_step, episode, env_id, env_step, labels, evaluation)
        self._control.log(media_calls.log_texts, text, placing)

    def log_video(
        self,
        name: str,
        video: Any,
        rl_step: int | None = None,
        *,
        episode: int | None = None,
        env_id: str | None = None,
        env_step: int | None = None,
        fps: float = 30,
        labels: Labels = None,
        evaluation: bool | None = None,
    ) -> None:
        """Attach a video to an episode, or to one of its steps. It is always kept. It needs the extra `video`.

        Frames are encoded on another thread, and only a few wait in memory, so a generator may yield any number.

        Args:
            name: Such as "camera". The same name and place replaces.
            video: A file's path, an array `[T, height, width, 3]`, or any iterable of frames.
            fps: Frames a second. A file keeps its own.
            rl_step, episode, env_id, env_step, labels, evaluation: As for `log_text`, with one id.

        Examples:
            >>> frames = (np.full((48, 64, 3), shade, np.uint8) for shade in range(20))
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_video("camera", frames, episode=0, env_id="env-0", fps=10)
            >>> QueryClient().fetch_episode("ppo-1", "env-0", 0).videos["camera"]
            Video(container='mp4', fps=10.0, frames=20)
        """
        placing = self._placing(name, rl_step, episode, env_id, env_step, labels, evaluation)
        media_calls.log_video(self._control.log, video, placing, fps)

    def open_video(
        self,
        name: str,
        rl_step: int | None = None,
        *,
        episode: int | None = None,
        env_id: str | None = None,
        env_step: int | None = None,
        fps: float = 30,
        labels: Labels = None,
        evaluation: bool | None = None,
    ) -> VideoWriter:
        """Begin a video that a loop adds to a frame at a time. It is stored when it or the run is closed.

        Args:
            name, rl_step, episode, env_id, env_step, fps, labels, evaluation: As for `log_video`.

        Returns:
            An object with `add(frame)` and `close()`, which is also a context manager.

        Examples:
            >>> with metrana.init("ppo-1") as run, run.open_video("camera", episode=0) as video:
            ...     for shade in range(20):
            ...         video.add(np.full((48, 64, 3), shade, np.uint8))
        """
        placing = self._placing(name, rl_step, episode, env_id, env_step, labels, evaluation)
        return VideoWriter(self._control.log, placing, fps)

    def _placing(self, *arguments: Any) -> Placing:
        placing = Placing(*arguments)
        if placing.episode is None:  # the latest step may still wait in an integration's backlog
            self._control.collect()
        return placing
