"""Series inside environments: bucketed for each, or aggregated across them."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd
from fastapi import APIRouter, Request

from metrana.read.parser import parse_grouping
from metrana.server import requests, responses
from metrana.server.limits import check_size
from metrana.server.responses import Bucket, KeyPart, SparseSeries, Stats, cells, rpc, value_fields

router = APIRouter()

_POSITIONS = {"rl_step": "last_rl_steps", "episode": "episodes", "env_step": "last_env_steps"}
_NON_FINITE = {"nan": "buckets_with_nans", "inf": "buckets_with_infs", "neg_inf": "buckets_with_neg_infs"}


def _floats(column: pd.Series) -> list[float]:
    return column.to_numpy("float64", na_value=float("nan")).tolist()


def _sparse_series(frame: pd.DataFrame, first: int, width: int) -> Iterator[SparseSeries]:
    # pandas would copy the attrs, which can be large, at every selection.
    attrs, frame.attrs = frame.attrs, {}
    for key, identity in attrs["series"].items():
        regular = responses.RegularDefinition(**identity)
        present = frame[key][frame[key]["count"].notna()]
        for environment, rows in present.groupby(level=0, sort=False):
            non_finite = attrs["non_finite_buckets"].get((environment, key), {})
            extras: dict[str, Any] = {field: cells(rows[name]) for name, field in _POSITIONS.items() if name in rows}
            if "timestamp" in rows:
                extras["last_timestamp_millis"] = [round(moment.timestamp() * 1000) for moment in rows["timestamp"]]
            yield SparseSeries(
                definition=responses.SeriesDefinition(regular=regular),
                environment=environment,
                bucket_indexes=((rows.index.get_level_values(1) - first) // width).tolist(),
                y_values=_floats(rows["value"]),
                counts=rows["count"].tolist(),
                min_values=_floats(rows["min"]),
                max_values=_floats(rows["max"]),
                **{
                    field: [(x - first) // width for x in non_finite.get(kind, [])]
                    for kind, field in _NON_FINITE.items()
                },
                # The points of a non-episodic series have no episode.
                **{field: values for field, values in extras.items() if None not in values},
            )


def _dense(series: SparseSeries, buckets_count: int) -> responses.DenseSeries:
    buckets = [Bucket(stats=Stats(count=0))] * buckets_count
    columns = (series.bucket_indexes, series.y_values, series.counts, series.min_values, series.max_values)
    for index, mean, count, low, high in zip(*columns, strict=True):
        stats = Stats(count=count, sum=mean * count, min=low, max=high) if count else Stats(count=0)
        buckets[index] = Bucket(y=mean, stats=stats)
    return responses.DenseSeries(definition=series.definition, buckets=responses.DenseBuckets(buckets=buckets))


@rpc(router, "rl-environment-float-series-buckets:list", "ListRLEnvironmentFloatSeriesBuckets")
def list_buckets(body: requests.ListBuckets, request: Request) -> responses.Buckets:
    """Series in one episode or one RL step of some environments, in buckets on one shared grid."""
    frame = body.client(request).fetch_rl_env_float_series_buckets(
        body.run,
        body.environments or body.environment,
        body.series_queries,
        at=body.scale_selector.anchor() if body.scale_selector else None,
        buckets_count=body.buckets_count,
        include_timestamps=body.include_timestamps,
    )
    answer = responses.Buckets(warnings=frame.attrs["warnings"] or None)
    if shown := frame.attrs.get("current_episodes"):
        asked = body.scale_selector.episode if body.scale_selector else None
        asked = body.client(request).get_rl_info(body.run).latest_episode if asked is None else asked
        answer.earlier_episodes = {name: episode for name, episode in shown.items() if episode != asked} or None
    first, last, width = (int(frame.attrs["grid"][name]) for name in ("first", "last", "width"))
    count = (last - first) // width + 1 if len(frame) else 0
    rows = len(frame) if body.use_specialized_rl_series_buckets else count
    check_size(request, rows * len(frame.attrs["series"]))
    series = list(_sparse_series(frame, first, width))
    if not body.use_specialized_rl_series_buckets:
        answer.series = [_dense(each, count) for each in series]
        answer.first_step, answer.last_step, answer.bucket_step_width = first, last, width
    elif frame.index.names[1] == "rollout_idx":
        answer.rl_series_on_rl_step_selector = responses.OnRlStep(
            series=series,
            first_rollout_idx=first,
            last_rollout_idx=last,
            rollout_indexes_per_bucket=width,
            buckets_count=count,
        )
    else:
        answer.rl_series_on_episode_selector = responses.OnEpisode(
            series=series, first_step=first, last_step=last, steps_per_bucket=width, buckets_count=count
        )
    return answer


@rpc(router, "rl-environment-series:aggregate", "AggregateRLEnvironmentSeries")
def aggregate(body: requests.Aggregate, request: Request) -> responses.Lines:
    """One series reduced within each environment, then across environments, at each episode or RL step of a range."""
    for grouping in body.groupings:
        parse_grouping(grouping)  # the client would take a misspelt one for an attribute's path
    names = [aggregation.removeprefix(requests.AGGREGATION_PREFIX).lower() for aggregation in body.aggregations]
    frame = body.client(request).aggregate_rl_env_series(
        body.run,
        body.series_expression,
        body.range_selector.range(),
        aggregations=names,
        filter=body.filter or None,
        group_by=body.groupings or None,
        buckets_count=body.buckets_count,
        bucket_width=body.bucket_width,
    )
    *keys, steps = (cells(frame.index.get_level_values(level)) for level in range(frame.index.nlevels))
    counts, columns = frame["environments"].tolist(), [_floats(frame[name]) for name in names]
    lines = []
    for key, numbers in itertools.groupby(range(len(frame)), lambda row: [level[row] for level in keys]):
        members = list(numbers)
        rows = slice(members[0], members[-1] + 1)
        parts = [KeyPart(unset=True) if part is None else KeyPart(**value_fields(part)) for part in key]
        values = [
            responses.AggregationValues(aggregation=aggregation, values=column[rows])
            for aggregation, column in zip(body.aggregations, columns, strict=True)
        ]
        lines.append(
            responses.Line(series_key_parts=parts, first_steps=steps[rows], counts=counts[rows], aggregations=values)
        )
    return responses.Lines(series=lines, warnings=frame.attrs["warnings"] or None)
