"""Following the iteration of the rsl_rl runner that steps an environment.

A runner tells its environment nothing, and most versions have no callbacks. Versions also differ in the iteration at
which they resume. But each keeps its iteration in the variable `it` of `learn`, which is among the callers of `step`.
"""

import inspect
import os
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from metrana import Run

_MOST_FRAMES = 16  # between `learn` and the wrapper: more allow deeper wrappers, and slow each step with no runner


class Iteration(NamedTuple):
    number: int
    checkpoint: int  # the latest iteration that the model has learned from; -1 for none
    steps: int | None  # of its rollout
    runner: Any


def runner_iteration() -> Iteration | None:
    """The iteration in progress, if a runner is among the callers."""
    frame = inspect.currentframe()
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if frame.f_code.co_name == "learn":
            variables = frame.f_locals
            runner, number = variables.get("self", object()), variables.get("it")
            if hasattr(runner, "current_learning_iteration") and isinstance(number, int):
                checkpoint = runner.current_learning_iteration if number else -1
                return Iteration(number, checkpoint, getattr(runner, "cfg", {}).get("num_steps_per_env"), runner)
        frame = frame.f_back
    return None


def rank() -> int | None:
    """This process's rank as rsl_rl reads it, or None if it trains alone."""
    return int(os.getenv("RANK", "0")) if int(os.getenv("WORLD_SIZE", "1")) > 1 else None


@dataclass
class Progress:
    """How far some environments of one `Run` object have been trained, by whichever wrappers and runners."""

    iteration: int | None = None  # the latest
    offset: int = 0  # the RL step of iteration 0: not 0 for a further training in the same run, such as a distillation


_PROGRESS: "weakref.WeakKeyDictionary[Run, dict[str, Progress]]" = weakref.WeakKeyDictionary()


def progress_of(run: Run, env_prefix: str) -> Progress:
    return _PROGRESS.setdefault(run, {}).setdefault(env_prefix, Progress())
