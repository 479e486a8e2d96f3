"""Creating, resuming or rewinding a run, and starting its writer."""

import contextlib
import time
import uuid
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from metrana.model.clock import StoreClock, now_micros
from metrana.model.errors import MetranaError, MetranaRunAlreadyExistsError, MetranaStoreError, MetranaValidationError
from metrana.model.keep import Keep
from metrana.model.limits import MAX_RUN_NAME_LENGTH
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation
from metrana.store.lookup import find_run
from metrana.store.runs.opening import BEFORE_FIRST_STEP
from metrana.write.calls.arrays import to_numpy
from metrana.write.calls.validation import as_position, check_name
from metrana.write.handle import Handle, identify_file, leave_password_for_children
from metrana.write.lifecycle import shutdown
from metrana.write.lifecycle.system_monitor import SystemMonitor
from metrana.write.sending import sender
from metrana.write.sending.connecting import open_link
from metrana.write.sending.link import Link
from metrana.write.sending.replay import replay_before_joining
from metrana.write.sending.resumption import PendingRewind
from metrana.write.sending.writer import Writer, new_writer_uid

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


class Fork(NamedTuple):
    parent: str
    fork_rl_step: int | None  # None for all that the parent has


class Recording(NamedTuple):
    """What `init` was asked to record, which holds for the writers that reopen the run too."""

    keep: Keep = Keep()
    system_metrics: bool = False


class RunRequest(NamedTuple):
    name: str
    project: str
    workspace: str
    experiment: str | None
    description: str | None
    may_resume: bool
    rewind: Rewind | None
    recording: Recording = Recording()
    fork: Fork | None = None


def check_rewind_step(rl_step: object, argument: str = "rewind_to_rl_step") -> int:
    if (number := to_numpy(argument, rl_step)).dtype.kind in "if" and number.tolist() == BEFORE_FIRST_STEP:
        return BEFORE_FIRST_STEP
    return as_position(argument, rl_step)


def check_fork(name: str, parent: object, rl_step: object) -> Fork | None:
    if parent is None:
        if rl_step is not None:
            raise MetranaValidationError("fork_at_rl_step needs fork_from, the name of the run to fork")
        return None
    if (parent_name := check_name("fork_from", parent, MAX_RUN_NAME_LENGTH)) == name:
        raise MetranaValidationError("a fork needs a run_name of its own. To go back in a run, pass rewind_to_rl_step")
    return Fork(parent_name, None if rl_step is None else check_rewind_step(rl_step, "fork_at_rl_step"))


def open_run(location: StoreLocation, request: RunRequest) -> Writer:
    if request.fork is not None and location.folder is not None:
        raise MetranaStoreError(
            f"cannot fork {request.fork.parent!r} in the offline folder {location.folder}, which does not hold the "
            "run's history. Fork it on a host that reaches the store, without METRANA_OFFLINE."
        )
    with _link_to(location, create=True) as link:
        leave_password_for_children(location)
        if request.fork is not None:
            _store_parents_latest(link, location, request, request.fork.parent)
        details = {"experiment": request.experiment, "description": request.description}
        writer_uid, asked_at = new_writer_uid(), now_micros()
        opened = link.ask(
            "create_run",
            run=uuid.uuid4().hex,
            writer=writer_uid,
            name=request.name,
            project=request.project,
            workspace=request.workspace,
            rl_step=None if request.rewind is None else request.rewind.rl_step,
            **details,
            **({} if request.fork is None else request.fork._asdict()),
        )
        if "existing" not in opened:
            writer = _start_writer(location, opened, writer_uid, asked_at, request.recording)
            if request.fork is not None:
                writer.resume(opened)
                if location.path is None:
                    writer.resumption.read_ahead()
            return writer
        if not request.may_resume:
            raise MetranaRunAlreadyExistsError(f"the run {request.name!r} already exists")
        return resume_run(location, opened["existing"], request.rewind, request.recording, **details)


