"""Following an algorithm through its iterations, in the process that holds it."""

import atexit
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from metrana.model.errors import MetranaStoreError, MetranaValidationError, RefusedError
from metrana.model.rllib_results import without_placeholders
from metrana.recording import Guard, Recorder, flatten_results
from metrana.recording.guard import RecordingError
from metrana.rllib.groups import RunnerGroup, collect, samples_ahead
from metrana.rllib.link import OpenRun, RunLink
from metrana.rllib.normalisers import filter_state
from metrana.rllib.patching import watch, wrap
from metrana.rllib.resuming import RunRequest, Trial, checkpoint_entry
from metrana.rllib.runner import Briefing, RunnerFaults, brief_runner, commit_runner
from metrana.rllib.settings import Settings
from metrana.store.records.events import CHECKPOINT
from metrana.write.control import control_of
from metrana.write.lifecycle.shutdown import status_after

_ATTRIBUTE = "_metrana_log"  # of the algorithm
_STATE_KEY = "metrana"  # in its checkpoints
# How long to wait for the runners' commits. Less would return with steps unstored; more lets a stuck runner hold us up.
_ITERATION_WAIT_SECS = 30.0
_FINAL_WAIT_SECS = 120.0
# The current stack's count of all training steps, and that of Ray before 2.10.
_TOTALS = ("num_env_steps_sampled_lifetime", "num_env_steps_sampled")

_live: "weakref.WeakSet[AlgorithmLog]" = weakref.WeakSet()


