"""Routes for the portal alone. They may change in any release.

The page names a method of `QueryClient` and its arguments. The Python that it shows is written from those same
arguments, so the two cannot drift apart.
"""

import dataclasses
import inspect
import io
import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from fastapi import APIRouter, Body, Request, Response
from pydantic import Field

from metrana import query
from metrana.model.errors import MetranaQueryError, QueryValueError, worded_for
from metrana.read.timeline import Range
from metrana.server import limits
from metrana.server.requests import InProject, Int64, Items, Limit, Message, shown_store
from metrana.server.responses import cells, json_float, utc_text
from metrana.server.surveys import RunNames
from metrana.transfer import safe_csv

router = APIRouter()

_PAGING = ("max_environments", "max_episodes", "max_runs", "skip")
_NOUNS = {"Episode": "episode", "RLStep": "RL step", "Step": "step", "TotalStep": "total step", "WallTime": "second"}
_LARGEST_EXACT = 2**53


class Place(Message):
    type: Literal["Episode", "RLStep", "EpisodeRange", "RLStepRange", "StepRange", "TotalStepRange", "WallTimeRange"]
    values: list[Int64 | None] = Field(min_length=1, max_length=2)

    def build(self) -> query.Episode | query.RLStep | Range:
        return getattr(query, self.type)(*self.values[: 2 if self.type.endswith("Range") else 1])

    def in_words(self) -> str:
        noun, first, last = _NOUNS[self.type.removesuffix("Range")], self.values[0] or 0, self.values[-1]
        return f"{noun} {first}" if first == last else f"{noun}s {first} to {'the end' if last is None else last}"


class Arguments(Message):
    run: str | None = None
    runs: RunNames | None = None
    groups: dict[str, RunNames] | None = None
    environment: str | None = None
    environments: Items[str] | None = None
    series: str | Items[str] | None = None
    at: Place | None = None
    x_range: Place | None = None
    ended_in: Place | None = None
    episode: Int64 | None = None
    filter: str | None = None
    order_by: str | None = None
    group_by: str | Items[str] | None = None
    attributes: Items[str] | None = None
    series_summaries: Items[str] | None = None
    texts: Items[str] | None = None
    aggregations: Items[str] | None = None
    buckets_count: Int64 | None = None
    bucket_width: Int64 | None = None
    include_timestamps: bool | None = None
    include_siblings: bool | None = None
    completed: bool | None = None
    per_episode: bool | None = None
    evaluation: bool | None = None
    min_runs: Limit | None = None
    max_environments: Limit | None = None
    max_episodes: Limit | None = None
    max_rows: Limit | None = None
    max_runs: Limit | None = None
    skip: Int64 | None = None

    def given(self) -> dict[str, object]:
        return {name: value.build() if isinstance(value, Place) else value for name, value in self if value is not None}


