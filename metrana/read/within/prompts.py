"""A language model's prompts, each with its text and the mean reward of its completions."""

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import QueryValueError
from metrana.read import checks, curves
from metrana.read.conditions import ENV_ID
from metrana.read.frames import dtypes, episode_columns
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import aggregate, episodes, table
from metrana.read.sql.across_episodes import across_episodes
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import among_ids

_ORDERS = ("avg", "completions", "unscored")
_TEXT = "prompt"


def prompt_table(
    scope: Scope,
    run: StoredRun,
    series: object,
    filter: object,
    order: tuple[object, bool],
    page: tuple[object, object],
) -> pd.DataFrame:
    """`order` is a column and whether it descends. `page` is how many rows to skip, and how many to give."""
    (order_by, descending), skip = order, checks.integer(page[0], "skip")
    limit = checks.optional_integer(page[1], "max_environments")
    if order_by not in _ORDERS:
        raise QueryValueError(f"order_by must be one of {', '.join(_ORDERS)}, not {str(order_by)[:100]!r}")
    scope.evaluation = bool(scope.evaluation)
    # The aggregate has no row for a prompt without a finite reward, so the prompts come from their completions.
    counted = episodes.build(scope, run, None, None, table.Request(filter), completed=True).count
    key = sa.column("environment_id", sa.Text), sa.column("environment_key", sa.BigInteger)
    prompts = scope.rows(counted.with_only_columns(*key, sa.func.count()).group_by(*key))
    names, keys, counts = dtypes.transposed(sorted(map(tuple, prompts)), 3)
    scope.max_series, scope.max_points = max(len(names), 1), max(len(names), scope.max_points)
    request = aggregate.Request(series, None, filter=filter, group_by=[ENV_ID])
    if (built := curves.build(scope, run, request, across_episodes)).title is not None:
        raise QueryValueError("series must be one summary, such as 'episode_reward:avg'")
    means = curves.read(scope, built)
    scored = means.reindex(names)
    frame = pd.DataFrame(
        {
            "environment_id": dtypes.texts(names),
            "prompt": pd.Series(keys, dtype="int64"),
            "avg": scored["avg"].to_numpy(),
            "completions": pd.Series(counts, dtype="int64"),
        }
    )
    frame["unscored"] = frame["completions"] - scored["episodes"].fillna(0).to_numpy("int64")
    ordered = frame.sort_values(str(order_by), ascending=not descending, kind="stable")
    shown = ordered[skip:][:limit].reset_index(drop=True)
    shown["prompt"] = _texts(scope, shown["prompt"].tolist())
    shown.attrs.update(
        total_count=len(frame),
        unscored_prompts=int(frame["avg"].isna().sum()),
        non_finite_points=means.attrs["non_finite_points"],
    )
    return shown


def _texts(scope: Scope, environment_keys: list[int]) -> pd.Series:
    """Each environment's prompt, from its first episode that has one."""
    c = tables.texts.c
    chosen = among_ids(c.environment_id, environment_keys), c.evaluation == int(bool(scope.evaluation))
    firsts = sa.select(c.environment_id, sa.func.min(c.episode)).where(*chosen, c.metric == _TEXT)
    keys, numbers = dtypes.transposed(scope.rows(firsts.group_by(c.environment_id)), 2)
    by_key: dict[int, str] = {}
    for column in episode_columns.texts(scope, [_TEXT], sa.true(), keys, numbers).values() if keys else ():
        by_key = {key: text for key, text in zip(keys, column, strict=True) if isinstance(text, str)} | by_key
    return dtypes.texts([by_key.get(key) for key in environment_keys])
