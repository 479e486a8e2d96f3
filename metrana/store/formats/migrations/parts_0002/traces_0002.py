"""Traces, text and video."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from metrana.store.formats.migrations.progress import Progress

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_INT = sa.BigInteger()


def upgrade(progress: Progress) -> None:
    episode = {"environment_id": _ID, "episode": _INT, "evaluation": sa.Integer()}
    named = {"metric": _TEXT, "labels": _TEXT}
    logged = {**named, "rl_step": _INT, "logged_at": _INT}
    _create(
        "mt_traces",
        {**episode, "env_step": _INT, "names": _INT},
        first_rl_step=_INT,
        rl_step=_INT,
        data=sa.LargeBinary(),
    )
    _create("mt_trace_sizes", {"run_id": _ID}, bytes=_INT)
    _create(
        "mt_trace_faults",
        {**episode, "name": _TEXT},
        **named,
        env_step=_INT,
        rl_step=_INT,
        timestamp=_INT,
        components=_TEXT,
    )
    _create("mt_texts", {**episode, "name": _TEXT, "env_step": _INT}, **logged, text=_TEXT)
    _create(
        "mt_videos",
        {**episode, "name": _TEXT, "env_step": _INT, "byte_offset": _INT},
        **logged,
        container=_TEXT,
        fps=sa.Double(),
        frames=_INT,
        size=_INT,
        data=sa.LargeBinary(),
    )
    if op.get_bind().dialect.name == "postgresql":  # these bytes are compressed already
        for table in ("mt_traces", "mt_videos"):
            op.execute(f"ALTER TABLE {table} ALTER COLUMN data SET STORAGE EXTERNAL")


def _create(table: str, key: dict[str, Any], **others: Any) -> None:
    columns = [
        sa.Column(name, type_, primary_key=name in key, nullable=False, autoincrement=False)
        for name, type_ in {**key, **others}.items()
    ]
    op.create_table(table, *columns)
