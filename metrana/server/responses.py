"""The bodies of the JSON API's responses. A field with no value is left out."""

import math
import numbers
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Annotated, Any

import numpy as np
import pandas as pd
from fastapi import APIRouter
from pydantic import Field, PlainSerializer, WithJsonSchema

from metrana.server.requests import Aggregation, Kind, Message


def json_float(value: float) -> float | str:
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def utc_text(moment: datetime) -> str:
    return moment.astimezone(timezone.utc).isoformat().replace("+00:00", "Z")


Int64 = Annotated[
    int,
    PlainSerializer(lambda number: str(number), return_type=str),
    WithJsonSchema({"type": "string", "format": "int64"}),
]
Double = Annotated[
    float,
    PlainSerializer(json_float, return_type=float | str),
    WithJsonSchema({"anyOf": [{"type": "number", "format": "double"}, {"type": "string"}]}),
]


def rpc(router: APIRouter, path: str, name: str) -> Callable[[Any], Any]:
    return router.post(f"/{path}", operation_id=name, summary=name, response_model_exclude_none=True)


class Error(Message):
    code: str
    message: str


class Warned(Message):
    warnings: list[str] | None = Field(
        default=None, description="Such as a selector that matches nothing, or skipped NaNs."
    )


class Info(Message):
    number_of_environments: Int64
    latest_episode: Int64 | None
    latest_rl_step: Int64 | None


class StringSet(Message):
    values: list[str]


class Value(Message):
    bool_value: bool | None = None
    string_value: str | None = None
    int_value: Int64 | None = None
    float_value: Double | None = None
    timestamp_value: str | None = None


class Attribute(Value):
    path: str
    string_set_value: StringSet | None = None


class KeyPart(Value):
    unset: bool | None = None


def value_fields(value: object) -> dict[str, Any]:
    """The one field that holds a value of this type."""
    if isinstance(value, bool | np.bool_):
        return {"bool_value": bool(value)}
    if isinstance(value, numbers.Integral):
        return {"int_value": int(value)}
    if isinstance(value, float):
        return {"float_value": value}
    if isinstance(value, datetime):
        return {"timestamp_value": utc_text(value)}
    if isinstance(value, set | frozenset):
        return {"string_set_value": StringSet(values=sorted(value))}
    return {"string_value": str(value)}


def cells(column: pd.Series | pd.Index) -> list[Any]:
    """A frame's column, or a level of its index, as Python values, with None for missing ones."""
    return [None if missing else value for value, missing in zip(column.tolist(), pd.isna(column), strict=True)]


class Summary(Message):
    series_summary: str
    value: Double | None


class Environment(Message):
    environment_id: str
    latest_episode: Int64 | None = None
    latest_rl_step: Int64 | None = None
    current_episode: Int64 | None
    series_summaries: list[Summary]
    attributes: list[Attribute]


class Environments(Warned):
    environments: list[Environment]
    total_count: Int64


class Listing(Message):
    directories: list[str] | None = Field(
        default=None, description="Only when browsing. Each can be the next directory."
    )


class Attributes(Listing):
    attributes: list[Attribute]


class Page(Listing):
    resume_token: str | None = Field(default=None, description="Absent on the last page.")


class AttributeDefinition(Message):
    path: str
    kind: Kind


class AttributeDefinitions(Page):
    attribute_defs: list[AttributeDefinition]


class MetricDefinition(Message):
    metric_name: str
    scale: str
    label_keys: list[str]


class MetricDefinitions(Page):
    metric_definitions: list[MetricDefinition]


class RegularDefinition(Message):
    metric_name: str
    scale: str
    labels: dict[str, str]


class SeriesDefinition(Message):
    regular: RegularDefinition


class SparseSeries(Message):
    definition: SeriesDefinition
    environment: str
    bucket_indexes: list[Int64]
    y_values: list[Double]
    counts: list[Int64]
    min_values: list[Double]
    max_values: list[Double]
    buckets_with_nans: list[Int64]
    buckets_with_infs: list[Int64]
    buckets_with_neg_infs: list[Int64]
    last_timestamp_millis: list[Int64] | None = None
    last_rl_steps: list[Int64] | None = None
    episodes: list[Int64] | None = None
    last_env_steps: list[Int64] | None = None


class OnEpisode(Message):
    series: list[SparseSeries]
    first_step: Int64
    last_step: Int64
    steps_per_bucket: Int64
    buckets_count: Int64


class OnRlStep(Message):
    series: list[SparseSeries]
    first_rollout_idx: Int64
    last_rollout_idx: Int64
    rollout_indexes_per_bucket: Int64
    buckets_count: Int64


class Stats(Message):
    count: Int64
    sum: Double | None = None
    min: Double | None = None
    max: Double | None = None


class Bucket(Message):
    y: Double | None = None
    stats: Stats


class DenseBuckets(Message):
    buckets: list[Bucket]


class DenseSeries(Message):
    definition: SeriesDefinition
    buckets: DenseBuckets


class Buckets(Warned):
    earlier_episodes: dict[str, Int64] | None = Field(
        default=None, description="For each environment that has not reached the episode, the one that it shows."
    )
    rl_series_on_episode_selector: OnEpisode | None = None
    rl_series_on_rl_step_selector: OnRlStep | None = None
    series: list[DenseSeries] | None = None
    first_step: Int64 | None = None
    last_step: Int64 | None = None
    bucket_step_width: Int64 | None = None


class AggregationValues(Message):
    aggregation: Aggregation
    values: list[Double]


class Line(Message):
    series_key_parts: list[KeyPart]
    first_steps: list[Int64]
    counts: list[Int64]
    aggregations: list[AggregationValues]


class Lines(Warned):
    series: list[Line]
