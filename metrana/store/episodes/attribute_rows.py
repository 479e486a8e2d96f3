"""Writing the versions of environments' attributes. They may come in any order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from metrana.model.arrays import Floats, Ints, group_starts
from metrana.model.attributes import UNSET
from metrana.store.databases.bulk import as_columns, copy_rows, delete_rows, in_groups, insert_rows, read_rows
from metrana.store.databases.expressions import whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes.value_lists import in_lists, search_listed
from metrana.store.tables import attribute_paths, attribute_versions, environments, replaced_attributes

Path = tuple[str, bool]  # and whether it is for evaluation alone

_KEY = ("environment_id", "path_number", "episode")
_STORED = (*_KEY, "rl_step", "logged_after", "kind", "number", "text")
_PATH_SHIFT = 34
_WIDEN_PATHS = f"""DO UPDATE SET kinds = {attribute_paths.name}.kinds | excluded.kinds, last_episode = CASE
    WHEN excluded.last_episode > {attribute_paths.name}.last_episode THEN excluded.last_episode
    ELSE {attribute_paths.name}.last_episode END"""


class Versions(NamedTuple):
    """Attribute versions, as columns. The last three are a `PackedAttribute`."""

    environment: Ints
    path: Ints
    episode: Ints
    rl_step: Ints  # what a rewind goes by; NONE before the first
    logged_at: Ints  # microseconds; of two for one episode, the later holds
    kind: Ints
    number: Floats
    text: NDArray[np.object_]

    def take(self, selection: Any) -> "Versions":
        return Versions(*(column[selection] for column in self))

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[Any]]) -> "Versions":
        fields = list(zip(*rows, strict=True)) or [()] * len(cls._fields)
        types = (*[np.int64] * 6, np.float64, object)
        return cls._make(np.array(field, dtype=type_) for field, type_ in zip(fields, types, strict=True))


def stored_columns(row: sa.FromClause) -> list[sa.ColumnElement[Any]]:
    """For `Versions.of_rows`, with times as they are stored."""
    return [row.c[name] for name in _STORED]


class AttributeWriter:
    """Remembers the numbers of a run's paths, which never change, and the latest value that it wrote for each."""

    def __init__(self) -> None:
        self._paths: dict[Path, tuple[int, int]] = {}  # the number, and `logged_since`
        self._keys = np.empty(0, dtype=np.int64)  # sorted
        self._latest = np.empty((3, 0), dtype=np.int64)  # the episode, the kind, and the value's bits or hash

    def write(
        self, connection: sa.Connection, run_id: int, paths: Sequence[Path], versions: Versions, if_changed: Any
    ) -> None:
        """`versions` has the ids of environments, and indexes into `paths`. `if_changed` has a flag for each."""
        numbers, since = self._number(connection, run_id, paths, int(versions.logged_at[0]))
        index = versions.path
        versions = versions._replace(path=numbers[index], logged_at=versions.logged_at - since[index])
        order = _in_order(versions)
        versions = versions.take(order)
        if len(self._keys) or if_changed.any():
            versions = versions.take(~(self._repeats(versions) & if_changed[order]))
        if len(versions.kind):
            self._widen(connection, run_id, paths, store_versions(connection, run_id, versions))

    def _number(self, connection: sa.Connection, run_id: int, paths: Sequence[Path], now: int) -> Ints:
        c = attribute_paths.c
        for group in in_groups([path for path, evaluation in paths if (path, evaluation) not in self._paths]):
            stored = sa.select(c.path, c.evaluation, c.number, c.logged_since).filter_by(run_id=run_id)
            for path, evaluation, number, since in read_rows(connection, stored.where(c.path.in_(group))):
                self._paths[path, bool(evaluation)] = number, since
        if new := [path for path in paths if path not in self._paths]:
            used = connection.execute(sa.select(sa.func.count()).where(c.run_id == run_id)).scalar_one()
            self._paths.update((path, (number, now)) for number, path in enumerate(new, used))
            insert_rows(connection, attribute_paths, self._path_rows(run_id, new, np.zeros((2, len(new)), np.int64)))
        return np.array([self._paths[path] for path in paths], dtype=np.int64).T

    def _path_rows(self, run_id: int, paths: Sequence[Path], bounds: Ints) -> dict[str, Any]:
        rows = [(run_id, path[0], int(path[1]), *self._paths[path]) for path in paths]
        columns = as_columns(["run_id", "path", "evaluation", "number", "logged_since"], rows)
        return {**columns, "kinds": bounds[0], "last_episode": bounds[1]}

    def _widen(self, connection: sa.Connection, run_id: int, paths: Sequence[Path], held: Versions) -> None:
        held = held.take(np.argsort(held.path, kind="stable"))
        first, by_number = group_starts(held.path), {self._paths[path][0]: path for path in paths}
        bounds = np.stack([np.bitwise_or.reduceat(1 << held.kind, first), np.maximum.reduceat(held.episode, first)])
        rows = self._path_rows(run_id, [by_number[number] for number in held.path[first].tolist()], bounds)
        insert_rows(connection, attribute_paths, rows, _WIDEN_PATHS)

    def _repeats(self, versions: Versions) -> Any:
        """Which of these sorted versions equal the one before. Only this writer's own count, since another's may yet
        be followed by one that waits in a spool."""
        state = np.stack([versions.episode, versions.kind, versions.number.view(np.int64)])
        with_text = np.flatnonzero(np.not_equal(versions.text, None))  # type: ignore[call-overload]
        state[2, with_text] = list(map(hash, versions.text[with_text]))
        keys = versions.path << _PATH_SHIFT | versions.environment
        first = group_starts(keys)
        last = np.append(first[1:], len(keys)) - 1
        if len(new := np.setdiff1d(keys[first], self._keys, assume_unique=True)):
            at = np.searchsorted(self._keys, new := np.sort(new))
            self._keys, self._latest = np.insert(self._keys, at, new), np.insert(self._latest, at, -1, axis=1)
        at = np.searchsorted(self._keys, keys[first])
        before = np.roll(state, 1, axis=1)
        before[:, first] = self._latest[:, at]
        in_order = before[0, first] <= state[0, first]
        self._latest[:, at] = np.where(before[0, first] <= state[0, last], state[:, last], before[:, first])
        return (before[1:] == state[1:]).all(axis=0) & np.repeat(in_order, last - first + 1)


