"""How far back each batch reached."""

import sqlalchemy as sa
from alembic import op

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "mt_batch_reach",
        sa.Column("run_id", _Id, primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("rl_step", sa.BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
