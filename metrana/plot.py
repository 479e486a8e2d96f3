"""Charts of query results, with matplotlib. Each function takes a frame from `QueryClient` and returns the `Axes`."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.model.extras import needs_extra
from metrana.model.series import EVALUATION_LABEL
from metrana.query import SeriesSummary
from metrana.read.parser import parse_series

with needs_extra("plot"):
    from matplotlib import colormaps
    from matplotlib.colors import PowerNorm
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType, LineStyleType

__all__ = ["aggregate", "buckets", "comparison", "heatmap", "histograms", "stacked"]

_X_LABELS = {
    "env_step": "Environment step",
    "rollout_idx": "Position within the RL step",
    "episode": "Episode",
    "rl_step": "RL step",
    "step": "Step",
    "total_env_steps": "Total environment steps",
    "wall_time": "Wall time (s)",
}
_WORDS = {"avg": "mean", "iqm": "interquartile mean", "std": "standard deviation", "min": "minimum", "max": "maximum"}
_COUNT_COLUMNS = ("environments", "episodes", "runs")
# Legend text, marker, and height as a fraction of the axes.
_NON_FINITE_MARKS = {"nan": ("NaN", "x", 0.03), "inf": ("+inf", "^", 0.97), "neg_inf": ("-inf", "v", 0.03)}
_LINE_STYLES: tuple[LineStyleType, ...] = ("--", ":", "-.")
_MAX_LEGEND_LINES = 10  # then the default colours repeat
_MAX_ROW_LABELS = 32
_NEUTRAL = "0.35"
# Names come from users, so a `$` in one is a dollar sign.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def buckets(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `fetch_rl_env_float_series_buckets` or `fetch_float_series_buckets`.

    Each environment (or run) and series is a line, in a band from each bucket's minimum to its maximum. Marks at the
    edge show the buckets that held NaN or an infinity.

    Args:
        frame: The result, as it was returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     run.log_rl_environment_step("reward", [1, 2, 3], rl_step=0, episode=0, env_id="a")
        >>> buckets(QueryClient().fetch_rl_env_float_series_buckets("ppo", "a", "reward")).get_ylabel()
        'Reward'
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
    return chart.finish(_as_words(keys[0]) if len(keys) == 1 else "Value")


def aggregate(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `aggregate_rl_env_series`, `aggregate_rl_episodes` or `aggregate_run_series`.

    Each group is a line: its `avg`, else its `median`, else its first aggregation. `std`, `min` with `max`, and
    opposite quantiles such as `p05` with `p95` become bands; any other aggregation is a broken line.

    Args:
        frame: The result, as it was returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     for step in range(3):
        ...         run.log_rl_episode("episode_reward", [step, step + 1.0], rl_step=step, env_id=["a", "b"])
        >>> curve = QueryClient().aggregate_rl_episodes("ppo", "episode_reward:avg", RLStepRange())
        >>> aggregate(curve).figure.savefig("curve.png")
    """
    columns = _aggregations(frame, "aggregate")
    centre = _centre(columns)
    pairs = [(low, high) for low, high in map(_with_opposite, columns) if high in columns]
    with_std = centre == "avg" and "std" in columns
    in_bands = {column for pair in pairs for column in pair} | ({"std"} if with_std else set())
    others = [column for column in columns if column != centre and column not in in_bands]
    chart = _Chart(ax, frame)
    for key, rows in _lines(frame):
        color = chart.line(rows, centre, _group_name(frame, key) or centre)
        for low, high in pairs:
            chart.band(rows[low], rows[high], color, f"{low} to {high}")
        if with_std:
            chart.band(rows["avg"] - rows["std"], rows["avg"] + rows["std"], color, "avg ± std")
        for index, column in enumerate(others):
            chart.side_line(rows, column, color, _LINE_STYLES[index % len(_LINE_STYLES)])
    return chart.finish(_value_label(frame, centre))


