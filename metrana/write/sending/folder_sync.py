"""Taking all the runs of an offline folder to a store, once or as they are written."""

import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from metrana.model.errors import MetranaError, MetranaStoreError, MetranaValidationError, RefusedError
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation
from metrana.store.offline.files import IncompleteError, RunFiles, check_owner
from metrana.store.records import wire
from metrana.store.runs.delivery import RunGoneError
from metrana.store.server_connection import run_errand
from metrana.write.sending.connecting import open_link
from metrana.write.sending.run_sync import RunSync, Stored
from metrana.write.sending.spool import Spool, UnreadableSpoolError, find_spools

# A run's turn. A longer one keeps the other runs waiting behind a backlog; a shorter one lists the folder more often.
_TURN_SECS = 0.5
_REST_SECS = 1.0  # at least, between two looks at a folder with nothing to do: less would load a shared file system
_LONGEST_REST_SECS = 10.0  # while the store is away
# What concerns one run, and need not hold back the others.
_FAULTS_OF_A_RUN = (
    IncompleteError,
    RefusedError,
    RunGoneError,
    MetranaValidationError,
    UnreadableSpoolError,
    wire.DamagedBatchError,
    wire.NewerBatchError,
    OSError,
)


class SyncReport(NamedTuple):
    """What `sync` did.

    Attributes:
        batches: How many batches it stored.
        points: How many points they held.
        runs: The names of their runs.
        left: A sentence for each folder that it had to leave.

    Examples:
        >>> metrana.init("ppo-1").close()
        >>> metrana.sync().left
        ()
    """

    batches: int = 0
    points: int = 0
    runs: tuple[str, ...] = ()
    left: tuple[str, ...] = ()


def added_up(*reports: SyncReport) -> SyncReport:
    runs = dict.fromkeys(name for report in reports for name in report.runs)
    left = dict.fromkeys(problem for report in reports for problem in report.left)
    return SyncReport(sum(one.batches for one in reports), sum(one.points for one in reports), (*runs,), (*left,))


class FolderSync:
    """A database that does not exist yet is created."""

    def __init__(self, folder: Path, location: StoreLocation, *, allow_gaps: bool = False) -> None:
        if location.is_server:
            run_errand(location, "greet")  # so that a wrong address or token is reported even with nothing to send
        self._folder, self._location, self._allow_gaps = folder, location, allow_gaps
        self._link = open_link(location, create=True, insist=True)
        self._runs: dict[Path, RunSync] = {}
        self._passes: dict[Path, Generator[Stored | None, None, None]] = {}  # those that are under way

    def once(self) -> SyncReport:
        """Deliver what is there now."""
        report = self._take_turns(self._begin_passes())
        while self._passes:
            report = added_up(report, self._take_turns([]))
        return report

    def follow(self) -> Iterator[SyncReport]:
        """Deliver what comes, for ever. It waits for a folder that does not exist yet, and for a store."""
        while True:
            began, rest_secs = time.monotonic(), _REST_SECS
            try:
                report = self._take_turns(self._begin_passes()) if self._folder.exists() else SyncReport()
            except Exception as error:
                cause = str(error) if isinstance(error, MetranaError) else f"{self._location}: {cause_of(error)}"
                report, rest_secs = SyncReport(left=(f"{cause}. Trying again.",)), _LONGEST_REST_SECS
            yield report
            if not self._passes or rest_secs > _REST_SECS:
                time.sleep(rest_secs if report.batches else max(rest_secs, time.monotonic() - began))

    def close(self) -> None:
        while self._passes:
            self._passes.popitem()[1].close()
        while self._runs:
            self._runs.popitem()[1].close()
        self._link.close()

    def _begin_passes(self) -> list[Path]:
        """For each run that has none under way. Returns the runs that are new to this sync."""
        check_owner(self._folder)
        spools: dict[Path, list[Spool]] = {}
        for spool in find_spools(StoreLocation.of_folder(self._folder)):
            spools.setdefault(RunFiles.of_uid(self._folder, spool.folder.name).path, []).append(spool)
        in_folder = {files.path: files for files in RunFiles.all_in(self._folder)}
        for path in self._runs.keys() - in_folder.keys() - self._passes.keys():
            self._runs.pop(path).close()
        for path in (path for path in in_folder if path not in self._passes):
            self._passes[path] = self._pass(in_folder[path], spools.get(path, []))
        return [path for path in in_folder if path not in self._runs]

    def _pass(self, files: RunFiles, spools: list[Spool]) -> Generator[Stored | None, None, None]:
        if (run := self._runs.get(files.path)) is None or run.creation != files.creation():
            if run is not None:  # its subfolder was deleted, and the name used again
                run.close()
            run = self._runs[files.path] = RunSync(files, self._location, self._link, allow_gaps=self._allow_gaps)
        yield from run.deliver([spool for spool in spools if spool.folder.stem == run.creation.arguments["run"]])

    def _take_turns(self, new: list[Path]) -> SyncReport:
        """Each new run first gets a short turn, for the batch that has its config."""
        reports = [self._take_turn(path, 0) for path in new]
        reports += [self._take_turn(path, _TURN_SECS) for path in list(self._passes)]
        return added_up(*reports)

    def _take_turn(self, path: Path, secs: float) -> SyncReport:
        steps, deadline, report = self._passes.pop(path), time.monotonic() + secs, SyncReport()
        try:
            for stored in filter(None, steps):
                report = added_up(report, SyncReport(1, stored.points, (stored.run_name,)))
                if time.monotonic() >= deadline:
                    self._passes[path] = steps
                    break
        except _FAULTS_OF_A_RUN as error:
            name = f"the run {self._runs[path].creation.arguments['name']!r}" if path in self._runs else str(path)
            return report._replace(left=(f"{name}: {str(error).rstrip('.')}.",))
        return report


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    if not (path := Path(folder).expanduser().absolute()).is_dir():
        raise MetranaStoreError(f"there is no offline folder {path}. A job creates it when it calls init.")
    return path
