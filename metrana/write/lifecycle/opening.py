"""Creating or resuming a run, and starting its writer."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.clock import now_micros
from metrana.model.errors import MetranaError, MetranaRunAlreadyExistsError, MetranaStoreError
from metrana.model.keep import Keep
from metrana.store.access import open_for_writing
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation
from metrana.store.runs import rows as runs
from metrana.store.runs.delivery import lock_run
from metrana.store.runs.enrolment import enrol, update_writer
from metrana.store.runs.resuming import describe_run
from metrana.store.runs.rewinding import rewind
from metrana.store.writing_connection import WritingConnection
from metrana.write.handle import Handle, identify_file
from metrana.write.lifecycle import shutdown
from metrana.write.sending.link import DirectLink
from metrana.write.sending.replay import replay_before_joining
from metrana.write.sending.store_clock import StoreClock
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
    keep: Keep = Keep()


def open_run(location: StoreLocation, request: RunRequest) -> Writer:
    open_for_writing(location).dispose()
    scope: dict[str, Any] = {"project": request.project, "workspace": request.workspace}
    details: dict[str, Any] = {"experiment": request.experiment, "description": request.description}
    with _holding(location) as database:
        with database.transaction(_PATIENCE_SECS) as connection:
            try:
                run = runs.create_run(connection, request.name, **scope, **details)
                place = _take_place(connection, run)
                existing = None
            except MetranaRunAlreadyExistsError:
                if not request.may_resume or (existing := runs.find_run(connection, request.name, **scope)) is None:
                    raise
        if existing is None:
            return _start(location, place, request.keep)
        given = {name: value for name, value in details.items() if value is not None}
        return resume_run(location, existing.uid, request.rewind_to_rl_step, request.keep, **given)


def resume_run(location: StoreLocation, uid: str, rewind_to_rl_step: int | None, keep: Keep, **columns: Any) -> Writer:
    """A new writer of an existing run, after everything that earlier ones left on this host has been stored."""
    for other in shutdown.open_writers():
        if other.handle.uid == uid:
            other.resumption.shared = True
            other.secure()
    with _holding(location) as database:
        with contextlib.closing(DirectLink(location)) as link:
            replay_before_joining(link, location, uid)
        with database.transaction(_PATIENCE_SECS) as connection:
            run = lock_run(connection, uid)
            if rewind_to_rl_step is not None:
                run = rewind(connection, run, rewind_to_rl_step)
            place = _take_place(connection, run, **columns)
            described = describe_run(connection, uid)
        writer = _start(location, place, keep)
    writer.resume(described)
    return writer


class _Place(NamedTuple):
    run: runs.RunRow
    writer_uid: str
    clock: StoreClock


def _take_place(connection: sa.Connection, run: runs.RunRow, **columns: Any) -> _Place:
    """Enrol a new writer, and mark the run as running."""
    uid, clock, asked_at = new_writer_uid(), StoreClock(), now_micros()
    row = enrol(connection, run.id, uid)
    clock.note_reading(row.store_time, asked_at)
    update_writer(connection, row, row.store_time)
    life = {"status": "running", "status_at": row.store_time, "heartbeat_at": row.clock // 1000}
    runs.update_run(connection, run.id, **life, **columns)
    return _Place(run, uid, clock)


def _start(location: StoreLocation, place: _Place, keep: Keep) -> Writer:
    run = place.run
    handle = Handle(location, run.uid, run.name, run.project, run.workspace, run.rewinds, identify_file(location), keep)
    writer = Writer(handle, place.writer_uid, "running", place.clock)
    shutdown.watch(writer)
    return writer


@contextlib.contextmanager
def _holding(location: StoreLocation) -> Iterator[WritingConnection]:
    database = WritingConnection.acquire(location)
    try:
        yield database
    except MetranaError:
        raise
    except Exception as error:
        raise MetranaStoreError(f"cannot open the run in {location}: {cause_of(error)}") from error
    finally:
        database.release()
