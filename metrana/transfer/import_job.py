"""What a reader is given to work with, and the ledger by which a file that comes again adds only what is new."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import MetranaValidationError
from metrana.store import tables
from metrana.transfer import chunks
from metrana.transfer.chunks import POINT, Chunk, Codebook, split_by
from metrana.transfer.destination import Destination, Repeats, Target
from metrana.transfer.files.delimited import DelimitedText
from metrana.transfer.files.text_files import json_objects, text_blocks
from metrana.transfer.problems import ANOTHER_NAME, REPLACE, Advance, Place
from metrana.transfer.readers.table_points import Options
from metrana.transfer.sorting import Sorter
from metrana.write.calls.validation import check_name

# Before a digest in the ledger. One without it is the first release's, and its file is still read as it was then.
_DIGEST_MARK = "2:"


@dataclass
class Job:
    """The import of some files of one folder, or of a frame, into one run or into those that their rows name."""

    destination: Destination
    options: Options
    advance: Advance
    given_name: str | None  # the user's `run_name`
    experiment: str | None
    run_name: str | None = None
    name_is_chosen: bool = False  # by the user, for this very run
    origin: str = ""  # a hash of the folder's path
    files: dict[str, list[Path]] = field(default_factory=dict)  # by format
    partitions: dict[Path, dict[str, str | None]] = field(default_factory=dict)  # the columns that a file's path holds
    codebook: Codebook = field(default_factory=Codebook)
    rewind_to: int | None = None  # the RL step to go back to before the next point

    @property
    def unwatched(self) -> "Job":
        """For a first look at a file, which is no progress."""
        return replace(self, advance=lambda _: None)

    def objects(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        return json_objects(text_blocks(path, self.options.encoding, self.advance), Place(path))

    def delimited(self, path: Path, is_known: Callable[[str], bool], names: Sequence[str] = ()) -> DelimitedText:
        given, is_old = self.options, self.by_first_release(path)
        blocks = text_blocks(path, given.encoding, self.advance)
        return DelimitedText(blocks, Place(path), is_known, names, given.separator or "", given.decimal, is_old)

    def read_config(self, path: Path) -> None:
        if path.is_file():
            self.target().set_config(next(self.unwatched.objects(path), (0, {}))[1], Place(path))

    def source(self, path: Path) -> str:
        """A file's name in the ledger."""
        return "".join(f"{name}={cell}/" for name, cell in self.partitions.get(path, {}).items()) + path.name

    def earlier_files(self) -> list[Any]:
        """The run's rows of the ledger, as they were before this import."""
        return [row for rows in self.destination.earlier.values() for row in rows if row.name == self.run_name]

    def monitor_files(self) -> list[Path]:
        """Those that the run has had or is getting. Their episodes number its RL steps."""
        earlier = (Path(row.source) for row in self.earlier_files() if row.started_at is not None)
        return [*self.files.get("monitor", ()), *earlier]

    def by_first_release(self, path: Path) -> bool:
        """Whether the first release imported this file, into this run or into runs that its rows name."""
        rows = self.destination.earlier.get(self.source(path), ())
        ours = (row for row in rows if row.name == self.run_name or not (row.origin or self.name_is_chosen))
        return any(not row.digest.startswith(_DIGEST_MARK) for row in ours)

    def target(self, named_in_file: str | None = None) -> Target:
        """The run for this job's points, or for rows that name their own."""
        name = self.run_name if self.name_is_chosen or named_in_file is None else named_in_file
        if name is None:
            raise Place("the frame").error("it has no column 'run', so it needs a run_name")
        # Two folders of one name are not one run, unless the user says so.
        is_meant = self.name_is_chosen or named_in_file is not None
        sources = (self.source(path) for paths in self.files.values() for path in paths)
        return self.destination.target(name, self.experiment, None if is_meant else self.origin, sources)

    def by_run(self, chunk: Chunk) -> Iterator[tuple[str | None, Chunk]]:
        runs: dict[str | None, int] = {}
        codes = np.array([runs.setdefault(key.run, len(runs)) for key in self.codebook.series.keys], dtype=np.int64)
        names = list(runs)
        return ((names[code], part) for code, part in split_by(chunk, codes[chunk["series"]]))

    def write(self, staged: Sorter, place: Place, repeats: Repeats) -> None:
        started = set()
        for run, part in (item for chunk in staged for item in self.by_run(chunk)):
            self.target(run).write(part, self.codebook, place, repeats, starts_file=run not in started)
            started.add(run)


