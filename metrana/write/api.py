"""`init`, and the module functions that act on the latest run."""

import functools
import inspect
import os
import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from metrana.model.errors import MetranaNotInitializedError, MetranaRunAlreadyExistsError
from metrana.model.keep import Keep, as_keep
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH, MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.model.text import without_passwords
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.offline.files import RunFiles
from metrana.write.calls import validation
from metrana.write.calls.attribute_calls import change_tags
from metrana.write.calls.flattening import check_tags, flatten_config
from metrana.write.calls.validation import check_name
from metrana.write.control import control_of
from metrana.write.lifecycle.opening import Recording, Rewind, RunRequest, check_fork, check_rewind_step, open_run
from metrana.write.provenance import Provenance, check_level
from metrana.write.run import Run

_P = ParamSpec("_P")
_T = TypeVar("_T")

_OFF = ("0", "false", "no", "off")

_opened: list[Run] = []  # the latest last
opening_listeners: list[Callable[[Run], None]] = []  # by which `metrana run` learns of a script's runs


def init(
    run_name: str | None = None,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
    experiment_name: str | None = None,
    resume_strategy: str = "never",
    tags: str | Iterable[str] | None = None,
    description: str | None = None,
    config: object = None,
    rewind_to_rl_step: int | None = None,
    disabled: bool = False,
    keep: Keep | str | None = None,
    provenance: bool | str | None = None,
    system_metrics: bool = True,
    fork_from: str | None = None,
    fork_at_rl_step: int | None = None,
) -> Run:
    """Open a run. The module's logging functions then act on it, until it is closed or another is opened.

    Args:
        run_name: By default one is made from the time.
        store: A SQLite path or a Postgres URL, created if need be. The default is `$METRANA_URL`, else `./metrana.db`.
            With `$METRANA_OFFLINE` set, the run goes to that folder instead.
        project_name: The project that holds the run.
        workspace_name: The workspace that holds the project.
        experiment_name: A name for runs that belong together, such as the seeds of one setting.
        resume_strategy: `"allow"` continues or joins an existing run of that name; `"never"` refuses to.
        tags: One tag or several.
        description: Any text about the run.
        config: Stored as run attributes under `config/`.
        rewind_to_rl_step: Resume from a checkpoint. What was logged after this RL step moves to the sibling run
            `<name>.rewound-<n>`. -1 keeps no point. The ranks of one job may each pass it, and share one rewind. It
            implies `resume_strategy="allow"`.
        disabled: Make every call do nothing, as `$METRANA_DISABLED` does.
        keep: Which episodes keep their traces: `"all"`, or a `Keep`. By default all of the first 100 MB, and then about
            one episode in a hundred.
        provenance: Whether to record the commit, the command line, the host and the like under `sys/`. `"diff"` adds
            the uncommitted changes. The default is `$METRANA_PROVENANCE`, else True.
        system_metrics: Whether to log the job's use of CPU, memory, disk and GPUs every 30 seconds, under `system/`.
            `METRANA_SYSTEM_METRICS=0` turns that off too.
        fork_from: The name of another run of the project. The new run begins as a copy of its history, which stays as
            it is. With `resume_strategy="allow"`, a fork that exists already is resumed.
        fork_at_rl_step: The last RL step that the fork takes. By default it takes all.

    Returns:
        The run. Close it, or use it in a `with` block; the end of the process closes it too.

    Raises:
        MetranaRunAlreadyExistsError: if the name is taken and the run is not to be resumed.
        MetranaStoreError: if the store cannot be opened.

    Examples:
        >>> with metrana.init("ppo-1", config={"lr": 3e-4}) as run:
        ...     run.log("loss", 0.5)
        >>> QueryClient().list_run_attributes("ppo-1")["config/lr"]
        0.0003
    """
    if run_name is None:
        run_name = f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    if disabled or is_disabled():
        return _remember(Run(run_name))
    if not isinstance(resume_strategy, str) or resume_strategy not in ("never", "allow"):
        raise validation.refuse("resume_strategy", "'never' or 'allow'", resume_strategy)
    if not isinstance(system_metrics, bool):
        raise validation.refuse("system_metrics", "True or False", system_metrics)
    request = RunRequest(
        check_name("run_name", run_name, MAX_RUN_NAME_LENGTH),
        check_name("project_name", project_name, MAX_SCOPE_NAME_LENGTH),
        check_name("workspace_name", workspace_name, MAX_SCOPE_NAME_LENGTH),
        None if experiment_name is None else check_name("experiment_name", experiment_name),
        None
        if description is None
        else without_passwords(validation.check_text("description", description, MAX_ATTRIBUTE_LENGTH)),
        resume_strategy == "allow" or rewind_to_rl_step is not None,
        None if rewind_to_rl_step is None else Rewind(check_rewind_step(rewind_to_rl_step), may_share=True),
        Recording(as_keep(keep), system_metrics and os.environ.get("METRANA_SYSTEM_METRICS", "").lower() not in _OFF),
        check_fork(run_name, fork_from, fork_at_rl_step),
    )
    attributes = {} if config is None else flatten_config(config)
    checked_tags = [] if tags is None else check_tags(tags)
    location, level = StoreLocation.for_logging(store), check_level(provenance)
    try:
        writer = open_run(location, request)
    except MetranaRunAlreadyExistsError:
        raise MetranaRunAlreadyExistsError(_name_taken_message(request, store, location.folder)) from None
    run = Run(request.name, writer.handle, writer)
    if level:
        control_of(run).at_first_points = Provenance(writer, with_diff=level == "diff").add_late_imports
    if attributes or checked_tags:
        control_of(run).set_run_attributes(attributes)
        writer.log(change_tags, checked_tags, True)
        writer.secure()
    return _remember(run)


