"""What a process needs in order to write to a run, and how that reaches other processes without the store's password.

A pickle may end up in a checkpoint that is shared, so it holds no password. The process that loads it takes the
password from its environment: from a variable that the run's own process leaves for its children, or from
`METRANA_URL`. Failing those, libpq looks in `PGPASSWORD` and `~/.pgpass`.
"""

import contextlib
import hashlib
import os
import socket
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

from metrana.model.errors import MetranaStoreError
from metrana.model.keep import Keep
from metrana.store.location import StoreLocation

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_SECRET_PARAMETERS = ("password", "sslpassword")


class Handle(NamedTuple):
    """Checkpoints hold these fields by position, so a new one goes last and has a default."""

    location: StoreLocation
    uid: str
    name: str
    project: str
    workspace: str
    rewinds: int
    file: tuple[str, ...] | None  # `identify_file`, where the run was opened
    keep: Keep = Keep()
    system_metrics: bool = False  # for a writer that opens or reopens the run, and not for one that only joins it

    def __reduce__(self) -> tuple[Callable[..., "Handle"], tuple[object, ...]]:
        return load_handle, (without_password(self.location), *self[1:])


def load_handle(location: StoreLocation, *fields: Any) -> Handle:
    """Pickles name this function, so it must keep its name and its module."""
    return Handle(with_password(location), *fields)


# What `multiprocessing` sends goes through a pipe and never to disk, and a pool may be older than the run.
ForkingPickler.register(Handle, lambda handle: (Handle, tuple(handle)))


def pickle_with_password(holder: object) -> bytes:
    """Pickle a `Run` for a live process that is no child of this one. The bytes must never be saved."""
    return bytes(ForkingPickler.dumps(holder))


def leave_password_for_children(location: StoreLocation) -> None:
    bare = without_password(location)
    if bare != location and with_password(bare) != location:
        os.environ[_variable_for(bare)] = location.url.render_as_string(hide_password=False)


def without_password(location: StoreLocation) -> StoreLocation:
    """The address that is safe to save."""
    return StoreLocation(location.url.difference_update_query(_SECRET_PARAMETERS)._replace(password=None))


def with_password(bare: StoreLocation) -> StoreLocation:
    """The address with its password, if the environment has one for that very user, host and port."""
    if bare.path is None:
        for address in filter(None, map(os.environ.get, (_variable_for(bare), "METRANA_URL"))):
            with contextlib.suppress(MetranaStoreError):
                if _account(known := StoreLocation.of(address)) == _account(bare):
                    secrets = {name: value for name, value in known.url.query.items() if name in _SECRET_PARAMETERS}
                    return StoreLocation(bare.url.update_query_dict(secrets)._replace(password=known.url.password))
    # With `$METRANA_TOKEN`, which processes on other hosts, such as RLlib's runners, may get only from this one.
    return StoreLocation(bare.url._replace(password=bare.token)) if bare.is_server else bare


def _account(location: StoreLocation) -> tuple[object, ...]:
    url = location.url
    parameters = map(url.query.get, ("user", "host", "hostaddr", "port", "service"))
    path = [url.database] if location.is_server else []  # one proxy may lead to several servers
    return url.drivername, url.username, url.host, url.port or 5432, *parameters, *path


def _variable_for(bare: StoreLocation) -> str:
    return f"METRANA_PASSWORD_{hashlib.sha256(repr(_account(bare)).encode()).hexdigest()[:12].upper()}"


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
