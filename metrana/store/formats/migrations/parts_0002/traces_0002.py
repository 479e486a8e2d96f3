"""Traces, text and video."""

from metrana.store.formats.migrations.progress import Progress


def upgrade(progress: Progress) -> None:
    pass
