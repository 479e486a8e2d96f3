"""Applying a batch to one run."""

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any, TypeVar

import sqlalchemy as sa

from metrana.store.episodes.ledger import EpisodeLedger
from metrana.store.records.batch import KINDS
from metrana.store.records.kind import Records
from metrana.store.records.names import StreamSet
from metrana.store.records.run_ids import RunIds

_T = TypeVar("_T")
_NO_STREAMS: StreamSet = MappingProxyType({})


class RunWriter:
    """Writes batches in its caller's transactions, in which the run must be locked. It remembers, as `RunIds` does."""

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.ids = RunIds(run_id)
        self._memories: dict[type, Any] = {}

    def memory(self, kind: type[_T]) -> _T:
        """This writer's one instance of the class, for what a kind of record keeps from batch to batch."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        return self._memories[kind]

    def write(
        self,
        connection: sa.Connection,
        batch: Iterable[Records],
        new: StreamSet = _NO_STREAMS,
        taken: StreamSet = _NO_STREAMS,
    ) -> None:
        """All of it, or none and `DoesNotFitError`. `Records.check` explains `new` and `taken`."""
        self.ids.begin_batch()
        for records in batch:
            records.check(connection, self, new, taken)
        for records in batch:
            records.write(connection, self)
        self.memory(EpisodeLedger).save(connection, self.run_id, self.ids.first_new_environment)

    def finish(self, connection: sa.Connection) -> None:
        """Do what was put off, such as merging small segments, since no more will follow."""
        for kind in KINDS:
            kind.finish(connection, self)
