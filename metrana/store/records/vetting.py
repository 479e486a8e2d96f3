"""What a team's server demands of a batch before it writes any: that a logging call could have made it.

The kinds of record trust their input, since a writer checks each call. A server cannot know that its caller did.
"""

import functools
import itertools
import json
import math
import re
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import zstandard

from metrana.model import limits
from metrana.model.attributes import (
    KIND_NAMES,
    STRING,
    STRING_SET,
    TIMESTAMP,
    StoredAttribute,
    decode_attribute,
    encode_attribute,
    unpack_attribute,
)
from metrana.model.histograms import Bins
from metrana.model.series import Scale, SeriesIdentity, is_system
from metrana.model.summaries import SummaryLayout, is_summarised
from metrana.model.text import is_storable
from metrana.store.points import first_out_of_order
from metrana.store.records import sizing, wire
from metrana.store.records.batch import Batch, Envelope
from metrana.store.records.environment_attributes import EnvironmentAttributes
from metrana.store.records.episode_media import Videos
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.events import NO_TERM_YET, Event, Events
from metrana.store.records.histograms import HistogramRow, Histograms
from metrana.store.records.kind import Records, Rows
from metrana.store.records.new_terms import NewTerms
from metrana.store.records.run_attributes import RunAttributes
from metrana.store.records.run_points import RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.store.records.summaries import Summaries
from metrana.store.records.system_points import SystemPoints
from metrana.store.tables import TAGS_PATH

UID = re.compile(r"[0-9a-f]{32}")

_MAX_SEQUENCE = 2**40
_STATUSES = (None, "running", "finished", "failed", "interrupted")
_LATEST_TIMESTAMP = 9_200_000_000_000  # in milliseconds; pandas holds none later
_ATTRIBUTE_TIMES = (-62_135_596_800_000_000, 253_402_300_800_000_000)  # in microseconds: the years 1 to 9999
_NAME_FIELDS = ("environment", "path", "metric", "tag", "name")
_POSITIONS = (-limits.MAX_POSITION, limits.MAX_POSITION)  # a negative one stands for none
_FIELD_RANGES = {
    **dict.fromkeys(("episode", "env_step", "rl_step", "first_rl_step"), _POSITIONS),
    "evaluation": (0, 1),
    "timestamp": (0, _LATEST_TIMESTAMP),
}


class VettedBatch(typing.NamedTuple):
    envelope: Envelope
    batch: Batch
    latest_time: int  # of all that it states in store time, for a comparison with the store's clock


def decode_and_vet(data: bytes) -> VettedBatch:
    """In bounded time and memory, whatever the bytes. Raises `wire.DamagedBatchError` or `wire.NewerBatchError`."""
    envelope, batch = wire.decode(data, bounded=True)
    try:
        _vet_envelope(envelope)
        logged_at = max(map(_vet, batch), default=0)
        _demand(sizing.repeated_text_size(batch) <= sizing.MAX_BYTES, "its attributes expand past the limit")
    except (*wire.MALFORMED, zstandard.ZstdError) as error:
        raise wire.DamagedBatchError(f"the batch is damaged: it is malformed ({type(error).__name__})") from None
    return VettedBatch(envelope, batch, max(logged_at, envelope.began_at, envelope.sealed_at))


def _demand(holds: object, fault: str) -> None:
    if not holds:
        raise wire.DamagedBatchError(f"the batch is damaged: {fault}")


def _vet_envelope(envelope: Envelope) -> None:
    _vet_rows([envelope])
    _demand(UID.fullmatch(envelope.run) and UID.fullmatch(envelope.writer), "it names no run or no writer")
    _demand(0 <= envelope.sequence <= _MAX_SEQUENCE, "its sequence number is out of range")
    _demand(min(envelope.rewinds, envelope.began_at, envelope.sealed_at) >= 0, "its envelope has a negative number")
    _demand(envelope.status in _STATUSES, "its status is unknown")


@functools.singledispatch
def _vet(records: Records) -> int:
    """Returns the latest time at which any of it claims to have been logged."""
    raise NotImplementedError(f"{type(records).__name__} needs its checks here, before a server may take it")


