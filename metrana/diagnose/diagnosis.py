"""The result of `diagnose`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from metrana.diagnose.figures import joined
from metrana.diagnose.finding import Finding
from metrana.diagnose.run_data import Event
from metrana.explain import wording
from metrana.explain.explanation import frame_of, plain
from metrana.read.display.markup import Markup, frame_table, in_notebook, tag

FINDING_COLUMNS: dict[str, Any] = {
    "check": str,
    "severity": str,
    "from_rl_step": int,
    "to_rl_step": int,
    "subject": str,
    "condition": str,
    "series": str,
    "environment_id": object,
    "episode": "Int64",
    "text": str,
    "advice": str,
}
TIMELINE_COLUMNS = {"rl_step": int, "kind": str, "subject": str, "before": object, "after": object, "text": str}
UNCHECKED_COLUMNS: dict[str, type] = {"check": str, "text": str}
_MOST_NOTICES = 3  # that are printed


def text_of(finding: Finding) -> str:
    example = finding.example and f"See {finding.example.environment_id}, episode {finding.example.episode}."
    return joined(finding.evidence, finding.consequence, example)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What is wrong with a run, or worth knowing. Print it for plain sentences.

    Attributes:
        run: The run's name.
        against: The runs that it was compared with.
        findings: A row for each cause: faults, and then notices.
        timeline: A row for each event and each series that changed, in order.
        unchecked: A row for each check that lacked its data, with what to log.
        sampled: The fraction of the episodes that was read; 1 unless there were more than `max_episodes`.
        is_behind_peers: Whether its return ends below theirs, by more than they differ among themselves.

    Examples:
        >>> with metrana.init("brief") as run:
        ...     run.log_rl_episode("episode_reward", 1.0, rl_step=0, episode=0, env_id="a")
        >>> QueryClient().diagnose("brief").has_fault
        False
    """

    run: str
    against: tuple[str, ...]
    findings: pd.DataFrame
    timeline: pd.DataFrame
    unchecked: pd.DataFrame
    sampled: float
    is_behind_peers: bool

    @property
    def has_fault(self) -> bool:
        """Whether any finding is a fault."""
        return bool((self.findings["severity"] == "fault").any())

    @property
    def sentences(self) -> tuple[str, ...]:
        """The lines that printing gives."""
        return sentences_of(self, with_hints=not self.has_fault)

    def __str__(self) -> str:
        return "\n".join(self.sentences)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return in_notebook(as_html(self))

    def to_dict(self) -> dict[str, Any]:
        """The diagnosis as values that JSON can hold.

        Returns:
            Each attribute by name, with `has_fault` and `sentences`. A frame is a list of rows.

        Examples:
            >>> with metrana.init("tiny") as run:
            ...     run.log_rl_episode("episode_reward", 1.0, rl_step=0, episode=0, env_id="a")
            >>> QueryClient().diagnose("tiny").to_dict()["findings"]
            []
        """
        return {
            name: plain(getattr(self, name)) for name in (*(one.name for one in fields(self)), "has_fault", "sentences")
        }


def sentences_of(diagnosis: Diagnosis, *, with_hints: bool) -> tuple[str, ...]:
    """A hint is a line on what to log for a check that lacked its data."""
    rows = diagnosis.findings.to_dict("records")
    faults, notices = ([row for row in rows if row["severity"] == severity] for severity in ("fault", "notice"))
    lines = [] if faults else ["No fault found."]
    for row in faults + notices[:_MOST_NOTICES]:
        lines += lines_of(row)
    if len(notices) > _MOST_NOTICES:
        lines.append(f"The findings have {wording.counted(len(notices) - _MOST_NOTICES, 'more notice')}.")
    if diagnosis.against:
        lines.append(f"Its peers are {wording.listed(diagnosis.against)}.")
    if diagnosis.sampled < 1:
        lines.append(str(wording.sampled(diagnosis.sampled)))
    # A check may find something in the data that it has, and still lack the rest.
    unchecked = diagnosis.unchecked[~diagnosis.unchecked["check"].isin(diagnosis.findings["check"])]
    if not with_hints and len(unchecked):
        return (*lines, f"Not checked, for lack of data: {', '.join(unchecked['check'])}.")
    return (*lines, *(f"Not checked: {row.check}. {row.text}" for row in unchecked.itertuples()))


def lines_of(finding: Mapping[Any, Any]) -> list[str]:
    """How a row of `findings` is printed."""
    opening = f"{finding['severity'].capitalize()} ({finding['check']}): {finding['text']}"
    return [opening, f"  Try: {finding['advice']}"] if finding["severity"] == "fault" else [opening]


def as_html(diagnosis: Diagnosis) -> list[Markup]:
    events = frame_table(diagnosis.timeline[["rl_step", "kind", "text"]])
    timeline = [tag("details", tag("summary", "Timeline"), events)] if len(diagnosis.timeline) else []
    return [*(tag("p", sentence) for sentence in diagnosis.sentences), *timeline]


def diagnosis_of(
    run: str,
    against: Sequence[str],
    findings: Sequence[Finding],
    events: Sequence[Event],
    unchecked: Mapping[str, str],
    sampled: float,
    is_behind_peers: bool,
) -> Diagnosis:
    rows: list[dict[str, object]] = [
        {
            "check": one.check,
            "severity": "fault" if one.is_fault else "notice",
            "from_rl_step": one.steps[0],
            "to_rl_step": one.steps[1],
            "subject": one.subject,
            "condition": one.condition,
            "series": one.series,
            **(one.example._asdict() if one.example else {"environment_id": None, "episode": None}),
            "text": text_of(one)[:],
            "advice": one.advice,
        }
        for one in findings
    ]
    return Diagnosis(
        run,
        tuple(against),
        frame_of(FINDING_COLUMNS, rows),
        frame_of(TIMELINE_COLUMNS, [one._asdict() | {"text": one.text[:]} for one in events]),
        frame_of(UNCHECKED_COLUMNS, [{"check": check, "text": text} for check, text in unchecked.items()]),
        sampled,
        is_behind_peers,
    )
