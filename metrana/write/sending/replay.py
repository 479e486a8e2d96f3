"""Replaying what writers left in the spool."""

import contextlib
import os

from metrana.model.errors import MetranaStoreError, RefusedError
from metrana.store.access import open_in_any_format
from metrana.store.databases.database import cause_of
from metrana.store.databases.sqlite_connections import BUSY_TIMEOUT_SECS
from metrana.store.location import StoreLike, StoreLocation, offline_folder
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import Receipt, RunGoneError, receipt_if_stored
from metrana.store.server_connection import run_errand
from metrana.write.sending.connecting import open_link
from metrana.write.sending.folder_link import FolderLink
from metrana.write.sending.folder_sync import FolderSync, SyncReport, added_up, checked_folder
from metrana.write.sending.link import DirectLink, Link
from metrana.write.sending.outbox import gap_warning, warn
from metrana.write.sending.spool import Spool, UnreadableSpoolError, find_spools, spool_roots


class _LookFirstLink(DirectLink):
    """Writes only a batch that the store lacks, because any write would upgrade a store of an older format."""

    def __init__(self, location: StoreLocation) -> None:
        self._reader = open_in_any_format(location)
        super().__init__(location)

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        with self._reader.connect() as connection:
            receipt = receipt_if_stored(connection, envelope)
        return receipt or super().deliver(envelope, batch, late=late, patience=patience)

    def close(self) -> None:
        self._reader.dispose()
        super().close()


def sync(
    store: StoreLike = None, *, folder: str | os.PathLike[str] | None = None, allow_gaps: bool = False
) -> SyncReport:
    """Store what offline jobs wrote to a folder, and what was spooled on this host while the store was away.

    It is safe at any time, also beside live writers: a batch is never stored twice. A store of an older format is
    upgraded, but only if there is something to store.

    Args:
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        folder: The offline folder, by default `$METRANA_OFFLINE`. With one, a missing database is created.
        allow_gaps: Store what the folder has of a run even if some earlier part is damaged or gone.

    Returns:
        How many batches and points were stored, for which runs, and why anything had to be left.

    Raises:
        MetranaStoreError: if the store is missing, or still cannot be written.

    Examples:
        >>> metrana.init("ppo-1").close()
        >>> metrana.sync()
        SyncReport(batches=0, points=0, runs=(), left=())
    """
    location = StoreLocation.of(store)
    report, folder = SyncReport(), offline_folder() if folder is None else folder
    try:
        if folder is not None:
            with contextlib.closing(FolderSync(checked_folder(folder), location, allow_gaps=allow_gaps)) as syncing:
                report = syncing.once()
        elif location.is_server:
            run_errand(location, "greet")  # so that a wrong address or token is reported even with nothing to send
        with contextlib.closing(open_link(location) if location.is_server else _LookFirstLink(location)) as link:
            return added_up(report, _replay(link, find_spools(location), location))
    except MetranaStoreError:
        raise
    except Exception as error:
        raise MetranaStoreError(f"cannot write to the store {location}: {cause_of(error)}") from error


def replay_before_joining(link: Link, location: StoreLocation | None, run: str) -> None:
    """Store what the run's earlier writers left on this host."""
    if isinstance(link, FolderLink):
        return  # a job adds to no files but its own, so that is left to a sync
    for problem in _replay(link, find_spools(location, run), location).left:
        warn(
            f"the run carries on without some of what was logged to it before: {problem} "
            "Then run `metrana sync`. What no longer fits into the run will go to a sibling run."
        )


def _replay(link: Link, spools: list[Spool], location: StoreLocation | None) -> SyncReport:
    batches = points = 0
    runs: dict[str, None] = {}
    left = []
    for spool in spools:
        try:
            for envelope, batch in spool.batches():
                receipt = link.deliver(envelope, batch, late=True, patience=BUSY_TIMEOUT_SECS)
                if receipt.skipped:
                    warn(gap_warning(receipt))
                if receipt.applied:
                    batches, points, runs[receipt.run_name] = batches + 1, points + batch.points, None
        except RunGoneError:
            if spool.folder.parent == spool_roots(location)[0]:
                left.append(f"{spool.folder} is for a run that is not in this store: a deleted one, or another store's")
        except RefusedError as error:
            left.append(f"{spool.folder}: {error}.")
        except UnreadableSpoolError as error:
            left.append(str(error))
    return SyncReport(batches, points, tuple(runs), tuple(left))
