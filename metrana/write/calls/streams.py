"""Where each stream that a writer logs stands, so that a call can be numbered and checked on the spot."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, filterfalse
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.ids import UNSET as UNSET
from metrana.store.ids import SeriesLimit
from metrana.store.names import ENVIRONMENT_MASK, SERIES_SHIFT, Names
from metrana.write.calls.validation import check_environments, series_identity

MAX_TRACK_SERIES = 64  # which bounds the work of splitting one
_CACHED_GROUPS = 16
_CACHED_COMPANIES = 256
_LENGTH = itemgetter(0)  # of a cached group, from its key

# Whether a stored series has episodes, and by environment its last (episode, env step, RL step).
Standing = tuple[bool | None, Mapping[str, Sequence[int]]]
SeriesArguments = tuple[Any, Any, Any]  # a metric's name, its labels and `evaluation`, as a call gave them


class Past(Protocol):
    """What earlier writers left in the run."""

    shared: bool  # whether the run has, or has had, another writer

    def streams(self, identity: SeriesIdentity, names: list[str], numbering: bool) -> Standing:
        """Where a series stands in environments that are about to be written."""

    def environment(self, name: str) -> list[int]:
        """An environment's latest RL step and episode; -1 for none."""

    def last_points(self, identities: list[SeriesIdentity]) -> Sequence[Any]:
        """Each run-level series' highest step and its value, or None."""


class Group(NamedTuple):
    """The environments of one call, within one track."""

    names: Any  # a copy of `env_id`, by which it is recognised
    slots: slice | Ints
    streams: Ints
    stream_bytes: bytes


class Track:
    """Series that have always been logged together, and so share their positions. Often there is only one.

    Each environment has a slot in its arrays, which hold the highest position there.
    """

    def __init__(self, names: Names, series: Sequence[SeriesIdentity]) -> None:
        self.episodic: bool | None = None
        self.slots: dict[str, int] = {}
        self.highest_rl_step = 0
        self.highest_env_step = 0  # or more, which saves looking at every one
        self.warned_of_lag = False
        self._names = names
        self._allocate(np.empty((4, 0), dtype=np.int64))
        self._hold(series)

    @property
    def identity(self) -> SeriesIdentity:
        return self.series[0]

    def add(self, names: list[str], numbers: Ints, standing: Standing) -> None:
        start, stop = len(self.slots), len(self.slots) + len(names)
        if stop > len(self.episode):
            self._allocate(np.concatenate([self._table, np.empty((4, stop), dtype=np.int64)], axis=1))
        added = self._table[:, start:stop]
        added[:3], added[3] = [[UNSET], [0], [0]], numbers | self._code
        episodic, stored = standing
        if stored:
            added[:3] = np.array([stored.get(name, (UNSET, 0, 0)) for name in names]).T
            self.highest_rl_step = max(self.highest_rl_step, int(added[2].max()))
            self.highest_env_step = max(self.highest_env_step, int(added[1].max()))
        self.episodic = episodic if self.episodic is None else self.episodic
        self.slots.update(zip(names, count(start)))

    def split_off(self, leaving: Sequence[SeriesIdentity]) -> "Track":
        """Give some of its series a track of their own, at the same positions."""
        other = Track(self._names, ())
        other.episodic, other.slots, other.highest_rl_step = self.episodic, dict(self.slots), self.highest_rl_step
        other.highest_env_step = self.highest_env_step
        other._allocate(self._table.copy())
        other._hold(leaving)
        self._hold([identity for identity in self.series if identity not in leaving])
        return other

    def _hold(self, series: Sequence[SeriesIdentity]) -> None:
        self.series = tuple(series)
        self.groups: dict[Any, Group] = {}
        self._code = len(self._names.series) << SERIES_SHIFT
        self._names.series += series
        self.stream[:] = self.stream & ENVIRONMENT_MASK | self._code

    def _allocate(self, table: Ints) -> None:
        self._table = table
        self.episode, self.env_step, self.rl_step, self.stream = table
        # One item of a memoryview is several times quicker than one of an array.
        self.cells: tuple[Any, ...] = tuple(row.data for row in table)


# A call's series by track: each track, with the place of each of its series among the call's.
Company = list[tuple[Track, list[int]]]


