"""Histograms."""

from typing import Any

import sqlalchemy as sa
from alembic import op

_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_Text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    key: dict[str, Any] = {"run_id": _Id, "metric": _Text, "digest": _Text, "step": sa.BigInteger()}
    op.create_table(
        "mt_histograms",
        *(sa.Column(name, type_, primary_key=True, autoincrement=False) for name, type_ in key.items()),
        sa.Column("labels", _Text, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("rl_step", "timestamp", "logged_at")),
        sa.Column("size", sa.Double, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("nan", "inf", "neg_inf")),
        *(sa.Column(name, sa.Double) for name in ("low", "high", "mean", "std")),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
