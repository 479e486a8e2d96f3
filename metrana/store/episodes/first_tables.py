"""The tables that format 0001 has in place of those of `episode_tables.py`. They are only ever read."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, attribute_value, column, id_column, point_value

FIRST_FORMAT = "0001"

_metadata = sa.MetaData()

episode_points = sa.Table(
    "mt_episode_points",
    _metadata,
    column("series_id", Id, key=True),
    column("environment_id", Id, key=True),
    column("episode", sa.BigInteger, key=True),
    column("rl_step", sa.BigInteger),
    *point_value(),
)

# A version holds for `episode <= e < until_episode`; a replaced one has an empty interval. The index is on
# (environment_id, path, until_episode).
environment_attributes = sa.Table(
    "mt_environment_attributes",
    _metadata,
    id_column(),
    column("environment_id", Id),
    column("path", Text),
    column("episode", sa.BigInteger),
    column("until_episode", sa.BigInteger),
    column("rl_step", sa.BigInteger, null=True),
    *attribute_value(),
    column("logged_at", sa.BigInteger),
)
