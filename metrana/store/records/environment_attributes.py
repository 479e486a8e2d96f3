"""Attributes of environments: each version holds from its episode until the next version's."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, index_within_groups
from metrana.model.attributes import StoredAttribute, pack_attribute
from metrana.model.series import Scale
from metrana.store.databases.bulk import in_batches, read_rows
from metrana.store.databases.expressions import among_ids, fenced
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes.attribute_rows import (
    AttributeWriter,
    Path,
    Versions,
    forget_absent_kinds,
    store_versions,
    stored_columns,
)
from metrana.store.episodes.attribute_search import every_version
from metrana.store.ids import RunIds, ids_in_run
from metrana.store.names import Names, pick
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import Arrays, Entry, Records, write_records
from metrana.store.records.parts import Part, PartRows
from metrana.store.tables import (
    FOREVER,
    NONE,
    attribute_paths,
    attribute_versions,
    environments,
    replaced_attributes,
    series,
    streams,
)
from metrana.store.tables import episodes as episode_rows

OR_CURRENT = 1  # the episode is raised to the environment's current one in the store
IF_CHANGED = 2  # a value that equals the one before it is not stored

HAS_TEXT = 0x10  # added to a kind in `Grid.kinds`
NOT_GIVEN = 0x0F  # in place of one
CELL_WEIGHT = 2  # the memory of one value of one environment, in points

_ROWS_PER_MOVE = 50_000  # that a rewind moves at a time: more would take fewer statements, and more memory
_PART_COLUMNS = {
    "environment": str,
    "path": str,
    "episode": int,
    "until_episode": int,
    "rl_step": int,
    "kind": str,
    "int_value": int,
    "float_value": float,
    "text_value": str,
    "logged_at": int,
}


class Grid(NamedTuple):
    """One call, as the last field of a buffer entry. It has a cell for each path and then each environment."""

    environments: Sequence[str]
    episodes: bytes  # these two have an integer for each environment
    rl_steps: bytes
    logged_at: int
    flags: int
    paths: Sequence[Path]
    kinds: bytes
    numbers: bytes
    texts: Sequence[str]  # of the cells that have one


class EnvironmentAttribute(NamedTuple):
    """One version on its own, as an import or a spooled batch of format 0001 gives it."""

    environment: str
    path: str
    episode: int
    rl_step: int | None
    value: StoredAttribute
    logged_at: int
    or_current: bool = False


def _read_part(evaluation: bool, connection: sa.Connection, run_id: int) -> Iterator[PartRows]:
    for rows in every_version(connection, run_id, evaluation):
        yield [dict(zip(_PART_COLUMNS, (*row[:5], *row[6], row[5]), strict=True)) for row in rows]


def _restore_part(evaluation: bool, connection: sa.Connection, run_id: int, rows: PartRows) -> None:
    def version(row: dict[str, Any]) -> EnvironmentAttribute:
        value = StoredAttribute(*map(row.get, StoredAttribute._fields))
        return EnvironmentAttribute(
            row["environment"], row["path"], row["episode"], row["rl_step"], value, row["logged_at"]
        )

    if rows:
        EnvironmentAttributes.of_rows(map(version, rows), evaluation).store(
            connection, RunIds(run_id), AttributeWriter()
        )


class EnvironmentAttributes(Records):
    """`versions` has indexes into the two lists."""

    name = "environment_attributes"
    id_columns = (attribute_versions.c.environment_id,)
    parts = tuple(
        Part(name, _PART_COLUMNS, partial(_read_part, evaluation), partial(_restore_part, evaluation))
        for name, evaluation in (("environment_attributes", False), ("evaluation_attributes", True))
    )

    def __init__(self, environments: Sequence[str], paths: Sequence[Path], versions: Versions, flags: Ints) -> None:
        self.environments, self.paths, self.versions, self.flags = environments, paths, versions, flags

    @classmethod
    def of_rows(cls, rows: Iterable[Sequence[Any]], evaluation: bool = False) -> "EnvironmentAttributes":
        """From the fields of an `EnvironmentAttribute` for each."""
        given = [EnvironmentAttribute(*row) for row in rows]
        names, name_index = _numbered([one.environment for one in given])
        paths, path_index = _numbered([(one.path, evaluation) for one in given])
        place = ((0, 0, one.episode, NONE if one.rl_step is None else one.rl_step, one.logged_at) for one in given)
        versions = Versions.of_rows([(*at, *pack_attribute(one.value)) for at, one in zip(place, given, strict=True)])
        flags = np.array([OR_CURRENT * one.or_current for one in given], dtype=np.int64)
        return cls(names, paths, versions._replace(environment=name_index, path=path_index), flags)

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        all_of = Grid._make(zip(*(entry[-1] for entry in entries), strict=True))
        heights, widths = (np.array(list(map(len, lists))) for lists in (all_of.environments, all_of.paths))
        call, cell = np.repeat(np.arange(len(entries)), heights * widths), index_within_groups(heights * widths)
        column, row = np.divmod(cell, heights[call])
        column += (np.cumsum(widths) - widths)[call]
        row += (np.cumsum(heights) - heights)[call]
        environment_names, environment = _numbered(list(chain.from_iterable(all_of.environments)))
        paths, path = _numbered(list(chain.from_iterable(all_of.paths)))
        episodes, rl_steps, kinds, numbers = (
            np.frombuffer(b"".join(getattr(all_of, field)), type_)
            for field, type_ in (("episodes", "i8"), ("rl_steps", "i8"), ("kinds", "u1"), ("numbers", "f8"))
        )
        texts = np.full(len(kinds), None, dtype=object)
        texts[kinds >= HAS_TEXT] = np.array(list(chain.from_iterable(all_of.texts)), dtype=object)
        place = environment[row], path[column], episodes[row], rl_steps[row], np.array(all_of.logged_at)[call]
        versions = Versions(*place, (kinds & ~np.uint8(HAS_TEXT)).astype(np.int64), numbers, texts)
        gathered = cls(environment_names, paths, versions, np.array(all_of.flags)[call])
        return gathered._take(given) if not (given := kinds != NOT_GIVEN).all() else gathered

    def _take(self, selection: Any) -> "EnvironmentAttributes":
        versions = self.versions.take(selection)
        (names, environment), (paths, path) = (np.unique(column, return_inverse=True) for column in versions[:2])
        versions = versions._replace(environment=environment, path=path)
        return type(self)(pick(self.environments, names), pick(self.paths, paths), versions, self.flags[selection])

    @property
    def changes(self) -> int:
        return len(self.flags)

    @property
    def weight(self) -> int:
        return CELL_WEIGHT * self.changes

    def split_half(self, rl_step: int, *, after: bool) -> Records:
        return self._take((self.versions.rl_step > rl_step) == after)

    def replayed(self) -> Records:
        """The store may have moved on to later episodes, so its current one is used only where the writer knew none."""
        flags = np.where(self.versions.episode == 0, self.flags, self.flags & ~OR_CURRENT)
        return type(self)(self.environments, self.paths, self.versions, flags)

    def encode(self) -> tuple[Any, Arrays]:
        texts, index = _numbered(self.versions.text.tolist())
        return [self.environments, self.paths, texts], [*self.versions[:-1], index, self.flags]

    @classmethod
    def decode(cls, fields: Any, arrays: Arrays) -> Records:
        versions = Versions._make([*arrays[:-2], np.fromiter(fields[2], object)[arrays[-2]]])
        return cls(fields[0], list(map(tuple, fields[1])), versions, arrays[-1])

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        self.store(connection, context.ids, context.memory(AttributeWriter))

    def store(self, connection: sa.Connection, ids: RunIds, writer: AttributeWriter) -> None:
        environment_ids, versions = ids.environment_ids(connection, self.environments, create=True), self.versions
        if (unsure := self.flags & OR_CURRENT != 0).any():
            current = _current_episodes(connection, environment_ids.tolist())[versions.environment]
            versions = versions._replace(episode=np.maximum(versions.episode, current * unsure))
        versions = versions._replace(environment=environment_ids[versions.environment])
        writer.write(connection, ids.run_id, self.paths, versions, self.flags & IF_CHANGED != 0)

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        tables = (attribute_versions, replaced_attributes)
        return any(connection.scalar(sa.select(sa.exists().where(_later(table, run_id, rl_step)))) for table in tables)

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        doubtful: set[tuple[int, int]] = set()
        for table in (replaced_attributes, attribute_versions):
            later = _later(table, context.run_id, context.rl_step)
            statement = sa.select(*stored_columns(table)).where(later).order_by(table.c.get("id"))
            doubtful |= _copy_to_sibling(context, statement)
            context.connection.execute(sa.delete(table).where(later))
        if doubtful:
            _bring_back_replaced(context)
            forget_absent_kinds(context.connection, context.run_id, doubtful)


def share_attributes(context: RewindContext) -> None:
    """Once the points have moved: copy the versions that stay in the run, and still held in the sibling's episodes."""
    old, new, version, following = (table.alias() for table in (*[environments] * 2, *[attribute_versions] * 2))
    first_moved = sa.select(sa.func.min(episode_rows.c.episode)).where(episode_rows.c.environment_id == new.c.id)
    moved = sa.select(old.c.id, sa.func.coalesce(first_moved.scalar_subquery(), FOREVER).label("episode")).where(
        new.c.run_id == context.sibling.run_id,
        old.c.run_id == context.run_id,
        old.c.name == new.c.name,
        sa.exists().where(streams.c.environment_id == new.c.id),
    )
    start = fenced(moved).subquery()
    has_ended = sa.exists().where(
        following.c.environment_id == version.c.environment_id,
        following.c.path_number == version.c.path_number,
        following.c.episode > version.c.episode,
        following.c.episode <= start.c.episode,
    )
    joined = join_in_order(start, version, version.c.environment_id == start.c.id)
    _copy_to_sibling(context, sa.select(*stored_columns(version)).select_from(joined).where(~has_ended))


