"""The store that runs are put into: its one transaction, its project, and the runs that files are imported into."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import sqlalchemy as sa

from metrana.model.clock import now_micros
from metrana.model.errors import MetranaRunAlreadyExistsError, MetranaStoreError
from metrana.model.limits import MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.model.series import SeriesIdentity
from metrana.store import tables
from metrana.store.access import open_for_writing, open_in_any_format
from metrana.store.formats.revisions import NoStoreError
from metrana.store.location import StoreLocation
from metrana.store.records.kind import DoesNotFitError
from metrana.store.runs.deleting import hide_family, purge_deleted_runs
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rows import RunRow, create_run, find_run, update_run
from metrana.store.runs.siblings import lock_family
from metrana.store.runs.stored_points import count_points, stream_points
from metrana.transfer import chunks
from metrana.transfer.chunks import ABSENT, NO_TIME, Chunk, Codebook, as_batch, is_stepwise, join, starts_of_groups
from metrana.transfer.problems import A_LABEL, ANOTHER_NAME, REPLACE, Advance, Place, option
from metrana.transfer.sorting import STREAM_ORDER, in_order
from metrana.transfer.whole_runs.contents import PARTS, Contents, StoredRun, stored_runs, transaction
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.validation import check_name

# What to do about two values at one position. Unless it is refused, the later wins.
Repeats = Literal["refuse", "warn", "replace"]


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
        self._connection, self._replace = connection, replace
        self._scope: dict[str, Any] = {"workspace": workspace, "project": project}
        self._targets: dict[str, Target] = {}
        self._added: dict[str, int] = {}
        runs, imports = tables.runs, tables.imports
        ledger = sa.select(runs.c.name, imports).filter_by(**self._scope).where(imports.c.run_id == runs.c.id)
        # By a file's name: the runs that such a file went to before this transaction, with their rows of the ledger.
        self.earlier: dict[str, list[Any]] = {}
        for row in () if replace else connection.execute(ledger.order_by(runs.c.id)):
            self.earlier.setdefault(row.source, []).append(row)

    def has_had(self, run: str | None, source: str) -> bool:
        return any(row.name == run for row in self.earlier.get(source, ()))

    def series_of(self, name: str) -> set[SeriesIdentity]:
        """A run's series, unless it is yet to be replaced."""
        run = find_run(self._connection, name, **self._scope)
        kept = not self._replace or name in self._targets
        return _series_of(self._connection, run.id) if run and kept else set()

    def target(self, name: str, experiment: str | None, origin: str | None, sources: Iterable[str]) -> "Target":
        """A new run, or one that has had files from this `origin` (None: from anywhere), or one of these `sources`."""
        if name not in self._targets:
            if (run := self._find(name)) is not None:
                imports = self._connection.execute(sa.select(tables.imports).filter_by(run_id=run.id)).all()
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
                self._added.setdefault(run.name, 0)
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

    def outcome(self) -> list[Transferred]:
        return [Transferred(*item) for item in self._added.items()]

    def _find(self, name: str) -> RunRow | None:
        check_name("run_name", name, MAX_RUN_NAME_LENGTH)
        run = find_run(self._connection, name, **self._scope)
        if run is None or not self._replace or name in self._added:
            return run
        # A copy of a run that is still going looks alive, but nothing has ever logged to it.
        has_writers = self._connection.scalar(sa.select(sa.exists().where(tables.writers.c.run_id == run.id)))
        hide_family(self._connection, lock_family(self._connection, name, **self._scope), force=not has_writers)
        return None

    def _taken(self, name: str, fact: str, way_out: str) -> MetranaRunAlreadyExistsError:
        cause = f"the run {name!r} already exists in the project {self._scope['project']!r}, and {fact}"
        return MetranaRunAlreadyExistsError(f"{cause}. {way_out}, or delete it first with {REPLACE}")


