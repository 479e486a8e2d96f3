"""Runs, their environments, and who writes to them."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, column, id_column, metadata

runs = sa.Table(
    "mt_runs",
    metadata,
    id_column(),
    column("uid", Text),  # outlives a rename, and never recurs in another store
    column("workspace", Text),
    column("project", Text),
    column("name", Text),
    column("experiment", Text, null=True),
    column("description", Text, null=True),
    column("status", Text),  # never "crashed": that is "running" with an old `heartbeat_at`
    column("created_at", sa.BigInteger),
    column("heartbeat_at", sa.BigInteger),
    column("sibling_of", Id, null=True),  # set on runs that hold rewound or displaced data
    column("status_at", sa.BigInteger),  # in store time; a late replay's status loses to a later one
    column("rewinds", sa.BigInteger),
    # Rises whenever what a writer remembers of the run may have become untrue.
    sa.Column("cache_generation", sa.BigInteger, key="generation", nullable=False),
    sa.UniqueConstraint("workspace", "project", "name", name="mt_runs_name"),
    sa.UniqueConstraint("uid", name="mt_runs_uid"),
    sqlite_autoincrement=True,
)

# Runs whose row has gone, and whose other rows are still to be removed.
deleted_runs = sa.Table("mt_deleted_runs", metadata, column("run_id", Id, key=True))

# When each tag was last added or removed, so that changes from many writers can arrive in any order.
tag_changes = sa.Table(
    "mt_tag_changes",
    metadata,
    column("run_id", Id, key=True),
    column("tag", Text, key=True),
    column("present", sa.Integer),
    column("logged_at", sa.BigInteger),
)

# What `series.description` is copied from: a description may come before its metric's first point.
descriptions = sa.Table(
    "mt_descriptions",
    metadata,
    column("run_id", Id, key=True),
    column("metric", Text, key=True),
    column("description", Text),
)

# One row for each `Run` object that has written. `sequence` commits with each batch, so a repeat is recognised.
writers = sa.Table(
    "mt_writers",
    metadata,
    id_column(),
    column("run_id", Id),
    column("uid", Text),
    column("sequence", sa.BigInteger),
    column("closed", sa.Integer),
    column("diverted_to", Id, null=True),  # the sibling that gets its batches since it was taken over
    sa.Column("latest_time", sa.BigInteger, nullable=False, server_default="0"),  # that it has used, in store time
    sa.UniqueConstraint("run_id", "uid", name="mt_writers_uid"),
    sqlite_autoincrement=True,
)

# How many of a run's batches held only system metrics. The rest of its writers' `sequence` shows that it is at work.
idle_batches = sa.Table("mt_idle_batches", metadata, column("run_id", Id, key=True), column("batches", sa.BigInteger))

# A stream belongs to the writer with the latest claim. Claims go by name, since they come before the first point.
stream_claims = sa.Table(
    "mt_stream_claims",
    metadata,
    id_column(),
    column("run_id", Id),
    column("writer_id", Id),
    column("claimed_at", sa.BigInteger),  # in store time
    column("digest", Text),  # of the series
    column("environments", sa.LargeBinary),  # a JSON list of names, compressed with zstd
    sa.Index("mt_stream_claims_by_id", "run_id", "id"),
    sa.Index("mt_stream_claims_by_time", "run_id", "claimed_at"),
    sqlite_autoincrement=True,
)

rewinds = sa.Table(
    "mt_rewinds",
    metadata,
    column("run_id", Id, key=True),
    column("number", sa.BigInteger, key=True),  # from 1
    column("rl_step", sa.BigInteger),
    column("sibling_id", Id, null=True),  # NULL while nothing has had to move
)

# What each imported file has given a run so far.
imports = sa.Table(
    "mt_imports",
    metadata,
    column("run_id", Id, key=True),
    column("source", Text, key=True),  # the file's name
    column("origin", Text),  # a hash of its folder's path
    column("points", sa.BigInteger),
    column("digest", Text),  # of those points
    column("started_at", sa.Double, null=True),  # a monitor file's `t_start`
)

environments = sa.Table(
    "mt_environments",
    metadata,
    id_column(),
    column("run_id", Id),
    column("name", Text),
    column("latest_episode", sa.BigInteger, null=True),
    column("latest_rl_step", sa.BigInteger, null=True),
    sa.UniqueConstraint("run_id", "name", name="mt_environments_name"),
    sqlite_autoincrement=True,
)
