"""Which code a run ran, where, and for whom. Nothing here uses the network, and the environment is never stored."""

import contextlib
import getpass
import importlib.metadata
import json
import os
import platform
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from metrana.model.attributes import encode_attribute
from metrana.model.errors import MetranaError
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH
from metrana.model.secrets import command_without_secrets, text_without_secrets
from metrana.model.text import made_storable
from metrana.store.records.events import PROVENANCE, Event, Events
from metrana.store.records.run_attributes import RunAttribute, RunAttributes
from metrana.write.calls.buffer import text_weight
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import refuse
from metrana.write.lifecycle import shutdown
from metrana.write.sending.writer import Writer

Facts = Mapping[str, str | bool | None]  # by their paths under `sys/`

# How long `init` waits for git. More would delay training on a slow disk; less would leave more runs to get their
# commit a batch later.
_INIT_PATIENCE_SECS = 0.05
_CLOSE_PATIENCE_SECS = 5.0  # more would hold up the end of a short job; less would leave more without a commit
_GIT_TIMEOUT_SECS = 120.0
_LONGEST_COMMAND = 20_000
_CUT = "\n[cut here]"
_DIFF = "git/diff"
# By module, the distribution to ask if the module does not state its version.
_LIBRARIES = {
    **{name: name for name in ("metrana", "numpy", "torch", "jax", "gymnasium", "pettingzoo", "stable_baselines3")},
    **{name: name for name in ("sb3_contrib", "ray", "torchrl", "trl", "transformers", "verl", "brax", "phantom")},
    **{name: name for name in ("isaaclab", "rl_games", "pufferlib", "openrlhf", "skrl", "tianshou")},
    "rsl_rl": "rsl-rl-lib",
}
# Slurm, PBS, LSF, Grid Engine and AWS Batch.
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID", "AWS_BATCH_JOB_ID")


def check_level(provenance: object) -> bool | str:
    """`init`'s argument, or else `$METRANA_PROVENANCE`."""
    if provenance is None:
        text = os.environ.get("METRANA_PROVENANCE", "").strip().lower()
        if text not in ("", "1", "true", "yes", "on", "0", "false", "no", "off", "diff"):
            raise refuse("METRANA_PROVENANCE", "1, 0 or diff", text)
        return "diff" if text == "diff" else text not in ("0", "false", "no", "off")
    if isinstance(provenance, bool) or (isinstance(provenance, str) and provenance == "diff"):
        return provenance
    raise refuse("provenance", "True, False or 'diff'", provenance)


class Provenance:
    """One start or resume. Git may take seconds in a large checkout, so it is asked on a thread of its own."""

    def __init__(self, writer: Writer, *, with_diff: bool) -> None:
        self._writer, self._versions = writer, _versions()
        self._facts: Facts = {**_of_process(), **self._versions}
        self._is_resume = writer.resumption.shared
        writer.log(_log_attributes, self._facts, self._is_resume)
        arguments = _folder_of_code(), with_diff
        asking = threading.Thread(target=self._add_git, args=arguments, name="metrana-git", daemon=True)
        asking.start()
        asking.join(_INIT_PATIENCE_SECS)
        if asking.is_alive():
            shutdown.before_close(writer, lambda: asking.join(_CLOSE_PATIENCE_SECS))

    def add_late_imports(self, writer: Writer) -> None:
        """Many scripts import their trainer after `init`."""
        if new := {path: version for path, version in _versions().items() if path not in self._versions}:
            writer.log(_log_attributes, new, False)

    def _add_git(self, folder: str, with_diff: bool) -> None:
        git = _of_git(folder, with_diff)
        with contextlib.suppress(MetranaError):  # the run has been closed or deleted meanwhile
            self._writer.log(_log_attributes, git, self._is_resume)
            self._writer.log(_log_start, {**git, **self._facts})


