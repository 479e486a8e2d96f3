"""The folder of trainings: for each case a store, and a record of what it declared and how well each seed did."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

# A fault hurt if it cost this share of what its twin learned. A smaller share would count the luck of seeds as harm.
HARM = 0.2


def key_of(trainer: str, task: str, name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", f"{trainer} {task} {name}".lower())


@dataclass(frozen=True)
class Record:
    trainer: str
    task: str
    name: str
    twin: str | None
    causes: list[str]
    would_show: str
    unseen: bool
    curves: dict[str, list[float]]  # by run name

    @property
    def key(self) -> str:
        return key_of(self.trainer, self.task, self.name)

    def save(self, folder: Path) -> None:
        (folder / f"{self.key}.json").write_text(json.dumps(asdict(self)))

    def final(self, run: str) -> float:
        """The mean over the last fifth of the run."""
        curve = self.curves[run]
        return float(np.mean(curve[-max(len(curve) // 5, 1) :]))

    def was_hurt(self, run: str, twin: "Record") -> bool:
        """Whether the run crashed, or ended below every seed of its twin, and clearly below their median."""
        finals = [twin.final(name) for name in twin.curves]
        start = np.median([np.mean(curve[: max(len(curve) // 20, 1)]) for curve in twin.curves.values()])
        bar = min(*finals, np.median(finals) - HARM * abs(np.median(finals) - start))
        return not self.final(run) >= bar


def load(folder: Path) -> dict[str, Record]:
    return {path.stem: Record(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))}
