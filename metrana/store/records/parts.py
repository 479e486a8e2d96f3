"""What copy and export carry of a run besides its points. The rows hold names, since ids differ between stores."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.series import SeriesIdentity
from metrana.store import tables
from metrana.store.databases.bulk import in_batches, in_groups, insert_rows, read_rows
from metrana.store.ids import RunIds

PartRows = list[dict[str, Any]]


class Part(NamedTuple):
    """Some rows of a run. Copy carries them, and an export holds them as the file `_<name>.parquet`.

    The name and the columns are part of the export's format, so they never change once released.
    """

    name: str
    columns: Mapping[str, type]  # str, int, float, bool or bytes; any cell may be None
    read: Callable[[sa.Connection, int], Iterator[PartRows]]  # a run's rows
    restore: Callable[[sa.Connection, int, PartRows], None]  # into a new run, before its points


def table_part(name: str, table: sa.Table, names: str, *, rows_per_batch: int = 20_000) -> Part:
    """The part for some columns of a table, whose `names` are separated by spaces.

    The table needs a `run_id` or an `environment_id`. The latter is exported as the name, in a column `environment`.
    """
    environments = tables.environments
    statement = sa.select(*(table.c[column] for column in names.split())).order_by(*table.primary_key)
    if by_environment := "environment_id" in table.c:
        statement = statement.with_only_columns(environments.c.name.label("environment"), *statement.selected_columns)
        statement = statement.where(table.c.environment_id == environments.c.id)
    owner = (table if "run_id" in table.c else environments).c.run_id

    def read(connection: sa.Connection, run_id: int) -> Iterator[PartRows]:
        for batch in in_batches(connection, statement.where(owner == run_id), rows_per_batch):
            yield [row._asdict() for row in batch]

    def restore(connection: sa.Connection, run_id: int, rows: PartRows) -> None:
        columns = {column: [row[column] for row in rows] for column in names.split()}
        if "run_id" in table.c:
            columns["run_id"] = [run_id] * len(rows)
        if by_environment:
            named = sa.select(environments.c.name, environments.c.id).filter_by(run_id=run_id)
            ids: dict[str, int] = {}
            for group in in_groups(list({row["environment"] for row in rows})):
                ids.update(read_rows(connection, named.where(environments.c.name.in_(group))))
            columns["environment_id"] = [ids[row["environment"]] for row in rows]
        insert_rows(connection, table, columns)

    return Part(name, {column.name: column.type.python_type for column in statement.selected_columns}, read, restore)


def _restore_series(connection: sa.Connection, run_id: int, rows: PartRows) -> None:
    episodic = {SeriesIdentity.from_row(row["metric"], row["scale"], row["labels"]): row["episodic"] for row in rows}
    RunIds(run_id).series_ids(connection, list(episodic), list(episodic.values()))


_VALUE = "kind int_value float_value text_value logged_at"
# In the order in which they are restored. Those of the record kinds follow.
RUN_PARTS = (
    table_part("descriptions", tables.descriptions, "metric description"),
    table_part("series", tables.series, "metric scale labels episodic")._replace(restore=_restore_series),
    table_part("environments", tables.environments, "name"),
    table_part("run_attributes", tables.run_attributes, f"path {_VALUE}"),
    table_part("run_attribute_versions", tables.run_attribute_versions, f"path rl_step {_VALUE}"),
    table_part("imports", tables.imports, "source origin points digest started_at"),
    table_part("run_owners", tables.run_owners, "user_name"),
)
