"""What a check is given: one run as arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from metrana.diagnose.figures import Axis
from metrana.diagnose.outcome import Outcome
from metrana.diagnose.series import EVER, Series
from metrana.diagnose.signals import TERMS, stands_for_success
from metrana.explain.facts import Span
from metrana.explain.stats.population import Floats, Ints, Mask, Population, centred_in_groups
from metrana.model.series import SeriesIdentity
from metrana.read.selectors import Selector

# In env steps. Until its values mean something, a greedy policy does worse than the random one that it replaces. More
# would excuse broken trainings on the smallest tasks.
_WARM_UP = 5000


class Example(NamedTuple):
    """An episode to look at."""

    environment_id: str
    episode: int


class Episodes(NamedTuple):
    """The training episodes with a finite return, in the order in which they ended. Each agent has a row of its own."""

    population: Population  # their RL steps, environments, attributes and labels
    numbers: Ints  # each one's number in its environment
    selector: Selector  # of the return

    def example(self, row: int) -> Example:
        names = self.population.columns[0].levels or ()
        return Example(str(names[self.population.environment[row]]), int(self.numbers[row]))


class Summaries(NamedTuple):
    """Each component of the observations or the actions, as arrays of `[episodes, components]`."""

    components: Sequence[SeriesIdentity]
    rows: Ints  # places in `RunData.episodes`, in order
    low: Floats
    high: Floats
    mean: Floats
    is_sample: bool = False  # whether only some of the stored summaries were read
    bounds: tuple[Floats, Floats] | None = None  # of actions: the least and the greatest that each component may be
    at_bound: Floats | None = None  # of actions: the share of an episode's steps at or beyond a bound

    @property
    def names(self) -> list[str]:
        """Such as `observation[3]`, or `observation[3]{agent=red}`."""
        return [one.key for one in self.components]


class Event(NamedTuple):
    """A row of the timeline."""

    rl_step: int
    kind: str
    subject: str
    before: object
    after: object
    text: str


class NonFinite(NamedTuple):
    """The first NaN or infinity of a series or a component."""

    name: str
    rl_step: int
    is_nan: bool
    example: Example | None  # None for a run-level series
    role: str | None = None
    is_lasting: bool = False  # whether the newest point of a run-level series is not finite either


class ListedChange(NamedTuple):
    """A change of the return, as `find_changes` lists it."""

    kind: str
    steps: Span
    condition: str
    text: str
    series: str = ""  # as in `Finding`
    inside: Mask | None = None  # the episodes that account for it, if some do


@dataclass(frozen=True, eq=False)
class RunData:
    """One run, as a check sees it.

    Attributes:
        name: The run's name.
        series: The episodes' results and the run-level series, by name.
        roles: For each role that the run fills, its series, with the role's sign. Use `signal` or `signals`.
        episodes: The episodes' environments and attributes. None if the run has only run-level series.
        observations: The summaries of the observations, if it has any.
        actions: The summaries of the actions, if it has any.
        events: Resumes, rewinds, changes of config and logged events, in order.
        non_finite: The first NaN or infinity of each series, in order.
        changes: What `find_changes` lists.
        config: The run's attributes under `config/`.
        peers: The runs to compare with. They have only their return and success, unless this run is behind them.
            A check of your own is given them all.
        evaluation: The evaluation episodes, with their return and success, if the run has training episodes too.
        is_live: Whether it is still running.
        axis: What its steps count: `"RL step"`, or `"step"` if it has only run-level series.
    """

    name: str
    series: Mapping[str, Series]
    roles: Mapping[str, Sequence[Series]]
    episodes: Episodes | None = None
    observations: Summaries | None = None
    actions: Summaries | None = None
    events: Sequence[Event] = ()
    non_finite: Sequence[NonFinite] = ()
    changes: Sequence[ListedChange] = ()
    config: Mapping[str, object] = field(default_factory=dict)
    peers: Sequence["RunData"] = ()
    evaluation: "RunData | None" = None
    is_live: bool = False
    axis: Axis = "RL step"
    _other_terms: Callable[[], Mapping[str, Series]] = dict  # that are not in `series`, and are read only if needed

    def signals(self, role: str) -> Sequence[Series]:
        """The series of a role: none, one, or one for each policy."""
        return self.roles.get(role, ())

    def signal(self, role: str) -> Series | None:
        """The first series of a role, or None."""
        return next(iter(self.signals(role)), None)

    @cached_property
    def terms(self) -> list[Series]:
        """The reward's terms."""
        return _terms_among({**self.series, **self._other_terms()})

    @cached_property
    def success(self) -> Series | None:
        """Success, or else a reward term that stands for it."""
        standing_in = (
            one for one in _terms_among(self.series) if stands_for_success(one.name) and one.values.min() >= 0
        )
        return self.signal("success") or next(standing_in, None)

    @property
    def is_language_model(self) -> bool:
        return any(self.signals(role) for role in ("completion_length", "group_spread", "equal_groups", "cut_off"))

    def setting(self, *names: str) -> tuple[str, float] | None:
        """The path and the value of the first number in the config whose path ends with one of these names."""
        for path, value in self.config.items():
            if path.rpartition("/")[2].lower() in names and isinstance(value, int | float) and "sched" not in path:
                return path, float(value)
        return None

    @cached_property
    def has_opponents(self) -> bool:
        """Whether one agent gains as another loses. The mean return then says nothing of how they learn."""
        if self.episodes is None or not any(one.source == "label" for one in self.episodes.population.columns):
            return False
        population = self.episodes.population
        keys = population.environment.astype(np.int64) * (int(self.episodes.numbers.max()) + 1) + self.episodes.numbers
        _, episode = np.unique(keys, return_inverse=True)
        errors = population.value
        for column in population.columns:
            if column.source == "label":
                errors = centred_in_groups(errors, np.unique(column.values, return_inverse=True)[1])
        # The variance of a sum is below the sum of the variances if its parts go against each other.
        return bool(np.sum(np.bincount(episode, errors) ** 2) < 0.7 * np.sum(errors**2))

    @cached_property
    def outcome(self) -> Outcome:
        """How the training went: its falls, and whether it is behind its peers."""
        returns = [one for peer in self.peers if (one := peer.signal("return"))]
        length, learns_values = self.signal("length"), self.signals("value") or self.signals("exploration")
        is_warming_up = bool(learns_values and length and length.rows is not None and length.values.sum() < _WARM_UP)
        own, success = self.signal("return"), self.signal("success")
        return Outcome(own, success, returns, self.is_live, self.has_opponents, is_warming_up, self._agents_of(own))

    def _agents_of(self, series: Series | None) -> Ints | None:
        if self.episodes is None or series is None or series.rows is None:
            return None
        labels = [one.values[series.rows] for one in self.episodes.population.columns if one.source == "label"]
        return np.unique(np.column_stack(labels), axis=0, return_inverse=True)[1].ravel() if labels else None

    def namesakes(self, series: Series) -> list[Series]:
        """The same series in each peer that has it."""
        theirs = ((one for filled in peer.roles.values() for one in filled) for peer in self.peers)
        pools = ([*signals, *peer.series.values()] for signals, peer in zip(theirs, self.peers, strict=True))
        return [same for pool in pools if (same := next((one for one in pool if one.name == series.name), None))]

    def of_episodes(self, name: str, values: Floats, rows: Ints | None = None) -> Series:
        """A series of these values: one for each episode, or for each of `rows`. NaN stands for no value."""
        assert self.episodes is not None
        known = np.isfinite(values)
        rows = np.flatnonzero(known) if rows is None else rows[known]
        return Series(self.name, name, self.episodes.population.step[rows], values[known].astype(float), rows)

    def by_row(self, series: Series) -> Floats:
        """A series' value in each episode, with NaN where it has none."""
        assert self.episodes is not None and series.rows is not None
        values = np.full(len(self.episodes.numbers), np.nan)
        values[series.rows] = series.values
        return values

    def example(self, series: Series | None, steps: Span = EVER, quantile: float = 0.25) -> Example | None:
        """The episode at a quantile of a series' values in these RL steps. By default a poor one, but no freak."""
        if self.episodes is None or series is None or series.rows is None:
            return None
        places = series.places(steps)
        order = np.argsort(series.values[places], kind="stable")
        if not len(order):
            return None
        return self.episodes.example(series.rows[places][order[round(quantile * (len(order) - 1))]])


def _terms_among(series: Mapping[str, Series]) -> list[Series]:
    return [series[name] for name in sorted(series) if name.startswith(TERMS) and series[name].rows is not None]
