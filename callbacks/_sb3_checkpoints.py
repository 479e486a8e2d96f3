"""What a saved model remembers of its run, and what follows when the run has gone further than the model."""

import functools
import os
import warnings
import weakref
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from metrana import Run
from metrana.model.errors import MetranaWarning
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording import RecordingOptions
from metrana.recording.guard import Guard
from metrana.store.records.events import CHECKPOINT
from metrana.write.control import control_of

# Attributes of the model, so that `save` and `load` carry them.
RUN_NAME = "metrana_run_name"
_RL_STEP = "metrana_rl_step"

_trained_here: "weakref.WeakSet[Run]" = weakref.WeakSet()
_runs: "weakref.WeakKeyDictionary[BaseAlgorithm, weakref.ref[Run]]" = weakref.WeakKeyDictionary()
# The RL step of each model's rollout under way, and its count of updates as that began.
_rollouts: "weakref.WeakKeyDictionary[BaseAlgorithm, tuple[int, int]]" = weakref.WeakKeyDictionary()


def note_rl_step(model: BaseAlgorithm, rl_step: int, *, trains_on: bool = False) -> None:
    """Note the RL step of the model's latest update. With `trains_on`, its next update belongs to the next RL step."""
    setattr(model, _RL_STEP, rl_step)
    if trains_on:
        _rollouts[model] = rl_step + 1, model._n_updates
    else:
        _rollouts.pop(model, None)


def watch_saves(model: BaseAlgorithm, run: Run) -> None:
    """Have each `save` of this model logged as an event, for as long as the run is open."""
    _wrap_save()
    _runs[model] = weakref.ref(run)


@functools.cache
def _wrap_save() -> None:
    """On the class, since `save` would pickle a method that was set on the model."""
    save, guard = BaseAlgorithm.save, Guard(False)

    @functools.wraps(save)
    def save_and_log(self: BaseAlgorithm, path: Any, *arguments: Any, **keywords: Any) -> None:
        # A callback that is listed before ours hears of an update first, and may save it.
        if self in _rollouts and self._n_updates > _rollouts[self][1]:
            note_rl_step(self, _rollouts[self][0])
        save(self, path, *arguments, **keywords)
        with guard.watch("the checkpoint"):
            if self in _runs and (run := _runs[self]()) is not None and not run.closed:
                text = path if isinstance(path, str | os.PathLike) else None
                run.log_event(CHECKPOINT, text, getattr(self, _RL_STEP, None))

    BaseAlgorithm.save = save_and_log


def line_up_with_model(run: Run, model: BaseAlgorithm, options: RecordingOptions, *, rewind: bool | None) -> bool:
    """Rewind a run that has gone further than the model, so that no curve doubles back. True if it was rewound.

    A rewind moves the later steps of every model in the run. So where `env_prefix` says that the run is shared,
    `rewind=None` only warns.
    """
    follows_another_model = run in _trained_here
    _trained_here.add(run)
    if run.disabled or rewind is False:
        return False
    control, updates = control_of(run), model._n_updates
    last = control.last_point(TOTAL_ENV_STEPS, options.total_labels)[0] or 0
    if getattr(model, RUN_NAME, None) == run.name:
        saved_at = getattr(model, _RL_STEP, None)  # a model that version 0.1 saved lacks it
        missed_updates = options.total_labels is None and (control.last_value("train/n_updates") or 0) > updates
        # A model that was saved in mid-rollout is one RL step behind, and has missed nothing unless an update followed.
        is_behind = missed_updates or (saved_at is not None and last > saved_at + (not rewind))
    else:  # a job that starts again, having died before its first checkpoint
        saved_at, is_behind = 0, last > 0 and _is_untrained(model) and (rewind or not follows_another_model)
    if not is_behind:
        return False
    if saved_at is not None and (rewind or options.env_prefix is None):
        control.reopen(saved_at)
        return True
    remedy = "rewind_to_model=True"
    if saved_at is None:
        remedy = f"rewind_to_rl_step= the step where train/n_updates is {updates}"
    warnings.warn(
        f"The run {run.name!r} goes up to RL step {last}, further than this model has trained. Its training is "
        f"recorded from RL step {last + 1}, so the curves will double back there. To move the later steps of all the "
        f"run's models to a sibling run instead, give MetranaSB3Callback {remedy}.",
        MetranaWarning,
        stacklevel=2,
    )
    return False


def _is_untrained(model: BaseAlgorithm) -> bool:
    """`set_parameters` restores no counter, but it does restore the optimizers' state."""
    parameters = model.get_parameters()
    has_optimized = any(state.get("state") for name, state in parameters.items() if name.endswith("optimizer"))
    return model.num_timesteps == model._n_updates == 0 and not has_optimized
