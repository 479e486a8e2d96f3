"""`log_text`, `log_video` and `open_video`."""

import os
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.model.video import Encoder, Video, check_video_size, encode, read_video
from metrana.store.records.episode_media import MediaPlace, Text, Texts, Videos
from metrana.store.records.kind import WEIGHT_BYTES
from metrana.store.tables import WHOLE_EPISODE
from metrana.write.calls.buffer import text_weight
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import (
    DEFAULT_ENVIRONMENT,
    as_position,
    as_positions,
    check_name,
    check_text,
    refuse,
    series_identity,
)
from metrana.write.traces.blocks import named
from metrana.write.traces.rollout_arguments import as_numbers
from metrana.write.traces.rollout_calls import Rollouts

MAX_TEXT_LENGTH = 10_000_000
MAX_OPEN_VIDEOS = 64  # each has a thread

_ENCODER_BYTES = 4_000_000  # what an encoder is taken to hold besides its waiting frames


class Placing(NamedTuple):
    """Where a text or a video belongs, as the caller said it."""

    name: Any
    rl_step: Any
    episode: Any
    env_id: Any
    env_step: Any
    labels: Any
    evaluation: Any

    def places(self, calls: Calls) -> list[MediaPlace]:
        """One for each id."""
        identity = named(self.name, self.labels)
        labels = dict(series_identity(self.name, Scale.EPISODE, self.labels, self.evaluation).labels)
        evaluation = EVALUATION_LABEL in labels
        if self.is_single:
            ids = [check_name("env_id", DEFAULT_ENVIRONMENT if self.env_id is None else self.env_id)]
        elif isinstance(self.env_id, list | tuple | np.ndarray):
            ids = [check_name("each env_id", name) for name in self.env_id]
        else:
            raise refuse("env_id", "a string or a list of strings", self.env_id)
        steps = [WHOLE_EPISODE] * len(ids) if self.env_step is None else _each("env_step", self.env_step, len(ids))
        if self.episode is None:
            episodes = _latest_episodes(calls, ids, evaluation)
        else:
            episodes = _each("episode", self.episode, len(ids))
        if self.rl_step is not None:
            rl_step = as_position("rl_step", self.rl_step)
        else:
            rl_step = (calls.resumed_at_rl_step if calls.highest_rl_step is None else calls.highest_rl_step) or 0
        shared = identity.metric, identity.labels_json, rl_step
        return [
            MediaPlace(environment, episode, int(evaluation), identity.digest, env_step, *shared, calls.now())
            for environment, episode, env_step in zip(ids, episodes, steps, strict=True)
        ]

    @property
    def is_single(self) -> bool:
        return self.env_id is None or isinstance(self.env_id, str)


def _each(argument: str, given: Any, count: int) -> list[int]:
    positions = np.asarray(as_positions(argument, given))
    if positions.shape not in ((), (count,)):
        raise MetranaValidationError(
            f"{argument} has shape {list(positions.shape)}, but must be a scalar or one for each env_id ([{count}])"
        )
    return list(np.broadcast_to(positions, count).tolist())


def _latest_episodes(calls: Calls, ids: list[str], evaluation: bool) -> list[int]:
    timeline = calls.memory(Rollouts).timelines[evaluation]
    timeline.settle(calls)
    episodes = {name: timeline.latest_episode(name) for name in ids}
    if others := [name for name, episode in episodes.items() if episode is None]:
        episodes.update(zip(others, calls.latest_of(others)[1].tolist(), strict=True))
    for name, episode in episodes.items():
        if episode is None or episode < 0:
            raise MetranaValidationError(
                f"environment {name!r} has no episode yet. Log its steps first, or pass episode=."
            )
    return [episodes[name] or 0 for name in ids]


def log_texts(calls: Calls, text: Any, placing: Placing) -> None:
    if placing.is_single:
        text = [text]
    elif not isinstance(text, list | tuple | np.ndarray) or not getattr(text, "ndim", 1):
        raise refuse("text", "a list with a string for each env_id", text)
    texts = [check_text("text", one, MAX_TEXT_LENGTH) for one in text]
    places = placing.places(calls)
    if len(texts) != len(places):
        raise MetranaValidationError(f"text has shape [{len(texts)}], but env_id has shape [{len(places)}]")
    calls.add([(Texts, text_weight(one), Text(*place, one)) for place, one in zip(places, texts, strict=True)])


