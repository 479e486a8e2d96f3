"""A curve against the step within the episode."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import Advice, QueryValueError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.read import checks
from metrana.read.frames import dtypes, line_frames, moments, unpacked
from metrana.read.grid import Grid
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import predicates
from metrana.read.sql.across_episodes import surviving_episodes
from metrana.read.sql.aggregate import Plan, Request
from metrana.read.sql.lines import Level, Lines, with_distinct_names
from metrana.read.sql.run_series import checked_ends
from metrana.read.sql.windows import EPISODE, Window, ids_at
from metrana.store.segments.reading import count_steps_in

MAX_HELD_VALUES = 30_000_000  # for quantiles, which cannot be pooled from parts
_KEYS = ["group", "x"]


@dataclass(frozen=True, kw_only=True)
class EpisodeSteps(Lines):
    """Its statement reduces whole episodes, which is what `Bins` by quantiles go by."""

    plan: Plan
    episodes: sa.Subquery


def checked_grid(steps: object, bucket_width: object) -> Grid:
    (low, high), width = checked_ends(steps, "steps"), checks.integer(bucket_width, "bucket_width", 1)
    return Grid.over(low or 0, MAX_POSITION if high is None else high, bucket_width=width)


def build(scope: Scope, run: StoredRun, request: Request) -> EpisodeSteps:
    """The request's range says which episodes count."""
    axis = None if request.x_range is None else replace(request, buckets_count=1).axis(scope, run)
    plan = Plan(scope, run, request, by_episode=True)
    if ids_at(plan.series, Scale.EPISODE):
        raise QueryValueError(f"{plan.summary.metric!r} has one point for each episode, and none for its steps")
    episodes = surviving_episodes(scope, run, plan, axis).subquery()
    whole_episodes = replace(
        plan.finish(episodes, axis, "episodes"), levels=with_distinct_names([*plan.levels, Level("env_step")])
    )
    return EpisodeSteps(**{**vars(whole_episodes), "grid": Grid(0, MAX_POSITION)}, plan=plan, episodes=episodes)


def read(grid: Grid, scope: Scope, lines: Lines) -> pd.DataFrame:
    assert isinstance(lines, EpisodeSteps)
    groups, episodes = _episodes(scope, lines)
    by_parts = moments.NAMES.issuperset(lines.aggregations)
    parts, skipped, skipped_at = [], 0, set[tuple[int, int]]()
    for cells, left_out in _cells(scope, lines.plan, episodes, grid):
        skipped += left_out.shape[1]
        skipped_at.update(map(tuple, np.unique(left_out, axis=1).T.tolist()))
        if by_parts:
            cells = _pooled(cells[_KEYS], moments.Moments.of_each(cells["value"].to_numpy()))
        parts.append(cells)
        if sum(map(len, parts)) > MAX_HELD_VALUES:
            raise QueryValueError(
                f"this curve needs more than {MAX_HELD_VALUES:,} values at once:",
                advice=Advice(
                    "narrow during or steps, or pass bucket_width.", "narrow the range, or use --bucket-width."
                ),
            )
    held = pd.concat(parts, ignore_index=True)
    group, x, *values = (
        _from_moments(held, lines.aggregations)
        if by_parts
        else unpacked.reduce(held["value"].to_numpy(), [held[key].to_numpy() for key in _KEYS], lines.aggregations)
    )
    line_frames.check_size(scope, len(x))
    keys = [[groups[code][place] for code in group.tolist()] for place in range(len(lines.levels) - 1)]
    if grid.high == MAX_POSITION:
        grid = replace(grid, high=int(x.max(initial=grid.low) + grid.width - 1))
    gaps = [at for _, at in skipped_at.difference(zip(group.tolist(), x.tolist(), strict=True))]
    return line_frames.from_columns(scope, replace(lines, grid=grid), [*keys, x, *values], skipped, gaps)


