"""Who writes to a run."""

from metrana.store.formats.migrations.progress import Progress


def upgrade(progress: Progress) -> None:
    pass
