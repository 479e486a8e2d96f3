"""The versions of environments' attributes as SQL."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from metrana.model import attributes as kinds
from metrana.model.attributes import KIND_NAMES, StoredAttribute, unpack_attribute
from metrana.store import tables
from metrana.store.databases.bulk import in_batches
from metrana.store.databases.expressions import Expression, among_ids, fenced, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.value_lists import listed

_ROWS_PER_FETCH = 20_000  # more would take fewer round trips, and more memory


class Value(NamedTuple):
    """The columns of one attribute's value. `kind` is NULL where there is none."""

    kind: Expression
    int_value: Expression
    float_value: Expression
    text_value: Expression

    @classmethod
    def of_row(cls, row: sa.FromClause) -> "Value":
        return cls(*(row.c[name] for name in cls._fields))

    @classmethod
    def of_field(cls, kind: str, column: Expression) -> "Value":
        is_text = kind == "string"
        return cls(
            sa.case((column.is_not(None), sa.literal(kind))),
            sa.cast(sa.null(), sa.BigInteger) if is_text else column,
            sa.cast(column if kind == "int" else sa.null(), sa.Double),
            column if is_text else sa.cast(sa.null(), sa.Text),
        )

    def tagged(self) -> Expression:
        """A run's attribute or a field, losslessly, in one text column."""
        return self.kind.concat(":").concat(sa.func.coalesce(self.text_value, sa.cast(self.int_value, sa.Text)))

    def plain(self, held: frozenset[str]) -> Expression:
        """The value in a column of its own type, or as text if the attribute has several."""
        if held <= {"int", "float"} and "float" in held:
            return self.float_value
        if held in ({"int"}, {"bool"}, {"timestamp"}):
            return self.int_value
        if held <= {"string", "string_set"}:
            return self.text_value
        return sa.func.coalesce(self.text_value, sa.cast(self.int_value, sa.Text), sa.cast(self.float_value, sa.Text))


Reader = Callable[[Value], Expression]


class _Path(NamedTuple):
    run_id: int
    evaluation: int
    number: int
    kinds: int
    last_episode: int


