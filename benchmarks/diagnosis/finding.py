"""A finding, as far as the score depends on it."""

from collections.abc import Sequence
from typing import NamedTuple


class Finding(NamedTuple):
    check: str
    severity: str = "fault"
    subject: str = ""
    condition: str = ""
    text: str = ""

    def names(self, causes: Sequence[str]) -> bool:
        """Whether it is one of a case's declared causes."""
        declared = (cause.partition(":") for cause in causes)
        return any(
            self.check == check and (text in self.subject or text in self.condition) for check, _, text in declared
        )

    def __str__(self) -> str:
        return f"{self.severity} {self.check} {self.subject}: {self.text}".replace("|", "/").replace("\n", " ")
