"""Creating, resuming or rewinding a run, and starting its writer."""

import contextlib
import time
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from metrana.model.clock import StoreClock, now_micros
from metrana.model.errors import MetranaError, MetranaRunAlreadyExistsError, MetranaStoreError
from metrana.model.keep import Keep
from metrana.store.access import open_for_writing
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation
from metrana.store.runs import rows as runs
from metrana.store.runs.delivery import lock_run
from metrana.store.runs.enrolment import database_millis, enrol, update_writer
from metrana.store.runs.resuming import describe_run
from metrana.store.runs.rewinding import LaterData, any_has_gone_further, find_later_data, latest_rewind, rewind
from metrana.store.tables import CRASHED_AFTER_MILLIS
from metrana.store.writing_connection import WritingConnection
from metrana.write.calls.arrays import to_numpy
from metrana.write.calls.validation import as_position
from metrana.write.handle import Handle, identify_file, leave_password_for_children
from metrana.write.lifecycle import shutdown
from metrana.write.sending import sender
from metrana.write.sending.link import DirectLink
from metrana.write.sending.replay import replay_before_joining
from metrana.write.sending.resumption import PendingRewind
from metrana.write.sending.writer import Writer, new_writer_uid

BEFORE_FIRST_STEP = -1  # a rewind to this RL step keeps no point, for a job that starts again from the beginning

_PATIENCE_SECS = 120.0  # for a lock: there is no run yet whose batches could be spooled
_HEARTBEATS_AWAITED = 1.5  # fewer could take a slow rank for a killed job; more would hold up a restart for longer
_POLL_SECS = 0.1


class Rewind(NamedTuple):
    """A rewind that a process asks for.

    All the ranks of a job ask for the same one, and only the first may carry it out, or each would move the others'
    new points to a sibling. A requeued job asks for the same one too, and must carry it out. What tells them apart is
    whether the process's own environments have points after `rl_step`.
    """

    rl_step: int
    may_share: bool = False  # whether other ranks may have asked for it too
    environments: Collection[str] | None = None  # the process's own, if it knows them yet


class RunRequest(NamedTuple):
    name: str
    project: str
    workspace: str
    experiment: str | None
    description: str | None
    may_resume: bool
    rewind: Rewind | None
    keep: Keep = Keep()


def check_rewind_step(rl_step: object) -> int:
    if (number := to_numpy("rewind_to_rl_step", rl_step)).dtype.kind in "if" and number.tolist() == BEFORE_FIRST_STEP:
        return BEFORE_FIRST_STEP
    return as_position("rewind_to_rl_step", rl_step)


def open_run(location: StoreLocation, request: RunRequest) -> Writer:
    open_for_writing(location).dispose()
    leave_password_for_children(location)
    name, project, workspace, experiment, description = request[:5]
    with _writing_connection(location) as database:
        with database.transaction(_PATIENCE_SECS) as connection:
            try:
                run = runs.create_run(
                    connection,
                    name,
                    project=project,
                    workspace=workspace,
                    experiment=experiment,
                    description=description,
                )
                if request.rewind is not None:  # nothing moves, but the job's other ranks will find it done
                    run = rewind(connection, run, request.rewind.rl_step)
                enrolment, existing = _enrol_writer(connection, run), None
            except MetranaRunAlreadyExistsError:
                existing = runs.find_run(connection, name, project=project, workspace=workspace)
                if existing is None or not request.may_resume:
                    raise
        if existing is None:
            return _start_writer(location, enrolment, request.keep)
        details = {"experiment": experiment, "description": description}
        given = {column: value for column, value in details.items() if value is not None}
        return resume_run(location, existing.uid, request.rewind, request.keep, **given)


def resume_run(location: StoreLocation, uid: str, wanted: Rewind | None, keep: Keep, **columns: str) -> Writer:
    """A new writer of an existing run, after everything that earlier ones left on this host has been stored."""
    open_here = [other for other in shutdown.open_writers() if other.handle.uid == uid]
    for other in open_here:
        other.resumption.shared = True
        other.secure()
    with _writing_connection(location) as database:
        with contextlib.closing(DirectLink(location)) as link:
            replay_before_joining(link, location, uid)
        last_heartbeat = None
        if wanted is not None and wanted.may_share and wanted.environments is None and not open_here:
            last_heartbeat = _wait_for_heartbeat(database, uid, wanted.rl_step)
        with database.transaction(_PATIENCE_SECS) as connection:
            run, later = lock_run(connection, uid), None
            if wanted is not None:
                run, later = _rewind_or_share(connection, run, wanted, last_heartbeat)
            enrolment = _enrol_writer(connection, run, **columns)
            description = describe_run(connection, uid)
        writer = _start_writer(location, enrolment, keep)
    if wanted is not None and later is not None:
        description["latest_rl_step"] = wanted.rl_step  # so that a later rewind keeps this writer's config
        settle = partial(_settle_rewind, writer, wanted.rl_step)
        writer.resumption.pending_rewind = PendingRewind(later.environments, later.run_series, settle)
    writer.resume(description)
    return writer


