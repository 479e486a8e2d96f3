"""What the rest of the package asks of a database. SQLite and Postgres each answer in a class of their own."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.store.databases.dialects import Dialect
from metrana.store.databases.expressions import Expression
from metrana.store.location import StoreLocation

Mode = Literal["read", "write", "create"]
# A column's name -> its values: an array, a masked array where some are NULL, or a list with None for NULL.
Rows = Mapping[str, Any]

ONLY_READS = "metrana_only_reads"  # an execution option: a writing engine's transaction then takes no write lock


class Database(ABC):
    """One kind of database. Get it with `database_of` or `database_at`."""

    dialect: Dialect
    holds_other_tables: bool  # whether other programs' tables may stand beside a store's

    # Connecting

    @abstractmethod
    def engine(self, location: StoreLocation, mode: Mode, pool: Mapping[str, int]) -> sa.Engine:
        """It does not connect yet. For `read` it cannot write, and each transaction sees one snapshot."""

    @abstractmethod
    def check_setup(self, connection: sa.Connection, location: StoreLocation) -> None:
        """Warn of whatever in the database's set-up the user should know about."""

    @abstractmethod
    def time_limit(self, connection: sa.Connection, seconds: float | None) -> AbstractContextManager[None]:
        """Make the database abandon the block's statements after this long."""

    @abstractmethod
    def is_timeout(self, error: sa.exc.DBAPIError) -> bool:
        """Whether `time_limit` caused the error."""

    @abstractmethod
    def is_too_complex(self, error: sa.exc.DBAPIError) -> bool:
        """Whether a statement went past one of the database's limits."""

    # Creating, upgrading and tidying

    @abstractmethod
    def prepare(self, engine: sa.Engine, location: StoreLocation, migrate: Callable[[], None]) -> None:
        """Make the place ready for writing, and call `migrate`, which raises if it holds something else."""

    @abstractmethod
    def lock_format(self, connection: sa.Connection, location: StoreLocation) -> None:
        """Keep others from creating or upgrading the store until this transaction ends."""

    @abstractmethod
    def hold_table(self, connection: sa.Connection, name: str, *, alone: bool) -> None:
        """Until the transaction ends, keep a migration off this table or, if `alone`, all other transactions."""

    @abstractmethod
    def wait_for_creation(self, engine: sa.Engine, location: StoreLocation, created: Callable[[], bool]) -> None:
        """Wait for a writer that may be creating the store."""

    @abstractmethod
    def vacuum(self, engine: sa.Engine, location: StoreLocation) -> int:
        """Rewrite the store without its unused space, and return the bytes freed."""

    @abstractmethod
    def stored_size(self, column: Expression) -> Expression:
        """About how many bytes the column's value takes."""

    @abstractmethod
    def release_log(self, engine: sa.Engine) -> None:
        """Between transactions: let the next one reuse the log's disk space, unless a reader still needs it."""

    # Many rows in few statements; `bulk.py` describes these.

    @abstractmethod
    def insert_rows(self, connection: sa.Connection, table: sa.Table, rows: Rows, tail: str) -> None: ...

    def copy_rows(self, connection: sa.Connection, table: sa.Table, rows: Rows, tail: str) -> None:
        self.insert_rows(connection, table, rows, tail)

    @abstractmethod
    def delete_rows(self, connection: sa.Connection, table: sa.Table, keys: Rows) -> None: ...

    @abstractmethod
    def read_rows(self, connection: sa.Connection, statement: Any) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def read_columns(self, connection: sa.Connection, statement: sa.SelectBase) -> list[NDArray[Any]]: ...

    @abstractmethod
    def read_floats_for_each(
        self, connection: sa.Connection, rows: sa.FromClause, search: sa.Select[Any], floats: Sequence[Expression]
    ) -> NDArray[np.float64]:
        """For each of `rows`, in no order, these columns of the one row that a correlated search gives."""


def as_list(column: Any) -> list[Any]:
    return column.tolist() if isinstance(column, np.ndarray) else column


def quoted(table: sa.Table, keys: Any) -> str:
    """The names of these columns, for SQL."""
    return _quoted(table, tuple(keys))


@functools.lru_cache(maxsize=256)
def _quoted(table: sa.Table, keys: tuple[str, ...]) -> str:
    return ", ".join(f'"{table.c[key].name}"' for key in keys)


def cause_of(error: BaseException) -> str:
    """What the database said, without the statement and its parameters."""
    return " ".join(str(getattr(error, "orig", None) or error).split()) or type(error).__name__
