"""Routes for the portal alone. They may change in any release.

The page names a method of `QueryClient` and its arguments. The Python that it shows is written from those same
arguments, so the two cannot drift apart.
"""

import dataclasses
import inspect
import io
import json
from typing import Annotated, Any, Literal

import pandas as pd
from fastapi import APIRouter, Body, Request, Response
from pydantic import Field

from metrana import query
from metrana.model.errors import QueryValueError
from metrana.server import limits
from metrana.server.plain import frame_columns, plain
from metrana.server.requests import InProject, Int64, Items, Limit, Message
from metrana.transfer import safe_csv

router = APIRouter()


class Place(Message):
    type: Literal["Episode", "RLStep", "EpisodeRange", "RLStepRange", "StepRange", "TotalStepRange", "WallTimeRange"]
    values: list[Int64 | None] = Field(min_length=1, max_length=2)

    def build(self) -> Any:
        return getattr(query, self.type)(*self.values[: 2 if self.type.endswith("Range") else 1])


class Arguments(Message):
    run: str | None = None
    runs: Items[str] | None = None
    groups: dict[str, Items[str]] | None = None
    environment: str | None = None
    environments: Items[str] | None = None
    series: str | Items[str] | None = None
    at: Place | None = None
    x_range: Place | None = None
    episode: Int64 | None = None
    filter: str | None = None
    order_by: str | None = None
    group_by: str | Items[str] | None = None
    attributes: Items[str] | None = None
    series_summaries: Items[str] | None = None
    aggregations: Items[str] | None = None
    buckets_count: Int64 | None = None
    bucket_width: Int64 | None = None
    include_timestamps: bool | None = None
    completed: bool | None = None
    per_episode: bool | None = None
    evaluation: bool | None = None
    min_runs: Limit | None = None
    max_environments: Limit | None = None
    max_episodes: Limit | None = None
    max_rows: Limit | None = None
    max_runs: Limit | None = None
    skip: Int64 | None = None

    def given(self) -> dict[str, Any]:
        return {name: value.build() if isinstance(value, Place) else value for name, value in self if value is not None}


class Call(InProject):
    method: Literal[
        "aggregate_rl_env_series",
        "aggregate_rl_episodes",
        "compare_runs",
        "compare_scores",
        "fetch_float_series_buckets",
        "fetch_rl_env_float_series_buckets",
        "fetch_rl_env_points",
        "fetch_rl_envs",
        "fetch_rl_episodes",
        "fetch_runs",
        "find_non_finite",
        "get_rl_info",
        "list_metric_definitions",
        "list_rl_env_attribute_definitions",
        "list_rl_env_attributes",
        "list_rl_env_metric_definitions_across_runs",
        "list_rl_env_series",
        "list_run_attributes",
    ]
    arguments: Arguments
    max_series: int | None = Field(default=None, ge=1, le=limits.MAX_HEATMAP_ROWS)

    def run(self, request: Request) -> Any:
        client = self.client(request)
        method = getattr(client.scoped(max_series=self.max_series) if self.max_series else client, self.method)
        arguments = self.arguments.given()
        try:
            inspect.signature(method).bind(**arguments)
        except TypeError as error:
            raise QueryValueError(f"{self.method}: {error}") from None
        result = method(**arguments)
        limits.check_size(request, len(result) if isinstance(result, pd.DataFrame) else 0)
        return result

    def python(self, store: str) -> dict[str, Any]:
        options: dict[str, Any] = {"workspace_name": self.workspace, "project_name": self.project}
        options = {name: value for name, value in options.items() if value != "default"}
        if self.max_series and self.max_series > limits.MAX_SERIES:
            options["max_series"] = self.max_series
        arguments = self.arguments.given()
        lines = "".join(f"    {name}={value!r},\n" for name, value in arguments.items() if (name, value) != ("skip", 0))
        opening = ", ".join([repr(store), *(f"{name}={value!r}" for name, value in options.items())])
        places = [type(value).__name__ for value in arguments.values() if dataclasses.is_dataclass(value)]
        return {
            "imports": ["QueryClient", *places],
            "client": f"client = QueryClient({opening})",
            "call": f"client.{self.method}(\n{lines})",
        }


def _json(content: Any) -> Response:
    return Response(json.dumps(content, allow_nan=False, separators=(",", ":")), media_type="application/json")


@router.post("/store")
def describe_store(request: Request) -> Response:
    client = request.app.state.client
    projects = [
        (workspace, project)
        for workspace in client.fetch_workspaces()
        for project in client.scoped(workspace_name=workspace).fetch_projects()
    ]
    return _json({"location": str(request.app.state.location), "projects": projects})


@router.post("/call")
def call(body: Call, request: Request) -> Response:
    result = body.run(request)
    if isinstance(result, pd.DataFrame):
        attrs, result.attrs = plain(result.attrs), {}
        columns = [
            {"name": name, "floats": column.dtype.kind == "f", "values": plain(column)}
            for name, column in frame_columns(result)
        ]
        content = {"columns": columns, "length": len(result), "attrs": attrs}
    else:
        # As pairs, since JavaScript would reorder keys that look like numbers.
        content = {"value": plain(list(result.items()) if isinstance(result, dict) else result)}
    return _json({**content, "python": body.python(str(request.app.state.location))})


@router.post("/csv")
def csv(calls: Annotated[list[Call], Body(min_length=1, max_length=limits.MAX_RUNS)], request: Request) -> Response:
    """The frames of these calls, one below the other. Where there are several, a first column names each one's run."""
    stream = io.StringIO()
    for number, each in enumerate(calls):
        frame = each.run(request)
        if not isinstance(frame, pd.DataFrame):
            raise QueryValueError(f"{each.method} gives no table")
        columns = {" ".join(name): column.tolist() for name, column in frame_columns(frame)}
        if len(calls) > 1:
            columns = {"run": [each.arguments.run] * len(frame), **columns}
        safe_csv.write_rows(stream, [] if number else [columns])
        safe_csv.write_rows(stream, zip(*columns.values(), strict=True))
    return Response(stream.getvalue(), media_type="text/csv")
