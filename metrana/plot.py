"""Charts of query results, with matplotlib. Each function takes a frame from `QueryClient` and returns the `Axes`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.model.extras import needs_extra

with needs_extra("plot"):
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

__all__ = ["aggregate", "buckets", "comparison", "heatmap"]

_X_LABELS = {
    "env_step": "Environment step",
    "rollout_idx": "Position within the RL step",
    "episode": "Episode",
    "rl_step": "RL step",
    "step": "Step",
    "total_env_steps": "Total environment steps",
    "wall_time": "Wall time (s)",
}
_COUNT_COLUMNS = ("environments", "episodes", "runs")
# Legend text, marker, and height as a fraction of the axes.
_NON_FINITE_MARKS = {"nan": ("NaN", "x", 0.03), "inf": ("+inf", "^", 0.97), "neg_inf": ("-inf", "v", 0.03)}
_LINE_STYLES = ("--", ":", "-.")
_MAX_LEGEND_LINES = 10  # then the default colours repeat
_MAX_ROW_LABELS = 32
_NEUTRAL = "0.35"
# Names come from users, so a `$` in one is a dollar sign.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def buckets(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `fetch_rl_env_float_series_buckets` or `fetch_float_series_buckets`.

    Each environment (or run) and series is a line, in a band from each bucket's minimum to its maximum. Marks at the
    edge show the buckets that held NaN or an infinity.
    """
    _check_frame(frame, "buckets", "fetch_rl_env_float_series_buckets")
    if frame.index.nlevels != 2 or frame.columns.nlevels != 2:
        raise QueryValueError("plot.buckets takes the result of fetch_rl_env_float_series_buckets, as it was returned")
    keys = list(frame.columns.unique(level=0))
    non_finite = frame.attrs.get("non_finite_buckets", {})
    chart = _Chart(ax, frame)
    for (owner,), rows in _groups(frame):
        for key in keys:
            series = rows[key].dropna(subset=["count"])
            if series.empty:
                continue
            color = chart.line(series, "value", str(owner) if len(keys) == 1 else f"{owner}: {key}")
            if (series["count"] > 1).any():
                chart.band(series["min"], series["max"], color, "min to max")
            for kind, positions in non_finite.get((owner, key), {}).items():
                chart.mark(kind, series.index.intersection(positions), color)
    return chart.finish(keys[0] if len(keys) == 1 else "Value")


