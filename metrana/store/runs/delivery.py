"""Delivering a writer's batches exactly once, each to the run in which it belongs."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.records.batch import Batch, Envelope, finish_writing
from metrana.store.records.contexts import WriteContext
from metrana.store.records.events import withdraw_resumes
from metrana.store.records.kind import DoesNotFitError, write_records
from metrana.store.records.system_points import count_idle_batch
from metrana.store.runs.backfill import backfill
from metrana.store.runs.claims import Claims
from metrana.store.runs.enrolment import WriterRow, enrol, update_writer
from metrana.store.runs.rewinding import rewound_sibling
from metrana.store.runs.rows import RunRow, select_run
from metrana.store.runs.siblings import create_sibling
from metrana.store.tables import rewinds, runs, writers

REWOUND = "the run has been rewound, so what it logs after that RL step goes to the run's rewound sibling"

# Every batch runs these, and building a statement takes longer than running it.
_READ_RUN = sa.select(*(runs.c[name] for name in RunRow._fields)).where(runs.c.uid == sa.bindparam("uid"))
_LOCK_RUN = _READ_RUN.with_for_update()
_UPDATE_RUN = sa.update(runs).where(runs.c.id == sa.bindparam("run_id"))


class RunGoneError(MetranaStoreError):
    """The store has no such run."""

    def __init__(self, message: str = "the run is not in the store: it was deleted, or the store was replaced") -> None:
        super().__init__(message)


class Receipt(NamedTuple):
    applied: bool  # False if the store had the batch already
    run_name: str
    shared: bool  # whether the run has other writers
    displaced: str | None  # why the writer's batches no longer go to the run, and where they go
    store_time: int | None = None
    skipped: int = 0  # batches before this one that never arrived, and now cannot


def lock_run(connection: sa.Connection, uid: str, *, lock: bool = True) -> RunRow:
    if (row := connection.execute(_LOCK_RUN if lock else _READ_RUN, {"uid": uid}).first()) is None:
        raise RunGoneError
    return RunRow(*row)


def receipt_if_stored(connection: sa.Connection, envelope: Envelope) -> Receipt | None:
    """None if the batch is new to the store. It only reads, and only what every format has."""
    name = connection.scalar(sa.select(runs.c.name).where(runs.c.uid == envelope.run))
    if name is None:
        raise RunGoneError
    stored = connection.scalar(sa.select(writers.c.sequence).where(writers.c.uid == envelope.writer))
    return Receipt(False, name, True, None) if envelope.sequence <= (stored or 0) else None


class Delivery:
    """The store's side of one writer. What it remembers is checked against the store in every transaction."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Call it when a transaction may not have committed."""
        self._valid_for: tuple[int, int, int] | None = None
        self._context = WriteContext(-1)
        self._claims = Claims(-1, -1)

    def deliver(self, connection: sa.Connection, envelope: Envelope, batch: Batch, *, late: bool) -> Receipt:
        """`late` says that the batch has waited in a spool."""
        run = lock_run(connection, envelope.run)
        writer = enrol(connection, run.id, envelope.writer)
        target = run if writer.diverted_to is None else select_run(connection, runs.c.id == writer.diverted_to)
        rewound = run.rewinds > envelope.rewinds
        fresh = envelope.sequence > writer.sequence
        changes: dict[str, Any] = {}
        if fresh:
            if batch and batch.is_idle:
                count_idle_batch(connection, run.id)
            batch = batch.replayed() if late else batch
            unplaced: list[Batch] = []
            if rewound:
                batch, unplaced = _send_to_rewound_siblings(connection, run, envelope, batch)
            if target is not run or unplaced or not self._write_to_run(connection, run, writer, envelope, batch, late):
                if target is None or target is run:
                    target = create_sibling(connection, run, "displaced")
                changes["diverted_to"] = target.id
                self._check_memory(target, writer)
                for part in (batch, *reversed(unplaced)):
                    write_records(connection, self._context, part)
            if envelope.closing:
                finish_writing(connection, self._context)
            changes.update(sequence=envelope.sequence, closed=int(envelope.closing))
            if self._valid_for is not None:
                self._valid_for = (*self._valid_for[:2], envelope.sequence)
        if fresh or not envelope.sequence:
            update_writer(connection, writer, envelope.sealed_at, **changes)
            if writer.peers > 1 and writer.latest_time and target is run and not (rewound or envelope.closing):
                withdraw_resumes(connection, run.id, writer.latest_time, envelope.sealed_at)
            if target is not None and not (rewound and target is run):
                _record_heartbeat(connection, target, envelope, late, writer.clock)
        displaced = None
        if target is not None and target is not run:
            displaced = f"a newer writer has taken over its series, so what it logs now goes to {target.name!r}"
        elif rewound:
            displaced = REWOUND
        skipped = max(envelope.sequence - writer.sequence - 1, 0)
        return Receipt(fresh, run.name, writer.peers > 1, displaced, writer.store_time, skipped)

    def _check_memory(self, run: RunRow, writer: WriterRow) -> None:
        if self._valid_for != (run.id, run.generation, writer.sequence):
            self._context, self._claims = WriteContext(run.id), Claims(run.id, writer.id)
            self._valid_for = (run.id, run.generation, writer.sequence)

    def _write_to_run(
        self, connection: sa.Connection, run: RunRow, writer: WriterRow, envelope: Envelope, batch: Batch, late: bool
    ) -> bool:
        """False, with nothing written, if the batch would mix with a newer writer's data."""
        self._check_memory(run, writer)
        claims, alone = self._claims, writer.peers == 1
        if claims.catch_up(connection, alone=alone):
            self._context = WriteContext(run.id)  # what it remembers of those streams is no longer true
        if self._context.ids.remembers_too_much:
            claims.forget_claimed()
        new, taken = claims.new_and_taken(connection, batch.stream_groups(), envelope.began_at, alone=alone)
        # Only a batch that was logged before the take-over, and then held up, may still go into the run.
        if taken and not (late and all(envelope.began_at < min(times.values()) for times in taken.values())):
            return False
        try:
            if taken:
                self.forget()
                backfill(connection, run.id, batch, new, taken)
            else:
                write_records(connection, self._context, batch, new)
        except DoesNotFitError:
            return False
        claims.add(connection, new, envelope.began_at)
        return True


def _send_to_rewound_siblings(
    connection: sa.Connection, run: RunRow, envelope: Envelope, batch: Batch
) -> tuple[Batch, list[Batch]]:
    """Returns what the rewinds since the writer joined leave in the run, and the parts that fitted no sibling."""
    unplaced = []
    since = sa.select(rewinds.c.number, rewinds.c.rl_step).where(
        rewinds.c.run_id == run.id, rewinds.c.number > envelope.rewinds
    )
    for number, rl_step in connection.execute(since.order_by(rewinds.c.number)).all():
        batch, later = batch.split(rl_step)
        if later:
            sibling = rewound_sibling(connection, run, number)
            try:
                backfill(connection, sibling.id, later, {}, {})
            except DoesNotFitError:
                unplaced.append(later)
    return batch, unplaced


def _record_heartbeat(connection: sa.Connection, run: RunRow, envelope: Envelope, late: bool, clock: int) -> None:
    heard_at = max(run.heartbeat_at, min(envelope.sealed_at, clock) // 1000) if late else clock // 1000
    changes: dict[str, Any] = {"run_id": run.id, "heartbeat_at": heard_at}
    if envelope.status is not None and not (late and envelope.sealed_at < run.status_at):
        changes.update(status=envelope.status, status_at=envelope.sealed_at)
    connection.execute(_UPDATE_RUN, changes)
