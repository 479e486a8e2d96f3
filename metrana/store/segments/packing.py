"""The binary columns of a segment, from points and back."""

import operator
import struct
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats, Ints
from metrana.store.points import Points, no_points
from metrana.store.segments.cutting import Columns
from metrana.store.sparse import lengthen, shorten

Blobs = list[bytearray | None]

_DELTA_WIDTHS = (1, 2, 4, 8)
_ESCAPE = 255
_POSTGRES_ELEMENT_TYPE = {4: 700, 8: 701}
_POSTGRES_ARRAY_HEADER = struct.Struct(">5i")
_PLAIN_COLUMNS = (
    "environment_id", "episode", "env_step", "rl_step", "timestamp", "size", "stride", "jump", "episode_span",
    "time_deltas", "step_gaps",
)  # fmt: skip


def pack_positions(points: Points, first: Ints, columns: Columns, wanted: Ints) -> dict[str, Blobs]:
    """The binary columns that follow from positions, for the `wanted` ones among the segments that `cut` made."""
    size = columns["size"]
    return {
        "time_deltas": _pack_deltas(_differences(points.timestamp), first, size, wanted),
        "step_gaps": _pack_step_gaps(points, first, columns, wanted),
    }


def _pack_step_gaps(points: Points, first: Ints, columns: Columns, wanted: Ints) -> Blobs:
    """Steps seldom have gaps, and each segment's ends, or steps that are all 0, mostly show that."""
    size, stride, steps = columns["size"], columns["stride"], points.env_step
    if not (is_strided := columns["episode_span"] != 0).any():
        has_none = bool((steps[first + size - 1] - columns["env_step"] < size).all())
    else:
        has_none = not steps.any()
    if has_none:
        return [None] * len(wanted)
    gaps = _differences(steps)
    gaps -= 1
    if is_strided.any():
        gaps[1:] += (points.episode[1:] != points.episode[:-1]) * np.repeat(stride, size)[1:]
    return _pack_deltas(gaps, first, size, wanted)


def pack_values(values: Floats, first: Ints, size: Ints, wanted: Ints, dialect: str) -> dict[str, Blobs]:
    """The columns of values. For Postgres they are arrays in binary COPY form."""
    elements, start, count = shorten(values, first, size)
    with np.errstate(all="ignore"):
        narrow = elements.astype(np.float32)
        lossless = narrow.astype(np.float64).view(np.int64) == elements.view(np.int64)
    fits = np.ones(len(wanted), dtype=bool) if lossless.all() else np.logical_and.reduceat(lossless, start)[wanted]
    bounds = start[wanted], count[wanted], count[wanted] < size[wanted]
    return {
        "values32": _pack_elements(narrow, fits, *bounds, dialect),
        "values64": _pack_elements(elements, ~fits, *bounds, dialect),
    }


def packed_columns(segments: sa.FromClause, dialect: str) -> list[sa.ColumnElement[Any]]:
    """What to select from the segments table for `unpack`."""
    return [*(segments.c[name] for name in _PLAIN_COLUMNS), packed_values(segments, dialect)]


def packed_values(segments: sa.FromClause, dialect: str) -> sa.ColumnElement[Any]:
    """What to select for `unpack_values`."""
    values: list[sa.ColumnElement[Any]] = [segments.c.values32, segments.c.values64]
    if dialect == "postgresql":
        values = [sa.func.array_send(column, type_=sa.LargeBinary) for column in values]
    return sa.func.coalesce(*values, type_=sa.LargeBinary).label("packed_values")


def unpack(rows: Sequence[Sequence[Any]], dialect: str) -> tuple[Points, Ints]:
    """The points of rows that begin with `packed_columns`, in the rows' order, and each row's number of points."""
    if not rows:
        return no_points(), np.empty(0, dtype=np.int64)
    fields = list(zip(*rows, strict=True))
    environment, episode, env_step, rl_step, timestamp, size, stride, jump, episode_span = (
        np.array(field, dtype=np.int64) for field in fields[:9]
    )
    time_deltas, step_gaps, values = fields[9:12]

    def spread(column: Any) -> Any:
        return np.repeat(column, size)

    first = np.cumsum(size) - size
    index = np.arange(size.sum()) - spread(first)
    position, within = np.divmod(index, spread(stride))
    along_episodes = episode_span != 0
    points = Points(
        spread(environment),
        spread(episode) + position * spread(jump * along_episodes),
        spread(env_step) + np.where(spread(along_episodes), within, index) + _sum_deltas(step_gaps, first, size),
        spread(rl_step) + position * spread(jump * ~along_episodes),
        spread(timestamp) + _sum_deltas(time_deltas, first, size),
        unpack_values(np.frombuffer(b"".join(values), np.uint8), np.array(list(map(len, values))), size, dialect),
    )
    return points, size


def _differences(values: Ints) -> Ints:
    """As `np.diff` with a 0 in front, without its copy."""
    differences = np.empty_like(values)
    differences[0] = 0
    np.subtract(values[1:], values[:-1], out=differences[1:])
    return differences


def _slices(data: Any, start: Ints, stop: Ints) -> list[bytearray]:
    """They are bytearrays because `sqlite3` binds those without looking for an adapter."""
    buffer, width = bytearray(data.view(np.uint8).data), data.itemsize
    return [buffer[begin:end] for begin, end in zip((start * width).tolist(), (stop * width).tolist(), strict=True)]


def _place(blobs: Blobs, chosen: Any, pieces: list[bytearray]) -> None:
    if len(pieces) == len(blobs):
        blobs[:] = pieces
    else:
        for index, piece in zip(np.flatnonzero(chosen).tolist(), pieces, strict=True):
            blobs[index] = piece


