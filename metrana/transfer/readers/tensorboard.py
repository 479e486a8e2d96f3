"""The scalars and histograms in TensorBoard event files."""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from metrana.model.extras import needs_extra
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.transfer import chunks
from metrana.transfer.chunks import ABSENT, POINT, Chunk, milliseconds
from metrana.transfer.job import Feed, Job
from metrana.transfer.problems import REPLACE, Place
from metrana.transfer.readers.event_histograms import FileHistograms, RunHistograms
from metrana.transfer.repeats import CLEANRL_TAG, EpisodeCopies
from metrana.transfer.restarts import find_attempts, set_aside

_FRAMING_BYTES = 16  # around each record: its length and two checksums


class _EventFile:
    """A file's scalars. They wait in a temporary file, since where they go depends on the folder's other files."""

    def __init__(self, path: Path, job: Job, spool: IO[bytes], histogram_spool: IO[bytes]) -> None:
        self.path, self.place = path, Place(path, "record")
        self._spool, self._offset, self.size = spool, spool.seek(0, 2), 0
        self.histograms = FileHistograms(self.place, histogram_spool)
        purges: dict[int, int] = {}
        points = self._parse(job, purges)
        while part := list(islice(points, chunks.CHUNK_POINTS // 4)):
            spool.write(np.array(part, dtype=POINT).tobytes())
        self.attempts = find_attempts(self, purges)

    def __iter__(self) -> Iterator[Chunk]:
        return self.points(0, self.size)

    def points(self, start: int, stop: int) -> Iterator[Chunk]:
        for first in range(start, stop, size := chunks.CHUNK_POINTS // 4):
            self._spool.seek(self._offset + first * POINT.itemsize)
            yield np.frombuffer(self._spool.read(min(size, stop - first) * POINT.itemsize), POINT).copy()

    def _parse(self, job: Job, purges: dict[int, int]) -> Iterator[tuple[float, ...]]:
        for record, tag, step, seconds, value in _values(self.path, self.place, job):
            if tag is None:
                purges[self.size] = min(max(step, 0), purges.get(self.size, MAX_POSITION))
            elif not isinstance(value, float):
                self.histograms.add(record, tag, step, seconds, value, self.size)
            elif 0 <= step <= MAX_POSITION:
                series = job.codebook.series_code(self.place, record, tag, Scale.ML_STEP)
                self.size += 1
                yield series, ABSENT, ABSENT, step, step, milliseconds(seconds), value, record
            else:
                raise self.place.error(f"{tag!r} has the step {step}, which is not from 0 to 2^53", record)


def read(paths: Sequence[Path], job: Job) -> None:
    with tempfile.TemporaryFile(prefix="metrana-") as spool, tempfile.TemporaryFile() as histogram_spool:
        # The names begin with the time of creation.
        files, in_run = [_EventFile(path, job, spool, histogram_spool) for path in sorted(paths)], list[_EventFile]()
        known = [file for file in files if job.destination.has_had(job.run_name, file.path.name)]
        separate: list[tuple[_EventFile, Job]] = []
        for file in files:
            beside = job.beside(file.path.name.rpartition("tfevents.")[2])
            # A file cannot be put before one that the run has had.
            is_late = file not in known and any(_repeats(other, file) for other in known if other.path > file.path)
            is_concurrent = any(_repeats(file, other, meanwhile=True) for other in in_run)
            if not (is_late or is_concurrent or job.destination.has_had(beside.run_name, file.path.name)):
                in_run.append(file)
            elif file in known:
                cause = f"it is another job's log, yet the run {job.run_name!r} holds its start"
                file.place.warn(f"left out: {cause}. To separate the two, use {REPLACE}")
            else:
                file.place.warn(f"another job logged the same steps, so this file is the run {beside.run_name!r}")
                separate.append((file, beside))
        _read_run(in_run, job, histogram_spool)
        for file, beside in separate:
            _read_run([file], beside, histogram_spool)


def _repeats(file: _EventFile, earlier: _EventFile, *, meanwhile: bool = False) -> bool:
    """Whether it goes over the earlier file's steps again; with `meanwhile`, while that was still being written."""
    return any(
        not meanwhile or attempt.start_time < curve.last_time
        for attempt in file.attempts[:1]
        for before in earlier.attempts[-1:]
        for curve in attempt.overlaps(before)
    )


def _read_run(files: Sequence[_EventFile], job: Job, histogram_spool: IO[bytes]) -> None:
    histograms = RunHistograms(job, histogram_spool)
    has_other_files = any("tfevents" not in row.source for row in job.earlier_files())
    copies, logged, purge_steps = _episode_copies(files, job), set[int](), list[int]()
    for file in files:
        with Feed(job, file.place, "warn") as feed:
            feed.copies, feed.may_be_empty = copies, bool(file.histograms.noted)
            stops = [*(attempt.start for attempt in file.attempts[1:]), file.size]
            parts, first_new = file.histograms.split(stops[:-1]), file.histograms.first_new(job, job.source(file.path))
            if not file.attempts:
                histograms.add_attempt(parts[0], first_new, has_rewound=False)
            for attempt, stop, noted in zip(file.attempts, stops, parts, strict=False):
                purge_steps += [] if attempt.purge_step is None else [attempt.purge_step]
                if not attempt.series:
                    histograms.add_attempt(noted, first_new, has_rewound=False)
                    continue
                feed.write()
                known, target = feed.ledger().known_points, job.target()
                new = {code for code, series in attempt.series.items() if series.first_index >= known}
                moved = target.rewind(min(purge_steps) - 1) if purge_steps and attempt.start >= known else 0
                # A table beside the event files can be ahead of them, which is no restart.
                moved += set_aside(target, job.codebook, attempt, new & logged if has_other_files else new, copies)
                if moved and has_other_files:
                    cause = "it goes back in a run that holds other files too"
                    raise file.place.conflict(f"{cause}. Start the run afresh with {REPLACE}")
                if moved:
                    cause = "the job was resumed from an earlier step, or started again"
                    file.place.warn(f"{cause}: {moved:,} of its points move to {job.run_name}.rewound-N")
                histograms.add_attempt(noted, first_new, has_rewound=bool(moved) and not purge_steps)
                for chunk in file.points(attempt.start, stop):
                    feed.add(chunk)
                logged, purge_steps = logged | attempt.series.keys(), []


def _episode_copies(files: Sequence[_EventFile], job: Job) -> EpisodeCopies:
    """CleanRL's episodes, unless monitor files hold them, and every other series in which a value would be lost."""
    copies, repeating, series = EpisodeCopies(job.codebook), set[int](), set[int]()
    lone_values: dict[tuple[int, int], float] = {}  # by series and step, of the attempts that logged a series once
    for attempt in (attempt for file in files for attempt in file.attempts):
        for code, progress in attempt.series.items():
            value = progress.last_value
            differs = not progress.advances and lone_values.setdefault((code, progress.first_step), value) != value
            repeating |= {code} if progress.repeats or differs else set()
            series.add(code)
    has_monitors, place = bool(job.monitor_files()), Place(job.home)
    for code in sorted(series):
        is_cleanrl = CLEANRL_TAG.fullmatch(job.codebook.series.keys[code].identity.metric)
        if is_cleanrl and has_monitors:
            job.codebook.repeating.add(code)
        elif is_cleanrl or code in repeating:
            copies.add(code, place)
    copies.warn(repeating, place)
    return copies


def _values(path: Path, place: Place, job: Job) -> Iterator[tuple[int, str | None, int, float, Any]]:
    """Floats and histograms, each with its record's number. No tag marks a restart, as a writer's `purge_step` does."""
    # The loader, unlike the accumulator built on it, neither samples nor keeps what it has read.
    with needs_extra("tensorboard"):
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray

    plugins: dict[str, str] = {}  # a writer may name the plugin only with a tag's first value
    size, offset, number = path.stat().st_size, 0, 0
    for number, record in enumerate(RawEventFileLoader(str(path)).Load(), 1):
        offset += len(record) + _FRAMING_BYTES
        job.advance(len(record) + _FRAMING_BYTES)
        event = Event.FromString(record)
        if event.session_log.status == SessionLog.START:
            yield number, None, event.step, event.wall_time, 0.0
        for entry in event.summary.value:
            if entry.WhichOneof("value") == "simple_value":
                yield number, entry.tag, event.step, event.wall_time, entry.simple_value
            elif entry.WhichOneof("value") == "histo":
                yield number, entry.tag, event.step, event.wall_time, entry.histo
            elif entry.WhichOneof("value") == "tensor":
                plugin = plugins.setdefault(entry.tag, entry.metadata.plugin_data.plugin_name)
                if plugin == "scalars" and (array := make_ndarray(entry.tensor)).size == 1:
                    yield number, entry.tag, event.step, event.wall_time, float(array.item())
                elif plugin == "histograms":
                    yield number, entry.tag, event.step, event.wall_time, make_ndarray(entry.tensor)
    # The loader stops silently both at a record that is cut off and at a damaged one.
    head = np.fromfile(path, np.uint8, 12, offset=offset).tobytes() if offset < size else b""
    if len(head) == 12 and any(head):
        length, checksum = struct.unpack("<QI", head)
        if checksum != masked_crc32c(head[:8]) or offset + length + _FRAMING_BYTES <= size:
            raise place.error(f"its checksum is wrong, at byte {offset:,}: the file is damaged", number + 1)
    if head:
        place.warn(f"the file is cut off here, {size - offset:,} bytes from its end; all before is kept", number + 1)