def store_versions(connection: sa.Connection, run_id: int, versions: Versions) -> Versions:
    """Add sorted versions that have their stored numbers and times. Returns those that hold."""
    if stored := _pop_versions_at_same_episodes(connection, run_id, versions):
        old = Versions.of_rows(stored)
        versions = Versions._make(map(np.concatenate, zip(old, versions, strict=True)))
        versions = versions.take(_in_order(versions))
    holds = np.append(np.any([key[1:] != key[:-1] for key in versions[:3]], axis=0), True)
    if not holds.all():
        insert_rows(connection, replaced_attributes, _as_columns(versions.take(~holds)))
        versions = versions.take(holds)
    copy_rows(connection, attribute_versions, _as_columns(versions))
    if stored:
        gone = set(zip(old.path.tolist(), old.kind.tolist(), strict=True))
        forget_absent_kinds(
            connection, run_id, gone - set(zip(versions.path.tolist(), versions.kind.tolist(), strict=True))
        )
    return versions


def forget_absent_kinds(connection: sa.Connection, run_id: int, doubtful: set[tuple[int, int]]) -> None:
    """Of these (path number, kind), take from their paths those that no version has any more."""
    c = attribute_paths.c
    for number, kind in doubtful:
        row = attribute_versions.alias()
        matching = row.c.environment_id == environments.c.id, row.c.path_number == number, row.c.kind == kind
        statement = sa.select(row.c.kind).select_from(join_in_order(environments, row, *matching))
        if kind != UNSET and not connection.execute(statement.where(environments.c.run_id == run_id).limit(1)).first():
            path = sa.update(attribute_paths).where(c.run_id == run_id, c.number == number)
            connection.execute(path.values(kinds=c.kinds.op("&")(whole(~(1 << kind)))))


def _in_order(versions: Versions) -> Ints:
    streams = versions.environment * (versions.path.max() + 1) + versions.path
    return np.lexsort((versions.logged_at, versions.episode, streams))


def _as_columns(versions: Versions) -> dict[str, Any]:
    number = np.ma.masked_array(versions.number, nan) if (nan := np.isnan(versions.number)).any() else versions.number
    return dict(zip(_STORED, (*versions[:6], number, versions.text.tolist()), strict=True))


def _search_keys(ranges: sa.FromClause) -> sa.Select[Any]:
    run_id, environment_id, low, high = ranges.c
    path, row = attribute_paths.alias(), attribute_versions.alias()
    matching = (
        row.c.environment_id == environment_id,
        row.c.path_number == path.c.number,
        row.c.episode.between(low, high),
    )
    joined = join_in_order(ranges, path, path.c.run_id == run_id, path.c.last_episode >= low)
    return sa.select(*(row.c[name] for name in _KEY)).select_from(join_in_order(joined, row, *matching))


def _pop_versions_at_same_episodes(connection: sa.Connection, run_id: int, versions: Versions) -> list[Any]:
    """Delete and give the stored versions that begin at the same episodes as these."""
    first = group_starts(versions.environment)
    ends = (function.reduceat(versions.episode, first) for function in (np.minimum, np.maximum))
    stored_keys = search_listed(
        connection, _search_keys, np.full(len(first), run_id), versions.environment[first], *ends
    )
    near = set(map(tuple, stored_keys.T.tolist()))
    if not near or not (same := near.intersection(zip(*(key.tolist() for key in versions[:3]), strict=True))):
        return []
    stored: list[Any] = []
    keys = np.array(list(same), dtype=np.int64).T
    for named in in_lists(*keys):
        row = attribute_versions.alias()
        joined = join_in_order(named, row, *(row.c[name] == key for name, key in zip(_KEY, named.c, strict=True)))
        stored += connection.execute(sa.select(*stored_columns(row)).select_from(joined)).all()
    delete_rows(connection, attribute_versions, dict(zip(_KEY, keys, strict=True)))
    return stored
