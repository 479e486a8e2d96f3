"""The rows that stand for whole runs."""

import uuid
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.clock import now_micros
from metrana.model.errors import MetranaRunAlreadyExistsError
from metrana.store import tables
from metrana.store.databases.bulk import as_columns, insert_rows
from metrana.store.tables import runs


class RunRow(NamedTuple):
    id: int
    uid: str
    workspace: str
    project: str
    name: str
    experiment: str | None
    description: str | None
    status: str
    created_at: int
    heartbeat_at: int
    sibling_of: int | None
    status_at: int
    rewinds: int
    generation: int


def select_run(connection: sa.Connection, *conditions: sa.ColumnElement[bool], lock: bool = True) -> RunRow | None:
    """With `lock`, the run's other writers wait until this transaction ends. Every change to a run starts so."""
    # Only writers use the generation, and a reader's store may be of a format that calls it something else.
    generation = runs.c.generation if lock else sa.literal(-1)
    statement = sa.select(*(runs.c[name] for name in RunRow._fields[:-1]), generation).where(*conditions)
    row = connection.execute(statement.with_for_update() if lock else statement).first()
    return None if row is None else RunRow._make(row)


def find_run(
    connection: sa.Connection, name: str, *, project: str = "default", workspace: str = "default", lock: bool = True
) -> RunRow | None:
    """The run of this name, if there is one. Pass `lock=False` on a reading connection."""
    return select_run(
        connection, runs.c.workspace == workspace, runs.c.project == project, runs.c.name == name, lock=lock
    )


def create_run(
    connection: sa.Connection,
    name: str,
    *,
    project: str = "default",
    workspace: str = "default",
    experiment: str | None = None,
    description: str | None = None,
    status: str = "running",
    created_at: int | None = None,
    heartbeat_at: int | None = None,
    sibling_of: int | None = None,
    uid: str | None = None,
) -> RunRow:
    """Add a run, or raise `MetranaRunAlreadyExistsError` and leave the transaction usable. Times are milliseconds."""
    now, uid = now_micros(), uid or uuid.uuid4().hex
    times = [now // 1000 if given is None else given for given in (created_at, heartbeat_at)]
    row = (uid, workspace, project, name, experiment, description, status, *times, sibling_of, 0, 0, 0)
    insert_rows(
        connection, runs, as_columns(RunRow._fields[1:], [row]), "DO NOTHING", key=("workspace", "project", "name")
    )
    if (run := select_run(connection, runs.c.uid == uid)) is None:
        raise MetranaRunAlreadyExistsError(
            f"the run {name!r} already exists in project {project!r}. "
            'Choose another run_name, or pass resume_strategy="allow" to continue it.'
        )
    return run


def update_run(connection: sa.Connection, run_id: int, **columns: Any) -> None:
    connection.execute(sa.update(runs).where(runs.c.id == run_id).values(**columns))


def latest_rl_step(connection: sa.Connection, run_id: int) -> int | None:
    """The highest RL step of any environment of the run."""
    environments = tables.environments
    return connection.scalar(
        sa.select(sa.func.max(environments.c.latest_rl_step)).where(environments.c.run_id == run_id)
    )
