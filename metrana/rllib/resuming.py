"""Which run an algorithm writes to, and what becomes of the steps that a checkpoint takes back."""

import inspect
import itertools
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray import train, tune

import metrana
from metrana.model.errors import MetranaRunAlreadyExistsError, MetranaValidationError
from metrana.store.location import StoreLocation
from metrana.store.lookup import RunState, find_run
from metrana.write.control import control_of


class Trial(NamedTuple):
    """Which of Tune's trials an algorithm is."""

    name: str
    id: str
    experiment: str | None

    @classmethod
    def being_constructed(cls, algorithm: Any) -> "Trial | None":
        """Call while the algorithm is being built, as Tune's trainable or by a function trainable."""
        # RLlib drops Tune's note of the trial from the config, so only the constructor's callers still have it.
        frame = inspect.currentframe()
        while frame is not None:
            arguments = frame.f_locals.get("kwargs") if "kwargs" in frame.f_code.co_varnames else None
            config = arguments.get("config") if isinstance(arguments, dict) else None
            if isinstance(config, dict) and (note := config.get("__trial_info__")):
                return cls(note.trial_name, note.trial_id, note.experiment_name)
            frame = frame.f_back
        context = getattr(tune, "get_context", train.get_context)()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # outside a trial, Ray warns and answers None
            if name := context.get_trial_name():
                return cls(name, context.get_trial_id(), context.get_experiment_name())
        # Tune gives a trial its storage. If that is here and the note was not found, the trial's folder has to do.
        storage = getattr(algorithm, "_storage", None)
        folder = getattr(storage, "trial_dir_name", None)
        return None if storage is None or folder is None else cls(folder, folder, storage.experiment_dir_name)

    def now_in(self, algorithm: Any) -> "Trial":
        """The trial to which Tune has since handed the algorithm, under `reuse_actors`, or else this one."""
        reused = algorithm.trial_id != "default"
        return self._replace(name=algorithm.trial_name, id=algorithm.trial_id) if reused else self


@dataclass(frozen=True)
class RunRequest:
    """An algorithm that is about to train on from `iteration`.

    Attributes:
        run: The user's own open run, if there is one.
        checkpoint: What `checkpoint_entry` put into the checkpoint that it loaded; empty if that had no entry, and
            None if it loaded none.
    """

    run: metrana.Run | None
    init_arguments: dict[str, Any]
    iteration: int
    checkpoint: dict[str, Any] | None
    trial: Trial | None

    @property
    def store(self) -> StoreLocation | None:
        """None if nothing is to be written."""
        if self.run is not None:
            return None if self.run.disabled else control_of(self.run).location
        return None if self.init_arguments.get("disabled") else StoreLocation.for_logging(self.init_arguments["store"])

    def open(self) -> metrana.Run:
        if self.store is None:
            return self.run or self._init()
        if self.run is not None:
            return self._join(self.run)
        asked = self.init_arguments.get("run_name")
        if self.trial is not None:
            return self._open_trial(self.trial, f"{asked}-{self.trial.name}" if asked else self.trial.name)
        if self.checkpoint and self.checkpoint["asked_name"] == asked:
            return self._resume(self.checkpoint["run_name"], keep_finished=True)
        if asked and self.init_arguments.get("resume_strategy") == "allow":
            return self._resume(asked, keep_finished=True)
        return self._init()

    def _open_trial(self, trial: Trial, name: str) -> metrana.Run:
        """A trial keeps its run even with another trial's checkpoint, and after a pause has marked it finished."""
        try:
            run = self._init(run_name=name, resume_strategy="never")
        except MetranaRunAlreadyExistsError:
            state = find_run(name=name, attributes=["tune/trial_id"], **self._scope)
            is_this_trial = state is not None and state.attributes["tune/trial_id"] == trial.id
            run = self._resume(name if is_this_trial else f"{name}-{trial.id}", keep_finished=self.checkpoint is None)
        run.log_attributes("tune", {"trial_id": trial.id})
        control_of(run).secure()
        return run

    def _resume(self, name: str, *, keep_finished: bool) -> metrana.Run:
        state = find_run(name=name, **self._scope)
        if state is None or not self._went_further(state):
            return self._init(run_name=name, resume_strategy="allow")
        if state.status != "finished" or not keep_finished:
            return self._init(run_name=name, resume_strategy="allow", rewind_to_rl_step=self.iteration)
        return self._branch(name)

    def _join(self, run: metrana.Run) -> metrana.Run:
        control = control_of(run)
        control.secure()
        state = find_run(control.location, uid=control.uid)
        if state is not None and self._went_further(state):
            if self.checkpoint is None:
                raise MetranaValidationError(
                    f"The run {run.name!r} already has RL steps up to {state.latest_rl_step}, and this algorithm "
                    f"starts at {self.iteration + 1}. Give it a new run, or restore it from that run's checkpoint."
                )
            if state.status == "finished":
                return self._branch(run.name)
            control.reopen(self.iteration)
        return run

    def _went_further(self, state: RunState) -> bool:
        return state.latest_rl_step is not None and state.latest_rl_step > self.iteration

    def _branch(self, name: str) -> metrana.Run:
        for number in itertools.count(1):
            try:
                run = self._init(run_name=f"{name}.resumed-{number}", resume_strategy="never")
            except MetranaRunAlreadyExistsError:
                continue
            run.log_attributes("resumed_from", {"run": name, "rl_step": self.iteration})
            break
        return run

    def _init(self, **overrides: Any) -> metrana.Run:
        arguments = {**self.init_arguments, **self._scope, **overrides}
        if self.trial is not None and arguments.get("experiment_name") is None:
            arguments["experiment_name"] = self.trial.experiment
        return metrana.init(**arguments)

    @property
    def _scope(self) -> dict[str, Any]:
        keys = ("project_name", "workspace_name")
        names = {key: getattr(self.run, key) if self.run else self.init_arguments.get(key, "default") for key in keys}
        return {"store": self.store, **names}


def checkpoint_entry(run_name: str, init_arguments: dict[str, Any]) -> dict[str, Any]:
    """Plain data, so that the checkpoint's state loads without this package, and in msgpack."""
    return {"run_name": run_name, "asked_name": init_arguments.get("run_name")}
