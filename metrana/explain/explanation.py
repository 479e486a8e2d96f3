"""The result of `explain`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pandas as pd

from metrana.explain.facts import Movement, Sentence
from metrana.explain.stats.verdicts import Verdict
from metrana.read.display.markup import frame_table, in_notebook, tag
from metrana.read.timeline import RLStepRange

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FINDING_COLUMNS = {
    "condition": str,
    "series": str,
    "kind": str,
    "share": float,
    "before": float,
    "after": float,
    "episodes": int,
    "p_value": float,
    "term": object,
    "environment_id": str,
    "episode": int,
    "expected": float,
    "fraction_before": float,
    "fraction_after": float,
}
SYMPTOM_COLUMNS = {
    "kind": str,
    "name": str,
    "expected": float,
    "after": float,
    "text": str,
    "before": float,
    "rl_step": int,
}
CHANGE_COLUMNS = {
    "kind": str,
    "from_rl_step": int,
    "to_rl_step": int,
    "verdict": str,
    "before": float,
    "expected": float,
    "after": float,
    "condition": str,
    "series": str,
    "p_value": float,
    "score": float,
    "text": str,
}
TERM_COLUMNS = {"term": str, "expected": float, "after": float, "change": float}
CURVE_COLUMNS = {"rl_step": int, "all": float, "slice": float, "rest": float, "fraction": float, "episodes": int}


def frame_of(columns: dict[str, type], rows: list[dict[str, object]]) -> pd.DataFrame:
    """With the same types whether or not there are rows."""
    return pd.DataFrame({name: pd.Series([row[name] for row in rows], dtype=kind) for name, kind in columns.items()})


SymptomKind = Literal["episode", "attribute", "run", "non_finite"]


class Symptom(NamedTuple):
    """A row of `Explanation.symptoms`."""

    kind: SymptomKind
    name: str
    expected: float
    after: float
    text: Sentence
    before: float
    rl_step: int  # at which it began

    @classmethod
    def of(cls, kind: SymptomKind, name: str, moved: Movement, expected: float, text: Sentence) -> Symptom:
        return cls(kind, name, expected, moved.after.value, text, moved.before.value, moved.after.steps[0])


def symptom_frame(symptoms: Iterable[Symptom]) -> pd.DataFrame:
    return frame_of(SYMPTOM_COLUMNS, [symptom._asdict() | {"text": str(symptom.text)} for symptom in symptoms])


def plain(value: Any) -> Any:
    """A field of a result as values that JSON can hold."""
    if isinstance(value, pd.DataFrame):
        rows = value.reset_index(drop=value.index.name is None).to_dict("records")
        return [{name: plain(cell) for name, cell in row.items()} for row in rows]
    if isinstance(value, RLStepRange):
        return list(value._ends)
    if isinstance(value, tuple):
        return list(map(str, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Why a series changed. Print it for plain sentences.

    Attributes:
        run: The run's name.
        series: The selector that was explained.
        verdict: `"explained"`, `"unexplained"` (only some episodes changed, and nothing logged sets them apart),
            `"everywhere"` (no sizeable part held), `"nothing"` (it stayed within the noise) or `"too_little_data"`.
        at: The RL steps that were judged. None if there was no `at` and no change was found.
        baseline: The RL steps that the sentences compare `at` with.
        findings: The slices that changed, best first. Empty unless the verdict is `"explained"`.
        before: The mean of all episodes in `baseline`.
        expected: What their trend gave for `at`. This is a forecast, where `before` and `after` are measured.
        after: Their mean in `at`.
        episodes: How many were read in `at`.
        symptoms: What else moved, at the same time or shortly before.
        terms: How each reward term changed: in the first finding's slice, or else in all episodes.
        curve: The mean by RL step around `at`: of all episodes, of the first finding's slice and of the rest.
        sampled: The fraction of the episodes that was read; 1 unless there were more than `max_episodes`.
        sentences: The lines that printing gives.

    Examples:
        >>> with metrana.init("short") as run:
        ...     run.log_rl_episode("episode_reward", 1.0, rl_step=0, episode=0, env_id="a")
        >>> QueryClient().explain("short").verdict
        'too_little_data'
    """

    run: str
    series: str
    verdict: Verdict
    sentences: tuple[Sentence, ...]
    at: RLStepRange | None = None
    baseline: RLStepRange | None = None
    before: float = float("nan")
    expected: float = float("nan")
    after: float = float("nan")
    episodes: int = 0
    sampled: float = 1.0
    findings: pd.DataFrame = field(default_factory=lambda: frame_of(FINDING_COLUMNS, []))
    symptoms: pd.DataFrame = field(default_factory=lambda: frame_of(SYMPTOM_COLUMNS, []))
    terms: pd.DataFrame = field(default_factory=lambda: frame_of(TERM_COLUMNS, []))
    curve: pd.DataFrame = field(default_factory=lambda: frame_of(CURVE_COLUMNS, []).set_index("rl_step"))

    def __str__(self) -> str:
        return "\n".join(self.sentences)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        table = frame_table(self.findings) if len(self.findings) else ""
        return in_notebook([tag("p", sentence) for sentence in self.sentences], table)

    def to_dict(self) -> dict[str, Any]:
        """The explanation as values that JSON can hold.

        Returns:
            Each attribute by name. A range is a pair, a frame a list of rows, and NaN or infinity None.

        Examples:
            >>> with metrana.init("brief") as run:
            ...     run.log_rl_episode("episode_reward", 1.0, rl_step=0, episode=0, env_id="a")
            >>> QueryClient().explain("brief").to_dict()["findings"]
            []
        """
        return {one.name: plain(getattr(self, one.name)) for one in fields(self)}

    def plot(self, figure: Figure | None = None) -> Figure:
        """Draw the first finding's slice against the rest over time, and beside it the reward terms. Needs `plot`.

        Args:
            figure: An empty matplotlib figure to draw on. By default a new one.

        Returns:
            The figure.

        Examples:
            >>> with metrana.init("flat") as run:
            ...     for step in range(20):
            ...         run.log_rl_episode("episode_reward", 1.0, rl_step=step, episode=step, env_id="a")
            >>> QueryClient().explain("flat").plot().savefig("explanation.png")
        """
        from metrana.explain import drawing

        return drawing.draw(self, figure)
