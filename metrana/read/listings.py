"""Lists of what a store, a run or an environment holds: projects, attributes, metrics, series, events and summaries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.attributes import AttributeKind, AttributeValue, decode_attribute
from metrana.model.series import EVALUATION_LABEL, Scale, asks_for_system
from metrana.read import checks
from metrana.read.catalog import RL_SCALES, Catalog, StoredSeries
from metrana.read.frames import dtypes
from metrana.read.scope import Scope, StoredRun
from metrana.read.selections import AttributeFilter, Environments, MetricFilter, Runs
from metrana.read.sql import envs
from metrana.read.sql import runs as run_sql
from metrana.read.sql.attributes import LATEST, EnvironmentAttributes, Value
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.attribute_search import VersionSearch
from metrana.store.records.events import read_events
from metrana.store.summaries.reading import read_layouts


@dataclass(frozen=True)
class AttributeDefinition:
    """A path, and a kind of value that was logged at it."""

    path: str
    kind: AttributeKind


@dataclass(frozen=True)
class MetricDefinition:
    """A metric at one scale, with the keys of all its series' labels."""

    metric_name: str
    scale: Scale
    label_keys: tuple[str, ...]
    description: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class SeriesDefinition:
    """One stored series. It is not `episodic` if it was logged with `episode=None`."""

    metric_name: str
    scale: Scale
    labels: dict[str, str]
    episodic: bool


def workspaces(scope: Scope) -> list[str]:
    return _distinct_names(scope, tables.runs.c.workspace, scope.visible)


def projects(scope: Scope) -> list[str]:
    return _distinct_names(scope, tables.runs.c.project, tables.runs.c.workspace == scope.workspace)


def experiments(scope: Scope) -> list[str]:
    return _distinct_names(scope, tables.runs.c.experiment, scope.in_project)


def series_of_run(scope: Scope, run: str) -> list[SeriesDefinition]:
    return [
        SeriesDefinition(one.identity.metric, one.identity.scale, one.labels, one.episodic)
        for one in Catalog(scope, [scope.run(run).id]).everything()
    ]


def metrics_of_runs(
    scope: Scope, runs: Runs, wanted: MetricFilter, scales: Sequence[Scale] = RL_SCALES
) -> list[MetricDefinition]:
    catalog = Catalog(scope, _run_ids(scope, runs), scales)
    return _metric_definitions(catalog.everything(with_system=asks_for_system(*wanted.prefixes, wanted.regex)), wanted)


def metrics_of_environments(
    scope: Scope, run: str, environments: Environments, wanted: MetricFilter
) -> list[MetricDefinition]:
    stored = scope.run(run)
    series = Catalog(scope, [stored.id]).everything()
    if environments is not None:
        series = _logged_in(scope, series, list(envs.select(scope, stored, environments, None)))
    return _metric_definitions(series, wanted)


def attributes_of_environments(
    scope: Scope, run: str, environment: str | None, wanted: object
) -> list[AttributeDefinition]:
    only = None if environment is None else _environment_id(scope, run, environment)
    return _attribute_definitions(EnvironmentAttributes(scope, [scope.run(run).id], only), wanted)


def attributes_across_runs(scope: Scope, runs: Runs, wanted: object) -> list[AttributeDefinition]:
    return _attribute_definitions(EnvironmentAttributes(scope, _run_ids(scope, runs)), wanted)


def environment_attributes(
    scope: Scope, run: str, environment: str, episode: int | None, wanted: object
) -> dict[str, AttributeValue]:
    return attributes_at(scope, _environment_id(scope, run, environment), episode, wanted)


def _run_ids(scope: Scope, runs: Runs) -> list[int]:
    return [run.id for run in run_sql.select(scope, runs)]


def _environment_id(scope: Scope, run: str, environment: str) -> int:
    (id_,) = envs.select(scope, scope.run(run), checks.text(environment, "environment"), None)
    return id_


def _checked_filter(wanted: object) -> AttributeFilter:
    if wanted is not None and not isinstance(wanted, AttributeFilter):
        raise checks.wrong_type("filter", "an AttributeFilter", wanted)
    return wanted or AttributeFilter()


def _attribute_definitions(attributes: EnvironmentAttributes, wanted: object) -> list[AttributeDefinition]:
    accepts = _checked_filter(wanted)._accepts
    return [
        AttributeDefinition(path, AttributeKind(kind)) for path, kind in attributes.definitions if accepts(path, kind)
    ]


