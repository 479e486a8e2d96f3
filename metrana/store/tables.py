"""The tables of a store. `docs/storage.md` gives the reasons for this layout."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

NO_EPISODE = -1  # the episode of a non-episodic series' points: a key column cannot be NULL
FOREVER = 2**62  # `until_episode` of an attribute's latest version
MAX_POSITIONS = 64  # in one strided segment
BLOCK_RL_STEPS = 16  # in a block, which begins at a multiple of this
HUGE = 1e140  # beyond this magnitude a sum of squares can overflow
CRASHED_AFTER_MILLIS = 120_000  # of silence from every writer of a running run
TAGS_PATH = "sys/tags"

metadata = sa.MetaData()

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _column(name: str, type_: Any, *, key: bool = False, null: bool = False) -> sa.Column[Any]:
    return sa.Column(name, type_, primary_key=key, nullable=null, autoincrement=False)


def _id() -> sa.Column[int]:
    return sa.Column("id", _Id, primary_key=True)


def _attribute_value() -> list[sa.Column[Any]]:
    return [
        _column("kind", _Text, null=True),
        _column("int_value", sa.BigInteger, null=True),
        _column("float_value", sa.Double, null=True),
        _column("text_value", _Text, null=True),
    ]


def _point_value() -> list[sa.Column[Any]]:
    return [
        _column("timestamp", sa.BigInteger),
        _column("value", sa.Double, null=True),  # NULL for NaN
        _column("bits", sa.BigInteger, null=True),  # only for NaN and -0.0, which SQLite would alter
    ]


runs = sa.Table(
    "mt_runs",
    metadata,
    _id(),
    _column("uid", _Text),  # outlives a rename, and never recurs in another store
    _column("workspace", _Text),
    _column("project", _Text),
    _column("name", _Text),
    _column("experiment", _Text, null=True),
    _column("description", _Text, null=True),
    _column("status", _Text),  # never "crashed": that is "running" with an old `heartbeat_at`
    _column("created_at", sa.BigInteger),
    _column("heartbeat_at", sa.BigInteger),
    _column("sibling_of", _Id, null=True),  # set on runs that hold rewound or displaced data
    _column("status_at", sa.BigInteger),  # microseconds; a late replay's status loses to a higher one
    _column("rewinds", sa.BigInteger),
    _column("generation", sa.BigInteger),  # rises whenever what a writer remembers of the run may have become untrue
    sa.UniqueConstraint("workspace", "project", "name", name="mt_runs_name"),
    sa.UniqueConstraint("uid", name="mt_runs_uid"),
    sqlite_autoincrement=True,
)

run_attributes = sa.Table(
    "mt_run_attributes",
    metadata,
    _column("run_id", _Id, key=True),
    _column("path", _Text, key=True),  # tags are the string set `sys/tags`
    *_attribute_value(),
    _column("logged_at", sa.BigInteger),  # microseconds; a late replay loses to a higher one
)

# The last value that each run attribute was given at each RL step, so that a rewind can bring one back.
run_attribute_versions = sa.Table(
    "mt_run_attribute_versions",
    metadata,
    _column("run_id", _Id, key=True),
    _column("path", _Text, key=True),
    _column("rl_step", sa.BigInteger, key=True),  # -1 before the first
    *_attribute_value(),
    _column("logged_at", sa.BigInteger),
)

# When each tag was last added or removed, so that changes from many writers can arrive in any order.
tag_changes = sa.Table(
    "mt_tag_changes",
    metadata,
    _column("run_id", _Id, key=True),
    _column("tag", _Text, key=True),
    _column("present", sa.Integer),
    _column("logged_at", sa.BigInteger),
)

# What `series.description` is copied from: a description may come before its metric's first point.
descriptions = sa.Table(
    "mt_descriptions",
    metadata,
    _column("run_id", _Id, key=True),
    _column("metric", _Text, key=True),
    _column("description", _Text),
)

# One row for each `Run` object that has written. `sequence` commits with each batch, so a repeat is recognised.
writers = sa.Table(
    "mt_writers",
    metadata,
    _id(),
    _column("run_id", _Id),
    _column("uid", _Text),
    _column("sequence", sa.BigInteger),
    _column("closed", sa.Integer),
    _column("diverted_to", _Id, null=True),  # the sibling that gets its batches since it was taken over
    sa.UniqueConstraint("run_id", "uid", name="mt_writers_uid"),
    sqlite_autoincrement=True,
)

# A stream belongs to the writer with the latest claim. Claims go by name, since they come before the first point.
claims = sa.Table(
    "mt_claims",
    metadata,
    _column("run_id", _Id, key=True),
    _column("digest", _Text, key=True),
    _column("environment", _Text, key=True),
    _column("writer_id", _Id, key=True),
    _column("claimed_at", sa.BigInteger),
    sqlite_with_rowid=False,
)

rewinds = sa.Table(
    "mt_rewinds",
    metadata,
    _column("run_id", _Id, key=True),
    _column("number", sa.BigInteger, key=True),  # from 1
    _column("rl_step", sa.BigInteger),
    _column("sibling_id", _Id, null=True),  # NULL while nothing has had to move
)

# What each imported file has given a run so far.
imports = sa.Table(
    "mt_imports",
    metadata,
    _column("run_id", _Id, key=True),
    _column("source", _Text, key=True),  # the file's name
    _column("origin", _Text),  # a hash of its folder's path
    _column("points", sa.BigInteger),
    _column("digest", _Text),  # of those points
    _column("started_at", sa.Double, null=True),  # a monitor file's `t_start`
)

series = sa.Table(
    "mt_series",
    metadata,
    _id(),
    _column("run_id", _Id),
    _column("digest", _Text),
    _column("metric", _Text),
    _column("scale", _Text),
    _column("labels", _Text),
    _column("description", _Text, null=True),
    _column("episodic", sa.Boolean),
    _column("has_huge", sa.Boolean),  # whether a finite value beyond HUGE was ever logged
    _column("rl_span", sa.BigInteger),  # at least that of any of its segments: how far back a search must look
    sa.UniqueConstraint("run_id", "digest", name="mt_series_identity"),
    sa.Index("mt_series_metric", "run_id", "metric"),
    sqlite_autoincrement=True,
)

environments = sa.Table(
    "mt_environments",
    metadata,
    _id(),
    _column("run_id", _Id),
    _column("name", _Text),
    _column("latest_episode", sa.BigInteger, null=True),
    _column("latest_rl_step", sa.BigInteger, null=True),
    sa.UniqueConstraint("run_id", "name", name="mt_environments_name"),
    sqlite_autoincrement=True,
)

# One row for each (environment, series) that has a point, with the highest position among its points.
streams = sa.Table(
    "mt_streams",
    metadata,
    _column("environment_id", _Id, key=True),
    _column("series_id", _Id, key=True),
    _column("last_episode", sa.BigInteger),
    _column("last_env_step", sa.BigInteger),
    _column("last_rl_step", sa.BigInteger),
    sqlite_with_rowid=False,
)

# A version holds for `episode <= e < until_episode`. One that a later call replaced keeps its row, with an empty
# interval, so that a rewind can bring it back.
environment_attributes = sa.Table(
    "mt_environment_attributes",
    metadata,
    _id(),
    _column("environment_id", _Id),
    _column("path", _Text),
    _column("episode", sa.BigInteger),
    _column("until_episode", sa.BigInteger),
    _column("rl_step", sa.BigInteger, null=True),
    *_attribute_value(),
    _column("logged_at", sa.BigInteger),
    sa.Index("mt_environment_attributes_version", "environment_id", "path", "until_episode"),
)

run_points = sa.Table(
    "mt_run_points",
    metadata,
    _column("series_id", _Id, key=True),
    _column("step", sa.BigInteger, key=True),
    *_point_value(),
    _column("rl_step", sa.BigInteger),  # what a rewind goes by
    _column("logged_at", sa.BigInteger),
    sqlite_with_rowid=False,
)

episode_points = sa.Table(
    "mt_episode_points",
    metadata,
    _column("series_id", _Id, key=True),
    _column("environment_id", _Id, key=True),
    _column("episode", sa.BigInteger, key=True),
    _column("rl_step", sa.BigInteger),
    *_point_value(),
    sa.Index("mt_episode_points_rl_step", "series_id", "rl_step"),
    sqlite_with_rowid=False,
)

# Consecutive ENVIRONMENT_STEP points of one stream; the key is the first one's position. At most one span is not 0:
# that axis then advances by `jump` after every `stride` points. SQLite reads early columns faster.
segments = sa.Table(
    "mt_segments",
    metadata,
    _column("series_id", _Id, key=True),
    _column("rl_step", sa.BigInteger, key=True),
    _column("environment_id", _Id, key=True),
    _column("episode", sa.BigInteger, key=True),
    _column("env_step", sa.BigInteger, key=True),
    _column("rl_span", sa.BigInteger),
    _column("episode_span", sa.BigInteger),
    _column("size", sa.Integer),
    _column("non_finite", sa.Integer),
    _column("total", sa.Double),
    _column("low", sa.Double, null=True),
    _column("high", sa.Double, null=True),
    _column("excess", sa.Double),  # the sum of (value - low), which keeps the digits that `total` rounds away
    _column("m2", sa.Double),
    _column("stride", sa.Integer),
    _column("jump", sa.BigInteger),
    _column("starts_episode", sa.Integer),  # 1 exactly when its first point is its stream's first in that episode
    _column("timestamp", sa.BigInteger),
    _column("time_deltas", sa.LargeBinary, null=True),
    _column("step_gaps", sa.LargeBinary, null=True),
    _column("values32", sa.LargeBinary().with_variant(postgresql.ARRAY(sa.REAL), "postgresql"), null=True),
    _column("values64", sa.LargeBinary().with_variant(postgresql.ARRAY(sa.Double), "postgresql"), null=True),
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
    _column("series_id", _Id, key=True),
    _column("rl_step", sa.BigInteger, key=True),
    _column("rl_span", sa.BigInteger),
    _column("episode_span", sa.BigInteger),
    _column("first_episode", sa.BigInteger),
    _column("last_episode", sa.BigInteger),
    _column("has_non_finite", sa.Integer),
    _column("rolled_up", sa.Integer),  # 1 exactly when `rollups` covers the zone's block
    sqlite_with_rowid=False,
)

# The statistics of all the segments that an episode has in a block, but for strided ones. Only some blocks have rows.
rollups = sa.Table(
    "mt_rollups",
    metadata,
    _column("series_id", _Id, key=True),
    _column("block", sa.BigInteger, key=True),  # its first RL step
    _column("environment_id", _Id, key=True),
    _column("episode", sa.BigInteger, key=True),
    _column("rl_step", sa.BigInteger),
    _column("last_rl_step", sa.BigInteger),
    _column("size", sa.BigInteger),
    _column("non_finite", sa.BigInteger),
    _column("total", sa.Double),
    _column("low", sa.Double, null=True),
    _column("high", sa.Double, null=True),
    sqlite_with_rowid=False,
)

# 0 to MAX_POSITIONS - 1, to join a strided segment with its positions.
numbers = sa.Table("mt_numbers", metadata, _column("n", _Id, key=True))
