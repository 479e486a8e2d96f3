"""Discovery: what a store, a run or an environment holds."""

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from metrana.model.attributes import AttributeKind, decode_attribute
from metrana.model.series import Scale
from metrana.read import checks
from metrana.read.catalog import StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.selections import AttributeFilter, MetricFilter
from metrana.read.sql import runs
from metrana.read.sql.attributes import LATEST, Attributes, Value
from metrana.store import tables
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.attribute_search import version_search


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


def _checked_filter(wanted: object) -> AttributeFilter:
    if wanted is not None and not isinstance(wanted, AttributeFilter):
        raise checks.wrong_type("filter", "an AttributeFilter", wanted)
    return wanted or AttributeFilter()


def of_attributes(attributes: Attributes, wanted: object) -> list[AttributeDefinition]:
    accepts = _checked_filter(wanted)._accepts
    return [
        AttributeDefinition(path, AttributeKind(kind)) for path, kind in attributes.definitions if accepts(path, kind)
    ]


def of_metrics(series: list[StoredSeries], wanted: MetricFilter) -> list[MetricDefinition]:
    by_metric: dict[tuple[str, Scale], list[StoredSeries]] = {}
    for one in series:
        if wanted._accepts(one.identity.metric, one.identity.scale):
            by_metric.setdefault((one.identity.metric, one.identity.scale), []).append(one)
    return [
        MetricDefinition(
            metric,
            scale,
            tuple(sorted({key for one in found for key in one.labels})),
            next((one.description for one in found if one.description), None),
        )
        for (metric, scale), found in by_metric.items()
    ]


def logged_in(scope: Scope, series: list[StoredSeries], environment_ids: list[int]) -> list[StoredSeries]:
    c = tables.streams.c
    present = set(scope.values(sa.select(c.series_id).where(among_ids(c.environment_id, environment_ids)).distinct()))
    return [one for one in series if one.id in present]


def environment_attributes(scope: Scope, environment_id: int, episode: object, wanted: object) -> dict[str, Any]:
    moment = LATEST if episode is None else checks.integer(episode, "episode")
    run_id = scope.values(sa.select(tables.environments.c.run_id).where(tables.environments.c.id == environment_id))
    search = version_search(scope.connection, scope.revision, run_id, environment_id, scope.evaluation)
    return _decoded([(path, *value) for path, value in search.all_at(environment_id, moment).items()], wanted)


def run_attributes(scope: Scope, run: StoredRun, wanted: object) -> dict[str, Any]:
    table = tables.run_attributes
    stored = scope.rows(sa.select(table.c.path, *Value.of_row(table)).where(table.c.run_id == run.id))
    reserved = [
        (path, *scope.rows(sa.select(*Value.of_field(*spec)).where(tables.runs.c.id == run.id))[0])
        for path, spec in runs.fields(scope.dialect).items()
    ]
    return _decoded([*stored, *reserved], wanted)


def _decoded(rows: list[Any], wanted: object) -> dict[str, Any]:
    accepts = _checked_filter(wanted)._accepts
    return {
        path: decode_attribute(kind, int_value, text_value)
        for path, kind, int_value, _, text_value in sorted(rows, key=lambda row: row[0])
        if kind is not None and accepts(path, kind)
    }


def distinct_names(scope: Scope, column: sa.Column[Any], *conditions: sa.ColumnElement[bool]) -> list[str]:
    return scope.values(sa.select(column).where(column.is_not(None), *conditions).distinct().order_by(column))
