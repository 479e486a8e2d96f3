"""Batches on disk, waiting for their store.

A writer's batches are the files `<root>/<run uid>.<writer uid>/<sequence>.batch`. The store recognises a repeat, so
any number of processes may replay one folder at once, its live writer among them.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from metrana.model.errors import MetranaStoreError
from metrana.store.location import StoreLocation
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope


class UnreadableSpoolError(MetranaStoreError):
    """A spooled batch is damaged, or from a newer release."""


def spool_roots(location: StoreLocation | None) -> list[Path]:
    """Where to spool, best first. `None` stands for a store whose files this host cannot reach."""
    if location is not None and location.folder is not None:
        # Apart from the others, since these batches must not reach a store before the folder's earlier ones.
        return [root / "offline" for root in spool_roots(None)]
    if chosen := os.environ.get("METRANA_SPOOL"):
        return [Path(chosen).expanduser().absolute()]
    path = location and location.path
    beside = [path.with_name(f"{path.name}-spool")] if path else []
    return [*beside, platformdirs.user_state_path("metrana") / "spool"]


def find_spools(location: StoreLocation | None, run: str = "*") -> list["Spool"]:
    """The spools that may hold batches for this store, oldest first."""
    folders_by_writer: dict[str, list[Path]] = {}
    for root in spool_roots(location):
        for folder in filter(Path.is_dir, root.glob(f"{run}.*")):
            folders_by_writer.setdefault(folder.name, []).append(folder)
    return sorted(map(Spool, folders_by_writer.values()), key=lambda spool: spool.folder.suffix)


class Spool:
    """One writer's batches. It adds to the first of its folders until that fails, and never goes back to it."""

    def __init__(self, folders: list[Path]) -> None:
        self.folder = folders[0]
        self._folders = folders

    def leave_the_stores_folder(self) -> None:
        self.folder = self._folders[-1]

    def add(self, envelope: Envelope, batch: Batch) -> None:
        """Write the batch under another name and then rename it, so that nobody reads half a file."""
        path = self.folder / f"{envelope.sequence:012d}.batch"
        draft = path.with_suffix(".part")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(wire.encode(envelope, batch))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
            if self.folder == self._folders[-1]:
                raise
            self.leave_the_stores_folder()
            self.add(envelope, batch)

    def batches(self) -> Iterator[tuple[Envelope, Batch]]:
        """In order. Each is deleted when the next is asked for, so stop at the first that cannot be delivered."""
        # A listing that is made while the writer adds files may hold a later file and miss an earlier one. So the
        # first listing only finds the newest file, and a second one is sure to hold all that came before it.
        while newest := max(self._files(), default=None):
            for _, path in sorted(file for file in self._files() if file <= newest):
                try:
                    decoded = wire.decode(path.read_bytes())
                except FileNotFoundError:
                    continue
                except (MetranaStoreError, OSError) as error:
                    raise self._unreadable(path, error) from None
                yield decoded
                path.unlink(missing_ok=True)
        for folder in self._folders:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _unreadable(self, path: Path, error: Exception) -> UnreadableSpoolError:
        cause = f"{path}: {str(error).rstrip('.')}. It holds back {len(self._files()) - 1:,} later batches."
        if isinstance(error, wire.DamagedBatchError):
            cause += " Delete that file to replay the rest."
        return UnreadableSpoolError(cause)

    def _files(self) -> list[tuple[str, Path]]:
        return [(path.name, path) for folder in self._folders for path in folder.glob("*.batch")]
