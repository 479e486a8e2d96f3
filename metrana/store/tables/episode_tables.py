"""Episodes, their results, and attributes."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, attribute_value, column, id_column, metadata

SHEET_SLOTS = 8  # EPISODE series that can share a row. It is part of the format.
NONE = -1  # in place of NULL, in columns of steps

# A row stands for `count` consecutive episodes that are alike: the one at index i has the RL steps of the first, plus
# `i // stride * jump`. While an episode is `growing`, some series' latest step is in it, and its end is the later of
# what the row says and what `streams` says. So an episode is written when it begins and ends, not at every flush.
episodes = sa.Table(
    "mt_episodes",
    metadata,
    column("environment_id", Id, key=True),
    column("evaluation", sa.SmallInteger, key=True),
    column("episode", sa.BigInteger, key=True),
    column("count", sa.Integer),
    column("stride", sa.Integer),
    column("jump", sa.BigInteger),
    column("first_step_at", sa.BigInteger),  # the RL steps of its environment steps
    column("last_step_at", sa.BigInteger),
    column("first_result_at", sa.BigInteger),  # those of its EPISODE points: it is completed if it has any
    column("last_result_at", sa.BigInteger),
    column("first_env_step", sa.BigInteger),
    column("last_env_step", sa.BigInteger),
    column("growing", sa.SmallInteger),
    sqlite_with_rowid=False,
)

episode_counts = sa.Table(
    "mt_episode_counts",
    metadata,
    column("run_id", Id, key=True),
    column("evaluation", sa.SmallInteger, key=True),
    column("episodes", sa.BigInteger),
    column("completed", sa.BigInteger),
)

# For each batch with environment points, the lowest RL step that it changed. See `episodes/reach.py`.
batch_reach = sa.Table(
    "mt_batch_reach",
    metadata,
    column("run_id", Id, key=True),
    column("number", sa.BigInteger, key=True),  # from 1
    column("rl_step", sa.BigInteger),
    sqlite_with_rowid=False,
)

# Where each EPISODE series has its values. A *sheet* is up to `SHEET_SLOTS` series that were first logged in one
# batch, and so share rows of `results`, a *slot* each. `sheet_id` is the id of one of those series.
result_columns = sa.Table(
    "mt_result_columns",
    metadata,
    column("series_id", Id, key=True),
    column("run_id", Id),
    column("evaluation", sa.SmallInteger),
    column("sheet_id", Id),
    column("slot", sa.SmallInteger),
    sa.Index("mt_result_columns_run", "run_id"),
)

# True of every row of `results` with a NaN or an infinity, and of few others. A query needs these very words to use
# the index of those rows.
IS_ODD_RESULT = " OR ".join(["bits IS NOT NULL", *(f"abs(value{slot}) > 1e308" for slot in range(SHEET_SLOTS))])

# The EPISODE points of a sheet that share an episode, an RL step and a timestamp. `slots` has a bit for each of them.
results = sa.Table(
    "mt_results",
    metadata,
    column("sheet_id", Id, key=True),
    column("environment_id", Id, key=True),
    column("episode", sa.BigInteger, key=True),
    column("slots", sa.SmallInteger, key=True),
    column("rl_step", sa.BigInteger),
    column("timestamp", sa.BigInteger),
    *(column(f"value{slot}", sa.Double, null=True) for slot in range(SHEET_SLOTS)),  # NULL for NaN
    column("bits", sa.BigInteger, null=True),  # of a NaN or -0.0, which SQLite would alter; each has a row to itself
    sa.Index("mt_results_rl_step", "sheet_id", "rl_step"),
    sa.Index(
        "mt_results_odd",
        "sheet_id",
        "timestamp",
        sqlite_where=sa.text(IS_ODD_RESULT),
        postgresql_where=sa.text(IS_ODD_RESULT),
    ),
    sqlite_with_rowid=False,
)

attribute_paths = sa.Table(
    "mt_attribute_paths",
    metadata,
    column("run_id", Id, key=True),
    column("path", Text, key=True),
    column("evaluation", sa.SmallInteger, key=True),  # 1 for the versions that were logged for evaluation alone
    column("number", sa.Integer),  # stands for the path within its run
    column("kinds", sa.Integer),  # a bit for each kind that some version has
    column("last_episode", sa.BigInteger),  # no version begins later
    column("logged_since", sa.BigInteger),  # microseconds
)


def _attribute_version(*, key: bool) -> list[sa.Column[object]]:
    return [
        column("environment_id", Id, key=key),
        column("path_number", sa.Integer, key=key),
        column("episode", sa.BigInteger, key=key),
        column("rl_step", sa.BigInteger),
        column("logged_after", sa.BigInteger),  # microseconds after its path's `logged_since`
        column("kind", sa.SmallInteger),  # this and the next two are a `model.attributes.PackedAttribute`
        column("number", sa.Double, null=True),
        column("text", Text, null=True),
    ]


# A version holds from its episode until that of the next.
attribute_versions = sa.Table("mt_attribute_versions", metadata, *_attribute_version(key=True), sqlite_with_rowid=False)

# Versions that a later call for the same episode replaced. A rewind may bring one back.
replaced_attributes = sa.Table(
    "mt_replaced_attributes",
    metadata,
    id_column(),
    *_attribute_version(key=False),
    sa.Index("mt_replaced_attributes_environment", "environment_id"),
)

run_attributes = sa.Table(
    "mt_run_attributes",
    metadata,
    column("run_id", Id, key=True),
    column("path", Text, key=True),  # tags are the string set `sys/tags`
    *attribute_value(),
    column("logged_at", sa.BigInteger),  # microseconds; a late replay loses to a higher one
)

# The last value that each run attribute was given at each RL step, so that a rewind can bring one back.
run_attribute_versions = sa.Table(
    "mt_run_attribute_versions",
    metadata,
    column("run_id", Id, key=True),
    column("path", Text, key=True),
    column("rl_step", sa.BigInteger, key=True),  # -1 before the first
    *attribute_value(),
    column("logged_at", sa.BigInteger),
)
