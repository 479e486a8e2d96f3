"""HTML in which text stays text: only what `tag` made is taken as markup."""

import html
from collections.abc import Iterable, Sequence

import pandas as pd


class Markup(str):
    """HTML that is safe as it is."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. An attribute's underscores become hyphens, and a last one is dropped, as in `class_`."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{''.join(pairs)}>{_joined(children)}</{name}>")


def _joined(content: object) -> str:
    if isinstance(content, list | tuple):
        return "".join(map(_joined, content))
    return content if isinstance(content, Markup) else html.escape(_as_text(content))


def _as_text(value: object) -> str:
    if isinstance(value, set | frozenset):
        return ", ".join(sorted(value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def in_notebook(*content: object) -> Markup:
    """The classes keep a notebook from reading the `$` of a name as mathematics."""
    return tag("div", content, class_="tex2jax_ignore mathjax_ignore")


def table(headings: Sequence[object], rows: Iterable[Iterable[object]]) -> Markup:
    lines = [tag("tr", [tag("td", cell) for cell in row]) for row in rows]
    return tag("div", tag("table", tag("tr", [tag("th", each) for each in headings]), lines), style="overflow-x:auto")


def frame_table(frame: pd.DataFrame) -> Markup:
    """A frame's columns, with missing values left blank."""
    return table(list(frame.columns), frame.astype(object).where(frame.notna(), "").itertuples(index=False))
