"""Videos: encoding frames on a thread of their own, and taking in files."""

import base64
import io
import os
import queue
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra

MAX_VIDEO_BYTES = 200_000_000
MAX_FRAME_SIDE = 4096
MAX_FPS = 1000

_WAITING_BYTES = 32_000_000  # of frames; beyond it `add` waits for the encoder, so memory is traded against pauses
_PIXEL_FORMATS = {1: "gray", 3: "rgb24", 4: "rgba"}
_PLAYABLE = {"mp4": ("h264",), "webm": ("vp8", "vp9")}  # by every browser
_MP4_BRANDS = ("iso", "mp4", "avc1", "M4V", "dash")
_FILE_FORMATS = "mov,mp4,matroska,webm,avi,gif"  # none of them can make the decoder open another file or an address


@dataclass(frozen=True)
class Video:
    """A video that browsers can play. A notebook shows it.

    Attributes:
        data: The file's bytes.
        container: "mp4" or "webm".
        fps: Frames a second.
        frames: How many frames it has.
    """

    data: bytes = field(repr=False)
    container: str
    fps: float
    frames: int

    @property
    def media_type(self) -> str:
        """The type by which HTTP and HTML name it, such as "video/mp4"."""
        return media_type_of(self.container)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the video to a file.

        Args:
            path: The file, which is replaced if it exists.

        Returns:
            That path.

        Examples:
            >>> with metrana.init("ppo-1") as run:
            ...     run.log_video("camera", np.zeros((10, 48, 64, 3), np.uint8), episode=0)
            >>> QueryClient().fetch_episode("ppo-1", "default", 0).videos["camera"].save("camera.mp4").name
            'camera.mp4'
        """
        Path(path).write_bytes(self.data)
        return Path(path)

    def _repr_html_(self) -> str:
        source = f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"
        return f'<video controls style="max-width:100%" src="{source}"></video>'


def media_type_of(container: str) -> str:
    """Always a video's type, whatever a store says."""
    return "video/webm" if container == "webm" else "video/mp4"


