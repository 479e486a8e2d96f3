"""`log_text`, `log_video` and `open_video`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.series import EVALUATION_LABEL
from metrana.model.video import Encoder, Video, check_video_size, encode, read_video
from metrana.store.public_tables import WHOLE_EPISODE
from metrana.store.records.episode_media import MediaPlace, Text, Texts, Videos
from metrana.store.records.kind import WEIGHT_BYTES
from metrana.write.argument_types import Values
from metrana.write.calls.buffer import text_weight
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import (
    as_numbers,
    as_position,
    as_positions,
    check_environment_ids,
    check_labels,
    check_shape,
    check_text,
    check_total_text,
    refuse,
)
from metrana.write.traces.blocks import named

MAX_TEXT_LENGTH = 10_000_000
MAX_OPEN_VIDEOS = 64  # each has a thread

_ENCODER_BYTES = 4_000_000  # what an encoder is taken to hold besides its waiting frames


class Placing(NamedTuple):
    """Where a text or a video belongs, as the caller said it."""

    name: object
    rl_step: object
    episode: object
    env_id: object
    env_step: object
    labels: object
    evaluation: object


class _Places:
    """A checked `Placing`. The default episodes may be known only later, once a waiting rollout has its numbers."""

    def __init__(self, calls: Calls, placing: Placing) -> None:
        self.identity = named(placing.name, placing.labels)
        self._evaluation = EVALUATION_LABEL in dict(check_labels(placing.labels, placing.evaluation))
        self.env_ids, self.is_single = check_environment_ids(placing.env_id, repeats=True)
        count = len(self.env_ids)
        self._steps = (
            [WHOLE_EPISODE] * count if placing.env_step is None else _each("env_step", placing.env_step, count)
        )
        self._episodes = None if placing.episode is None else _each("episode", placing.episode, count)
        self._rl_step = None if placing.rl_step is None else as_position("rl_step", placing.rl_step)

    def resolve(self, calls: Calls, take: Callable[[list[MediaPlace]], None]) -> None:
        """Call `take` with a place for each id, now or later."""
        logged_at = [calls.now() for _ in self.env_ids]

        def place() -> None:
            episodes = (
                _latest_episodes(calls, self.env_ids, self._evaluation) if self._episodes is None else self._episodes
            )
            if (rl_step := self._rl_step) is None:
                rl_step = (calls.resumed_at_rl_step if calls.highest_rl_step is None else calls.highest_rl_step) or 0
            kind, name = (
                (int(self._evaluation), self.identity.digest),
                (self.identity.metric, self.identity.labels_json),
            )
            each = zip(self.env_ids, episodes, self._steps, logged_at, strict=True)
            take([MediaPlace(env_id, episode, *kind, step, *name, rl_step, at) for env_id, episode, step, at in each])

        if self._episodes is None:
            calls.after_steps(self.env_ids, place)
        else:
            place()


def _each(argument: str, given: object, count: int) -> list[int]:
    positions = as_positions(argument, given)
    check_shape(argument, positions, (count,), "one for each env_id")
    return [positions] * count if isinstance(positions, int) else list(positions.tolist())


def _latest_episodes(calls: Calls, env_ids: Sequence[str], evaluation: bool) -> list[int]:
    """That of each environment's latest step, or where the engine has numbered none, its latest of any series."""
    numbers = calls.streams.environments.look_up(env_ids).tolist()
    progress = calls.streams.progress(evaluation)
    episodes = {
        name: int(max(progress.tracked_episode[number], progress.step_episode[number]))
        for name, number in zip(env_ids, numbers, strict=True)
        if number >= 0 and progress.tracked_episode[number] >= 0
    }
    if others := [name for name in dict.fromkeys(env_ids) if name not in episodes]:
        episodes.update(zip(others, calls.latest_of(others)[1].tolist(), strict=True))
    for name, episode in episodes.items():
        if episode < 0:
            raise MetranaValidationError(
                f"environment {name!r} has no episode yet. Log its steps first, or pass episode=."
            )
    return [episodes[name] for name in env_ids]


