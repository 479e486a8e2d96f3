"""Answers that are kept while their runs are unchanged, so that asking again costs one small query."""

import os
import pickle
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from metrana.model.errors import MetranaWarning
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql.runs import fields
from metrana.store.databases.expressions import among_ids
from metrana.store.public_tables import run_attributes, runs, writers

# For each client. It holds one search of 200,000 episodes with 30 attributes, beside many small answers. More would
# let two such searches take turns, and would stay in the process's memory.
MOST_BYTES = 160_000_000
_ENTRY_BYTES = 2000  # about what a key and its versions take, so that the number of answers is bounded too

_Answer = TypeVar("_Answer")


class Version(NamedTuple):
    """Whatever is stored in a run, or taken from it, changes one of these in the same transaction."""

    uid: str
    rewinds: int
    name: str
    status: str
    status_at: int
    generation: int  # rises with an import, and with a late batch that went in among another writer's data
    writers: int
    annotated_at: int | None  # tags and notes come with no batch
    batches: int

    @property
    def attempt(self) -> tuple[str, int]:
        """It changes when the run is rewound, or another takes its name."""
        return self.uid, self.rewinds

    def continues(self, earlier: "Version") -> bool:
        """Whether the run is as it was, but for the batches of a training that goes on."""
        is_same_training = (self.attempt, self.name, self.status) == (earlier.attempt, earlier.name, earlier.status)
        return self == earlier or (is_same_training and self.status == "running")


class Entry(NamedTuple):
    versions: Sequence[Any]  # of the data that the answer is for
    answer: Any
    warnings: dict[str, MetranaWarning]
    size: int


class Cache:
    """Answers up to a total size. The least recently used go first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self.size = 0
        self._lock = threading.Lock()
        self._turns: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()

    def turn(self, key: Hashable) -> threading.Lock:
        """Threads that ask the same question take turns, so that only the first works."""
        with self._lock:
            return self._turns.setdefault(key, threading.Lock())

    def take(self, key: Hashable) -> Entry | None:
        with self._lock:
            entry = self.entries.pop(key, None)
            self.size -= entry.size if entry else 0
            return entry

    def put(self, key: Hashable, entry: Entry) -> None:
        if entry.size <= self._most_bytes:
            with self._lock:
                self.entries[key] = entry
                self.size += entry.size
                while self.size > self._most_bytes:
                    self.size -= self.entries.popitem(last=False)[1].size


_caches: weakref.WeakKeyDictionary[sa.Engine, Cache] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_caches.clear)  # another thread may have held one of their locks


def version_of(scope: Scope, run: StoredRun) -> Version:
    return _versions(scope, [run])[0][0]


def _versions(scope: Scope, chosen: Sequence[StoredRun]) -> tuple[list[Version], bool]:
    """Also whether any is a sibling, which other runs' writers change without a trace in its version."""
    c, ids = runs.c, tuple(run.id for run in chosen)

    def read() -> tuple[list[Version], bool]:
        batches = sa.cast(sa.func.coalesce(sa.func.sum(writers.c.sequence), 0), sa.BigInteger)
        counted = [
            sa.select(sa.func.count()).where(writers.c.run_id == c.id),
            sa.select(sa.func.max(run_attributes.c.logged_at)).where(run_attributes.c.run_id == c.id),
            sa.select(batches).where(writers.c.run_id == c.id),
        ]
        plain = c.uid, c.rewinds, c.name, fields(scope.dialect)["sys/status"][1], c.status_at, c.generation
        statement = sa.select(c.id, c.sibling_of, *plain, *(one.scalar_subquery() for one in counted))
        rows = {row[0]: row for row in scope.rows(statement.where(among_ids(c.id, ids)))}
        return [Version(*rows[key][2:]) for key in ids], any(row[1] is not None for row in rows.values())

    return scope.once((Version, ids), read)


def kept(
    scope: Scope,
    chosen: Sequence[StoredRun],
    question: Hashable,
    compute: Callable[[], _Answer],
    still_serves: Callable[[_Answer], bool] | None = None,
) -> _Answer:
    """What `compute` gives, or gave when these runs were as they are now. Its warnings are given again.

    The answer is shared, so it must not be changed. It must be picklable, which is how its size is measured.
    If the runs have only gone on training since, `still_serves` may accept the earlier answer.
    """
    versions, has_sibling = _versions(scope, chosen)
    if has_sibling:
        return compute()
    settings = scope.evaluation, scope.max_series, scope.max_points, scope.sees_one_workspace
    key = question, tuple(run.id for run in chosen), settings
    cache = _caches.setdefault(scope.connection.engine, Cache(MOST_BYTES))
    with cache.turn(key):
        entry = cache.take(key)
        if entry and entry.versions != versions:
            goes_on = all(map(Version.continues, versions, entry.versions))
            entry = entry if goes_on and still_serves and still_serves(entry.answer) else None
        entry = entry or _computed(scope, versions, compute)
        cache.put(key, entry)
    scope.warnings.update(entry.warnings)
    return entry.answer


def _computed(scope: Scope, versions: list[Version], compute: Callable[[], object]) -> Entry:
    earlier = dict(scope.warnings)
    scope.warnings.clear()
    try:
        answer = compute()
    finally:
        given = dict(scope.warnings)
        scope.warnings.clear()
        scope.warnings.update(earlier | given)
    arrays: list[pickle.PickleBuffer] = []  # which are counted where they are, and not copied
    size = len(pickle.dumps(answer, protocol=5, buffer_callback=arrays.append))
    return Entry(versions, answer, given, _ENTRY_BYTES + size + sum(one.raw().nbytes for one in arrays))