def close(status: str | None = None) -> None:
    """Close the latest open run, if there is one, as `Run.close` does.

    Args:
        status: `"finished"`, which is the default, `"failed"` or `"interrupted"`.

    Examples:
        >>> run = metrana.init("ppo-1")
        >>> metrana.close()
        >>> run.closed
        True
    """
    if run := _latest():
        run.close(status)


def is_disabled() -> bool:
    return os.environ.get("METRANA_DISABLED", "").strip().lower() not in ("", "0", "false", "no")


def open_runs() -> list[Run]:
    """Those that `init` opened in this process, the latest last."""
    return [run for run in _opened if not run.closed]


def _name_taken_message(request: RunRequest, store: StoreLike, folder: Path | None) -> str:
    """The message for a name that is taken, which mostly means that a script or a notebook's cell was run again."""
    name, scope = request.name, {"project_name": request.project, "workspace_name": request.workspace}
    arguments = "".join(f", {key}={value!r}" for key, value in scope.items() if value != "default")
    delete = f"metrana.delete_run({name!r}{'' if store is None else ', store=...'}{arguments})"
    if folder is not None:
        delete = f"shutil.rmtree({str(RunFiles.named(folder, name, request.project, request.workspace).path)!r})"
    is_open = any(run.name == name and not run.closed for run in _opened)
    return (
        f"the run {name!r} already exists in project {request.project!r}"
        f"{', and is still open in this process: did a cell run twice?' if is_open else '.'} "
        "To start a new run, choose another run_name, or pass none. "
        'To continue this one, pass resume_strategy="allow". '
        f"To discard it and start over, first call {'metrana.close() and ' if is_open else ''}{delete}."
    )


def _remember(run: Run) -> Run:
    _opened[:] = [*(other for other in _opened if not other.closed), run]
    for listener in opening_listeners:
        listener(run)
    return run


def _latest() -> Run | None:
    for run in reversed(_opened):
        if not run.closed:
            return run
    return None


def _on_latest_run(method: Callable[Concatenate[Run, _P], _T]) -> Callable[_P, _T]:
    @functools.wraps(method)
    def function(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        if (run := _latest()) is None:
            raise MetranaNotInitializedError(f"metrana.{method.__name__} needs an open run: call metrana.init() first")
        return method(run, *arguments, **keywords)

    signature = inspect.signature(method)
    function.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
    function.__module__, function.__qualname__ = __name__, method.__name__
    return function


log = _on_latest_run(Run.log)
log_histogram = _on_latest_run(Run.log_histogram)
log_rl_episode = _on_latest_run(Run.log_rl_episode)
log_rl_environment_step = _on_latest_run(Run.log_rl_environment_step)
log_rollout = _on_latest_run(Run.log_rollout)
log_text = _on_latest_run(Run.log_text)
log_video = _on_latest_run(Run.log_video)
open_video = _on_latest_run(Run.open_video)
log_env_attributes = _on_latest_run(Run.log_env_attributes)
log_config = _on_latest_run(Run.log_config)
log_attributes = _on_latest_run(Run.log_attributes)
add_tags = _on_latest_run(Run.add_tags)
remove_tags = _on_latest_run(Run.remove_tags)
get_last_step = _on_latest_run(Run.get_last_step)
get_env_last_rl_step_and_episode = _on_latest_run(Run.get_env_last_rl_step_and_episode)
flush = _on_latest_run(Run.flush)
