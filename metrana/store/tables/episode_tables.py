"""Episodes, their results, and attributes."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, attribute_value, column, id_column, metadata, point_value

episode_points = sa.Table(
    "mt_episode_points",
    metadata,
    column("series_id", Id, key=True),
    column("environment_id", Id, key=True),
    column("episode", sa.BigInteger, key=True),
    column("rl_step", sa.BigInteger),
    *point_value(),
    sa.Index("mt_episode_points_rl_step", "series_id", "rl_step"),
    sqlite_with_rowid=False,
)

# A version holds for `episode <= e < until_episode`. One that a later call replaced keeps its row, with an empty
# interval, so that a rewind can bring it back.
environment_attributes = sa.Table(
    "mt_environment_attributes",
    metadata,
    id_column(),
    column("environment_id", Id),
    column("path", Text),
    column("episode", sa.BigInteger),
    column("until_episode", sa.BigInteger),
    column("rl_step", sa.BigInteger, null=True),
    *attribute_value(),
    column("logged_at", sa.BigInteger),
    sa.Index("mt_environment_attributes_version", "environment_id", "path", "until_episode"),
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
