"""One episode: its steps, results and text, its traces one at a time, and its videos."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar
from urllib.parse import urlencode

import numpy as np
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from metrana.model.errors import MissingTracesWarning, QueryNotFoundError, QueryValueError, suggest
from metrana.model.limits import MAX_POSITION
from metrana.model.video import media_type_of
from metrana.read.scope import Scope
from metrana.read.within.fetching import EpisodeReader
from metrana.server import requests
from metrana.server.limits import check_size
from metrana.server.requests import Message
from metrana.server.responses import Attribute, Double, Int64, Warned, json_float, rpc, value_fields
from metrana.store.traces.trace_reading import StoredVideo

router = APIRouter()

_Result = TypeVar("_Result")
_VIDEO_PATH = "/rl-episode-video"
_BYTES_AT_A_TIME = 1 << 22
_WIDEST_VALUE = 32  # bytes, with its step
_LARGEST_EXACT = 2**53
_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})")


class InEpisode(requests.InRun):
    model_config = requests._example(environment="env-0", episode="0")

    environment: str
    episode: requests.Int64
    evaluation: bool | None = Field(default=None, description="Needed only if training has the same id and number.")

    def read(self, request: Request, question: Callable[[Scope, EpisodeReader], _Result]) -> _Result:
        with self.client(request)._reader.snapshot() as scope:
            return question(scope, EpisodeReader(scope, self.run, self.environment, self.episode, self.evaluation))


class GetTrace(InEpisode):
    model_config = requests._example(environment="env-0", episode="0", name="observation")

    name: str = Field(description="With its labels, as the episode lists it.")
    from_step: requests.Int64 = 0
    to_step: requests.Int64 = Field(default=MAX_POSITION, description="Included.")


class GetVideo(InEpisode):
    name: str
    env_step: requests.Int64 | None = None


class StepSeries(Message):
    name: str
    env_steps: list[Int64]
    values: list[Double]


class Result(Message):
    name: str
    value: Double


class TraceSummary(Message):
    name: str
    dtype: str = Field(description="As NumPy names it.")
    shape: list[Int64] = Field(description="The first axis is the step.")
    first_step: Int64
    last_step: Int64


class EpisodeText(Message):
    name: str
    env_step: Int64 | None
    text: str


class EpisodeVideo(Message):
    name: str
    env_step: Int64 | None
    media_type: str
    fps: float
    frames: Int64
    size: Int64 = Field(description="In bytes.")
    url: str = Field(description="Relative to the server's root. It answers GET, and takes a Range header.")


class EpisodeContent(Warned):
    evaluation: bool
    series: list[StepSeries]
    results: list[Result]
    attributes: list[Attribute]
    traces: list[TraceSummary]
    missing_traces: str | None = Field(description="A sentence that says why, if its traces were cut or not kept.")
    texts: list[EpisodeText]
    videos: list[EpisodeVideo]


class Trace(Message):
    dtype: str
    shape: list[Int64]
    env_steps: list[Int64]
    values: list[Any] = Field(
        description="Flat, in row-major order. Numbers, but strings beyond 2^53; a complex one is [real, imaginary]."
    )
    final_values: list[Any] | None = Field(description="After the episode's last step, if that was recorded.")


@rpc(router, "rl-episode:get", "GetRLEpisode")
def get_episode(body: InEpisode, request: Request) -> EpisodeContent:
    """An episode's steps, results, attributes and text, and which traces and videos it has."""

    def read(scope: Scope, reader: EpisodeReader) -> EpisodeContent:
        series, traces = reader.step_points(), reader.traces(False)
        check_size(request, sum(len(points.value) for points in series.values()))
        place = body.model_copy(update={"evaluation": reader.key.evaluation})
        return EpisodeContent(
            evaluation=reader.key.evaluation,
            series=[
                StepSeries(name=name, env_steps=points.env_step.tolist(), values=points.value.tolist())
                for name, points in series.items()
            ],
            results=[Result(name=name, value=value) for name, value in reader.results().items()],
            attributes=[Attribute(path=path, **value_fields(value)) for path, value in reader.attributes().items()],
            traces=[
                TraceSummary(
                    name=name,
                    dtype=np.dtype(traces.fields[name].dtype).name,
                    shape=[len(steps), *traces.fields[name].shape],
                    first_step=int(steps[0]),
                    last_step=int(steps[-1]),
                )
                for name, steps in traces.env_steps.items()
            ],
            missing_traces=reader.missing_traces,
            texts=[EpisodeText(name=name, env_step=env_step, text=text) for name, env_step, text in reader.texts()],
            videos=[_described(video, place) for video in reader.videos()],
            warnings=[text for text, one in scope.warnings.items() if not isinstance(one, MissingTracesWarning)]
            or None,
        )

    return body.read(request, read)


