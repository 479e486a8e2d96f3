"""Who writes to a run: one claim for many environments, and the latest time that each writer has used."""

import itertools
import json

import sqlalchemy as sa
import zstandard
from alembic import op

from metrana.store.formats.migrations.progress import Progress

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

# A heartbeat is in milliseconds, and is no earlier than anything that its batch held.
_LATEST_TIMES = """
    UPDATE mt_writers SET latest_time = COALESCE(
        (SELECT CASE WHEN status_at > heartbeat_at * 1000 + 999 THEN status_at ELSE heartbeat_at * 1000 + 999 END
         FROM mt_runs WHERE mt_runs.id = mt_writers.run_id), 0)
"""
_CLAIMS_OF_RUN = sa.text(
    "SELECT writer_id, claimed_at, digest, environment FROM mt_claims WHERE run_id = :run_id ORDER BY 1, 2, 3"
)


def upgrade(progress: Progress) -> None:
    op.add_column("mt_writers", sa.Column("latest_time", sa.BigInteger(), nullable=False, server_default="0"))
    op.execute(_LATEST_TIMES)
    claims = op.create_table(
        "mt_stream_claims",
        sa.Column("id", _Id, primary_key=True),
        sa.Column("run_id", _Id, nullable=False),
        sa.Column("writer_id", _Id, nullable=False),
        sa.Column("claimed_at", sa.BigInteger(), nullable=False),
        sa.Column("digest", _Text, nullable=False),
        sa.Column("environments", sa.LargeBinary(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("mt_stream_claims_by_id", "mt_stream_claims", ["run_id", "id"])
    op.create_index("mt_stream_claims_by_time", "mt_stream_claims", ["run_id", "claimed_at"])
    connection = op.get_bind()
    for run_id in progress(connection.scalars(sa.text("SELECT id FROM mt_runs")).all(), "writers"):
        old = connection.execute(_CLAIMS_OF_RUN, {"run_id": run_id})
        rows = [
            (run_id, *key, zstandard.compress(json.dumps([row.environment for row in group]).encode(), 1))
            for key, group in itertools.groupby(old, lambda row: row[:3])
        ]
        if rows:
            connection.execute(sa.insert(claims), [dict(zip(claims.c.keys()[1:], row, strict=True)) for row in rows])
    op.drop_table("mt_claims")
