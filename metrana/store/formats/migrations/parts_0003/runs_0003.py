"""Runs that are being deleted."""

import sqlalchemy as sa
from alembic import op

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table("mt_deleted_runs", sa.Column("run_id", _Id, primary_key=True, autoincrement=False))
