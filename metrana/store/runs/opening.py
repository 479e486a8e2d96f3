"""Creating, resuming or rewinding a run for a new writer. Arguments and answers are plain JSON values.

The writer chooses its own uid, and that of a new run. So a question whose answer was lost can be asked again.
"""

from typing import Any

import sqlalchemy as sa

from metrana.model.errors import MetranaRunAlreadyExistsError
from metrana.store.records.events import RESUME, Event, add_events
from metrana.store.runs import rows as runs
from metrana.store.runs.delivery import lock_run
from metrana.store.runs.enrolment import database_millis, enrol, update_writer
from metrana.store.runs.resuming import describe_run
from metrana.store.runs.rewinding import LaterData, any_has_gone_further, find_later_data, latest_rewind, rewind
from metrana.store.tables import CRASHED_AFTER_MILLIS, writers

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
) -> dict[str, Any]:
    """Answers as `resume_run` does or, if the name is taken, with the `existing` run's uid.

    `rl_step` is that of a rewind. Nothing moves, but the job's other ranks will find it done.
    """
    place = {"project": project, "workspace": workspace}
    try:
        row = runs.create_run(connection, name, uid=run, experiment=experiment, description=description, **place)
    except MetranaRunAlreadyExistsError:
        if (existing := runs.find_run(connection, name, project=project, workspace=workspace)) is None:
            raise
        return {"existing": existing.uid}
    if rl_step is not None and not _is_enrolled(connection, row, writer):
        row = rewind(connection, row, rl_step)
    return _enrol_writer(connection, row, writer)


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
        is_needed, later = _judge_rewind(connection, row, rl_step, may_share, environments, last_heartbeat)
        if is_needed and not is_repeat:
            row = rewind(connection, row, rl_step)
    details = {"experiment": experiment, "description": description}
    opened = _enrol_writer(connection, row, writer, **{key: text for key, text in details.items() if text is not None})
    described = describe_run(connection, run)
    reached = rl_step if later else described["latest_rl_step"]
    if reached is not None and not is_repeat:
        add_events(connection, row.id, [Event(reached, RESUME, logged_at=opened["store_time"])])
    return {**described, **opened, "later": later and list(map(sorted, later))}


def read_silence(connection: sa.Connection, run: str, rl_step: int) -> dict[str, Any]:
    """The run's `heartbeat`, and its age as `silent_secs` if a live rank may have made this very rewind and gone on."""
    row = lock_run(connection, run, lock=False)
    is_in_doubt = _is_running_since_rewind(connection, row, rl_step) and find_later_data(connection, row.id, rl_step)
    silent_secs = max(database_millis(connection) - row.heartbeat_at, 0) / 1000 if is_in_doubt else None
    return {"heartbeat": row.heartbeat_at, "silent_secs": silent_secs}


def settle_rewind(connection: sa.Connection, run: str, rewinds: int, rl_step: int, is_needed: bool) -> dict[str, Any]:
    """Carry out a rewind that was left undone, unless another rank has since. Answers as `describe_run` does."""
    row = lock_run(connection, run)
    if is_needed and row.rewinds == rewinds:
        rewind(connection, row, rl_step)
    return describe_run(connection, run)


def _judge_rewind(
    connection: sa.Connection,
    run: runs.RunRow,
    rl_step: int,
    may_share: bool,
    environments: list[str] | None,
    last_heartbeat: int | None,
) -> tuple[bool, LaterData | None]:
    """Whether to rewind now. With it comes the data after the RL step, if it is not yet known whose data that is."""
    if environments is not None:
        # A job's first attempt begins before the first step too, and needs no rewind.
        may_be_done = rl_step in (BEFORE_FIRST_STEP, latest_rewind(connection, run))
        return not may_be_done or any_has_gone_further(connection, run, environments, rl_step), None
    if may_share and _is_running_since_rewind(connection, run, rl_step):
        later = find_later_data(connection, run.id, rl_step)
        if later is None or run.heartbeat_at != last_heartbeat:
            return False, later
    return True, None


def _is_running_since_rewind(connection: sa.Connection, run: runs.RunRow, rl_step: int) -> bool:
    is_running = run.status == "running" and database_millis(connection) - run.heartbeat_at <= CRASHED_AFTER_MILLIS
    return is_running and latest_rewind(connection, run) == rl_step


def _is_enrolled(connection: sa.Connection, run: runs.RunRow, writer: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(writers.c.run_id == run.id, writers.c.uid == writer))))


def _enrol_writer(connection: sa.Connection, run: runs.RunRow, writer: str, **columns: str) -> dict[str, Any]:
    """Add a writer to the run, and mark the run as running."""
    row = enrol(connection, run.id, writer)
    update_writer(connection, row, row.store_time)
    status = {"status": "running", "status_at": row.store_time, "heartbeat_at": row.clock // 1000}
    runs.update_run(connection, run.id, **status, **columns)
    identity = {"uid": run.uid, "name": run.name, "project": run.project, "workspace": run.workspace}
    return {**identity, "rewinds": run.rewinds, "store_time": row.store_time}
