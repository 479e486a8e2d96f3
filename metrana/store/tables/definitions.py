"""What the tables are defined with, and the constants that give their columns meaning."""

from typing import Any

import sqlalchemy as sa

NO_EPISODE = -1  # the episode of a non-episodic series' points: a key column cannot be NULL
FOREVER = 2**62  # `until_episode` of an attribute's latest version
MAX_POSITIONS = 64  # in one strided segment
BLOCK_RL_STEPS = 16  # in a block, which begins at a multiple of this
HUGE = 1e140  # beyond this magnitude a sum of squares can overflow
CRASHED_AFTER_MILLIS = 120_000  # of silence from every writer of a running run
TAGS_PATH = "sys/tags"

metadata = sa.MetaData()

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

ColumnType = sa.types.TypeEngine[Any] | type[sa.types.TypeEngine[Any]]


def column(name: str, type_: ColumnType, *, key: bool = False, null: bool = False) -> sa.Column[Any]:
    return sa.Column(name, type_, primary_key=key, nullable=null, autoincrement=False)


def id_column() -> sa.Column[int]:
    return sa.Column("id", Id, primary_key=True)


def attribute_value() -> list[sa.Column[Any]]:
    return [
        column("kind", Text, null=True),
        column("int_value", sa.BigInteger, null=True),
        column("float_value", sa.Double, null=True),
        column("text_value", Text, null=True),
    ]


def point_value() -> list[sa.Column[Any]]:
    return [
        column("timestamp", sa.BigInteger),
        column("value", sa.Double, null=True),  # NULL for NaN
        column("bits", sa.BigInteger, null=True),  # only for NaN and -0.0, which SQLite would alter
    ]
