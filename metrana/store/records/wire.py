"""Batches as bytes, for the spool and the relay: a checksum, a JSON header, then raw columns. Never pickle."""

import json
import struct
import zlib
from typing import Any

import numpy as np

from metrana.model.attributes import StoredAttribute
from metrana.model.errors import MetranaStoreError
from metrana.model.series import SeriesIdentity
from metrana.store.records.batch import Batch, Envelope, EnvironmentAttribute, RunAttribute, RunPoints, TagChange
from metrana.store.records.columns import Points

_MAGIC = b"metrana1"
_PREFIX = struct.Struct("<8sIQ")  # the magic, the checksum of all that follows, the header's length
_COLUMN_TYPES = ("<i8",) * 5 + ("<f8",)


class DamagedBatchError(MetranaStoreError):
    """These bytes are not a batch."""


def identity_to_json(identity: SeriesIdentity) -> list[Any]:
    return [identity.metric, identity.scale.value, dict(identity.labels)]


def identity_from_json(fields: list[Any]) -> SeriesIdentity:
    return SeriesIdentity.of(*fields)


def encode(envelope: Envelope, batch: Batch) -> bytes:
    series = {identity: index for index, identity in enumerate({identity for identity, _ in batch.streams.values()})}
    tables = (batch.steps, batch.episodes, batch.run_points)
    fields = {
        "envelope": envelope,
        "series": [identity_to_json(identity) for identity in series],
        "streams": [(key, series[identity], environment) for key, (identity, environment) in batch.streams.items()],
        "numbered": batch.numbered,
        "run_series": [(key, identity_to_json(identity)) for key, identity in batch.run_series.items()],
        "environment_attributes": batch.environment_attributes,
        "run_attributes": batch.run_attributes,
        "tags": batch.tags,
        "descriptions": batch.descriptions,
        "lengths": [len(table.value) for table in tables],
    }
    header = json.dumps(fields).encode()
    columns = (
        np.ascontiguousarray(column, dtype).data
        for table in tables
        for column, dtype in zip(table, _COLUMN_TYPES, strict=True)
    )
    # Positions are so regular that the fastest level makes a spool several times smaller.
    body = zlib.compress(b"".join([header, *columns]), 1)
    return _PREFIX.pack(_MAGIC, zlib.crc32(body), len(header)) + body


def decode(data: bytes) -> tuple[Envelope, Batch]:
    magic, checksum, offset = _PREFIX.unpack_from(data.ljust(_PREFIX.size, b"\0"))
    if magic != _MAGIC or checksum != zlib.crc32(data[_PREFIX.size :]):
        raise DamagedBatchError("the batch is damaged, or from another version of metrana-sql")
    body = zlib.decompress(data[_PREFIX.size :])
    fields = json.loads(body[:offset])
    tables: list[list[Any]] = []
    for length in fields["lengths"]:
        tables.append([])
        for dtype in _COLUMN_TYPES:
            tables[-1].append(np.frombuffer(body, dtype, length, offset).astype(dtype[1:]))
            offset += 8 * length
    series = [identity_from_json(identity) for identity in fields["series"]]
    batch = Batch(
        streams={key: (series[index], environment) for key, index, environment in fields["streams"]},
        steps=Points(*tables[0]),
        episodes=Points(*tables[1]),
        numbered=fields["numbered"],
        run_series={key: identity_from_json(identity) for key, identity in fields["run_series"]},
        run_points=RunPoints(*tables[2]),
        environment_attributes=[_typed(EnvironmentAttribute(*row)) for row in fields["environment_attributes"]],
        run_attributes=[_typed(RunAttribute(*row)) for row in fields["run_attributes"]],
        tags=[TagChange(*row) for row in fields["tags"]],
        descriptions=fields["descriptions"],
    )
    return Envelope(*fields["envelope"]), batch


def _typed(attribute: Any) -> Any:
    return attribute._replace(value=StoredAttribute(*attribute.value))
