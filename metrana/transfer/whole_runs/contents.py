"""Everything that queries can see of a run, by names alone: the same from any store, and from an export."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError, QueryNotFoundError, suggest
from metrana.model.series import SeriesIdentity
from metrana.store import public_tables as tables
from metrana.store.access import open_for_reading
from metrana.store.location import StoreLocation
from metrana.store.records.batch import KINDS
from metrana.store.records.parts import RUN_PARTS, PartRows
from metrana.store.runs.stored_points import all_points, count_points
from metrana.transfer import chunks
from metrana.transfer.chunks import ABSENT, Chunk, Codebook, RunSeries

RUN_FIELDS = ("experiment", "description", "status", "created_at", "heartbeat_at")
PARTS = {part.name: part for part in (*RUN_PARTS, *(part for kind in KINDS for part in kind.parts))}


class Contents(ABC):
    name: str
    sibling_of: str | None
    fields: dict[str, Any]  # RUN_FIELDS
    size: int  # in points

    @abstractmethod
    def rows(self, part: str) -> Iterator[PartRows]:
        """The rows of one of PARTS, in batches."""

    @abstractmethod
    def points(self, codebook: Codebook) -> Iterator[Chunk]:
        """Every point. Those of one series and environment come in order."""

    def fingerprint(self) -> str:
        result, codebook = Fingerprint(self.fields), Codebook()
        for part in PARTS:
            for rows in self.rows(part):
                result.add_rows(part, rows)
        for chunk in self.points(codebook):
            result.add_points(codebook.portable(chunk))
        return str(result)


class StoredRun(Contents):
    def __init__(self, connection: sa.Connection, row: Any, sibling_of: str | None = None) -> None:
        self._connection, self._id = connection, row.id
        self.name, self.sibling_of = row.name, sibling_of
        self.fields = {field: getattr(row, field) for field in RUN_FIELDS}
        self.size = count_points(connection, row.id)

    def rows(self, part: str) -> Iterator[PartRows]:
        return PARTS[part].read(self._connection, self._id)

    def points(self, codebook: Codebook) -> Iterator[Chunk]:
        def stored(table: sa.Table, *names: str) -> Any:
            rows = sa.select(table.c.id, *table.c[names]).filter_by(run_id=self._id)
            return self._connection.execute(rows.order_by(table.c.id))

        codes = {"series": {}, "environment": {ABSENT: ABSENT}}  # by the store's ids, in their order
        for key, *identity in stored(tables.series, "metric", "scale", "labels"):
            codes["series"][key] = codebook.series.of(RunSeries(SeriesIdentity.from_row(*identity)))
        for key, name in stored(tables.environments, "name"):
            codes["environment"][key] = codebook.environments.of(name)
        parts = map(chunks.chunk_of, all_points(self._connection, self._id))
        for first in parts:
            waiting = [first]
            while sum(map(len, waiting)) < chunks.CHUNK_POINTS and (part := next(parts, None)) is not None:
                waiting.append(part)
            chunk = chunks.join(waiting)
            for field, by_id in codes.items():
                chunk[field] = np.array([*by_id.values()])[np.searchsorted([*by_id], chunk[field])]
            yield chunk


@contextmanager
def transaction(engine: sa.Engine, location: StoreLocation) -> Iterator[sa.Connection]:
    """The engine's only transaction."""
    try:
        with engine.begin() as connection:
            yield connection
    except Exception as error:
        # Bulk writes go straight to the driver, whose errors SQLAlchemy then does not wrap.
        if isinstance(error, (sa.exc.DBAPIError, engine.dialect.loaded_dbapi.Error)):
            raise MetranaStoreError(f"the store {location} failed: {getattr(error, 'orig', error)}") from error
        raise
    finally:
        engine.dispose()


@contextmanager
def stored_runs(
    location: StoreLocation, workspace: str, project: str, names: str | Sequence[str] | None, *, siblings: bool = True
) -> Iterator[list[StoredRun]]:
    """The named runs, or all, as they are at one moment. Each comes before its siblings."""
    names, chosen = [names] if isinstance(names, str) else names, dict[int, StoredRun]()
    columns = sa.select(*tables.runs.c[("id", "name", "sibling_of", *RUN_FIELDS)]).order_by("id")
    with transaction(open_for_reading(location), location) as connection:
        rows = connection.execute(columns.filter_by(workspace=workspace, project=project)).all()
        known = {row.name for row in rows}
        if (name := next((name for name in names or () if name not in known), None)) is not None:
            raise QueryNotFoundError(f"there is no run {name!r} in the project {project!r}.{suggest(name, known)}")
        for row in rows:
            parent = chosen.get(row.sibling_of)
            asked = row.name in names if names is not None else row.sibling_of is None or siblings
            if asked or (parent and siblings):
                chosen[row.id] = StoredRun(connection, row, parent.name if parent else None)
        if not chosen:
            raise QueryNotFoundError(f"there are no runs in the project {project!r}" if names is None else "name a run")
        yield list(chosen.values())


class Fingerprint:
    """Equal for equal contents, in whatever order they come."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._sum = 0
        self.add_rows("run", [{name: fields[name] for name in RUN_FIELDS if name != "heartbeat_at"}])

    def add_rows(self, part: str, rows: PartRows) -> None:
        for row in rows:
            # `float_value` is left out because SQLite turns -0.0 into 0.0. `text_value` holds the same number.
            text = ascii((part, sorted(item for item in row.items() if item[0] != "float_value")))
            self._sum += int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")

    def add_points(self, portable: Chunk) -> None:
        mixed = np.zeros(len(portable), dtype=np.uint64)
        for name in chunks.POINT.names or ():
            mixed ^= portable[name].view(np.uint64)
            mixed *= np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        self._sum += int(mixed.sum())

    def __str__(self) -> str:
        return f"{self._sum % 2**64:016x}"
