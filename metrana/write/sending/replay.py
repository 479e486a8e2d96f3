"""Replaying what writers left in the spool."""

from typing import NamedTuple

from metrana.model.errors import MetranaStoreError
from metrana.store.databases.engine import BUSY_TIMEOUT_SECS, cause_of, open_for_reading
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.records.wire import DamagedBatchError
from metrana.store.runs.delivery import RunGoneError
from metrana.write.sending.link import DirectLink, Link
from metrana.write.sending.spool import Spool, find_spools, spool_root


class SyncReport(NamedTuple):
    """What `sync` stored, and in `left` a sentence for each spool folder that it had to leave."""

    batches: int = 0
    points: int = 0
    runs: tuple[str, ...] = ()
    left: tuple[str, ...] = ()


def sync(store: StoreLike = None) -> SyncReport:
    """Store the batches that were spooled on this host while the store could not be written.

    It is safe at any time, also beside live writers: a batch is never stored twice.

    Raises:
        MetranaStoreError: if the store is missing, or still cannot be written.
    """
    location = StoreLocation.of(store)
    open_for_reading(location).dispose()
    link = DirectLink(location)
    try:
        return replay(link, find_spools(location), location)
    except MetranaStoreError:
        raise
    except Exception as error:
        raise MetranaStoreError(f"cannot write to the store {location}: {cause_of(error)}") from error
    finally:
        link.close()


def replay(link: Link, spools: list[Spool], location: StoreLocation) -> SyncReport:
    batches = points = 0
    runs: dict[str, None] = {}
    left = []
    for spool in spools:
        try:
            for envelope, batch in spool.batches():
                receipt = link.deliver(envelope, batch, late=True, patience=BUSY_TIMEOUT_SECS)
                if receipt.applied:
                    batches, points, runs[receipt.run_name] = batches + 1, points + batch.points, None
        except RunGoneError:
            if spool.folder.parent == spool_root(location):
                left.append(f"{spool.folder} is for a run that is not in this store: a deleted one, or another store's")
        except DamagedBatchError as error:
            left.append(str(error))
    return SyncReport(batches, points, tuple(runs), tuple(left))