def _store_parents_latest(link: Link, location: StoreLocation, request: RunRequest, name: str) -> None:
    """What waits in this process or in this host's spool belongs to the history that the fork takes."""
    if parent := find_run(location, name, project_name=request.project, workspace_name=request.workspace):
        for other in shutdown.open_writers():
            if other.handle.uid == parent.uid:
                other.secure()
        replay_before_joining(link, location, parent.uid)


def resume_run(
    location: StoreLocation, uid: str, wanted: Rewind | None, recording: Recording, **details: str | None
) -> Writer:
    """A new writer of an existing run, after everything that earlier ones left on this host has been stored."""
    open_here = [other for other in shutdown.open_writers() if other.handle.uid == uid]
    for other in open_here:
        other.resumption.shared = True
        other.secure()
    with _link_to(location) as link:
        replay_before_joining(link, location, uid)
        rewind: dict[str, object] = {}
        if wanted is not None:
            rewind.update(rl_step=wanted.rl_step, may_share=wanted.may_share)
            if wanted.environments is not None:
                rewind["environments"] = list(wanted.environments)
            elif wanted.may_share and not open_here:
                rewind["last_heartbeat"] = _wait_for_heartbeat(link, uid, wanted.rl_step)
        writer_uid, asked_at = new_writer_uid(), now_micros()
        opened = link.ask("resume_run", run=uid, writer=writer_uid, **details, **rewind)
        writer = _start_writer(location, opened, writer_uid, asked_at, recording)
    if wanted is not None and opened["later"] is not None:
        opened["latest_rl_step"] = wanted.rl_step  # so that a later rewind keeps this writer's config
        environments, run_series = map(frozenset[str], opened["later"])
        settle = partial(_settle_rewind, writer, wanted.rl_step)
        writer.resumption.pending_rewind = PendingRewind(environments, run_series, settle)
    writer.resume(opened)
    # A file is seldom away. A pending rewind would outdate the answers, as would another writer of this process.
    if location.path is None and location.folder is None and not (open_here or writer.resumption.pending_rewind):
        writer.resumption.read_ahead()
    return writer


def _wait_for_heartbeat(link: Link, uid: str, rl_step: int) -> int:
    """Tell another rank from a job that was just killed, since both leave the run as running.

    Returns the run's heartbeat from before the wait. If it is still the same afterwards, nobody is writing.
    """
    before = link.ask("read_silence", run=uid, rl_step=rl_step)
    if before["silent_secs"] is not None:
        deadline = time.monotonic() + _HEARTBEATS_AWAITED * sender.HEARTBEAT_SECS - before["silent_secs"]
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECS)
            if link.ask("read_silence", run=uid, rl_step=rl_step)["heartbeat"] != before["heartbeat"]:
                break
    return before["heartbeat"]


def _settle_rewind(writer: Writer, rl_step: int, is_needed: bool) -> None:
    """Carry out a pending rewind, or join the one that another rank of this job has carried out meanwhile."""
    handle = writer.handle
    with _link_to(handle.location) as link:
        run = link.ask("settle_rewind", run=handle.uid, rewinds=handle.rewinds, rl_step=rl_step, is_needed=is_needed)
    writer.resume(run)


def _start_writer(
    location: StoreLocation, run: dict[str, Any], writer_uid: str, asked_at: int, recording: Recording
) -> Writer:
    clock, file = StoreClock(), identify_file(location)
    clock.note_reading(run["store_time"], asked_at)
    handle = Handle(
        location, run["uid"], run["name"], run["project"], run["workspace"], run["rewinds"], file, *recording
    )
    writer = Writer(handle, writer_uid, "running", clock)
    shutdown.watch(writer)
    if recording.system_metrics:
        monitor = SystemMonitor(writer, writer_uid, run["created_at"], has_rivals=run.get("rivals", False))
        shutdown.before_close(writer, monitor.stop)
    return writer


@contextlib.contextmanager
def _link_to(location: StoreLocation, *, create: bool = False) -> Iterator[Link]:
    with contextlib.closing(open_link(location, create=create, insist=True)) as link:
        try:
            yield link
        except MetranaError:
            raise
        except Exception as error:
            raise MetranaStoreError(f"cannot open the run in {location}: {cause_of(error)}") from error
