"""Columns of attributes and results for given episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from metrana.model.attributes import MAX_EXACT_INT, UNSET, decode_attribute, unpack_attribute
from metrana.read.catalog import StoredSeries
from metrana.read.frames import dtypes
from metrana.read.scope import Scope
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql.attributes import LATEST, EnvironmentAttributes
from metrana.store.episodes.episode_values import EpisodeValues


def gatherer(scope: Scope, environment_keys: Sequence[int], episodes: Sequence[int | None]) -> EpisodeValues:
    """Where there is no episode, the latest version of an attribute applies."""
    moments = [LATEST if episode is None else episode for episode in episodes]
    return EpisodeValues(
        scope.connection, np.array(environment_keys, dtype=np.int64), np.array(moments, dtype=np.int64)
    )


def attribute(of: EpisodeValues, attributes: EnvironmentAttributes, path: str) -> Any:
    kinds, (kind, number, text) = attributes.kinds(path), of.attribute(attributes.search, path)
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


def summaries(of: EpisodeValues, series: Mapping[SeriesSummary, StoredSeries]) -> tuple[dict[SeriesSummary, Any], int]:
    """Each of one EPISODE series, and the number of non-finite points that they skip."""
    found, columns = of.results({one.id: one.column for one in series.values() if one.column}), {}
    for summary, one in series.items():
        values = found[one.id][0]
        shown = {SummaryFunction.COUNT: 1.0, SummaryFunction.STD: np.nan}.get(summary.function, values)
        columns[summary] = np.where(np.isfinite(values), shown, np.nan)
    return columns, sum(int((present & ~np.isfinite(values)).sum()) for values, present in found.values())
