"""Line charts as inline SVG. A line breaks at each NaN and infinity, and a red mark on the axis says where."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from metrana.model.arrays import Floats
from metrana.read.display.markup import Markup, tag

# Each of these can be read on a light page and on a dark one.
COLOURS = ("#4c7be8", "#e07b16", "#1aa57e", "#d2549a", "#8f6bdc", "#1a9cbd", "#a8961c", "#b56c4c")
_RED, _ORANGE = "#d62728", "#e8590c"
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 10, 22  # the margins, in pixels


class Line(NamedTuple):
    label: str
    x: np.ndarray  # in rising order
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None  # the low and high edge of a shaded area
    is_tainted: np.ndarray | None = None  # whether each point is a bucket that left out a NaN or an infinity

    @property
    def has_non_finite(self) -> np.ndarray:
        return ~np.isfinite(self.y) | (False if self.is_tainted is None else self.is_tainted)


def chart(
    title: str, note: str, lines: Sequence[Line], *, marked: Sequence[tuple[int, int]] = (), is_large: bool = False
) -> Markup:
    """A figure with a caption. `marked` are ranges of x to shade."""
    width, height = (1040, 280) if is_large else (340, 170)
    values = np.concatenate([[], *(part for line in lines for part in (line.y, *(line.band or ())))])
    if not np.isfinite(values).any():
        return figure(title, note, tag("p", "No finite values."), width=width)
    across = _Scale(np.concatenate([line.x for line in lines]), _LEFT, width - _RIGHT)
    up = _Scale(values[np.isfinite(values)], height - _BOTTOM, _TOP)
    shapes = [*(_shading(across, up, first, last) for first, last in marked), *_axes(across, up)]
    legend = []
    for index, line in enumerate(lines):
        colour = COLOURS[index % len(COLOURS)]
        shapes += _line(line, across, up, colour)
        if len(lines) > 1:
            legend.append(tag("span", "■ ", line.label, style=f"color:{colour};margin-right:12px;font-size:12px"))
    gaps = np.concatenate([line.x[line.has_non_finite] for line in lines])
    if len(gaps):
        marks = "".join(f"M{x:g},{up.start}v-8" for x in np.unique(np.rint(across.pixels(gaps))).tolist())
        shapes.append(tag("path", d=marks, stroke=_RED, class_="gaps"))
        note += "; red: NaN or infinite"
    drawing = tag("svg", shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=title, style="width:100%")
    return figure(title, note, drawing, tag("div", legend, class_="legend") if legend else Markup(), width=width)


def figure(title: str, note: str, *content: Markup, width: int = 340) -> Markup:
    caption = tag("figcaption", tag("b", title), " ", tag("span", note, style="opacity:0.7"))
    return tag("figure", caption, content, style=f"margin:8px 0;width:{width}px;max-width:100%")


class _Scale:
    """From values to pixels. It works with halves, since the span of two floats can exceed the largest one."""

    def __init__(self, values: np.ndarray, start: int, end: int) -> None:
        self._low, self._high = float(values.min()), float(values.max())
        self._half_span = self._high / 2 - self._low / 2
        self.start, self.end = start, end

    def pixels(self, values: np.ndarray) -> Floats:
        """NaN where a value is not finite."""
        values = np.asarray(values, dtype=np.float64)
        share = (values / 2 - self._low / 2) / self._half_span if self._half_span else np.full(values.shape, 0.5)
        pixels = np.round(self.start + np.clip(share, 0, 1) * (self.end - self.start), 1)
        return np.where(np.isfinite(values), pixels, np.nan)

    def pixel(self, value: float) -> float:
        return float(self.pixels(np.array(value)))

    def ticks(self) -> list[float]:
        """About five round values."""
        rough = self._half_span / 2.5
        if rough <= max(1e-300, 1e-6 * abs(self._low)):
            return list({self._low, self._high})
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= rough)
        return [index * step for index in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]


def _shading(across: _Scale, up: _Scale, first: int, last: int) -> Markup:
    left, right = across.pixel(first - 0.5), across.pixel(last + 0.5)
    size = {"width": round(right - left, 1), "height": up.start - up.end}
    return tag("rect", x=left, y=up.end, **size, fill=_ORANGE, opacity=0.14, class_="change")


def _axes(across: _Scale, up: _Scale) -> Iterator[Markup]:
    """In the colour of the page's text, so that they suit a dark page too."""
    font = {"fill": "currentColor", "opacity": 0.7, "font_size": 11}
    for tick in up.ticks():
        y = up.pixel(tick)
        yield tag("path", d=f"M{across.start},{y}H{across.end}", stroke="currentColor", opacity=0.14)
        yield tag("text", _tick_label(tick), x=across.start - 6, y=y + 4, text_anchor="end", **font)
    for tick in filter(float.is_integer, across.ticks()):
        yield tag("text", _tick_label(tick), x=across.pixel(tick), y=up.start + 17, text_anchor="middle", **font)


def _tick_label(value: float) -> str:
    if 1e6 <= abs(value) < 1e12:
        return f"{value / 1e6:.6g}M" if abs(value) < 1e9 else f"{value / 1e9:.6g}B"
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e6 else f"{value:.6g}"


def _line(line: Line, across: _Scale, up: _Scale, colour: str) -> Iterator[Markup]:
    x, y = across.pixels(line.x), up.pixels(line.y)
    if line.band is not None:
        low, high = map(up.pixels, line.band)
        outlines = (
            _path(np.r_[x[part], x[part][::-1]], np.r_[low[part], high[part][::-1]]) for part in _unbroken(low + high)
        )
        edge = {"stroke": colour, "stroke_width": 0.6, "stroke_opacity": 0.4}  # or a thin spike would not show
        yield tag("path", d="".join(outlines), fill=colour, fill_opacity=0.16, class_="band", **edge)
    # The mean of a bucket's other values stands alone, since a line through it would cross the NaN.
    apart = line.has_non_finite & ~np.isnan(y)
    lone = "".join(_path(x[at : at + 1], y[at : at + 1]) for at in np.flatnonzero(apart).tolist())
    y = np.where(apart, np.nan, y)
    if len(x) > 2 * (across.end - across.start):
        x, y = _extremes_by_pixel(x, y)
    parts = _unbroken(y)
    pen = {"fill": "none", "stroke": colour, "stroke_linecap": "round"}
    if strokes := "".join(_path(x[part], y[part]) for part in parts if part.stop - part.start > 1):
        yield tag("path", tag("title", line.label), d=strokes, stroke_width=1.6, class_="line", **pen)
    if dots := lone + "".join(_path(x[part], y[part]) for part in parts if part.stop - part.start == 1):
        yield tag("path", tag("title", line.label), d=dots, stroke_width=4, class_="dots", **pen)


def _unbroken(y: Floats) -> list[slice]:
    """The parts between NaNs."""
    edges = np.flatnonzero(np.diff(~np.isnan(y), prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _path(x: Floats, y: Floats) -> str:
    # The final move of no length makes a browser draw a single point.
    return "M" + "L".join(f"{a:g},{b:g}" for a, b in zip(x.tolist(), y.tolist(), strict=True)) + "h0"


def _extremes_by_pixel(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Each column of pixels as its least and greatest value, so that no spike is lost, then a NaN if it has one."""
    columns, starts = np.unique(np.rint(x), return_index=True)
    has_gap, always = np.logical_or.reduceat(np.isnan(y), starts), np.ones(len(starts), dtype=bool)
    values = np.column_stack([np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts), np.full(len(starts), np.nan)])
    kept = np.column_stack([always, always, has_gap])
    return np.repeat(columns, kept.sum(axis=1)), values[kept]
