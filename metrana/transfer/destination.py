"""The project that runs are put into, within one transaction."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaError, MetranaRunAlreadyExistsError, MetranaStoreError
from metrana.model.limits import MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.model.series import SeriesIdentity
from metrana.store import public_tables as tables
from metrana.store.access import open_for_writing, open_in_any_format
from metrana.store.formats.revisions import NoStoreError
from metrana.store.location import StoreLocation
from metrana.store.runs.deleting import hide_family, purge_deleted_runs
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rows import RunRow, create_run, find_run
from metrana.store.runs.siblings import lock_family
from metrana.transfer.chunks import Codebook, as_batch
from metrana.transfer.ledger import LedgerRow, ledger_rows
from metrana.transfer.problems import ANOTHER_NAME, REPLACE, Advance
from metrana.transfer.sorting import in_order
from metrana.transfer.target import Target, series_of
from metrana.transfer.whole_runs.contents import PARTS, Contents, StoredRun, stored_runs, transaction
from metrana.write.calls.validation import check_name


@dataclass(frozen=True)
class Transferred:
    """What an import, an export or a copy did for one run.

    Attributes:
        run: The run's name.
        points: How many points the run gained, or how many were exported. 0 means that nothing was new.
    """

    run: str
    points: int


class Destination:
    """A project, within one transaction."""

    def __init__(self, connection: sa.Connection, workspace: str, project: str, replace: bool) -> None:
        self._connection, self.replaces = connection, replace
        self._scope: dict[str, Any] = {"workspace": workspace, "project": project}
        self._targets: dict[str, Target] = {}
        self._added: dict[str, int] = {}
        self.ledger: dict[str, list[LedgerRow]] = {}  # by a file's name, as it was before this transaction
        for row in ledger_rows(connection, tables.runs.c.workspace == workspace, tables.runs.c.project == project):
            self.ledger.setdefault(row.source, []).append(row)
        self.earlier = {} if replace else self.ledger  # the part of it that still counts

    def has_had(self, run: str | None, source: str) -> bool:
        return any(row.run == run for row in self.earlier.get(source, ()))

    def series_of(self, name: str) -> set[SeriesIdentity]:
        """A run's series, unless it is yet to be replaced."""
        run = find_run(self._connection, name, **self._scope)
        kept = not self.replaces or name in self._targets
        return series_of(self._connection, run.id) if run and kept else set()

    def target(self, name: str, experiment: str | None, origin: str | None, sources: Iterable[str]) -> Target:
        """A new run, or one that has had files from this `origin` (None: from anywhere), or one of these `sources`."""
        if name not in self._targets:
            if (run := self._find(name)) is not None:
                imports = ledger_rows(self._connection, tables.runs.c.id == run.id)
                origins, had = {row.origin for row in imports}, {row.source for row in imports}
                if not imports or (origin not in {None, *origins} and had.isdisjoint(sources)):
                    how = "imported from other files" if imports else "not imported from files"
                    raise self._taken(name, f"was {how}", f"Choose another name with {ANOTHER_NAME}")
            elif experiment is not None:
                check_name("experiment_name", experiment)
            is_new = run is None
            run = run or create_run(self._connection, name, **self._scope, experiment=experiment, status="finished")
            self._targets[name] = Target(self._connection, run, is_new=is_new)
        return self._targets[name]

    def restore(self, runs: Sequence[Contents], advance: Advance) -> None:
        """Add whole runs, each before its siblings. One that is here already, and the same, is passed over."""
        ids: dict[str | None, int] = {}
        for contents in runs:
            if run := self._find(contents.name):
                if StoredRun(self._connection, run).fingerprint() != contents.fingerprint():
                    raise self._taken(contents.name, "differs from this one", "Use another project")
                advance(contents.size)
                self.report_unchanged(run.name)
            else:
                parent = ids.get(contents.sibling_of)
                run = create_run(self._connection, contents.name, **self._scope, **contents.fields, sibling_of=parent)
                for part in PARTS.values():
                    for rows in contents.rows(part.name):
                        part.restore(self._connection, run.id, rows)
                writer, codebook = RunImport(self._connection, run), Codebook()
                for chunk in contents.points(codebook):
                    writer.write(as_batch(in_order(chunk, ("series", "environment")), codebook))
                    advance(len(chunk))
                writer.finish()
                self._added[run.name] = contents.size
            ids[contents.name] = run.id

    def finish_targets(self) -> None:
        """Write what is held back for the runs that files have gone to so far, and free its memory."""
        for name, target in self._targets.items():
            self._added[name] = self._added.get(name, 0) + target.finish()
        self._targets.clear()

    @contextmanager
    def savepoint(self, *, keep: bool = True) -> Iterator[None]:
        """Undo the block's changes if it fails, or in any case without `keep`. Call `finish_targets` before it."""
        added, nested = dict(self._added), self._connection.begin_nested()

        def undo() -> None:
            nested.rollback()
            self._added, self._targets = added, {}

        try:
            yield
        except MetranaError:  # any other error ends the whole transaction
            undo()
            raise
        if keep:
            nested.commit()
        else:
            undo()

    def report_unchanged(self, name: str) -> None:
        self._added.setdefault(name, 0)

    def outcome(self) -> list[Transferred]:
        return [Transferred(*item) for item in self._added.items()]

    def _find(self, name: str) -> RunRow | None:
        check_name("run_name", name, MAX_RUN_NAME_LENGTH)
        run = find_run(self._connection, name, **self._scope)
        if run is None or not self.replaces or name in self._added:
            return run
        # A copy of a run that is still going looks alive, but nothing has ever logged to it.
        has_writers = self._connection.scalar(sa.select(sa.exists().where(tables.writers.c.run_id == run.id)))
        hide_family(self._connection, lock_family(self._connection, name, **self._scope), force=not has_writers)
        return None

    def _taken(self, name: str, fact: str, way_out: str) -> MetranaRunAlreadyExistsError:
        cause = f"the run {name!r} already exists in the project {self._scope['project']!r}, and {fact}"
        return MetranaRunAlreadyExistsError(f"{cause}. {way_out}, or delete it first with {REPLACE}")


