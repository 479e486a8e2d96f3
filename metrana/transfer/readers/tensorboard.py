"""The scalars in TensorBoard event files."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from metrana.model.extras import needs_extra
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.transfer.job import Job
from metrana.transfer.points import ABSENT
from metrana.transfer.problems import Place
from metrana.transfer.readers.scalars import Pending, milliseconds
from metrana.transfer.sorting import sorter

_FRAMING_BYTES = 16  # around each record: its length and two checksums


def read(files: Sequence[Path], job: Job) -> None:
    # The names begin with the time of creation, so where a resumed job repeats a step, its value wins.
    for path in sorted(files):
        place = Place(str(path), "record")
        pending = Pending()
        with sorter() as staged:
            feed = job.feed(path, place, staged)
            for record, tag, step, seconds, value in _scalars(path, place, job):
                if not 0 <= step <= MAX_POSITION:
                    raise place.error(f"{tag!r} has the step {step}, which is not from 0 to 2^53", record)
                series = job.catalog.series_code(place, record, tag, Scale.ML_STEP)
                pending.append((series, ABSENT, ABSENT, step, step, milliseconds(seconds), value, record))
                if pending.is_full:
                    feed.add(pending.drain())
            feed.add(pending.drain())
            feed.close()
            job.store(staged, place, "warn")


def _scalars(path: Path, place: Place, job: Job) -> Iterator[tuple[int, str, int, float, float]]:
    # The loader, unlike the accumulator built on it, neither samples nor keeps what it has read.
    with needs_extra("tensorboard"):
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray

    size = path.stat().st_size
    plugins: dict[str, str] = {}  # a writer may name the plugin only with a tag's first value
    offset = number = 0
    for record in RawEventFileLoader(str(path)).Load():
        number += 1
        offset += len(record) + _FRAMING_BYTES
        job.advance(len(record) + _FRAMING_BYTES)
        event = Event.FromString(record)
        for entry in event.summary.value:
            if entry.WhichOneof("value") == "simple_value":
                yield number, entry.tag, event.step, event.wall_time, entry.simple_value
            elif entry.WhichOneof("value") == "tensor":
                is_scalar = plugins.setdefault(entry.tag, entry.metadata.plugin_data.plugin_name) == "scalars"
                if is_scalar and (array := make_ndarray(entry.tensor)).size == 1:
                    yield number, entry.tag, event.step, event.wall_time, float(array.item())
    if offset < size:
        _explain_early_end(path, offset, size, place, number + 1)


def _explain_early_end(path: Path, offset: int, size: int, place: Place, record: int) -> None:
    """The loader stops silently both at a record that is cut off and at a damaged one."""
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    with path.open("rb") as file:
        file.seek(offset)
        head = file.read(12)
    if len(head) == 12 and any(head):
        length, checksum = struct.unpack("<QI", head)
        if checksum != masked_crc32c(head[:8]) or offset + length + _FRAMING_BYTES <= size:
            raise place.error(f"its checksum is wrong, at byte {offset:,}: the file is damaged", record)
    place.warn(f"the file is cut off here, {size - offset:,} bytes from its end; everything before is kept", record)
