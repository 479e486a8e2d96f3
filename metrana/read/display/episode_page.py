"""One episode as HTML: its results, charts, text and video."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np
import pandas as pd

from metrana.model.video import Video
from metrana.read.display.charts import COLOURS, Line, chart, figure
from metrana.read.display.markup import Markup, in_notebook, table, tag

_Item = TypeVar("_Item", str, Video)

# A notebook is saved with its output, so each kind is cut short, and says so.
_MOST_CHARTS = 48
_MOST_SUMMARIES = 48
_MOST_TEXTS = 100
_MOST_CHARACTERS = 20_000
_MOST_VIDEO_BYTES = 25_000_000


def episode_page(
    *,
    title: str,
    facts: Mapping[str, object],
    steps: pd.DataFrame,
    sparse_steps: Mapping[str, np.ndarray],
    summaries: pd.DataFrame,
    traces: Mapping[str, np.ndarray],
    traced_steps: Mapping[str, np.ndarray],
    texts: Mapping[str, str | dict[int, str]],
    videos: Mapping[str, Video | dict[int, Video]],
    notes: Sequence[str] = (),
) -> Markup:
    """The arguments are those of a `FetchedEpisode`. `facts` go in a table, and `notes` under the title."""
    # A step at which a series has no point is NaN in the frame, and no fault.
    columns = {name: steps[name].loc[sparse_steps.get(name, slice(None))] for name in steps.columns}
    drawn = [(name, column.index.to_numpy(), column.to_numpy()) for name, column in columns.items()]
    drawn += [(name, traced_steps[name], values) for name, values in traces.items()]
    charts = [_chart(*one) for one in drawn[:_MOST_CHARTS]]
    rows = [tag("tr", tag("th", name), tag("td", value)) for name, value in facts.items()]
    return in_notebook(
        tag("h4", title),
        [tag("p", tag("i", note)) for note in notes],
        tag("div", tag("table", rows), style="overflow-x:auto"),
        *_videos(videos),
        tag("div", charts, style="display:flex;flex-wrap:wrap;gap:0 10px"),
        _more(len(drawn) - _MOST_CHARTS, "charts"),
        *_summaries(summaries, traces),
        *_texts(texts),
    )


def _summaries(summaries: pd.DataFrame, traces: Mapping[str, np.ndarray]) -> Iterator[Markup]:
    """Those of what has no trace. Any with a NaN or an infinity come first, so that the limit does not hide them."""
    rows = summaries[[re.sub(r"\[[\d, ]+\](?=\{|$)", "", name) not in traces for name in summaries.index]]
    if len(rows):
        rows = rows.iloc[np.argsort(np.isfinite(rows["mean"].to_numpy()), kind="stable")]
        cells = [
            (name, *row[:3], *("" if np.isnan(one) else one for one in row[3:])) for name, *row in rows.itertuples()
        ]
        yield table(["component", *rows.columns], cells[:_MOST_SUMMARIES])
        yield _more(len(rows) - _MOST_SUMMARIES, "components")


def _more(count: int, what: str) -> Markup:
    return tag("p", tag("i", f"{count:,} more {what} not shown")) if count > 0 else Markup()


def _captioned(named: Mapping[str, _Item | dict[int, _Item]]) -> Iterator[tuple[Markup, _Item]]:
    for name, held in named.items():
        if isinstance(held, dict):
            yield from ((tag("p", tag("b", name), f" at step {env_step}"), item) for env_step, item in held.items())
        else:
            yield tag("p", tag("b", name)), held


def _texts(texts: Mapping[str, str | dict[int, str]]) -> Iterator[Markup]:
    captioned = _captioned(texts)
    for caption, text in islice(captioned, _MOST_TEXTS):
        yield caption
        yield tag("pre", text[:_MOST_CHARACTERS], style="white-space:pre-wrap")
        yield _more(len(text) - _MOST_CHARACTERS, "characters")
    yield _more(sum(1 for _ in captioned), "texts")


def _videos(videos: Mapping[str, Video | dict[int, Video]]) -> Iterator[Markup]:
    room = _MOST_VIDEO_BYTES
    for caption, video in _captioned(videos):
        room -= len(video.data)
        yield caption
        yield Markup(video._repr_html_()) if room >= 0 else tag("p", tag("i", "Too large to show: save it."))


def _chart(name: str, steps: np.ndarray, values: np.ndarray) -> Markup:
    """A line for each of the first components, as many as there are colours."""
    if values.dtype.kind not in "biuf" or values.ndim > 3 or not values.size:
        return figure(name, f"{values.dtype} {list(values.shape)}")
    components = values.reshape(len(values), -1)
    count = components.shape[1]
    shown = range(min(count, len(COLOURS)))
    lines = [Line(f"[{index}]", steps, components[:, index].astype(np.float64)) for index in shown]
    note = "by step" + (f", {len(shown)} of {count} components" if len(shown) < count else "")
    if len(broken := np.flatnonzero(~np.isfinite(components[:, len(shown) :]).all(axis=1))):
        note += f"; one that is not shown is NaN or infinite at step {steps[broken[0]]}"
    return chart(name, note, lines)