def _copy_to_sibling(context: RewindContext, statement: sa.Select[Any]) -> set[tuple[int, int]]:
    """`statement` selects the run's versions. Returns each (path number, kind) among them."""
    connection, c = context.connection, attribute_paths.c
    stored = sa.select(c.path, c.evaluation, c.logged_since).filter_by(run_id=context.run_id).order_by(c.number)
    named = connection.execute(stored).all()
    paths, since = [(row.path, bool(row.evaluation)) for row in named], np.array([row[2] for row in named])
    kinds: set[tuple[int, int]] = set()
    for rows in in_batches(connection, statement, _ROWS_PER_MOVE):
        versions = Versions.of_rows(rows)
        kinds.update(zip(versions.path.tolist(), versions.kind.tolist(), strict=True))
        ids, index = np.unique(versions.environment, return_inverse=True)
        versions = versions._replace(environment=index, logged_at=versions.logged_at + since[versions.path])
        names = [context.environment_names[i] for i in ids.tolist()]
        copied = EnvironmentAttributes(names, paths, versions, np.zeros_like(index))
        write_records(connection, context.sibling, [copied._take(slice(None))])
    return kinds


def _numbered(items: list[Any]) -> tuple[list[Any], Ints]:
    """The distinct items, and each item's index among them."""
    index = {item: number for number, item in enumerate(dict.fromkeys(items))}
    return list(index), np.fromiter(map(index.__getitem__, items), np.int64, len(items))


