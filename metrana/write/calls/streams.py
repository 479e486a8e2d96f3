"""Where each stream that a writer logs stands, so that a call can be numbered and checked on the spot.

A stream is one series in one environment.
"""

import contextlib
import sqlite3
from collections.abc import Hashable, Sequence
from itertools import count, filterfalse
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.errors import MetranaValidationError
from metrana.model.series import EVALUATION_LABEL, Scale, SeriesIdentity
from metrana.store.ids import SeriesLimit
from metrana.store.names import pick
from metrana.write.calls.buffer import Buffer
from metrana.write.calls.environments import Environments, Progress, as_slice
from metrana.write.calls.idle_environments import IdleEnvironments
from metrana.write.calls.tracks import Group, StoredPositions, Track
from metrana.write.calls.validation import check_environments, check_labels, series_identity

REWARD, RETURN = "reward", "episode_reward"

MAX_TRACK_SERIES = 64  # more would make wide calls a little quicker, and splitting a track slower
# Each cache trades memory for not looking the same arguments up again.
_CACHED_GROUPS = 16
_CACHED_CALLS = 256
_EPISODE = Scale.EPISODE
_LENGTH = itemgetter(0)  # of a cached group, from its key


class Past(Protocol):
    """What earlier writers left in the run."""

    shared: bool  # whether the run has, or has had, another writer
    handed_out: bool  # whether it may have: this writer's run was pickled, or its process forked
    # Known once `streams` has been called. For training and for evaluation, the environments that earlier writers left
    # in mid-episode, each with its latest episode that has a result (or -1) and its latest that has a step.
    cut_off_episodes: Sequence[dict[str, list[int]]]

    def streams(self, identity: SeriesIdentity, names: list[str], numbering: bool) -> StoredPositions:
        """Where a series stands in environments that are about to be written."""

    def environment(self, name: str) -> list[int]:
        """An environment's latest RL step and episode; -1 for none."""

    def result_series(self, prefix: str) -> list[SeriesIdentity]:
        """The stored series of results whose names begin with this."""

    def before_run_points(self, identities: list[SeriesIdentity]) -> None:
        """Call before the first points of these run-level series."""

    def last_points(self, identities: list[SeriesIdentity]) -> Sequence[tuple[int, float] | None]:
        """Each run-level series' highest step and its value, or None."""


# The tracks that hold a call's series, each with the index of each of its series among the call's.
CallTracks = list[tuple[Track, list[int]]]


