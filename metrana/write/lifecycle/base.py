"""The life of a `Run`: its writer, pickling, forking, and the hooks that the package's integrations use."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from metrana.model.errors import MetranaNotInitializedError, MetranaStoreError
from metrana.store.databases.network import is_on_network
from metrana.store.location import StoreLocation
from metrana.write.calls.dispatch import Calls
from metrana.write.calls.validation import as_position, refuse
from metrana.write.handle import Handle, identify_file
from metrana.write.lifecycle import shutdown
from metrana.write.lifecycle.opening import resume_run
from metrana.write.sending.relay import Transport
from metrana.write.sending.writer import Writer, new_writer_uid

_FINAL_STATUSES = ("finished", "failed", "interrupted")

_runs: "weakref.WeakSet[RunBase]" = weakref.WeakSet()


class RunBase:
    """With no handle the run is disabled. With no writer it has been unpickled or forked, and joins when first used."""

    def __init__(self, name: str, handle: Handle | None = None, writer: Writer | None = None) -> None:
        self._name = name
        self._opened_as = handle
        self._writer = writer
        self._transport: Transport | None = None
        self._hooks: list[Callable[[], None]] = [] if writer is None else writer.hooks
        self._closed = False
        self._starting = threading.RLock()
        _runs.add(self)

    @property
    def name(self) -> str:
        """The run's name."""
        return self._name if self.disabled else self._handle.name

    @property
    def project_name(self) -> str:
        """The project that holds the run."""
        return "default" if self.disabled else self._handle.project

    @property
    def workspace_name(self) -> str:
        """The workspace that holds the project."""
        return "default" if self.disabled else self._handle.workspace

    @property
    def disabled(self) -> bool:
        """Whether every call does nothing."""
        return self._opened_as is None

    @property
    def closed(self) -> bool:
        """Whether this object has been closed. Other processes may still be writing to the run."""
        return self._closed or (self._writer is not None and self._writer.closed)

    def __repr__(self) -> str:
        return f"Run({self.name!r}, {'disabled=True' if self.disabled else f'store={str(self._location)!r}'})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._writer is not None:
            self._writer.resumption.handed_out = True
        return type(self), (self.name, None if self.disabled else self._handle)

    def _log_results(
        self,
        values: Mapping[str, Any],
        step: Any,
        labels: Mapping[str, str] | None = None,
        evaluation: bool | None = None,
        timestamp: Any = None,
    ) -> None:
        """Log an integration's run-level points, which a rewind judges by their own step."""
        if writer := self._active():
            writer.log(Calls.run_points, values, None, step, labels, evaluation, timestamp, True)

    def _describe(self, metric_name: str, description: str) -> None:
        """Describe every series of this name, whether it has been logged yet or not."""
        if writer := self._active():
            writer.log(Calls.describe, metric_name, description)

    def _log_env_attributes(
        self, env_id: str, value: Mapping[str, Any], episode: int | None, rl_step: int | None
    ) -> None:
        """`log_env_attributes`, with the RL step by which a rewind judges them."""
        if writer := self._active():
            writer.log(Calls.environment_attributes, env_id, value, episode, rl_step)

    def _last_value(self, metric_name: str, labels: Mapping[str, str] | None = None) -> float | None:
        """The value at the highest step of a run-level series, stored or not yet."""
        return self._last_point(metric_name, labels)[1]

    def _add_flush_hook(self, hook: Callable[[], None]) -> None:
        """Call `hook`, which may log, before every flush: in the background, on request, at close and at SIGTERM.

        A background flush skips it while another thread is inside a logging call. Pickles and forks leave it behind.
        """
        self._hooks.append(hook)

    def _remove_flush_hook(self, hook: Callable[[], None]) -> None:
        if hook in self._hooks:
            self._hooks.remove(hook)

    def _secure(self) -> None:
        """Return once everything logged is committed or spooled. An outage neither raises nor is waited out."""
        if self._writer is not None and not self._writer.closed:
            self._writer.secure()

    def _set_status(self, status: str) -> None:
        """Report this status from now on, at close too. It does nothing on a handle, which has no say."""
        if status != "running":
            check_final_status(status)
        if self._writer is not None and self._writer.status is not None:
            self._writer.status = status

    def _reopen(self, rewind_to_rl_step: int | None = None) -> None:
        """Continue the run, closed or not, as a new writer that has a say in its status.

        A rewind fences off every other writer that has begun, so give other processes a new handle.
        """
        if self.disabled:
            return
        rewind = None if rewind_to_rl_step is None else as_position("rewind_to_rl_step", rewind_to_rl_step)
        with self._starting:
            self._close(None)
            self._writer = resume_run(self._location, self._uid, rewind)
            self._writer.hooks, self._closed = self._hooks, False

    def _reaches_store(self) -> bool:
        """Whether this process can write directly: to Postgres, or to the very SQLite file on the very host."""
        return self.disabled or self._handle.reaches_store()

    def _relay_through(self, transport: Transport) -> None:
        """On a handle not yet used: send all database work to a `metrana.write.sending.relay.RelayServer`.

        The flusher's thread calls `transport`. If that raises, as it should after a timeout, the batch is spooled
        in the user's state directory and sent again.
        """
        if self._writer is not None:
            raise MetranaStoreError("a run that has begun to write cannot be relayed")
        self._transport = transport

    @property
    def _handle(self) -> Handle:
        handle = self._opened_as if self._writer is None else self._writer.handle
        if handle is None:
            raise MetranaNotInitializedError("a disabled run has no store")
        return handle

    @property
    def _uid(self) -> str:
        return self._handle.uid

    @property
    def _location(self) -> StoreLocation:
        return self._handle.location

    def _active(self) -> Writer | None:
        """The writer; None if the run is disabled."""
        if self._writer is not None or self._opened_as is None:
            return self._writer
        with self._starting:
            if self._closed:
                raise MetranaNotInitializedError(f"the run {self.name!r} is closed")
            if self._writer is None:
                self._writer = self._join(self._opened_as)
        return self._writer

    def _join(self, handle: Handle) -> Writer:
        path = handle.location.path
        if self._transport is None and path is not None and identify_file(handle.location) is None:
            hint = "" if is_on_network(path) else " A SQLite store is written from one host; use Postgres for several."
            raise MetranaStoreError(f"the store of the run {handle.name!r}, {path}, does not exist on this host.{hint}")
        writer = Writer(handle, new_writer_uid(), None, self._transport)
        writer.hooks = self._hooks
        shutdown.watch(writer)
        for other in shutdown.open_writers():
            if other is not writer and other.handle.uid == handle.uid:
                other.secure()
        writer.join()
        # A task that is given a handle rarely closes it.
        weakref.finalize(self, _close_if_ours, writer, os.getpid()).atexit = False
        return writer

    def _last_point(self, metric_name: str, labels: Mapping[str, str] | None) -> tuple[int | None, float | None]:
        if (writer := self._active()) is None:
            return None, None

        def look(calls: Calls) -> tuple[int | None, float | None]:
            series = calls.run_series(metric_name, labels, None)
            writer.resumption.run_series([series])
            return None if series.step < 0 else series.step, series.value

        return writer.read(look)

    def _close(self, status: str | None) -> None:
        self._closed = True
        if (writer := self._writer) is not None:
            writer.close(status)
            shutdown.unwatch(writer)


def check_final_status(status: object) -> None:
    if status not in _FINAL_STATUSES:
        raise refuse("status", "'finished', 'failed' or 'interrupted'", status)


def _close_if_ours(writer: Writer, process: int) -> None:
    if os.getpid() == process and not writer.closed:
        writer.close_soon()


def _leave_writers_to_parent() -> None:
    for run in list(_runs):
        if run._writer is not None:
            run._opened_as, run._closed, run._writer = run._writer.handle, run.closed, None
        run._hooks, run._starting = [], threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_writers_to_parent)
