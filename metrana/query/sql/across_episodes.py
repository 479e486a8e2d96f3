"""A series reduced across episodes."""

import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.model.series import Scale
from metrana.query.grid import Grid
from metrana.query.scope import Scope, StoredRun
from metrana.query.sql import lines, pieces
from metrana.query.sql.aggregate import Plan, Request
from metrana.query.sql.progress import ended_at
from metrana.query.sql.summaries import join_summaries, pool_window
from metrana.query.sql.windows import EACH, EPISODE, Window, ids_at
from metrana.store.databases.dialects import fenced


def across_episodes(scope: Scope, run: StoredRun, request: Request) -> lines.Lines:
    if request.x_range is None and (request.buckets_count is not None or request.bucket_width is not None):
        raise QueryValueError("buckets_count and bucket_width need an x_range")
    axis = None if request.x_range is None else request.axis(scope, run)
    plan = Plan(scope, run, request, by_episode=True)
    window = Window({EPISODE: Grid(axis.grid.low, axis.grid.high) if axis and axis.name == EPISODE else EACH})
    keys = ["environment_id", "episode"]
    found = pieces.pieces(plan.dialect, plan.series, window, [*keys, *plan.columns])
    labelled = sa.select(found, *(key.label(name) for name, key in plan.label_keys(found).items())).subquery()
    cells = plan.cells(labelled, [*keys, *plan.labels])
    ended = ended_at(ids_at(plan.catalog.everything(), Scale.EPISODE), cells.c.environment_id, cells.c.episode)
    episodes = fenced(sa.select(cells, ended.label("rl_step"))).subquery()

    c = episodes.c
    rows: sa.FromClause = episodes
    statement = sa.select(c.value, c.skipped).where(c.rl_step.is_not(None))
    if axis:
        rows, x = axis.place(episodes, c.episode, c.rl_step)
        statement = statement.add_columns(axis.grid.label(x).label("x")).where(axis.holds(x))
    pool = pool_window(plan.dialect, window, keys)
    joined = join_summaries(rows, {key: c[key] for key in keys}, plan.tested, plan.catalog, pool)
    labels = {name: c[name] for name in plan.labels}
    surviving = plan.grouped(statement.select_from(joined.rows), (c.environment_id, c.episode), labels, joined.values)
    return plan.finish(surviving.subquery(), axis, "episodes")