class Encoder:
    """Turns frames into H.264 in MP4. Only a few frames wait in memory, and the video grows in a temporary file."""

    def __init__(self, fps: object) -> None:
        with needs_extra("video"):
            import av
        if isinstance(fps, bool) or not isinstance(fps, Real) or not 0.01 <= float(fps) <= MAX_FPS:
            raise MetranaValidationError(f"fps must be a number from 0.01 to {MAX_FPS:,}, not {fps!r}")
        self.frames = 0
        self._av, self._fps = av, float(fps)
        self._shape: tuple[int, ...] = ()
        self._waiting: queue.SimpleQueue[np.ndarray | None] = queue.SimpleQueue()  # a signal handler may `finish`
        self._room = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, name="metrana-video", daemon=True)
        self._outcome: Video | Exception | None = None

    @property
    def waiting_bytes(self) -> int:
        return self._waiting.qsize() * int(np.prod(self._shape))

    def add(self, frame: np.ndarray) -> None:
        """Take a copy of a frame, `[height, width, 3]` or the like."""
        pixels = _as_pixels(frame)
        if not self.frames:
            self._shape = pixels.shape
            self._room = threading.Semaphore(max(_WAITING_BYTES // pixels.nbytes, 2))
            self._thread.start()
        elif pixels.shape != self._shape:
            raise MetranaValidationError(
                f"frame {self.frames} has shape {list(pixels.shape)}, but the first has {list(self._shape)}"
            )
        if isinstance(self._outcome, Exception):
            raise self._outcome
        self._room.acquire()
        self._waiting.put(pixels)
        self.frames += 1

    def finish(self) -> None:
        """Say that no more frames will come. It does not wait for the video."""
        self._waiting.put(None)

    def result(self) -> Video:
        """Wait for the video, which must have a frame."""
        self.finish()
        self._thread.join()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def _run(self) -> None:
        frames = self._arrivals()
        try:
            with tempfile.TemporaryDirectory(prefix="metrana-video-") as folder:
                count = self._encode(frames, path := Path(folder, "video.mp4"))
                check_video_size(path.stat().st_size)
                self._outcome = Video(path.read_bytes(), "mp4", self._fps, count)
        except Exception as error:
            self._outcome = error
            for _ in frames:  # or `add` could wait for ever
                pass

    def _arrivals(self) -> Iterator[np.ndarray]:
        while (frame := self._waiting.get()) is not None:
            self._room.release()
            yield frame

    def _encode(self, frames: Iterator[np.ndarray], path: Path) -> int:
        height, width, channels = self._shape
        even = ((0, height % 2), (0, width % 2), (0, 0))  # H.264 takes no odd side
        count = size = 0
        with self._av.open(str(path), "w", options={"movflags": "faststart"}) as container:
            # A key frame every two seconds lets a player seek; one thread leaves the other cores to the training.
            options = {"preset": "veryfast", "g": str(max(round(2 * self._fps), 10)), "threads": "1"}
            stream: Any = container.add_stream("libx264", Fraction(self._fps).limit_denominator(1001), options=options)
            stream.height, stream.width, stream.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
            for pixels in frames:
                padded = np.pad(pixels, even, "edge") if height % 2 or width % 2 else pixels
                frame = self._av.VideoFrame.from_ndarray(
                    padded[..., 0] if channels == 1 else padded, _PIXEL_FORMATS[channels]
                )
                frame.pts, count = count, count + 1
                packets = stream.encode(frame)
                check_video_size(size := size + sum(packet.size for packet in packets))
                container.mux(packets)
            container.mux(stream.encode())
        return count


def encode(frames: Iterable[np.ndarray], fps: object) -> Encoder:
    """Hand all these frames to an encoder, whose `result` is the video."""
    encoder = Encoder(fps)
    try:
        for frame in frames:
            encoder.add(frame)
    finally:
        encoder.finish()
    if not encoder.frames:
        raise MetranaValidationError("the video has no frames")
    return encoder


def read_video(path: str | os.PathLike[str]) -> Video | Encoder:
    """A file's video: as it is if browsers can play it, and otherwise on its way through an encoder."""
    with needs_extra("video"):
        import av
    try:
        check_video_size(os.stat(path).st_size)
        with open(path, "rb") as file:
            data = file.read(MAX_VIDEO_BYTES)
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": _FILE_FORMATS}) as source:
            stream = source.streams.video[0]
            fps, codec = float(stream.average_rate or stream.guessed_rate or 30), stream.codec_context
            # FFmpeg has one name for MP4 and QuickTime, and another for WebM and Matroska.
            is_mp4 = source.metadata.get("major_brand", "").startswith(_MP4_BRANDS)
            container = "mp4" if is_mp4 else "webm" if b"webm" in data[:64] else ""
            if codec.name in _PLAYABLE.get(container, ()) and codec.pix_fmt == "yuv420p":
                return Video(data, container, fps, sum(packet.size > 0 for packet in source.demux(stream)))
            return encode((frame.to_ndarray(format="rgb24") for frame in source.decode(stream)), fps)
    except (OSError, av.FFmpegError, IndexError) as error:
        raise MetranaValidationError(
            f"cannot read {os.fspath(path)!r} as an MP4, MOV, WebM, MKV, AVI or GIF video: {error}"
        ) from error


def check_video_size(size: int) -> None:
    if size > MAX_VIDEO_BYTES:
        raise MetranaValidationError(f"the video is larger than the limit of {MAX_VIDEO_BYTES:,} bytes")


def _as_pixels(frame: np.ndarray) -> np.ndarray:
    """A copy, as bytes of shape `[height, width, channels]`."""
    pixels = frame[..., None] if frame.ndim == 2 else frame
    if pixels.ndim == 3 and pixels.shape[0] in _PIXEL_FORMATS and pixels.shape[2] not in _PIXEL_FORMATS:
        pixels = np.moveaxis(pixels, 0, 2)  # channels first, as in torch
    if pixels.ndim != 3 or pixels.shape[2] not in _PIXEL_FORMATS or not pixels.size:
        raise MetranaValidationError(
            f"a frame has shape {list(frame.shape)}, but must be [height, width], "
            "or have 1, 3 or 4 channels before or after those"
        )
    if max(pixels.shape) > MAX_FRAME_SIDE:
        raise MetranaValidationError(f"a frame has shape {list(frame.shape)}; the limit is {MAX_FRAME_SIDE:,} a side")
    if pixels.dtype != np.uint8:
        white = 1 if pixels.dtype.kind in "fb" else 255
        if pixels.dtype.kind not in "fbiu" or not 0 <= pixels.min() <= pixels.max() <= white:
            raise MetranaValidationError("a frame must hold integers from 0 to 255, or floats from 0 to 1")
        pixels = np.rint(pixels * (255.0 / white))
    return np.array(pixels, dtype=np.uint8, order="C")
