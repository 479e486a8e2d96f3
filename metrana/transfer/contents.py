"""Everything that queries can see of a run, in a form that no store's ids or segments show through."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import QueryNotFoundError, suggest
from metrana.model.series import SeriesIdentity
from metrana.store import tables
from metrana.store.records.columns import Ints, join_values
from metrana.store.runs.parts import RUN_PARTS
from metrana.store.runs.stored_points import all_points, count_points
from metrana.store.segments.reading import in_batches
from metrana.transfer import points
from metrana.transfer.points import Catalog, Chunk, RunSeries, new_chunk

Rows = list[dict[str, Any]]

RUN_FIELDS = ("experiment", "description", "status", "created_at", "heartbeat_at")
PARTS = {part.name: part for part in RUN_PARTS}


class Contents(ABC):
    name: str
    sibling_of: str | None
    fields: dict[str, Any]  # RUN_FIELDS
    size: int  # in points

    @abstractmethod
    def rows(self, part: str) -> Iterator[Rows]:
        """The rows of one of PARTS, in batches."""

    @abstractmethod
    def points(self, catalog: Catalog) -> Iterator[Chunk]:
        """Every point. Those of one series and environment come in order."""

    def fingerprint(self) -> str:
        result, catalog = Fingerprint(self.fields), Catalog()
        for part in PARTS:
            for rows in self.rows(part):
                result.add_rows(part, rows)
        for chunk in self.points(catalog):
            result.add_points(catalog.portable(chunk))
        return str(result)


class StoredRun(Contents):
    def __init__(self, connection: sa.Connection, row: Any, sibling_of: str | None = None) -> None:
        self._connection, self._id = connection, row.id
        self.name, self.sibling_of = row.name, sibling_of
        self.fields = {field: getattr(row, field) for field in RUN_FIELDS}
        self.size = count_points(connection, row.id)

    def rows(self, part: str) -> Iterator[Rows]:
        return PARTS[part].read(self._connection, self._id)

    def points(self, catalog: Catalog) -> Iterator[Chunk]:
        waiting: list[Chunk] = []
        encoder = Encoder(self._connection, self._id, catalog)
        for columns in all_points(self._connection, self._id):
            waiting.append(new_chunk(len(columns["value"]), columns))
            if sum(map(len, waiting)) >= points.CHUNK_POINTS:
                yield encoder.encode(points.join(waiting))
                waiting.clear()
        if waiting:
            yield encoder.encode(points.join(waiting))


def plain_points(connection: sa.Connection, table: sa.Table, *where: sa.ColumnElement[bool]) -> Iterator[Chunk]:
    """Run-level or episode points, with the store's ids for series and environments."""
    fields = {"series_id": "series", "environment_id": "environment"}
    names = [*table.primary_key.columns.keys(), "rl_step", "timestamp"]
    statement = sa.select(*(table.c[name] for name in names), table.c.value, table.c.bits).where(*where)
    for rows in in_batches(connection, statement.order_by(*table.primary_key), 20_000):
        *columns, values, bits = zip(*rows, strict=True)
        known = {fields.get(name, name): column for name, column in zip(names, columns, strict=True)}
        yield new_chunk(len(rows), {**known, "value": join_values(values, bits)})


class Encoder:
    """Turns a store's ids into a catalog's codes."""

    def __init__(self, connection: sa.Connection, run_id: int, catalog: Catalog) -> None:
        series, environments = (
            connection.execute(sa.select(table).filter_by(run_id=run_id).order_by(table.c.id)).all()
            for table in (tables.series, tables.environments)
        )
        identities = (SeriesIdentity.from_row(row.metric, row.scale, row.labels) for row in series)
        self._lookups: dict[str, tuple[Ints, Ints]] = {
            field: (np.array([points.ABSENT, *(row.id for row in rows)]), np.array([points.ABSENT, *codes]))
            for field, rows, codes in (
                ("series", series, [catalog.series.of(RunSeries(identity)) for identity in identities]),
                ("environment", environments, [catalog.environments.of(row.name) for row in environments]),
            )
        }

    def encode(self, chunk: Chunk) -> Chunk:
        for field, (ids, codes) in self._lookups.items():
            chunk[field] = codes[np.searchsorted(ids, chunk[field])]
        return chunk


def stored_runs(
    connection: sa.Connection, workspace: str, project: str, names: Sequence[str] | None, *, siblings: bool = True
) -> list[StoredRun]:
    """The named runs, or all; each comes before its siblings."""
    runs = tables.runs
    columns = sa.select(*(runs.c[name] for name in ("id", "name", "sibling_of", *RUN_FIELDS)))
    rows = connection.execute(columns.filter_by(workspace=workspace, project=project).order_by(runs.c.id)).all()
    known = {row.name for row in rows}
    for name in names or ():
        if name not in known:
            raise QueryNotFoundError(f"there is no run {name!r} in the project {project!r}.{suggest(name, known)}")
    chosen: dict[int, StoredRun] = {}
    for row in rows:
        parent = chosen.get(row.sibling_of)
        asked = row.name in names if names is not None else row.sibling_of is None or siblings
        if asked or (parent and siblings):
            chosen[row.id] = StoredRun(connection, row, parent.name if parent else None)
    if not chosen:
        raise QueryNotFoundError(f"there are no runs in the project {project!r}" if names is None else "name a run")
    return list(chosen.values())


class Fingerprint:
    """Equal for equal contents, in whatever order they come."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._sum = 0
        self.add_rows("run", [{name: fields[name] for name in RUN_FIELDS if name != "heartbeat_at"}])

    def add_rows(self, part: str, rows: Rows) -> None:
        for row in rows:
            # SQLite drops the sign of a zero, which `text_value` has too.
            text = ascii((part, sorted(item for item in row.items() if item[0] != "float_value")))
            self._sum += int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")

    def add_points(self, portable: Chunk) -> None:
        mixed = np.zeros(len(portable), dtype=np.uint64)
        for name in points.POINT.names or ():
            mixed ^= portable[name].view(np.uint64)
            mixed *= np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        self._sum += int(mixed.sum())

    def __str__(self) -> str:
        return f"{self._sum % 2**64:016x}"
