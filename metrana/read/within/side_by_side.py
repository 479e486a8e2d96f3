"""Several episodes in one frame: their steps and traces, or their results and attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from metrana.model.arrays import Floats, Ints
from metrana.model.errors import Advice, EmptyResultWarning, QueryNotFoundError, QueryValueError
from metrana.read import checks, listings
from metrana.read.frames import bucket_frames, dtypes
from metrana.read.frames.point_frames import PointsQuery
from metrana.read.grid import Grid, checked_chart_buckets
from metrana.read.scope import Scope
from metrana.read.sql import envs
from metrana.read.timeline import Episode
from metrana.read.within.fetching import EpisodeReader, checked_steps

_MAX_EPISODES = 200  # each is read by itself
_NO_RL_STEP = -1


class _Block(NamedTuple):
    """Some series of one episode that have a value at the same steps."""

    environment: str
    episode: int
    names: list[str]
    env_steps: Ints
    rl_steps: Ints
    values: Floats  # [names, steps]


def episode_steps(
    scope: Scope, run: str, episodes: object, series: object, traces: object, steps: object, buckets_count: object
) -> pd.DataFrame:
    between, names = checked_steps(steps), checks.texts(traces, "each of traces")
    count = None if buckets_count is None else checked_chart_buckets(buckets_count)
    if series is None and not names:
        raise QueryValueError("give series, traces or both")
    blocks: list[_Block] = []
    for environment, number in _checked_episodes(scope, run, episodes):
        episode, before = checks.integer(number, "an episode's number"), len(blocks)
        if series is not None:
            blocks += _series_blocks(scope, run, environment, episode, series, between)
        if names and (reader := _reader(scope, run, environment, episode)):
            blocks += _trace_blocks(reader, names, between, count)
        if len(blocks) == before:
            where = "" if steps is None else " at those steps"
            scope.warn(EmptyResultWarning, f"episode {episode} of {environment!r} has none of these values{where}.")
        _check_rows(scope, sum(len(one.names) * min(len(one.env_steps), count or np.inf) for one in blocks))
    ends = [int(one.env_steps[end]) for one in blocks for end in (0, -1)] or [0]
    grid = Grid.over(min(ends), max(ends), count)
    frame = _long_frame(blocks, grid, with_statistics=count is not None)
    frame.attrs["grid"] = grid.describe()
    return frame


def describe(scope: Scope, run: str, episodes: object) -> pd.DataFrame:
    rows: list[tuple[str, int | None, str, str, object]] = []
    for environment, number in _checked_episodes(scope, run, episodes):
        episode, results = checks.optional_integer(number, "an episode's number"), {}
        if episode is None:
            (key,) = envs.select(scope, scope.run(run), environment, None)
            attributes = listings.attributes_at(scope, key, None, None)
        elif reader := _reader(scope, run, environment, episode):
            results, attributes = reader.results(), reader.attributes()
        else:
            continue
        rows += [(environment, episode, "result", *entry) for entry in results.items()]
        rows += [(environment, episode, "attribute", *entry) for entry in attributes.items()]
    environments, numbers, kinds, names, values = dtypes.transposed(rows, 5)
    return pd.DataFrame(
        {
            "environment_id": dtypes.texts(environments),
            "episode": pd.array(numbers, dtype="Int64"),
            "kind": dtypes.texts(kinds),
            "name": dtypes.texts(names),
            "value": pd.Series(values, dtype=object),
        }
    )


def _checked_episodes(scope: Scope, run: str, episodes: object) -> list[tuple[str, int | None]]:
    if not isinstance(episodes, Mapping):
        raise checks.wrong_type("episodes", "a dict such as {'env-0': [3, 4]}", episodes)
    pairs = [
        (checks.text(environment, "an environment's id"), checks.optional_integer(number, "an episode's number"))
        for environment, numbers in episodes.items()
        for number in ([None] if numbers is None else checks.listed(numbers))
    ]
    if len(pairs) > _MAX_EPISODES:
        raise QueryValueError(f"{len(pairs):,} episodes are too many for one call; {_MAX_EPISODES} at most")
    envs.select(scope, scope.run(run), list(episodes), None)  # refuses an unknown one
    return list(dict.fromkeys(pairs))


def _reader(scope: Scope, run: str, environment: str, episode: int) -> EpisodeReader | None:
    """None, with a warning, if there is no such episode: the others are still worth having."""
    reader = EpisodeReader(replace(scope), run, environment, episode, bool(scope.evaluation))
    try:
        _ = reader.key
    except QueryNotFoundError as error:
        scope.warn(EmptyResultWarning, str(error))
        return None
    return reader


def _series_blocks(
    scope: Scope, run: str, environment: str, episode: int, series: object, between: tuple[int, int]
) -> Iterator[_Block]:
    points = PointsQuery(scope, scope.run(run), series, environment, Episode(episode)).frame()
    # A result has no step.
    points = points[points["env_step"].between(*between).fillna(False)]
    for name, rows in points.groupby("series", sort=False):
        steps, values = rows["env_step"].to_numpy(np.int64), rows["value"].to_numpy()[None]
        yield _Block(environment, episode, [str(name)], steps, rows["rl_step"].to_numpy(), values)


def _trace_blocks(
    reader: EpisodeReader, names: tuple[str, ...], between: tuple[int, int], buckets_count: int | None
) -> Iterator[_Block]:
    stored = reader.traces(names, between)
    for name, array in stored.arrays.items():
        if array.dtype.kind == "O":
            raise QueryValueError(f"the trace {name!r} changes its shape or type: ask for fewer steps")
        steps, (metric, brace, labels) = stored.env_steps[name], name.partition("{")
        # Before a name is made for each pixel of each picture.
        _check_rows(reader.scope, array[0].size * min(len(steps), buckets_count or np.inf))
        indexes = [str(list(index)) if index else "" for index in np.ndindex(array.shape[1:])]
        parts = {".real": array.real, ".imag": array.imag} if array.dtype.kind == "c" else {"": array}
        for part, values in parts.items() if indexes else ():
            components = [f"{metric}{index}{part}{brace}{labels}" for index in indexes]
            by_component = values.reshape(len(steps), -1).T.astype(np.float64)
            undated = np.full(len(steps), _NO_RL_STEP)
            yield _Block(reader.environment, reader.key.episode, components, steps, undated, by_component)


def _check_rows(scope: Scope, rows: float) -> None:
    if rows > scope.max_points:
        raise QueryValueError(
            f"the result has more than max_points={scope.max_points} rows:",
            advice=Advice("ask for fewer steps or traces, or pass buckets_count.", portal="search for fewer series."),
        )


def _long_frame(blocks: list[_Block], grid: Grid, *, with_statistics: bool) -> pd.DataFrame:
    """A row for each bucket of each series. In a bucket with no finite value, `value` is the first as it was logged."""
    lines = [(block, name) for block in blocks for name in block.names]
    nothing = np.zeros(0, dtype=np.int64)
    line = np.repeat(np.arange(len(lines)), [len(block.env_steps) for block, _ in lines] or nothing)
    labels = grid.labels(np.concatenate([nothing, *(block.env_steps for block, _ in lines)]))
    rl_steps = np.concatenate([nothing, *(block.rl_steps for block, _ in lines)])
    values = np.concatenate([np.zeros(0), *(block.values.ravel() for block in blocks)])
    first = np.flatnonzero(np.diff(line, prepend=-1) | np.diff(labels, prepend=-1))
    columns: dict[str, dtypes.Column] = {
        "environment_id": dtypes.texts([block.environment for block, _ in lines]).array.take(line[first]),
        "episode": np.array([block.episode for block, _ in lines], dtype=np.int64)[line[first]],
        "series": dtypes.texts([name for _, name in lines]).array.take(line[first]),
        "env_step": labels[first],
        "rl_step": dtypes.optional_ints(rl_steps[first], rl_steps[first] == _NO_RL_STEP),
        "value": values[first],
    }
    if with_statistics:
        columns |= bucket_frames.statistics(values, first)
        columns["count"] = finite = np.asarray(columns["count"], dtype=np.int64)
        columns["value"] = np.where(finite > 0, columns["value"], values[first])
        kinds = {"nan": np.isnan(values), "inf": np.isposinf(values), "neg_inf": np.isneginf(values)}
        columns |= {kind: np.add.reduceat(flags.astype(np.int64), first) for kind, flags in kinds.items()}
    return pd.DataFrame(columns)
