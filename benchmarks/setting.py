"""What the sections of one run share."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.workloads import Shape
from tests.support.postgres import PostgresServer

DATABASES = ("SQLite", "Postgres")
POSTGRES_PID = "METRANA_BENCHMARK_POSTGRES_PID"  # the variable that tells a measuring process which server to count


@dataclass
class Setting:
    points: int
    repeats: int
    shapes: list[Shape]
    peer_seconds: float
    peers_python: str
    folder: Path
    postgres: PostgresServer
    size: float = 1.0  # of the real shapes, as a share of their full size
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_path(self) -> Path:
        return self.folder / f"{next(self._numbers)}.db"

    def new_store(self, database: str = "SQLite") -> str:
        return self.postgres.new_store() if database == "Postgres" else str(self.new_path())
