"""Batches as bytes, for the spool and the relay: a checksum, a JSON header, then raw arrays. Never pickle."""

import json
import math
import struct
import zlib
from typing import Any

import numpy as np
import zstandard

from metrana.model.errors import MetranaStoreError
from metrana.store.names import NamedPoints, identity_from_json
from metrana.store.points import SERIES_SHIFT, Points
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


class DamagedBatchError(MetranaStoreError):
    """These bytes are not a batch."""


class NewerBatchError(MetranaStoreError):
    """A batch that only a later version can read."""


def encode(envelope: Envelope, batch: Batch) -> bytes:
    records, pieces = {}, []
    for part in batch:
        fields, arrays = part.encode()
        records[part.name] = fields, [(array.dtype.str, array.shape) for array in arrays]
        pieces += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    header = json.dumps({"envelope": envelope, "records": records}).encode()
    body = zstandard.compress(b"".join([header, *pieces]), 1)
    return _PREFIX.pack(_MAGIC, zlib.crc32(body), len(header)) + body


def decode(data: bytes) -> tuple[Envelope, Batch]:
    magic, checksum, offset = _PREFIX.unpack_from(data.ljust(_PREFIX.size, b"\0"))
    if magic[:-1] == _MAGIC[:-1] and magic[-1:].isalnum() and magic > _MAGIC:
        raise NewerBatchError(_NEWER)
    if magic not in (_MAGIC, _FIRST_MAGIC) or not offset or checksum != zlib.crc32(data[_PREFIX.size :]):
        raise DamagedBatchError("the batch is damaged")
    try:
        body = (zstandard.decompress if magic == _MAGIC else zlib.decompress)(data[_PREFIX.size :])
        header = json.loads(body[:offset])
    except (ValueError, zlib.error, zstandard.ZstdError):  # the checksum does not cover the prefix
        raise DamagedBatchError("the batch is damaged") from None
    if len(header["envelope"]) > len(Envelope._fields):
        raise NewerBatchError(_NEWER)
    batch = (_decode_records if magic == _MAGIC else _decode_0001)(header, memoryview(body)[offset:])
    return Envelope(*header["envelope"]), batch


def _decode_records(header: dict[str, Any], body: memoryview) -> Batch:
    kinds, records, offset = {kind.name: kind for kind in KINDS}, [], 0
    for name, (fields, layouts) in header["records"].items():
        if name not in kinds:
            raise NewerBatchError(_NEWER)
        arrays = []
        for dtype, shape in layouts:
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