@_vet.register
def _(records: Rows) -> int:
    _vet_rows(records.rows)
    if isinstance(records, Videos):
        _vet_chunks(records)
    if isinstance(records, RunAttributes):
        _demand(all(row.path != TAGS_PATH for row in records.rows), "it sets the tags as an attribute")
    if isinstance(records, Events):
        _vet_events(records.rows)
    if isinstance(records, Histograms):
        for row in records.rows:
            _vet_histogram(row)
    if isinstance(records, SystemPoints):
        _vet_series([point.identity for point in records.rows], Scale.ML_STEP)
        _demand(all(is_system(point.metric) for point in records.rows), "a system metric is unknown")
        _vet_integers(2 * records.changes, np.ravel([(point.step, point.rl_step + 1) for point in records.rows]))
    if isinstance(records, NewTerms):
        _vet_series([term.identity for term in records.rows], Scale.EPISODE)
    return max(getattr(row, "logged_at", 0) for row in records.rows)


@_vet.register
def _(records: StepPoints) -> int:
    for series, environments, points in records.blocks:
        _vet_series(series, Scale.ENVIRONMENT_STEP)
        _vet_names(environments, distinct=True)
        count, together = (
            len(points.value),
            [series[at : at + points.width] for at in range(0, len(series), points.width)],
        )
        _demand(all(len(set(group)) == len(group) for group in together), "a series is logged together with itself")
        _vet_values(points.value, (count, points.width))
        _vet_integers(count, points.stream, high=2**62)
        _vet_integers(count, points.episode, low=-1)
        _vet_integers(count, points.env_step, points.rl_step)
        _vet_integers(count, points.timestamp, high=_LATEST_TIMESTAMP)
        _demand(first_out_of_order(points) is None, "its steps are out of order")
    return 0


@_vet.register
def _(records: EpisodePoints) -> int:
    _vet_names(records.environments, distinct=True)
    for block in records.blocks:
        _vet_series(block.series, Scale.EPISODE)
        count = len(block.episode)
        _vet_values(block.values, (len(block.series), count))
        _vet_integers(count, block.environment, block.episode, block.rl_step, block.counted, block.age)
        _vet_integers(count, block.timestamp, high=_LATEST_TIMESTAMP)
    return 0


@_vet.register
def _(records: RunPoints) -> int:
    _vet_series(records.series, Scale.ML_STEP)
    columns, count = records.columns, records.points
    _vet_values(columns.value, (count,))
    _vet_integers(count, columns.series, columns.step, columns.logged_at)
    _vet_integers(count, columns.rl_step, low=-1)
    _vet_integers(count, columns.timestamp, high=_LATEST_TIMESTAMP)
    return int(columns.logged_at.max())


@_vet.register
def _(records: EnvironmentAttributes) -> int:
    versions, count = records.versions, records.changes
    _vet_names(records.environments, distinct=True)
    _vet_names([path for path, _ in records.paths])
    _demand(all(type(evaluation) is bool for _, evaluation in records.paths), "an attribute's path is malformed")
    _demand(len(set(records.paths)) == len(records.paths), "an attribute's path is listed twice")
    _vet_integers(count, versions.environment, high=len(records.environments) - 1)
    _vet_integers(count, versions.path, high=len(records.paths) - 1)
    _vet_integers(count, versions.kind, high=len(KIND_NAMES) - 1)
    _vet_integers(count, versions.episode, versions.logged_at, records.flags)
    _vet_integers(count, versions.rl_step, low=-1)
    _vet_values(versions.number, (count,))
    _demand(versions.text.shape == (count,), "its columns differ in length")
    has_text = np.not_equal(versions.text, np.array(None))
    _demand(has_text[np.isin(versions.kind, (STRING, STRING_SET))].all(), "an attribute lacks its text")
    for kind, text in set(zip(versions.kind[has_text].tolist(), versions.text[has_text].tolist(), strict=True)):
        _demand(type(text) is str, "an attribute's text is no text")
        _vet_attribute(unpack_attribute(kind, 0.0, text))
    _demand(np.isfinite(versions.number[(versions.kind > 0) & (versions.kind < STRING)]).all(), "an integer is NaN")
    times = versions.number[(versions.kind == TIMESTAMP) & ~has_text]
    _demand(((times >= _ATTRIBUTE_TIMES[0]) & (times < _ATTRIBUTE_TIMES[1])).all(), "a time is out of range")
    return int(versions.logged_at.max())


