"""The histograms in TensorBoard event files. They follow the scalars, which show where a job started again."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pickle import dump, load
from typing import IO, Any, NamedTuple

import numpy as np

from metrana.model.clock import now_micros
from metrana.model.errors import MetranaValidationError
from metrana.model.histograms import Histogram
from metrana.store.records.batch import Batch
from metrana.store.records.histograms import HistogramRow, Histograms
from metrana.transfer.chunks import NO_TIME, Codes, milliseconds, new_chunk
from metrana.transfer.job import Job
from metrana.transfer.ledger import Ledger
from metrana.transfer.problems import Place
from metrana.write.calls.histogram_calls import checked_histogram
from metrana.write.calls.validation import as_position, check_name

_ROWS_PER_WRITE = 2000  # more would take fewer statements, and more memory


class Noted(NamedTuple):
    """A histogram that waits in a temporary file."""

    tag: str
    step: int
    timestamp: int
    scalars_before: int  # in its event file
    offset: int


class FileHistograms:
    """Those of one event file, in its order. All the files of a folder share `spool`."""

    def __init__(self, place: Place, spool: IO[bytes]) -> None:
        self.noted: list[Noted] = []
        self._place, self._spool, self._has_warned = place, spool, False

    def add(self, record: int, tag: str, step: int, seconds: float, stored: Any, scalars_before: int) -> None:
        try:
            name, position, histogram = check_name("its tag", tag), as_position("its step", step), _converted(stored)
        except MetranaValidationError as error:
            if not self._has_warned:
                self._place.warn(
                    f"left out the histogram {tag[:100]!r}, and any other that is malformed: {error}", record
                )
            self._has_warned = True
        else:
            self.noted.append(Noted(name, position, milliseconds(seconds), scalars_before, self._spool.seek(0, 2)))
            dump(histogram, self._spool)

    def split(self, starts: Sequence[int]) -> list[list[Noted]]:
        """By attempt, given the index of the first scalar of each attempt but the first."""
        parts, latest = [list[Noted]()], dict[str, int]()
        for one in self.noted:
            for start in starts[len(parts) - 1 :]:
                # Between two attempts' scalars, a histogram is the earlier one's for as long as its steps advance.
                advances = one.step > latest.get(one.tag, one.step)
                if one.scalars_before > start or (one.scalars_before == start and not advances):
                    parts.append([])
            parts[-1].append(one)
            latest[one.tag] = one.step
        return parts + [[] for _ in starts[len(parts) - 1 :]]

    def first_new(self, job: Job, source: str) -> float:
        """The offset of the first that the run has not had. The ledger then says that it has had them all."""
        if not self.noted:
            return np.inf
        target, tags = job.target(), Codes[str]()
        ledger = Ledger(target.connection, target.run, f"{source} (histograms)", self._place)
        names, steps, times, _, offsets = zip(*self.noted, strict=True)
        hashes = [tags.hashes[tags.of(name)] for name in names]
        identifying = new_chunk(len(names), {"series": hashes, "step": steps, "timestamp": times})
        known = len(names) - len(ledger.fresh(identifying, identifying))
        ledger.save(job.origin)
        return offsets[known] if known < len(offsets) else np.inf


class RunHistograms:
    """Writes those of a run's files, an attempt at a time."""

    def __init__(self, job: Job, spool: IO[bytes]) -> None:
        self._job, self._spool = job, spool
        self._standing: list[Noted] = []  # those so far that no later attempt has gone over

    def add_attempt(self, noted: list[Noted], first_new: float, *, has_rewound: bool) -> None:
        first_steps = {one.tag: one.step for one in reversed(noted)}
        self._standing = [one for one in self._standing if one.step < first_steps.get(one.tag, np.inf)]
        if has_rewound:  # to the lowest step of any series, which may count something else than a histogram's does
            self._write(one for one in self._standing if one.tag in first_steps)
        self._write(one for one in noted if one.offset >= first_new)
        self._standing += noted

    def _write(self, noted: Iterable[Noted]) -> None:
        rows = map(self._row, noted)
        while some := list(islice(rows, _ROWS_PER_WRITE)):
            target, times = self._job.target(), [row.timestamp for row in some]
            target.writer.write(Batch(Histograms(some)))
            target.times += min(times), max(times)

    def _row(self, noted: Noted) -> HistogramRow:
        self._spool.seek(noted.offset)
        now = now_micros()
        timestamp = now // 1000 if noted.timestamp == NO_TIME else noted.timestamp
        return HistogramRow(noted.tag, noted.step, "{}", None, timestamp, now, *load(self._spool))


def _converted(stored: Any) -> Histogram:
    """From a `HistogramProto`, or from TensorFlow 2's array with a left edge, a right edge and a count in each row."""
    if not isinstance(stored, np.ndarray):
        stats = stored.min, stored.max, stored.sum, stored.sum_squares
        return checked_histogram(None, [stored.min, *stored.bucket_limit], list(stored.bucket), stats)
    if stored.ndim != 2 or stored.shape[1] != 3:
        raise MetranaValidationError(f"it has the shape {list(stored.shape)}")
    edges = np.append(stored[:, 0], stored[-1, 1]) if len(stored) else [0]
    return checked_histogram(None, edges, stored[:, 2], None)
