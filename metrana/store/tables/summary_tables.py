"""Episodes' summaries of observations and actions, and a run's events."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, column, metadata

summary_layouts = sa.Table(
    "mt_summary_layouts",
    metadata,
    column("run_id", Id, key=True),
    column("layout", sa.BigInteger, key=True),  # a checksum of `description`
    column("sampled", sa.SmallInteger),  # 1 if some episodes were left out to save space
    column("description", Text),  # a `SummaryLayout` as JSON
)

summaries = sa.Table(
    "mt_summaries",
    metadata,
    column("run_id", Id, key=True),
    column("layout", sa.BigInteger, key=True),
    column("environment_id", Id, key=True),
    column("episode", sa.BigInteger, key=True),
    column("rl_step", sa.BigInteger),
    column("timestamp", sa.BigInteger),
    column("whole", sa.SmallInteger),  # 0 for a part of an episode, which is stored only for its NaN or infinity
    column("finite", sa.SmallInteger),
    column("data", sa.LargeBinary),  # big-endian float32 or float64, as its length tells
)

events = sa.Table(
    "mt_events",
    metadata,
    column("run_id", Id, key=True),
    column("logged_at", sa.BigInteger, key=True),  # microseconds
    column("kind", Text, key=True),
    column("subject", Text, key=True),  # the path of a changed config value; otherwise empty
    column("rl_step", sa.BigInteger),  # the last one before the event; -1 before the first
    column("before", Text),  # this and the next are JSON
    column("after", Text),
    column("text", Text),
)
