"""From the arguments of `wandb.init` to an open run: new, resumed, rewound or forked.

W&B knows a run by its id, and lets names repeat. A store knows it by its name, so the id is the attribute `wandb/id`.
"""

import contextlib
import json
import re
import secrets
import string
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from metrana.model.errors import MetranaStoreError, MetranaWarning, QueryNotFoundError
from metrana.model.limits import MAX_NAME_LENGTH, MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.store.location import StoreLocation
from metrana.store.offline.files import RunFiles
from metrana.write.api import is_disabled
from metrana.write.calls.validation import warn_caller
from metrana.write.control import control_of
from metrana.write.run import Run

from .._script_runs import host
from ._types import Error

if TYPE_CHECKING:
    from metrana.query import QueryClient

_MOMENT = re.compile(r"(.+)\?_step=(\d+)")


def generate_id(length: int = 8) -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


@dataclass
class Request:
    """The arguments of `wandb.init`, with the settings and the environment's variables filled in."""

    id: str = ""
    name: str | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    job_type: str | None = None
    notes: str | None = None
    tags: Sequence[str] = ()
    dir: str = "."
    mode: str = "online"
    resume: bool | str | None = None
    resume_from: str | None = None
    fork_from: str | None = None


class _Earlier(NamedTuple):
    name: str
    attributes: dict[str, Any]


@dataclass
class Opened:
    run: Run
    resumed: bool = False
    is_fork: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)  # from before this job

    def section(self, prefix: str) -> dict[str, Any]:
        """The attributes under a prefix, nested again."""
        nested: dict[str, Any] = {}
        for path, value in self.attributes.items():
            first, *keys = path.split("/")
            if first == prefix == "summary":  # its names hold slashes far more often than it is nested
                nested["/".join(keys)] = value
            elif first == prefix:
                inner: Any = nested
                with contextlib.suppress(TypeError, AttributeError):  # a path that is both a value and a section
                    for key in keys[:-1]:
                        inner = inner.setdefault(key, {})
                    inner[keys[-1]] = _as_logged(value)
        return nested

    def earlier_values(self, metric: str, before_step: int) -> list[float]:
        """What earlier jobs logged of a metric."""
        if not (self.resumed or self.is_fork) or not before_step or self.run.get_last_step(metric) is None:
            return []
        if _offline_folder() is not None:
            raise Error("an offline folder cannot be read, so it covers only this job's values")
        from metrana.query import SeriesQuery, StepRange

        with _client(self.run.project_name) as client, _quietly():
            frame = client.fetch_float_series(self.run.name, SeriesQuery(metric), steps=StepRange(0, before_step - 1))
        return frame[metric].dropna().tolist() if metric in frame else []


def _as_logged(value: object) -> object:
    """A list is stored as JSON text."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def open_requested(request: Request) -> Opened:
    """It fills in the request's id."""
    if request.mode == "disabled" or is_disabled():
        request.id = request.id or generate_id()
        return Opened(Run(request.name or request.id))
    project = host().project(request.project and request.project[:MAX_SCOPE_NAME_LENGTH])
    options: dict[str, Any] = {
        "store": host().store(),
        "project_name": project,
        "experiment_name": request.group[:MAX_NAME_LENGTH] if request.group else None,
        "description": request.notes,
    }
    earlier = parent = None
    if request.resume_from:
        request.id, earlier, step = _moment("resume_from", request.resume_from, project)
        options["rewind_to_rl_step"] = step
    elif request.fork_from:
        _, parent, step = _moment("fork_from", request.fork_from, project)
        if step is not None:
            options.update(fork_from=parent.name, fork_at_rl_step=step)
    else:
        earlier = _run_to_resume(request, project)
    is_offline = _offline_folder() is not None
    # An offline folder cannot be searched for an id, so there the id is the name.
    name = earlier.name if earlier else request.id if request.id and is_offline else request.name or request.id
    request.id = request.id or generate_id()
    run = host().open(
        (name or request.id) if earlier else (name or request.id)[: MAX_RUN_NAME_LENGTH - 10],
        by="wandb",
        resume_strategy="allow" if earlier else "never",
        **options,
    )
    details = {"id": request.id, "name": request.name, "entity": request.entity, "job_type": request.job_type}
    run.log_attributes("wandb", {key: value for key, value in details.items() if value is not None or parent})
    control_of(run).secure()  # or a job that is killed early could not be found by its id
    attributes = dict(source.attributes) if (source := earlier or parent) else {}
    if request.resume_from or parent:  # the summary is of a history that this run does not have
        for path in [path for path in attributes if path.startswith("summary/")]:
            run.log_attributes(path, None)
            del attributes[path]
    return Opened(run, earlier is not None, "fork_from" in options, attributes)