class Target:
    """A run that files are imported into: checks that say which line is at fault, then the writes."""

    def __init__(self, connection: sa.Connection, run: RunRow, *, is_new: bool) -> None:
        self.connection, self.run, self.is_new = connection, run, is_new
        self.writer = RunImport(connection, run)
        self._old_points = 0 if is_new else count_points(connection, run.id)
        self.times = [] if is_new else [run.created_at, run.heartbeat_at]  # the run spans all that are known of it
        self._earlier_series, self._warned = set[SeriesIdentity](), False

    def set_config(self, config: Mapping[str, Any], place: Place) -> None:
        """A run keeps the config that it was first imported with."""
        if self.is_new:
            with place.blamed():
                self.writer.write_run_attributes(flatten_attributes(config, "config"))

    def rewind(self, rl_step: int) -> int:
        """Move what lies after this RL step to a sibling run, and give the number of points that moved."""
        if before := self.finish() + self._old_points:
            self.writer.rewind(rl_step)
        after = count_points(self.connection, self.run.id)
        self._old_points = min(self._old_points, after)
        return before - after

    def stored(self, codebook: Codebook, series: int, environment: int, first: int = 0, last: int = 2**62) -> Chunk:
        """The stored points of a run-level series between two steps, or of an `EPISODE` one between two episodes."""
        name = None if environment == ABSENT else codebook.environments.keys[environment]
        digest, codes = codebook.series.keys[series].identity.digest, {"series": series, "environment": environment}
        found = stream_points(self.connection, self.run.id, digest, name, first, last)
        stored = join(list(map(chunks.chunk_of, found)))
        for field, code in codes.items():
            stored[field] = code
        return stored

    def write(self, chunk: Chunk, codebook: Codebook, place: Place, repeats: Repeats, *, starts_file: bool) -> None:
        """`chunk` is in STREAM_ORDER."""
        if starts_file:  # only series that exist by now can hold points that the file repeats
            self._earlier_series, self._warned = _series_of(self.connection, self.run.id), False
        if repeats != "replace" and not self._warned:
            self._check_repeats(chunk, codebook, place, repeats)
        chunk = chunk.take(np.flatnonzero(np.roll(starts_of_groups(*(chunk[key] for key in STREAM_ORDER)), -1)))
        _check_steps(chunk, codebook, place)
        chunk["timestamp"][chunk["timestamp"] == NO_TIME] = now_micros() // 1000
        self.times += int(chunk["timestamp"].min()), int(chunk["timestamp"].max())
        try:
            self.writer.write(as_batch(chunk, codebook))
        except DoesNotFitError as error:
            how = f"If earlier rows have been added to the file, start the run afresh with {REPLACE}"
            raise place.error(f"its points do not fit the run {self.run.name!r}: {error}. {how}") from error

    def finish(self) -> int:
        """Write what is held back, and give the number of points that the run has gained."""
        self.writer.finish()
        if self.times:
            update_run(self.connection, self.run.id, created_at=min(self.times), heartbeat_at=max(self.times))
        return count_points(self.connection, self.run.id) - self._old_points

    def _check_repeats(self, chunk: Chunk, codebook: Codebook, place: Place, repeats: Repeats) -> None:
        plain, stored = chunk[~is_stepwise(chunk)] if self._earlier_series else chunk[:0], []
        for stream in np.split(plain, np.flatnonzero(starts_of_groups(plain["series"], plain["environment"])))[1:]:
            series, environment = int(stream["series"][0]), int(stream["environment"][0])
            if codebook.series.keys[series].identity in self._earlier_series:
                axis = "step" if environment == ABSENT else "episode"
                stored.append(self.stored(codebook, series, environment, int(stream[axis][0]), int(stream[axis][-1])))
        chunk = in_order(join([*stored, chunk]), STREAM_ORDER) if stored else chunk
        same_position = ~starts_of_groups(*(chunk[key] for key in STREAM_ORDER))
        differs = same_position & starts_of_groups(chunk["value"].view(np.int64))
        if not (differs := differs & ~np.isin(chunk["series"], list(codebook.repeating))).any():
            return
        earlier, later = chunk[differs.argmax() - 1], chunk[differs.argmax()]
        is_stored = earlier["line"] == ABSENT
        other = f"the run {self.run.name!r} has" if is_stored else f"{place.unit} {earlier['line']} has"
        cause = f"{_describe(later, codebook)} is {later['value']}, but {other} {earlier['value']} there"
        if repeats == "warn":
            self._warned = True
            return place.warn(f"{cause}. Wherever a step repeats, the later value is kept", later["line"])
        way_out = f"If a column tells the two apart, use {A_LABEL}, or give it a role: {option('--column', 'columns=')}"
        way_out = f"If this file is another run, import it alone, with {ANOTHER_NAME}" if is_stored else way_out
        raise place.error(f"{cause}. {way_out}", later["line"])


def _series_of(connection: sa.Connection, run_id: int) -> set[SeriesIdentity]:
    rows = connection.execute(sa.select(*tables.series.c["metric", "scale", "labels"]).filter_by(run_id=run_id))
    return {SeriesIdentity.from_row(*row) for row in rows}


def _check_steps(chunk: Chunk, codebook: Codebook, place: Place) -> None:
    stepwise = is_stepwise(chunk)
    mixed = stepwise & starts_of_groups(chunk["episode"] == ABSENT) & ~starts_of_groups(chunk["series"])
    backwards = stepwise & ~starts_of_groups(chunk["series"], chunk["environment"])
    backwards[1:] &= chunk["rl_step"][1:] < chunk["rl_step"][:-1]
    if mixed.any():
        without, with_ = np.sort(chunk[mixed.argmax() - 1 :][:2], order="episode")
        cause = f"{_describe(without, codebook)} has no episode, but the same series has one in {place.unit}"
        raise place.error(f"{cause} {with_['line']}", without["line"])
    if backwards.any():
        earlier, later = chunk[backwards.argmax() - 1 :][:2]
        before = f"the step before it, in {place.unit} {earlier['line']}, has RL step {earlier['rl_step']}"
        cause = f"{_describe(later, codebook)} has RL step {later['rl_step']}, but {before}. RL steps cannot go back"
        raise place.error(cause, later["line"])


def _describe(point: Any, codebook: Codebook) -> str:
    parts = [f"{name} {point[name]}" for name in ("episode", "step") if point[name] != ABSENT]
    if point["environment"] != ABSENT:
        parts.insert(0, f"environment {codebook.environments.keys[point['environment']]!r}")
    return f"{codebook.series.keys[point['series']].identity.key!r} at {', '.join(parts)}"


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
