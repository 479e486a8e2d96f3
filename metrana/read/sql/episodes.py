"""The table of episodes that `fetch_rl_episodes` gives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from metrana.read import checks
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.scope import Scope, StoredRun
from metrana.read.selectors import SeriesSummary, SummaryFunction
from metrana.read.sql import envs, episode_pages, table
from metrana.read.sql.attributes import EnvironmentAttributes
from metrana.read.sql.episode_rows import SPAN, EpisodeRows
from metrana.read.sql.summaries import Joined, join_episode_summaries, pool_window
from metrana.read.sql.windows import Window
from metrana.read.timeline import EpisodeRange, RLStepRange

_KEYS = ["environment_id", "episode"]


def build(
    scope: Scope,
    run: StoredRun,
    selection: object,
    x_range: object,
    request: table.Request,
    *,
    completed: bool = False,
    ended_in: object = None,
    extra: Sequence[str] = (),
) -> table.Table:
    """`extra` may add the columns `ended_at` and `length`."""
    if x_range is not None and not isinstance(x_range, EpisodeRange | RLStepRange):
        raise checks.wrong_type("x_range", "an EpisodeRange or an RLStepRange", x_range)
    if ended_in is not None and not isinstance(ended_in, RLStepRange):
        raise checks.wrong_type("ended_in", "an RLStepRange", ended_in)
    chosen = None if selection is None else list(envs.select(scope, run, selection, x_range or ended_in))
    episodes, names = EpisodeRows(scope, run, chosen, x_range, completed, ended_in), (*SPAN, *extra)
    catalog, attributes = Catalog(scope, [run.id], by_episode=True), EnvironmentAttributes(scope, [run.id])
    page = episode_pages.find(episodes, catalog, request)

    def summarise(rows: sa.FromClause, summaries: list[SeriesSummary], few: bool) -> Joined:
        place = rows.c.environment_key, rows.c.episode

        def pool(series: list[StoredSeries], functions: list[SummaryFunction]) -> sa.Select[Any]:
            window = Window(targets=sa.select(*place).subquery()) if few else episodes.window
            return pool_window(scope.dialect, window, _KEYS)(series, functions)

        return join_episode_summaries(rows, place, summaries, catalog, pool, few=few)

    source = table.Source(
        rows=episodes.select(names) if page is None else episodes.select_listed(page.listed, names),
        shown=(*_KEYS, *names),
        default_order=lambda rows: [rows.c.environment_id, rows.c.episode],
        catalog=catalog,
        attributes=attributes,
        lookup=lambda rows: attributes.as_of(rows.c.environment_key, rows.c.episode),
        summarise=summarise,
        total_count=None if page is None else page.total_count,
    )
    built = table.build(source, request if page is None else replace(request, skip=0))
    episodes.warn_of_mixed_list(filtered=request.filter is not None)
    return built
