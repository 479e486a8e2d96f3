"""What the Runs view must know before its panels can ask: which runs match, and what they logged."""

from collections.abc import Sequence
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from metrana.diagnose.peers import is_of_one_job
from metrana.model.attributes import decode_attribute
from metrana.model.series import SeriesIdentity
from metrana.read.scope import Scope
from metrana.read.sql import runs as run_sql
from metrana.read.sql import table
from metrana.server import limits, results
from metrana.server.kept_answers import kept
from metrana.server.requests import InProject
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import among_ids

router = APIRouter()

KEY_LENGTH = 12  # of a uid, in an address. Two of 10,000 runs share so much once in five million projects.
_EXPERIMENT = "sys/experiment"
_NEWEST_RUNS = 100  # that choose the default columns. More would take longer, and bring up sweeps that are over.
_MOST_SWEPT = 5
_LARGE = 100_000  # episodes. Beyond this, a column that reads all of a run's would keep the table waiting.

_Names = Annotated[list[str], Field(max_length=limits.MAX_PAGE)]
_attribute = tables.run_attributes.c
_VALUE = sa.func.coalesce(_attribute.text_value, sa.cast(_attribute.int_value, sa.Text))


class Listing(InProject):
    filter: str | None = None
    include_siblings: bool = False
    group_by: str | None = None


class Picks(InProject):
    runs: _Names = Field(description="Each a key or a name.")
    group_by: str | None = None


class OfRuns(InProject):
    runs: _Names


@router.post("/runs")
def list_runs(body: Listing, request: Request) -> Response:
    """The runs that match, newest first, with their series and attributes, and the config that is worth a column."""
    return kept(request, body, lambda: _listing(body, request))


def _listing(body: Listing, request: Request) -> Response:
    with body.client(request)._reader.snapshot() as scope:
        asked = table.Request(body.filter, limit=limits.MAX_PAGE)
        page = run_sql.build(scope, asked, siblings=body.include_siblings).page
        rows = scope.rows(page.with_only_columns(*page.selected_columns["id", "experiment", "total_count"]))
        ids = [row.id for row in rows]
        differs = _attributes(scope, ids)
        varied = [path for path, is_varied in differs.items() if is_varied and path.startswith("config/")]
        listing = {
            "runs": _described(scope, ids, body.group_by),
            "total": rows[0].total_count if rows else 0,
            "series": _series(scope, ids),
            "hasLargeRun": _has_large_run(scope, ids),
            "attributes": [{"path": path, "differs": is_varied} for path, is_varied in differs.items()],
            "swept": _swept(scope, {row.id: row.experiment for row in rows[:_NEWEST_RUNS]}, varied),
        }
    return JSONResponse(listing)


@router.post("/picked-runs")
def find_picked_runs(body: Picks, request: Request) -> Response:
    """Those of these runs that exist, whether or not they match."""
    c = tables.runs.c
    with body.client(request)._reader.snapshot() as scope:
        named = (scope.dialect.among_texts(one, body.runs) for one in (c.name, sa.func.substr(c.uid, 1, KEY_LENGTH)))
        ids = scope.values(sa.select(c.id).where(scope.in_project, sa.or_(*named)))
        return JSONResponse(_described(scope, ids, body.group_by))


@router.post("/series")
def list_series(body: OfRuns, request: Request) -> Response:
    def answer() -> Response:
        with body.client(request)._reader.snapshot() as scope:
            return JSONResponse(_series(scope, [run.id for run in run_sql.select(scope, body.runs)]))

    return kept(request, body, answer)


