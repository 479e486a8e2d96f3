"""The run of a writer that has none to join. As in TensorBoard, a folder is a run, also when a later job returns to it.

A file in the folder names its run, since folders of different trainings often have the same name. A live job keeps
that file locked, so that a second one in the same folder gets a run of its own.
"""

import contextlib
import json
import sys
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from metrana.model.limits import MAX_RUN_NAME_LENGTH
from metrana.store.location import StoreLocation
from metrana.write.control import control_of
from metrana.write.lifecycle.shutdown import status_after
from metrana.write.run import Run

from ._script_log import ScriptLog, log_of
from ._script_runs import folder_runs, host

_MARKER = ".metrana-run"
# A folder with such a name says nothing by itself, so its run is named after the folder above it too.
_GENERIC_NAMES = ("tb", "tb_logs", "tensorboard", "summaries", "logs", "log", "train", "eval", "test", "val")


class _Claim(NamedTuple):
    log: ScriptLog
    marker: IO[str] | None


_claims: dict[str, _Claim] = {}


def folder_run(folder: str, *, is_new_writer: bool, purge_step: int | None) -> ScriptLog:
    if (claim := _claims.get(folder)) and not claim.log.run.closed:
        if is_new_writer:  # as when a notebook's cell runs again
            claim.log.begin_job(purge_step)
        return claim.log
    _release(folder)
    with contextlib.ExitStack() as unless_opened:
        if marker := _locked_marker(folder):
            unless_opened.enter_context(marker)
        project, store = host().project(None), host().store()
        place = {"folder": folder, "store": str(StoreLocation.for_logging(store)), "project": project}
        earlier = _named_in(marker, place)
        strategy = "allow" if earlier else "never"
        run = host().open(
            earlier or run_name_for(folder), by="writer", store=store, project_name=project, resume_strategy=strategy
        )
        if marker and not run.disabled:
            marker.truncate(0)
            print(json.dumps({**place, "run": run.name}), file=marker, flush=True)
        unless_opened.pop_all()
    folder_runs.add(run)
    _claims[folder] = _Claim(log := log_of(run), marker)
    if earlier:
        log.begin_job(purge_step)
    return log


def close_folder_run(folder: str, run: Run) -> None:
    """Close the run if it is this folder's own. One that the writer only joined is for its opener to close."""
    if (claim := _claims.get(folder)) and claim.log.run is run:
        error = sys.exc_info()[1]
        try:
            control_of(run).note_error(error)
            host().close(run, None if error is None else status_after(error))
        finally:
            _release(folder)


def _release(folder: str) -> None:
    if (claim := _claims.pop(folder, None)) and claim.marker:
        claim.marker.close()


def _locked_marker(folder: str) -> IO[str] | None:
    """None if another job holds it, or the folder is remote or cannot be written."""
    try:
        marker = Path(folder, _MARKER).open("a+", encoding="utf-8")  # noqa: SIM115 (open for as long as the run)
    except OSError:
        return None
    try:
        import fcntl

        fcntl.lockf(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, this lock does not pass to workers
    except (BlockingIOError, PermissionError):
        marker.close()
        return None
    except (OSError, ImportError):  # a file system without locks, or Windows
        pass
    return marker


def _named_in(marker: IO[str] | None, place: dict[str, str]) -> str | None:
    """The run that an earlier job logged to from this very folder, and not from one that was copied here."""
    if marker is not None:
        marker.seek(0)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            earlier = json.load(marker)
            return str(earlier["run"]) if all(earlier[key] == value for key, value in place.items()) else None
    return None


def run_name_for(folder: str) -> str:
    path = PurePath(folder)
    name = f"{path.parent.name}/{path.name}" if path.name.lower() in _GENERIC_NAMES else path.name
    return name[: MAX_RUN_NAME_LENGTH - 10]  # with room for a number