@_vet.register
def _(records: Summaries) -> int:
    for block in records.blocks:
        layout, count = _vetted_layout(block.layout), len(block.values)
        _vet_names(block.environments)
        is_listed = type(block.environments) is list and len(block.environments) == count
        _demand(is_listed and type(block.sampled) is bool, "its summaries are malformed")
        episode, rl_step, timestamp, whole, finite = block.place
        _vet_integers(count, episode, rl_step)
        _vet_integers(count, timestamp, high=_LATEST_TIMESTAMP)
        _vet_integers(count, whole, finite, high=1)
        fits = block.values.shape == (count, layout.width * len(layout.statistics))
        _demand(fits and block.values.dtype in (np.float32, np.float64), "its summaries do not fit their layout")
    return 0


def _vetted_layout(text: str) -> SummaryLayout:
    """It must read back, or every listing of the run's series would fail."""
    name, labels, shape, is_image, bounds = SummaryLayout.from_json(text)
    _vet_series([SeriesIdentity(name, Scale.EPISODE, labels)], Scale.EPISODE)
    _demand(all(len(label) == 2 for label in labels), "a summary's label is malformed")
    _demand(len(shape) <= 64 and all(type(size) is int and size > 0 for size in shape), "a shape is impossible")
    _demand(all(type(bound) is float for side in bounds or () for bound in side), "an action's bound is no number")
    layout = SummaryLayout.of(name, labels, shape, is_image is True, bounds)
    _demand(is_summarised(name) and layout.to_json() == text, "a summary's layout is malformed")
    return layout


def _vet_events(events: Sequence[Event]) -> None:
    _vet_names([event.kind for event in events])
    for event in events:
        _demand(event.rl_step >= -1 and event.logged_at >= 0, "an event's step or time is out of range")
        _demand(len(event.text) <= limits.MAX_ATTRIBUTE_LENGTH, "an event's text is too long")
        _demand(
            (event.subject, event.before, event.after) == ("", None, None), "only the store notes changes of config"
        )
        if event.kind == NO_TERM_YET:
            labels, listed = json.loads(event.text)
            _vet_series([NewTerms.row("term", labels).identity], Scale.EPISODE)
            names, episodes = zip(*listed, strict=True)
            _vet_names(names)
            _vet_integers(len(names), np.array(episodes))


def _vet_histogram(row: HistogramRow) -> None:
    identity = SeriesIdentity.from_row(row.metric, Scale.ML_STEP, row.labels)
    _vet_series([identity], Scale.ML_STEP)
    _demand(identity.labels_json == row.labels, "a histogram's labels are malformed")
    _vet_integers(5, np.array([row.step or 0, row.rl_step or 0, row.nan, row.inf, row.neg_inf]))
    bins, statistics = Bins.unpack(row.data), (row.low, row.high, row.mean, row.std)
    are_counts = (bins.counts > 0) & (bins.counts <= limits.MAX_POSITION)
    _demand(
        np.isfinite(bins).all() and (are_counts & (bins.low <= bins.high)).all(), "a histogram's bins are malformed"
    )
    _demand(math.isclose(row.size, bins.counts.sum()), "a histogram's counts do not add up")
    if row.size:
        is_finite = np.isfinite(np.array(statistics, float)).all()
        _demand(is_finite and statistics[:2] == (bins.low.min(), bins.high.max()), "a histogram's range is wrong")
    else:
        _demand(set(statistics) == {None}, "an empty histogram has statistics")


def _vet_integers(count: int, *columns: np.ndarray, low: int = 0, high: int = limits.MAX_POSITION) -> None:
    for column in columns:
        _demand(column.dtype == np.int64 and column.shape == (count,), "its columns differ in length or in type")
        _demand(low <= column.min() and column.max() <= high, "a step, an index or a time is out of range")


