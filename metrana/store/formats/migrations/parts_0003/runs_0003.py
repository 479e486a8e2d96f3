"""Runs that are being deleted, and the count of a run's batches that held only system metrics."""

import sqlalchemy as sa
from alembic import op

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table("mt_deleted_runs", sa.Column("run_id", _Id, primary_key=True, autoincrement=False))
    op.create_table(
        "mt_idle_batches",
        sa.Column("run_id", _Id, primary_key=True, autoincrement=False),
        sa.Column("batches", sa.BigInteger, nullable=False),
    )
