"""The object that `wandb.init` returns."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from metrana.model.series import WANDB_STEP
from metrana.write.control import control_of
from metrana.write.lifecycle.shutdown import status_after

from .._script_log import Origin, log_of
from .._script_runs import host, lock
from ._history import History, Metric
from ._mappings import Config, Summary
from ._opening import Opened, Request
from ._types import Artifact, Error, Histogram, Settings
from ._watching import watch_model

_SUMMARIES = ("min", "max", "mean", "first", "last", "none")


class Run:
    """A run with the calls of W&B's. `metrana_run` is the `metrana.Run` under it, which an adapter takes."""

    url = project_url = sweep_id = None
    offline = False

    def __init__(self, request: Request, opened: Opened, on_finish: Callable[["Run"], None]) -> None:
        self.metrana_run, self.id, self.resumed = opened.run, request.id, opened.resumed
        self.project, self.entity = opened.run.project_name, request.entity or opened.run.workspace_name
        self.group, self.job_type = request.group, request.job_type
        self.path, self.start_time = f"{self.entity}/{self.project}/{self.id}", time.time()
        self.settings = self._settings = Settings(mode=request.mode, run_id=self.id, run_name=self.name)
        self.sync_tensorboard = False
        self._request, self._log, self._is_finished = request, log_of(opened.run), False
        self._tags, self._notes = tuple(request.tags), request.notes
        self._on_finish, self._log.is_of_wandb = on_finish, True
        self._hooks: list[Any] = []
        self._earlier_error = id(sys.exc_info()[1])  # a second try is made while the first one's error is handled
        self._config = Config(self._log, opened.section("config"))
        self.summary = Summary(self._log, opened.section("summary"), opened.earlier_values)
        last_step = opened.run.get_last_step(WANDB_STEP) if opened.resumed or opened.is_fork else None
        self.starting_step = 0 if last_step is None else last_step + 1
        self._history = History(self._log, self.summary, self.starting_step, opened.resumed)
        if opened.resumed:
            self._log.begin_job()
        self._log.before_close(self._store_the_rest)

    @property
    def step(self) -> int:
        return self._history.step

    @property
    def disabled(self) -> bool:
        return self.metrana_run.disabled

    @property
    def dir(self) -> str:
        """A folder for the script's own files. They stay there, and are not copied to the store."""
        folder = Path(self._request.dir, "wandb", f"run-{self.id.replace(os.sep, '-')}", "files").absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    @property
    def config(self) -> Config:
        return self._config

    @config.setter
    def config(self, config: object) -> None:
        self._config.update(config)

    @property
    def name(self) -> str:
        return self.metrana_run.name

    @name.setter
    def name(self, name: str) -> None:
        self.warn("name", f"An open run cannot be renamed, so it stays {self.name!r}. The attribute wandb/name is set.")
        self._set_attribute("name", name)

    @property
    def notes(self) -> str | None:
        return self._notes

    @notes.setter
    def notes(self, notes: str) -> None:
        self._notes = notes
        self._set_attribute("notes", notes)

    @property
    def tags(self) -> tuple[str, ...]:
        return self._tags

    @tags.setter
    def tags(self, tags: Iterable[str]) -> None:
        with self._log.guard.watch("the run's tags"):
            earlier, self._tags = self._tags, tuple(map(str, tags))
            self.metrana_run.remove_tags([tag for tag in earlier if tag not in self._tags])
            self.metrana_run.add_tags(self._tags)

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None, **_: object) -> None:
        with lock():
            try:
                self._history.log(data, step, commit)
            except Exception as error:
                self._log.guard.report("a call of wandb.log", error)

    def define_metric(
        self,
        name: str,
        step_metric: str | Metric | None = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> Metric:
        best = "max" if goal == "maximize" else "min"
        kinds = [best if kind == "best" else kind for kind in (summary or "").lower().replace(" ", "").split(",")]
        if unknown := set(kinds) - {*_SUMMARIES, "", "copy"}:
            self.warn("summary", f"define_metric has no summary {min(unknown)!r}. It has {', '.join(_SUMMARIES)}.")
        with lock():
            return self._history.define(
                name,
                bool(overwrite),
                step_metric=step_metric.name if isinstance(step_metric, Metric) else step_metric,
                step_sync=step_sync,
                summary=tuple(kind for kind in kinds if kind in _SUMMARIES) or None,
            )

    def watch(
        self,
        models: Any,
        criterion: object = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Log histograms of torch modules' gradients or parameters."""
        with self._log.guard.watch("wandb.watch"):
            for number, model in enumerate(models if isinstance(models, list | tuple) else [models], idx or 0):
                self._hooks += watch_model(model, f"graph_{number}" if number else "", log, log_freq, self._log_watched)
        if log_graph:
            self.warn("graph", "A run cannot hold a model's graph, so nothing was kept of it.")

    def _log_watched(self, histograms: Mapping[str, Histogram]) -> None:
        """Into the current row; but a script that logs only through writers never leaves its first row."""
        with lock(), self._log.guard.watch("wandb.watch"):
            if self.step > self.starting_step or (step := self._log.writers_step) is None:
                self.log(histograms, commit=False)
            else:
                for name, histogram in histograms.items():
                    histogram.frozen().store(self._log, name, step, Origin("wandb"))

    def unwatch(self, models: object = None) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def alert(self, title: str, text: str, level: object = None, wait_duration: object = None) -> None:
        self.warn("alert", "wandb.alert tells nobody: it is only put on the run's timeline.")
        with self._log.guard.watch("wandb.alert"):
            self.metrana_run.log_event("alert", f"{title}: {text}")

    def save(self, glob_str: object = None, *_: object, **__: object) -> list[str]:
        if glob_str is not None:
            self.say_not_kept("wandb.save")
        return []

    def log_artifact(self, artifact_or_path: object, *_: object, **__: object) -> Artifact:
        self.say_not_kept("log_artifact")
        return artifact_or_path if isinstance(artifact_or_path, Artifact) else Artifact(str(artifact_or_path))

    link_artifact = upsert_artifact = finish_artifact = log_artifact

    def log_model(self, *_: object, **__: object) -> None:
        self.say_not_kept("log_model")

    link_model = log_model

    def log_code(self, *_: object, **__: object) -> None:
        self.say_not_kept("log_code")

    def use_artifact(self, artifact_or_name: object = None, *_: object, **keywords: object) -> NoReturn:
        wanted = artifact_or_name or keywords.get("name")
        raise Error(f"{wanted!r} cannot be fetched: metrana keeps no files or artifacts. Load it from a path instead.")

    restore = use_model = use_artifact

    def get_url(self) -> None:
        """There is no page to link to."""

    get_project_url = get_url

    def project_name(self) -> str:
        return self.project

    def mark_preempting(self) -> None:
        self.warn("preempting", "mark_preempting does nothing: no sweep will queue this run again.")

    def _label(self, *_: object, **__: object) -> None:
        """Trainers call this to tell W&B who they are."""

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        self._finish("failed" if exit_code else None)

    def say_not_kept(self, call: str) -> None:
        self.warn(call, f"{call}: nothing was kept, since a run holds no files. Keep them yourself.")

    def warn(self, cause: str, message: str) -> None:
        if not self.disabled:
            self._log.guard.warn(cause, message)

    def _set_attribute(self, name: str, value: object) -> None:
        with self._log.guard.watch(f"the run's {name}"):
            self.metrana_run.log_attributes(f"wandb/{name}", value)

    def _store_the_rest(self) -> None:
        with lock(), self._log.guard.watch("the last row and the summary"):
            self._history.commit()
            self.summary._store_logged()

    def _finish(self, status: str | None) -> None:
        with lock():
            if self._is_finished:
                return
            self._is_finished = True
            self.unwatch()
            self._on_finish(self)
            if not self.metrana_run.closed:
                self._store_the_rest()
                with self._log.guard.watch("the end of the run"):
                    if id(error := sys.exc_info()[1]) != self._earlier_error:
                        control_of(self.metrana_run).note_error(error)
                    host().close(self.metrana_run, status)

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._finish(status_after(error))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": []}

    def __repr__(self) -> str:
        return f"<wandb.Run {self.id!r} over {self.metrana_run!r}>"
