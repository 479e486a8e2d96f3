"""The tables of environments, episodes and runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.arrays import Ints, distinct
from metrana.model.errors import Advice, IncompleteEpisodeWarning
from metrana.model.series import Scale
from metrana.read.catalog import Catalog
from metrana.read.frames import dtypes, episode_columns
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary
from metrana.read.sql import envs, info
from metrana.read.sql.attributes import LATEST, EnvironmentAttributes, untag
from metrana.read.sql.episode_rows import SPAN
from metrana.read.sql.table import Table, distinct_column_names
from metrana.read.sql.windows import ids_at
from metrana.read.timeline import Episode, RLStep
from metrana.store.databases.bulk import read_columns
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.episode_values import EpisodeValues
from metrana.store.public_tables import environments


class _Rows(NamedTuple):
    """What the table's statement gives."""

    fixed: list[dtypes.Column]
    columns: dict[str | SeriesSummary, dtypes.Column]
    skipped: int
    total_count: int
    place: list[Ints]  # the environments' keys and the episodes, but not in a table of runs


def read(scope: Scope, table: Table) -> pd.DataFrame:
    rows = _fetch(scope, table) if table.unsorted is None else _fetch_whole(scope, table.unsorted)
    fixed, columns, skipped, total_count, place = rows
    texts = {}
    if isinstance(attributes := table.attributes, EnvironmentAttributes):
        keys, episodes = place
        gatherer = EpisodeValues(scope.connection, keys, episodes)
        columns.update(episode_columns.attributes(gatherer, attributes, table.gathered_paths))
        summaries, non_finite = episode_columns.summaries(gatherer, table.gathered_summaries)
        columns, skipped = columns | summaries, skipped + non_finite
        if table.texts:
            texts = episode_columns.texts(
                scope, table.texts, attributes.search.chosen, keys.tolist(), episodes.tolist()
            )
    data = [
        *fixed,
        *(columns[path] for path in table.paths),
        *(columns[one] for one in table.summaries),
        *texts.values(),
    ]
    frame = dtypes.assemble(data, [*table.names, *distinct_column_names(list(texts), table.names, "text")])
    scope.report_non_finite(frame, skipped)
    frame.attrs["total_count"] = total_count
    return frame


def _fetch(scope: Scope, table: Table) -> _Rows:
    rows = scope.connection.execute(table.statement).all()
    fields = iter(dtypes.transposed(rows, len(table.statement.selected_columns)))
    fixed = [_fixed(name, next(fields)) for name in table.shown]
    columns: dict[str | SeriesSummary, dtypes.Column] = {}
    for path, kinds in table.paths.items():
        if path not in table.gathered_paths:
            columns[path] = dtypes.attribute([untag(text) for text in next(fields)], kinds)
    columns |= {key: dtypes.floats(next(fields)) for key in table.summaries if key not in table.gathered_summaries}
    skipped, totals = sum(filter(None, next(fields))), next(fields)
    # Where there is no episode, the latest version of an attribute applies.
    place = [np.array([LATEST if number is None else number for number in field], np.int64) for field in fields]
    return _Rows(fixed, columns, skipped, totals[0] if rows else scope.values(table.count)[0], place)


def _fetch_whole(scope: Scope, episodes: sa.Subquery) -> _Rows:
    """A whole list of episodes is several times quicker to fetch in columns, and to sort here."""
    numbers = (sa.type_coerce(episodes.c[name], sa.BigInteger) for name in ("environment_key", "episode", *SPAN))
    keys, episode, *span = read_columns(scope.connection, sa.select(*numbers))
    c = environments.c
    named = scope.rows(sa.select(c.id, c.name).where(among_ids(c.id, distinct(keys).tolist())).order_by(c.name))
    ids, names = dtypes.transposed(named, 2)
    rank = pd.Index(ids, dtype=np.int64).get_indexer(keys)
    order = np.lexsort((episode, rank))
    fixed = [dtypes.texts(names).array.take(rank[order]), *(column[order] for column in (episode, *span))]
    return _Rows(fixed, {}, 0, len(keys), [keys[order], episode[order]])


def _fixed(name: str, values: Sequence[Any]) -> dtypes.Column:
    if name in ("latest_episode", "latest_rl_step", "current_episode", "ended_at", "length"):
        return pd.array(values, dtype="Int64")
    if name in ("episode", "first_rl_step", "last_rl_step"):
        return np.array(values, dtype=np.int64)
    return dtypes.times(values) if name == "created_at" else dtypes.texts(values)


def of_environments(scope: Scope, run: StoredRun, at: object, table: Table, *, completed: bool) -> pd.DataFrame:
    frame = read(scope, table)
    if not completed:
        _warn_of_running_episodes(scope, run, at or info.latest_anchor(scope, run), table, frame)
    return frame


def _warn_of_running_episodes(scope: Scope, run: StoredRun, at: object, table: Table, frame: pd.DataFrame) -> None:
    """Points to `completed=True` where an EPISODE column is blank in a row whose episode has not ended."""
    if not isinstance(at, Episode | RLStep):
        return
    catalog = Catalog(scope, [run.id])
    names = [s.render() for s in table.summaries if ids_at(catalog.match(s), Scale.EPISODE)]
    blank = frame[frame[names].isna().any(axis="columns")] if names else frame[:0]
    if blank.empty:
        return
    ended = {
        row.environment_id: row.current_episode for row in scope.rows(envs.rows_at(scope, run, at, completed=True))
    }
    current = zip(blank.iloc[:, 0], blank.iloc[:, 3], strict=True)
    if running := sum(episode is not pd.NA and ended[name] != episode for name, episode in current):
        scope.warn(
            IncompleteEpisodeWarning,
            f"{', '.join(names)} is blank for {running} environment(s) whose episode had not ended;",
            Advice(
                "pass completed=True for each one's latest completed episode",
                "leave out --exact to see each one's latest completed episode.",
            ),
        )
