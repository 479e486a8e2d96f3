"""What the portal needs to know and `QueryClient` has no call for. These routes may change in any release."""

import hashlib
from typing import Any

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from metrana.housekeeping import NOTES_PATH
from metrana.model.errors import MetranaStoreError
from metrana.model.series import Scale
from metrana.read.catalog import stored_series
from metrana.read.grid import Grid
from metrana.read.scope import Scope
from metrana.read.sql import runs as run_sql
from metrana.server import limits
from metrana.server.editing import refusal_to_edit
from metrana.server.kept_answers import kept, signed
from metrana.server.requests import InProject, InRun, Int64, grant_in, shown_store
from metrana.store import public_tables as tables
from metrana.store.access import open_in_any_format
from metrana.store.databases.expressions import among_ids, whole
from metrana.store.formats.revisions import NoStoreError

router = APIRouter()

_TEXTS_SAMPLED = 200
_EDITED = (tables.TAGS_PATH, NOTES_PATH)  # which change with no batch


class Visit(InProject):
    run: str | None = None
    uid: str | None = None  # or its start. The run that has it is meant, whatever its name is now.


class OfMetric(InRun):
    metric: str
    histogram: bool = False
    first: Int64
    last: Int64
    width: Int64


@router.post("/store")
def describe_store(body: Visit, request: Request) -> dict[str, Any]:
    """The store's projects and the visited run. Each has a `stamp`, which changes whenever its data may have."""
    location, grant = request.app.state.location, grant_in(request)
    if grant is not None and grant.workspace not in (None, body.workspace):
        # The page begins in the default workspace, and learns from this answer which it may go to.
        body = Visit(workspace=grant.workspace or "", project="", run=None)
    about = {"location": shown_store(request), "user": grant and grant.user}
    try:
        with body.client(request)._reader.snapshot() as scope:
            return {**about, "exists": True, **_survey(scope, body, request)}
    except MetranaStoreError:
        try:
            open_in_any_format(location).dispose()
        except NoStoreError:
            return {**about, "exists": False, "projects": [], "stamp": "", "run": None}
        raise


def _survey(scope: Scope, visit: Visit, request: Request) -> dict[str, Any]:
    c, writers = tables.runs.c, tables.writers.c
    _, status = run_sql.fields(scope.dialect)["sys/status"]
    batches = sa.select(sa.func.sum(writers.sequence)).where(writers.run_id == c.id).scalar_subquery()
    imports = tables.imports.c
    imported = sa.select(sa.func.sum(imports.points)).where(imports.run_id == c.id).scalar_subquery()
    attributes = tables.run_attributes.c
    edited = sa.select(sa.func.max(attributes.logged_at)).where(attributes.run_id == c.id, attributes.path.in_(_EDITED))
    progress = c.heartbeat_at, c.rewinds, c.generation, batches, imported, edited.scalar_subquery()
    identity = c.id, c.uid, c.workspace, c.project, c.name, c.sibling_of
    rows = scope.rows(sa.select(*identity, status.label("status"), *progress).where(scope.visible).order_by(c.id))
    projects = sorted({(row.workspace, row.project) for row in rows})
    found: dict[str, Any] = {"projects": projects, "stamp": _digest(rows), "run": None}
    found["signedStamps"] = signed(request, found["stamp"])
    if visit.run is None:
        return found
    in_project = [row for row in rows if (row.workspace, row.project) == (scope.workspace, scope.project)]
    by_uid = [row for row in in_project if visit.uid and row.uid.startswith(visit.uid)]
    for run in by_uid[:1] or [row for row in in_project if row.name == visit.run]:
        family = [row for row in rows if (row.sibling_of or row.id) == (run.sibling_of or run.id)]
        found["run"] = {
            "uid": run.uid,
            "name": run.name,
            "refusalToEdit": refusal_to_edit(request, scope, run),
            "stamp": _digest(family),
            "status": run.status,
            "rewinds": run.rewinds,
            "relatives": [row.name for row in family if row is not run],
            "texts": _text_names(scope, run.id),
        }
        found["signedStamps"] += " " + signed(request, found["run"]["stamp"], run.workspace, run.project, run.name)
    return found


def _digest(rows: list[Any]) -> str:
    return hashlib.sha256(repr(list(map(tuple, rows))).encode()).hexdigest()[:16]


def _text_names(scope: Scope, run_id: int) -> list[str]:
    c, environments = tables.texts.c, tables.environments.c
    of_run = c.environment_id.in_(sa.select(environments.id).where(environments.run_id == run_id))
    return sorted(set(scope.values(sa.select(c.metric).where(of_run).limit(_TEXTS_SAMPLED))))


@router.post("/rl-steps")
def place_steps(body: OfMetric, request: Request) -> Response:
    return kept(request, body, lambda: JSONResponse(_rl_steps(body, request)), body.run)


def _rl_steps(body: OfMetric, request: Request) -> list[tuple[int, int, int]]:
    """For each bucket of a metric's or a histogram's own steps: its label, and the first and last RL step in it."""
    c, series = (tables.histograms if body.histogram else tables.run_points).c, tables.series.c
    label = Grid.over(body.first, body.last, bucket_width=body.width).label(c.step).label("x")
    with body.client(request)._reader.snapshot() as scope:
        run_id = scope.run(body.run).id
        if body.histogram:
            wanted = sa.and_(c.run_id == run_id, c.metric == body.metric)
        else:
            named = series.run_id == run_id, series.metric == body.metric, series.scale == Scale.ML_STEP.value
            wanted = among_ids(c.series_id, [one.id for one in stored_series(scope, *named)])
        in_range = c.step.between(whole(body.first), whole(body.last))
        points = sa.select(label, c.rl_step).where(wanted, in_range).subquery().c
        spans = sa.select(points.x, sa.func.min(points.rl_step), sa.func.max(points.rl_step))
        return list(map(tuple, scope.rows(spans.group_by(points.x).order_by(points.x).limit(limits.MAX_PAGE))))