class Call(InProject):
    method: Literal[
        "aggregate_rl_env_series",
        "aggregate_rl_episodes",
        "compare_runs",
        "compare_scores",
        "explain",
        "fetch_float_series_buckets",
        "fetch_rl_env_float_series_buckets",
        "fetch_rl_env_points",
        "fetch_rl_envs",
        "fetch_rl_episodes",
        "fetch_runs",
        "find_changes",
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
        try:
            result = method(**arguments)
        except MetranaQueryError as error:
            raise type(error)(self._without_python(worded_for("portal", error))) from None
        if isinstance(result, pd.DataFrame):
            limits.check_size(request, len(result))
            result.attrs["warnings"] = list(map(self._without_python, result.attrs["warnings"]))
        return result

    def _without_python(self, message: str) -> str:
        for place in filter(None, (self.arguments.at, self.arguments.x_range, self.arguments.ended_in)):
            message = message.replace(repr(place.build()), place.in_words())
        return message.replace("max_series=", "").replace("max_points=", "")

    def changed(self, **arguments: object) -> "Call":
        return self.model_copy(update={"arguments": self.arguments.model_copy(update=arguments)})

    def python(self, store: str) -> dict[str, object]:
        options: dict[str, object] = {"workspace_name": self.workspace, "project_name": self.project}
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


def _json(content: object) -> Response:
    return Response(json.dumps(content, allow_nan=False, separators=(",", ":")), media_type="application/json")


@router.post("/call")
def call(body: Call, request: Request) -> Response:
    result = body.run(request)
    if isinstance(result, pd.DataFrame):
        attrs, result.attrs = _plain(result.attrs), {}
        columns = [
            {"name": name, "kind": column.dtype.kind, "values": _plain(column)}
            for name, column in _frame_columns(result)
        ]
        content = {"columns": columns, "length": len(result), "attrs": attrs}
    elif body.method == "explain":
        content = {"value": result.to_dict()}
    else:
        # As pairs, since JavaScript would reorder keys that look like numbers.
        content = {"value": _plain(list(result.items()) if isinstance(result, dict) else result)}
    return _json({**content, "python": body.python(shown_store(request))})


@router.post("/csv")
def csv(calls: Annotated[list[Call], Body(min_length=1, max_length=limits.MAX_RUNS)], request: Request) -> Response:
    """All pages of these calls' results, one below the other. Columns say whose each row is, where the calls differ."""
    owners = [
        name for name in ("run", "environment", "episode") if len({getattr(one.arguments, name) for one in calls}) > 1
    ]
    parts = []
    for each in calls:
        columns = _whole_table(each.changed(**dict.fromkeys(_PAGING)), request)
        length = len(next(iter(columns.values())))
        parts.append(({name: [getattr(each.arguments, name)] * length for name in owners} | columns, length))
    names, stream = list(dict.fromkeys(name for columns, _ in parts for name in columns)), io.StringIO()
    safe_csv.write_rows(stream, [names])
    for columns, length in parts:
        safe_csv.write_rows(stream, zip(*(columns.get(name, [None] * length) for name in names), strict=True))
    return Response(stream.getvalue(), media_type="text/csv")


def _whole_table(wanted: Call, request: Request) -> dict[str, list[object]]:
    result = wanted.run(request)
    if isinstance(result, dict):
        return {"attribute": list(result), "value": list(map(_cell, result.values()))}
    if not isinstance(result, pd.DataFrame):
        raise QueryValueError(f"{wanted.method} gives no table")
    if result.attrs.get("varying_attributes"):  # one row would put an attribute beside other episodes' numbers
        result = wanted.changed(per_episode=True).run(request)
    columns: dict[str, list[object]] = {}
    for parts, column in _frame_columns(result):
        name = " ".join(parts)
        columns[f"attr({name})" if name in columns else name] = list(map(_cell, column.tolist()))
    return columns


def _cell(value: object) -> object:
    return ", ".join(sorted(value)) if isinstance(value, set | frozenset) else value


def _frame_columns(frame: pd.DataFrame) -> Iterator[tuple[tuple[str, ...], pd.Index | pd.Series]]:
    """The named levels of the index, then the columns, each with the parts of its name."""
    for level, name in enumerate(frame.index.names):
        if name is not None:
            yield (name,), frame.index.get_level_values(level)
    for name, column in frame.items():
        yield name if isinstance(name, tuple) else (name,), column


def _plain(value: object) -> object:
    """A result as values that JSON can hold and JavaScript can read exactly."""
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float):
        return json_float(value)
    if isinstance(value, int):
        return value if abs(value) <= _LARGEST_EXACT else str(value)
    if isinstance(value, datetime):
        return utc_text(value)
    if isinstance(value, pd.Series | pd.Index):
        return _plain_column(value)
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, Mapping):
        if any(isinstance(key, tuple) for key in value):
            return _plain(list(value.items()))
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(value)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else str(value)


def _plain_column(column: pd.Index | pd.Series) -> list[object]:
    is_numeric = isinstance(column.dtype, np.dtype) and column.dtype.kind in "if"
    if is_numeric and (np.abs(column.to_numpy()) <= _LARGEST_EXACT).all():
        return column.tolist()
    if pd.api.types.infer_dtype(column, skipna=False) == "string" and not column.isna().any():
        return column.tolist()
    return [_plain(value) for value in cells(column)]
