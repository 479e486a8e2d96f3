"""What a training of the benchmark declares before it is run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trial:
    """One seed of a case. The seeds of a case share a store and an experiment, so they are each other's peers."""

    store: str
    seed: int

    @property
    def run_name(self) -> str:
        return f"seed-{self.seed}"

    def run_arguments(self, **config: object) -> dict[str, Any]:
        """For `metrana.init` or an adapter. Give the config that a user would log, and never the fault's name."""
        return {
            "run_name": self.run_name,
            "store": self.store,
            "experiment_name": "training",
            "config": {"seed": self.seed, **config},
        }


@dataclass(frozen=True)
class Case:
    """A training, healthy or with one bug.

    Attributes:
        trainer, task, name: Together they identify the case.
        train: Trains and logs one seed, and returns how well the task was truly done at each RL step, or in each
            episode. Higher is better. Where the fault bends the reward, it must be a measure that the fault leaves
            alone. If the fault crashes the trainer, catch that and end the curve with NaN.
        twin: For a fault, the name of the case of this trainer and task that lacks it. None for a healthy case.
        causes: The findings that count as naming the fault: a check, or `"check:text"` if the finding's subject or
            condition must hold that text, as in `"observation:observation[2]"`. Empty if no check could name it.
        would_show: For a fault that may leave no trace in what is logged, what would have shown it.
        peers: Further seeds that are trained into the same store, and not scored.
    """

    trainer: str
    task: str
    name: str
    train: Callable[[Trial], Sequence[float]]
    seeds: Sequence[int] = (0,)
    twin: str | None = None
    causes: Sequence[str] = ()
    would_show: str = ""
    peers: Sequence[int] = ()