class Feed(AbstractContextManager["Feed"]):
    """Takes one file's points in the file's order. By the end of its block, those that their runs lack are stored."""

    def __init__(self, job: Job, place: Place, repeats: Repeats = "refuse", staged: Sorter | None = None) -> None:
        """If `staged` is given, the new points are left in it, for the caller to write."""
        # A reader changes new points here, after the ledger has seen them as the file has them.
        self.adjust: Callable[[Chunk], Chunk] = lambda chunk: chunk
        self.on_rewind: Callable[[int], None] = lambda moved: None
        self._job, self.place, self._repeats = job, place, repeats
        self._staged, self._writes = staged or Sorter(), staged is None
        self._ledgers: dict[str | None, Ledger] = {}
        self._pending: list[tuple[Any, ...]] = []

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            self._write()
            if not any(ledger.count for ledger in self._ledgers.values()):
                self.place.warn("it holds no points")
            for run, ledger in self._ledgers.items():
                ledger.save(self._job.origin if run is None else "")

    def append(self, *point: Any) -> None:
        """One point, in the order of POINT's fields."""
        self._pending.append(point)
        if len(self._pending) >= chunks.CHUNK_POINTS // 4:
            self._flush()

    def rewind(self, rl_step: int) -> None:
        """What follows, in this file or the next, supersedes what came after this RL step."""
        self._write()
        self._job.rewind_to = rl_step if self._job.rewind_to is None else min(rl_step, self._job.rewind_to)

    def ledger(self, run: str | None = None, first: bytes = b"") -> "Ledger":
        if run not in self._ledgers:
            # A frame has no name, so its first point stands for one.
            path = self.place.name
            source = self._job.source(path) if isinstance(path, Path) else f"frame {hashlib.sha256(first).hexdigest()}"
            self._ledgers[run] = Ledger(self._job.target(run), source, self.place)
        return self._ledgers[run]

    def add(self, chunk: Chunk) -> None:
        job = self._job
        for run, part in job.by_run(chunk):
            portable = job.codebook.portable(part)
            if run not in self._ledgers and self._ledgers and job.name_is_chosen:
                raise self.place.error(f"it names several runs, so do without {ANOTHER_NAME}", part["line"][0])
            with self.place.blamed(None if run is None else part["line"][0]):
                ledger = self.ledger(run, portable[:1].tobytes())
            fresh = ledger.fresh(part, portable)
            # An import that had any of these points has made this rewind already.
            if job.rewind_to is not None and len(fresh) == len(part):
                self.on_rewind(job.target(run).rewind(job.rewind_to))
            job.rewind_to = None
            self._staged.add(self.adjust(fresh))

    def _flush(self) -> None:
        chunk, self._pending = np.array(self._pending, dtype=POINT), []
        self.add(chunk)

    def _write(self) -> None:
        self._flush()
        if self._writes:
            self._job.write(self._staged, self.place, self._repeats)
            self._staged = Sorter()


class Ledger:
    """What a file has given a run: twice adds nothing, a grown file adds the rest, and a changed one is refused.

    It goes by the points, not the bytes, so saving a file in another encoding changes nothing.
    """

    def __init__(self, target: Target, source: str, place: Place) -> None:
        check_name("a file's name", source)
        self._target, self._place, self._key = target, place, {"run_id": target.run.id, "source": source}
        self.known: Any = target.connection.execute(sa.select(tables.imports).filter_by(**self._key)).first()
        self._known_points: int = self.known.points if self.known else 0
        self._mark = "" if self.known and not self.known.digest.startswith(_DIGEST_MARK) else _DIGEST_MARK
        self._hash, self.count = hashlib.sha256(), 0

    def fresh(self, chunk: Chunk, portable: Chunk) -> Chunk:
        """Those of the file's next points that the run lacks. `portable` is what identifies them."""
        old = min(max(self._known_points - self.count, 0), len(chunk))
        self._hash.update(portable[:old].view(np.uint8).data)
        if old and self.count + old == self._known_points and self._mark + self._hash.hexdigest() != self.known.digest:
            raise self.rewritten("its earlier rows have changed, or are read with other options")
        self._hash.update(portable[old:].view(np.uint8).data)
        self.count += len(chunk)
        return chunk[old:]

    def save(self, origin: str, started_at: float | None = None) -> None:
        if self.count < self._known_points:
            raise self.rewritten("it has fewer points now")
        digest = self._mark + self._hash.hexdigest()
        row = {"origin": origin, "points": self.count, "digest": digest, "started_at": started_at}
        if self.known is None:
            self._target.connection.execute(tables.imports.insert().values(**self._key, **row))
        elif self.count > self._known_points:
            self._target.connection.execute(tables.imports.update().filter_by(**self._key).values(**row))

    def rewritten(self, sign: str) -> MetranaValidationError:
        return self._place.error(
            f"this file has been rewritten since the run {self._target.run.name!r} was imported from it: {sign}. "
            f"Import it as another run with {ANOTHER_NAME}, or start this one afresh with {REPLACE}"
        )
