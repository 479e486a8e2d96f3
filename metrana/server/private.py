"""Routes for the portal alone. They may change in any release.

A panel names one method of `QueryClient` and its arguments. Its picture, its CSV and its Python all come from that
request, so they cannot drift apart.
"""

import dataclasses
import inspect
import io
import json
from typing import Annotated, Any

import pandas as pd
from fastapi import APIRouter, Request, Response
from pydantic import Field, JsonValue, field_validator

from metrana import query
from metrana.model.errors import MetranaQueryError, QueryValueError, worded_for
from metrana.query.forwarding import calls_of
from metrana.read.extending import extending_answers
from metrana.read.reader import collecting_warnings
from metrana.server import limits, results
from metrana.server.kept_answers import kept
from metrana.server.requests import InProject, Items, Message, shown_store
from metrana.transfer import safe_csv

router = APIRouter()

_METHODS = {name for name in calls_of(query.QueryClient) if not name.startswith("iter_")}
_CLASSES = {name for name in query.__all__ if dataclasses.is_dataclass(getattr(query, name))}
_COMPARING = ("diagnose", "diff_runs")  # which name one run, and read others too
_PAGING = ("max_environments", "max_episodes", "max_runs", "skip")
_NOUNS = {"Episode": "episode", "RLStep": "RL step", "Step": "step", "TotalStep": "total step", "WallTime": "second"}


class Construction(Message):
    """An object of `metrana.query`, such as a range, with its positional arguments."""

    type: str
    values: Items[JsonValue]

    def build(self) -> object:
        if self.type not in _CLASSES:
            raise QueryValueError(f"metrana.query has no {self.type[:100]!r}")
        try:
            return getattr(query, self.type)(*self.values)
        except TypeError as error:
            raise QueryValueError(f"{self.type}: {error}") from None

    def in_words(self) -> str | None:
        """None unless it is a place on an axis."""
        if (noun := _NOUNS.get(self.type.removesuffix("Range"))) is None or not self.values:
            return None
        first, last = self.values[0] or 0, self.values[-1]
        return f"{noun} {first}" if first == last else f"{noun}s {first} to {'the end' if last is None else last}"


_Names = Annotated[list[str], Field(max_length=limits.MAX_PAGE)]
_ByName = dict[str, _Names | str | Items[int] | None]
_Plain = Annotated[
    bool | int | float | str | _Names | Items[Construction | str | int] | _ByName, Field(union_mode="smart")
]
# A construction comes first, since it would also pass for a mapping.
_Argument = Annotated[Construction | _Plain, Field(union_mode="left_to_right")]


class Call(InProject):
    method: str
    arguments: dict[str, _Argument | None]
    deferred: dict[str, bool] = Field(
        default={}, description="Arguments for slow columns that the page fills in later."
    )
    max_series: int | None = Field(default=None, ge=1, le=limits.MAX_HEATMAP_ROWS)

    @field_validator("method")
    @classmethod
    def _is_public(cls, method: str) -> str:
        if method not in _METHODS:
            raise ValueError("QueryClient has no such call")
        return method

    @field_validator("arguments")
    @classmethod
    def _without_defaults(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if value is not None and (name, value) != ("skip", 0)}

    def run(self, request: Request) -> tuple[object, list[str]]:
        """The result, and its warnings in words for someone who wrote no Python."""
        client = self.client(request)
        method = getattr(client.scoped(max_series=self.max_series) if self.max_series else client, self.method)
        arguments = {name: _built(value) for name, value in self.arguments.items()}
        try:
            inspect.signature(method).bind(**arguments)
        except TypeError as error:
            raise QueryValueError(f"{self.method}: {error}") from None
        try:
            with collecting_warnings() as given, extending_answers():
                result = method(**arguments)
        except MetranaQueryError as error:
            raise type(error)(self._without_python(worded_for("portal", error))) from None
        warnings = [self._without_python(worded_for("portal", warning)) for warning in given]
        if isinstance(result, pd.DataFrame):
            result.attrs["warnings"] = warnings
        limits.check_size(request, results.size_of(result))
        return result, warnings

    @property
    def only_run(self) -> str | None:
        """The run that the result depends on, if there is no other."""
        names = self.arguments.get("runs", [self.arguments.get("run")])
        is_alone = self.method not in _COMPARING and "project_name" not in self.arguments
        return str(names[0]) if is_alone and isinstance(names, list) and list(map(type, names)) == [str] else None

    def _constructions(self) -> list[Construction]:
        items = (item for value in self.arguments.values() for item in (value if isinstance(value, list) else [value]))
        return [item for item in items if isinstance(item, Construction)]

    def _without_python(self, message: str) -> str:
        for place in self._constructions():
            if words := place.in_words():
                message = message.replace(repr(place.build()), words)
        return message.replace("max_series=", "").replace("max_points=", "")

    def python(self, store: str) -> dict[str, object]:
        options: dict[str, object] = {"workspace_name": self.workspace, "project_name": self.project}
        options = {name: value for name, value in options.items() if value != "default"}
        if self.max_series and self.max_series > limits.MAX_SERIES:
            options["max_series"] = self.max_series
        lines = "".join(f"    {name}={_source(value)},\n" for name, value in (self.arguments | self.deferred).items())
        opening = ", ".join([repr(store), *(f"{name}={value!r}" for name, value in options.items())])
        return {
            "imports": sorted({"QueryClient", *(one.type for one in self._constructions())}),
            "client": f"client = QueryClient({opening})",
            "call": f"client.{self.method}(\n{lines})",
        }


class Download(Call):
    table: Items[str] = Field(default=[], description="The path to the table, within a result that is an object.")


def _built(value: object) -> object:
    if isinstance(value, list):
        return list(map(_built, value))
    return value.build() if isinstance(value, Construction) else value


def _source(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    return f"{value.type}({', '.join(map(repr, value.values))})" if isinstance(value, Construction) else repr(value)


@router.post("/call")
def call(body: Call, request: Request) -> Response:
    def answer() -> Response:
        result, warnings = body.run(request)
        content = {**results.answer_of(result), "warnings": warnings, "python": body.python(shown_store(request))}
        return Response(json.dumps(content, allow_nan=False, separators=(",", ":")), media_type="application/json")

    return kept(request, body, answer, body.only_run)


@router.post("/csv")
def csv(body: Download, request: Request) -> Response:
    """All pages of the call's result."""
    # To `explain` and `diagnose`, which have no pages, `max_episodes` is the size of a sample.
    has_pages = "skip" in inspect.signature(getattr(query.QueryClient, body.method)).parameters
    arguments = {name: value for name, value in body.arguments.items() if not (has_pages and name in _PAGING)}
    result, _ = body.model_copy(update={"arguments": body.deferred | arguments}).run(request)
    columns, stream = results.table_of(result, body.table), io.StringIO()
    safe_csv.write_rows(stream, [list(columns), *zip(*columns.values(), strict=True)])
    return Response(stream.getvalue(), media_type="text/csv")
