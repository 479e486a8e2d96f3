"""What a check gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from metrana.diagnose.run_data import Example, RunData
from metrana.explain.facts import Span


@dataclass(frozen=True)
class Finding:
    """Something that is wrong, or worth knowing.

    Attributes:
        is_fault: True if something is broken and training suffers or will. False for a notice.
        steps: The first and last RL step in which it shows.
        subject: The series, term or component.
        evidence: Sentences on what was seen.
        advice: What to try.
        consequence: A sentence on how training suffered, which follows those of the finding's effects.
        condition: A filter for the episodes concerned, if they are not all of them.
        example: An episode to look at.
        is_symptom: True if many faults look like this. It is then given as a cause only where nothing else is.
        is_setting: True if it is of a value that was set, such as a learning rate. Nothing in a training causes that,
            so it comes before what begins with it.
        series: A selector of the return with the labels concerned, such as one agent's, if they are not all of them.
        check: The name of the check's function, which `diagnose` fills in.
    """

    is_fault: bool
    steps: Span
    subject: str
    evidence: str
    advice: str
    consequence: str = ""
    condition: str = ""
    example: Example | None = None
    is_symptom: bool = False
    is_setting: bool = False
    series: str = ""
    check: str = ""


class Unchecked(Exception):
    """Raised by a check that lacks its data, with a sentence on what to log. What it has yielded by then is kept."""


Check = Callable[[RunData], Iterable[Finding]]
