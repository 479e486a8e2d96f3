"""Columns with the texts of given episodes."""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import NoMatchingSeriesWarning, suggest
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.read.frames import dtypes
from metrana.read.scope import Scope
from metrana.store import tables
from metrana.store.databases.expressions import Expression
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.value_lists import in_lists


def texts(
    scope: Scope, wanted: list[str], environments: Expression, environment_keys: Sequence[int], episodes: Sequence[int]
) -> dict[str, pd.Series]:
    """A column for each name, or for each of its sets of labels. `environments` chooses all of the run's.

    An episode that has no text as a whole shows those of its steps, a line each.
    """
    found: dict[tuple[str, str], dict[tuple[int, int], list[tuple[int, int, str]]]] = defaultdict(dict)
    pairs = np.array([environment_keys, episodes], dtype=np.int64)
    for named in in_lists(*pairs):
        row = alias_of(tables.texts)
        c = row.c
        own = [c.environment_id == named.c[0], c.episode == named.c[1], scope.dialect.among_texts(c.metric, wanted)]
        own += [] if scope.evaluation is None else [c.evaluation == int(scope.evaluation)]
        rows = sa.select(c.metric, c.labels, c.environment_id, c.episode, c.evaluation, c.env_step, c.text)
        for metric, labels, key, episode, *text in scope.rows(rows.select_from(join_in_order(named, row, *own))):
            found[metric, _name(metric, labels)].setdefault((key, episode), []).append(tuple(text))
    columns = {}
    for metric in wanted:
        if not (names := sorted(name for own_metric, name in found if own_metric == metric)):
            _warn_if_unknown(scope, metric, environments)
        for name in names or [metric]:
            by_episode = map(found[metric, name].get, zip(environment_keys, episodes, strict=True))
            columns[name] = dtypes.texts([parts and _shown(sorted(parts)) for parts in by_episode])
    return columns


def _name(metric: str, labels: str) -> str:
    """Without the label of evaluation, so that both kinds of episode share a column."""
    return SeriesIdentity.of(metric, Scale.EPISODE, json.loads(labels) | {EVALUATION_LABEL: "false"}).key


def _shown(parts: list[tuple[int, int, str]]) -> str:
    """Of (evaluation, env step, text) in order. Where both kinds have some, training's are shown."""
    evaluation, env_step, text = parts[0]
    return text if env_step == tables.WHOLE_EPISODE else "\n".join(part[2] for part in parts if part[0] == evaluation)


def _warn_if_unknown(scope: Scope, metric: str, environments: Expression) -> None:
    c = tables.texts.c
    stored = sa.select(c.metric).where(c.environment_id.in_(sa.select(tables.environments.c.id).where(environments)))
    if scope.rows(stored.where(c.metric == metric).limit(1)):
        return
    known = scope.values(stored.distinct())
    scope.warn(NoMatchingSeriesWarning, f"no text {metric!r} was logged.{suggest(metric, known)}")
