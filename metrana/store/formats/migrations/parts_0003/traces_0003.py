"""Traces."""


def upgrade() -> None:
    pass
