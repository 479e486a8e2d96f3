"""Batches on disk, waiting for their store.

A writer's batches are the files `<root>/<run uid>.<writer uid>/<sequence>.batch`. The store recognises a repeat, so
any number of processes may replay one folder at once, its live writer among them.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from metrana.store.location import StoreLocation
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope


def spool_root(location: StoreLocation | None) -> Path:
    """`None` stands for a store whose files this host cannot reach."""
    if chosen := os.environ.get("METRANA_SPOOL"):
        return Path(chosen).expanduser().absolute()
    if location is not None and location.path is not None:
        return location.path.with_name(f"{location.path.name}-spool")
    return platformdirs.user_state_path("metrana") / "spool"


def find_spools(location: StoreLocation | None, run: str = "*") -> list["Spool"]:
    """The spools that may hold batches for this store, oldest first."""
    roots = {spool_root(location), spool_root(None)}
    spools = [Spool(folder) for root in roots for folder in root.glob(f"{run}.*") if folder.is_dir()]
    return sorted(spools, key=lambda spool: spool.folder.suffix)


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def run(self) -> str:
        return self.folder.stem

    def add(self, envelope: Envelope, batch: Batch) -> None:
        """The file appears whole or not at all."""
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
            raise

    def batches(self) -> Iterator[tuple[Envelope, Batch]]:
        """In order. Each is deleted when the next is asked for, so stop at the first that cannot be delivered."""
        # A listing made while a file appears may show a later file without it; the next listing has both.
        while newest := max(self._files(), default=None):
            for path in sorted(path for path in self._files() if path <= newest):
                try:
                    yield wire.decode(path.read_bytes())
                except FileNotFoundError:
                    continue
                except wire.DamagedBatchError as error:
                    raise wire.DamagedBatchError(f"{path}: {error}. Delete that file to replay the rest.") from None
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _files(self) -> list[Path]:
        try:
            return [self.folder / name for name in os.listdir(self.folder) if name.endswith(".batch")]
        except (FileNotFoundError, NotADirectoryError):
            return []
