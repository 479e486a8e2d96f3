"""What the kinds of traces, text and video share: each record is a row of one table, and names its environment."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import sqlalchemy as sa

from metrana.store.databases.bulk import as_columns, copy_rows
from metrana.store.ids import ids_in_run
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import (
    ENTRY_WEIGHT,
    WEIGHT_BYTES,
    Arrays,
    Records,
    Rows,
    decode_with_data,
    encode_with_data,
)
from metrana.store.records.parts import Part, table_part
from metrana.store.tables import environments

_Row = TypeVar("_Row", bound=tuple[Any, ...])


def whole_table(name: str, table: sa.Table, rows_per_batch: int) -> Part:
    """The table as copy and export carry it."""
    return table_part(name, table, " ".join(table.c.keys()[1:]), rows_per_batch=rows_per_batch)


class WithinEpisodes(Rows[_Row]):
    """A row begins with its environment's name, and goes on with the table's other columns, in their order."""

    table: ClassVar[sa.Table]
    on_conflict: ClassVar[str] = "DO NOTHING"

    @property
    def weight(self) -> int:
        sizes = (len(row[len(self.table.c) - 1]) for row in self.rows)  # the last column is the large one
        return ENTRY_WEIGHT * len(self.rows) + sum(sizes) // WEIGHT_BYTES

    def encode(self) -> tuple[Any, Arrays]:
        return encode_with_data(self.rows) if "data" in self.table.c else super().encode()

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        rows = [cls.row(*row) for row in fields]
        return cls(decode_with_data(rows, arrays) if "data" in cls.table.c else rows)

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        self.insert(connection, context, self.rows)

    @classmethod
    def insert(cls, connection: sa.Connection, context: WriteContext, rows: Sequence[_Row]) -> None:
        """Of rows with one key, the last is taken."""
        names, key_length = cls.table.c.keys(), len(cls.table.primary_key)
        columns = as_columns(names, {row[:key_length]: row[: len(names)] for row in rows}.values())
        columns["environment_id"] = context.ids.environment_ids(
            connection, columns["environment_id"], create=True
        ).tolist()
        copy_rows(connection, cls.table, columns, cls.on_conflict)

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        return bool(connection.scalar(sa.select(sa.exists().where(cls.later(run_id, rl_step)))))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        later, environment_id = cls.later(context.run_id, context.rl_step), cls.table.c.environment_id
        if ids := list(context.connection.scalars(sa.select(environment_id).where(later).distinct())):
            in_sibling = context.sibling_environment_column(environment_id, ids)
            context.connection.execute(sa.update(cls.table).where(later).values(environment_id=in_sibling))

    @classmethod
    def later(cls, run_id: int, rl_step: int) -> sa.ColumnElement[bool]:
        return cls.table.c.environment_id.in_(ids_in_run(environments, run_id)) & (cls.table.c.rl_step > rl_step)
