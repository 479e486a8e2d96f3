"""The project that runs are put into, within one transaction."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaRunAlreadyExistsError, MetranaStoreError
from metrana.model.limits import MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.store import tables
from metrana.store.databases.engine import open_for_writing
from metrana.store.location import StoreLocation
from metrana.store.runs.housekeeping import delete_family, lock_family
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rows import RunRow, create_run, find_run
from metrana.transfer.batches import as_batch
from metrana.transfer.contents import PARTS, Contents, StoredRun
from metrana.transfer.outcome import Transferred
from metrana.transfer.points import Catalog
from metrana.transfer.problems import ANOTHER_NAME, REPLACE
from metrana.transfer.sorting import in_order
from metrana.transfer.target import Target
from metrana.write.calls.validation import check_name


class Destination:
    def __init__(self, connection: sa.Connection, workspace: str, project: str, replace: bool) -> None:
        self.connection, self._replace = connection, replace
        self._scope: dict[str, Any] = {"workspace": workspace, "project": project}
        self._targets: dict[str, Target] = {}
        self._done: list[Transferred] = []

    def run_with(self, origin: str, sources: Collection[str], preferred: str) -> str | None:
        """The run that these very files went to before, whatever it is called by now."""
        runs, imports = tables.runs, tables.imports
        statement = sa.select(runs.c.name, imports.c.source).filter_by(**self._scope).order_by(runs.c.id)
        found = self.connection.execute(statement.where(imports.c.run_id == runs.c.id, imports.c.origin == origin))
        names = [name for name, source in found if source in sources]
        return None if self._replace or not names or preferred in names else names[-1]

    def target(self, name: str, experiment: str | None, is_related: Callable[[Any], bool]) -> Target:
        """A new run, or one with a row of `imports` that `is_related`."""
        if name not in self._targets:
            run = self._find(name)
            if run is not None:
                imports = self.connection.execute(sa.select(tables.imports).filter_by(run_id=run.id)).all()
                if not any(map(is_related, imports)):
                    how = "imported from other files" if imports else "not imported from files"
                    raise self._taken(name, f"was {how}", f"Choose another name with {ANOTHER_NAME}")
            is_new = run is None
            run = run or create_run(self.connection, name, **self._scope, experiment=experiment, status="finished")
            self._targets[name] = Target(self.connection, run, is_new=is_new)
        return self._targets[name]

    def restore(self, runs: Sequence[Contents], advance: Callable[[int], object]) -> None:
        """Add whole runs, each before its siblings. One that is here already, and the same, is passed over."""
        ids: dict[str | None, int] = {}
        for contents in runs:
            if run := self._find(contents.name):
                if StoredRun(self.connection, run).fingerprint() != contents.fingerprint():
                    raise self._taken(contents.name, "differs from this one", "Use another project")
                advance(contents.size)
                self._done.append(Transferred(run.name, 0))
            else:
                parent = ids.get(contents.sibling_of)
                run = create_run(self.connection, contents.name, **self._scope, **contents.fields, sibling_of=parent)
                self._restore_rows(contents, run.id)
                writer, catalog = RunImport(self.connection, run), Catalog()
                for chunk in contents.points(catalog):
                    writer.write(as_batch(in_order(chunk, ("series", "environment")), catalog))
                    advance(len(chunk))
                writer.finish()
                self._done.append(Transferred(run.name, contents.size))
            ids[contents.name] = run.id

    def finish_targets(self) -> None:
        """Write what is held back for the runs that files have gone to so far, and free its memory."""
        for target in self._targets.values():
            target.finish()
            self._done.append(Transferred(target.name, target.added))
        self._targets.clear()

    def outcome(self) -> list[Transferred]:
        totals: dict[str, int] = {}
        for item in self._done:
            totals[item.run] = totals.get(item.run, 0) + item.points
        return [Transferred(*item) for item in totals.items()]

    def _find(self, name: str) -> RunRow | None:
        check_name("run_name", name, MAX_RUN_NAME_LENGTH)
        run = find_run(self.connection, name, **self._scope)
        if run is None or not self._replace or any(item.run == name for item in self._done):
            return run
        # A copy of a run that is still going looks alive, but nothing has ever logged to it.
        has_writers = self.connection.scalar(sa.select(sa.exists().where(tables.writers.c.run_id == run.id)))
        delete_family(self.connection, lock_family(self.connection, name, **self._scope), force=not has_writers)
        return None

    def _taken(self, name: str, fact: str, way_out: str) -> MetranaRunAlreadyExistsError:
        return MetranaRunAlreadyExistsError(
            f"the run {name!r} already exists in the project {self._scope['project']!r}, and {fact}. "
            f"{way_out}, or delete it first with {REPLACE}"
        )

    def _restore_rows(self, contents: Contents, run_id: int) -> None:
        for part in PARTS.values():
            for rows in contents.rows(part.name):
                part.restore(self.connection, run_id, rows)


@contextmanager
def transaction(engine: sa.Engine, location: StoreLocation) -> Iterator[sa.Connection]:
    """The engine's only transaction."""
    try:
        with engine.begin() as connection:
            yield connection
    except Exception as error:
        # Bulk writes go straight to the driver, whose errors SQLAlchemy then does not wrap.
        if isinstance(error, (sa.exc.DBAPIError, engine.dialect.loaded_dbapi.Error)):
            raise MetranaStoreError(f"the store {location} failed: {getattr(error, 'orig', error)}") from error
        raise
    finally:
        engine.dispose()


@contextmanager
def open_destination(location: StoreLocation, workspace: str, project: str, replace: bool) -> Iterator[Destination]:
    """Commits everything at the end, or nothing."""
    check_name("workspace_name", workspace, MAX_SCOPE_NAME_LENGTH)
    check_name("project_name", project, MAX_SCOPE_NAME_LENGTH)
    with transaction(open_for_writing(location), location) as connection:
        destination = Destination(connection, workspace, project, replace)
        yield destination
        destination.finish_targets()
