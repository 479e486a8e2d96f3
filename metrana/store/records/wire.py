"""Batches as bytes, for the spool and the network: a checksum, a JSON header, then raw arrays. Never pickle."""

import json
import math
import re
import struct
import zlib
from typing import Any

import numpy as np
import zstandard

from metrana.model.errors import MetranaStoreError
from metrana.model.limits import MAX_SERIES_PER_RUN
from metrana.store.names import NamedPoints, identity_from_json
from metrana.store.points import SERIES_SHIFT, Points
from metrana.store.records import sizing
from metrana.store.records.batch import KINDS, Batch, Envelope
from metrana.store.records.environment_attributes import EnvironmentAttributes
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.run_attributes import Descriptions, RunAttributes, Tags
from metrana.store.records.run_points import RunColumns, RunPoints
from metrana.store.records.step_points import StepPoints

_MAGIC = b"metrana2"
_FIRST_MAGIC = b"metrana1"
_PREFIX = struct.Struct("<8sIQ")  # the magic, the checksum of all that follows, the header's length
_NEWER = "the batch was written by a newer version of metrana-sql, which can store it: pip install -U metrana-sql"
_NUMERIC_TYPE = re.compile(r"[<>|][biuf][1248]")
_ENVELOPE_ROOM = 1000  # bytes and JSON items: more than any envelope takes

MAX_ENCODED_BYTES = sizing.MAX_BYTES + (sizing.MAX_BYTES >> 7)  # compression makes random bytes a little longer
# What code that trusts its input raises when the input is not what it should be.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, AssertionError)


class DamagedBatchError(MetranaStoreError):
    """These bytes are not a batch."""


class NewerBatchError(MetranaStoreError):
    """A batch that only a later version can read."""


def encode(envelope: Envelope, batch: Batch) -> bytes:
    records, arrays = _flattened(batch)
    header = json.dumps({"envelope": envelope, "records": records}).encode()
    pieces = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    body = zstandard.compress(b"".join([header, *pieces]), 1)
    return _PREFIX.pack(_MAGIC, zlib.crc32(body), len(header)) + body


def within_limits(batch: Batch) -> list[Batch]:
    """The batch, in as many pieces as a bounded `decode` needs."""
    records, arrays = _flattened(batch)
    header = json.dumps(records).encode()
    size = max(len(header) + sum(array.nbytes for array in arrays), sizing.repeated_text_size(batch))
    if max(size - sizing.MAX_BYTES, sizing.count_json_items(header) - sizing.MAX_JSON_ITEMS) <= -_ENVELOPE_ROOM:
        return [batch]
    halves = sizing.halves(batch)
    return halves if len(halves) == 1 else [piece for half in halves for piece in within_limits(half)]


def _flattened(batch: Batch) -> tuple[dict[str, Any], list[np.ndarray]]:
    records, all_arrays = {}, list[np.ndarray]()
    for part in batch:
        fields, arrays = part.encode()
        records[part.name] = fields, [(array.dtype.str, array.shape) for array in arrays]
        all_arrays += arrays
    return records, all_arrays


def decode(data: bytes, *, bounded: bool = False) -> tuple[Envelope, Batch]:
    """`bounded` is for bytes from the network: it refuses, before expanding them, those past the limits of `sizing`."""
    magic, checksum, offset = _PREFIX.unpack_from(data.ljust(_PREFIX.size, b"\0"))
    if magic[:-1] == _MAGIC[:-1] and magic[-1:].isalnum() and magic > _MAGIC:
        raise NewerBatchError(_NEWER)
    packed, known = memoryview(data)[_PREFIX.size :], (_MAGIC,) if bounded else (_MAGIC, _FIRST_MAGIC)
    if magic not in known or not offset or checksum != zlib.crc32(packed):
        raise DamagedBatchError("the batch is damaged")
    try:
        if bounded and not 0 < zstandard.frame_content_size(packed) <= sizing.MAX_BYTES:
            raise DamagedBatchError(f"the batch does not declare a size of at most {sizing.MAX_BYTES:,} bytes")
        body = (zstandard.decompress if magic == _MAGIC else zlib.decompress)(packed)
        if bounded and sizing.count_json_items(body[:offset]) > sizing.MAX_JSON_ITEMS:
            raise DamagedBatchError(f"the batch's header has more than {sizing.MAX_JSON_ITEMS:,} items")
        header = json.loads(body[:offset].decode())
        if len(header["envelope"]) > len(Envelope._fields):
            raise NewerBatchError(_NEWER)
        batch = (_decode_records if magic == _MAGIC else _decode_0001)(header, memoryview(body)[offset:])
        return Envelope(*header["envelope"]), batch
    except (*MALFORMED, zlib.error, zstandard.ZstdError):  # the checksum covers neither the prefix nor a forgery
        raise DamagedBatchError("the batch is damaged") from None


def _decode_records(header: dict[str, Any], body: memoryview) -> Batch:
    kinds, records, offset = {kind.name: kind for kind in KINDS}, [], 0
    for name, (fields, layouts) in header["records"].items():
        if name not in kinds:
            raise NewerBatchError(_NEWER)
        arrays = []
        for dtype, shape in layouts:
            # An empty array of a huge shape takes no bytes here, and could take any number later.
            longest = len(body) if all(shape) else MAX_SERIES_PER_RUN
            is_plain = len(shape) <= 4 and all(type(size) is int and 0 <= size <= longest for size in shape)
            if not (is_plain and _NUMERIC_TYPE.fullmatch(dtype)):
                raise DamagedBatchError("the batch is damaged: it has an array of an impossible type or shape")
            arrays.append(np.frombuffer(body, dtype, math.prod(shape), offset).astype(dtype[1:]).reshape(shape))
            offset += arrays[-1].nbytes
        records.append(kinds[name].decode(fields, arrays))
    return Batch(*records)


def _decode_0001(header: dict[str, Any], body: memoryview) -> Batch:
    """The body is three tables of six columns: steps, episodes and run-level points, each keyed by its first column."""
    numbers = np.frombuffer(body, "<i8").astype(np.int64)
    tables = (table.reshape(6, -1) for table in np.split(numbers, 6 * np.cumsum(header["lengths"][:2])))
    steps, episodes, run_points = ([*table[:5], table[5].view(np.float64)] for table in tables)
    episodes[2] = np.isin(episodes[0], header["numbered"]).astype(np.int64)

    series = list(map(identity_from_json, header["series"]))
    environments = {name: index for index, name in enumerate(dict.fromkeys(row[2] for row in header["streams"]))}
    codes = {key: index << SERIES_SHIFT | environments[name] for key, index, name in header["streams"]}
    run_series = {key: index for index, (key, _) in enumerate(header["run_series"])}
    for table, lookup in ((steps, codes), (episodes, codes), (run_points, run_series)):
        table[0] = np.fromiter(map(lookup.__getitem__, table[0].tolist()), np.int64)
    return Batch(
        StepPoints(NamedPoints(series, list(environments), Points(*steps))),
        EpisodePoints.of_points(NamedPoints(series, list(environments), Points(*episodes))),
        RunPoints([identity_from_json(fields) for _, fields in header["run_series"]], RunColumns(*run_points)),
        EnvironmentAttributes.of_rows(header["environment_attributes"]),
        RunAttributes.decode(header["run_attributes"], ()),
        Tags.decode(header["tags"], ()),
        Descriptions.decode(header["descriptions"].items(), ()),
    )
