"""An episode as HTML that needs no script and no library: its results, charts, text and video."""

import html
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from metrana.read.within.fetched import FetchedEpisode

_WIDTH, _HEIGHT = 300, 80
_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf")
# A notebook is saved with its output, so each kind is cut short, and says so.
_MOST_CHARTS = 48
_MOST_TEXTS = 100
_MOST_CHARACTERS = 20_000
_MOST_VIDEO_BYTES = 25_000_000


def as_html(episode: "FetchedEpisode") -> str:
    facts = {**episode.results, **episode.attributes}
    cells = "".join(f"<tr><th>{_safe(name)}</th><td>{_safe(value)}</td></tr>" for name, value in facts.items())
    drawn = [(name, episode.steps.index.to_numpy(), column.to_numpy()) for name, column in episode.steps.items()]
    drawn += [(name, episode.traced_steps[name], values) for name, values in episode.traces.items()]
    charts = "".join(_chart(str(name), steps, values) for name, steps, values in drawn[:_MOST_CHARTS])
    parts = [
        f"<h4>{_safe(episode._title())}</h4><table>{cells}</table>",
        *_videos(episode.videos),
        f'<div style="display:flex;flex-wrap:wrap;gap:12px">{charts}</div>',
        _more(len(drawn) - _MOST_CHARTS, "charts"),
        *_texts(episode.texts),
    ]
    return f"<div>{''.join(parts)}</div>"


def _safe(value: object) -> str:
    return html.escape(f"{value:.6g}" if isinstance(value, float) else str(value))


def _more(count: int, what: str) -> str:
    return f"<p><i>{count:,} more {what} not shown</i></p>" if count > 0 else ""


def _captioned(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, held in named.items():
        for env_step, item in held.items() if isinstance(held, dict) else [(None, held)]:
            yield f"<b>{_safe(name)}</b>" + ("" if env_step is None else f" at step {env_step}"), item


def _texts(texts: Mapping[str, Any]) -> Iterator[str]:
    captioned = _captioned(texts)
    for caption, text in islice(captioned, _MOST_TEXTS):
        yield f'<p>{caption}</p><pre style="white-space:pre-wrap">{_safe(text[:_MOST_CHARACTERS])}</pre>'
        yield _more(len(text) - _MOST_CHARACTERS, "characters")
    yield _more(sum(1 for _ in captioned), "texts")


def _videos(videos: Mapping[str, Any]) -> Iterator[str]:
    room = _MOST_VIDEO_BYTES
    for caption, video in _captioned(videos):
        room -= len(video.data)
        yield f"<p>{caption}</p>" + (video._repr_html_() if room >= 0 else "<p><i>Too large to show: save it.</i></p>")


def _chart(name: str, steps: np.ndarray, values: np.ndarray) -> str:
    """A line for each of the first components, and a red mark where any has no finite value."""
    if values.dtype.kind not in "biuf" or values.ndim > 3 or not values.size:
        return f"<div><b>{_safe(name)}</b><br>{_safe(values.dtype)} {list(values.shape)}</div>"
    components = values.reshape(len(values), -1)
    lines = components[:, : len(_COLOURS)].astype(np.float64)
    finite = np.isfinite(lines)
    low, high = (float(lines[finite].min()), float(lines[finite].max())) if finite.any() else (0.0, 0.0)
    x = np.rint((steps - steps[0]) / max(steps[-1] - steps[0], 1) * _WIDTH).astype(int)
    y = _HEIGHT * (1 - (lines / 2 - low / 2) / (high / 2 - low / 2)) if high > low else lines * 0 + _HEIGHT / 2
    shapes = [
        f'<polyline fill="none" stroke-linecap="round" stroke="{colour}" points="{_outline(x[shown], line[shown])}"/>'
        for line, shown, colour in zip(y.T, finite.T, _COLOURS, strict=False)
    ]
    marked = np.unique(x[~np.isfinite(components).all(axis=1)])
    shapes += [f'<path stroke="#d62728" d="M{at},{_HEIGHT}v-8"/>' for at in marked.tolist()]
    note = f"{low:.4g} to {high:.4g}, steps {steps[0]} to {steps[-1]}"
    note += f"; {lines.shape[1]} of {components.shape[1]} components" if components.shape != lines.shape else ""
    note += "; red: no finite value" if len(marked) else ""
    box = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="-2 -2 {_WIDTH + 4} {_HEIGHT + 4}"'
    return (
        f'<div style="width:{_WIDTH}px"><b>{_safe(name)}</b><br>'
        f"<svg {box}>{''.join(shapes)}</svg><br><small>{note}</small></div>"
    )


def _outline(x: np.ndarray, y: np.ndarray) -> str:
    """The least and the greatest value in each column of pixels, so that no spike is lost."""
    if not len(x):
        return ""
    columns, starts = np.unique(x, return_index=True)
    extremes = zip(columns.tolist(), np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts), strict=True)
    return " ".join(f"{at},{low:.0f} {at},{high:.0f}" for at, low, high in extremes)
