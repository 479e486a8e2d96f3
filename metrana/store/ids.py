"""A run's series, environments and streams in the store: from names to ids, and each stream's latest position."""

from collections.abc import Sequence
from itertools import compress, count, filterfalse, repeat
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, distinct
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_SERIES_PER_RUN
from metrana.model.series import SeriesIdentity
from metrana.store.databases.bulk import as_columns, in_groups, insert_rows, read_rows, replacing
from metrana.store.databases.engine import database_of
from metrana.store.databases.expressions import among_ids
from metrana.store.names import NamedPoints
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT, Points
from metrana.store.tables import NO_EPISODE, descriptions, environments, series, streams

UNSET = -(2**62)  # the episode of a stream that has no point

_NOWHERE = np.array([[UNSET], [0], [0]])
_NO_ID = 2**62
# From this many streams in a batch, looking for a pattern in how they moved is quicker than writing each one's row.
_MANY_STREAMS = 1000
_FEW_VALUES = 32  # each distinct value costs a statement, so beyond this one statement that recomputes all is quicker
_FEW_ENVIRONMENTS = 900  # that one statement can name on any SQLite
# Remembering more environments that came after the start costs memory; remembering fewer costs look-ups by name.
_MAX_LATE_ENVIRONMENTS = 10_000
_POSITION_COLUMNS = ("last_episode", "last_env_step", "last_rl_step")

Episodic = bool | Sequence[bool] | None


class SeriesRow(NamedTuple):
    id: int
    episodic: bool


