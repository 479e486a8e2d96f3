"""Columns of attributes, results and texts for given episodes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Floats
from metrana.model.attributes import MAX_EXACT_INT, UNSET, decode_attribute, unpack_attribute
from metrana.model.errors import NoMatchingSeriesWarning, suggest
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read.catalog import StoredSeries
from metrana.read.frames import dtypes
from metrana.read.scope import Scope
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql.attributes import EnvironmentAttributes
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.episode_values import EpisodeValues, Packed
from metrana.store.episodes.value_lists import in_lists


def attributes(
    episodes: EpisodeValues, stored: EnvironmentAttributes, paths: Iterable[str]
) -> Iterator[tuple[str, dtypes.Column]]:
    """Each path with its column. They are read together, which is quicker than one by one."""
    packed = episodes.attributes(stored.search, list(paths))
    for path in list(packed):
        yield path, _attribute(packed.pop(path), stored.kinds(path))


def _attribute(packed: Packed, kinds: frozenset[str]) -> dtypes.Column:
    kind, number, text = packed
    text = np.broadcast_to(np.array(None), len(kind)) if text is None else text
    missing = kind == UNSET
    if kinds == {"string"}:
        return dtypes.texts(text)
    if kinds == {"float"}:
        zeros = np.flatnonzero(number == 0)
        number[zeros[text[zeros] == "-0.0"]] = -0.0
        return np.where(missing, np.nan, number)
    if kinds == {"bool"}:
        return pd.arrays.BooleanArray(number == 1, missing)
    if kinds == {"int"}:
        exact = np.abs(number) <= MAX_EXACT_INT - 1
        values = np.where(exact, number, 0).astype(np.int64)
        for index in np.flatnonzero(~exact & ~missing):
            values[index] = int(text[index] or number[index])
        return dtypes.optional_ints(values, missing)
    stored = map(unpack_attribute, kind.tolist(), number.tolist(), text)
    return dtypes.attribute([decode_attribute(one.kind, one.int_value, one.text_value) for one in stored], kinds)


def summaries(
    episodes: EpisodeValues, series: Mapping[SeriesSummary, StoredSeries]
) -> tuple[dict[SeriesSummary, Floats], int]:
    """Each of one EPISODE series, and the number of non-finite points that they skip."""
    results, columns = (
        episodes.results({one.id: at for one in series.values() if (at := one.column or one.summary)}),
        {},
    )
    for summary, one in series.items():
        values = results[one.id][0]
        shown = {SummaryFunction.COUNT: 1.0, SummaryFunction.STD: np.nan}.get(summary.function, values)
        columns[summary] = np.where(np.isfinite(values), shown, np.nan)
    return columns, sum(int((present & ~np.isfinite(values)).sum()) for values, present in results.values())


def texts(
    scope: Scope, wanted: list[str], environments: Expression, environment_keys: Sequence[int], episodes: Sequence[int]
) -> dict[str, pd.Series]:
    """A column for each name, or for each of its sets of labels. `environments` chooses all of the run's.

    An episode that has no text as a whole shows those of its steps, a line each.
    """
    parts_by_column: dict[tuple[str, str], dict[tuple[int, int], list[tuple[int, int, str]]]] = defaultdict(dict)
    pairs = np.array([environment_keys, episodes], dtype=np.int64)
    for named in in_lists(*pairs):
        row = alias_of(tables.texts)
        c = row.c
        conditions = [
            c.environment_id == named.c[0],
            c.episode == named.c[1],
            scope.dialect.among_texts(c.metric, wanted),
        ]
        conditions += [] if scope.evaluation is None else [c.evaluation == int(scope.evaluation)]
        rows = sa.select(c.metric, c.labels, c.environment_id, c.episode, c.evaluation, c.env_step, c.text)
        for metric, labels, key, episode, *text in scope.rows(rows.select_from(join_in_order(named, row, *conditions))):
            parts_by_column[metric, _text_column_name(metric, labels)].setdefault((key, episode), []).append(
                tuple(text)
            )
    columns = {}
    for metric in wanted:
        if not (names := sorted(name for stored_metric, name in parts_by_column if stored_metric == metric)):
            _warn_if_no_such_text(scope, metric, environments)
        for name in names or [metric]:
            by_episode = map(parts_by_column[metric, name].get, zip(environment_keys, episodes, strict=True))
            columns[name] = dtypes.texts([parts and _text_to_show(sorted(parts)) for parts in by_episode])
    return columns


def _text_column_name(metric: str, labels: str) -> str:
    """Without the label of evaluation, so that both kinds of episode share a column."""
    return SeriesIdentity.of(metric, Scale.EPISODE, json.loads(labels) | {EVALUATION_LABEL: "false"}).key


def _text_to_show(parts: list[tuple[int, int, str]]) -> str:
    """Of (evaluation, env step, text) in order. Where both kinds have some, training's are shown."""
    evaluation, env_step, text = parts[0]
    return text if env_step == tables.WHOLE_EPISODE else "\n".join(part[2] for part in parts if part[0] == evaluation)


def _warn_if_no_such_text(scope: Scope, metric: str, environments: Expression) -> None:
    c = tables.texts.c
    stored = sa.select(c.metric).where(c.environment_id.in_(sa.select(tables.environments.c.id).where(environments)))
    if scope.rows(stored.where(c.metric == metric).limit(1)):
        return
    known = scope.values(stored.distinct())
    scope.warn(NoMatchingSeriesWarning, f"no text {metric!r} was logged.{suggest(metric, known)}")