class VersionSearch:
    """Finds the versions that hold in the environments of some runs, or in one of them.

    `evaluation` says which episodes are meant. Those of evaluation have the versions logged for evaluation, in an
    environment that has any at the path, and else the others. With None it is the other way round.
    """

    def __init__(
        self, connection: sa.Connection, run_ids: Sequence[int], environment_id: int | None, evaluation: bool | None
    ) -> None:
        self._connection, self._run_ids, self._only, self._evaluation = connection, run_ids, environment_id, evaluation
        owners = tables.environments.c
        self.chosen = among_ids(owners.run_id, run_ids) if environment_id is None else owners.id == environment_id

    @cached_property
    def _paths(self) -> dict[str, list[_Path]]:
        c, by_path = tables.attribute_paths.c, dict[str, list[_Path]]()
        statement = sa.select(c.path, *(c[name] for name in _Path._fields)).where(among_ids(c.run_id, self._run_ids))
        for path, *fields in self._connection.execute(statement):
            if (stored := _Path(*fields)).kinds and not (stored.evaluation and self._evaluation is False):
                by_path.setdefault(path, []).append(stored)
        return by_path

    def kinds(self, path: str | None = None) -> set[tuple[str, str]]:
        """Every (path, kind) that some version has, at one path or at all."""
        held = {
            (name, stored.number, kind)
            for name in (self._paths if path is None else [path])
            for stored in self._paths.get(name, ())
            for kind in range(kinds.UNSET)
            if stored.kinds >> kind & 1
        }
        if self._only is not None:
            c = tables.attribute_versions.c
            in_environment = sa.select(c.path_number, c.kind).where(c.environment_id == self._only).distinct()
            present = set(map(tuple, self._connection.execute(in_environment)))
            held = {item for item in held if item[1:] in present}
        return {(name, str(KIND_NAMES[kind])) for name, _, kind in held}

    def is_constant(self, path: str) -> bool:
        """True only if, in each environment, all episodes have the same version."""
        return not any(stored.last_episode for stored in self._paths.get(path, ()))

    def only_kind(self, path: str) -> int | None:
        """The kind that all versions at a path have, if there is one."""
        held = {kind for one in self._paths.get(path, ()) for kind in range(kinds.UNSET + 1) if one.kinds >> kind & 1}
        return held.pop() if len(held) == 1 else None

    def _preferred_first(self, path: str) -> list[_Path]:
        return sorted(self._paths.get(path, ()), key=lambda one: one.evaluation, reverse=bool(self._evaluation))

    def _number(self, environment_id: Expression, path: str) -> Expression:
        def number(stored: _Path) -> Expression:
            if len(self._run_ids) == 1:
                return whole(stored.number)
            owner, named = alias_of(tables.environments), alias_of(tables.attribute_paths)
            matching = named.c.run_id == owner.c.run_id, named.c.path == path
            joined = join_in_order(owner, named, *matching, named.c.evaluation == whole(stored.evaluation))
            search = sa.select(named.c.number).select_from(joined).where(owner.c.id == environment_id)
            return search.correlate_except(owner, named).scalar_subquery()

        numbers = list(map(number, {one.evaluation: one for one in self._preferred_first(path)}.values()))
        if len(numbers) < 2:
            return numbers[0] if numbers else whole(-1)
        return _first_present(environment_id, *numbers)

    def versions(self, environment_id: Expression, path: str) -> tuple[sa.FromClause, list[Expression]]:
        """An alias of the table, which has `episode`, and the conditions for one environment's versions at a path."""
        row = alias_of(tables.attribute_versions)
        return row, [row.c.environment_id == environment_id, row.c.path_number == self._number(environment_id, path)]

    def value(self, version: sa.FromClause) -> Value:
        c = version.c
        names = ((whole(kind), sa.literal_column(f"'{name}'", sa.Text)) for kind, name in enumerate(KIND_NAMES) if name)
        exact = sa.func.coalesce(sa.cast(c.text, sa.BigInteger), sa.cast(c.number, sa.BigInteger))
        return Value(
            sa.case(*names, value=c.kind),
            sa.case((c.kind.between(whole(kinds.INT), whole(kinds.TIMESTAMP)), exact)),
            sa.case((c.kind <= whole(kinds.INT), c.number)),
            sa.case((c.kind >= whole(kinds.STRING), c.text)),
        )

    def packed(self, version: sa.FromClause) -> tuple[Expression, Expression, Expression]:
        """The columns of a `PackedAttribute`."""
        return version.c.kind, version.c.number, version.c.text

    def _holding(self, environment_id: Expression, path: str, episode: Expression) -> tuple[Any, sa.FromClause]:
        version, at_path = self.versions(environment_id, path)
        search = sa.select().where(*at_path, version.c.episode <= episode).order_by(version.c.episode.desc())
        return search.select_from(version).limit(whole(1)).correlate_except(version), version

    def as_of(self, environment_id: Expression, path: str, episode: Expression, read: Reader) -> Expression:
        """What `read` makes of the version that holds in an episode; NULL if none does."""
        search, version = self._holding(environment_id, path, episode)
        return search.add_columns(read(self.value(version))).scalar_subquery()

    def begins_within(self, environment_id: Expression, path: str, after: Expression, last: Expression) -> Expression:
        """Whether a version begins after one episode and by another."""
        version, at_path = self.versions(environment_id, path)
        return (
            sa.exists().where(*at_path, version.c.episode > after, version.c.episode <= last).correlate_except(version)
        )

    def in_ranges(
        self, ranges: sa.FromClause, bases: Mapping[str, int], *, within: bool
    ) -> tuple[sa.Select[Any], sa.FromClause]:
        """In one run, the versions that begin `within` ranges of episodes, or else those that hold at their starts.

        `ranges` are rows of (environment's id, episode, episode, offset). The statement selects the sum of a version's
        first episode in the range, the offset, and its path's base. Its alias of the table comes with it.
        """
        numbers = ([one.number for one in self._preferred_first(path)] or [-1] for path in bases)
        named = listed(
            *np.array([(each[0], each[-1], base) for each, base in zip(numbers, bases.values(), strict=True)]).T
        )
        (environment_id, low, high, offset), (preferred, other, base) = ranges.c, named.c
        number = sa.case((preferred == other, other), else_=_first_present(environment_id, preferred, other))
        each_path = sa.select(environment_id.label("id"), number.label("path_number"), low.label("low"))
        each_path = each_path.add_columns(high.label("high"), (offset + base).label("shift"))
        searches = fenced(each_path.select_from(join_in_order(ranges, named, sa.true()))).subquery()
        c, version, earlier = searches.c, alias_of(tables.attribute_versions), alias_of(tables.attribute_versions)

        def at_path(row: sa.FromClause) -> list[Expression]:
            return [row.c.environment_id == c.id, row.c.path_number == c.path_number]

        latest = sa.select(earlier.c.episode).where(*at_path(earlier), earlier.c.episode <= c.low)
        latest = latest.order_by(earlier.c.episode.desc()).limit(whole(1)).correlate_except(earlier)
        begins = version.c.episode.between(c.low, c.high) if within else version.c.episode == latest.scalar_subquery()
        place = c.shift + (version.c.episode if within else c.low)
        return sa.select(place).select_from(join_in_order(searches, version, *at_path(version), begins)), version

    def all_at(self, environment_id: int, episode: int) -> dict[str, StoredAttribute]:
        """What holds at each path in one episode."""
        named, row, other = (
            alias_of(tables.attribute_paths),
            alias_of(tables.attribute_versions),
            alias_of(tables.attribute_versions),
        )
        at_path = [
            [one.c.environment_id == environment_id, one.c.path_number == named.c.number] for one in (row, other)
        ]
        latest = sa.select(sa.func.max(other.c.episode)).where(*at_path[1]).correlate_except(other)
        # With no version by this episode it takes a later one, which shows that the environment has the path.
        holding = sa.func.coalesce(latest.where(other.c.episode <= episode).scalar_subquery(), latest.scalar_subquery())
        statement = sa.select(named.c.path, row.c.episode, *self.packed(row)).where(
            among_ids(named.c.run_id, self._run_ids)
        )
        statement = statement.select_from(join_in_order(named, row, *at_path[0], row.c.episode == holding))
        statement = statement.where(named.c.evaluation == 0) if self._evaluation is False else statement
        preferred_last = named.c.evaluation if self._evaluation else named.c.evaluation.desc()
        return {
            path: unpack_attribute(*value) if since <= episode else StoredAttribute()
            for path, since, *value in self._connection.execute(statement.order_by(preferred_last))
        }

    def strings(self, path: str) -> sa.Select[Any]:
        version, at_path = self.versions(tables.environments.c.id, path)
        value, joined = self.value(version), join_in_order(tables.environments, version, *at_path)
        return sa.select(value.text_value).select_from(joined).where(self.chosen, value.kind == "string").distinct()


