"""Which writer a stream belongs to: the one that claimed it last, by the store's clock.

A *rival* is another writer that has made a claim since this one's first. One row claims a series in many environments.
Nothing here loops over streams in Python unless two writers meet in one.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import filterfalse

import sqlalchemy as sa
import zstandard

from metrana.model.series import SeriesIdentity
from metrana.store.databases.bulk import as_columns, insert_rows
from metrana.store.databases.expressions import among_ids
from metrana.store.names import StreamGroup, StreamSet
from metrana.store.tables import stream_claims

Times = dict[str, int]  # by environment, when it was claimed

_claim = stream_claims.c
_NEWEST = sa.select(sa.func.max(_claim.id)).where(_claim.run_id == sa.bindparam("run_id"))


class Claims:
    """What one writer has claimed, and which of that others have claimed since."""

    def __init__(self, run_id: int, writer_id: int) -> None:
        self._run_id, self._writer_id = run_id, writer_id
        self._claimed: dict[str, Times] = defaultdict(dict)  # by the series' digest
        self._lost: dict[str, Times] = defaultdict(dict)
        self._earliest: int | None = None
        self._read_up_to: int | None = None  # a row's id
        self._has_forgotten = self._has_rivals = False

    def forget_claimed(self) -> None:
        """Free the memory of this writer's claims, unless it has met a rival. A stream that recurs is claimed again."""
        if not self._has_rivals:
            self._claimed.clear()
            self._has_forgotten = True

    def catch_up(self, connection: sa.Connection, *, alone: bool) -> bool:
        """Read the claims made since the last call. True if any took a stream from this writer."""
        if alone and self._read_up_to is not None:
            return False
        since, self._read_up_to = self._read_up_to or 0, connection.scalar(_NEWEST, {"run_id": self._run_id}) or 0
        if self._read_up_to == since:
            return False
        unread = (_claim.run_id == self._run_id) & (_claim.id > since)
        self._read_claimed(connection, unread)
        if self._earliest is None:
            return False
        if not self._has_rivals:
            newer = _claim.writer_id != self._writer_id, _claim.claimed_at > self._earliest
            if not connection.scalar(sa.select(sa.exists().where(unread, *newer))):
                return False
            self._has_rivals = True
            if self._has_forgotten:
                self._read_claimed(connection, _claim.run_id == self._run_id)
        has_lost = False
        for digest, names, at in self._read_rivals(connection, unread, after=self._earliest, digests=self._claimed):
            claimed, lost = self._claimed[digest], self._lost[digest]
            for name in claimed.keys() & names:
                if at > claimed[name]:
                    lost[name], has_lost = at, True
        return has_lost

    def new_and_taken(
        self, connection: sa.Connection, groups: Iterable[StreamGroup], began_at: int, *, alone: bool
    ) -> tuple[dict[SeriesIdentity, Times], dict[SeriesIdentity, Times]]:
        """The streams of a batch that are new to this writer, and those that a later writer has taken, with when."""
        new: dict[SeriesIdentity, Times] = defaultdict(dict)
        taken: dict[SeriesIdentity, Times] = defaultdict(dict)
        for identities, names in groups:
            for identity in identities:
                if unowned := dict.fromkeys(filterfalse(self._claimed[identity.digest].__contains__, names), began_at):
                    new[identity].update(unowned)
                if (lost := self._lost.get(identity.digest)) and (both := lost.keys() & names):
                    taken[identity].update({name: lost[name] for name in both})
        if new and not alone:
            wanted = {identity.digest: identity for identity in new}
            later = self._read_rivals(connection, _claim.run_id == self._run_id, after=began_at, digests=wanted)
            for digest, claimed, at in later:
                if both := new[wanted[digest]].keys() & claimed:
                    taken[wanted[digest]].update(dict.fromkeys(both, at))
            for identity in new.keys() & taken.keys():
                new[identity] = {name: at for name, at in new[identity].items() if name not in taken[identity]}
        return dict(new), dict(taken)

    def add(self, connection: sa.Connection, new: Mapping[SeriesIdentity, Times], claimed_at: int) -> None:
        write_claims(connection, self._run_id, self._writer_id, new, claimed_at)
        for identity, times in new.items():
            self._note_claimed(identity.digest, times)

    def _read_claimed(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
        for digest, names, at in _read(connection, which, _claim.writer_id == self._writer_id):
            self._note_claimed(digest, dict.fromkeys(names, at))

    def _note_claimed(self, digest: str, times: Times) -> None:
        """All of `times` are the same."""
        if (at := next(iter(times.values()), None)) is not None:
            self._claimed[digest].update(times)
            self._earliest = at if self._earliest is None else min(at, self._earliest)

    def _read_rivals(
        self, connection: sa.Connection, which: sa.ColumnElement[bool], *, after: int, digests: Collection[str]
    ) -> Iterator[tuple[str, list[str], int]]:
        rows = _read(connection, which, _claim.writer_id != self._writer_id, _claim.claimed_at > after)
        return (row for row in rows if row[0] in digests)


def write_claims(connection: sa.Connection, run_id: int, writer_id: int, streams: StreamSet, claimed_at: int) -> None:
    pack = functools.cache(lambda names: zstandard.compress(json.dumps(names).encode(), 1))
    rows = [(run_id, writer_id, claimed_at, one.digest, pack(tuple(names))) for one, names in streams.items() if names]
    insert_rows(connection, stream_claims, as_columns(_claim.keys()[1:], rows))


def claimed_environments(connection: sa.Connection, run_id: int, digest: str, writer_ids: Collection[int]) -> list[str]:
    """The environments in which one of these writers has claimed the series."""
    if not writer_ids:
        return []
    rows = _read(connection, _claim.run_id == run_id, _claim.digest == digest, among_ids(_claim.writer_id, writer_ids))
    return list(set().union(*(names for _, names, _ in rows)))


def _read(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Iterator[tuple[str, list[str], int]]:
    """The oldest claim first."""
    statement = sa.select(_claim.digest, _claim.environments, _claim.claimed_at).where(*conditions)
    for digest, packed, claimed_at in connection.execute(statement.order_by(_claim.claimed_at)).all():
        yield digest, json.loads(zstandard.decompress(packed)), claimed_at
