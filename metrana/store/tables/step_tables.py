"""Series, their run-level points, and the segments that hold their environment steps."""

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from metrana.store.tables.definitions import Id, Text, column, id_column, metadata, point_value

series = sa.Table(
    "mt_series",
    metadata,
    id_column(),
    column("run_id", Id),
    column("digest", Text),
    column("metric", Text),
    column("scale", Text),
    column("labels", Text),
    column("description", Text, null=True),
    column("episodic", sa.Boolean),
    column("has_huge", sa.Boolean),  # whether a finite value beyond HUGE was ever logged
    column("rl_span", sa.BigInteger),  # at least that of any of its segments: how far back a search must look
    sa.UniqueConstraint("run_id", "digest", name="mt_series_identity"),
    sa.Index("mt_series_metric", "run_id", "metric"),
    sqlite_autoincrement=True,
)

# One row for each (environment, series) that has a point, with the highest position among its points.
streams = sa.Table(
    "mt_streams",
    metadata,
    column("environment_id", Id, key=True),
    column("series_id", Id, key=True),
    column("last_episode", sa.BigInteger),
    column("last_env_step", sa.BigInteger),
    column("last_rl_step", sa.BigInteger),
    sqlite_with_rowid=False,
)

run_points = sa.Table(
    "mt_run_points",
    metadata,
    column("series_id", Id, key=True),
    column("step", sa.BigInteger, key=True),
    *point_value(),
    column("rl_step", sa.BigInteger),  # what a rewind goes by
    column("logged_at", sa.BigInteger),
    sqlite_with_rowid=False,
)

# Consecutive ENVIRONMENT_STEP points of one stream; the key is the first one's position. At most one span is not 0:
# that axis then advances by `jump` after every `stride` points. SQLite reads early columns faster.
segments = sa.Table(
    "mt_segments",
    metadata,
    column("series_id", Id, key=True),
    column("rl_step", sa.BigInteger, key=True),
    column("environment_id", Id, key=True),
    column("episode", sa.BigInteger, key=True),
    column("env_step", sa.BigInteger, key=True),
    column("rl_span", sa.BigInteger),
    column("episode_span", sa.BigInteger),
    column("size", sa.Integer),
    column("non_finite", sa.Integer),
    column("total", sa.Double),
    column("low", sa.Double, null=True),
    column("high", sa.Double, null=True),
    column("excess", sa.Double),  # the sum of (value - low), which keeps the digits that `total` rounds away
    column("m2", sa.Double),
    column("stride", sa.Integer),
    column("jump", sa.BigInteger),
    column("starts_episode", sa.Integer),  # 1 exactly when its first point is its stream's first in that episode
    column("timestamp", sa.BigInteger),
    column("time_deltas", sa.LargeBinary, null=True),
    column("step_gaps", sa.LargeBinary, null=True),
    column("values32", sa.LargeBinary().with_variant(postgresql.ARRAY(sa.REAL), "postgresql"), null=True),
    column("values64", sa.LargeBinary().with_variant(postgresql.ARRAY(sa.Double), "postgresql"), null=True),
    sa.Index(
        "mt_segments_episode_starts",
        "series_id",
        "environment_id",
        "episode",
        sqlite_where=sa.text("starts_episode = 1"),
        postgresql_where=sa.text("starts_episode = 1"),
    ),
    sqlite_with_rowid=False,
)

# One row for each (series, RL step) at which segments begin, with bounds on what they hold. The bounds may be too
# wide, never too narrow. Every search of `segments` starts here.
zones = sa.Table(
    "mt_zones",
    metadata,
    column("series_id", Id, key=True),
    column("rl_step", sa.BigInteger, key=True),
    column("rl_span", sa.BigInteger),
    column("episode_span", sa.BigInteger),
    column("first_episode", sa.BigInteger),
    column("last_episode", sa.BigInteger),
    column("has_non_finite", sa.Integer),
    column("rolled_up", sa.Integer),  # 1 exactly when `rollups` covers the zone's block
    sqlite_with_rowid=False,
)

# The statistics of all the segments that an episode has in a block, but for strided ones. Only some blocks have rows.
rollups = sa.Table(
    "mt_rollups",
    metadata,
    column("series_id", Id, key=True),
    column("block", sa.BigInteger, key=True),  # its first RL step
    column("environment_id", Id, key=True),
    column("episode", sa.BigInteger, key=True),
    column("rl_step", sa.BigInteger),
    column("last_rl_step", sa.BigInteger),
    column("size", sa.BigInteger),
    column("non_finite", sa.BigInteger),
    column("total", sa.Double),
    column("low", sa.Double, null=True),
    column("high", sa.Double, null=True),
    sqlite_with_rowid=False,
)

# 0 to MAX_POSITIONS - 1, to join a strided segment with its positions.
numbers = sa.Table("mt_numbers", metadata, column("n", Id, key=True))
