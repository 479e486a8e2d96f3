"""The episodes table."""

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.query import checks
from metrana.query.catalog import Catalog
from metrana.query.grid import Grid
from metrana.query.scope import Scope, StoredRun
from metrana.query.selectors import SeriesSummary
from metrana.query.sql import envs, pieces, table
from metrana.query.sql.attributes import EnvironmentAttributes
from metrana.query.sql.progress import ended_at
from metrana.query.sql.summaries import Joined, join_summaries, pool_window
from metrana.query.sql.windows import EACH, EPISODE, Window, ends_of, ids_at
from metrana.query.timeline import EpisodeRange, RLStepRange
from metrana.store.databases.dialects import join_in_order, whole
from metrana.store.tables import environments

_KEYS = ["environment_id", "episode"]


def build(
    scope: Scope, run: StoredRun, selection: object, x_range: object, request: table.Request, *, completed: bool = False
) -> table.Table:
    if x_range is not None and not isinstance(x_range, EpisodeRange | RLStepRange):
        raise checks.wrong_type("x_range", "an EpisodeRange or an RLStepRange", x_range)
    chosen = None if selection is None else list(envs.select(scope, run, selection, x_range))
    window = Window({EPISODE: Grid(*ends_of(x_range)) if isinstance(x_range, EpisodeRange) else EACH}, chosen)
    catalog, attributes = Catalog(scope, [run.id], by_episode=True), EnvironmentAttributes(scope, [run.id])
    episodic = [series for series in catalog.everything() if series.episodic]

    found = pieces.pieces(scope.dialect, episodic, window, [*_KEYS, "rl_step", "last_rl_step"])
    first, last = sa.func.min(found.c.rl_step), sa.func.max(found.c.last_rl_step)
    keys = [found.c[key] for key in _KEYS]
    grouped = sa.select(*keys, first.label("first_rl_step"), last.label("last_rl_step")).group_by(*keys)
    if isinstance(x_range, RLStepRange):
        low, high = ends_of(x_range)
        grouped = grouped.having(first <= whole(high), last >= whole(low))
    spans = grouped.subquery()
    rows = sa.select(
        environments.c.id.label("environment_key"),
        environments.c.name.label("environment_id"),
        spans.c.episode,
        spans.c.first_rl_step,
        spans.c.last_rl_step,
    ).select_from(join_in_order(spans, environments, environments.c.id == spans.c.environment_id))
    if completed:
        rows = rows.where(ended_at(ids_at(episodic, Scale.EPISODE), environments.c.id, spans.c.episode).is_not(None))

    def summarise(rows: sa.FromClause, summaries: list[SeriesSummary], few: bool) -> Joined:
        where = Window(targets=sa.select(rows.c.environment_key, rows.c.episode).subquery()) if few else window
        on = {"environment_id": rows.c.environment_key, "episode": rows.c.episode}
        return join_summaries(rows, on, summaries, catalog, pool_window(scope.dialect, where, _KEYS))

    source = table.Source(
        rows=rows,
        shown=(*_KEYS, "first_rl_step", "last_rl_step"),
        default_order=lambda rows: [rows.c.environment_id, rows.c.episode],
        catalog=catalog,
        attributes=attributes,
        lookup=lambda rows: attributes.as_of(rows.c.environment_key, rows.c.episode),
        summarise=summarise,
    )
    return table.build(source, request)
