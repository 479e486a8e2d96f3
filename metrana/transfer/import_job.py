"""What a reader is given to work with, and the ledger by which a file that comes again adds only what is new."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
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
from metrana.transfer.problems import ANOTHER_NAME, REPLACE, Place
from metrana.transfer.readers.table_layout import Options
from metrana.transfer.sorting import Sorter, sorter
from metrana.write.calls.validation import check_name

# Before a digest in the ledger. One without it is the first release's, and its file is still read as it was then.
_DIGEST_MARK = "2:"


@dataclass
class Job:
    """The import of some files of one folder, or of a frame, into one run or into those that their rows name."""

    destination: Destination
    options: Options
    advance: Callable[[int], object]
    run_name: str | None
    name_is_chosen: bool  # by the user, for this very run
    experiment: str | None
    origin: str = ""  # a hash of the folder's path
    files: Mapping[str, Sequence[Path]] = field(default_factory=dict)  # by format
    partitions: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)  # the columns that a file's path holds
    codebook: Codebook = field(default_factory=Codebook)
    rewind_to: int | None = None  # the RL step to go back to before the next point

    def text(self, path: Path, *, counted: bool = True) -> Iterator[str]:
        return text_blocks(path, self.options.encoding, self.advance if counted else lambda _: None)

    def objects(self, path: Path, *, counted: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
        return json_objects(self.text(path, counted=counted), Place(str(path)))

    def delimited(
        self, path: Path, is_known: Callable[[str], bool], default_names: Sequence[str] = (), *, counted: bool = True
    ) -> DelimitedText:
        blocks, given = self.text(path, counted=counted), self.options
        return DelimitedText(blocks, Place(str(path)), is_known, given.separator, given.decimal, default_names)

    def read_config(self, path: Path) -> None:
        if path.is_file():
            self.target().set_config(next(self.objects(path, counted=False), (0, {}))[1], Place(str(path)))

    def source(self, path: Path) -> str:
        """A file's name in the ledger."""
        return "/".join([*map("=".join, self.partitions.get(path, {}).items()), path.name])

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

        def is_related(imported: Any) -> bool:
            # Two folders of one name are not one run, unless the user says so.
            if self.name_is_chosen or named_in_file is not None or imported.origin == self.origin:
                return True
            return any(imported.source == self.source(path) for paths in self.files.values() for path in paths)

        return self.destination.target(name, self.experiment, is_related)

    def by_run(self, chunk: Chunk) -> Iterator[tuple[str | None, Chunk]]:
        runs: dict[str | None, int] = {}
        codes = np.array([runs.setdefault(key.run, len(runs)) for key in self.codebook.series.keys], dtype=np.int64)
        names = list(runs)
        return ((names[code], part) for code, part in split_by(chunk, codes[chunk["series"]]))

    @contextmanager
    def staging(self, place: Place, repeats: Repeats) -> Iterator[Sorter]:
        """Takes new points in any order, and writes them at the end of the block."""
        with sorter() as staged:
            yield staged
            started = set()
            for chunk in staged:
                for run, part in self.by_run(chunk):
                    if run not in started:
                        started.add(run)
                        self.target(run).start_file()
                    self.target(run).write(part, self.codebook, place, repeats)

    @contextmanager
    def feed(
        self, path: Path | None, place: Place, repeats: Repeats = "refuse", staged: Sorter | None = None
    ) -> Iterator["Feed"]:
        """By the end of the block, the file's new points are stored, or are in `staged` if that is given."""
        with ExitStack() as stack:
            feed = Feed(self, path, place, stack, lambda: staged or stack.enter_context(self.staging(place, repeats)))
            yield feed
            feed.close()


class Feed:
    """Takes one file's points in the file's order, and stages those that their runs lack."""

    def __init__(
        self, job: Job, path: Path | None, place: Place, stack: ExitStack, stage: Callable[[], Sorter]
    ) -> None:
        # A reader changes new points here, after the ledger has seen them as the file has them.
        self.adjust: Callable[[Chunk], Chunk] = lambda chunk: chunk
        self.on_rewind: Callable[[int], None] = lambda moved: None
        self._job, self._path, self._place = job, path, place
        self._stack, self._stage, self._staged = stack, stage, stage()
        self._ledgers: dict[str | None, Ledger] = {}
        self._pending: list[tuple[Any, ...]] = []

    def close(self) -> None:
        self._flush()
        if not any(ledger.count for ledger in self._ledgers.values()):
            self._place.warn("it holds no points")
        for run, ledger in self._ledgers.items():
            ledger.save(self._job.origin if run is None else "")

    def append(self, *point: Any) -> None:
        """One point, in the order of POINT's fields."""
        self._pending.append(point)
        if len(self._pending) >= chunks.CHUNK_POINTS // 4:
            self._flush()

    def rewind(self, rl_step: int) -> None:
        """What follows, in this file or the next, supersedes what came after this RL step."""
        self._flush()
        self._stack.close()
        self._staged = self._stage()
        self._job.rewind_to = rl_step if self._job.rewind_to is None else min(rl_step, self._job.rewind_to)

    def ledger(self, run: str | None = None, first: bytes = b"") -> "Ledger":
        if run not in self._ledgers:
            # A frame has no name, so its first point stands for one.
            source = self._job.source(self._path) if self._path else f"frame {hashlib.sha256(first).hexdigest()}"
            self._ledgers[run] = Ledger(self._job.target(run), source, self._place)
        return self._ledgers[run]

    def add(self, chunk: Chunk) -> None:
        job = self._job
        for run, part in job.by_run(chunk):
            portable = job.codebook.portable(part)
            if run not in self._ledgers and self._ledgers and job.name_is_chosen:
                raise self._place.error(f"it names several runs, so do without {ANOTHER_NAME}", part["line"][0])
            with self._place.blamed(None if run is None else part["line"][0]):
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