class VideoWriter:
    """A video that is being recorded, from `Run.open_video`. It is a context manager, which closes it."""

    def __init__(self, log: Callable[..., None], placing: Placing, fps: Any) -> None:
        """`log` runs a function under the run's lock, or does nothing if the run is disabled."""
        self._log, self._placing, self._fps = log, placing, fps
        self._place: MediaPlace | None = None
        self._encoder: Encoder | None = None
        log(self._open)

    def add(self, frame: Any) -> None:
        """Add a frame. It is copied, and encoded on another thread.

        Args:
            frame: `[height, width, 3]`, or with 1 or 4 channels or none: integers to 255, or floats to 1.

        Examples:
            >>> with metrana.init("ppo-1") as run, run.open_video("camera", episode=0) as video:
            ...     video.add(np.zeros((48, 64, 3), np.uint8))
        """
        if self._encoder is not None:
            self._encoder.add(as_numbers("a frame", frame))
        elif self._place is not None:
            raise MetranaValidationError(f"the video {self._place.metric!r} is closed")

    def close(self) -> None:
        """End the video, without waiting for it. One that has no frames is not stored. Closing twice is harmless.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     video = run.open_video("camera", episode=0)
            ...     video.add(np.zeros((48, 64, 3), np.uint8))
            ...     video.close()
        """
        if self._encoder is not None:
            self._log(self._hand_over)

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _open(self, calls: Calls) -> None:
        writers = calls.memory(_OpenVideos)
        if len(writers) >= MAX_OPEN_VIDEOS:
            raise MetranaValidationError(f"{MAX_OPEN_VIDEOS} videos are open, which is the limit. Close some first.")
        self._place, self._encoder = _one_place(calls, self._placing), Encoder(self._fps)
        writers.append(self)

    def _hand_over(self, calls: Calls) -> None:
        encoder, self._encoder = self._encoder, None
        if self in (writers := calls.memory(_OpenVideos)):
            writers.remove(self)
        if encoder is not None and self._place is not None and encoder.frames:
            encoder.finish()
            if self._placing.rl_step is None:  # it shows all that happened until now
                self._place = self._place._replace(rl_step=max(self._place.rl_step, calls.highest_rl_step or 0))
            _add_video(calls, self._place, encoder)


class _OpenVideos(list[VideoWriter]):
    def end(self, calls: Calls) -> None:
        for writer in self[:]:
            writer._hand_over(calls)


def log_video(log: Callable[..., None], video: Any, placing: Placing, fps: Any) -> None:
    """`log` runs a function under the run's lock, which is not held while the frames are taken."""
    places: list[MediaPlace] = []
    log(lambda calls: places.append(_one_place(calls, placing)))
    if not places:  # the run is disabled
        return
    if isinstance(video, str | os.PathLike):
        video = read_video(video)
    elif isinstance(video, Video):
        check_video_size(len(video.data))
    else:
        video = encode(_frames(video), fps)
    log(_add_video, places[0], video)


def _frames(video: Any) -> Iterator[np.ndarray]:
    if not isinstance(video, Iterable) or isinstance(video, bytes | bytearray):
        raise refuse("video", "frames or the path of a file", video)
    shape = list(getattr(video, "shape", ()))
    if hasattr(video, "shape") and (len(shape) not in (3, 4) or (len(shape) == 3 and shape[2] in (1, 3, 4))):
        raise MetranaValidationError(
            f"video has shape {shape}, but must be [frames, height, width, 3]. For a frame at a time, use open_video."
        )
    return (as_numbers("a frame", frame) for frame in video)


def _one_place(calls: Calls, placing: Placing) -> MediaPlace:
    if not placing.is_single:
        raise refuse("env_id", "one id", placing.env_id)
    return placing.places(calls)[0]


def _add_video(calls: Calls, place: MediaPlace, video: Video | Encoder) -> None:
    size = len(video.data) if isinstance(video, Video) else video.waiting_bytes + _ENCODER_BYTES
    calls.add([(Videos, 1 + size // WEIGHT_BYTES, place, video)])
