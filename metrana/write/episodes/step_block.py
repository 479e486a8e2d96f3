"""The one form in which steps reach the episode engine."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from metrana.model.aggregates import Aggregates, Reduced
from metrana.model.arrays import Ints
from metrana.model.keep import Keep
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.model.summaries import Bounds, SummaryLayout
from metrana.model.totals import Slots
from metrana.model.tracker import SavedEpisodes, Steps
from metrana.store.records.new_terms import TERM_PREFIX
from metrana.write.calls.streams import RETURN, REWARD
from metrana.write.calls.validation import CheckedLabels

ChannelKind = Literal["series", "trace", "result", "summary", "fault"]

_Key = TypeVar("_Key")
_source_numbers = itertools.count()


class Result(NamedTuple):
    """Names a series of episode results, within training or evaluation."""

    name: str
    labels: CheckedLabels = ()


class Total(NamedTuple):
    """The key of a running total in the tracker. Sources that total the same thing share it."""

    result: Result
    how: str
    fault: "Total | None"  # withholds the result from the episodes that have it
    is_fault: bool
    is_term: bool


@dataclass(eq=False, slots=True)
class Channel:
    """One quantity that steps have, such as an agent's reward.

    Attributes:
        kind: How its steps are stored. Those of the other kinds are not: a "result" only gives its episode result, a
            "summary" only its episode's summary, and a "fault" marks the steps at which others could not be read.
        how: The reduction that gives its episode result, if it has one.
        fault: The channel that, if an episode has it at any step, withholds that result.
    """

    name: str
    labels: dict[str, str] | None = None
    kind: ChannelKind = "series"
    how: str | None = None
    fault: "Channel | None" = None
    result: Result = field(init=False)
    total: Total | None = field(init=False)

    def __post_init__(self) -> None:
        self.result = Result(self.episode_name, tuple(sorted((self.labels or {}).items())))
        is_term = self.kind == "trace" and self.name.startswith(TERM_PREFIX)
        fault = self.fault.total if self.fault else None
        self.total = Total(self.result, self.how, fault, self.kind == "fault", is_term) if self.how else None

    @property
    def episode_name(self) -> str:
        return RETURN if self.name == REWARD else self.name


Column = tuple[np.ndarray, np.ndarray | None]  # values, and a mask of those that are present or None for all
Results = dict[Result, tuple[np.ndarray, np.ndarray]]  # for each episode that ended: a value, and whether it is known
Totals = dict[Total, tuple[np.ndarray, np.ndarray]]  # likewise
Finals = Sequence[tuple[int, Mapping[Channel, np.ndarray]]]  # an index into `Ended`, and traces after the last step
Starts = Sequence[tuple[int, int, Mapping[str, object]]]  # a column, an episode, and what repeats its reset
EndedAggregates = Sequence[tuple[SummaryLayout, Ints, Aggregates]]  # with distinct indexes into `Ended`
ReportFault = Callable[[str, Exception], None]  # what could not be stored, and why


class Source:
    """Something that feeds the engine: an adapter's recorder, or the `log_rollout` calls of training or evaluation.

    Two sources never share an episode, even if they name the same environment.
    """

    def __init__(self, name: str, evaluation: bool) -> None:
        self.name, self.evaluation = name, evaluation
        self.number = next(_source_numbers)
        self.has_terms = False  # so that a term that it has not given yet is 0, and not unmeasured
        self.has_traces = False
        self.has_summaries = False

    def identity(self, name: str, scale: Scale, labels: CheckedLabels) -> SeriesIdentity:
        if self.evaluation:
            labels = tuple(sorted({**dict(labels), EVALUATION_LABEL: "true"}.items()))
        return SeriesIdentity(name, scale, labels)


@dataclass(kw_only=True)
class StepBlock:
    """T steps of N environments, with all their agents. Arrays are `[T, N, ...]`, or broadcast to that.

    Attributes:
        env_ids: One for each column, like `numbers` (the writer's for them) and `slots` (the tracker's).
        valid: False where an entry is padding; None if none is.
        time: Milliseconds since the epoch; None for now.
        step_every: Store the steps of the episodes where `(episode + phase) % step_every == 0`.
        phases: For that rule, one for each column.
        bounds: Those of the actions among `values`, where they are known.
        reduced: Observations and actions that come as aggregates, in place of `values`.
        report: Takes what could not be stored, while the rest is. With None, a refused series raises, and the block
            changes nothing.
    """

    source: Source
    env_ids: tuple[str, ...]
    numbers: Ints
    slots: Slots
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray | None
    values: dict[Channel, Column]
    rl_step: int | Ints
    keep: Keep
    time: Ints | None = None
    next_step_reset: bool = False
    step_every: int = 1
    phases: Ints | int = 0
    bounds: Mapping[Result, Bounds] = field(default_factory=dict)
    reduced: Sequence[Reduced] = ()
    report: ReportFault | None = None

    def of_kind(self, kind: str) -> dict[Channel, Column]:
        return {channel: column for channel, column in self.values.items() if channel.kind == kind}

    def guarded(self, subject: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if self.report is None:
                raise
            self.report(subject, error)


@dataclass
class NumberedBlock:
    """A block whose steps have their numbers, and whose series are stored.

    Attributes:
        kept: `[T, N]`, the entries that are steps of an episode that `step_every` keeps.
        first_unused: What the tracker was told of the episode numbers that others have taken.
        before: The tracker's slots as they were, if the block may be numbered again.
    """

    block: StepBlock
    steps: Steps
    kept: np.ndarray
    first_unused: Ints | None = None
    before: SavedEpisodes | None = None


def by_mask(columns: Mapping[_Key, Column]) -> Iterator[tuple[np.ndarray | None, dict[_Key, np.ndarray]]]:
    """Each mask, with the values of all the columns that have it. Those can be stored at the same positions."""
    groups: dict[bytes | None, tuple[np.ndarray | None, dict[_Key, np.ndarray]]] = {}
    previous, key = None, None
    for name, (values, mask) in columns.items():
        if mask is not previous:
            previous, key = mask, None if mask is None else mask.tobytes()
        groups.setdefault(key, (mask, {}))[1][name] = values
    return iter(groups.values())


def by_labels(arrays: Mapping[Channel, np.ndarray]) -> Iterator[tuple[dict[str, str], dict[str, np.ndarray]]]:
    """Each agent's labels, with its arrays by name."""
    groups: dict[CheckedLabels, dict[str, np.ndarray]] = {}
    for channel, array in arrays.items():
        groups.setdefault(channel.result.labels, {})[channel.name] = array
    return ((dict(labels), named) for labels, named in groups.items())
