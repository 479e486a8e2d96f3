"""Creating, resuming or rewinding a run for a new writer. Arguments and answers are plain JSON values.

The writer chooses its own uid, and that of a new run. So a question whose answer was lost can be asked again.
An argument `at` marks a question that a job asked of an offline folder at that time, and that a sync now repeats.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaRunAlreadyExistsError
from metrana.store.records.events import RESUME, Event, add_events
from metrana.store.runs import rows as runs
from metrana.store.runs.delivery import lock_run
from metrana.store.runs.enrolment import database_millis, enrol, store_time, update_writer
from metrana.store.runs.forking import check_is_fork, fork
from metrana.store.runs.resuming import describe_run, has_live_rivals
from metrana.store.runs.rewinding import LaterData, find_later_data, latest_rewind, rewind
from metrana.store.runs.siblings import create_named_after
from metrana.store.tables import CRASHED_AFTER_MILLIS, rewinds, writers
from metrana.store.tables import runs as runs_table

BEFORE_FIRST_STEP = -1  # a rewind to this RL step keeps no point, for a job that starts again from the beginning


def create_run(
    connection: sa.Connection,
    run: str,
    writer: str,
    name: str,
    project: str,
    workspace: str,
    experiment: str | None,
    description: str | None,
    rl_step: int | None,
    at: int | None = None,
    parent: str | None = None,
    fork_rl_step: int | None = None,
) -> dict[str, Any]:
    """Answers as `resume_run` does or, if the name is taken, with the `existing` run's uid.

    `rl_step` is that of a rewind. Nothing moves, but the job's other ranks will find it done.
    With a `parent`, the run is its fork.
    An offline run whose name is taken becomes a sibling of the run that has it.
    """
    place: dict[str, Any] = {"project": project, "workspace": workspace}
    columns: dict[str, Any] = {"uid": run, "experiment": experiment, "description": description}
    if at is not None:
        columns["created_at"] = columns["heartbeat_at"] = min(at // 1000, database_millis(connection))
    is_repeat = runs.select_run(connection, runs_table.c.uid == run) is not None
    try:
        row = runs.create_run(connection, name, **place, **columns)
    except MetranaRunAlreadyExistsError:
        if (existing := runs.find_run(connection, name, project=project, workspace=workspace)) is None:
            raise
        if at is None:
            if parent is not None:
                check_is_fork(connection, existing, parent, fork_rl_step)
            return {"existing": existing.uid}
        row = create_named_after(connection, existing, "offline", **columns)
    if parent is not None and not is_repeat:
        fork(connection, row, parent, fork_rl_step)
    if rl_step is not None and not _is_enrolled(connection, row, writer):
        row = rewind(connection, row, rl_step)
    opened = _enrol_writer(connection, row, writer, at)
    return opened if parent is None else {**describe_run(connection, run), **opened}


def resume_run(
    connection: sa.Connection,
    run: str,
    writer: str,
    experiment: str | None = None,
    description: str | None = None,
    rl_step: int | None = None,
    may_share: bool = False,
    environments: list[str] | None = None,
    last_heartbeat: int | None = None,
) -> dict[str, Any]:
    """Add a writer, after a rewind to `rl_step` if there is one. The answer has all that `describe_run` gives.

    `may_share` says that other ranks may have asked for the same rewind, `environments` are this rank's own, and
    `last_heartbeat` is from `read_silence`. If it is not yet known whose the data after the RL step is, the rewind is
    left undone, and `later` gives that data's environments and run-level series.
    """
    row, later = lock_run(connection, run), None
    is_repeat = _is_enrolled(connection, row, writer)
    if rl_step is not None:
        is_needed, later = judge_rewind(
            rl_step,
            latest_rewind(connection, row),
            partial(find_later_data, connection, row.id),
            environments,
            may_be_shared=may_share and _is_running(connection, row),
            was_heard=row.heartbeat_at != last_heartbeat,
        )
        if is_needed and not is_repeat:
            row = rewind(connection, row, rl_step)
    opened = _enrol_writer(connection, row, writer, None, experiment=experiment, description=description)
    described = describe_run(connection, run)
    reached = rl_step if later else described["latest_rl_step"]
    if reached is not None and not is_repeat:
        add_events(connection, row.id, [Event(reached, RESUME, logged_at=opened["store_time"])])
    opened["rivals"] = has_live_rivals(connection, row, writer)
    return {**described, **opened, "later": later and list(map(sorted, later))}


def replay_resume(
    connection: sa.Connection,
    run: str,
    writer: str,
    at: int,
    rl_step: int | None,
    experiment: str | None,
    description: str | None,
) -> None:
    """Add a writer that resumed the run offline, where it stood at `rl_step`. Any rewind has come before."""
    if not _is_enrolled(connection, row := lock_run(connection, run), writer):
        opened = _enrol_writer(connection, row, writer, at, experiment=experiment, description=description)
        if rl_step is not None:
            add_events(connection, row.id, [Event(rl_step, RESUME, logged_at=opened["store_time"])])


def read_delivered(connection: sa.Connection, run: str) -> dict[str, Any]:
    """For a sync: the run's `name`, the RL steps of its `rewinds`, and the `sequences` of its writers' last batches."""
    row = lock_run(connection, run, lock=False)
    steps = connection.scalars(sa.select(rewinds.c.rl_step).filter_by(run_id=row.id).order_by(rewinds.c.number)).all()
    sequences = connection.execute(sa.select(writers.c.uid, writers.c.sequence).filter_by(run_id=row.id))
    return {"name": row.name, "rewinds": list(steps), "sequences": {one.uid: one.sequence for one in sequences}}


def read_silence(connection: sa.Connection, run: str, rl_step: int) -> dict[str, Any]:
    """The run's `heartbeat`, and its age as `silent_secs` if a live rank may have made this very rewind and gone on."""
    row = lock_run(connection, run, lock=False)
    is_since_rewind = _is_running(connection, row) and latest_rewind(connection, row) == rl_step
    is_in_doubt = is_since_rewind and find_later_data(connection, row.id, rl_step)
    silent_secs = max(database_millis(connection) - row.heartbeat_at, 0) / 1000 if is_in_doubt else None
    return {"heartbeat": row.heartbeat_at, "silent_secs": silent_secs}


