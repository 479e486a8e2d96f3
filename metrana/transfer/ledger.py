"""What each file has given each run, so that a file that comes again adds only what is new."""

import hashlib
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import MetranaValidationError
from metrana.store import public_tables as tables
from metrana.store.runs.rows import RunRow
from metrana.transfer.chunks import Chunk
from metrana.transfer.problems import ANOTHER_NAME, REPLACE, Place
from metrana.write.calls.validation import check_name

# Stands before each digest. Version 0.1, which split files into points and runs in other ways, wrote none.
_DIGEST_MARK = "2:"


class LedgerRow(NamedTuple):
    run: str
    source: str  # the file's name
    origin: str  # a hash of its folder's path
    points: int
    digest: str  # of those points
    started_at: float | None  # a monitor file's `t_start`

    @property
    def has_older_parsing(self) -> bool:
        return not self.digest.startswith(_DIGEST_MARK)


def ledger_rows(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[LedgerRow]:
    """In the order in which their runs were made. The conditions are on the tables of runs and imports."""
    runs, imports = tables.runs, tables.imports
    rows = sa.select(runs.c.name, *imports.c[LedgerRow._fields[1:]]).where(imports.c.run_id == runs.c.id, *conditions)
    return [LedgerRow._make(row) for row in connection.execute(rows.order_by(runs.c.id))]


class FileDigest:
    """Hashes a file's points as they are read, and compares the first of them with a row of the ledger.

    It goes by the points, not the bytes, so saving a file in another encoding changes nothing.
    """

    def __init__(self, known: LedgerRow | None) -> None:
        self.known, self.known_points = known, known.points if known else 0
        self.count, self.differs = 0, False
        self._hash = hashlib.sha256()

    def add(self, portable: Chunk) -> int:
        """Take the file's next points, as `Codebook.portable` gives them, and say how many of them are known."""
        old = min(max(self.known_points - self.count, 0), len(portable))
        self._hash.update(portable[:old].view(np.uint8).data)
        if old and self.known and self.count + old == self.known_points:
            self.differs = self._hash.hexdigest() != self.known.digest.removeprefix(_DIGEST_MARK)
        self._hash.update(portable[old:].view(np.uint8).data)
        self.count += len(portable)
        return old

    @property
    def starts_as_known(self) -> bool:
        return self.count >= self.known_points and not self.differs

    def __str__(self) -> str:
        return _DIGEST_MARK + self._hash.hexdigest()


class Ledger(FileDigest):
    """One file's entry for one run: twice adds nothing, a grown file adds the rest, and a changed one is refused."""

    def __init__(self, connection: sa.Connection, run: RunRow, source: str, place: Place) -> None:
        with place.blamed():
            check_name("a file's name", source)
        self._connection, self._run, self._source, self._place = connection, run, source, place
        rows = ledger_rows(connection, tables.imports.c.run_id == run.id, tables.imports.c.source == source)
        super().__init__(rows[0] if rows else None)

    def fresh(self, chunk: Chunk, portable: Chunk) -> Chunk:
        """Those of the file's next points that the run lacks. `portable` is what identifies them."""
        old = self.add(portable)
        if self.differs:
            raise self.rewritten("its earlier rows have changed, or were read with other options or an older version")
        return chunk[old:]

    def save(self, origin: str, started_at: float | None = None) -> None:
        if self.count < self.known_points:
            raise self.rewritten("it has fewer points now")
        key = {"run_id": self._run.id, "source": self._source}
        row = {"origin": origin, "points": self.count, "digest": str(self), "started_at": started_at}
        if self.known is None:
            self._connection.execute(tables.imports.insert().values(**key, **row))
        elif self.count > self.known_points:
            self._connection.execute(tables.imports.update().filter_by(**key).values(**row))

    def rewritten(self, sign: str) -> MetranaValidationError:
        return self._place.conflict(
            f"this file has been rewritten since the run {self._run.name!r} was imported from it: {sign}. "
            f"Import it as another run with {ANOTHER_NAME}, or start this one afresh with {REPLACE}"
        )
