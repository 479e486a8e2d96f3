"""What a kind of record must be able to do, from the buffer to the store. `batch.KINDS` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Generic, TypeVar

import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.errors import MetranaValidationError
from metrana.store.episodes.episode_rows import EpisodeRowWriter
from metrana.store.names import Names, StreamGroup, StreamSet
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.parts import Part

# What a logging call leaves in the buffer: (the kind, its weight, *whatever the kind's `gather` expects).
Entry = tuple[Any, ...]
Arrays = Sequence[NDArray[Any]]

# *Weight* is the memory that records take, counted in points. The buffer's limit is in this unit.
WEIGHT_BYTES = 48
ENTRY_WEIGHT = 8  # of the Python objects in a small entry

_NO_STREAMS: StreamSet = MappingProxyType({})
_Row = TypeVar("_Row", bound=tuple[Any, ...])


class DoesNotFitError(MetranaValidationError):
    """A batch's points contradict what the run holds. None of the batch was written."""


class Records(ABC):
    """The records of one kind in one batch."""

    name: ClassVar[str]  # in spools, so it must never change
    parts: ClassVar[tuple[Part, ...]] = ()  # what copy and export carry of it, other than points
    uses: ClassVar[tuple[sa.Column[Any], ...]] = ()  # a rewind keeps the series and environments that these mention

    @classmethod
    @abstractmethod
    def gather(cls, entries: list[Entry], names: Names) -> "Records":
        """From one or more entries of this kind, in the order of their calls."""

    @property
    def points(self) -> int:
        return 0

    @property
    def changes(self) -> int:
        """How many things other than points it holds."""
        return 0

    @property
    def weight(self) -> int:
        return self.points + ENTRY_WEIGHT * self.changes

    @abstractmethod
    def side(self, rl_step: int, *, after: bool) -> "Records":
        """What was logged up to this RL step, or what was logged after it."""

    def replayed(self) -> "Records":
        """What it should mean once it has waited in a spool."""
        return self

    @abstractmethod
    def encode(self) -> tuple[Any, Arrays]:
        """As a JSON value and numeric arrays."""

    @classmethod
    @abstractmethod
    def decode(cls, fields: Any, arrays: Arrays) -> "Records":
        """The inverse of `encode`."""

    def stream_groups(self) -> Iterable[StreamGroup]:
        """The streams that its writer must own."""
        return ()

    def check(self, connection: sa.Connection, context: WriteContext, new: StreamSet, taken: StreamSet) -> None:  # noqa: B027
        """Raise `DoesNotFitError`, having changed nothing, if it contradicts the store.

        Its writer has not written the `new` streams before, and a newer writer has the `taken` ones.
        """

    @abstractmethod
    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        """Called once every kind in the batch has passed its check."""

    @classmethod  # noqa: B027
    def finish(cls, connection: sa.Connection, context: WriteContext) -> None:
        """Do what was put off, since the writer will bring no more."""

    @classmethod
    def has_gone_further(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        """Whether a rewind would move anything. Points in streams are seen without it."""
        return False

    @classmethod  # noqa: B027
    def rewind(cls, context: RewindContext) -> None:
        """Move what is stored after `context.rl_step` to the sibling run."""


def write_records(
    connection: sa.Connection,
    context: WriteContext,
    batch: Iterable[Records],
    new: StreamSet = _NO_STREAMS,
    taken: StreamSet = _NO_STREAMS,
) -> None:
    """Write all of it, or none and raise `DoesNotFitError`. `Records.check` explains `new` and `taken`."""
    if context.ids.remembers_too_much:
        context.forget_environments()
    context.ids.begin_batch()
    for records in batch:
        records.check(connection, context, new, taken)
    for records in batch:
        records.write(connection, context)
    context.memory(EpisodeRowWriter).save(connection, context.run_id, context.ids.first_new_environment)


class Rows(Records, Generic[_Row]):
    """A kind of named tuples, each the last field of an entry. No rewind moves one that has no `rl_step`."""

    def __init__(self, rows: Iterable[_Row]) -> None:
        self.rows = list(rows)

    @staticmethod
    @abstractmethod
    def row(*fields: Any) -> _Row:
        """A row from its fields as JSON gave them back."""

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        return cls(entry[-1] for entry in entries)

    @property
    def changes(self) -> int:
        return len(self.rows)

    def side(self, rl_step: int, *, after: bool) -> Records:
        return type(self)(row for row in self.rows if ((getattr(row, "rl_step", 0) or 0) > rl_step) == after)

    def encode(self) -> tuple[Any, Arrays]:
        return self.rows, ()

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(cls.row(*row) for row in fields)
