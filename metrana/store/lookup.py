"""Looking at a run without joining it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.attributes import AttributeValue, decode_attribute
from metrana.model.series import SYSTEM_METRICS
from metrana.store.access import open_in_any_format
from metrana.store.formats.revisions import NoStoreError
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.offline.answers import OfflineRun
from metrana.store.offline.files import RunFiles
from metrana.store.runs import rows as runs
from metrana.store.runs.enrolment import database_millis
from metrana.store.server_connection import run_errand
from metrana.store.tables import CRASHED_AFTER_MILLIS, run_attributes, run_points, series
from metrana.store.tables import runs as runs_table


class RunState(NamedTuple):
    uid: str
    name: str
    status: str  # "crashed" too
    latest_rl_step: int | None  # the highest of any point, in an environment or of the run as a whole
    attributes: dict[str, AttributeValue | None]  # those that were asked for
    workspace: str


def find_run(
    store: StoreLike,
    name: str | None = None,
    *,
    uid: str | None = None,
    project_name: str = "default",
    workspace_name: str = "default",
    attributes: Iterable[str] = (),
) -> RunState | None:
    """The run of this uid, or else of this name. None means that the name is free. Nothing is created or changed."""
    location = StoreLocation.of(store)
    if (folder := location.folder) is not None:
        files = (
            RunFiles.of_uid(folder, uid) if uid else RunFiles.named(folder, name or "", project_name, workspace_name)
        )
        return _state_offline(OfflineRun(files), attributes) if files.path.exists() else None
    if location.is_server:
        place = {"project_name": project_name, "workspace_name": workspace_name}
        answer = run_errand(location, "find_run", insist=True, name=name, uid=uid, attributes=list(attributes), **place)
        if answer is None:
            return None
        state = RunState(*answer)
        stored: dict[str, Any] = state.attributes
        return state._replace(attributes={path: decode_attribute(*columns) for path, columns in stored.items()})
    try:
        engine = open_in_any_format(location)
    except NoStoreError:
        return None
    try:
        with engine.connect() as connection:
            if uid is not None:
                run = runs.select_run(connection, runs_table.c.uid == uid, lock=False)
            else:
                run = runs.find_run(connection, name or "", project=project_name, workspace=workspace_name, lock=False)
            return None if run is None else _state(connection, run, list(attributes))
    finally:
        engine.dispose()


def _state_offline(run: OfflineRun, paths: Iterable[str]) -> RunState:
    run.refresh()
    rows = {path: run.positions.attribute(path) for path in paths}
    values = {
        path: None if row is None else decode_attribute(row.value.kind, row.value.int_value, row.value.text_value)
        for path, row in rows.items()
    }
    latest, identity = run.positions.latest_rl_step(run_level_too=True), run.identity
    return RunState(identity["uid"], identity["name"], run.status, latest, values, identity["workspace"])


def _state(connection: sa.Connection, run: runs.RunRow, paths: list[str]) -> RunState:
    logged = series.c.run_id == run.id, series.c.metric.not_in(SYSTEM_METRICS)
    of_run = run_points.c.series_id.in_(sa.select(series.c.id).where(*logged))
    steps = (
        runs.latest_rl_step(connection, run.id),
        connection.scalar(sa.select(sa.func.max(run_points.c.rl_step)).where(of_run)),
    )
    rows = connection.execute(
        sa.select(run_attributes).where(run_attributes.c.run_id == run.id, run_attributes.c.path.in_(paths))
    )
    stored = {row.path: decode_attribute(row.kind, row.int_value, row.text_value) for row in rows}
    silent = run.status == "running" and database_millis(connection) - run.heartbeat_at > CRASHED_AFTER_MILLIS
    latest = max((step for step in steps if step is not None), default=None)
    attributes = {path: stored.get(path) for path in paths}
    return RunState(run.uid, run.name, "crashed" if silent else run.status, latest, attributes, run.workspace)
