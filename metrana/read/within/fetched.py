"""`FetchedEpisode`: everything that a run has of one episode."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.video import Video
from metrana.read.display.episode_page import episode_page
from metrana.read.within.replaying import Recording, replay


@dataclass(frozen=True, eq=False, repr=False)
class FetchedEpisode:
    """One episode, from `QueryClient.fetch_episode`. A notebook shows its charts, text and video.

    A labelled series, trace, text or video has its labels in its name: `reward{agent=red}`.

    Attributes:
        run, environment, episode, evaluation: Which episode it is.
        steps: A frame by `env_step`, with a column for each series.
        sparse_steps: For each series that has no point at some of those steps, the steps at which it has one.
        results: Its `EPISODE` points, by name. Empty while it is running.
        attributes: Its environment's attributes in this episode, by path.
        summaries: A frame by `component` of its observations and actions, with their `min`, `max`, `mean`, `std` and
            `at_bound`. It may have these where its traces were not kept.
        traces: Names to arrays whose first axis is the step, as they were logged. Empty if none was kept.
        first_traced_step: The lowest `env_step` of any trace; None if there are none.
        traced_steps: The `env_step` of each row of each trace. An agent that did not act at every step has gaps,
            and a trace that was cut begins late.
        missing_traces: A sentence that says why, if its traces were cut or not kept; otherwise None.
        final: What some traces were after the last step, such as the final observation.
        texts, videos: By name. One that was logged for steps is a dict by `env_step`.
        reset_state: What a wrapper kept in order to repeat the episode's reset, or None.
    """

    run: str
    environment: str
    episode: int
    evaluation: bool
    steps: pd.DataFrame
    sparse_steps: dict[str, np.ndarray]
    results: dict[str, float]
    attributes: dict[str, Any]
    summaries: pd.DataFrame
    traces: dict[str, np.ndarray]
    first_traced_step: int | None
    traced_steps: dict[str, np.ndarray]
    missing_traces: str | None
    final: dict[str, np.ndarray]
    texts: dict[str, Any]
    videos: dict[str, Any]
    reset_state: dict[str, Any] | None

    def replay(self, env: Any, path: str | os.PathLike[str] | None = None, *, fps: float | None = None) -> Video:
        """Play the recorded actions again from the same reset, and film them.

        The episode must come from a Gymnasium wrapper with `record=["action"]`, and its traces must have been kept.

        Args:
            env: One Gymnasium environment like those of the training, made with `render_mode="rgb_array"`.
            path: A file to save the video in.
            fps: By default the environment's `render_fps`, or 30.

        Returns:
            The video: a frame for the reset, then one after each step.

        Raises:
            ReplayError: if the episode cannot be replayed, or at the first step whose reward or ending differs.

        Examples:
            >>> import gymnasium
            >>> from metrana.integrations.gymnasium import MetranaWrapper
            >>> with metrana.init("pole") as run:
            ...     env = MetranaWrapper(gymnasium.make("CartPole-v1"), run, record=["action"])
            ...     _ = env.reset(seed=1)
            ...     while not env.step(0)[2]:
            ...         pass
            ...     env.close()
            >>> episode = QueryClient().fetch_episode("pole", "env-0", 0)
            >>> video = episode.replay(gymnasium.make("CartPole-v1", render_mode="rgb_array"), "fall.mp4")
            >>> video.frames == len(episode.steps) + 1
            True
        """
        name = f"episode {self.episode} of {self.environment!r}"
        recording = Recording(
            name, self.steps, self.results, self.traces, self.traced_steps, self.missing_traces, self.reset_state
        )
        video = replay(recording, env, fps)
        if path is not None:
            video.save(path)
        return video

    def __repr__(self) -> str:
        held = {"series": self.steps.columns, "traces": self.traces, "texts": self.texts, "videos": self.videos}
        listed = "".join(f", {kind}={list(names)}" for kind, names in held.items() if len(names))
        missing = f". {self.missing_traces}" if self.missing_traces else ""
        return f"<{self._title()}: {len(self.steps)} steps{listed}{missing}>"

    def _title(self) -> str:
        kind = "Evaluation episode" if self.evaluation else "Episode"
        return f"{kind} {self.episode} of {self.environment!r} in {self.run!r}"

    def _repr_html_(self) -> str:
        return episode_page(
            title=self._title(),
            facts={**self.results, **self.attributes},
            steps=self.steps,
            sparse_steps=self.sparse_steps,
            summaries=self.summaries,
            traces=self.traces,
            traced_steps=self.traced_steps,
            texts=self.texts,
            videos=self.videos,
            notes=[self.missing_traces] if self.missing_traces else [],
        )