def _episodes(scope: Scope, lines: EpisodeSteps) -> tuple[list[tuple[Hashable, ...]], pd.DataFrame]:
    """The groups' keys in order, and the episodes that count, each with its group's place there and its labels."""
    c, names = lines.episodes.c, lines.plan.keys(None)
    order = [term for name in names for term in predicates.missing_last(c[name])]
    rows = scope.rows(sa.select(c.environment_id, c.episode, *(c[name] for name in names)).order_by(*order))
    places: dict[tuple[Hashable, ...], int] = {}
    group = [places.setdefault(tuple(row[2:]), len(places)) for row in rows]
    environment, episode = dtypes.transposed(rows, len(names) + 2)[:2]
    frame = pd.DataFrame({"environment": environment, "episode": episode, "group": group}, dtype=np.int64)
    labels = [tuple(key[names.index(name)] for name in lines.plan.labels) for key in places]
    known = list(_labels_by_series(lines.plan).values())
    frame["labels"] = np.array([known.index(one) for one in labels], dtype=np.int64)[frame["group"]]
    return list(places), frame


def _labels_by_series(plan: Plan) -> dict[int, tuple[Hashable, ...]]:
    """Each series' values of the labels that are grouped by."""
    keys = [label.key for label in plan.labels.values()]
    return {one.id: tuple(map({EVALUATION_LABEL: "false", **one.labels}.get, keys)) for one in plan.series}


def _cells(scope: Scope, plan: Plan, episodes: pd.DataFrame, grid: Grid) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """For some episodes at a time: each `value` with its `group` and `x`, and those two for each point skipped."""
    labels = _labels_by_series(plan)
    codes = pd.Series([list(labels.values()).index(values) for values in labels.values()], list(labels), dtype=np.int64)
    numbers = Grid(*(episodes["episode"].agg(["min", "max"]).tolist() if len(episodes) else (0, 0)))
    environments = episodes["environment"].unique().tolist()
    size = count_steps_in(scope.connection, list(labels), Window({EPISODE: numbers}, environments))
    wanted = pd.MultiIndex.from_frame(episodes[["environment", "episode", "labels"]])
    for low, high in numbers.split(size // unpacked.POINTS_AT_A_TIME + 1):
        points = unpacked.fetch(scope, plan.series, Window({EPISODE: Grid(low, high)}, environments))
        row = wanted.get_indexer(
            pd.MultiIndex.from_arrays([points.environment_id, points.episode, codes[points.series_id].to_numpy()])
        )
        inside = (row >= 0) & (points.episode >= low) & (points.episode <= high)
        inside &= (points.env_step >= grid.low) & (points.env_step <= grid.high)
        kept = inside & np.isfinite(points.value)
        left_out = episodes["group"].to_numpy()[row[inside & ~kept]], grid.labels(points.env_step[inside & ~kept])
        points = points.take(kept)
        (row, x), values = unpacked.summarise(points, [row[kept], grid.labels(points.env_step)], plan.summary.function)
        cell_columns = {"group": episodes["group"].to_numpy()[row], "x": x, "value": values}
        yield pd.DataFrame(cell_columns), np.array(left_out, np.int64)


def _pooled(keys: pd.DataFrame, rows: moments.Moments) -> pd.DataFrame:
    """One row for each distinct key, in order: the key, and the moments of the rows that have it."""
    groups = keys.groupby(_KEYS)
    return pd.DataFrame(rows.pooled(groups.ngroup().to_numpy())._asdict(), groups.size().index).reset_index()


def _from_moments(parts: pd.DataFrame, aggregations: list[str]) -> list[np.ndarray]:
    """The columns of `unpacked.reduce`, from several results of `_pooled`."""

    def moments_in(frame: pd.DataFrame) -> moments.Moments:
        return moments.Moments(*(frame[name].to_numpy() for name in moments.Moments._fields))

    pooled = _pooled(parts[_KEYS], moments_in(parts))
    statistics = map(moments_in(pooled).statistic, [*aggregations, "count"])
    return [*(pooled[key].to_numpy() for key in _KEYS), *statistics]
