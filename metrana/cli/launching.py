"""The command that records a script with no edits."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click
import psutil

from metrana.cli import options
from metrana.cli.terminal import counted, harmless, harmless_lines
from metrana.model.clock import StoreClock
from metrana.model.errors import worded_for
from metrana.store.location import StoreLocation
from metrana.write.sending.connecting import open_link
from metrana.write.sending.writer import Writer, new_writer_uid

if TYPE_CHECKING:
    from metrana.integrations.launcher.launch import LaunchedRun

_MOST_DIAGNOSED = 5  # a sweep may open hundreds of runs, and each takes a second or so


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@options.store
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT | -m MODULE [ARGUMENTS]...")
def run(store: str | None, command: tuple[str, ...]) -> None:
    """Record an unchanged script, then diagnose it. The exit status is the script's.

    Its wandb and SummaryWriter calls are stored, and so is every episode of its Gymnasium environments, or of its
    Stable-Baselines3, rsl_rl or TRL trainer. All that follows the script's name goes to the script.

    \b
    metrana run train.py --seed 1
    metrana run --store runs.db -m torch.distributed.run --nproc-per-node 2 train.py
    """
    from metrana.cli.supervising import end_as, supervise
    from metrana.integrations import launcher, wandb
    from metrana.integrations.launcher.launch import VARIABLE, Launch

    name, location = _name_of(command), StoreLocation.for_logging(store)
    # A store that cannot be opened is refused now, and not once the script has spent minutes on starting.
    open_link(location, create=True, insist=True).close()
    with tempfile.TemporaryDirectory(prefix="metrana-run-") as folder:
        launch = Launch(folder)
        launch.prepare(name, wandb.__version__)
        startup = str(Path(launcher.__file__).with_name("startup"))
        environment = {
            **os.environ,
            VARIABLE: folder,
            "PYTHONPATH": os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH")))),
            # For a process that ignores `PYTHONPATH`, and so gets the real wandb.
            "WANDB_MODE": "disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline",
            "WANDB_ERROR_REPORTING": "false",
        }
        if location.folder is None:  # absolute, since the script may change its folder
            environment["METRANA_URL"] = str(location.path or location.url.render_as_string(hide_password=False))
        else:
            environment["METRANA_OFFLINE"] = str(location.folder)
        status = supervise([sys.executable, *command], environment)
        runs = launch.runs()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        _report(runs, status)
    end_as(status)


def _name_of(command: tuple[str, ...]) -> str:
    if command[:1] == ("-m",) and len(command) > 1:
        return command[1].removesuffix(".__main__").rpartition(".")[2]
    if not command or command[0].startswith("-"):
        unknown = f"There is no option {command[0]}. " if command and command[0] != "-m" else ""
        raise click.UsageError(f"{unknown}Give a Python script, or -m and a module.")
    if not os.path.exists(command[0]):
        advice = " Leave out the word python." if Path(command[0]).name.startswith("python") else ""
        raise click.UsageError(f"There is no script {harmless(command[0])}.{advice}")
    return Path(os.path.abspath(command[0])).stem


def _report(runs: list[LaunchedRun], status: int) -> None:
    """On standard error, which leaves standard output as the script made it."""
    if not runs:
        _say("metrana: nothing was recorded. The script logged nothing, and stepped no environment that metrana knows.")
    if len(runs) > _MOST_DIAGNOSED:
        _say(f"metrana: of {counted(len(runs), 'run')}, these are the last. `metrana runs` lists them all.")
    for launched in runs[-_MOST_DIAGNOSED:]:
        _say(_diagnosis_of(launched, status))


def _diagnosis_of(launched: LaunchedRun, status: int) -> str:
    from metrana.diagnose.diagnosis import sentences_of
    from metrana.query import QueryClient

    handle = launched.handle
    if handle.location.folder is not None:
        sync = shlex.join(["metrana", "sync", "--from", str(handle.location.folder)])
        return f"metrana: {handle.name} can be diagnosed after `{sync}`."
    scope = {"project": handle.project, "workspace": handle.workspace}
    title = handle.name + "".join(f", in {kind} {name}" for kind, name in scope.items() if name != "default")
    try:
        with QueryClient(handle.location, project_name=handle.project, workspace_name=handle.workspace) as client:
            _correct_status(launched, client.list_run_attributes(handle.name)["sys/status"], status)
            ending, diagnosis = client.list_run_attributes(handle.name)["sys/status"], client.diagnose(handle.name)
    except Exception as error:  # the exit status must stay the script's
        return f"metrana: could not diagnose {title}: {worded_for('shell', error)}"
    title += "" if ending == "finished" else f" ({ending})"
    return "\n".join([f"metrana: the diagnosis of {title}:", *map(harmless, sentences_of(diagnosis, with_hints=False))])


def _correct_status(launched: LaunchedRun, stored: object, status: int) -> None:
    """A process that is killed or calls `os._exit` leaves its run as running, and `sys.exit(1)` as finished."""
    has_ended = launched.is_of_script or (status != 0 and not psutil.pid_exists(launched.pid))
    if (stored == "running" and has_ended) or (stored == "finished" and launched.was_open_at_exit and status):
        Writer(launched.handle, new_writer_uid(), "running", StoreClock()).close("failed" if status else "finished")


def _say(text: str) -> None:
    click.echo(harmless_lines(text), err=True)