def _log_attributes(calls: Calls, facts: Facts, is_resume: bool) -> None:
    """They have no RL step, so no rewind takes them back. A resume unsets what it lacks, such as a commit."""
    now = calls.now()
    wanted = {path: encode_attribute(value) for path, value in facts.items() if value is not None or is_resume}
    rows = [RunAttribute(f"sys/{path}", None, value, now) for path, value in wanted.items()]
    calls.add([(RunAttributes, text_weight(row.value.text_value), row) for row in rows])


def _log_start(calls: Calls, facts: Facts) -> None:
    """Attributes hold only the latest start's facts. An event keeps each start's, and no rewind moves it either."""
    reached = -1 if calls.resumed_at_rl_step is None else calls.resumed_at_rl_step
    known = {path: value for path, value in facts.items() if value is not None and path != _DIFF}
    text = json.dumps({"rl_step": reached, **known})
    calls.add([(Events, text_weight(text), Event(-1, PROVENANCE, text=text, logged_at=calls.now()))])


def _of_process() -> Facts:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    program = sys.argv[:1] if spec is None else ["-m", spec.name.removesuffix(".__main__")]
    command = command_without_secrets(["python", *map(str, filter(None, program)), *map(str, sys.argv[1:])], os.environ)
    user = None
    with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        user = getpass.getuser()
    facts = {
        "command": _cut(command, _LONGEST_COMMAND),
        "host": socket.gethostname(),
        "user": user,
        "job_id": _job_id(),
    }
    return {path: text and made_storable(text) for path, text in facts.items()}


def _job_id() -> str | None:
    """A task of a Slurm array is named as `squeue` shows it."""
    job, task = map(os.environ.get, ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
    return f"{job}_{task}" if job and task else next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)


def _versions() -> dict[str, str]:
    """Of what the program has imported. Nothing is imported for this."""
    versions = {"versions/python": platform.python_version()}
    for name, distribution in _LIBRARIES.items():
        if (module := sys.modules.get(name)) is not None:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                version = getattr(module, "__version__", None) or importlib.metadata.version(distribution)
                versions[f"versions/{name}"] = str(version)
    return versions


def _folder_of_code() -> str:
    """The script's. A notebook, or a program that is installed, is taken to run the code of the working directory."""
    script = Path(getattr(sys.modules.get("__main__"), "__file__", None) or ".")
    is_installed = (
        "site-packages" in script.parts or "dist-packages" in script.parts or script.is_relative_to(sys.prefix)
    )
    return str(script.parent) if os.path.isfile(script) and not is_installed else "."


def _of_git(folder: str, with_diff: bool) -> Facts:
    facts: dict[str, str | bool | None] = dict.fromkeys(("git/commit", "git/branch", "git/dirty", _DIFF))
    lines = _git(
        folder, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames", "-uno"
    ).splitlines()
    about = dict(line[2:].partition(" ")[::2] for line in lines if line.startswith("# "))
    if about.get("branch.oid", "(initial)") != "(initial)":
        branch = None if about["branch.head"] == "(detached)" else about["branch.head"]
        is_dirty = not all(line.startswith("# ") for line in lines)
        facts.update({"git/commit": about["branch.oid"], "git/branch": branch, "git/dirty": is_dirty})
        if with_diff and is_dirty:
            diff = _git(folder, "diff", "--no-color", "--no-ext-diff", "--no-textconv", "HEAD")
            facts[_DIFF] = _cut(
                text_without_secrets(diff[: 2 * MAX_ATTRIBUTE_LENGTH], os.environ), MAX_ATTRIBUTE_LENGTH
            )
    return facts


def _git(folder: str, *arguments: str) -> str:
    """Nothing outside a checkout, or without git. It takes no lock, since a whole job array may ask at once."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", folder, *arguments]
    environment = {**os.environ, "GIT_NO_LAZY_FETCH": "1"}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_GIT_TIMEOUT_SECS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return made_storable(done.stdout.decode(errors="replace"))


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - len(_CUT)] + _CUT
