"""The matplotlib figure of `Explanation.plot`."""

import textwrap
from typing import Protocol, TypedDict

import pandas as pd

from metrana.model.extras import needs_extra
from metrana.read.timeline import RLStepRange

with needs_extra("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter


class Drawn(Protocol):
    """The attributes of an `Explanation` that its figure shows."""

    @property
    def series(self) -> str: ...
    @property
    def sentences(self) -> tuple[str, ...]: ...
    @property
    def at(self) -> RLStepRange | None: ...
    @property
    def findings(self) -> pd.DataFrame: ...
    @property
    def terms(self) -> pd.DataFrame: ...
    @property
    def curve(self) -> pd.DataFrame: ...


class _TextOptions(TypedDict):
    parse_math: bool
    usetex: bool


# Names come from users, so a `$` in one is a dollar sign.
_PLAIN: _TextOptions = {"parse_math": False, "usetex": False}
_SLICE, _REST = "tab:red", "tab:blue"
_MOST_TERMS = 12


def draw(explanation: Drawn, figure: Figure | None) -> Figure:
    is_mix = len(explanation.findings) > 0 and explanation.findings["kind"][0] == "mix"
    panels = [_curves, *([_fraction] if is_mix else []), *([_terms] if len(explanation.terms) else [])]
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(4 + 4 * len(panels), 4.5), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False, width_ratios=[2, 1, 1][: len(panels)])[0]
    for panel, ax in zip(panels, axes, strict=True):
        panel(explanation, ax)
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(explanation.sentences[0], 40 + 45 * len(panels)), fontsize="medium", **_PLAIN)
    return figure


def _curves(explanation: Drawn, ax: Axes) -> None:
    lines = [("all", "all episodes", _REST)]
    if len(explanation.findings):
        first = explanation.findings.iloc[0]
        name = " ".join([first["series"] if first["series"] != explanation.series else "", first["condition"]])
        lines = [("rest", "the rest", _REST), ("slice", textwrap.shorten(name, 70), _SLICE)]
    handles = []
    for column, _, color in lines:
        values = explanation.curve[column].dropna()
        handles += ax.plot(values.index, values, color=color, linewidth=1.6, marker="." if len(values) < 30 else "")
    # The names go in afterwards: matplotlib drops those that start with an underscore.
    for text, (_, name, _) in zip(
        ax.legend(handles, ["-"] * len(lines), fontsize="small").get_texts(), lines, strict=True
    ):
        text.set(text=name, **_PLAIN)
    ax.set_ylabel(explanation.series, **_PLAIN)
    _mark_time(explanation, ax)


def _fraction(explanation: Drawn, ax: Axes) -> None:
    ax.plot(explanation.curve.index, explanation.curve["fraction"], color=_SLICE, linewidth=1.6)
    ax.set_ylabel("The slice's part of all episodes")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _mark_time(explanation, ax)


def _mark_time(explanation: Drawn, ax: Axes) -> None:
    if explanation.at and explanation.at.from_rl_step is not None and explanation.at.to_rl_step is not None:
        ax.axvspan(
            explanation.at.from_rl_step - 0.5, explanation.at.to_rl_step + 0.5, color="0.5", alpha=0.15, linewidth=0
        )
    ax.set_xlabel("RL step")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.grid(alpha=0.25)


def _terms(explanation: Drawn, ax: Axes) -> None:
    terms = explanation.terms[:_MOST_TERMS][::-1]
    ax.barh(range(len(terms)), terms["change"], color=[_SLICE if change < 0 else _REST for change in terms["change"]])
    ax.set_yticks(range(len(terms)), [name.removeprefix("terms/") for name in terms["term"]], **_PLAIN)
    ax.axvline(0, color="0.35", linewidth=0.8)
    ax.set_xlabel("Change of each term" + (" in the slice" if len(explanation.findings) else ""))
