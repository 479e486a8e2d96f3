"""A term of the reward is 0 in every episode that lacks it, so that its mean is that over all episodes."""

import math
import pickle
import tempfile
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import count
from typing import NamedTuple

import numpy as np

from metrana.model.arrays import Ints
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.names import pick
from metrana.store.records.events import Events
from metrana.store.records.new_terms import TERM_PREFIX, NewTerm, NewTerms, no_term_yet_events
from metrana.write.calls.buffer import text_weight
from metrana.write.calls.episode_calls import log_episode_rows
from metrana.write.calls.state import Calls
from metrana.write.calls.streams import RETURN
from metrana.write.calls.validation import CheckedLabels
from metrana.write.episodes.step_block import Result, Results, Source, Total, Totals

_SECS_BETWEEN_LOOKS = 30.0  # each look makes a logging call wait for the store
_BYTES_IN_MEMORY = 1_000_000  # of each agent's list of episodes, beyond which the list moves to a temporary file


class EndedEpisodes(NamedTuple):
    """Where and when some episodes ended."""

    env_ids: tuple[str, ...]
    episode: Ints
    rl_step: Ints
    time: Ints

    def take(self, indexes: Ints) -> "EndedEpisodes":
        return EndedEpisodes(pick(self.env_ids, indexes), *(column[indexes] for column in self[1:]))


class LateTerms:
    """The terms of each of a writer's agents, in training and in evaluation.

    A rare term may come only in another process, or have come before a resume. So it also looks in the store.
    The store itself gives a new term its zeros in the episodes of other writers.
    """

    def __init__(self) -> None:
        self._agents: dict[CheckedLabels, _AgentTerms] = defaultdict(_AgentTerms)  # by all their series' labels
        self._looked_at = -math.inf

    def complete(self, calls: Calls, source: Source, episodes: EndedEpisodes, totals: Totals, results: Results) -> None:
        """Add the missing zeros to the `results` of these episodes, and log those of a new term in the earlier ones."""
        by_agent: dict[CheckedLabels, list[Total]] = defaultdict(list)
        for total in totals:
            by_agent[total.result.labels].append(total)
        for labels, keys in by_agent.items():
            if (returns := results.get(Result(RETURN, labels))) is None:
                continue
            # Where something could not be read, a term that is missing may not have been 0.
            measured = reduce(np.logical_and, (~totals[key][1] for key in keys if key.is_fault), returns[1])
            series_labels = source.identity(RETURN, Scale.EPISODE, labels).labels
            self._add_terms(calls, series_labels, [key.result.name for key in keys if key.is_term])
            terms = self._agents[series_labels]
            for name in terms.names:
                values, known = results.get(Result(name, labels)) or (np.zeros(len(measured)), measured)
                results[Result(name, labels)] = values, known | measured
            if len(chosen := measured.nonzero()[0]):
                terms.remember(whole := episodes if len(chosen) == len(measured) else episodes.take(chosen))
                for event in () if terms.names else no_term_yet_events(series_labels, *whole[:3], calls.now):
                    calls.add([(Events, text_weight(event.text), event)])

    def add_stored_terms(self, calls: Calls, *, only_if_due: bool) -> None:
        if self._agents and not (only_if_due and time.monotonic() < self._looked_at + _SECS_BETWEEN_LOOKS):
            self._looked_at = time.monotonic()
            for identity in calls.past.result_series(TERM_PREFIX):
                # One that this writer has logged, and that is not among the terms, was logged by hand.
                if identity.labels in self._agents and identity not in calls.streams.by_identity:
                    self._add_terms(calls, identity.labels, [identity.metric])

    def _add_terms(self, calls: Calls, labels: CheckedLabels, names: list[str]) -> None:
        terms = self._agents[labels]
        if new := [name for name in names if name not in terms.names]:
            terms.names.update(dict.fromkeys(new))
            if calls.past.shared or calls.past.handed_out:
                calls.add([(NewTerms, text_weight(name), NewTerm(name, labels)) for name in new])
            for earlier in terms.earlier_episodes():
                _log_zeros(calls, tuple(SeriesIdentity(name, Scale.EPISODE, labels) for name in new), earlier)


def _log_zeros(calls: Calls, series: tuple[SeriesIdentity, ...], episodes: EndedEpisodes) -> None:
    column_of = dict(zip(dict.fromkeys(episodes.env_ids), count()))
    columns = np.array([column_of[name] for name in episodes.env_ids])
    log_episode_rows(calls, series, [np.zeros(len(columns))] * len(series), tuple(column_of), columns, *episodes[1:])


class _AgentTerms:
    """One agent's terms, and the episodes that would get a 0 if another term appeared.

    Attributes:
        names: The terms that have been met.
    """

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (it lives as long as the writer)
        weakref.finalize(self, self._file.close).atexit = False

    def remember(self, episodes: EndedEpisodes) -> None:
        pickle.dump((episodes.env_ids, np.array(episodes[1:]).tobytes()), self._file)
        self._file.flush()  # or a forked child would write the same bytes again when it exits

    def earlier_episodes(self) -> Iterator[EndedEpisodes]:
        end = self._file.tell()
        self._file.seek(0)
        try:
            while self._file.tell() < end:
                env_ids, numbers = pickle.load(self._file)
                yield EndedEpisodes(env_ids, *np.frombuffer(numbers, np.int64).reshape(3, -1))
        finally:
            self._file.seek(end)