@rpc(router, "rl-episode-trace:get", "GetRLEpisodeTrace")
def get_trace(body: GetTrace, request: Request) -> Trace:
    """The values of one of an episode's traces, over all its steps or some."""
    limits = {"between": (body.from_step, body.to_step), "most_bytes": _WIDEST_VALUE * request.app.state.max_points}
    traces = body.read(request, lambda _, reader: reader.traces([body.name], **limits))
    if body.name not in traces.arrays:
        raise QueryNotFoundError(f"no trace {body.name!r} at those steps.{suggest(body.name, traces.fields)}")
    values, final = traces.arrays[body.name], traces.final.get(body.name)
    if values.dtype.kind == "O":
        raise QueryValueError(f"the trace {body.name!r} changes its shape or type: ask for fewer steps")
    check_size(request, values.size)
    return Trace(
        dtype=values.dtype.name,
        shape=list(values.shape),
        env_steps=traces.env_steps[body.name].tolist(),
        values=_flat(values),
        final_values=None if final is None else _flat(final),
    )


@router.get(_VIDEO_PATH, operation_id="GetRLEpisodeVideo", summary="GetRLEpisodeVideo", response_class=Response)
def get_video(
    wanted: Annotated[GetVideo, Query()], request: Request, span: Annotated[str, Header(alias="range")] = ""
) -> Response:
    """A video's bytes, or with a Range header some of them, so that a browser can seek."""

    def find(scope: Scope, reader: EpisodeReader) -> StoredVideo:
        videos = reader.videos()
        for video in videos:
            if (video.name, video.env_step) == (wanted.name, wanted.env_step):
                return video
        raise QueryNotFoundError(f"no video {wanted.name!r} there.{suggest(wanted.name, (v.name for v in videos))}")

    video, headers = wanted.read(request, find), {"Accept-Ranges": "bytes"}
    start, end = (asked := _asked_range(span, video.size)) or (0, video.size)
    if start >= end:
        return Response(status_code=416, headers={"Content-Range": f"bytes */{video.size}"})
    if asked:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{video.size}"

    def pieces() -> Iterator[bytes]:
        # A paused player reads slowly, and must not hold a snapshot open.
        for at in range(start, end, _BYTES_AT_A_TIME):
            with wanted.client(request)._reader.snapshot() as scope:
                piece = video.read(scope.connection, at, min(at + _BYTES_AT_A_TIME, end))
            yield piece

    headers["Content-Length"] = str(end - start)
    return StreamingResponse(pieces(), 206 if asked else 200, headers, media_type_of(video.container))


def _asked_range(header: str, size: int) -> tuple[int, int] | None:
    """The start and the end, which is left out. HTTP lets a server ignore any other form, such as several ranges."""
    if not (match := _RANGE.fullmatch(header.strip())) or not any(match.groups()):
        return None
    if not match[1]:
        return max(size - int(match[2]), 0), size
    return int(match[1]), min(int(match[2]) + 1, size) if match[2] else size


def _described(video: StoredVideo, place: InEpisode) -> EpisodeVideo:
    query = {**place.model_dump(), "evaluation": str(place.evaluation).lower(), "name": video.name}
    if video.env_step is not None:
        query["envStep"] = video.env_step
    return EpisodeVideo(
        name=video.name,
        env_step=video.env_step,
        media_type=media_type_of(video.container),
        fps=video.fps,
        frames=video.frames,
        size=video.size,
        url=f"v1{_VIDEO_PATH}?{urlencode(query)}",
    )


def _flat(values: np.ndarray) -> list[Any]:
    numbers = values.ravel().tolist()
    if values.dtype.kind == "c":
        return [[json_float(float(number.real)), json_float(float(number.imag))] for number in numbers]
    if values.dtype.kind == "f":
        return [json_float(float(number)) for number in numbers]
    return [number if abs(number) <= _LARGEST_EXACT else str(number) for number in numbers]