def settle_rewind(
    connection: sa.Connection, run: str, rewinds: int, rl_step: int, is_needed: bool, at: int | None = None
) -> dict[str, Any]:
    """Carry out a rewind that was left undone, unless another rank has since. Answers as `describe_run` does."""
    row = lock_run(connection, run)
    if is_needed and row.rewinds == rewinds:
        rewind(connection, row, rl_step, at and min(at, store_time(connection, row.id)))
    return describe_run(connection, run)


def judge_rewind(
    rl_step: int,
    last_rewind: int | None,
    find_later: Callable[[int], LaterData | None],
    environments: list[str] | None,
    *,
    may_be_shared: bool,
    was_heard: bool,
) -> tuple[bool, LaterData | None]:
    """Whether to rewind now. With it comes the data after the RL step, if it is not yet known whose data that is.

    `may_be_shared` says that the run is running, perhaps in another rank of this job, and `was_heard` that it has
    shown a sign of life while this rank waited.
    """
    if environments is not None:
        # A job's first attempt begins before the first step too, and needs no rewind.
        if rl_step not in (BEFORE_FIRST_STEP, last_rewind):
            return True, None
        return (later := find_later(rl_step)) is not None and not later.environments.isdisjoint(environments), None
    if may_be_shared and last_rewind == rl_step and ((later := find_later(rl_step)) is None or was_heard):
        return False, later
    return True, None


def _is_running(connection: sa.Connection, run: runs.RunRow) -> bool:
    return run.status == "running" and database_millis(connection) - run.heartbeat_at <= CRASHED_AFTER_MILLIS


def _is_enrolled(connection: sa.Connection, run: runs.RunRow, writer: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(writers.c.run_id == run.id, writers.c.uid == writer))))


def _enrol_writer(
    connection: sa.Connection, run: runs.RunRow, writer: str, at: int | None, **details: str | None
) -> dict[str, Any]:
    """Add a writer to the run, and mark the run as running, unless it has had a status since `at`."""
    row = enrol(connection, run.id, writer)
    time = row.store_time if at is None else min(at, row.store_time)
    update_writer(connection, row, time)
    if at is None or time > run.status_at:
        heard_at = row.clock // 1000 if at is None else max(run.heartbeat_at, min(at, row.clock) // 1000)
        given = {key: text for key, text in details.items() if text is not None}
        runs.update_run(connection, run.id, status="running", status_at=time, heartbeat_at=heard_at, **given)
    identity = {"uid": run.uid, "name": run.name, "project": run.project, "workspace": run.workspace}
    return {**identity, "created_at": run.created_at, "rewinds": run.rewinds, "store_time": time}