def aggregate(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `aggregate_rl_env_series`, `aggregate_rl_episodes` or `aggregate_run_series`.

    Each group is a line: its `avg`, else its `median`, else its first aggregation. `std`, `min` with `max`, and
    opposite quantiles such as `p05` with `p95` become bands; any other aggregation is a broken line.
    """
    columns = _aggregations(frame, "aggregate")
    centre = _centre(columns)
    pairs = [(low, high) for low, high in map(_with_opposite, columns) if high in columns]
    with_std = centre == "avg" and "std" in columns
    in_bands = {column for pair in pairs for column in pair} | ({"std"} if with_std else set())
    others = [column for column in columns if column != centre and column not in in_bands]
    chart = _Chart(ax, frame)
    for key, rows in _groups(frame):
        color = chart.line(rows, centre, _group_name(frame, key) or centre)
        for low, high in pairs:
            chart.band(rows[low], rows[high], color, f"{low} to {high}")
        if with_std:
            chart.band(rows["avg"] - rows["std"], rows["avg"] + rows["std"], color, "avg ± std")
        for index, column in enumerate(others):
            chart.side_line(rows, column, color, _LINE_STYLES[index % len(_LINE_STYLES)])
    return chart.finish(_value_label(frame, centre))


def comparison(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `compare_runs`: a line for each group of runs, in its bootstrap interval."""
    _check_frame(frame, "comparison", "compare_runs")
    if frame.index.nlevels != 2 or not {"value", "low", "high", "runs"} <= set(frame.columns):
        raise QueryValueError("plot.comparison takes the result of compare_runs, as it was returned")
    confidence = frame.attrs.get("confidence")
    interval = f"{confidence * 100:g}% bootstrap interval" if confidence else "bootstrap interval"
    chart = _Chart(ax, frame)
    for (group,), rows in _groups(frame):
        fewest, most = int(rows["runs"].min()), int(rows["runs"].max())
        count = f"{most}" if fewest == most else f"{fewest} to {most}"
        color = chart.line(rows, "value", f"{group} ({count} run{'' if most == 1 else 's'})")
        chart.band(rows["low"], rows["high"], color, interval)
    return chart.finish(_value_label(frame, frame.attrs.get("statistic", "value")))


def heatmap(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw an aggregate with `group_by=ENV_ID` as a row of coloured cells for each environment.

    The colour is the `avg`, else the `median`, else the first aggregation. A cell without a value is grey.
    """
    column = _centre(_aggregations(frame, "heatmap"))
    if frame.index.nlevels < 2:
        raise QueryValueError("plot.heatmap needs a row for each environment: aggregate with group_by=ENV_ID")
    chart = _Chart(ax, frame)
    ax = chart.ax
    groups = [(_group_name(frame, key, bare=True), rows[column]) for key, rows in _groups(frame)]
    if groups:
        names = [name for name, _ in groups]
        positions = np.unique(frame.index.get_level_values(-1).to_numpy(dtype=float))
        edges = _cell_edges(positions, (frame.attrs.get("grid") or {}).get("width", 1))
        cells = np.full((len(groups), len(edges) - 1), np.nan)
        for row, (_, values) in enumerate(groups):
            cells[row, np.searchsorted(edges, values.index.to_numpy(dtype=float))] = _floats(values)
        mesh = ax.pcolormesh(edges - 0.5, np.arange(len(names) + 1) - 0.5, np.ma.masked_invalid(cells), rasterized=True)
        ax.figure.colorbar(mesh, ax=ax).set_label(_value_label(frame, column, across=False), **_PLAIN)
        for kind, infinity in (("inf", np.inf), ("neg_inf", -np.inf)):
            at_rows, at_columns = np.nonzero(cells == infinity)
            chart.mark(kind, edges[at_columns], "crimson", heights=at_rows)
        labelled = range(0, len(names), -(-len(names) // _MAX_ROW_LABELS))
        ax.set_yticks(labelled, [names[row] for row in labelled], fontsize="small", **_PLAIN)
        ax.set_ylim(len(names) - 0.5, -0.5)
        ax.set_facecolor("0.9")
    levels = ", ".join(map(str, frame.index.names[:-1]))
    return chart.finish("Environment" if levels == "environment_id" else levels, grid=False)


class _Chart:
    """Axes being drawn on, and the legend that they will need."""

    def __init__(self, ax: Axes | None, frame: pd.DataFrame) -> None:
        if ax is None:
            from matplotlib import pyplot

            _, ax = pyplot.subplots(figsize=(8, 4.5), layout="constrained")
        self.ax = ax
        self._frame = frame
        self._lines: list[tuple[str, Artist]] = []
        self._symbols: dict[str, Artist] = {}

    def line(self, rows: pd.DataFrame, column: str, name: str) -> Any:
        """Draw a line in the next colour, and return that colour."""
        values = _floats(rows[column])
        finite = np.pad(np.isfinite(values), 1)
        alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]  # a line needs two points, so these would not show
        dots: dict[str, Any] = {"marker": "o", "markersize": 3, "markevery": list(alone)} if alone.any() else {}
        (line,) = self.ax.plot(rows.index, values, linewidth=1.6, label=name, **dots)
        self._lines.append((name, Line2D([], [], color=line.get_color())))
        self.mark("inf", rows.index[values == np.inf], line.get_color())
        self.mark("neg_inf", rows.index[values == -np.inf], line.get_color())
        return line.get_color()

    def side_line(self, rows: pd.DataFrame, column: str, color: Any, style: Any) -> None:
        self.ax.plot(rows.index, _floats(rows[column]), color=color, linestyle=style, linewidth=1)
        self._symbols[column] = Line2D([], [], color=_NEUTRAL, linestyle=style, linewidth=1)

    def band(self, low: pd.Series, high: pd.Series, color: Any, meaning: str) -> None:
        alpha = 0.12 if meaning == "min to max" else 0.22
        self.ax.fill_between(low.index, _floats(low), _floats(high), color=color, alpha=alpha, linewidth=0)
        self._symbols[meaning] = Patch(color=_NEUTRAL, alpha=alpha, linewidth=0)

    def mark(self, kind: str, positions: Any, color: Any, heights: Any = None) -> None:
        if not len(positions):
            return
        text, marker, height = _NON_FINITE_MARKS[kind]
        transform = self.ax.get_xaxis_transform() if heights is None else self.ax.transData
        heights = np.full(len(positions), height) if heights is None else heights
        self.ax.plot(positions, heights, linestyle="", marker=marker, color=color, transform=transform, gid=kind)
        self._symbols[text] = Line2D([], [], color=_NEUTRAL, linestyle="", marker=marker)

    def finish(self, y_label: str, *, grid: bool = True) -> Axes:
        ax = self.ax
        x_name = str(self._frame.index.names[-1])
        ax.set_xlabel(_X_LABELS.get(x_name, x_name), **_PLAIN)
        ax.set_ylabel(y_label, **_PLAIN)
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        if grid:
            ax.grid(alpha=0.25)
            ax.spines[["top", "right"]].set_visible(False)
        if self._frame.empty:
            ax.text(0.5, 0.5, "No data", ha="center", va="center", color=_NEUTRAL, transform=ax.transAxes)
        if skipped := self._frame.attrs.get("non_finite_points"):
            note = f"{skipped:,} NaN or infinite point{'' if skipped == 1 else 's'} left out"
            ax.set_title(note, loc="right", fontsize="small", color="crimson")
        self._legend()
        return ax

    def _legend(self) -> None:
        entries = self._lines[:_MAX_LEGEND_LINES]
        if len(self._lines) > len(entries):
            entries.append((f"and {len(self._lines) - len(entries)} more", Line2D([], [], linestyle="")))
        entries += self._symbols.items()
        if not entries:
            return
        # The names go in afterwards: matplotlib drops those that start with an underscore.
        legend = self.ax.legend([handle for _, handle in entries], ["-"] * len(entries), fontsize="small", loc="best")
        for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
            text.set(text=name, **_PLAIN)


def _check_frame(frame: object, function: str, source: str) -> None:
    if not isinstance(frame, pd.DataFrame):
        raise QueryTypeError(f"plot.{function} takes the DataFrame from {source}, not {type(frame).__name__}")


def _aggregations(frame: pd.DataFrame, function: str) -> list[str]:
    source = "aggregate_rl_env_series or aggregate_rl_episodes"
    _check_frame(frame, function, source)
    columns = [column for column in frame.columns if column not in _COUNT_COLUMNS]
    if not columns or frame.columns.nlevels != 1:
        raise QueryValueError(f"plot.{function} takes the result of {source}, as it was returned")
    if frame.index.names[-1] not in _X_LABELS:
        raise QueryValueError(f"plot.{function} needs an x axis: give {source} an x_range, such as RLStepRange()")
    return columns


def _centre(columns: Sequence[str]) -> str:
    return next((column for column in ("avg", "median", "p50") if column in columns), columns[0])


def _with_opposite(column: str) -> tuple[str, str | None]:
    if re.fullmatch(r"p[0-4]\d", column):
        return column, f"p{100 - int(column[1:])}"
    return column, "max" if column == "min" else None


def _groups(frame: pd.DataFrame) -> Iterator[tuple[tuple[Any, ...], pd.DataFrame]]:
    """Each group's key, and its rows indexed by x alone. Environments come in natural order: env-2 before env-10."""
    index = frame.index
    rows = pd.DataFrame(frame.to_numpy(), index=index.get_level_values(-1), columns=frame.columns)
    members: dict[tuple[Any, ...], list[int]] = {}
    levels = [index.get_level_values(level) for level in range(index.nlevels - 1)]
    if not levels:
        yield from [((), rows)] if len(rows) else []
        return
    # By codes, since NaN keys differ from each other and True equals 1.
    for row, codes in enumerate(zip(*(level_codes.tolist() for level_codes in index.codes[:-1]), strict=True)):
        members.setdefault(codes, []).append(row)
    groups = [(tuple(level[numbers[0]] for level in levels), numbers) for numbers in members.values()]
    if index.names[0] == "environment_id":
        groups.sort(key=lambda group: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(group[0][0])))
    for key, numbers in groups:
        yield key, rows.iloc[numbers]


def _group_name(frame: pd.DataFrame, key: tuple[Any, ...], *, bare: bool = False) -> str:
    parts = []
    for level, value in zip(frame.index.names, key, strict=False):
        text = "(unset)" if pd.isna(value) else str(value)
        parts.append(text if bare or level in ("environment_id", "group") else f"{level}: {text}")
    return ", ".join(parts)


def _value_label(frame: pd.DataFrame, reduction: str, *, across: bool = True) -> str:
    series = frame.attrs.get("series")
    unit = next((column for column in _COUNT_COLUMNS if column in frame.columns), None)
    if series and unit == "environments" and not across:
        return str(series)
    reduced = f"{reduction} across {unit}" if unit else reduction
    return f"{series}\n{reduced}" if series else reduced


def _floats(values: pd.Series) -> np.ndarray:
    return values.to_numpy(dtype=float, na_value=np.nan)


def _cell_edges(positions: np.ndarray, bucket_width: float) -> np.ndarray:
    """A cell runs from its position to the next, unless a whole cell would fit between: that gap stays blank."""
    gaps = np.diff(positions)
    usual_gap = np.sort(gaps)[(len(gaps) - 1) // 2] if len(gaps) else 1
    width = max(usual_gap, np.ceil(bucket_width))
    before_gap = np.append(gaps >= 2 * width, True)
    return np.union1d(positions, positions[before_gap] + width)
