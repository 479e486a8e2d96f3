"""The numbers of a diagnosis. Each says what it was measured from, and a sentence carries those that it states."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from metrana.explain import wording
from metrana.explain.facts import Span

Axis = Literal["RL step", "step"]  # "step" in a run that has only run-level series


@dataclass(frozen=True)
class Figure:
    """A statistic of a quantity in some RL steps, over the episodes that pass `where`, or over a run-level series.

    A `share` is the part of the episodes that pass `where`. In a template, `{figure}` gives the value, `{figure:%}` a
    percentage, and `{figure:when}` the RL steps.
    """

    statistic: Literal["mean", "count", "share"]
    run: str
    quantity: str
    steps: Span
    value: float
    where: str = ""
    axis: Axis = "RL step"

    def __format__(self, style: str) -> str:
        if style == "when":
            return wording.steps(*self.steps, self.axis)
        if style == "%" or self.statistic == "share":
            return wording.percent(self.value)
        return f"{self.value:,.0f}" if self.statistic == "count" else wording.numbers(self.value)[0]


class Text(str):
    """Sentences, or a part of one, with the figures in them."""

    figures: tuple[Figure, ...]

    def __new__(cls, text: str = "", figures: Iterable[Figure] = ()) -> "Text":
        made = super().__new__(cls, text)
        made.figures = tuple(figures)
        return made


def figures_in(parts: Iterable[object]) -> list[Figure]:
    return [one for part in parts for one in ([part] if isinstance(part, Figure) else getattr(part, "figures", ()))]


def say(template: str, *parts: object) -> Text:
    """As `str.format`. Names belong among the parts, since they may hold braces."""
    return Text(template.format(*parts), figures_in(parts))


def joined(*texts: str | None) -> Text:
    return Text(" ".join(filter(None, texts)), figures_in(texts))


def moved(before: Figure, after: Figure, *, is_share: bool = False) -> Text:
    """Such as "fell from 200 in RL steps 55-64 to 9 in RL step 66". The verb comes from the two values."""
    values = before.value, after.value
    old, new = (wording.percent(one) if is_share else wording.numbers(one)[0] for one in values)
    if old == new:
        return Text(f"was {old} in both {before:when} and {after:when}", (before, after))
    verb = "fell" if after.value < before.value else "rose"
    return Text(f"{verb} from {old} in {before:when} to {new} in {after:when}", (before, after))


def between(figures: Iterable[Figure], style: str = "") -> Text:
    """The range of several figures, such as "180 to 200"."""
    ordered = sorted(figures, key=lambda figure: figure.value)
    ends = dict.fromkeys(format(figure, style) for figure in (ordered[0], ordered[-1]))
    return Text(" to ".join(ends), (ordered[0], ordered[-1]))