class Streams:
    """All the RL series of one writer."""

    def __init__(self, names: Names, past: Past, limit: SeriesLimit) -> None:
        self.by_identity: dict[SeriesIdentity, Track] = {}
        self._limit = limit
        self._names = names
        self._past = past
        self._numbers: dict[str, int] = {}
        self._by_arguments: dict[Any, Track] = {}
        self._identities: dict[Any, SeriesIdentity] = {}
        self._companies: dict[Any, Company] = {}
        self._by_environment: dict[str, list[Track]] = defaultdict(list)
        self._unlisted: list[tuple[Track, list[str]]] = []  # for `_by_environment`, which most runs never need

    def series(self, metric_name: Any, scale: Scale, labels: Any, evaluation: Any) -> Track:
        """The track that holds this series and no other."""
        try:
            key = (metric_name, scale is Scale.EPISODE, evaluation, labels if labels is None else (*labels.items(),))
            return self._by_arguments[key]
        except (KeyError, TypeError, AttributeError):
            ((track, _),) = self._arrange([series_identity(metric_name, scale, labels, evaluation)])
        self._by_arguments[key] = track
        return track

    def company(self, metric_names: tuple[Any, ...], labels: Any, evaluation: Any) -> Company:
        """The tracks that hold exactly these step series."""
        try:
            key = (metric_names, evaluation, labels if labels is None else (*labels.items(),))
            return self._companies[key]
        except (KeyError, TypeError, AttributeError):
            if not (company := self.mixed_company([(name, labels, evaluation) for name in metric_names])):
                return company
        if len(self._companies) >= _CACHED_COMPANIES:
            self._companies.clear()
        self._companies[key] = company
        return company

    def mixed_company(self, series: Sequence[SeriesArguments]) -> Company:
        """As `company`, for series whose labels may differ."""
        identities = []
        for name, labels, evaluation in series:
            try:
                key = (name, evaluation, labels if labels is None else (*labels.items(),))
                identity = self._identities[key]
            except (KeyError, TypeError, AttributeError):
                identity = series_identity(name, Scale.ENVIRONMENT_STEP, labels, evaluation)
                self._identities[key] = identity
            identities.append(identity)
        return self._arrange(identities)

    def groups(self, company: Company, env_id: Any, numbering: bool) -> list[tuple[Track, list[int], Group]]:
        """Each track's group. A track splits here if the store has its series at different places."""
        found = []
        for track, places in company:
            series, group = track.series, self.group(track, env_id, numbering)
            if track.series is series:
                found.append((track, places, group))
                continue
            place_of = dict(zip(series, places, strict=True))
            for part in dict.fromkeys(map(self.by_identity.__getitem__, series)):
                found.append((part, [place_of[one] for one in part.series], self.group(part, env_id, numbering)))
        return found

    def group(self, track: Track, env_id: Any, numbering: bool) -> Group:
        """`env_id` is what `environment_ids` returned."""
        try:
            key = (len(env_id), env_id[0], env_id[-1])
            group = track.groups[key]
            if group.names is env_id or group.names == env_id:
                return group
        except (KeyError, TypeError):
            pass
        size = len(env_id)
        try:
            slots = np.fromiter(map(track.slots.__getitem__, env_id), np.int64, size)
        except (KeyError, TypeError):
            names = check_environments(env_id)
            self._add(track, list(filterfalse(track.slots.__contains__, names)), numbering)
            slots = np.fromiter(map(track.slots.__getitem__, names), np.int64, size)
        ascending = not np.count_nonzero(slots[1:] <= slots[:-1])
        if not ascending and len(set(env_id)) < size:
            check_environments(env_id)
        first = slots.item(0)
        chosen = slice(first, first + size) if ascending and slots.item(-1) == first + size - 1 else slots
        streams = track.stream[chosen].copy()
        if len(track.groups) >= _CACHED_GROUPS:
            # Subsets that come once, such as the environments whose episodes ended, must not push out the whole.
            del track.groups[min(track.groups, key=_LENGTH)]
        track.groups[key] = group = Group(env_id[:], chosen, streams, streams.tobytes())
        return group

    def latest(self, name: str) -> tuple[int, int, int]:
        """An environment's latest RL step and episode (-1 for none), and its current episode."""
        while self._unlisted:
            track, names = self._unlisted.pop()
            for other in names:
                self._by_environment[other].append(track)
        rl_step = episode = -1
        current = 0
        for track in self._by_environment.get(name, ()):
            slot = track.slots[name]
            if (last := track.cells[0][slot]) != UNSET:
                rl_step, episode = max(rl_step, track.cells[2][slot]), max(episode, last)
                current = max(current, last + (track.identity.scale is Scale.EPISODE))
        return rl_step, episode, current

    def _arrange(self, identities: list[SeriesIdentity]) -> Company:
        """Put new series on tracks together, and part these series from any that they have so far gone with."""
        place_of = dict(zip(identities, count()))
        if len(place_of) < len(identities):
            twice = next(identity for place, identity in enumerate(identities) if place_of[identity] != place)
            raise MetranaValidationError(f"the call names the series {twice.key!r} more than once")
        new = list(filterfalse(self.by_identity.__contains__, identities))
        for identity in new:
            self._limit.admit(identity)
        for start in range(0, len(new), MAX_TRACK_SERIES):
            track = Track(self._names, new[start : start + MAX_TRACK_SERIES])
            self.by_identity.update(dict.fromkeys(track.series, track))
        company = []
        for track in dict.fromkeys(map(self.by_identity.__getitem__, identities)):
            named = list(filter(place_of.__contains__, track.series))
            company.append((self._split(track, named), [place_of[identity] for identity in named]))
        return company

    def _split(self, track: Track, leaving: list[SeriesIdentity]) -> Track:
        if len(leaving) == len(track.series):
            return track
        other = track.split_off(leaving)
        self.by_identity.update(dict.fromkeys(leaving, other))
        self._unlisted.append((other, list(other.slots)))
        self._companies.clear()
        return other

    def _add(self, track: Track, names: list[str], numbering: bool) -> None:
        if not names:
            return
        alike: list[tuple[Standing, list[SeriesIdentity]]] = []
        for identity in track.series:
            standing = self._past.streams(identity, names, numbering)
            if (match := next((series for other, series in alike if other == standing), None)) is None:
                alike.append((standing, [identity]))
            else:
                match.append(identity)
        new = list(filterfalse(self._numbers.__contains__, names))
        start = len(self._names.environments)
        self._names.environments += new
        self._numbers.update(zip(new, count(start)))
        numbers = np.fromiter(map(self._numbers.__getitem__, names), np.int64, len(names))
        for standing, series in alike:
            part = self._split(track, series)
            part.add(names, numbers, standing)
            self._unlisted.append((part, names))
