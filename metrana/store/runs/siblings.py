"""A *sibling* is a run that holds data set aside from another. A run and its siblings are a *family*."""

import contextlib
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import (
    MetranaRunAlreadyExistsError,
    QueryNotFoundError,
    suggest,
)
from metrana.store import tables
from metrana.store.runs.rows import RunRow, create_run, find_run, select_run, update_run
from metrana.store.tables import runs


def create_sibling(connection: sa.Connection, run: RunRow, kind: str) -> RunRow:
    """A new run `<name>.<kind>-<n>` with the run's owner, attributes and descriptions, for data that must leave it."""
    columns = {name: getattr(run, name) for name in ("experiment", "description", "created_at")}
    sibling = create_named_after(connection, run, kind, status="interrupted", **columns)
    about = tables.run_attributes, tables.run_attribute_versions, tables.tag_changes, tables.descriptions
    for table in (*about, tables.run_owners):
        # Whatever the sibling is given later wins over a copy, however long ago it was logged.
        fresh = {"run_id": sa.literal(sibling.id), "logged_at": sa.literal(0)}
        copied = sa.select(*(fresh.get(column.name, column) for column in table.c)).where(table.c.run_id == run.id)
        connection.execute(sa.insert(table).from_select(list(table.c), copied))
    return sibling


def create_named_after(connection: sa.Connection, run: RunRow, kind: str, **columns: Any) -> RunRow:
    """An empty sibling, `<name>.<kind>-<n>`."""
    columns.update(project=run.project, workspace=run.workspace, sibling_of=run.id)
    number = 0
    while True:
        number += 1
        with contextlib.suppress(MetranaRunAlreadyExistsError):
            return create_run(connection, f"{run.name}.{kind}-{number}", **columns)


def lock_named(connection: sa.Connection, name: str, project: str, workspace: str) -> RunRow:
    run = find_run(connection, name, project=project, workspace=workspace)
    if run is None:
        names = connection.scalars(
            sa.select(runs.c.name).where(runs.c.workspace == workspace, runs.c.project == project)
        )
        raise QueryNotFoundError(f"there is no run {name!r} in project {project!r}.{suggest(name, names)}")
    return run


def lock_family(connection: sa.Connection, name: str, project: str, workspace: str) -> list[RunRow]:
    """A run, then its siblings and theirs."""
    family = [lock_named(connection, name, project, workspace)]
    for member in family:  # the list grows as it is walked
        ids = connection.scalars(sa.select(runs.c.id).where(runs.c.sibling_of == member.id).order_by(runs.c.id)).all()
        family += filter(None, (select_run(connection, runs.c.id == sibling_id) for sibling_id in ids))
    return family


def rename_family(connection: sa.Connection, family: list[RunRow], new_name: str) -> None:
    """Siblings that are named after the run follow it."""
    old_name = family[0].name
    if new_name == old_name:
        return
    for member in family:
        if not f"{member.name}.".startswith(f"{old_name}."):
            continue
        name = new_name + member.name.removeprefix(old_name)
        try:
            update_run(connection, member.id, name=name)
        except sa.exc.IntegrityError:
            raise MetranaRunAlreadyExistsError(
                f"cannot rename {member.name!r}: the run {name!r} already exists in project {member.project!r}"
            ) from None
