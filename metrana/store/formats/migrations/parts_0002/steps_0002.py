"""Series and segments."""

from metrana.store.formats.migrations.progress import Progress


def upgrade(progress: Progress) -> None:
    pass
