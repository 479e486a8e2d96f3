"""What a kind of record must be able to do, from the buffer to the store. `batch.KINDS` lists the kinds.

`events.py` is the shortest example, and "Kinds of record" in `docs/storage.md` lists what a new kind needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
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
WEIGHT_BYTES = 48  # of one point: six columns of eight bytes
ENTRY_WEIGHT = 8  # of the Python objects in a small entry

_NO_STREAMS: StreamSet = MappingProxyType({})
_Row = TypeVar("_Row", bound=tuple[Any, ...])


class DoesNotFitError(MetranaValidationError):
    """A batch's points contradict what the run holds. None of the batch was written."""


class Records(ABC):
    """The records of one kind in one batch."""

    name: ClassVar[str]  # is written in spool files, so it must never change
    parts: ClassVar[tuple[Part, ...]] = ()  # what copy and export carry of it, other than points
    # Its columns of series or environment ids. A rewind deletes the series and environments that no row refers to.
    id_columns: ClassVar[tuple[sa.Column[Any], ...]] = ()

    @classmethod
    @abstractmethod
    def gather(cls, entries: list[Entry], names: Names) -> "Records":
        """Build the records from one or more buffer entries of this kind, which are in the order of their calls."""

    @property
    def points(self) -> int:
        return 0

    @property
    def changes(self) -> int:
        """How many records other than points it holds. A batch drops a kind with neither points nor changes."""
        return 0

    @property
    def weight(self) -> int:
        return self.points + ENTRY_WEIGHT * self.changes

    @abstractmethod
    def split_half(self, rl_step: int, *, after: bool) -> "Records":
        """One half of `Batch.split`: the records up to this RL step or, with `after`, the later ones."""

    def replayed(self) -> "Records":
        """The records to store in its place if the batch comes late, from a spool."""
        return self

    @abstractmethod
    def encode(self) -> tuple[Any, Arrays]:
        """As a JSON value and numeric arrays."""

    @classmethod
    @abstractmethod
    def decode(cls, fields: Any, arrays: Arrays) -> "Records":
        """The inverse of `encode`."""

    def stream_groups(self) -> Iterable[StreamGroup]:
        """The streams that it adds points to, which its writer must claim first."""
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
        """The writer is closing: do any work that `write` postponed, such as merging segments."""

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        """Whether `rewind` would move anything. Kinds that update the table `streams` need not answer."""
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
    """A kind whose records are named tuples of JSON values. Each is the last field of its buffer entry.

    A row with no field `rl_step` counts as logged at RL step 0.
    """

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

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return type(self)(row for row in self.rows if ((getattr(row, "rl_step", 0) or 0) > rl_step) == after)

    def encode(self) -> tuple[Any, Arrays]:
        return self.rows, ()

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        return cls(cls.row(*row) for row in fields)


def encode_with_data(rows: Sequence[Any]) -> tuple[Any, Arrays]:
    """`encode`, for rows with bytes in a field `data`. These travel as one array, and each row has their length."""
    joined = np.frombuffer(b"".join(row.data for row in rows), np.uint8)
    return [row._replace(data=len(row.data)) for row in rows], [joined]


def decode_with_data(rows: Sequence[Any], arrays: Arrays) -> list[Any]:
    if any(row.data < 0 for row in rows) or sum(row.data for row in rows) != arrays[0].nbytes:
        raise ValueError("the rows' sizes do not add up to their bytes")
    ends = np.cumsum([row.data for row in rows]).tolist()
    return [row._replace(data=arrays[0][end - row.data : end].tobytes()) for row, end in zip(rows, ends, strict=True)]
