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
from metrana.write.calls.series_groups import CallEnvironments, SeriesGroup, StoredPositions
from metrana.write.calls.validation import check_environments, check_labels, series_identity

REWARD, RETURN = "reward", "episode_reward"

MAX_GROUP_SERIES = 64  # more would make wide calls a little quicker, and splitting a group slower
# Each cache trades memory for not looking the same arguments up again.
_CACHED_ENVIRONMENT_LISTS = 16
_CACHED_CALLS = 256
_EPISODE = Scale.EPISODE
_LENGTH = itemgetter(0)  # of a cached `CallEnvironments`, from its key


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


# The series groups that hold a call's series, each with the index of each of its series among the call's.
CallGroups = list[tuple[SeriesGroup, list[int]]]


class Streams:
    """All the series of steps and of episodes that one writer logs.

    Attributes:
        by_hand: The series named `reward` or `episode_reward` that the user's own calls have numbered.
        by_engine: Those that the episode engine has numbered.
        unnoted: The `CallEnvironments` that have advanced since `Progress` was brought up to date, by their `id`.
            Calls are frequent and readers of `Progress` are few, so a call only leaves a note here.
    """

    def __init__(self, buffer: Buffer, past: Past, limit: SeriesLimit) -> None:
        self.by_identity: dict[SeriesIdentity, SeriesGroup] = {}
        self.environments = Environments(buffer, self._restore_idle)
        self.by_hand: set[SeriesIdentity] = set()
        self.by_engine: set[SeriesIdentity] = set()
        self.unnoted: dict[int, tuple[SeriesGroup, CallEnvironments]] = {}
        self._limit = limit
        self._names = buffer.names
        self._idle: IdleEnvironments | None = None
        self._past = past
        self._single_series: dict[Hashable, SeriesGroup] = {}
        self._call_groups: dict[Hashable, CallGroups] = {}

    def single_series(self, metric_name: str, scale: Scale, labels: Any, evaluation: object) -> SeriesGroup:
        """For a user's call: the series group that holds this series and no other."""
        try:
            key = metric_name, scale is _EPISODE, evaluation, type(evaluation), labels is None or (*labels.items(),)
            return self._single_series[key]
        except (KeyError, TypeError, AttributeError):
            identity = series_identity(metric_name, scale, labels, evaluation)
        if (series_group := self._single_series.get(identity)) is None:
            ((series_group, _),) = self._arrange([identity], self.by_hand)
        self._single_series[key if _is_text_only(labels) else identity] = series_group
        return series_group

    def groups_of_steps(self, metric_names: tuple[str, ...], labels: Any, evaluation: object) -> CallGroups:
        """For a user's call: the series groups that hold exactly these series of steps."""
        try:
            key = metric_names, evaluation, type(evaluation), labels is None or (*labels.items(),)
            return self._call_groups[key]
        except (KeyError, TypeError, AttributeError):
            checked_key = metric_names, check_labels(labels, evaluation)
        if (series_groups := self._call_groups.get(checked_key)) is None:
            identities = [series_identity(name, Scale.ENVIRONMENT_STEP, labels, evaluation) for name in metric_names]
            series_groups = self._arrange(identities, self.by_hand)
        return self._remember(key if _is_text_only(labels) else checked_key, series_groups)

    def groups_for_engine(self, identities: tuple[SeriesIdentity, ...]) -> CallGroups:
        """For the episode engine: the series groups that hold exactly these series, which have been checked."""
        return self._call_groups.get(identities) or self._remember(
            identities, self._arrange(identities, self.by_engine)
        )

    def with_environments(
        self, series_groups: CallGroups, env_ids: Sequence[str], numbering: bool
    ) -> list[tuple[SeriesGroup, list[int], CallEnvironments]]:
        """`environments_in` for each group. A group splits here if the store has its series at different positions."""
        located = []
        for series_group, indexes in series_groups:
            series, envs = series_group.series, self.environments_in(series_group, env_ids, numbering)
            if series_group.series is series:
                located.append((series_group, indexes, envs))
                continue
            index_of = dict(zip(series, indexes, strict=True))
            for part in dict.fromkeys(map(self.by_identity.__getitem__, series)):
                located.append(
                    (part, [index_of[one] for one in part.series], self.environments_in(part, env_ids, numbering))
                )
        return located

    def environments_in(self, series_group: SeriesGroup, env_ids: Sequence[str], numbering: bool) -> CallEnvironments:
        """For a call that is about to advance these streams.

        `env_ids` is what `environment_ids` returned. `numbering` says that the call counts on from their positions.
        """
        try:
            envs = series_group.cached_envs[len(env_ids), env_ids[0], env_ids[-1]]
            is_known = envs.names is env_ids or envs.names == env_ids
        except (KeyError, TypeError):
            is_known = False
        if not is_known:
            envs = self._new_environments(series_group, env_ids, numbering)
        self.unnoted[id(envs)] = series_group, envs
        return envs

    def progress(self, evaluation: bool) -> Progress:
        """How far each environment has got, with all that this writer has logged. Not for the middle of a call."""
        while self.unnoted:
            series_group, envs = self.unnoted.popitem()[1]
            series_group.note_progress(envs)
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
        return series_group.positions() if (series_group := self.by_identity.get(identity)) else []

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

    def _new_environments(self, series_group: SeriesGroup, env_ids: Sequence[str], numbering: bool) -> CallEnvironments:
        env_ids, numbers = self.environments.checked(env_ids)
        names = env_ids[:]
        if np.count_nonzero(numbers[1:] <= numbers[:-1]) and len(set(names)) < len(names):
            check_environments(names)
        series_group.progress.make_room(len(self._names.environments))
        slots = series_group.slots_of(numbers)
        if np.count_nonzero(slots) < len(slots):
            self._add(series_group, numbers[slots == 0], numbering)
            slots = series_group.slots_of(numbers)
        if len(series_group.cached_envs) >= _CACHED_ENVIRONMENT_LISTS:
            # Subsets that come once, such as the environments whose episodes ended, must not push out the whole.
            self._forget(series_group, min(series_group.cached_envs, key=_LENGTH))
        streams = numbers | series_group.code
        envs = CallEnvironments(names, numbers, as_slice(slots), streams, streams.tobytes())
        if (key := (len(names), names[0], names[-1])) in series_group.cached_envs:
            self._forget(series_group, key)
        series_group.cached_envs[key] = envs
        return envs

    def _forget(self, series_group: SeriesGroup, key: tuple[int, str, str]) -> None:
        if self.unnoted.pop(id(envs := series_group.cached_envs.pop(key)), None):
            series_group.note_progress(envs)

    def _remember(self, key: Hashable, series_groups: CallGroups) -> CallGroups:
        if len(self._call_groups) >= _CACHED_CALLS:
            self._call_groups.clear()
        self._call_groups[key] = series_groups
        return series_groups

    def _arrange(self, identities: Sequence[SeriesIdentity], numbered_by: set[SeriesIdentity]) -> CallGroups:
        """Group the new series together, and split these series from any others that share a group with them."""
        index_of = dict(zip(identities, count()))
        if len(index_of) < len(identities):
            twice = next(identity for index, identity in enumerate(identities) if index_of[identity] != index)
            raise MetranaValidationError(f"the call names the series {twice.key!r} more than once")
        new = list(filterfalse(self.by_identity.__contains__, identities))
        for identity in new:
            self._limit.admit(identity)
        for evaluation in (False, True):
            alike = [identity for identity in new if is_evaluation(identity) is evaluation]
            for start in range(0, len(alike), MAX_GROUP_SERIES):
                progress = self.environments.progress(evaluation)
                series_group = SeriesGroup(self._names, alike[start : start + MAX_GROUP_SERIES], progress)
                self.by_identity.update(dict.fromkeys(series_group.series, series_group))
        numbered_by.update(identity for identity in identities if identity[:2] in _DEFINING_SERIES)
        series_groups = []
        for series_group in dict.fromkeys(map(self.by_identity.__getitem__, identities)):
            named = list(filter(index_of.__contains__, series_group.series))
            series_groups.append((self._split(series_group, named), [index_of[identity] for identity in named]))
        return series_groups

    def _split(self, series_group: SeriesGroup, leaving: list[SeriesIdentity]) -> SeriesGroup:
        if len(leaving) == len(series_group.series):
            return series_group
        other = series_group.split_off(leaving)
        self.by_identity.update(dict.fromkeys(leaving, other))
        self._call_groups.clear()
        return other

    def _add(self, series_group: SeriesGroup, numbers: Ints, numbering: bool) -> None:
        names = list(pick(self._names.environments, numbers))
        alike: list[tuple[StoredPositions, list[SeriesIdentity]]] = []
        for identity in series_group.series:
            stored = self._past.streams(identity, names, numbering)
            if (match := next((series for other, series in alike if other == stored), None)) is None:
                alike.append((stored, [identity]))
            else:
                match.append(identity)
        for stored, series in alike:
            self._split(series_group, series).add(names, numbers, stored)


# The engine gives no episode a number at which the user has logged one of these. Other series only add to an episode.
_DEFINING_SERIES = ((REWARD, Scale.ENVIRONMENT_STEP), (RETURN, Scale.EPISODE))


def _is_text_only(labels: Any) -> bool:
    """Only such labels can key a cache as they are, since Python holds 1, 1.0 and True to be equal."""
    return labels is None or all(type(value) is str for value in labels.values())


def is_evaluation(identity: SeriesIdentity) -> bool:
    return (EVALUATION_LABEL, "true") in identity.labels
