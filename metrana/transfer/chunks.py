"""Points between a file and the store, as records of a fixed size.

The store's `Points` are columns of one scale. A file mixes scales, comes in any order and can exceed memory, so its
points are records that `Sorter` writes to disk as they are, each with its line for error messages. The digests in the
ledger and in exports are hashes of these bytes, so `POINT` cannot change. `chunk_of` and `as_batch` convert.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metrana.model.arrays import Ints
from metrana.model.clock import now_micros
from metrana.model.limits import MAX_POSITION, MAX_SERIES_PER_RUN
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.names import NamedPoints
from metrana.store.points import SERIES_SHIFT, Points
from metrana.store.records.batch import Batch
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.run_points import RunColumns, RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.transfer.problems import Place
from metrana.write.calls.validation import check_name, series_identity

# A run-level point has its step in `step`, and an episode point has none. A field that does not apply is ABSENT.
# `line` is where in its file the point came from.
POINT = np.dtype(
    [(name, "<i8") for name in ("series", "environment", "episode", "step", "rl_step", "timestamp")]
    + [("value", "<f8"), ("line", "<i8")]
)
ABSENT = -1
NO_TIME = np.iinfo(np.int64).min
CHUNK_POINTS = 250_000

Chunk = NDArray[np.void]
_Labels = tuple[tuple[str, str], ...]
_Key = TypeVar("_Key", bound=Hashable)


class RunSeries(NamedTuple):
    """`run` is set only where a file names the run of each row."""

    identity: SeriesIdentity
    run: str | None = None


class Codes(Generic[_Key]):
    """Numbers keys in order of appearance."""

    def __init__(self) -> None:
        self.keys: list[_Key] = []
        self._codes: dict[_Key, int] = {}
        self.hashes: list[int] = []  # which depend on the keys alone, not on their order

    def of(self, key: _Key) -> int:
        code = self._codes.setdefault(key, len(self.keys))
        if code == len(self.keys):
            self.keys.append(key)
            text = key.identity.digest if isinstance(key, RunSeries) else ascii(key)
            self.hashes.append(int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big"))
        return code


class Codebook:
    """What the codes in some points stand for."""

    def __init__(self) -> None:
        self.series: Codes[RunSeries] = Codes()
        self.environments: Codes[str] = Codes()
        self.repeating: set[int] = set()  # series whose several values at one step are all kept, as episodes
        self._checked: dict[tuple[str, Scale, _Labels, str | None], int] = {}

    def series_code(
        self, place: Place, line: int | None, metric: str, scale: Scale, labels: _Labels = (), run: str | None = None
    ) -> int:
        """Of a series that a file names at this line."""
        key = (metric, scale, labels, run)
        if key not in self._checked:
            with place.blamed(line):
                self._checked[key] = self.series.of(RunSeries(series_identity(metric, scale, dict(labels), None), run))
            if len(self.series.keys) > MAX_SERIES_PER_RUN and run is None:
                raise place.error(f"a run holds at most {MAX_SERIES_PER_RUN:,} series", line)
        return self._checked[key]

    def environment_code(self, place: Place, line: int | None, name: str) -> int:
        """Of an environment that a file names at this line."""
        with place.blamed(line):
            check_name("environment_id", name)
        return self.environments.of(name)

    def portable(self, chunk: Chunk) -> Chunk:
        """A copy that is the same for the same points from any file or store."""
        copy = chunk.copy()
        for name, codes in ("series", self.series), ("environment", self.environments):
            copy[name] = np.array([*codes.hashes, ABSENT], dtype=np.int64)[chunk[name]]
        copy["line"] = 0
        return copy


def new_chunk(size: int, columns: Mapping[str, ArrayLike]) -> Chunk:
    chunk = np.full((size, POINT.itemsize // 8), ABSENT, dtype=np.int64).view(POINT).reshape(size)
    for name, column in columns.items():
        chunk[name] = column
    return chunk


def chunk_of(points: Points) -> Chunk:
    """From the points that a store gives, with its ids for codes."""
    environment = np.where(points.environment_id == 0, ABSENT, points.environment_id)
    columns = points.series_id, environment, *points[1:]
    return new_chunk(len(points.value), dict(zip(POINT.names or (), columns, strict=False)))


def milliseconds(seconds: float | None) -> int:
    return round(seconds * 1000) if seconds is not None and 0 < seconds * 1000 <= MAX_POSITION else NO_TIME


def join(chunks: list[Chunk]) -> Chunk:
    # NumPy copies records field by field, and plain numbers at once.
    return np.concatenate([np.empty(0, np.int64), *(chunk.view(np.int64) for chunk in chunks)]).view(POINT)


def starts_of_groups(*columns: NDArray[np.generic]) -> NDArray[np.bool_]:
    """For each row, whether it is the first or differs from the one before."""
    starts = np.arange(len(columns[0])) == 0
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def split_by(chunk: Chunk, codes: Ints) -> Iterator[tuple[int, Chunk]]:
    """The points of each code, in their order."""
    if (codes[1:] < codes[:-1]).any():
        order = np.argsort(codes, kind="stable")
        chunk, codes = chunk.take(order), codes[order]
    first = np.flatnonzero(starts_of_groups(codes))
    return zip(codes[first].tolist(), np.split(chunk, first[1:]), strict=False)


def split_by_run(chunk: Chunk, codebook: Codebook) -> Iterator[tuple[str | None, Chunk]]:
    """The points of each run that a file's rows name, in their order."""
    runs: dict[str | None, int] = {}
    codes = np.array([runs.setdefault(key.run, len(runs)) for key in codebook.series.keys], dtype=np.int64)
    names = list(runs)
    return ((names[code], part) for code, part in split_by(chunk, codes[chunk["series"]]))


def is_stepwise(chunk: Chunk) -> NDArray[np.bool_]:
    """Which points are at the scale of environment steps."""
    return (chunk["environment"] != ABSENT) & (chunk["step"] != ABSENT)


def as_batch(chunk: Chunk, codebook: Codebook) -> Batch:
    """The points of each series and environment must be in order."""
    series, environments = [key.identity for key in codebook.series.keys], codebook.environments.keys
    run_level, stepwise = chunk["environment"] == ABSENT, is_stepwise(chunk)
    codes = np.where(run_level, chunk["series"], chunk["series"] << SERIES_SHIFT | chunk["environment"])
    step = np.maximum(chunk["step"], 0)
    points = Points(codes, chunk["episode"], step, chunk["rl_step"], chunk["timestamp"], chunk["value"])
    codes, _, steps, rl_steps, times, values = points.take(run_level)
    return Batch(
        StepPoints(NamedPoints(series, environments, points.take(stepwise))),
        EpisodePoints.of_points(NamedPoints(series, environments, points.take(~stepwise & ~run_level))),
        RunPoints(series, RunColumns(codes, steps, rl_steps, times, np.full(len(values), now_micros()), values)),
    )
