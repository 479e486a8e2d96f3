"""A term that is new to a run is 0 in the episodes that earlier writers stored with terms.

The store adds those zeros, since a writer may be offline, and the episodes may be millions.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints
from metrana.model.series import Scale, SeriesIdentity
from metrana.store import tables
from metrana.store.databases.bulk import in_batches, read_rows
from metrana.store.episodes.result_search import ResultColumn, ResultSearch, series_with_places
from metrana.store.records.contexts import WriteContext, next_generation
from metrana.store.records.episode_points import EpisodePoints, ResultBlock
from metrana.store.records.events import NO_TERM_YET, Event
from metrana.store.records.kind import Rows

TERM_PREFIX = "terms/"

_EPISODES_PER_WRITE = 50_000  # more would take fewer statements, and more memory
_EPISODES_PER_EVENT = 250  # so that the longest ids fit an event's text

_Labels = tuple[tuple[str, str], ...]
_Episode = tuple[str, int, int, int]  # its environment, its number, and the RL step and the time of its end


class NewTerm(NamedTuple):
    """A term that a writer has met for the first time."""

    metric: str
    label_pairs: _Labels

    @property
    def identity(self) -> SeriesIdentity:
        return SeriesIdentity(self.metric, Scale.EPISODE, self.label_pairs)


class NewTerms(Rows[NewTerm]):
    """Written before the batch's results, so a term that has a point by then is not new to the run."""

    name = "new_terms"

    @staticmethod
    def row(metric: str, labels: Sequence[Sequence[str]]) -> NewTerm:
        return NewTerm(metric, tuple((key, value) for key, value in labels))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        c = tables.series.c
        statement = series_with_places(c.id, c.metric, c.labels).where(
            c.run_id == context.run_id, c.scale == Scale.EPISODE.value
        )
        stored = {
            SeriesIdentity.from_row(metric, Scale.EPISODE.value, labels): (series_id, ResultColumn(sheet_id, slot))
            for series_id, metric, labels, sheet_id, slot in read_rows(connection, statement)
            if sheet_id is not None
        }
        by_labels = defaultdict(list)
        for term in dict.fromkeys(self.rows):
            if term.identity not in stored:
                by_labels[term.label_pairs].append(term.identity)
        for labels, new in by_labels.items():
            if returns := stored.get(SeriesIdentity("episode_reward", Scale.EPISODE, labels)):
                terms = [stored[one] for one in stored if one.labels == labels and one.metric.startswith(TERM_PREFIX)]
                for episodes in _with_terms(connection, dict([returns]), dict(terms)):
                    _write_zeros(connection, context, new, episodes)
                for episodes in _with_no_term_yet(connection, context.run_id, labels):
                    _write_zeros(connection, context, new, episodes)
                next_generation(connection, context.run_id)  # the environments may be another live writer's


def no_term_yet_events(
    labels: _Labels, env_ids: Sequence[str], episodes: Ints, rl_steps: Ints, now: Callable[[], int]
) -> Iterator[Event]:
    """For episodes that could have had terms, and ended before any came. No result shows that of them."""
    for rl_step in np.unique(rl_steps).tolist():
        alike = np.flatnonzero(rl_steps == rl_step).tolist()
        for start in range(0, len(alike), _EPISODES_PER_EVENT):
            listed = [(env_ids[at], int(episodes[at])) for at in alike[start : start + _EPISODES_PER_EVENT]]
            text = json.dumps([labels, listed], ensure_ascii=False, separators=(",", ":"))
            yield Event(rl_step, NO_TERM_YET, text=text, logged_at=now())


def _with_terms(
    connection: sa.Connection, returns: dict[int, ResultColumn], terms: dict[int, ResultColumn]
) -> Iterator[Sequence[Sequence[Any]]]:
    if terms:
        ended, term, environments = ResultSearch.of(returns), ResultSearch.of(terms), tables.environments
        its_terms = term.select(term.c.environment_id == ended.c.environment_id, term.c.episode == ended.c.episode)
        name = sa.select(environments.c.name).where(environments.c.id == ended.c.environment_id).scalar_subquery()
        statement = ended.select(its_terms.add_columns(term.c.episode).exists())
        columns = name, ended.c.episode, ended.c.rl_step, ended.c.timestamp
        yield from in_batches(connection, statement.add_columns(*columns), _EPISODES_PER_WRITE)


def _with_no_term_yet(connection: sa.Connection, run_id: int, labels: _Labels) -> Iterator[list[_Episode]]:
    c = tables.events.c
    statement = sa.select(c.text, c.rl_step, c.logged_at).filter_by(run_id=run_id, kind=NO_TERM_YET)
    for events in in_batches(connection, statement, _EPISODES_PER_WRITE // _EPISODES_PER_EVENT):
        episodes = []
        for text, rl_step, logged_at in events:
            of_labels, listed = json.loads(text)
            if tuple(map(tuple, of_labels)) == labels:
                episodes += [(name, number, rl_step, logged_at // 1000) for name, number in listed]
        if episodes:
            yield episodes


def _write_zeros(
    connection: sa.Connection, context: WriteContext, series: list[SeriesIdentity], episodes: Sequence[Sequence[Any]]
) -> None:
    names, *place = zip(*episodes, strict=True)
    index_of, zeros = dict(zip(dict.fromkeys(names), count())), np.zeros(len(names), np.int64)
    columns = np.array([list(map(index_of.__getitem__, names)), *place, zeros, zeros], np.int64)
    block = ResultBlock._make((tuple(series), *columns, np.zeros((len(series), len(names)))))
    EpisodePoints(list(index_of), [block]).write(connection, context)