def comparison(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `compare_runs`: a line for each group of runs, in its bootstrap interval.

    Args:
        frame: The result, as it was returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     for step in range(3):
        ...         run.log_rl_episode("episode_reward", [step, step + 1.0], rl_step=step, env_id=["a", "b"])
        >>> seeds = QueryClient().compare_runs({"ppo": ["ppo"]}, "episode_reward:avg")
        >>> comparison(seeds).figure.savefig("seeds.png")
    """
    _check_frame(frame, "comparison", "compare_runs")
    if frame.index.nlevels < 2 or not {"value", "low", "high", "runs"} <= set(frame.columns):
        raise QueryValueError("plot.comparison takes the result of compare_runs, as it was returned")
    confidence = frame.attrs.get("confidence")
    interval = f"{confidence * 100:g}% bootstrap interval" if confidence else "bootstrap interval"
    chart = _Chart(ax, frame)
    for key, rows in _lines(frame):
        fewest, most = int(rows["runs"].min()), int(rows["runs"].max())
        count = f"{most}" if fewest == most else f"{fewest} to {most}"
        color = chart.line(rows, "value", f"{_group_name(frame, key)} ({count} run{'' if most == 1 else 's'})")
        chart.band(rows["low"], rows["high"], color, interval)
    return chart.finish(_value_label(frame, frame.attrs.get("statistic", "value")))


def heatmap(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw an aggregate with `group_by=ENV_ID` as a row of coloured cells for each environment.

    The colour is the `avg`, else the `median`, else the first aggregation. A cell without a value is grey.

    Args:
        frame: The result, as it was returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     for step in range(3):
        ...         run.log_rl_episode("episode_reward", [step, step + 1.0], rl_step=step, env_id=["a", "b"])
        >>> each = QueryClient().aggregate_rl_env_series("ppo", "episode_reward:avg", RLStepRange(), group_by=ENV_ID)
        >>> heatmap(each).figure.savefig("environments.png")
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


def histograms(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw the result of `fetch_histograms`: at each step, a column that is darker where more of the values lie.

    Lines follow the median and the 5th and 95th percentiles. Marks at the edge show where there was NaN or an infinity.

    Args:
        frame: The result, as it was returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     for step in range(3):
        ...         run.log_histogram("advantage", np.linspace(-1, 1, 500) ** 3 * step)
        >>> histograms(QueryClient().fetch_histograms("ppo", "advantage")).get_ylabel()
        'Advantage'
    """
    _check_frame(frame, "histograms", "fetch_histograms")
    if "edges" not in frame.attrs or "counts" not in frame.columns:
        raise QueryValueError("plot.histograms takes the result of fetch_histograms, as it was returned")
    chart = _Chart(ax, frame)
    if len(frame):
        steps, totals = frame.index.to_numpy(dtype=float), _floats(frame["count"])[:, None]
        edges = _cell_edges(steps, frame.attrs["grid"]["width"])
        shares = np.zeros((len(edges) - 1, len(frame.attrs["edges"]) - 1))
        shares[np.searchsorted(edges, steps)] = np.array(frame["counts"].tolist()) / np.where(totals, totals, 1)
        # The square root keeps thin tails visible beside a peak.
        style: dict[str, Any] = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, shares.max() or 1), "rasterized": True}
        mesh = chart.ax.pcolormesh(edges - 0.5, frame.attrs["edges"], np.ma.masked_equal(shares.T, 0), **style)
        chart.ax.figure.colorbar(mesh, ax=chart.ax).set_label("Share of the step's values")
        color = chart.line(frame, "median", "median", "darkorange")
        chart.side_line(frame, "p95", color, "--")
        chart.side_line(frame, "p05", color, ":")
        for kind in _NON_FINITE_MARKS:
            chart.mark(kind, frame.index[frame[kind] > 0], "crimson")
        chart.ax.set_ylim(frame.attrs["edges"][0], frame.attrs["edges"][-1])
    return chart.finish(_as_words(frame.attrs["name"]), grid=False)


