"""How large a batch may be on its way to a team's server, and cutting one that is larger.

One call may log gigabytes. A writer cuts such a batch, so that a server can refuse any that is past these limits.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from metrana.store.records.batch import Batch
from metrana.store.records.environment_attributes import EnvironmentAttributes
from metrana.store.records.episode_media import Videos
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.kind import Records, Rows
from metrana.store.records.run_points import RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.store.records.summaries import Summaries

# The largest things that cannot be cut are a video of 200 MB, and a text whose JSON takes 120 MB. Higher limits would
# let one request take more of a server's memory.
MAX_BYTES = 256 << 20  # before compression
MAX_JSON_ITEMS = 4_000_000  # each becomes a Python object, many times its size in the text


def count_json_items(text: bytes) -> int:
    """At least as many as parsing would make, found without parsing."""
    if (most := sum(map(text.count, (b",", b"[", b":")))) <= MAX_JSON_ITEMS:
        return most
    characters = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = characters[~np.logical_xor.accumulate(characters == ord('"'))].tobytes()
    return sum(map(outside_strings.count, (b",", b"[", b":")))


def repeated_text_size(batch: Batch) -> int:
    """The characters of the environments' attributes. A batch holds each text once, however many rows will."""
    attributes = batch.get(EnvironmentAttributes)
    return 0 if attributes is None else sum(map(len, filter(None, attributes.versions.text.tolist())))


def halves(batch: Batch) -> list[Batch]:
    """Two or more batches that, stored in order, store the same. Just this one, if it cannot be cut."""
    parts = list(batch)
    return [Batch(part) for part in (parts if len(parts) != 1 else _halves(parts[0]))]


@functools.singledispatch
def _halves(records: Records) -> list[Records]:
    return [records]


def _in_two(count: int) -> Iterator[Any]:
    return iter(np.array_split(np.arange(count), min(count, 2)))


@_halves.register
def _(records: Rows) -> list[Records]:
    return [type(records)(map(records.rows.__getitem__, half.tolist())) for half in _in_two(len(records.rows))]


@_halves.register
def _(records: Videos) -> list[Records]:
    starts = [at for at, chunk in enumerate(records.rows) if not chunk.byte_offset]
    middle = starts[len(starts) // 2]
    return [Videos(half) for half in (records.rows[:middle], records.rows[middle:]) if half]


@_halves.register
def _(records: RunPoints) -> list[Records]:
    return [RunPoints(records.series, records.columns.take(half)) for half in _in_two(records.points)]


@_halves.register
def _(records: EnvironmentAttributes) -> list[Records]:
    return [records._take(half) for half in _in_two(records.changes)]


@_halves.register
def _(records: StepPoints) -> list[Records]:
    if len(records.blocks) > 1:
        return [StepPoints(block) for block in records.blocks]
    return [StepPoints(records.blocks[0].take(half)) for half in _in_two(len(records.blocks[0].points.value))]


@_halves.register
def _(records: Summaries) -> list[Records]:
    if len(records.blocks) > 1:
        return [Summaries([block]) for block in records.blocks]
    return [Summaries([records.blocks[0].take(half)]) for half in _in_two(records.changes)]


@_halves.register
def _(records: EpisodePoints) -> list[Records]:
    """By the order of the calls, since a later point for an episode replaces an earlier one."""
    ages = np.concatenate([block.age for block in records.blocks])
    starts = np.cumsum([len(block.age) for block in records.blocks])[:-1]
    ranks = np.split(np.argsort(np.argsort(ages, kind="stable")), starts)
    return [
        EpisodePoints(
            records.environments,
            (
                block.take(np.flatnonzero((rank >= half[0]) & (rank <= half[-1])))
                for block, rank in zip(records.blocks, ranks, strict=True)
            ),
        )
        for half in _in_two(len(ages))
    ]