class Streams:
    """All the series of steps and of episodes that one writer logs.

    Attributes:
        by_hand: The series named `reward` or `episode_reward` that the user's own calls have numbered.
        by_engine: Those that the episode engine has numbered.
        unnoted: The groups that have moved since `Progress` was brought up to date, by their `id`. Calls are
            frequent and readers of it are few, so a call only leaves its group here.
    """

    def __init__(self, buffer: Buffer, past: Past, limit: SeriesLimit) -> None:
        self.by_identity: dict[SeriesIdentity, Track] = {}
        self.environments = Environments(buffer, self._restore_idle)
        self.by_hand: set[SeriesIdentity] = set()
        self.by_engine: set[SeriesIdentity] = set()
        self.unnoted: dict[int, tuple[Track, Group]] = {}
        self._limit = limit
        self._names = buffer.names
        self._idle: IdleEnvironments | None = None
        self._past = past
        self._single_tracks: dict[Hashable, Track] = {}
        self._call_tracks: dict[Hashable, CallTracks] = {}

    def track(self, metric_name: str, scale: Scale, labels: Any, evaluation: object) -> Track:
        """For a user's call: the track that holds this series and no other."""
        try:
            key = metric_name, scale is _EPISODE, evaluation, type(evaluation), labels is None or (*labels.items(),)
            return self._single_tracks[key]
        except (KeyError, TypeError, AttributeError):
            identity = series_identity(metric_name, scale, labels, evaluation)
        if (track := self._single_tracks.get(identity)) is None:
            ((track, _),) = self._arrange([identity], self.by_hand)
        self._single_tracks[key if _is_text_only(labels) else identity] = track
        return track

    def step_tracks(self, metric_names: tuple[str, ...], labels: Any, evaluation: object) -> CallTracks:
        """For a user's call: the tracks that hold exactly these series of steps."""
        try:
            key = metric_names, evaluation, type(evaluation), labels is None or (*labels.items(),)
            return self._call_tracks[key]
        except (KeyError, TypeError, AttributeError):
            checked_key = metric_names, check_labels(labels, evaluation)
        if (tracks := self._call_tracks.get(checked_key)) is None:
            identities = [series_identity(name, Scale.ENVIRONMENT_STEP, labels, evaluation) for name in metric_names]
            tracks = self._arrange(identities, self.by_hand)
        return self._remember(key if _is_text_only(labels) else checked_key, tracks)

    def engine_tracks(self, identities: tuple[SeriesIdentity, ...]) -> CallTracks:
        """For the episode engine: the tracks that hold exactly these series, which have been checked."""
        return self._call_tracks.get(identities) or self._remember(
            identities, self._arrange(identities, self.by_engine)
        )

    def groups(
        self, tracks: CallTracks, env_ids: Sequence[str], numbering: bool
    ) -> list[tuple[Track, list[int], Group]]:
        """Each track's group. A track splits here if the store has its series at different places."""
        groups = []
        for track, indexes in tracks:
            series, group = track.series, self.group(track, env_ids, numbering)
            if track.series is series:
                groups.append((track, indexes, group))
                continue
            index_of = dict(zip(series, indexes, strict=True))
            for part in dict.fromkeys(map(self.by_identity.__getitem__, series)):
                groups.append((part, [index_of[one] for one in part.series], self.group(part, env_ids, numbering)))
        return groups

    def group(self, track: Track, env_ids: Sequence[str], numbering: bool) -> Group:
        """For a call that is about to move these streams. `env_ids` is what `environment_ids` returned."""
        try:
            group = track.groups[len(env_ids), env_ids[0], env_ids[-1]]
            is_known = group.names is env_ids or group.names == env_ids
        except (KeyError, TypeError):
            is_known = False
        if not is_known:
            group = self._new_group(track, env_ids, numbering)
        self.unnoted[id(group)] = track, group
        return group

    def progress(self, evaluation: bool) -> Progress:
        """How far each environment has got, with all that this writer has logged. Not for the middle of a call."""
        while self.unnoted:
            track, group = self.unnoted.popitem()[1]
            track.note_progress(group)
        return self.environments.progress(evaluation)

    def latest(self, env_ids: Sequence[str]) -> Ints:
        """Three rows, over training and evaluation: the latest RL step, episode of a step, and episode of a result."""
        numbers = self.environments.look_up(env_ids)
        latest = np.full((3, len(numbers)), -1)
        for evaluation in self.environments.kinds:
            if len((progress := self.progress(evaluation)).rl_step):
                rows = progress.rl_step, progress.step_episode, progress.result_episode
                np.maximum(latest, [row[numbers] for row in rows], out=latest, where=numbers >= 0)
        return latest

    def positions(self, identity: SeriesIdentity) -> list[list[int]]:
        """A series' furthest positions, as episode, env step and RL step, of those that this writer has met."""
        return track.positions() if (track := self.by_identity.get(identity)) else []

    def evict_idle(self, rl_step: int) -> None:
        """Move the environments that are no longer logged out of memory. Not for the middle of a call."""
        self.progress(False)
        if len(numbers := self.environments.take_idle(rl_step)):
            with contextlib.suppress(sqlite3.Error):  # with no room for a temporary file, they stay in memory
                self._idle = self._idle or IdleEnvironments(self.environments, self._names, self.by_identity)
                self._idle.save(numbers)
                self.environments.forget(numbers)

    def _restore_idle(self, env_ids: Sequence[str]) -> None:
        if self._idle is not None and (saved := self._idle.find(env_ids)):
            self.environments.add(list(saved))
            self._idle.restore(saved)

    def _new_group(self, track: Track, env_ids: Sequence[str], numbering: bool) -> Group:
        env_ids, numbers = self.environments.checked(env_ids)
        names = env_ids[:]
        if np.count_nonzero(numbers[1:] <= numbers[:-1]) and len(set(names)) < len(names):
            check_environments(names)
        track.progress.make_room(len(self._names.environments))
        slots = track.slots_of(numbers)
        if np.count_nonzero(slots) < len(slots):
            self._add(track, numbers[slots == 0], numbering)
            slots = track.slots_of(numbers)
        if len(track.groups) >= _CACHED_GROUPS:
            # Subsets that come once, such as the environments whose episodes ended, must not push out the whole.
            self._forget(track, min(track.groups, key=_LENGTH))
        streams = numbers | track.code
        group = Group(names, numbers, as_slice(slots), streams, streams.tobytes())
        if (key := (len(names), names[0], names[-1])) in track.groups:
            self._forget(track, key)
        track.groups[key] = group
        return group

    def _forget(self, track: Track, key: tuple[int, str, str]) -> None:
        if self.unnoted.pop(id(group := track.groups.pop(key)), None):
            track.note_progress(group)

    def _remember(self, key: Hashable, tracks: CallTracks) -> CallTracks:
        if len(self._call_tracks) >= _CACHED_CALLS:
            self._call_tracks.clear()
        self._call_tracks[key] = tracks
        return tracks

    def _arrange(self, identities: Sequence[SeriesIdentity], numbered_by: set[SeriesIdentity]) -> CallTracks:
        """Put new series on tracks together, and split these series from any others that share a track with them."""
        index_of = dict(zip(identities, count()))
        if len(index_of) < len(identities):
            twice = next(identity for index, identity in enumerate(identities) if index_of[identity] != index)
            raise MetranaValidationError(f"the call names the series {twice.key!r} more than once")
        new = list(filterfalse(self.by_identity.__contains__, identities))
        for identity in new:
            self._limit.admit(identity)
        for evaluation in (False, True):
            alike = [identity for identity in new if is_evaluation(identity) is evaluation]
            for start in range(0, len(alike), MAX_TRACK_SERIES):
                progress = self.environments.progress(evaluation)
                track = Track(self._names, alike[start : start + MAX_TRACK_SERIES], progress)
                self.by_identity.update(dict.fromkeys(track.series, track))
        numbered_by.update(identity for identity in identities if identity[:2] in _DEFINING_SERIES)
        tracks = []
        for track in dict.fromkeys(map(self.by_identity.__getitem__, identities)):
            named = list(filter(index_of.__contains__, track.series))
            tracks.append((self._split(track, named), [index_of[identity] for identity in named]))
        return tracks

    def _split(self, track: Track, leaving: list[SeriesIdentity]) -> Track:
        if len(leaving) == len(track.series):
            return track
        other = track.split_off(leaving)
        self.by_identity.update(dict.fromkeys(leaving, other))
        self._call_tracks.clear()
        return other

    def _add(self, track: Track, numbers: Ints, numbering: bool) -> None:
        names = list(pick(self._names.environments, numbers))
        alike: list[tuple[StoredPositions, list[SeriesIdentity]]] = []
        for identity in track.series:
            stored = self._past.streams(identity, names, numbering)
            if (match := next((series for other, series in alike if other == stored), None)) is None:
                alike.append((stored, [identity]))
            else:
                match.append(identity)
        for stored, series in alike:
            self._split(track, series).add(names, numbers, stored)


# An episode that has one of these is taken, while any other series only adds to an episode.
_DEFINING_SERIES = ((REWARD, Scale.ENVIRONMENT_STEP), (RETURN, Scale.EPISODE))


def _is_text_only(labels: Any) -> bool:
    """Only such labels can key a cache as they are, since Python holds 1, 1.0 and True to be equal."""
    return labels is None or all(type(value) is str for value in labels.values())


def is_evaluation(identity: SeriesIdentity) -> bool:
    return (EVALUATION_LABEL, "true") in identity.labels