def stacked(frame: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draw an aggregate of several series, such as the terms of a reward, as stacked areas with their total.

    Positive values stack up from zero and negative ones down. Past twenty series, the smallest are drawn as one.

    Args:
        frame: The result, as it was returned.
        ax: The axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Examples:
        >>> with metrana.init("ppo") as run:
        ...     for step in range(3):
        ...         run.log_rl_episode({"terms/speed": 2.0 * step, "terms/slip": -1.0}, rl_step=step)
        >>> terms = QueryClient().aggregate_rl_episodes("ppo", "terms/*:avg", RLStepRange())
        >>> stacked(terms).figure.savefig("terms.png")
    """
    column = _centre(_aggregations(frame, "stacked"))
    if frame.index.nlevels != 2:
        raise QueryValueError(
            'plot.stacked takes an aggregate of several series with no group_by, such as "terms/*:avg"'
        )
    chart = _Chart(ax, frame)
    parts = pd.DataFrame(
        {_group_name(frame, key): rows[column] for key, rows in _lines(frame)}, dtype=float
    ).sort_index()
    # A term that was not logged adds nothing. One that is infinite has no height, but the total marks it.
    is_gap = parts.index.isin(frame.attrs.get("non_finite_positions", ())) & parts.isna().any(axis="columns")
    total, parts = parts.sum(axis="columns").mask(is_gap), parts.where(np.isfinite(parts), 0.0)
    blank = np.where(is_gap, np.nan, 0)  # where a term is unknown, so are the heights of those above it
    colors = colormaps["tab10" if len(parts.columns) <= 10 else "tab20"]
    if len(parts.columns) > colors.N:
        small = parts.abs().sum().nsmallest(len(parts.columns) - colors.N + 1).index
        parts = parts.drop(columns=small).assign(**{f"{len(small)} others": parts[small].sum(axis="columns")})
    above, below = np.zeros((2, len(parts)))
    for number, (name, values) in enumerate(parts.items()):
        for edge, heights in ((above, _floats(values).clip(min=0)), (below, _floats(values).clip(max=0))):
            if heights.any() or edge is above:
                chart.area(parts.index.to_numpy(), edge + blank, edge + heights, str(name), colors(number))
                edge += heights
    if len(parts):
        chart.line(total.to_frame("total"), "total", "total", "black")
    return chart.finish(_value_label(frame, column), beside=True)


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

    def middles(self, labels: ArrayLike) -> np.ndarray:
        """A bucket is labelled by its first position, and drawn half-way to its last."""
        first, grid = np.asarray(labels, dtype=float), self._frame.attrs.get("grid") or {"width": 1, "last": np.inf}
        return (first + np.minimum(first + grid["width"] - 1, grid["last"])) / 2

    def area(self, x: np.ndarray, low: np.ndarray, high: np.ndarray, name: str, color: ColorType) -> None:
        self.ax.fill_between(self.middles(x), low, high, color=color, alpha=0.85, linewidth=0)
        self._symbols[name] = Patch(color=color, alpha=0.85, linewidth=0)

    def line(self, rows: pd.DataFrame, column: str, name: str, color: ColorType | None = None) -> ColorType:
        """Draw a line, by default in the next colour, and return its colour."""
        values = _floats(rows[column])
        finite = np.pad(np.isfinite(values), 1)
        alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]  # a line needs two points, so these would not show
        dots: dict[str, Any] = {"marker": "o", "markersize": 3, "markevery": list(alone)} if alone.any() else {}
        (line,) = self.ax.plot(self.middles(rows.index), values, color=color, linewidth=1.6, label=name, **dots)
        self._lines.append((name, Line2D([], [], color=line.get_color())))
        self.mark("inf", rows.index[values == np.inf], line.get_color())
        self.mark("neg_inf", rows.index[values == -np.inf], line.get_color())
        return line.get_color()

    def side_line(self, rows: pd.DataFrame, column: str, color: ColorType, style: LineStyleType) -> None:
        self.ax.plot(self.middles(rows.index), _floats(rows[column]), color=color, linestyle=style, linewidth=1)
        self._symbols[column] = Line2D([], [], color=_NEUTRAL, linestyle=style, linewidth=1)

    def band(self, low: pd.Series, high: pd.Series, color: ColorType, meaning: str) -> None:
        alpha = 0.12 if meaning == "min to max" else 0.22
        self.ax.fill_between(
            self.middles(low.index), _floats(low), _floats(high), color=color, alpha=alpha, linewidth=0
        )
        self._symbols[meaning] = Patch(color=_NEUTRAL, alpha=alpha, linewidth=0)

    def mark(
        self,
        kind: str,
        positions: np.ndarray | pd.Index | list[int],
        color: ColorType,
        heights: np.ndarray | None = None,
    ) -> None:
        if not len(positions):
            return
        text, marker, height = _NON_FINITE_MARKS[kind]
        transform = self.ax.get_xaxis_transform() if heights is None else self.ax.transData
        if heights is None:
            positions, heights = self.middles(positions), np.full(len(positions), height)
        self.ax.plot(positions, heights, linestyle="", marker=marker, color=color, transform=transform, gid=kind)
        self._symbols[text] = Line2D([], [], color=_NEUTRAL, linestyle="", marker=marker)

    def finish(self, y_label: str, *, grid: bool = True, beside: bool = False) -> Axes:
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
        self._legend(beside)
        return ax

    def _legend(self, beside: bool) -> None:
        entries = self._lines[:_MAX_LEGEND_LINES]
        if len(self._lines) > len(entries):
            entries.append((f"and {len(self._lines) - len(entries)} more", Line2D([], [], linestyle="")))
        entries += self._symbols.items()
        if not entries:
            return
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if beside else {"loc": "best"}
        # The names go in afterwards: matplotlib drops those that start with an underscore.
        legend = self.ax.legend([handle for _, handle in entries], ["-"] * len(entries), fontsize="small", **place)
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


def _groups(frame: pd.DataFrame) -> Iterator[tuple[tuple[Hashable, ...], pd.DataFrame]]:
    """Each group's key, and its rows indexed by x alone. Environments come in natural order: env-2 before env-10."""
    index = frame.index
    rows = pd.DataFrame(frame.to_numpy(), index=index.get_level_values(-1), columns=frame.columns)
    members: dict[tuple[Hashable, ...], list[int]] = {}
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


def _lines(frame: pd.DataFrame) -> Iterator[tuple[tuple[Hashable, ...], pd.DataFrame]]:
    """As `_groups`, with a row of NaN where points were left out and none remained, so that a line breaks there."""
    gaps = pd.Index(frame.attrs.get("non_finite_positions", ()), dtype=np.int64)
    for key, rows in _groups(frame):
        yield key, rows.reindex(rows.index.union(gaps)) if len(gaps) else rows


def _group_name(frame: pd.DataFrame, key: tuple[Hashable, ...], *, bare: bool = False) -> str:
    parts = []
    for level, value in zip(frame.index.names, key, strict=False):
        if isinstance(value, pd.Interval):
            value = f"[{_short(value.left)}, {_short(value.right)})"
        text = "(unset)" if pd.isna(value) else str(value)
        parts.append(text if bare or level in ("environment_id", "group", "series") else f"{level}: {text}")
    return ", ".join(parts)


def _short(edge: float) -> float:
    return float(f"{edge:.4g}") if isinstance(edge, float) and abs(edge) < 1000 else edge


def _value_label(frame: pd.DataFrame, reduction: str, *, across: bool = True) -> str:
    series = frame.attrs.get("series")
    unit = next((column for column in _COUNT_COLUMNS if column in frame.columns), None)
    if series and unit == "environments" and not across:
        return _series_in_words(series)
    reduced = _WORDS.get(reduction, reduction) + (f" across {unit}" if unit else "")
    return f"{_series_in_words(series)}\n{reduced}" if series else reduced


def _series_in_words(text: str) -> str:
    """`reward(scale=ENV_STEP, filter=(agent="red")):sum` is "Reward (sum, agent red)"."""
    selector = parse_series(text)
    function = selector.function.value if isinstance(selector, SeriesSummary) else "avg"
    details = [] if function == "avg" else [_WORDS.get(function, function)]
    for test in selector._tests:
        if test[:2] == (EVALUATION_LABEL, "="):
            details.append("evaluation" if test.values == ("true",) else "training")
        else:
            details.append(f"{test.key} {test.values[0]}" if test.operator == "=" else test.render())
    return _as_words(selector.metric.removesuffix("/*")) + (f" ({', '.join(details)})" if details else "")


def _as_words(name: str) -> str:
    """Only a plain name such as `episode_reward` is changed."""
    return name.replace("_", " ").capitalize() if re.fullmatch(r"[a-z]{2,}(_[a-z]+)*", name) else name


def _floats(values: pd.Series) -> np.ndarray:
    return values.to_numpy(dtype=float, na_value=np.nan)


def _cell_edges(positions: np.ndarray, bucket_width: float) -> np.ndarray:
    """A cell runs from its position to the next, unless a whole cell would fit between: that gap stays blank."""
    gaps = np.diff(positions)
    usual_gap = np.sort(gaps)[(len(gaps) - 1) // 2] if len(gaps) else 1
    width = max(usual_gap, np.ceil(bucket_width))
    before_gap = np.append(gaps >= 2 * width, True)
    return np.union1d(positions, positions[before_gap] + width)
