"""What a saved model remembers of its run, and what follows when the run has gone further."""

import warnings
from typing import Any

from metrana import Run
from metrana.model.errors import MetranaWarning
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording import RecordingOptions
from metrana.write.control import control_of

# Attributes of the model, so that `save` and `load` carry them.
RUN_NAME = "metrana_run_name"
_RL_STEP = "metrana_rl_step"


def note_rl_step(model: Any, rl_step: int) -> None:
    """That of the model's latest update."""
    setattr(model, _RL_STEP, rl_step)


def line_up_with_model(run: Run, model: Any, options: RecordingOptions, *, rewind: bool) -> bool:
    """Rewind the run if it has gone further than a loaded model and that is wanted, or else warn. True if rewound."""
    if run.disabled or getattr(model, RUN_NAME, None) != run.name:
        return False
    control, own = control_of(run), getattr(model, _RL_STEP, None)
    last = control.last_point(TOTAL_ENV_STEPS, options.total_labels)[0] or 0
    if rewind and own is not None and last > own:
        control.reopen(own)
        return True
    # A model that was saved in mid-rollout is one RL step behind, and has missed nothing unless the update followed.
    updates = getattr(model, "_n_updates", 0)
    missed_updates = options.total_labels is None and (control.last_value("train/n_updates") or 0) > updates
    if missed_updates or (own is not None and last > own + 1):
        saved = "earlier" if own is None else f"after RL step {own}"
        remedy = (
            f"rewind_to_rl_step= the step where train/n_updates is {updates}" if own is None else "rewind_to_model=True"
        )
        warnings.warn(
            f"The run {run.name!r} goes up to RL step {last}, but this model was saved {saved}. Its training is "
            f"recorded from RL step {last + 1}, so the curves will double back there. To move the steps in between "
            f"to a sibling run instead, give MetranaSB3Callback {remedy}.",
            MetranaWarning,
            stacklevel=2,
        )
    return False
