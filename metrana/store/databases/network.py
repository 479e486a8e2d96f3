"""SQLite on a network file system, where WAL's shared memory does not work and locks may not."""

import contextlib
import os
import socket
import sys
import time
import warnings
from pathlib import Path

import psutil

from metrana.model.errors import MetranaStoreError, MetranaWarning

LEASE_SECS = 30.0  # a live writer renews its lease several times within this

_NETWORK_TYPES = (
    "9p", "afpfs", "afs", "beegfs", "blobfuse", "blobfuse2", "ceph", "cifs", "davfs", "gcsfuse", "gfs2", "glusterfs",
    "gpfs", "juicefs", "lustre", "mountpoint-s3", "nfs", "nfs4", "ocfs2", "panfs", "rclone", "s3fs", "smb3", "smbfs",
    "sshfs", "webdav", "wekafs",
)  # fmt: skip
_warned: set[Path] = set()


def is_on_network(path: Path) -> bool:
    resolved = Path(os.path.realpath(path))
    if sys.platform == "win32":
        return resolved.drive.startswith("\\\\")
    try:
        mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except OSError:  # a sandbox may hide the mount table
        return False
    kind = next((mounts[folder] for folder in (resolved, *resolved.parents) if folder in mounts), "")
    return kind.removeprefix("fuse.") in _NETWORK_TYPES


def warn_once(path: Path) -> None:
    if path not in _warned:
        _warned.add(path)
        warnings.warn(
            f"{path} is on a network file system, so SQLite runs in a slower safe mode, and only one host may write "
            "to it at a time. A local disk or Postgres is better.",
            MetranaWarning,
            stacklevel=2,
        )


class HostLease:
    """A file beside the store that names the one host that is writing to it."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._path = store.with_name(f"{store.name}-host")

    def acquire(self) -> None:
        """Wait for the lease of a host that has gone silent to run out. Raise if that host renews it."""
        first = self._rival()
        deadline = time.monotonic() + LEASE_SECS
        while first is not None and self._rival() == first and time.monotonic() < deadline:
            time.sleep(0.2)
        if first is not None and self._rival() == first:
            self._path.unlink(missing_ok=True)  # its clock is ahead of ours
        self.renew()

    def renew(self) -> None:
        if rival := self._rival():
            raise MetranaStoreError(
                f"the host {rival[0]!r} is writing to {self._store}, which is on a network file system and so takes "
                "one writing host at a time. Give each host a store of its own, or use Postgres."
            )
        draft = self._path.with_name(f"{self._path.name}.{socket.gethostname()}.{os.getpid()}")
        draft.write_text(socket.gethostname())
        draft.replace(self._path)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            if self._path.read_text() == socket.gethostname():
                self._path.unlink()

    def _rival(self) -> tuple[str, float] | None:
        try:
            host, renewed_at = self._path.read_text(), self._path.stat().st_mtime
        except FileNotFoundError:
            return None
        return (host, renewed_at) if host != socket.gethostname() and time.time() - renewed_at < LEASE_SECS else None
