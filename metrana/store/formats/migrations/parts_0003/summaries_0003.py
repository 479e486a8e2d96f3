"""Episodes' summaries, and events."""

from typing import Any

import sqlalchemy as sa
from alembic import op

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_INT, _FLAG = sa.BigInteger(), sa.SmallInteger()


def upgrade() -> None:
    layout = {"run_id": _ID, "layout": _INT}
    _create("mt_summary_layouts", layout, sampled=_FLAG, description=_TEXT)
    _create(
        "mt_summaries",
        {**layout, "environment_id": _ID, "episode": _INT},
        rl_step=_INT,
        timestamp=_INT,
        whole=_FLAG,
        finite=_FLAG,
        data=sa.LargeBinary(),
    )
    _create(
        "mt_events",
        {"run_id": _ID, "logged_at": _INT, "kind": _TEXT, "subject": _TEXT},
        rl_step=_INT,
        before=_TEXT,
        after=_TEXT,
        text=_TEXT,
    )
    if op.get_bind().dialect.name == "postgresql":  # floats hardly compress, and a query reads only a few of them
        op.execute("ALTER TABLE mt_summaries ALTER COLUMN data SET STORAGE EXTERNAL")


def _create(table: str, key: dict[str, Any], **others: Any) -> None:
    columns = [
        sa.Column(name, type_, primary_key=name in key, nullable=False, autoincrement=False)
        for name, type_ in {**key, **others}.items()
    ]
    op.create_table(table, *columns)
