"""Which run a script's `wandb` and `SummaryWriter` calls go to, and how a launcher takes part in that."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Collection
from typing import Any, Literal

import metrana
from metrana.model.errors import MetranaRunAlreadyExistsError
from metrana.store.location import StoreLike
from metrana.write.api import open_runs
from metrana.write.control import control_of
from metrana.write.run import Run

folder_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()  # each belongs to one writer's folder, so no other joins it
_lock = threading.RLock()


class Host:
    """The choices that `metrana run` makes in its own way. These are the ones of a plain import."""

    def store(self) -> StoreLike:
        return None

    def project(self, asked: str | None) -> str:
        return asked or "default"

    def open(self, name: str | None, *, by: Literal["wandb", "writer"], **options: Any) -> Run:
        """`metrana.init`, but a name that is taken gets a number, since scripts reuse names freely."""
        for number in itertools.count(1):
            with contextlib.suppress(MetranaRunAlreadyExistsError):
                return metrana.init(name if number == 1 or not name else f"{name}-{number}", **options)
        raise AssertionError("unreachable")

    def close(self, run: Run, status: str | None) -> None:
        run.close(status)

    def run_for_writer(self, folder: str, may_wait: bool) -> Run | None:
        """The run that a writer joins, asked at each of its calls.

        With None it logs to its folder's own run; or, if the call `may_wait`, keeps it for a later one.
        """
        return current_run()

    def before_log(self, run: Run, names: Collection[str], step: int | None, source: str) -> str | None:
        """A prefix for these names, or None to leave them out. `source` is "wandb" or a writer's folder."""
        return ""

    def scalar_name(self, name: str) -> str | None:
        """The series that a script's scalar goes to, or None to leave it out."""
        return name

    def go_back(self, run: Run, step: int) -> bool:
        """Set aside what a resumed run logged after the script's `step`. False if that cannot be done."""
        if has_rl_steps(run):  # a rewind goes by those, and they are not the script's steps
            return False
        control_of(run).reopen(step)
        return True


_host = Host()


def host() -> Host:
    return _host


def set_host(new: Host) -> None:
    global _host
    _host = new


def lock() -> threading.RLock:
    """Held during each of a script's calls, since both libraries may be called from several threads."""
    return _lock


def current_run() -> Run | None:
    """The latest run from `wandb.init` or `metrana.init` that is still open."""
    return next((run for run in reversed(open_runs()) if run not in folder_runs), None)


def has_rl_steps(run: Run) -> bool:
    """Whether environments have been recorded in it. If not, a rewind judges each point by its own step."""
    if (writer := control_of(run).active()) is None:
        return False
    return writer.read(lambda calls: calls.highest_rl_step is not None or calls.resumed_at_rl_step is not None)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