def _rewind_or_share(
    connection: sa.Connection, run: runs.RunRow, wanted: Rewind, last_heartbeat: int | None
) -> tuple[runs.RunRow, LaterData | None]:
    """The run afterwards. With it comes its data after the RL step, if it is not yet known whose data that is."""
    rl_step = wanted.rl_step
    if wanted.environments is not None:
        # A job's first attempt begins before the first step too, and needs no rewind.
        may_be_done = rl_step in (BEFORE_FIRST_STEP, latest_rewind(connection, run))
        if may_be_done and not any_has_gone_further(connection, run, wanted.environments, rl_step):
            return run, None
    elif wanted.may_share and _is_running_since_rewind(connection, run, rl_step):
        later = find_later_data(connection, run.id, rl_step)
        if later is None or run.heartbeat_at != last_heartbeat:
            return run, later
    return rewind(connection, run, rl_step), None


def _is_running_since_rewind(connection: sa.Connection, run: runs.RunRow, rl_step: int) -> bool:
    is_running = run.status == "running" and database_millis(connection) - run.heartbeat_at <= CRASHED_AFTER_MILLIS
    return is_running and latest_rewind(connection, run) == rl_step


def _wait_for_heartbeat(database: WritingConnection, uid: str, rl_step: int) -> int:
    """Tell another rank from a job that was just killed, since both leave the run as running.

    Returns the run's heartbeat from before the wait. If it is still the same afterwards, nobody is writing.
    """
    with database.transaction(_PATIENCE_SECS, writing=False) as connection:
        run = lock_run(connection, uid, lock=False)
        if not _is_running_since_rewind(connection, run, rl_step) or not find_later_data(connection, run.id, rl_step):
            return run.heartbeat_at
        silent_secs = max(database_millis(connection) - run.heartbeat_at, 0) / 1000
    deadline = time.monotonic() + _HEARTBEATS_AWAITED * sender.HEARTBEAT_SECS - silent_secs
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECS)
        with database.transaction(_PATIENCE_SECS, writing=False) as connection:
            if lock_run(connection, uid, lock=False).heartbeat_at != run.heartbeat_at:
                break
    return run.heartbeat_at


def _settle_rewind(writer: Writer, rl_step: int, is_needed: bool) -> None:
    """Carry out a pending rewind, or join the one that another rank of this job has carried out meanwhile."""
    handle = writer.handle
    with _writing_connection(handle.location) as database, database.transaction(_PATIENCE_SECS) as connection:
        run = lock_run(connection, handle.uid)
        if is_needed and run.rewinds == handle.rewinds:
            rewind(connection, run, rl_step)
        description = describe_run(connection, handle.uid)
    writer.resume(description)


class _Enrolment(NamedTuple):
    run: runs.RunRow
    writer_uid: str
    clock: StoreClock


def _enrol_writer(connection: sa.Connection, run: runs.RunRow, **columns: str) -> _Enrolment:
    """Add a writer to the run, and mark the run as running."""
    uid, clock, asked_at = new_writer_uid(), StoreClock(), now_micros()
    row = enrol(connection, run.id, uid)
    clock.note_reading(row.store_time, asked_at)
    update_writer(connection, row, row.store_time)
    status = {"status": "running", "status_at": row.store_time, "heartbeat_at": row.clock // 1000}
    runs.update_run(connection, run.id, **status, **columns)
    return _Enrolment(run, uid, clock)


def _start_writer(location: StoreLocation, enrolment: _Enrolment, keep: Keep) -> Writer:
    run = enrolment.run
    handle = Handle(location, run.uid, run.name, run.project, run.workspace, run.rewinds, identify_file(location), keep)
    writer = Writer(handle, enrolment.writer_uid, "running", enrolment.clock)
    shutdown.watch(writer)
    return writer


@contextlib.contextmanager
def _writing_connection(location: StoreLocation) -> Iterator[WritingConnection]:
    database = WritingConnection.acquire(location)
    try:
        yield database
    except MetranaError:
        raise
    except Exception as error:
        raise MetranaStoreError(f"cannot open the run in {location}: {cause_of(error)}") from error
    finally:
        database.release()