def _described(scope: Scope, ids: Sequence[int], group_by: str | None) -> list[dict[str, Any]]:
    c = tables.runs.c
    rows = scope.rows(sa.select(c.id, c.uid, c.name, c.experiment, run_sql.IS_SET_ASIDE).where(among_ids(c.id, ids)))
    runs = {id_: {"key": uid[:KEY_LENGTH], "name": name, "isSibling": bool(aside)} for id_, uid, name, _, aside in rows}
    if group_by == _EXPERIMENT:
        for row in rows:
            runs[row.id]["value"] = row.experiment
    elif group_by is not None:
        stored = sa.select(_attribute.run_id, _attribute.kind, _attribute.int_value, _attribute.text_value)
        of_runs = among_ids(_attribute.run_id, ids), _attribute.path == group_by, _attribute.kind.is_not(None)
        for run_id, *value in scope.rows(stored.where(*of_runs)):
            runs[run_id]["value"] = results.answer_of(decode_attribute(*value))["value"]
    return [runs[id_] for id_ in ids]


def _has_large_run(scope: Scope, ids: Sequence[int]) -> bool:
    c = tables.episode_counts.c
    return bool(scope.rows(sa.select(c.run_id).where(among_ids(c.run_id, ids), c.completed > _LARGE).limit(1)))


def _series(scope: Scope, ids: Sequence[int]) -> list[dict[str, Any]]:
    """The different series of these runs, at every scale, each with its labels and whether all the runs have it."""
    c = tables.series.c
    identity = c.metric, c.scale, c.labels
    rows = scope.rows(sa.select(*identity, sa.func.count()).where(among_ids(c.run_id, ids)).group_by(*identity))
    return [
        {"metric_name": one.metric, "scale": one.scale.value, "labels": dict(one.labels), "inAll": runs == len(ids)}
        for one, runs in sorted((SeriesIdentity.from_row(*row[:3]), row[3]) for row in rows)
    ]


def _attributes(scope: Scope, ids: Sequence[int]) -> dict[str, bool]:
    """For each attribute of these runs, whether it differs among them. Unset is a value, in a run that has a config."""
    spread = sa.select(_attribute.path, sa.func.min(_VALUE) != sa.func.max(_VALUE), sa.func.count(_attribute.kind))
    rows = scope.rows(spread.where(among_ids(_attribute.run_id, ids)).group_by(_attribute.path))
    config = among_ids(_attribute.run_id, ids), _attribute.path.like("config/%"), _attribute.kind.is_not(None)
    [configured] = scope.values(sa.select(sa.func.count(_attribute.run_id.distinct())).where(*config))
    return {
        path: bool(differs) or runs < configured for path, differs, runs in sorted(rows, key=lambda row: row[0]) if runs
    }


def _swept(scope: Scope, experiments: dict[int, str | None], paths: Sequence[str]) -> list[str]:
    """The config that best tells these runs apart, and then their seed. The runs are newest first."""
    values: dict[str, dict[int, str]] = {path: {} for path in paths}
    texts = set()
    of_runs = among_ids(_attribute.run_id, experiments), _attribute.kind.is_not(None)
    stored = sa.select(_attribute.path, _attribute.run_id, _attribute.kind, _VALUE).where(*of_runs)
    for path, run_id, kind, value in scope.rows(stored):
        if path in values:
            values[path][run_id] = value
            if kind == "string":
                texts.add(path)

    def rank(path: str) -> tuple[bool, int, bool]:
        """What varies within an experiment comes first, the latest sweep's before older ones. Ids come last."""
        held, seen = values[path], dict[str | None, str]()
        is_unique_text = path in texts and len(set(held.values())) == len(experiments) > _MOST_SWEPT
        changes = (
            place
            for place, (run_id, experiment) in enumerate(experiments.items())
            if run_id in held and seen.setdefault(experiment, held[run_id]) != held[run_id]
        )
        return is_unique_text, next(changes, len(experiments)), len(set(held.values())) < 2

    ranked = sorted(paths, key=rank)
    seeds = [path for path in ranked if "seed" in path.lower()]
    settings = [path for path in ranked if not is_of_one_job(path)][:_MOST_SWEPT]
    # What some runs merely lack, as another algorithm's settings, must not push the seed out of sight.
    return sorted(settings + seeds[:1], key=lambda path: len(set(values[path].values())) < 2)
