"""Tokens, and the users of runs and writers."""

import sqlalchemy as sa
from alembic import op

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "mt_tokens",
        sa.Column("id", _Id, primary_key=True),
        sa.Column("digest", _Text, nullable=False),
        sa.Column("user_name", _Text, nullable=False),
        sa.Column("role", _Text, nullable=False),
        sa.Column("workspace", _Text),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("revoked_at", sa.BigInteger),
        sa.UniqueConstraint("digest", name="mt_tokens_digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "mt_run_owners",
        sa.Column("run_id", _Id, primary_key=True, autoincrement=False),
        sa.Column("user_name", _Text, nullable=False),
    )
    op.create_table(
        "mt_writer_users",
        sa.Column("run_id", _Id, primary_key=True, autoincrement=False),
        sa.Column("writer_uid", _Text, primary_key=True),
        sa.Column("user_name", _Text, nullable=False),
    )
