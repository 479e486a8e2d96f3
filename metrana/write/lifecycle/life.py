"""One `Run` object's writer over time: joining after a pickle or a fork, closing and reopening."""

import os
import threading
import weakref
from collections.abc import Callable, Collection

from metrana.model.attributes import StoredAttribute
from metrana.model.clock import StoreClock
from metrana.model.errors import MetranaNotInitializedError, MetranaStoreError
from metrana.model.keep import Keep
from metrana.store.databases.network import is_on_network
from metrana.store.location import StoreLocation
from metrana.write.calls.attribute_calls import log_run_attributes
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import check_environments, refuse
from metrana.write.handle import Handle, identify_file
from metrana.write.lifecycle import shutdown
from metrana.write.lifecycle.last_error import note_last_error
from metrana.write.lifecycle.opening import Recording, Rewind, check_rewind_step, resume_run
from metrana.write.sending.relay import Transport
from metrana.write.sending.writer import Backlog, Writer, new_writer_uid

_lives: "weakref.WeakSet[RunLife]" = weakref.WeakSet()


class RunLife:
    """Holds a `Run`'s current writer, and replaces it when the run is reopened.

    With no handle, the run is disabled. With a handle and no writer, it has been unpickled or forked, and it starts a
    writer of its own when it is first used.
    """

    def __init__(self, handle: Handle | None, writer: Writer | None) -> None:
        self.writer = writer
        self.points_writer: Writer | None = None  # the writer, once `for_points` has nothing left to do
        self.at_first_points: Callable[[Writer], None] | None = None
        self.disabled = handle is None
        self._opened_as = handle
        self._transport: Transport | None = None
        self._backlogs: list[Backlog] = [] if writer is None else writer.backlogs
        self._opening_attributes: dict[str, StoredAttribute] = {}
        self._closed = False
        self._starting = threading.RLock()
        _lives.add(self)

    @property
    def handle(self) -> Handle:
        handle = self._opened_as if self.writer is None else self.writer.handle
        if handle is None:
            raise MetranaNotInitializedError("a disabled run has no store")
        return handle

    @property
    def uid(self) -> str:
        return self.handle.uid

    @property
    def location(self) -> StoreLocation:
        return self.handle.location

    @property
    def keep(self) -> Keep:
        return Keep() if self.disabled else self.handle.keep

    @property
    def closed(self) -> bool:
        return self._closed or (self.writer is not None and self.writer.closed)

    def active(self) -> Writer | None:
        """The writer, which joins the run if need be. None if the run is disabled."""
        if self.writer is not None or self.disabled:
            return self.writer
        with self._starting:
            if self._closed:
                raise MetranaNotInitializedError(f"the run {self.handle.name!r} is closed")
            if self.writer is None:
                self.writer = self._join(self.handle)
        return self.writer

    def for_points(self) -> Writer | None:
        """`active`, for a call that logs points. From here on there is something to lose, so all signals are caught."""
        if self.points_writer is not None:
            return self.points_writer
        if (writer := self.active()) is not None and not writer.closed and shutdown.expect_points():
            self.points_writer = writer
        if writer is not None and (callback := self.at_first_points) is not None:
            self.at_first_points = None
            callback(writer)
        return writer

    def set_run_attributes(self, attributes: dict[str, StoredAttribute]) -> None:
        """Those that come before any RL step, such as the config, describe this job and so outlast its own rewinds."""

        def log(calls: Calls) -> None:
            log_run_attributes(calls, attributes)
            if calls.highest_rl_step is None:
                self._opening_attributes.update(attributes)
            else:
                for path in attributes:
                    self._opening_attributes.pop(path, None)

        if writer := self.active():
            writer.log(log)

    def secure(self) -> None:
        """Return once everything logged is committed or spooled. An outage neither raises nor is waited out."""
        if self.writer is not None and not self.writer.closed:
            self.writer.secure()

    def set_status(self, status: str) -> None:
        """Report this status from now on, at close too. An unpickled or forked run cannot set it."""
        if status != "running":
            check_final_status(status)
        if self.writer is not None and self.writer.status is not None:
            self.writer.sender.status = status

    def end(self, status: str | None = None, error: BaseException | None = None) -> None:
        """The user's close, by default with the status that `error` calls for. It raises if anything was dropped."""
        if status is not None:
            check_final_status(status)
        if (writer := self.writer) is not None:
            note_last_error(writer, error)
        self.close(status or (None if writer is None else shutdown.final_status(writer, error)))
        if writer is not None and error is None:
            writer.refuse_if_lost()

    def close(self, status: str | None = None) -> None:
        """Close the writer, if there is one. With no status, the one last reported stays."""
        try:
            if self.writer is not None:
                shutdown.close(self.writer, status)
        finally:
            self._closed = True

    def before_close(self, callback: Callable[[], object]) -> None:
        """Have this called once, while logging still works, when the run is closed or the program exits.

        It is for data that a `Backlog` cannot hold, such as steps on a GPU. A signal that kills does not call it.
        """
        if not self.closed and (writer := self.active()) is not None:
            shutdown.before_close(writer, callback)

    def reopen(self, rewind_to_rl_step: int | None = None) -> None:
        """Continue the run, closed or not, as a new writer that may set its status.

        After a rewind, what the run's other writers log past that step goes to the sibling, so give other processes a
        new handle. A rewind to -1 keeps no point.
        """
        if not self.disabled:
            self._reopen(None if rewind_to_rl_step is None else Rewind(check_rewind_step(rewind_to_rl_step)))

    def rewind_with_other_ranks(self, rl_step: int, env_ids: Collection[str]) -> None:
        """As `reopen`, for each rank of a job to call with its own environments, before it logs their steps.

        The run is rewound once for all of them.
        """
        if not self.disabled:
            self._reopen(Rewind(check_rewind_step(rl_step), may_share=True, environments=check_environments(env_ids)))

    def _reopen(self, rewind: Rewind | None) -> None:
        with self._starting:
            self.close()
            recording = Recording(self.keep, self.handle.system_metrics)
            self.writer, self.points_writer = resume_run(self.location, self.uid, rewind, recording), None
            self.writer.backlogs, self._closed = self._backlogs, False
            if rewind is not None and self._opening_attributes:
                self.writer.log(log_run_attributes, self._opening_attributes)

    def relay_through(self, transport: Transport) -> None:
        """On a handle not yet used: send all database work to a `metrana.write.sending.relay.RelayServer`.

        The flusher's thread calls `transport`. If that raises, as it should after a timeout, the batch is spooled
        in the user's state directory and sent again.
        """
        if self.writer is not None:
            raise MetranaStoreError("a run that has begun to write cannot be relayed")
        self._transport = transport

    def _join(self, handle: Handle) -> Writer:
        path = handle.location.path
        if self._transport is None and path is not None and identify_file(handle.location) is None:
            hint = "" if is_on_network(path) else " A SQLite store is written from one host; use Postgres for several."
            raise MetranaStoreError(f"the store of the run {handle.name!r}, {path}, does not exist on this host.{hint}")
        if self._transport is None and (folder := handle.location.folder) is not None and not folder.is_dir():
            raise MetranaStoreError(f"this host does not see {folder}, the offline folder of the run {handle.name!r}")
        writer = Writer(handle, new_writer_uid(), None, StoreClock(), self._transport)
        writer.backlogs = self._backlogs
        shutdown.watch(writer)
        for other in shutdown.open_writers():
            if other is not writer and other.handle.uid == handle.uid:
                other.secure()
        writer.join()
        # A task that is handed a pickled run rarely closes it, so garbage collection must.
        weakref.finalize(self, _close_if_ours, writer, os.getpid()).atexit = False
        return writer


def check_final_status(status: object) -> None:
    if not isinstance(status, str) or status not in ("finished", "failed", "interrupted"):
        raise refuse("status", "'finished', 'failed' or 'interrupted'", status)


def _close_if_ours(writer: Writer, process: int) -> None:
    if os.getpid() == process and not writer.closed:
        writer.close_soon()


def _leave_writers_to_parent() -> None:
    """In a forked child, where the writers' threads do not exist: each run will start a writer of its own."""
    for life in list(_lives):
        if life.writer is not None:
            life._opened_as, life._closed, life.writer = life.writer.handle, life.closed, None
        life.points_writer, life._backlogs, life._starting = None, [], threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_writers_to_parent)