def _pack_deltas(deltas: Ints, first: Ints, size: Ints, wanted: Ints) -> Blobs:
    """A difference for each point after a segment's first; NULL where all are 0. The length tells the form.

    One form is signed integers at the narrowest width that fits. The other, for a slow clock or one that pauses, is
    shorter than two bytes each: a byte for each difference's excess over the least, then as int32 the least and every
    excess that did not fit, whose byte is 255.
    """
    blobs: Blobs = [None] * len(wanted)
    deltas[first] = 0
    if not deltas.any():
        return blobs
    largest, start, stop = np.maximum.reduceat(np.abs(deltas), first)[wanted], first[wanted] + 1, (first + size)[wanted]
    if (uneven := (largest > 127) & (largest < 2**30)).any():
        deltas[first] = 2**30
        least = np.minimum.reduceat(deltas, first)
        excess = deltas - np.repeat(least, size)
        excess[first] = least
        is_extra = excess >= _ESCAPE
        is_extra[first] = True
        extras = np.add.reduceat(is_extra, first, dtype=np.int64)
        extras, ends = extras[wanted], extras.cumsum()[wanted]
        chosen = uneven & (4 * extras < stop - start)
        heads = _slices(np.minimum(excess, _ESCAPE).astype(np.uint8), start[chosen], stop[chosen])
        tails = _slices(excess[is_extra].astype("<i4"), (ends - extras)[chosen], ends[chosen])
        _place(blobs, chosen, list(map(operator.add, heads, tails)))
        largest[chosen] = 0
    floor = 0
    for width in _DELTA_WIDTHS:
        ceiling = 2 ** (8 * width - 1) - 1
        if (chosen := (largest > floor) & (largest <= ceiling)).any():
            _place(blobs, chosen, _slices(deltas.astype(f"<i{width}"), start[chosen], stop[chosen]))
        floor = ceiling
    return blobs


def _sum_deltas(blobs: Sequence[Any], first: Ints, size: Ints) -> Ints:
    deltas = np.zeros(size.sum(), dtype=np.int64)
    widths, extra_bytes = np.divmod([len(blob) if blob else 0 for blob in blobs], np.maximum(size - 1, 1))

    def targets(chosen: Any) -> Any:
        within = np.repeat(chosen, size)
        within[first] = False
        return within

    for width in _DELTA_WIDTHS:
        if (chosen := (widths == width) & (extra_bytes == 0)).any():
            deltas[targets(chosen)] = np.frombuffer(b"".join(compress(blobs, chosen.tolist())), f"<i{width}")
    if (chosen := extra_bytes > 0).any():
        counts, extras = size[chosen] - 1, extra_bytes[chosen] // 4
        escaped = list(zip(compress(blobs, chosen.tolist()), counts.tolist(), strict=True))
        excess = np.frombuffer(b"".join(blob[:count] for blob, count in escaped), np.uint8).astype(np.int64)
        tails, at = np.frombuffer(b"".join(blob[count:] for blob, count in escaped), "<i4"), extras.cumsum() - extras
        excess[excess == _ESCAPE] = np.delete(tails, at)
        deltas[targets(chosen)] = excess + np.repeat(tails[at], counts)
    running = np.cumsum(deltas)
    return running - np.repeat(running[first], size)


def _postgres_element(width: int) -> np.dtype[Any]:
    return np.dtype([("length", ">i4"), ("value", f">f{width}")])


def _pack_elements(elements: Any, chosen: Any, start: Ints, count: Ints, is_short: Any, dialect: str) -> Blobs:
    blobs: Blobs = [None] * len(chosen)
    if not chosen.any():
        return blobs
    width, start, count = elements.itemsize, start[chosen], count[chosen]
    if dialect == "postgresql":
        cells = np.empty(len(elements), dtype=_postgres_element(width))
        cells["length"], cells["value"] = width, elements
        kind, counts = _POSTGRES_ELEMENT_TYPE[width], count.tolist()
        heads = {length: bytearray(_POSTGRES_ARRAY_HEADER.pack(1, 0, kind, length, 1)) for length in set(counts)}
        pieces = list(map(operator.add, map(heads.get, counts), _slices(cells, start, start + count)))
    else:
        pieces = _slices(np.ascontiguousarray(elements, dtype=f"<f{width}"), start, start + count)
        for index in np.flatnonzero(is_short[chosen]).tolist():
            pieces[index].append(width)  # which the blob's length no longer tells
    _place(blobs, chosen, pieces)
    return blobs


def unpack_values(data: NDArray[np.uint8], lengths: Ints, size: Ints, dialect: str) -> Floats:
    """From some rows' `packed_values`, laid end to end, and the length of each."""
    ends = np.cumsum(lengths)
    if postgres := dialect == "postgresql":
        head, tail = _POSTGRES_ARRAY_HEADER.size, np.zeros_like(lengths)
        widths = data[ends - lengths + head + 3].astype(np.int64)  # the first element's length
        count = (lengths - head) // (widths + 4)
    else:
        head, tail = 0, (lengths % 4 > 0).astype(np.int64)
        widths = np.where(tail, data[ends - 1], lengths // size)
        count = lengths // widths
    elements = np.empty(count.sum())
    for width in (4, 8):
        if (chosen := widths == width).any():
            body, unit = (lengths - head - tail) * chosen, 4 if postgres else 1
            kept = data.view(f"u{unit}")
            if body.sum() < len(data):
                parts = np.column_stack([lengths - body - tail, body, tail]).ravel() // unit
                kept = kept[np.repeat(np.tile([False, True, False], len(size)), parts)]
            decoded = kept.view(_postgres_element(width))["value"] if postgres else kept.view(f"<f{width}")
            elements[slice(None) if chosen.all() else np.repeat(chosen, count)] = decoded
    return lengthen(elements, count, size)
