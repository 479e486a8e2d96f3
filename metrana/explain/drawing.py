"""The figure of an explanation."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

from metrana.model.extras import needs_extra

with needs_extra("plot"):
    from matplotlib.ticker import MaxNLocator, PercentFormatter

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from metrana.explain.explanation import Explanation

# Names come from users, so a `$` in one is a dollar sign.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_SLICE, _REST = "tab:red", "tab:blue"
_MOST_TERMS = 12


def draw(found: Explanation, figure: Figure | None) -> Figure:
    is_mix = len(found.findings) > 0 and found.findings["kind"][0] == "mix"
    panels = [_curves, *([_fraction] if is_mix else []), *([_terms] if len(found.terms) else [])]
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(4 + 4 * len(panels), 4.5), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False, width_ratios=[2, 1, 1][: len(panels)])[0]
    for panel, ax in zip(panels, axes, strict=True):
        panel(found, ax)
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(found.sentences[0], 40 + 45 * len(panels)), fontsize="medium", **_PLAIN)
    return figure


def _curves(found: Explanation, ax: Axes) -> None:
    lines = [("all", "all episodes", _REST)]
    if len(found.findings):
        first = found.findings.iloc[0]
        name = " ".join([first["series"] if first["series"] != found.series else "", first["condition"]])
        lines = [("rest", "the rest", _REST), ("slice", textwrap.shorten(name, 70), _SLICE)]
    handles = []
    for column, _, color in lines:
        values = found.curve[column].dropna()
        handles += ax.plot(values.index, values, color=color, linewidth=1.6, marker="." if len(values) < 30 else "")
    # The names go in afterwards: matplotlib drops those that start with an underscore.
    for text, (_, name, _) in zip(
        ax.legend(handles, ["-"] * len(lines), fontsize="small").get_texts(), lines, strict=True
    ):
        text.set(text=name, **_PLAIN)
    ax.set_ylabel(found.series, **_PLAIN)
    _mark_time(found, ax)


def _fraction(found: Explanation, ax: Axes) -> None:
    ax.plot(found.curve.index, found.curve["fraction"], color=_SLICE, linewidth=1.6)
    ax.set_ylabel("The slice's part of all episodes")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _mark_time(found, ax)


def _mark_time(found: Explanation, ax: Axes) -> None:
    if found.at and found.at.from_rl_step is not None and found.at.to_rl_step is not None:
        ax.axvspan(found.at.from_rl_step - 0.5, found.at.to_rl_step + 0.5, color="0.5", alpha=0.15, linewidth=0)
    ax.set_xlabel("RL step")
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.grid(alpha=0.25)


def _terms(found: Explanation, ax: Axes) -> None:
    terms = found.terms[:_MOST_TERMS][::-1]
    ax.barh(range(len(terms)), terms["change"], color=[_SLICE if change < 0 else _REST for change in terms["change"]])
    ax.set_yticks(range(len(terms)), [name.removeprefix("terms/") for name in terms["term"]], **_PLAIN)
    ax.axvline(0, color="0.35", linewidth=0.8)
    ax.set_xlabel("Change of each term" + (" in the slice" if len(found.findings) else ""))