class RunIds:
    """Remembers what it has read and written. Discard it after a rollback, or when the run's generation changes.

    An id of 0 stands for a series or an environment that the store lacks.
    """

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.series: dict[SeriesIdentity, SeriesRow] = {}
        self._environments: dict[str, int] = {}
        self.first_new_environment = _NO_ID  # the lowest id that it has created in this batch
        # Every environment with an id up to this is known. None once some have been forgotten.
        self._read_up_to: int | None = 0
        self._first_rl_step: int | None = None  # the highest of the first points that it wrote
        self._late_environments = 0  # created after that RL step, and still remembered
        self._forget_streams()

    @property
    def remembers_too_much(self) -> bool:
        """Whether new environments keep coming, as a language model's prompts do, so that memory would only grow."""
        return self._late_environments > _MAX_LATE_ENVIRONMENTS

    def forget_environments(self) -> None:
        """Those that come again are then read from the store."""
        self._environments, self._read_up_to, self._late_environments = {}, None, 0
        self._forget_streams()

    def _forget_streams(self) -> None:
        self._codes = np.array([np.iinfo(np.int64).max])  # sorted; the last stands for none, so a search never misses
        self._positions = np.zeros((3, 1), dtype=np.int64)

    def begin_batch(self) -> None:
        self.first_new_environment = _NO_ID

    def series_ids(
        self, connection: sa.Connection, identities: Sequence[SeriesIdentity], episodic: Episodic = None
    ) -> Ints:
        """Given `episodic`, for all or for each, it creates those that are missing."""
        self._find_series(connection, identities)
        if episodic is not None:
            flags = zip(identities, repeat(episodic) if isinstance(episodic, bool) else episodic, strict=False)
            if new := {identity: flag for identity, flag in flags if identity not in self.series}:
                self._add_series(connection, new)
        return np.array([self.series.get(identity, (0,))[0] for identity in identities], dtype=np.int64)

    def environment_ids(self, connection: sa.Connection, names: Sequence[str], *, create: bool = False) -> Ints:
        known = self._environments
        ids = np.fromiter(map(known.get, names, repeat(0)), np.int64, len(names))
        if ids.all():
            return ids
        new = self._find_environments(connection, list(dict.fromkeys(compress(names, (ids == 0).tolist()))))
        if create and new:
            insert_rows(connection, environments, {"run_id": [self.run_id] * len(new), "name": new})
            self._learn_new_environments(connection, new)
            self._late_environments += len(new)
        return np.fromiter(map(known.get, names, repeat(0)), np.int64, len(names))

    def coded(self, connection: sa.Connection, named: NamedPoints, episodic: Episodic = None) -> Points:
        """The points, with codes made of the store's ids. Given `episodic`, it creates what is missing."""
        codes = named.points.stream
        series_ids = self.series_ids(connection, named.series, episodic)[codes >> SERIES_SHIFT]
        environment_ids = self.environment_ids(connection, named.environments, create=episodic is not None)
        return named.points._replace(stream=series_ids << SERIES_SHIFT | environment_ids[codes & ENVIRONMENT_MASK])

    def positions(self, connection: sa.Connection, codes: Ints) -> Ints:
        """Each stream's highest episode, env step and RL step, as three rows; (UNSET, 0, 0) if it has no point."""
        at = np.searchsorted(self._codes, codes)
        if len(unknown := codes[self._codes[at] != codes]):
            self._read_positions(connection, unknown)
            at = np.searchsorted(self._codes, codes)
        return self._positions[:, at]

    def move(self, connection: sa.Connection, codes: Ints, positions: Ints) -> None:
        """Store these distinct streams' new highest positions, and their environments'."""
        before = self._remember(codes, positions)
        if self._late_environments and len(codes):
            self._count_as_early(int(positions[2].max()))
        environment_ids = codes & ENVIRONMENT_MASK
        order = np.flatnonzero(~_advance_together(connection, codes, before, positions))
        order = order[environment_ids[order].argsort(kind="stable")]  # the key's order, so each page is visited once
        rows = {"environment_id": environment_ids[order], "series_id": codes[order] >> SERIES_SHIFT}
        rows.update(zip(_POSITION_COLUMNS, positions[:, order], strict=True))
        insert_rows(connection, streams, rows, replacing(*_POSITION_COLUMNS))
        if len(codes) < _MANY_STREAMS or (positions[2] < before[2]).any():
            refresh_environments(connection, _among("id", environment_ids))
            return
        for column, row in (("latest_episode", 0), ("latest_rl_step", 2)):
            changed = ((positions[row] != before[row]) | (before[0] == UNSET)) & (positions[row] != NO_EPISODE)
            _raise_latest(connection, column, environment_ids[changed], positions[row, changed])

    def _count_as_early(self, rl_step: int) -> None:
        """A large vector of environments takes several batches to create, all within its first RL step."""
        if self._first_rl_step is None:
            self._first_rl_step = rl_step
        if rl_step <= self._first_rl_step:
            self._late_environments = 0

    def _find_series(self, connection: sa.Connection, identities: Sequence[SeriesIdentity]) -> None:
        wanted = {identity.digest: identity for identity in identities if identity not in self.series}
        for group in in_groups(list(wanted)):
            columns = sa.select(series.c.digest, series.c.id, sa.cast(series.c.episodic, sa.Integer))
            statement = columns.where(series.c.run_id == self.run_id, series.c.digest.in_(group))
            for digest, series_id, episodic in read_rows(connection, statement):
                self.series[wanted[digest]] = SeriesRow(series_id, bool(episodic))

    def _add_series(self, connection: sa.Connection, new: dict[SeriesIdentity, bool]) -> None:
        of_run = sa.select(descriptions.c.metric, descriptions.c.description).filter_by(run_id=self.run_id)
        described = dict(read_rows(connection, of_run))
        names = ["run_id", "digest", "metric", "scale", "labels", "description", "episodic", "has_huge", "rl_span"]
        rows = [
            (self.run_id, s.digest, s.metric, s.scale.value, s.labels_json, described.get(s.metric), episodic, False, 0)
            for s, episodic in new.items()
        ]
        insert_rows(connection, series, as_columns(names, rows))
        self._find_series(connection, list(new))

    def _find_environments(self, connection: sa.Connection, names: list[str]) -> list[str]:
        """Returns those that the store lacks."""
        columns = sa.select(environments.c.name, environments.c.id).where(environments.c.run_id == self.run_id)
        if len(names) <= _FEW_ENVIRONMENTS:
            self._environments.update(read_rows(connection, columns.where(environments.c.name.in_(names))))
        elif self._read_up_to is None:
            listed = database_of(connection).dialect.texts(names)
            self._environments.update(read_rows(connection, columns.where(environments.c.name.in_(listed))))
        else:  # reading all the new ones is quicker than naming these
            rows = dict(read_rows(connection, columns.where(environments.c.id > self._read_up_to)))
            self._environments.update(rows)
            self._read_up_to = max(rows.values(), default=self._read_up_to)
        return list(filterfalse(self._environments.__contains__, names))

    def _learn_new_environments(self, connection: sa.Connection, names: list[str]) -> None:
        """Ids rise in the order of insertion, and mostly without a gap, which saves reading them all back."""
        c = environments.c
        ends = sa.select(c.name, c.id).where(c.run_id == self.run_id, c.name.in_([names[0], names[-1]]))
        ids = dict(read_rows(connection, ends))
        first = ids[names[0]]
        self.first_new_environment = min(self.first_new_environment, first)
        if ids[names[-1]] - first == len(names) - 1:
            self._environments.update(zip(names, count(first)))
        else:
            self._find_environments(connection, names)

    def _read_positions(self, connection: sa.Connection, codes: Ints) -> None:
        codes = distinct(codes)
        positions = _NOWHERE.repeat(len(codes), axis=1)
        if not len(stored := codes[(codes & ENVIRONMENT_MASK > 0) & (codes >> SERIES_SHIFT > 0)]):
            self._remember(codes, positions)
            return
        statement = sa.select(streams).where(
            sa.text(_among("environment_id", stored & ENVIRONMENT_MASK)),
            among_ids(streams.c.series_id, distinct(stored >> SERIES_SHIFT).tolist()),
        )
        rows = np.array(read_rows(connection, statement), dtype=np.int64).reshape(-1, 5).T
        _, wanted, stored_at = np.intersect1d(codes, rows[1] << SERIES_SHIFT | rows[0], True, return_indices=True)
        positions[:, wanted] = rows[2:, stored_at]
        self._remember(codes, positions)

    def _remember(self, codes: Ints, positions: Ints) -> Ints:
        """Returns the positions that were known before."""
        at = np.searchsorted(self._codes, codes)
        if len(new := np.sort(codes[self._codes[at] != codes])):
            at = np.searchsorted(self._codes, new)
            self._codes, self._positions = (
                np.insert(self._codes, at, new),
                np.insert(self._positions, at, _NOWHERE, axis=1),
            )
            at = np.searchsorted(self._codes, codes)
        before, self._positions[:, at] = self._positions[:, at], positions
        return before