def _first_present(environment_id: Expression, number: Expression, other: Expression) -> Expression:
    """Of two numbers of a path, the first if the environment has a version under it."""
    row = alias_of(tables.attribute_versions)
    matching = sa.select(row.c.path_number).where(row.c.environment_id == environment_id, row.c.path_number == number)
    return sa.func.coalesce(matching.limit(whole(1)).correlate_except(row).scalar_subquery(), other)


def every_version(connection: sa.Connection, run_id: int, evaluation: bool) -> Iterator[list[tuple[Any, ...]]]:
    """A run's (environment, path, episode, until_episode, rl_step, logged_at, value), in batches.

    A version that was replaced ends where it begins, and comes before the one that replaced it.
    """
    owners = tables.environments
    named = tables.attribute_paths.c
    stored = sa.select(named.number, named.path, named.logged_since).filter_by(
        run_id=run_id, evaluation=int(evaluation)
    )
    paths = {number: (path, since) for number, path, since in connection.execute(stored)}
    for table in (tables.replaced_attributes, tables.attribute_versions) if paths else ():
        row, later = alias_of(table), alias_of(table)
        c = row.c
        following = sa.select(sa.func.min(later.c.episode)).correlate_except(later)
        following = following.where(later.c.environment_id == c.environment_id, later.c.path_number == c.path_number)
        until = sa.func.coalesce(following.where(later.c.episode > c.episode).scalar_subquery(), whole(tables.FOREVER))
        statement = sa.select(owners.c.name, c.path_number, c.episode, c.episode.label("until") if "id" in c else until)
        statement = statement.add_columns(
            sa.func.nullif(c.rl_step, tables.NONE), c.logged_after, c.kind, c.number, c.text
        )
        statement = statement.select_from(join_in_order(owners, row, c.environment_id == owners.c.id))
        statement = statement.where(owners.c.run_id == run_id, among_ids(c.path_number, paths)).order_by(c.get("id"))
        for rows in in_batches(connection, statement, _ROWS_PER_FETCH):
            yield [
                (name, paths[number][0], episode, until, rl_step, paths[number][1] + after, unpack_attribute(*value))
                for name, number, episode, until, rl_step, after, *value in rows
            ]
