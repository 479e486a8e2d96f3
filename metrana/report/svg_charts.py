"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metrana.report.markup import Markup, tag

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 10, 22
_COLOURS = 8


class Line(NamedTuple):
    label: str
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None


def chart(
    title: str, note: str, lines: Sequence[Line], *, marked: Sequence[tuple[int, int]] = (), is_large: bool = False
) -> Markup:
    """`marked` are ranges of x to shade."""
    width, height = (1040, 280) if is_large else (340, 170)
    values = np.concatenate([[], *(part for line in lines for part in (line.y, *(line.band or ())))])
    caption = tag("figcaption", tag("b", title), " ", tag("span", note))
    if not np.isfinite(values).any():
        return tag("figure", caption, tag("p", "No finite values.", class_="muted"))
    across = _Scale(np.concatenate([line.x for line in lines]), _LEFT, width - _RIGHT)
    up = _Scale(values[np.isfinite(values)], height - _BOTTOM, _TOP)
    shapes = [
        tag(
            "rect",
            x=across(first - 0.5),
            y=_TOP,
            width=across(last + 0.5) - across(first - 0.5),
            height=up.room,
            class_="change",
        )
        for first, last in marked
    ]
    for tick in up.ticks():
        shapes.append(tag("path", d=f"M{_LEFT},{up(tick)}H{width - _RIGHT}", class_="grid"))
        shapes.append(tag("text", _label(tick), x=_LEFT - 6, y=up(tick) + 4, text_anchor="end"))
    whole_ticks = (tick for tick in across.ticks() if tick.is_integer())
    shapes += [tag("text", _label(tick), x=across(tick), y=height - 5, text_anchor="middle") for tick in whole_ticks]

    def path(x: np.ndarray, y: np.ndarray) -> str:
        points = [f"{across(a)},{up(b)}" for a, b in zip(x, y, strict=True) if math.isfinite(b)]
        return f"M{'L'.join(points)}h0" if points else ""

    for index, (label, x, y, band) in enumerate(lines):
        colour = f"line-{index % _COLOURS}"
        if band is not None:
            shapes.append(
                tag("path", d=path(np.r_[x, x[::-1]], np.r_[band[0], band[1][::-1]]), class_=f"band {colour}")
            )
        shapes.append(
            tag("path", tag("title", label), d=path(x, y), class_=f"{'line' if len(x) > 1 else 'dot'} {colour}")
        )
    legend = [tag("span", "■ ", line.label, class_=f"line-{index % _COLOURS}") for index, line in enumerate(lines)]
    drawing = tag("svg", shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
    return tag("figure", caption, drawing, tag("div", legend, class_="legend") if len(lines) > 1 else "")


def _label(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e6 else f"{value:.6g}"


class _Scale:
    """From values to pixels. It works with halves, since the span of two floats can exceed the largest one."""

    def __init__(self, values: np.ndarray, start: int, end: int) -> None:
        self._low, self._high = float(values.min()), float(values.max())
        self._half_span = self._high / 2 - self._low / 2
        self._start, self._end, self.room = start, end, abs(end - start)

    def __call__(self, value: float) -> float:
        share = (value / 2 - self._low / 2) / self._half_span if self._half_span else 0.5
        return round(self._start + min(max(float(share), 0), 1) * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        rough = self._half_span / 2.5
        if rough <= max(1e-300, 1e-6 * abs(self._low)):
            return list({self._low, self._high})
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= rough)
        return [index * step for index in range(math.ceil(self._low / step), math.floor(self._high / step) + 1)]
