"""Episodes, their results, and attributes."""

from metrana.store.formats.migrations.progress import Progress


def upgrade(progress: Progress) -> None:
    pass
