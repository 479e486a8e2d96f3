"""Renaming and deleting runs with their siblings."""

import sqlalchemy as sa

from metrana.model.errors import (
    MetranaRunAlreadyExistsError,
    MetranaValidationError,
    QueryNotFoundError,
    suggest,
)
from metrana.store import tables
from metrana.store.runs.deleting import hide_run
from metrana.store.runs.enrolment import database_millis
from metrana.store.runs.rows import RunRow, find_run, select_run, update_run
from metrana.store.tables import runs


def lock_family(connection: sa.Connection, name: str, project: str, workspace: str) -> list[RunRow]:
    """A run, then its siblings and theirs."""
    run = find_run(connection, name, project=project, workspace=workspace)
    if run is None:
        names = connection.scalars(
            sa.select(runs.c.name).where(runs.c.workspace == workspace, runs.c.project == project)
        )
        raise QueryNotFoundError(f"there is no run {name!r} in project {project!r}.{suggest(name, names)}")
    family = [run]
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


def hide_family(connection: sa.Connection, family: list[RunRow], *, force: bool) -> None:
    heard_since = database_millis(connection) - tables.CRASHED_AFTER_MILLIS
    for member in family:
        if not force and member.status == "running" and member.heartbeat_at >= heard_since:
            raise MetranaValidationError(
                f"the run {member.name!r} is still running. Stop it first, or pass force=True (--force)."
            )
    for member in family:
        hide_run(connection, member.id)