def ids_in_run(table: sa.Table, run_id: int) -> sa.Select[Any]:
    """The ids of a run's series or environments."""
    return sa.select(table.c.id).where(table.c.run_id == run_id)


def series_digests(connection: sa.Connection, run_id: int) -> list[str]:
    return [digest for (digest,) in read_rows(connection, sa.select(series.c.digest).where(series.c.run_id == run_id))]


class SeriesLimit:
    """Counts the series of a run: those that it had, and those that one writer adds."""

    def __init__(self) -> None:
        self.digests: set[str] = set()

    def admit(self, identity: SeriesIdentity) -> None:
        digest = identity.digest
        if len(self.digests) >= MAX_SERIES_PER_RUN and digest not in self.digests:
            raise MetranaValidationError(
                f"the metric name and labels make a new series, {identity.key!r}, but a run holds at most "
                f"{MAX_SERIES_PER_RUN:,}. Does a name or a label contain a step or an episode?"
            )
        self.digests.add(digest)


def _among(column: str, ids: Ints) -> str:
    """As text, like the statements that every batch needs: building them would cost more than running them."""
    ids = distinct(ids)
    if ids[-1] - ids[0] < len(ids):  # a writer's environments are mostly made together
        return f"{column} BETWEEN {ids[0]} AND {ids[-1]}"
    return f"{column} IN ({','.join(map(str, ids.tolist()))})"


def _advance_together(connection: sa.Connection, codes: Ints, before: Ints, positions: Ints) -> Any:
    """Most of a batch's streams have gone equally far, and one statement moves those. Returns which they were."""
    if len(codes) >= _MANY_STREAMS:
        gone = positions - before
        usual = gone[:, np.argpartition(gone[1], len(codes) // 2)[len(codes) // 2]]
        alike = (gone == usual[:, None]).all(axis=0) & (before[0] != UNSET)
        series_ids, ids = distinct(codes[alike] >> SERIES_SHIFT), distinct(codes[alike] & ENVIRONMENT_MASK)
        if len(series_ids) * len(ids) == np.count_nonzero(alike) > 0:
            moved = ", ".join(f"{name} = {name} + {far}" for name, far in zip(_POSITION_COLUMNS, usual, strict=True))
            chosen = f"{_among('environment_id', ids)} AND {_among('series_id + 0', series_ids)}"
            connection.exec_driver_sql(f"UPDATE {streams.name} SET {moved} WHERE {chosen}")
            return alike
    return np.zeros(len(codes), dtype=bool)


def _raise_latest(connection: sa.Connection, column: str, ids: Ints, values: Ints) -> None:
    """Environments mostly reach the same RL step, and often the same episode, so few statements will do."""
    if len(reached := distinct(values).tolist()) > _FEW_VALUES:
        refresh_environments(connection, _among("id", ids))
        return
    for value in reached:
        behind = f"{_among('id', ids[values == value])} AND coalesce({column}, -1) < {value}"
        connection.exec_driver_sql(f"UPDATE {environments.name} SET {column} = {value} WHERE {behind}")


def refresh_environments(connection: sa.Connection, which: str) -> None:
    """Set the `latest_*` of the environments that meet this SQL condition from their streams."""
    connection.exec_driver_sql(
        f"UPDATE {environments.name} SET (latest_episode, latest_rl_step) = (SELECT nullif(max(last_episode), "
        f"{NO_EPISODE}), max(last_rl_step) FROM {streams.name} WHERE environment_id = {environments.name}.id) "
        f"WHERE {which}"
    )
