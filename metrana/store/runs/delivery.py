"""Delivering a writer's batches exactly once, each to the run in which it belongs."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError
from metrana.store.records.applying import DoesNotFitError, RunWriter
from metrana.store.records.batch import Batch, Envelope
from metrana.store.records.names import StreamSet
from metrana.store.runs.backfill import backfill
from metrana.store.runs.claims import StreamName, read_claims, write_claims
from metrana.store.runs.rewinding import rewound_sibling
from metrana.store.runs.rows import RunRow, create_sibling, select_run, update_run
from metrana.store.tables import rewinds, runs, writers


class RunGoneError(MetranaStoreError):
    """The store has no such run."""


class Receipt(NamedTuple):
    applied: bool  # False if the store had the batch already
    run_name: str
    shared: bool  # whether the run has other writers
    displaced: str | None  # why the writer's batches no longer go to the run, and where they go


def lock_run(connection: sa.Connection, uid: str, *, lock: bool = True) -> RunRow:
    if (run := select_run(connection, runs.c.uid == uid, lock=lock)) is None:
        raise RunGoneError("the run is not in the store: it was deleted, or the store was replaced")
    return run


def enrol(connection: sa.Connection, run_id: int, writer_uid: str) -> sa.Row[Any]:
    """The writer's row, added if need be, with `peers`: how many writers the run has had."""
    peers = writers.alias()
    count = sa.select(sa.func.count()).where(peers.c.run_id == run_id).scalar_subquery()
    statement = sa.select(writers, count.label("peers")).where(writers.c.run_id == run_id, writers.c.uid == writer_uid)
    if (row := connection.execute(statement).first()) is not None:
        return row
    connection.execute(sa.insert(writers).values(run_id=run_id, uid=writer_uid, sequence=0, closed=0))
    return connection.execute(statement).one()


class Delivery:
    """The store's side of one writer. What it remembers is checked against the store in every transaction."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Call it when a transaction may not have committed."""
        self._valid_for: tuple[int, int, int] | None = None
        self._writer = RunWriter(-1)
        self._owned: set[StreamName] = set()

    def deliver(self, connection: sa.Connection, envelope: Envelope, batch: Batch, *, late: bool) -> Receipt:
        """`late` says that the batch has waited in a spool."""
        run = lock_run(connection, envelope.run)
        writer = enrol(connection, run.id, envelope.writer)
        target = run if writer.diverted_to is None else select_run(connection, runs.c.id == writer.diverted_to)
        rewound = run.rewinds > envelope.rewinds
        fresh = envelope.sequence > writer.sequence
        if fresh:
            if late:
                batch = batch.replayed()
            if rewound:
                batch, strays = _send_to_rewound_siblings(connection, run, envelope, batch)
            else:
                strays = []
            if target is not run or strays or not self._write_to_run(connection, run, writer, envelope, batch, late):
                if target is None or target is run:
                    target = create_sibling(connection, run, "displaced")
                self._recall(target, writer.sequence)
                for part in (batch, *reversed(strays)):
                    self._writer.write(connection, part)
            assert target is not None
            if envelope.closing:
                self._writer.finish(connection)
            changes = {"sequence": envelope.sequence, "closed": int(envelope.closing)}
            diverted = {} if target is run else {"diverted_to": target.id}
            connection.execute(sa.update(writers).where(writers.c.id == writer.id).values(**changes, **diverted))
            if self._valid_for is not None:
                self._valid_for = (*self._valid_for[:2], envelope.sequence)
        if target is not None and (fresh or not envelope.sequence) and not (rewound and target is run):
            _note_life(connection, target, envelope, late)
        displaced = None
        if target is not None and target is not run:
            displaced = f"a newer writer has taken over its series, so what it logs now goes to {target.name!r}"
        elif rewound:
            displaced = "the run has been rewound, so what it logs after that RL step goes to the run's rewound sibling"
        return Receipt(fresh, run.name, writer.peers > 1, displaced)

    def _recall(self, run: RunRow, sequence: int) -> None:
        if self._valid_for != (run.id, run.generation, sequence):
            self.forget()
            self._writer = RunWriter(run.id)
            self._valid_for = (run.id, run.generation, sequence)

    def _write_to_run(
        self, connection: sa.Connection, run: RunRow, writer: sa.Row[Any], envelope: Envelope, batch: Batch, late: bool
    ) -> bool:
        """False, with nothing written, if the batch would mix with a newer writer's data."""
        self._recall(run, writer.sequence)
        names = (name for group in batch.stream_groups() for name in product(*group))
        unsure = read_claims(connection, run.id, (name for name in names if name not in self._owned))
        taken = {}
        for name, times in unsure.items():
            if (latest := max(times.values(), default=0)) > times.get(writer.id, envelope.began_at):
                taken[name] = latest
        new = {name: times for name, times in unsure.items() if writer.id not in times and name not in taken}
        if taken and not (late and envelope.began_at < min(taken.values())):
            return False
        try:
            if taken:
                self.forget()
                backfill(connection, run.id, batch, _by_series(new), _by_series(taken))
            else:
                self._writer.write(connection, batch, _by_series(new))
                self._owned.update(unsure)
        except DoesNotFitError:
            return False
        write_claims(connection, run.id, writer.id, new, envelope.began_at)
        return True


def _by_series(names: Iterable[StreamName]) -> StreamSet:
    found = defaultdict(set)
    for identity, environment in names:
        found[identity].add(environment)
    return found


def _send_to_rewound_siblings(
    connection: sa.Connection, run: RunRow, envelope: Envelope, batch: Batch
) -> tuple[Batch, list[Batch]]:
    """Returns what the rewinds since the writer joined leave in the run, and the parts that fitted no sibling."""
    strays = []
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
                strays.append(later)
    return batch, strays


def _note_life(connection: sa.Connection, run: RunRow, envelope: Envelope, late: bool) -> None:
    changes: dict[str, Any] = {"heartbeat_at": max(run.heartbeat_at, envelope.sealed_at // 1000)}
    if envelope.status is not None and not (late and envelope.sealed_at < run.status_at):
        changes.update(status=envelope.status, status_at=envelope.sealed_at)
    update_run(connection, run.id, **changes)
