"""What a reader is given to work with, and the feed through which a file's points reach their runs."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from metrana.transfer import chunks
from metrana.transfer.chunks import POINT, Chunk, Codebook, split_by_run
from metrana.transfer.configs import Config
from metrana.transfer.destination import Destination
from metrana.transfer.files.delimited import DelimitedText
from metrana.transfer.files.text_files import json_objects, text_blocks
from metrana.transfer.ledger import Ledger, LedgerRow
from metrana.transfer.problems import ANOTHER_NAME, Advance, Place
from metrana.transfer.repeats import EpisodeCopies
from metrana.transfer.sorting import Sorter
from metrana.transfer.table_points import Options
from metrana.transfer.target import Repeats, Target

# Starts the origin of a file whose rows name their runs. The folder's origin, a colon and the runs' prefix follow.
NAMED_IN_ROWS = "rows:"


def origin_of(folder: Path) -> str:
    """What the ledger knows a folder by."""
    return hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()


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
    home: Path = field(default_factory=Path)  # the folder
    origin: str = ""
    config: Config = field(default_factory=dict)  # from the YAML files beside the logs
    files: dict[str, list[Path]] = field(default_factory=dict)  # by format
    partitions: dict[Path, dict[str, str | None]] = field(default_factory=dict)  # the columns that a file's path holds
    prefixes: dict[Path, str] = field(default_factory=dict)  # for the runs that a table's rows name
    prefix: str = ""  # that of the table being read
    codebook: Codebook = field(default_factory=Codebook)
    rewind_to: int | None = None  # the RL step to go back to before the next point

    @property
    def unwatched(self) -> "Job":
        """For a first look at a file, which is no progress."""
        return replace(self, advance=lambda _: None)

    @property
    def paths(self) -> list[Path]:
        return [path for paths in self.files.values() for path in paths]

    def beside(self, name: str) -> "Job":
        """The job for a further run that this run's files turn out to hold."""
        return replace(self, run_name=f"{self.run_name}/{name}", origin=f"{self.origin}/{name}", config={})

    def objects(self, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        return json_objects(text_blocks(path, self.options.encoding, self.advance), Place(path))

    def delimited(self, path: Path, is_known: Callable[[str], bool], names: Sequence[str] = ()) -> DelimitedText:
        given = self.options
        blocks = text_blocks(path, given.encoding, self.advance)
        return DelimitedText(blocks, Place(path), is_known, names, given.separator or "", given.decimal)

    def source(self, path: Path) -> str:
        """A file's name in the ledger."""
        return "".join(f"{name}={cell}/" for name, cell in self.partitions.get(path, {}).items()) + path.name

    def earlier_files(self) -> list[LedgerRow]:
        """The run's rows of the ledger, as they were before this import."""
        return [row for rows in self.destination.earlier.values() for row in rows if row.run == self.run_name]

    def monitor_files(self) -> list[Path]:
        """Those that the run has had or is getting. Their episodes number its RL steps."""
        earlier = (Path(row.source) for row in self.earlier_files() if row.started_at is not None)
        return [*self.files.get("monitor", ()), *earlier]

    def target(self, named_in_file: str | None = None) -> Target:
        """The run for this job's points, or for rows that name their own."""
        name = self.run_name if self.name_is_chosen or named_in_file is None else self.prefix + named_in_file
        if name is None:
            raise Place("the frame").error("it has no column 'run', so it needs a run_name")
        # Two folders of one name are not one run, unless the user says so.
        is_meant = self.name_is_chosen or named_in_file is not None
        sources = map(self.source, self.paths)
        target = self.destination.target(name, self.experiment, None if is_meant else self.origin, sources)
        target.set_config(self.config if named_in_file is None else {})
        return target

    def write(
        self, staged: Iterable[Chunk], place: Place, repeats: Repeats, copies: EpisodeCopies | None = None
    ) -> None:
        """`staged` is in STREAM_ORDER."""
        started, next_episodes = set[str | None](), dict[tuple[int, int], int]()
        for run, part in (item for chunk in staged for item in split_by_run(chunk, self.codebook)):
            target = self.target(run)
            part = copies.added_to(part, target, next_episodes) if copies and copies.streams else part
            target.write(part, self.codebook, place, repeats, starts_file=run not in started)
            started.add(run)


class Feed(AbstractContextManager["Feed"]):
    """Takes one file's points in the file's order. By the end of its block, those that their runs lack are stored."""

    def __init__(self, job: Job, place: Place, repeats: Repeats = "refuse", staged: Sorter | None = None) -> None:
        """If `staged` is given, the new points are left in it, for the caller to write."""
        # A reader changes new points here, after the ledger has seen them as the file has them.
        self.adjust: Callable[[Chunk], Chunk] = lambda chunk: chunk
        self.copies = EpisodeCopies(job.codebook)
        self.may_be_empty = False  # the file holds something else than points
        self.job, self.place, self._repeats = job, place, repeats
        self._staged, self.writes = staged or Sorter(), staged is None
        self._ledgers: dict[str | None, Ledger] = {}
        self._pending: list[tuple[float, ...]] = []

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self.write()
            if not (self.may_be_empty or any(ledger.count for ledger in self._ledgers.values())):
                self.place.warn("it holds no points")
            for run, ledger in self._ledgers.items():
                ledger.save(self.job.origin if run is None else f"{NAMED_IN_ROWS}{self.job.origin}:{self.job.prefix}")

    def append(self, *point: float) -> None:
        """One point, in the order of POINT's fields."""
        self._pending.append(point)
        if len(self._pending) >= chunks.CHUNK_POINTS // 4:
            self._add_pending()

    def rewind(self, rl_step: int) -> None:
        """What follows, in this file or the next, supersedes what came after this RL step."""
        self.write()
        self.job.rewind_to = rl_step if self.job.rewind_to is None else min(rl_step, self.job.rewind_to)

    def ledger(self, run: str | None = None, first: bytes = b"") -> Ledger:
        if run not in self._ledgers:
            # A frame has no name, so its first point stands for one.
            path, target = self.place.name, self.job.target(run)
            source = self.job.source(path) if isinstance(path, Path) else f"frame {hashlib.sha256(first).hexdigest()}"
            self._ledgers[run] = Ledger(target.connection, target.run, source, self.place)
        return self._ledgers[run]

    def add(self, chunk: Chunk) -> None:
        job = self.job
        for run, part in split_by_run(chunk, job.codebook):
            portable = job.codebook.portable(part)
            if run not in self._ledgers and self._ledgers and job.name_is_chosen:
                raise self.place.conflict(f"it names several runs, so do without {ANOTHER_NAME}", part["line"][0])
            with self.place.blamed(None if run is None else part["line"][0]):
                ledger = self.ledger(run, portable[:1].tobytes())
            fresh = ledger.fresh(part, portable)
            # An import that had any of these points has made this rewind already.
            if job.rewind_to is not None and len(fresh) == len(part):
                job.target(run).rewind(job.rewind_to)
            job.rewind_to = None
            self._staged.add(self.adjust(fresh))

    def write(self) -> None:
        """Store the new points so far."""
        self._add_pending()
        if self.writes:
            self.job.write(self._staged, self.place, self._repeats, self.copies)
            self._staged = Sorter()

    def _add_pending(self) -> None:
        chunk, self._pending = np.array(self._pending, dtype=POINT), []
        self.add(chunk)
