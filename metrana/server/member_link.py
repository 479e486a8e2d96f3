"""The server's side of a writer's link: the store's own questions and delivery, for a user who may ask them.

Each check is made in the transaction that it guards, from the store's rows, and so holds on any number of workers.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import Lock
from typing import Any

import sqlalchemy as sa

from metrana.model.attributes import encode_attribute
from metrana.model.errors import RefusedError
from metrana.store.location import StoreLocation
from metrana.store.public_tables import CRASHED_AFTER_MILLIS
from metrana.store.records.batch import Batch
from metrana.store.records.contexts import WriteContext
from metrana.store.records.kind import write_records
from metrana.store.records.run_attributes import RunAttribute, RunAttributes
from metrana.store.records.vetting import VettedBatch
from metrana.store.runs import opening
from metrana.store.runs.delivery import Receipt, RunGoneError, lock_run
from metrana.store.runs.enrolment import enrol
from metrana.store.runs.owners import bind_writer, check_may_change, set_owner
from metrana.store.runs.questions import QUESTIONS
from metrana.store.tokens import Grant
from metrana.store.writing_connection import WritingConnection
from metrana.write.sending import link

OWNER_PATH = "sys/owner"  # a copy, for queries. Access goes by the table of owners.

# A writer states its times by the store's clock, so they are ahead only if its own clock has jumped since it began.
# A later time would outrank all that the run's next writers log.
_MOST_MICROS_AHEAD = 24 * 3600 * 10**6
# Batches that a writer may have dropped in a row: at one a second, four months of them. A longer jump would make the
# real ones that follow look like repeats.
_MOST_SKIPPED_BATCHES = 10_000_000
# Connections that write to Postgres, for each worker. A run keeps to one, so a long rewind holds up only a share of the
# runs. More would be of little use to one Python process.
_POSTGRES_LANES = 4
_REMEMBERED_WRITERS = 1024  # each costs the memory of its caches; a forgotten one must read them from the store again


class MemberLink(link.DirectLink):
    def ask_as(self, grant: Grant, question: str, arguments: dict[str, Any]) -> Any:
        answer, writes, patience = QUESTIONS[question]
        if "workspace" in arguments:
            grant.check_workspace(arguments["workspace"])

        def work(connection: sa.Connection) -> Any:
            try:
                run = lock_run(connection, arguments["run"], lock=writes)
            except RunGoneError:
                if answer is not opening.create_run:
                    raise
                return _create_as(connection, grant, arguments)
            check_may_change(connection, run, grant)
            if writes and "writer" in arguments:
                bind_writer(connection, run, arguments["writer"], grant)
            return answer(connection, **arguments)

        return self._transact(work, {}, patience or link.PATIENCE_SECS, writing=writes)

    def deliver_as(self, grant: Grant, vetted: VettedBatch, *, late: bool, patience: float) -> Receipt:
        envelope, batch, latest_time = vetted
        if any(attribute.path == OWNER_PATH for attribute in getattr(batch.get(RunAttributes), "rows", ())):
            raise RefusedError(f"a batch may not set {OWNER_PATH}")

        def work(connection: sa.Connection) -> Receipt:
            run = lock_run(connection, envelope.run)
            check_may_change(connection, run, grant)
            bind_writer(connection, run, envelope.writer, grant)
            writer = enrol(connection, run.id, envelope.writer)
            if latest_time > writer.clock + _MOST_MICROS_AHEAD:
                raise RefusedError("the batch is dated more than a day ahead of the store's clock")
            if envelope.sequence > writer.sequence + _MOST_SKIPPED_BATCHES:
                raise RefusedError(f"the batch's number is {envelope.sequence:,}, and the last was {writer.sequence:,}")
            if envelope.rewinds > run.rewinds:
                raise RefusedError(f"the batch follows a rewind that the run {run.name!r} has not had")
            return self._delivery.deliver(connection, envelope, batch, late=late)

        return self._transact(work, {}, patience, writing=True)


def _create_as(connection: sa.Connection, grant: Grant, arguments: dict[str, Any]) -> dict[str, Any]:
    if "existing" not in (opened := opening.create_run(connection, **arguments)):
        run = lock_run(connection, arguments["run"])
        set_owner(connection, run, arguments["writer"], grant.user)
        shown = RunAttribute(OWNER_PATH, None, encode_attribute(grant.user), opened["store_time"])
        write_records(connection, WriteContext(run.id), Batch(RunAttributes([shown])))
    return opened


class MemberLinks:
    """One worker's links. What a link remembers is only a cache, which every transaction checks against the store."""

    def __init__(self, location: StoreLocation) -> None:
        self._location = location
        lanes = _POSTGRES_LANES if location.path is None else 1
        self._connections = [WritingConnection.acquire(location, lane) for lane in range(lanes)]  # held open
        self._idle: OrderedDict[tuple[str, str], tuple[MemberLink, float]] = OrderedDict()  # the oldest first
        self._lock = Lock()

    def ask(self, grant: Grant, question: str, arguments: dict[str, Any]) -> Any:
        with closing(self._new(arguments["run"])) as one:
            return one.ask_as(grant, question, arguments)

    def deliver(self, grant: Grant, vetted: VettedBatch, *, late: bool, patience: float) -> Receipt:
        envelope = vetted.envelope
        with self._borrowed(envelope.run, envelope.writer, keep=not envelope.closing) as one:
            return one.deliver_as(grant, vetted, late=late, patience=patience)

    def cut_if_stuck(self) -> None:
        for connection in self._connections:
            connection.cut_if_stuck()

    def forget_silent_writers(self) -> None:
        self._forget(before=time.monotonic() - CRASHED_AFTER_MILLIS / 1000)

    def close(self) -> None:
        self._forget(before=float("inf"))
        while self._connections:
            self._connections.pop().release()

    def _new(self, run: str) -> MemberLink:
        return MemberLink(self._location, lane=int(run, 16) % len(self._connections))

    @contextmanager
    def _borrowed(self, run: str, writer: str, *, keep: bool) -> Iterator[MemberLink]:
        """A writer that timed out may send a batch again while the first is under way. The two get a link each."""
        with self._lock:
            one = idle[0] if (idle := self._idle.pop((run, writer), None)) else self._new(run)
        try:
            yield one
        except (RefusedError, RunGoneError):
            keep = False
            raise
        finally:
            with self._lock:
                is_kept = keep and self._idle.setdefault((run, writer), (one, time.monotonic()))[0] is one
            if not is_kept:
                one.close()
            self.forget_silent_writers()

    def _forget(self, before: float) -> None:
        with self._lock:
            while self._idle and (len(self._idle) > _REMEMBERED_WRITERS or next(iter(self._idle.values()))[1] < before):
                self._idle.popitem(last=False)[1][0].close()
