"""The scalars in TensorBoard event files."""

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from metrana.model.extras import needs_extra
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.transfer.chunks import ABSENT, Chunk, join, milliseconds, split_by
from metrana.transfer.import_job import Feed, Job
from metrana.transfer.problems import REPLACE, Place

_FRAMING_BYTES = 16  # around each record: its length and two checksums
# CleanRL logs these at the end of every episode, so several can share a step. The suffix is a player's.
_OF_AN_EPISODE = re.compile(r"(?:charts/)?episodic_(return|length)(?:-(.+))?")
_EPISODE_METRICS = {"return": "episode_reward", "length": "episode_length"}


def read(files: Sequence[Path], job: Job) -> None:
    next_episodes: dict[int, int] = {}  # by series
    has_monitors = bool(job.monitor_files())  # which hold the same episodes

    def with_episodes(chunk: Chunk) -> Chunk:
        parts, codebook, environment = [chunk], job.codebook, job.codebook.environments.of("default")
        for code, points in split_by(chunk.copy(), chunk["series"]):
            if not has_monitors and (tag := _OF_AN_EPISODE.fullmatch(codebook.series.keys[code].identity.metric)):
                labels = (("agent", tag[2]),) if tag[2] else ()
                series = codebook.series_code(place, None, _EPISODE_METRICS[tag[1]], Scale.EPISODE, labels)
                if series not in next_episodes:
                    next_episodes[series] = len(job.target().stored(codebook, series, environment))
                points["series"], points["environment"], points["step"] = series, environment, ABSENT
                points["episode"] = next_episodes[series] + np.arange(len(points))
                next_episodes[series] += len(points)
                codebook.repeating.add(code)
                parts.append(points)
        return join(parts)

    def on_rewind(moved: int) -> None:
        next_episodes.clear()
        if moved and any("tfevents" not in row.source for row in job.earlier_files()):
            raise place.error(f"it goes back in a run that holds other files too. Start the run afresh with {REPLACE}")
        if moved:
            place.warn(f"the job was resumed from an earlier step: {moved:,} points move to {job.run_name}.rewound-N")

    # The names begin with the time of creation, so where a resumed job repeats a step, its value wins.
    for path in sorted(files):
        with Feed(job, place := Place(path, "record"), "warn") as feed:
            feed.adjust, feed.on_rewind = with_episodes, on_rewind
            for record, tag, step, seconds, value in _scalars(path, place, job):
                if tag is None:
                    feed.rewind(max(step, 0) - 1)
                elif 0 <= step <= MAX_POSITION:
                    series = job.codebook.series_code(place, record, tag, Scale.ML_STEP)
                    feed.append(series, ABSENT, ABSENT, step, step, milliseconds(seconds), value, record)
                else:
                    raise place.error(f"{tag!r} has the step {step}, which is not from 0 to 2^53", record)


def _scalars(path: Path, place: Place, job: Job) -> Iterator[tuple[int, str | None, int, float, float]]:
    """Each with the number of its record. One with no tag marks a restart, as a writer's `purge_step` does."""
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
            elif entry.WhichOneof("value") == "tensor":
                is_scalar = plugins.setdefault(entry.tag, entry.metadata.plugin_data.plugin_name) == "scalars"
                if is_scalar and (array := make_ndarray(entry.tensor)).size == 1:
                    yield number, entry.tag, event.step, event.wall_time, float(array.item())
    # The loader stops silently both at a record that is cut off and at a damaged one.
    head = np.fromfile(path, np.uint8, 12, offset=offset).tobytes() if offset < size else b""
    if len(head) == 12 and any(head):
        length, checksum = struct.unpack("<QI", head)
        if checksum != masked_crc32c(head[:8]) or offset + length + _FRAMING_BYTES <= size:
            raise place.error(f"its checksum is wrong, at byte {offset:,}: the file is damaged", number + 1)
    if head:
        place.warn(f"the file is cut off here, {size - offset:,} bytes from its end; all before is kept", number + 1)
