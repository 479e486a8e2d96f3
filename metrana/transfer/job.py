"""The import of one folder or frame: what a reader is given to work with."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from metrana.transfer.delimited import DelimitedText, Row
from metrana.transfer.destination import Destination
from metrana.transfer.ledger import Ledger
from metrana.transfer.points import Catalog, Chunk, split_by
from metrana.transfer.problems import ANOTHER_NAME, Place
from metrana.transfer.sorting import Sorter
from metrana.transfer.target import Repeats, Target
from metrana.transfer.text import text_blocks


@dataclass(frozen=True)
class Options:
    """How files are to be read."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    labels: Sequence[str] = ()
    metrics: Sequence[str] = ()
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None


@dataclass
class Job:
    destination: Destination
    options: Options
    advance: Callable[[int], object]
    run_name: str | None
    name_is_chosen: bool  # by the user, for this very run
    experiment: str | None
    origin: str = ""  # stands for the folder
    sources: Sequence[str] = ()
    catalog: Catalog = field(default_factory=Catalog)

    def text(self, path: Path, *, counted: bool = True) -> Iterator[str]:
        return text_blocks(path, self.options.encoding, self.advance if counted else lambda _: None)

    def delimited(self, path: Path, is_start: Callable[[Row], bool], *, counted: bool = True) -> DelimitedText:
        blocks = self.text(path, counted=counted)
        return DelimitedText(blocks, Place(str(path)), is_start, self.options.separator, self.options.decimal)

    def target(self, named_in_file: str | None = None) -> Target:
        """The run for this folder's points, or for rows that name their own."""
        name = self.run_name if self.name_is_chosen or named_in_file is None else named_in_file
        if name is None:
            raise Place("the frame").error("it has no column 'run', so it needs a run_name")

        def is_related(imported: Any) -> bool:
            # Two folders of one name are not one run, unless the user says so.
            chosen = self.name_is_chosen or named_in_file is not None
            return chosen or imported.origin == self.origin or imported.source in self.sources

        return self.destination.target(name, self.experiment, is_related)

    def feed(self, path: Path | None, place: Place, staged: Sorter) -> "Feed":
        return Feed(self, path, place, staged)

    def by_run(self, chunk: Chunk) -> Iterator[tuple[str | None, Chunk]]:
        runs: dict[str | None, int] = {}
        codes = np.array([runs.setdefault(key.run, len(runs)) for key in self.catalog.series.keys], dtype=np.int64)
        names = list(runs)
        return ((names[code], part) for code, part in split_by(chunk, codes[chunk["series"]]))

    def store(self, staged: Sorter, place: Place, repeats: Repeats = "refuse") -> None:
        """Write one file's new points."""
        started = set()
        for chunk in staged:
            for run, part in self.by_run(chunk):
                target = self.target(run)
                if run not in started:
                    started.add(run)
                    target.start_file()
                target.write(part, self.catalog, place, repeats)


class Feed:
    """Takes one file's points in the file's order, and stages those that their runs lack."""

    def __init__(self, job: Job, path: Path | None, place: Place, staged: Sorter) -> None:
        self._job, self._path, self._place, self._staged = job, path, place, staged
        self._ledgers: dict[str | None, Ledger] = {}

    def add(self, chunk: Chunk) -> None:
        for run, part in self._job.by_run(chunk):
            portable = self._job.catalog.portable(part)
            if run not in self._ledgers:
                if self._ledgers and self._job.name_is_chosen:
                    raise self._place.error(
                        f"its rows name several runs, so do without {ANOTHER_NAME}", part["line"][0]
                    )
                # A frame has no name, so its first point stands for one.
                source = (
                    self._path.name if self._path else f"frame {hashlib.sha256(portable[:1].tobytes()).hexdigest()}"
                )
                with self._place.blamed(None if run is None else part["line"][0]):
                    self._ledgers[run] = self._job.target(run).ledger(source, self._place)
            self._staged.add(self._ledgers[run].fresh(part, portable))

    def close(self) -> None:
        if not self._ledgers:
            self._place.warn("it holds no points")
        for run, ledger in self._ledgers.items():
            ledger.save(self._job.origin if run is None else "")