def log_texts(calls: Calls, text: Any, placing: Placing) -> None:
    places = _Places(calls, placing)
    if places.is_single:
        text = [text]
    elif not isinstance(text, list | tuple | np.ndarray) or not getattr(text, "ndim", 1):
        raise refuse("text", "a list with a string for each env_id", text)
    if len(text) != len(places.env_ids):
        raise MetranaValidationError(f"text has shape [{len(text)}], but env_id has shape [{len(places.env_ids)}]")
    check_total_text("text", sum(len(one) for one in text if isinstance(one, str)))
    texts = [check_text("text", one, MAX_TEXT_LENGTH) for one in text]

    def add(resolved: list[MediaPlace]) -> None:
        calls.add([(Texts, text_weight(one), Text(*place, one)) for place, one in zip(resolved, texts, strict=True)])

    places.resolve(calls, add)


class _VideoPlace:
    """Brings a video and its place together, whichever is known first."""

    def __init__(self, calls: Calls, placing: Placing) -> None:
        places = _Places(calls, placing)
        if not places.is_single:
            raise refuse("env_id", "one id", placing.env_id)
        self.name = places.identity.metric
        self._place: MediaPlace | None = None
        self._video: Video | Encoder | None = None
        self._least_rl_step = 0
        places.resolve(calls, partial(self._set_place, calls))

    def add(self, calls: Calls, video: Video | Encoder, least_rl_step: int = 0) -> None:
        self._video, self._least_rl_step = video, least_rl_step
        self._store_if_complete(calls)

    def _set_place(self, calls: Calls, places: list[MediaPlace]) -> None:
        (self._place,) = places
        self._store_if_complete(calls)

    def _store_if_complete(self, calls: Calls) -> None:
        if (place := self._place) is not None and (video := self._video) is not None:
            self._video = None
            size = len(video.data) if isinstance(video, Video) else video.waiting_bytes + _ENCODER_BYTES
            place = place._replace(rl_step=max(place.rl_step, self._least_rl_step))
            calls.add([(Videos, 1 + size // WEIGHT_BYTES, place, video)])


class VideoWriter:
    """A video that is being recorded, from `Run.open_video`. It is a context manager, which closes it."""

    def __init__(self, log: Callable[..., None], placing: Placing, fps: float) -> None:
        """`log` runs a function under the run's lock, or does nothing if the run is disabled."""
        self._log, self._placing, self._fps = log, placing, fps
        self._place: _VideoPlace | None = None
        self._encoder: Encoder | None = None
        log(self._open)

    def add(self, frame: Values) -> None:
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
            raise MetranaValidationError(f"the video {self._place.name!r} is closed")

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
        self._place, self._encoder = _VideoPlace(calls, self._placing), Encoder(self._fps)
        writers.append(self)

    def _hand_over(self, calls: Calls) -> None:
        encoder, self._encoder = self._encoder, None
        if self in (writers := calls.memory(_OpenVideos)):
            writers.remove(self)
        if encoder is not None and self._place is not None and encoder.frames:
            encoder.finish()
            # With no RL step given, a rewind must go by the latest, since the video shows all that happened until now.
            self._place.add(calls, encoder, calls.highest_rl_step or 0 if self._placing.rl_step is None else 0)


class _OpenVideos(list[VideoWriter]):
    def end(self, calls: Calls) -> None:
        for writer in self[:]:
            writer._hand_over(calls)


def log_video(log: Callable[..., None], video: Any, placing: Placing, fps: float) -> None:
    """`log` runs a function under the run's lock, which is not held while the frames are taken."""
    places: list[_VideoPlace] = []
    log(lambda calls: places.append(_VideoPlace(calls, placing)))
    if not places:  # the run is disabled
        return
    if isinstance(video, str | os.PathLike):
        video = read_video(video)
    elif isinstance(video, Video):
        check_video_size(len(video.data))
    else:
        video = encode(_frames(video), fps)
    log(places[0].add, video)


def _frames(video: Any) -> Iterator[np.ndarray]:
    if not isinstance(video, Iterable) or isinstance(video, bytes | bytearray):
        raise refuse("video", "frames or the path of a file", video)
    shape = list(getattr(video, "shape", ()))
    if hasattr(video, "shape") and (len(shape) not in (3, 4) or (len(shape) == 3 and shape[2] in (1, 3, 4))):
        raise MetranaValidationError(
            f"video has shape {shape}, but must be [frames, height, width, 3]. For a frame at a time, use open_video."
        )
    return (as_numbers("a frame", frame) for frame in video)
