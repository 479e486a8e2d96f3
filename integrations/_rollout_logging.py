"""`Run.log_rollout` in two halves, for adapters that check a rollout at one time and store it at another."""

from typing import Any

from metrana import Run
from metrana.model.keep import Keep, as_keep
from metrana.write.control import control_of
from metrana.write.episodes.rollout_arguments import Rollout, checked_rollout
from metrana.write.episodes.rollouts import log_rollout


def as_rollout(rewards: Any, terminated: Any, truncated: Any = None, **options: Any) -> Rollout:
    """Takes the arguments of `Run.log_rollout`, and refuses what that would."""
    return checked_rollout(rewards, terminated, truncated, **{**(Run.log_rollout.__kwdefaults__ or {}), **options})


def store_rollout(run: Run, rollout: Rollout, keep: Keep | str | None) -> None:
    control = control_of(run)
    control.log_points(log_rollout, rollout, control.keep if keep is None else as_keep(keep))
