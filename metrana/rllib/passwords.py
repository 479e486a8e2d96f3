"""Keeping a store's password out of pickles, which RLlib and Tune write into checkpoints and result folders.

Tune's trials still need it, so the user's script keeps it in an actor, which ends with the script.
"""

import threading
import uuid
from contextlib import suppress
from typing import Any

import ray

from metrana.store.location import StoreLocation
from metrana.write.handle import with_password, without_password

_PATIENCE_SECS = 120.0  # for the actor to start on a busy cluster; a trial that waits in vain stalls this long

_known: dict[StoreLocation, StoreLocation] = {}  # this process's stores, by their address without the password
_keepers: dict[Any, tuple[str, Any]] = {}  # a name and an actor, by Ray node and store


class _Keeper:
    def __init__(self, location: StoreLocation) -> None:
        self._location = location

    def location(self) -> StoreLocation:
        return self._location


def strip_password(location: StoreLocation) -> StoreLocation:
    """The address without its password, which this process remembers."""
    bare = without_password(location)
    if bare != location:
        _known[bare] = location
    return bare


def keeper_of(bare: StoreLocation) -> str | None:
    """The name of an actor that has this store's password, if this process knows it and Ray is running."""
    if bare not in _known or not ray.is_initialized():
        return None
    key = ray.get_runtime_context().get_node_id(), _known[bare]

    def start() -> None:
        name, actor = f"metrana-password-{uuid.uuid4().hex}", ray.remote(_Keeper)
        _keepers[key] = name, actor.options(name=name, num_cpus=0, max_restarts=-1).remote(_known[bare])

    if key not in _keepers:
        # Ray is usually pickling something at this moment, and a thread can do only one such job at a time.
        thread = threading.Thread(target=start, daemon=True)
        thread.start()
        thread.join(_PATIENCE_SECS)
    return _keepers[key][0] if key in _keepers else None


def restore_password(location: StoreLocation, keeper: str | None) -> StoreLocation:
    """The address with its password, if this process, the keeper or the environment has it."""
    if location.path is not None or strip_password(location) != location:
        return location
    if location not in _known and keeper is not None and ray.is_initialized():
        with suppress(ValueError, ray.exceptions.RayError):  # it ended with the script that made the checkpoint
            return ray.get(ray.get_actor(keeper).location.remote(), timeout=_PATIENCE_SECS)
    return _known.get(location) or with_password(location)
