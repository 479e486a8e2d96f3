"""Creating or resuming a run, and starting its writer."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import MetranaError, MetranaRunAlreadyExistsError, MetranaStoreError
from metrana.store.databases.engine import cause_of, open_for_writing
from metrana.store.databases.writing_connection import Database
from metrana.store.location import StoreLocation
from metrana.store.records.batch import now_micros
from metrana.store.runs import rows as runs
from metrana.store.runs.delivery import enrol, lock_run
from metrana.store.runs.resuming import describe_run
from metrana.store.runs.rewinding import rewind
from metrana.write.handle import Handle, identify_file
from metrana.write.lifecycle import shutdown
from metrana.write.sending.link import DirectLink
from metrana.write.sending.outbox import warn
from metrana.write.sending.replay import replay
from metrana.write.sending.spool import find_spools
from metrana.write.sending.writer import Writer, new_writer_uid

_PATIENCE_SECS = 120.0  # for a lock: there is no run yet whose batches could be spooled


class RunRequest(NamedTuple):
    name: str
    project: str
    workspace: str
    experiment: str | None
    description: str | None
    may_resume: bool
    rewind_to_rl_step: int | None


def open_run(location: StoreLocation, request: RunRequest) -> Writer:
    open_for_writing(location).dispose()
    scope: dict[str, Any] = {"project": request.project, "workspace": request.workspace}
    details: dict[str, Any] = {"experiment": request.experiment, "description": request.description}
    writer_uid = new_writer_uid()
    with _holding(location) as database:
        with database.transaction(_PATIENCE_SECS) as connection:
            try:
                run = runs.create_run(connection, request.name, **scope, **details)
                enrol(connection, run.id, writer_uid)
                existing = None
            except MetranaRunAlreadyExistsError:
                if not request.may_resume or (existing := runs.find_run(connection, request.name, **scope)) is None:
                    raise
        if existing is None:
            return _start(location, run, writer_uid)
        given = {name: value for name, value in details.items() if value is not None}
        return resume_run(location, existing.uid, request.rewind_to_rl_step, **given)


def resume_run(location: StoreLocation, uid: str, rewind_to_rl_step: int | None, **columns: Any) -> Writer:
    """A new writer of an existing run, after everything that earlier ones left on this host has been stored."""
    for other in shutdown.open_writers():
        if other.handle.uid == uid:
            other.resumption.shared = True
            other.secure()
    writer_uid = new_writer_uid()
    with _holding(location) as database:
        with contextlib.closing(DirectLink(location)) as link:
            for problem in replay(link, find_spools(location, uid), location).left:
                warn(problem)
        with database.transaction(_PATIENCE_SECS) as connection:
            run = _continue(connection, uid, rewind_to_rl_step, columns)
            enrol(connection, run.id, writer_uid)
            described = describe_run(connection, uid)
        writer = _start(location, run, writer_uid)
    writer.resume(described)
    return writer


def _continue(
    connection: sa.Connection, uid: str, rewind_to_rl_step: int | None, columns: dict[str, Any]
) -> runs.RunRow:
    run, now = lock_run(connection, uid), now_micros()
    if rewind_to_rl_step is not None:
        run = rewind(connection, run, rewind_to_rl_step)
    runs.update_run(connection, run.id, status="running", status_at=now, heartbeat_at=now // 1000, **columns)
    return run


def _start(location: StoreLocation, run: runs.RunRow, writer_uid: str) -> Writer:
    handle = Handle(location, run.uid, run.name, run.project, run.workspace, run.rewinds, identify_file(location))
    writer = Writer(handle, writer_uid, "running")
    shutdown.watch(writer)
    return writer


@contextlib.contextmanager
def _holding(location: StoreLocation) -> Iterator[Database]:
    database = Database.acquire(location)
    try:
        yield database
    except MetranaError:
        raise
    except Exception as error:
        raise MetranaStoreError(f"cannot open the run in {location}: {cause_of(error)}") from error
    finally:
        database.release()
