"""What a process needs in order to write to a run."""

import socket
from pathlib import Path
from typing import NamedTuple

from metrana.model.keep import Keep
from metrana.store.location import StoreLocation

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Handle(NamedTuple):
    """Released pickles hold these fields by position, so a new one goes last and has a default."""

    location: StoreLocation
    uid: str
    name: str
    project: str
    workspace: str
    rewinds: int
    file: tuple[str, ...] | None  # `identify_file`, where the run was opened
    keep: Keep = Keep()


def identify_file(location: StoreLocation) -> tuple[str, ...] | None:
    """What tells this very SQLite file, on this very host, from any other of its name. It opens nothing."""
    if location.path is None:
        return None
    try:
        status = location.path.stat()
    except OSError:
        return None
    boot = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
    return socket.gethostname(), boot, str(status.st_dev), str(status.st_ino)