class AlgorithmLog:
    """Opens the run when training begins, keeps the runners briefed, and stores the results.

    RLlib has no callback for the start of an iteration, for `stop()` or for `from_checkpoint`, and before Ray 2.10 none
    for checkpoints at all. So this wraps those methods, on the one algorithm object.
    """

    def __init__(self, algorithm: Any, settings: Settings) -> None:
        self.evaluated = False
        self._algorithm = algorithm
        self._config = algorithm.config
        self._settings = settings
        self._guard = Guard(settings.options.strict)
        self._open: OpenRun | None = None
        self._recorder: Recorder | None = None
        self._trial = Trial.being_constructed(algorithm)
        self._loaded: dict[str, Any] | None = None  # the entry of a checkpoint that training has not yet resumed from
        self._rl_step = 0  # the highest that the runners were given
        self._stepping = self._saving = False
        self._failure: str | None = None  # the status after the latest iteration, if that raised
        self._replies: list[Any] = []

    @classmethod
    def attach(cls, algorithm: Any, settings: Settings) -> "AlgorithmLog":
        log: AlgorithmLog | None = getattr(algorithm, _ATTRIBUTE, None)
        if log is not None:
            if log._config is algorithm.config:
                raise MetranaValidationError("The config has MetranaCallback twice. One records everything.")
            log._config, log._settings = algorithm.config, settings  # set up anew, as by a `reset_config`
            log._watch_runners()
            return log
        log = cls(algorithm, settings)
        setattr(algorithm, _ATTRIBUTE, log)
        wrap(algorithm, "step", log._step)
        wrap(algorithm, "log_result", log._log_result)
        wrap(algorithm, "cleanup", log._cleanup)
        for method in ("save", "save_to_path"):
            if hasattr(algorithm, method):
                wrap(algorithm, method, log._save)
        log._watch_runners()
        current_stack = getattr(algorithm.config, "enable_env_runner_and_connector_v2", False)
        watch(algorithm, "get_state" if current_stack else "__getstate__", log._add_to_state)
        wrap(algorithm, "set_state" if current_stack else "__setstate__", log._set_state)
        return log

    def start_evaluation(self) -> None:
        if not self._stepping and self._loaded is None:
            self._prepare_run()
        self._brief(self._evaluators(), evaluation=True)

    def end_evaluation(self, results: dict[str, Any]) -> None:
        self.evaluated = True
        if RunnerGroup.of(self._algorithm, evaluation=True) is None:
            self._brief(self._evaluators(), evaluation=False)  # the local training runner had stood in
        if not self._stepping and self._loaded is None and self._recorder is not None:
            results = results.get("evaluation", results)  # Ray 2.7 nests them
            numbers = result_numbers({"evaluation": results}, evaluated=True)
            self._recorder.log_results(numbers, self._rl_step)
            self._commit_all()

    def finish(self) -> None:
        """Take the run from the runners, once they have committed, and close it."""
        if self._open is not None:
            try:
                self._recall_runners()
            finally:
                _live.discard(self)
                opened, self._open, self._recorder = self._open, None, None
                with self._guard.watch("the end of the run"):
                    opened.close(self._failure or status_after(sys.exc_info()[1]))

    def _step(self, step: Callable[[], Any]) -> Any:
        self._prepare_run()
        self._stepping, self.evaluated = True, False
        self._note_failure(None)
        self._rl_step = self._algorithm.iteration + 1
        try:
            self._brief(RunnerGroup.of(self._algorithm, evaluation=False), evaluation=False)
            if getattr(self._algorithm.config, "enable_async_evaluation", None) is True:
                self.start_evaluation()  # Ray 2.7 makes no callback at the start of this kind
            return step()
        except BaseException as error:
            self._note_failure(error)
            raise
        finally:
            self._stepping = False

    def _log_result(self, log_result: Callable[[Any], None], result: dict[str, Any]) -> None:
        try:
            log_result(result)  # first, since any callback may add to the result
        finally:
            if self._recorder is not None:
                with self._guard.watch("the results"):
                    numbers = result_numbers(result, evaluated=self.evaluated)
                    self._recorder.log_results(numbers, self._rl_step)
                    if (total := total_env_steps(numbers)) is not None:
                        self._recorder.log_total_env_steps(total, self._rl_step)
                with self._guard.watch("the normaliser's state"):
                    group = RunnerGroup.of(self._algorithm, evaluation=False)
                    self._recorder.log_results(filter_state(self._algorithm, group and group.local), self._rl_step)
                self._commit_all()

    def _save(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        is_nested, self._saving = self._saving, True  # `save` calls `save_to_path`, with a temporary folder
        try:
            result = save(*arguments, **keywords)
        finally:
            self._saving = is_nested
        if self._open is not None and self._loaded is None and not is_nested:
            with self._guard.watch("the checkpoint"):
                path = getattr(getattr(result, "checkpoint", None), "path", result)
                self._open.run.log_event(CHECKPOINT, path if isinstance(path, str) else None, self._rl_step)
        return result

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        try:
            self.finish()
        finally:
            cleanup()

    def _watch_runners(self) -> None:
        for evaluation in (False, True):
            if group := RunnerGroup.of(self._algorithm, evaluation=evaluation):
                group.on_revival(partial(self._brief, group, evaluation=evaluation))

    def _add_to_state(self, state: dict[str, Any]) -> None:
        if self._open is not None:
            state[_STATE_KEY] = checkpoint_entry(self._open.run.name, self._settings.init_arguments)
        elif self._loaded:
            state[_STATE_KEY] = self._loaded

    def _set_state(self, set_state: Callable[[Any], None], state: dict[str, Any]) -> None:
        set_state(state)
        goes_on_as_before = self._open is not None and self._algorithm.iteration == self._rl_step
        if "training_iteration" in state and not self._stepping:
            self._loaded = None if goes_on_as_before else state.get(_STATE_KEY, {})

    def _prepare_run(self) -> None:
        """Open the run, or rewind it if the algorithm has gone back."""
        settings, iteration = self._settings, self._algorithm.iteration
        trial = self._trial and self._trial.now_in(self._algorithm)
        if trial != self._trial:  # Tune has given its actor to another trial
            self.finish()
            self._trial = trial
        if self._open is None:
            settings = settings.with_password()
            try:
                request = RunRequest(settings.run, settings.init_arguments, iteration, self._loaded, trial)
                self._open = OpenRun(request, settings.home_node)
            except MetranaStoreError as error:
                # Either is a mistake in the set-up, which will not pass. Going on would train unrecorded.
                if not iteration or isinstance(error, RefusedError):
                    raise
                if settings.lacks_password and "password" in str(error):
                    raise MetranaStoreError(
                        f"{error} A checkpoint does not hold the store's password: set PGPASSWORD, or METRANA_URL to "
                        "the store's whole URL."
                    ) from error
                self._guard.report("this iteration", error)
                return
            self._start_recording(self._open)
            _live.add(self)
            # Exit handlers run last to first. Registering again puts this one before Ray's, which ends the runners.
            atexit.unregister(_recall_all_runners)
            atexit.register(_recall_all_runners)
        elif self._loaded is not None and iteration < self._rl_step:
            self._recall_runners()
            with self._guard.watch("the rewind to the checkpoint"):
                self._open.rewind(iteration)
            self._start_recording(self._open)
        self._loaded = None

    def _start_recording(self, opened: OpenRun) -> None:
        self._rl_step = self._algorithm.iteration
        self._recorder = Recorder(opened.run, self._settings.options, guard=self._guard)
        with self._guard.watch("the config"):
            opened.run.log_config(self._algorithm.config.to_dict())
            if users_config := self._settings.init_arguments.get("config"):
                opened.run.log_config(users_config)

    def _evaluators(self) -> RunnerGroup | None:
        return next(iter(self._groups()), None)

    def _groups(self) -> list[RunnerGroup]:
        return [group for flag in (True, False) if (group := RunnerGroup.of(self._algorithm, evaluation=flag))]

    def _brief(self, group: RunnerGroup | None, *, evaluation: bool) -> None:
        if group is None:
            return
        with self._guard.watch("the runners' steps"):
            link: RunLink | None = None
            if self._open is not None and self._loaded is None:
                link = self._open.link(for_remote_runners=bool(group.healthy))
            brief = partial(brief_runner, Briefing(link, self._rl_step, evaluation))
            brief(group.local)
            # Where the local training runner stands in for evaluation, the remote ones go on training.
            if not evaluation or RunnerGroup.of(self._algorithm, evaluation=True) is not None:
                group.send(brief)

    def _recall_runners(self) -> None:
        with self._guard.watch("the runners' last steps"):
            recall = partial(brief_runner, Briefing(None))
            for group in self._groups():
                recall(group.local)
                group.send(recall)
        self._commit_all(final=True)

    def _commit_all(self, *, final: bool = False) -> None:
        """Have everything committed, and show the runners' faults. Only at the end does this wait behind sampling."""
        all_faults: list[RunnerFaults] = []
        with self._guard.watch("the runners' steps"):
            groups = self._groups()
            all_faults, self._replies = collect(self._replies, 0)
            busy = bool(self._replies) or samples_ahead(self._algorithm)  # a stuck runner is waited for only once
            for group in groups:
                self._replies += group.send(commit_runner)
            all_faults += [commit_runner(group.local) for group in groups]
            if self._open is not None:
                control_of(self._open.run).secure()
            wait_secs = _FINAL_WAIT_SECS if final else 0 if busy else _ITERATION_WAIT_SECS
            arrived, self._replies = collect(self._replies, wait_secs)
            all_faults += arrived
        for faults in all_faults:
            for cause, message in faults.warnings.items():
                self._guard.warn(cause, message)
        if error := next((faults.error for faults in all_faults if faults.error), None):
            self._note_failure(RecordingError(error))
            raise RecordingError(error)

    def _note_failure(self, error: BaseException | None) -> None:
        failure = None if error is None else status_after(error)
        if self._open is not None and failure != self._failure:
            self._open.set_status(failure or "running")
        self._failure = failure


def _recall_all_runners() -> None:
    """At exit, have the runners commit. The runs then close as any run does."""
    for log in list(_live):
        log._recall_runners()


def result_numbers(result: Mapping[str, Any], *, evaluated: bool) -> dict[str, float]:
    """The numbers in a result, without its config. RLlib repeats an old evaluation in iterations that had none."""
    left_out = ("config",) if evaluated else ("config", "evaluation")
    return without_placeholders(flatten_results({key: value for key, value in result.items() if key not in left_out}))


def total_env_steps(numbers: Mapping[str, float]) -> int | None:
    return next((int(numbers[name]) for name in _TOTALS if name in numbers), None)