@contextmanager
def open_destination(location: StoreLocation, workspace: str, project: str, replace: bool) -> Iterator[Destination]:
    """Commits everything at the end, or nothing."""
    check_name("workspace_name", workspace, MAX_SCOPE_NAME_LENGTH)
    check_name("project_name", project, MAX_SCOPE_NAME_LENGTH)
    with transaction(engine := open_for_writing(location), location) as connection:
        destination = Destination(connection, workspace, project, replace)
        yield destination
        destination.finish_targets()
    if replace:
        purge_deleted_runs(engine)
        engine.dispose()


@contextmanager
def open_for_import(location: StoreLocation, workspace: str, project: str, replace: bool) -> Iterator[Destination]:
    """Where there is no store yet, the import goes to a draft, so that one that fails leaves none behind.

    Deleting an empty store afterwards would not do: a training job may have opened it meanwhile.
    """
    path, opened = location.path, partial(open_destination, workspace=workspace, project=project, replace=replace)
    if _exists(location):
        with opened(location) as destination:
            yield destination
        return
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".metrana-", dir=path and next(filter(Path.exists, path.parents)))
    except OSError as error:
        raise MetranaStoreError(f"cannot create the store {location}: {error.strerror}") from error
    with scratch as folder:
        draft = StoreLocation.of(Path(folder, "draft.db"))
        with opened(draft) as destination:
            yield destination
        with suppress(OSError):  # a store has appeared there since, or the file system has no links
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                return os.link(str(draft), path)
        if destination.outcome():
            with stored_runs(draft, workspace, project, None) as runs, opened(location) as final:
                final.restore(runs, lambda _: None)


def _exists(location: StoreLocation) -> bool:
    if location.path is not None:
        # SQLite would apply a log that a deleted store has left behind to the draft.
        return any(os.path.lexists(f"{location.path}{suffix}") for suffix in ("", "-wal", "-journal"))
    with suppress(NoStoreError):
        open_in_any_format(location).dispose()
        return True
    return False
