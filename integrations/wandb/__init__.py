"""The calls of W&B's `wandb` module, logging to a store of your own: `from metrana.integrations import wandb`."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import Any, NoReturn

from metrana.write import run as metrana_run

from .._script_runs import lock
from .._tensorboard_mirror import mirror_installed_classes
from ._mappings import Config, Summary, config_entries
from ._opening import Request, open_requested
from ._run import Run
from ._submodules import install_submodules, not_kept, termlog
from ._types import Artifact, Error, Histogram, Html, Image, Settings, Table, Video

__all__ = [
    "Artifact",
    "Config",
    "Error",
    "Histogram",
    "Html",
    "Image",
    "Run",
    "Settings",
    "Table",
    "Video",
    "config",
    "define_metric",
    "finish",
    "init",
    "log",
    "login",
    "run",
    "summary",
    "watch",
]
__version__ = "0.32.0"  # the release of W&B's library that this follows, which trainers check

# For each argument of `init`, the setting and the variable that stand in for it, where they differ from its name.
_SETTINGS = {"id": "run_id", "name": "run_name", "group": "run_group", "job_type": "run_job_type"}
_SETTINGS |= {"notes": "run_notes", "tags": "run_tags", "dir": "root_dir"}
_VARIABLES = {"id": "RUN_ID", "group": "RUN_GROUP"}


class _BeforeInit:
    """`config` and `summary` while there is no run."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__getitem__(name)

    def __getitem__(self, *_: object) -> NoReturn:
        raise Error("You must call wandb.init() before using wandb.config or wandb.summary")

    __setitem__ = __setattr__ = __getitem__


run: Run | None = None
config: Config | Any = _BeforeInit()
summary: Summary | Any = _BeforeInit()
_active: list[Run] = []  # the latest last
_is_tensorboard_patched = False


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    id: str | None = None,
    name: str | None = None,
    *,
    config: object = None,
    config_exclude_keys: Collection[str] | None = None,
    config_include_keys: Collection[str] | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Run:
    """Open a run in `$METRANA_URL`, else in `./metrana.db`. It takes every argument of W&B's `init`."""
    arguments.update(entity=entity, project=project, dir=dir, id=id, name=name)
    chosen = settings if isinstance(settings, Mapping) else vars(settings or Settings())

    def option(key: str) -> Any:
        variable = os.environ.get(f"WANDB_{_VARIABLES.get(key, key.upper())}") or None
        return next(
            (one for one in (arguments.get(key), chosen.get(_SETTINGS.get(key, key))) if one is not None), variable
        )

    with lock():
        for closed in [one for one in _active if one.metrana_run.closed]:
            closed.finish()
        reinit = option("reinit")
        if reinit in (True, "true", "finish_previous") or (reinit in (None, "default") and "ipykernel" in sys.modules):
            for previous in _active[::-1]:
                previous.finish()
        elif _active and reinit != "create_new":
            return _active[-1]
        request = _request({one.name: option(one.name) for one in fields(Request)})
        opened = Run(request, open_requested(request), _forget)
        _active.append(opened)
        if reinit != "create_new":
            _make_current(opened)
        opened.tags = request.tags
        with opened._log.guard.watch("the config"):
            entries = config_entries(config).items()
            wanted = config_include_keys or [key for key, _ in entries if key not in (config_exclude_keys or ())]
            opened.config.update({key: value for key, value in entries if key in wanted})
        opened.sync_tensorboard = bool(arguments.get("tensorboard") or option("sync_tensorboard"))
        if opened.sync_tensorboard and not opened.disabled:
            with opened._log.guard.watch("what the script's writers log"):
                mirror_installed_classes(_syncing_run)
        for key in filter(arguments.get, ("save_code", "monitor_gym")):
            opened.say_not_kept(f"wandb.init({key}=True)")
        return opened


def _request(options: dict[str, Any]) -> Request:
    tags, resume = options.pop("tags") or (), options.pop("resume")
    texts: dict[str, Any] = {key: str(value) for key, value in options.items() if value is not None}
    return Request(**texts, resume=resume, tags=tags.split(",") if isinstance(tags, str) else list(map(str, tags)))


def _make_current(new: Run | None) -> None:
    global run, config, summary
    run = new
    config, summary = (_BeforeInit(), _BeforeInit()) if new is None else (new.config, new.summary)


def _forget(finished: Run) -> None:
    _active[:] = [one for one in _active if one is not finished]
    if run is finished:
        _make_current(None)


def _syncing_run() -> metrana_run.Run | None:
    syncing = (one for one in reversed(_active) if one.sync_tensorboard or _is_tensorboard_patched)
    return next((one.metrana_run for one in syncing if not one.metrana_run.closed), None)


def _patch_tensorboard(*_: object, **__: object) -> None:
    global _is_tensorboard_patched
    _is_tensorboard_patched = True
    mirror_installed_classes(_syncing_run)


def _unpatch_tensorboard() -> None:
    global _is_tensorboard_patched
    _is_tensorboard_patched = False


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run, if there is one: as failed, if `exit_code` is not 0."""
    if run is not None:
        run.finish(exit_code)


def login(*_: object, **__: object) -> bool:
    """There is nothing to log in to, so it succeeds. A key is neither read nor kept."""
    return True


def teardown(exit_code: int | None = None) -> None:
    for active in _active[::-1]:
        active.finish(exit_code)


def _on_current_run(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(Run, name))
    def function(*arguments: object, **keywords: object) -> Any:
        if run is None:
            raise Error(f"You must call wandb.init() before wandb.{name}()")
        return getattr(run, name)(*arguments, **keywords)

    return function


def _needs_the_service(name: str) -> Callable[..., NoReturn]:
    def function(*_: object, **__: object) -> NoReturn:
        raise Error(f"wandb.{name} needs W&B's service. metrana keeps no files or sweeps; read runs with QueryClient.")

    return function


log, define_metric, watch, unwatch = map(_on_current_run, ("log", "define_metric", "watch", "unwatch"))
save, alert, mark_preempting = map(_on_current_run, ("save", "alert", "mark_preempting"))
log_artifact, log_model, link_model = map(_on_current_run, ("log_artifact", "log_model", "link_model"))
Api, sweep, agent, controller = map(_needs_the_service, ("Api", "sweep", "agent", "controller"))
restore, use_artifact, use_model = map(_needs_the_service, ("restore", "use_artifact", "use_model"))
Audio, Graph, Molecule, Object3D, Plotly = map(not_kept, ("Audio", "Graph", "Molecule", "Object3D", "Plotly"))
Classes, EvalTable, JoinedTable, plot_table = map(not_kept, ("Classes", "EvalTable", "JoinedTable", "plot_table"))
CommError = UsageError = Error
join, setup, require, termwarn, termerror = finish, login, login, termlog, termlog
AlertLevel = SimpleNamespace(INFO="INFO", WARN="WARN", ERROR="ERROR")
api = SimpleNamespace(api_key="unused")  # scripts log in only if this is unset

install_submodules(sys.modules[__name__], _patch_tensorboard, _unpatch_tensorboard)