def _run_to_resume(request: Request, project: str) -> _Earlier | None:
    resume = "auto" if request.resume is True else request.resume
    if resume and resume not in ("allow", "must", "never", "auto"):  # once the way to give the id
        request.id, resume = request.id or str(resume), "allow"
    if resume == "auto" and not request.id:
        return _unfinished_run(request, project)
    earlier = _find(request.id, project, is_needed=resume == "must") if resume and request.id else None
    if resume == "must" and earlier is None:
        raise Error(f'resume="must", but the project {project!r} has no run with the id {request.id!r}')
    if resume == "never" and earlier is not None:
        raise Error(f'resume="never", but the run {earlier.name!r} has the id {request.id!r}')
    return earlier


def _unfinished_run(request: Request, project: str) -> _Earlier | None:
    """For `resume="auto"`: the run that was last started from this folder, unless it finished."""
    note = Path(request.dir, "wandb", "metrana-resume.txt")
    last_id = note.read_text() if note.is_file() else ""
    if (earlier := last_id and _find(last_id, project)) and earlier.attributes.get("sys/status") != "finished":
        request.id = last_id
        return earlier
    request.id = generate_id()
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(request.id)
    return None


def _moment(argument: str, text: str, project: str) -> tuple[str, _Earlier, int | None]:
    """The id, the run and the step in `<id>?_step=<step>`. The step is None if the run cannot be cut there."""
    if not (match := _MOMENT.fullmatch(text)):
        raise Error(f"{argument} must be '<id>?_step=<step>', not {text!r}")
    if (earlier := _find(match[1], project, is_needed=True)) is None:
        raise Error(f"{argument}: the project {project!r} has no run with the id {match[1]!r}")
    if earlier.attributes and not earlier.attributes.get("wandb/other_steps"):
        with _client(project) as client:
            if client.get_rl_info(earlier.name).latest_rl_step is None:
                return match[1], earlier, int(match[2])
    outcome = "goes on from its end" if argument == "resume_from" else "is not copied: the new run starts empty"
    warn_caller(f"{argument}: not all of {earlier.name!r} is known to go by wandb.log's step, so it {outcome}.")
    return match[1], earlier, None


def _find(run_id: str, project: str, *, is_needed: bool = False) -> _Earlier | None:
    """The newest run with this id."""
    if (folder := _offline_folder()) is not None:
        return _Earlier(run_id, {}) if RunFiles.named(folder, run_id, project, "default").path.exists() else None
    from metrana.query import AttrFilter

    try:
        with _client(project) as client, _quietly():
            for name in client.fetch_runs(filter=AttrFilter("wandb/id") == run_id, max_runs=1)["name"]:
                return _Earlier(name, dict(client.list_run_attributes(name)))
    except (MetranaStoreError, QueryNotFoundError) as error:
        # A store that does not exist yet has no run. One that is away fails when the run is opened.
        if is_needed:
            raise Error(f"cannot look for the run with the id {run_id!r}: {error}") from error
    return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A query warns when it finds nothing, which is an answer here."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MetranaWarning)
        yield


def _offline_folder() -> Path | None:
    return StoreLocation.for_logging(host().store()).folder


def _client(project: str) -> "QueryClient":
    from metrana.query import QueryClient  # it loads pandas, which a new run has no need of

    return QueryClient(host().store(), project_name=project)
