"""What the processes of one `metrana run` tell each other, through a private temporary folder."""

import contextlib
import fcntl
import itertools
import mmap
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from metrana import Run
from metrana.write.api import open_runs
from metrana.write.control import control_of
from metrana.write.handle import Handle

VARIABLE = "METRANA_LAUNCH"


class Offer(NamedTuple):
    """A run that other processes may join."""

    run: Run
    is_by_hand: bool  # the script opened it with `metrana.init`, and so records for itself


class LaunchedRun(NamedTuple):
    handle: Handle
    pid: int  # of the process that opened it
    is_of_script: bool  # and not of one of its children
    was_open_at_exit: bool


class Launch:
    """The command makes the folder, and its processes find it in `$METRANA_LAUNCH`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._closed_during: dict[str, int] = {}  # by a run's uid, the id of an exception

    def prepare(self, script_name: str, wandb_version: str) -> None:
        self._write("command", (script_name, os.getpid()))
        (self._folder / "wandb.dist-info").mkdir()
        (self._folder / "wandb.dist-info" / "top_level.txt").write_text("wandb\n")
        metadata = f"Metadata-Version: 2.1\nName: wandb\nVersion: {wandb_version}\n"
        (self._folder / "wandb.dist-info" / "METADATA").write_text(metadata)

    @property
    def is_here(self) -> bool:
        """False in a process that a scheduler started on another host, or that has outlived the command."""
        return self._folder.is_dir()

    @property
    def script_name(self) -> str:
        return str(self._read("command", ("run", 0))[0])

    @property
    def is_script(self) -> bool:
        """Whether the command itself started this process."""
        return bool(self._read("command", ("run", 0))[1] == os.getppid())

    def note_run(self, run: Run) -> None:
        self._write(f"run-{time.time_ns()}-{os.getpid()}", (control_of(run).handle, os.getpid(), self.is_script))

    def note_closing(self, run: Run) -> None:
        """`finally: wandb.finish()` ends a run as finished, while the error is on its way out."""
        if (error := sys.exc_info()[1]) is not None and not run.disabled:
            self._closed_during[control_of(run).uid] = id(error)

    def note_open_at_exit(self) -> None:
        """They are about to be closed, by an exit handler that cannot see the exit status."""
        if self.is_script:
            unhandled = id(getattr(sys, "last_value", None))
            cut_short = [uid for uid, error in self._closed_during.items() if error == unhandled]
            self._write("open-at-exit", cut_short + [control_of(run).uid for run in open_runs() if not run.disabled])

    def runs(self) -> list[LaunchedRun]:
        """All that were opened, the earliest first."""
        noted = [pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob("run-*"))]
        unclosed = self._read("open-at-exit", ())
        runs = [LaunchedRun(handle, pid, is_script, handle.uid in unclosed) for handle, pid, is_script in noted]
        return list({run.handle.uid: run for run in runs}.values())

    def offer(self, key: str, offer: Offer | None) -> None:
        self._write(f"offer-{key}", offer)

    def offered(self, key: str) -> Offer | None:
        offer: Offer | None = self._read(f"offer-{key}", None)
        return offer

    def claim_worker_number(self, uid: str) -> int:
        """The lowest, from 1, that no living process has in that run."""
        for number in itertools.count(1):
            descriptor = os.open(self._folder / f"worker-{uid}-{number}", os.O_CREAT | os.O_RDWR)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            os.close(descriptor)
        return number

    def shared_rl_step(self, run: Run) -> memoryview:
        """One integer that all the run's processes see, and that starts at 0."""
        if run.disabled or not self.is_here:
            return memoryview(bytearray(8)).cast("q")
        with open(self._folder / f"rl-step-{control_of(run).uid}", "a+b") as file:
            file.truncate(8)
            return memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def _read(self, name: str, default: object) -> Any:
        try:
            return pickle.loads((self._folder / name).read_bytes())
        except FileNotFoundError:
            return default

    def _write(self, name: str, value: object) -> None:
        if self.is_here:
            draft = self._folder / f"draft-{os.getpid()}-{threading.get_ident()}"
            draft.write_bytes(pickle.dumps(value))
            draft.replace(self._folder / name)
