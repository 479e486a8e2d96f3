"""The first format. A released migration never changes, so it repeats the tables and does not import them."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

from metrana.store.formats.migrations import views_0001

revision = "0001"
down_revision = None

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "mt_claims",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("digest", _Text, nullable=False),
        sa.Column("environment", _Text, nullable=False),
        sa.Column("writer_id", _Id, nullable=False),
        sa.Column("claimed_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "digest", "environment", "writer_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "mt_descriptions",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("metric", _Text, nullable=False),
        sa.Column("description", _Text, nullable=False),
        sa.PrimaryKeyConstraint("run_id", "metric"),
    )
    op.create_table(
        "mt_environment_attributes",
        sa.Column("id", _Id, nullable=False),
        sa.Column("environment_id", _Id, nullable=False),
        sa.Column("path", _Text, nullable=False),
        sa.Column("episode", sa.BigInteger(), nullable=False),
        sa.Column("until_episode", sa.BigInteger(), nullable=False),
        sa.Column("rl_step", sa.BigInteger()),
        sa.Column("kind", _Text),
        sa.Column("int_value", sa.BigInteger()),
        sa.Column("float_value", sa.Double()),
        sa.Column("text_value", _Text),
        sa.Column("logged_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "mt_environment_attributes_version",
        "mt_environment_attributes",
        ["environment_id", "path", "until_episode"],
        unique=False,
    )
    op.create_table(
        "mt_environments",
        sa.Column("id", _Id, nullable=False),
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("name", _Text, nullable=False),
        sa.Column("latest_episode", sa.BigInteger()),
        sa.Column("latest_rl_step", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("run_id", "name", name="mt_environments_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "mt_episode_points",
        sa.Column("series_id", _Id, nullable=False),
        sa.Column("environment_id", _Id, nullable=False),
        sa.Column("episode", sa.BigInteger(), nullable=False),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("timestamp", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.Double()),
        sa.Column("bits", sa.BigInteger()),
        sa.PrimaryKeyConstraint("series_id", "environment_id", "episode"),
        sqlite_with_rowid=False,
    )
    op.create_index("mt_episode_points_rl_step", "mt_episode_points", ["series_id", "rl_step"], unique=False)
    op.create_table(
        "mt_imports",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("source", _Text, nullable=False),
        sa.Column("origin", _Text, nullable=False),
        sa.Column("points", sa.BigInteger(), nullable=False),
        sa.Column("digest", _Text, nullable=False),
        sa.Column("started_at", sa.Double()),
        sa.PrimaryKeyConstraint("run_id", "source"),
    )
    op.create_table(
        "mt_numbers", sa.Column("n", _Id, autoincrement=False, nullable=False), sa.PrimaryKeyConstraint("n")
    )
    op.create_table(
        "mt_rewinds",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("sibling_id", _Id),
        sa.PrimaryKeyConstraint("run_id", "number"),
    )
    op.create_table(
        "mt_rollups",
        sa.Column("series_id", _Id, nullable=False),
        sa.Column("block", sa.BigInteger(), nullable=False),
        sa.Column("environment_id", _Id, nullable=False),
        sa.Column("episode", sa.BigInteger(), nullable=False),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("last_rl_step", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("non_finite", sa.BigInteger(), nullable=False),
        sa.Column("total", sa.Double(), nullable=False),
        sa.Column("low", sa.Double()),
        sa.Column("high", sa.Double()),
        sa.PrimaryKeyConstraint("series_id", "block", "environment_id", "episode"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "mt_run_attribute_versions",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("path", _Text, nullable=False),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("kind", _Text),
        sa.Column("int_value", sa.BigInteger()),
        sa.Column("float_value", sa.Double()),
        sa.Column("text_value", _Text),
        sa.Column("logged_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "path", "rl_step"),
    )
    op.create_table(
        "mt_run_attributes",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("path", _Text, nullable=False),
        sa.Column("kind", _Text),
        sa.Column("int_value", sa.BigInteger()),
        sa.Column("float_value", sa.Double()),
        sa.Column("text_value", _Text),
        sa.Column("logged_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "path"),
    )
    op.create_table(
        "mt_run_points",
        sa.Column("series_id", _Id, nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("timestamp", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.Double()),
        sa.Column("bits", sa.BigInteger()),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("logged_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("series_id", "step"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "mt_runs",
        sa.Column("id", _Id, nullable=False),
        sa.Column("uid", _Text, nullable=False),
        sa.Column("workspace", _Text, nullable=False),
        sa.Column("project", _Text, nullable=False),
        sa.Column("name", _Text, nullable=False),
        sa.Column("experiment", _Text),
        sa.Column("description", _Text),
        sa.Column("status", _Text, nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("heartbeat_at", sa.BigInteger(), nullable=False),
        sa.Column("sibling_of", _Id),
        sa.Column("status_at", sa.BigInteger(), nullable=False),
        sa.Column("rewinds", sa.BigInteger(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("uid", name="mt_runs_uid"),
        sa.UniqueConstraint("workspace", "project", "name", name="mt_runs_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "mt_segments",
        sa.Column("series_id", _Id, nullable=False),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("environment_id", _Id, nullable=False),
        sa.Column("episode", sa.BigInteger(), nullable=False),
        sa.Column("env_step", sa.BigInteger(), nullable=False),
        sa.Column("rl_span", sa.BigInteger(), nullable=False),
        sa.Column("episode_span", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("non_finite", sa.Integer(), nullable=False),
        sa.Column("total", sa.Double(), nullable=False),
        sa.Column("low", sa.Double()),
        sa.Column("high", sa.Double()),
        sa.Column("excess", sa.Double(), nullable=False),
        sa.Column("m2", sa.Double(), nullable=False),
        sa.Column("stride", sa.Integer(), nullable=False),
        sa.Column("jump", sa.BigInteger(), nullable=False),
        sa.Column("starts_episode", sa.Integer(), nullable=False),
        sa.Column("timestamp", sa.BigInteger(), nullable=False),
        sa.Column("time_deltas", sa.LargeBinary()),
        sa.Column("step_gaps", sa.LargeBinary()),
        sa.Column("values32", sa.LargeBinary().with_variant(postgresql.ARRAY(sa.REAL()), "postgresql")),
        sa.Column("values64", sa.LargeBinary().with_variant(postgresql.ARRAY(sa.Double()), "postgresql")),
        sa.PrimaryKeyConstraint("series_id", "rl_step", "environment_id", "episode", "env_step"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "mt_segments_episode_starts",
        "mt_segments",
        ["series_id", "environment_id", "episode"],
        unique=False,
        sqlite_where=sa.text("starts_episode = 1"),
        postgresql_where=sa.text("starts_episode = 1"),
    )
    op.create_table(
        "mt_series",
        sa.Column("id", _Id, nullable=False),
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("digest", _Text, nullable=False),
        sa.Column("metric", _Text, nullable=False),
        sa.Column("scale", _Text, nullable=False),
        sa.Column("labels", _Text, nullable=False),
        sa.Column("description", _Text),
        sa.Column("episodic", sa.Boolean(), nullable=False),
        sa.Column("has_huge", sa.Boolean(), nullable=False),
        sa.Column("rl_span", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("run_id", "digest", name="mt_series_identity"),
        sqlite_autoincrement=True,
    )
    op.create_index("mt_series_metric", "mt_series", ["run_id", "metric"], unique=False)
    op.create_table(
        "mt_streams",
        sa.Column("environment_id", _Id, nullable=False),
        sa.Column("series_id", _Id, nullable=False),
        sa.Column("last_episode", sa.BigInteger(), nullable=False),
        sa.Column("last_env_step", sa.BigInteger(), nullable=False),
        sa.Column("last_rl_step", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("environment_id", "series_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "mt_tag_changes",
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("tag", _Text, nullable=False),
        sa.Column("present", sa.Integer(), nullable=False),
        sa.Column("logged_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "tag"),
    )
    op.create_table(
        "mt_writers",
        sa.Column("id", _Id, nullable=False),
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("uid", _Text, nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("closed", sa.Integer(), nullable=False),
        sa.Column("diverted_to", _Id),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("run_id", "uid", name="mt_writers_uid"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "mt_zones",
        sa.Column("series_id", _Id, nullable=False),
        sa.Column("rl_step", sa.BigInteger(), nullable=False),
        sa.Column("rl_span", sa.BigInteger(), nullable=False),
        sa.Column("episode_span", sa.BigInteger(), nullable=False),
        sa.Column("first_episode", sa.BigInteger(), nullable=False),
        sa.Column("last_episode", sa.BigInteger(), nullable=False),
        sa.Column("has_non_finite", sa.Integer(), nullable=False),
        sa.Column("rolled_up", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("series_id", "rl_step"),
        sqlite_with_rowid=False,
    )
    op.bulk_insert(sa.table("mt_numbers", sa.column("n")), [{"n": n} for n in range(64)])
    views_0001.create_views(op.get_bind())