def _metric_definitions(series: list[StoredSeries], wanted: MetricFilter) -> list[MetricDefinition]:
    by_metric: dict[tuple[str, Scale], list[StoredSeries]] = {}
    for one in series:
        if wanted._accepts(one.identity.metric, one.identity.scale):
            by_metric.setdefault((one.identity.metric, one.identity.scale), []).append(one)
    return [
        MetricDefinition(
            metric,
            scale,
            tuple(sorted({key for one in of_metric for key in one.labels})),
            next((one.description for one in of_metric if one.description), None),
        )
        for (metric, scale), of_metric in by_metric.items()
    ]


def _logged_in(scope: Scope, series: list[StoredSeries], environment_ids: list[int]) -> list[StoredSeries]:
    c = tables.streams.c
    present = set(scope.values(sa.select(c.series_id).where(among_ids(c.environment_id, environment_ids)).distinct()))
    return [one for one in series if one.id in present]


def attributes_at(scope: Scope, environment_id: int, episode: object, wanted: object) -> dict[str, AttributeValue]:
    moment = LATEST if episode is None else checks.integer(episode, "episode")
    run_id = scope.values(sa.select(tables.environments.c.run_id).where(tables.environments.c.id == environment_id))
    search = VersionSearch(scope.connection, run_id, environment_id, scope.evaluation)
    return _decoded([(path, *value) for path, value in search.all_at(environment_id, moment).items()], wanted)


def run_attributes(scope: Scope, name: str, wanted: object) -> dict[str, AttributeValue]:
    run, table = scope.run(name), tables.run_attributes
    stored = scope.rows(sa.select(table.c.path, *Value.of_row(table)).where(table.c.run_id == run.id))
    reserved = [
        (path, *scope.rows(sa.select(*Value.of_field(*spec)).where(tables.runs.c.id == run.id))[0])
        for path, spec in run_sql.fields(scope.dialect).items()
    ]
    return _decoded([*stored, *reserved], wanted)


def _decoded(rows: list[Any], wanted: object) -> dict[str, AttributeValue]:
    accepts = _checked_filter(wanted)._accepts
    return {
        path: value
        for path, kind, int_value, _, text_value in sorted(rows, key=lambda row: row[0])
        if kind is not None
        and accepts(path, kind)
        and (value := decode_attribute(kind, int_value, text_value)) is not None
    }


def _distinct_names(scope: Scope, column: sa.Column[str], *conditions: sa.ColumnElement[bool]) -> list[str]:
    return scope.values(sa.select(column).where(column.is_not(None), *conditions).distinct().order_by(column))


def events_frame(scope: Scope, run: StoredRun) -> pd.DataFrame:
    rl_step, kind, subject, before, after, text, logged_at = dtypes.transposed(read_events(scope.connection, run.id), 7)
    return pd.DataFrame(
        {
            "rl_step": np.array(rl_step, dtype=np.int64),
            "kind": dtypes.texts(kind),
            "subject": dtypes.texts([one or None for one in subject]),
            "before": pd.Series(before, dtype=object),
            "after": pd.Series(after, dtype=object),
            "text": dtypes.texts([one or None for one in text]),
            "timestamp": dtypes.times(np.array(logged_at, dtype=np.int64) // 1000),
        }
    )


def summaries_frame(scope: Scope, run: StoredRun) -> pd.DataFrame:
    rows = []
    for _, _, layout, sampled in read_layouts(scope.connection, [run.id]):
        if scope.evaluation in (None, EVALUATION_LABEL in dict(layout.labels)):
            low, high = layout.bounds or [(None,) * layout.width] * 2
            for component, *bounds in zip(layout.components, low, high, strict=True):
                rows.append((component, dict(layout.labels), list(layout.statistics), *bounds, sampled))
    names, labels, statistics, lows, highs, is_sampled = dtypes.transposed(rows, 6)
    return pd.DataFrame(
        {
            "component": dtypes.texts(names),
            "labels": pd.Series(labels, dtype=object),
            "statistics": pd.Series(statistics, dtype=object),
            "low": dtypes.floats(lows),
            "high": dtypes.floats(highs),
            "sampled": np.array(is_sampled, dtype=bool),
        }
    )
