"""What a file has already given a run: twice adds nothing, a grown file adds the rest, a changed one is refused."""

import hashlib
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.errors import MetranaValidationError
from metrana.store import tables
from metrana.transfer.points import Chunk
from metrana.transfer.problems import ANOTHER_NAME, REPLACE, Place


class Ledger:
    """It goes by the points, not the bytes, so saving a file in another encoding changes nothing."""

    def __init__(self, connection: sa.Connection, run_id: int, run_name: str, source: str, place: Place) -> None:
        self._connection, self._run_name, self._place = connection, run_name, place
        self._key = {"run_id": run_id, "source": source}
        self.known: Any = connection.execute(sa.select(tables.imports).filter_by(**self._key)).first()
        self._known_points: int = self.known.points if self.known else 0
        self._hash = hashlib.sha256()
        self._count = 0

    def fresh(self, chunk: Chunk, portable: Chunk) -> Chunk:
        """Those of the file's next points that the run lacks. `portable` is what identifies them."""
        old = min(max(self._known_points - self._count, 0), len(chunk))
        self._hash.update(portable[:old].view(np.uint8).data)
        if old and self._count + old == self._known_points and self._hash.hexdigest() != self.known.digest:
            raise self.rewritten("its earlier rows have changed, or are read with other options")
        self._hash.update(portable[old:].view(np.uint8).data)
        self._count += len(chunk)
        return chunk[old:]

    def save(self, origin: str, started_at: float | None = None) -> None:
        if self._count < self._known_points:
            raise self.rewritten("it has fewer points now")
        row = {"origin": origin, "points": self._count, "digest": self._hash.hexdigest(), "started_at": started_at}
        if self.known is None:
            self._connection.execute(tables.imports.insert().values(**self._key, **row))
        elif self._count > self._known_points:
            self._connection.execute(tables.imports.update().filter_by(**self._key).values(**row))

    def rewritten(self, sign: str) -> MetranaValidationError:
        return self._place.error(
            f"this file has been rewritten since the run {self._run_name!r} was imported from it: {sign}. "
            f"Import it as another run with {ANOTHER_NAME}, or start this one afresh with {REPLACE}"
        )