def _vet_values(values: np.ndarray, shape: tuple[int, ...]) -> None:
    _demand(values.dtype == np.float64 and values.shape == shape and values.size, "its values do not fit their steps")


def _vet_names(names: Sequence[Any], *, distinct: bool = False, shortest: int = 1) -> None:
    _demand(is_storable("".join(names)), "a name has a character that cannot be stored")
    lengths = set(map(len, names))
    _demand(all(shortest <= length <= limits.MAX_NAME_LENGTH for length in lengths), "a name is empty or too long")
    _demand(not distinct or len(set(names)) == len(names), "an environment is listed twice")


def _vet_series(series: Sequence[SeriesIdentity], scale: Scale) -> None:
    _demand(len(set(series)) <= limits.MAX_SERIES_PER_RUN, "it has more series than a run may")
    _demand(all(one.scale is scale for one in series), "a series has the wrong scale")
    _demand(all(len(one.labels) <= limits.MAX_LABELS + 1 for one in series), "a series has too many labels")
    _vet_names([one.metric for one in series])
    _vet_names([text for one in series for label in one.labels for text in label], shortest=0)


def _vet_attribute(value: StoredAttribute) -> None:
    """It must read back, or every query of the project's runs would fail."""
    _vet_rows([value])
    decoded = decode_attribute(value.kind, value.int_value, value.text_value)
    _demand(encode_attribute(decoded).kind == value.kind, "an attribute's value is not of its kind")
    if value.kind == "string_set":
        _demand(type(members := json.loads(value.text_value or "")) is list, "a set is malformed")
        _demand(is_storable("".join(members)), "a set has a character that cannot be stored")


def _vet_chunks(videos: Videos) -> None:
    offset = 0
    for chunk, following in itertools.zip_longest(videos.rows, videos.rows[1:]):
        _demand(chunk.byte_offset == offset and chunk.container in ("mp4", "webm"), "a video is malformed")
        offset += len(chunk.data)
        if following is None or following[:5] != chunk[:5] or not following.byte_offset:
            _demand(offset == chunk.size, "a video is not whole")
            offset = 0


def _vet_rows(rows: Sequence[Any]) -> None:
    """Named tuples of one class: each field must have the type that the class gives it, and fit its column."""
    kind: type = type(rows[0])
    for (field, allowed), column in zip(_field_types(kind).items(), zip(*rows, strict=True), strict=True):
        given_types = set(map(type, column))
        _demand(allowed is None or given_types <= allowed, f"a record's {field} has the wrong type")
        if field in _NAME_FIELDS:
            _vet_names(column)
        elif str in given_types:
            _demand(all(map(is_storable, _of_type(str, column))), f"a record's {field} cannot be stored")
        if int in given_types:
            low, high = _FIELD_RANGES.get(field, (-(2**63), 2**63 - 1))
            _demand(all(low <= one <= high for one in _of_type(int, column)), f"a record's {field} is out of range")
        if field in ("labels", "components"):
            for text in set(column):
                _vet_mapping(field, json.loads(text))
        for value in _of_type(StoredAttribute, column):
            _vet_attribute(value)


def _vet_mapping(field: str, mapping: dict[str, str]) -> None:
    _vet_names([*mapping, *mapping.values()], shortest=0)
    if field == "components":
        _demand(not any(math.isfinite(float(value)) for value in mapping.values()), "a trace's fault is a finite value")


def _of_type(kind: type, values: Iterable[Any]) -> list[Any]:
    return [value for value in values if type(value) is kind]


@functools.cache
def _field_types(row: type) -> dict[str, set[type] | None]:
    """The types that JSON may give each field. None for a field that is more than a plain value."""
    fields: dict[str, set[type] | None] = {}
    for field, hint in typing.get_type_hints(row).items():
        allowed = set(typing.get_args(hint)) if isinstance(hint, types.UnionType) else {hint}
        is_plain = allowed <= {str, int, float, bool, bytes, type(None), StoredAttribute}
        fields[field] = (allowed | {int, bool} if allowed & {int, float, bool} else allowed) if is_plain else None
    return fields