def _later(table: sa.Table, run_id: int, rl_step: int) -> sa.ColumnElement[bool]:
    return table.c.environment_id.in_(ids_in_run(environments, run_id)) & (table.c.rl_step > rl_step)


def _bring_back_replaced(context: RewindContext) -> None:
    """Those whose replacement has left the run."""
    connection, old, c = context.connection, replaced_attributes, attribute_paths.c
    key = (attribute_versions.c[column.name] == old.c[column.name] for column in attribute_versions.primary_key)
    orphaned = old.c.environment_id.in_(context.environment_ids), ~sa.exists().where(*key)
    in_order = (
        sa.select(*stored_columns(old))
        .where(*orphaned)
        .order_by(*stored_columns(old)[:3], old.c.logged_after, old.c.id)
    )
    if rows := connection.execute(in_order).all():
        connection.execute(sa.delete(old).where(*orphaned))
        held = store_versions(connection, context.run_id, Versions.of_rows(rows))
        for number, kind in set(zip(held.path.tolist(), held.kind.tolist(), strict=True)):
            path = sa.update(attribute_paths).filter_by(run_id=context.run_id, number=number)
            connection.execute(path.values(kinds=c.kinds.op("|")(1 << kind)))


def _current_episodes(connection: sa.Connection, environment_ids: list[int]) -> Ints:
    """Each environment's latest episode, or the next one if that has an EPISODE point."""
    current = streams.c.last_episode + sa.case((series.c.scale == Scale.EPISODE.value, 1), else_=0)
    statement = (
        sa.select(streams.c.environment_id, sa.func.max(current).label("episode"))
        .join_from(streams, series, series.c.id == streams.c.series_id)
        .where(among_ids(streams.c.environment_id, environment_ids))
        .group_by(streams.c.environment_id)
    )
    by_id = dict(read_rows(connection, statement))
    return np.array([by_id.get(environment_id, 0) for environment_id in environment_ids], dtype=np.int64)
