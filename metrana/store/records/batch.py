"""A batch: what one transaction writes. It holds names and no database ids, so it is valid whenever it arrives."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar, cast

import sqlalchemy as sa

from metrana.store.names import StreamGroup
from metrana.store.records.contexts import WriteContext
from metrana.store.records.environment_attributes import EnvironmentAttributes
from metrana.store.records.episode_media import Texts, Videos
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.events import Events
from metrana.store.records.histograms import Histograms
from metrana.store.records.kind import Records
from metrana.store.records.new_terms import NewTerms
from metrana.store.records.run_attributes import Descriptions, RunAttributes, Tags
from metrana.store.records.run_points import RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.store.records.summaries import Summaries
from metrana.store.records.system_points import SystemPoints
from metrana.store.records.trace_parts import ReplacedTraces, TraceFaults, TraceParts

# In the order in which they are written. Attributes come before points, which may belong to later episodes.
KINDS: tuple[type[Records], ...] = (
    Descriptions,
    RunAttributes,
    Tags,
    EnvironmentAttributes,
    RunPoints,
    NewTerms,
    EpisodePoints,
    StepPoints,
    ReplacedTraces,
    TraceParts,
    TraceFaults,
    Texts,
    Videos,
    Summaries,
    Events,
    Histograms,
    SystemPoints,
)

_Kind = TypeVar("_Kind", bound=Records)


class Batch:
    """At most one `Records` of each kind."""

    def __init__(self, *records: Records) -> None:
        given = {type(part): part for part in records if part.points or part.changes}
        self._records = {kind: given[kind] for kind in sorted(given, key=KINDS.index)}

    def __iter__(self) -> Iterator[Records]:
        return iter(self._records.values())

    def __bool__(self) -> bool:
        return bool(self._records)

    def get(self, kind: type[_Kind]) -> _Kind | None:
        return cast("_Kind | None", self._records.get(kind))

    @property
    def is_idle(self) -> bool:
        """Whether it holds nothing that the program has logged."""
        return self._records.keys() <= {SystemPoints}

    @property
    def points(self) -> int:
        return sum(part.points for part in self)

    @property
    def changes(self) -> int:
        """How many records other than points it holds."""
        return sum(part.changes for part in self)

    @property
    def weight(self) -> int:
        return sum(part.weight for part in self)

    def stream_groups(self) -> list[StreamGroup]:
        """The streams that it adds points to, which its writer must claim first. Groups may overlap."""
        return [group for part in self for group in part.stream_groups()]

    def replayed(self) -> "Batch":
        """The batch to store in its place if it comes late, from a spool."""
        return Batch(*(part.replayed() for part in self))

    def split(self, rl_step: int) -> tuple["Batch", "Batch"]:
        """What was logged up to this RL step, and what was logged after it."""
        before, after = (Batch(*(part.split_half(rl_step, after=after) for part in self)) for after in (False, True))
        return before, after


def finish_writing(connection: sa.Connection, context: WriteContext) -> None:
    """Do what was put off, such as merging small segments, since the writer will bring no more batches."""
    for kind in KINDS:
        kind.finish(connection, context)


class Envelope(NamedTuple):
    """Who sent a batch, and when. Times are in microseconds."""

    run: str  # the run's uid
    writer: str
    sequence: int  # from 1; 0 for a heartbeat, which holds nothing and may be repeated
    rewinds: int  # how many the run had when the writer joined it
    began_at: int  # no later than the batch's first call
    sealed_at: int
    status: str | None = None
    closing: bool = False
