"""Attributes and reserved fields as SQL expressions, for a row of environments, episodes or runs."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.attributes import AttributeValue, decode_attribute
from metrana.model.errors import NoMatchingAttributeWarning, suggest
from metrana.query import checks
from metrana.query.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP
from metrana.query.scope import Scope
from metrana.query.selections import AttributeFilter
from metrana.store import tables
from metrana.store.databases.dialects import Expression, among_ids, join_in_order, whole
from metrana.store.segments.searching import Changes

NUMBER_KINDS = frozenset({"int", "float"})
ENVIRONMENT_FIELDS = {
    ENV_ID: ("string", tables.environments.c.name),
    ENV_LATEST_EPISODE: ("int", tables.environments.c.latest_episode),
    ENV_LATEST_RL_STEP: ("int", tables.environments.c.latest_rl_step),
}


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
        """Any kind of value, losslessly, in one text column."""
        return self.kind.concat(":").concat(sa.func.coalesce(self.text_value, sa.cast(self.int_value, sa.Text)))

    def plain(self, kinds: frozenset[str]) -> Expression:
        """The value in a column of its own type, or as text if the attribute has several."""
        if kinds <= NUMBER_KINDS and "float" in kinds:
            return self.float_value
        if kinds in ({"int"}, {"bool"}, {"timestamp"}):
            return self.int_value
        return sa.func.coalesce(self.text_value, sa.cast(self.int_value, sa.Text))


def untag(tagged: str | None) -> AttributeValue | None:
    if tagged is None:
        return None
    kind, _, text = tagged.partition(":")
    return decode_attribute(kind, int(text) if kind in ("int", "bool", "timestamp") else None, text)


Reader = Callable[[Value], Expression]
Lookup = Callable[[str, Reader], Expression]  # reads the attribute at a path, for the current row


class Attributes:
    """What is stored under each path for some owners, which are environments or runs."""

    def __init__(
        self,
        scope: Scope,
        owners: sa.Table,
        chosen: Expression,
        fields: Mapping[str, tuple[str, Expression]],
        stored: sa.Select[Any],
        rows: sa.Table,
    ) -> None:
        self.scope, self._owners, self._chosen, self._fields = scope, owners, chosen, fields
        self._stored, self._rows = stored.where(chosen, rows.c.kind.is_not(None)), rows
        self._kinds: dict[str, frozenset[str]] = {}

    @cached_property
    def definitions(self) -> list[tuple[str, str]]:
        """Every (path, kind), in order."""
        found = self.scope.rows(self._stored.add_columns(self._rows.c.path, self._rows.c.kind).distinct())
        return sorted(map(tuple, found))

    def is_known(self, path: str) -> bool:
        return path in self._fields or bool(self._stored_kinds(path))

    def kinds(self, path: str) -> frozenset[str]:
        """The kinds that the path ever has. Warns if there is none."""
        if path in self._fields:
            return frozenset({self._fields[path][0]})
        if not self._stored_kinds(path):
            known = [*(path for path, _ in self.definitions), *self._fields]
            self.scope.warn(NoMatchingAttributeWarning, f"no attribute {path!r} was logged.{suggest(path, known)}")
        return self._stored_kinds(path)

    def _stored_kinds(self, path: str) -> frozenset[str]:
        if path not in self._kinds:
            found = self._stored.add_columns(self._rows.c.kind).where(self._rows.c.path == path).distinct()
            self._kinds[path] = frozenset(self.scope.values(found))
        return self._kinds[path]

    def strings(self, path: str) -> list[str]:
        """The distinct strings at a path, for a regex to be run over."""
        if path in self._fields:
            kind, column = self._fields[path]
            found = sa.select(column).select_from(self._owners).where(self._chosen, column.is_not(None))
            return self.scope.values(found.distinct()) if kind == "string" else []
        c = self._rows.c
        return self.scope.values(
            self._stored.add_columns(c.text_value).where(c.path == path, c.kind == "string").distinct()
        )

    def paths(self, attributes: object) -> list[str]:
        """The distinct paths that an `attributes` argument means."""
        found: list[str] = []
        for item in checks.listed(attributes):
            if isinstance(item, AttributeFilter):
                found += [path for path, kind in self.definitions if item._accepts(path, kind)]
            else:
                found.append(checks.text(item, "each of attributes"))
        return list(dict.fromkeys(found))

    def _read_field(self, owner_id: Expression, path: str, read: Reader) -> Expression:
        found = sa.select(read(Value.of_field(*self._fields[path]))).where(self._owners.c.id == owner_id)
        return found.correlate_except(self._owners).scalar_subquery()


class EnvironmentAttributes(Attributes):
    def __init__(self, scope: Scope, run_ids: list[int], environment_id: int | None = None) -> None:
        owners, rows = tables.environments, tables.environment_attributes
        chosen = among_ids(owners.c.run_id, run_ids) if environment_id is None else owners.c.id == environment_id
        joined = join_in_order(owners, rows, rows.c.environment_id == owners.c.id)
        stored = sa.select().select_from(joined).where(rows.c.until_episode > rows.c.episode)
        super().__init__(scope, owners, chosen, ENVIRONMENT_FIELDS, stored, rows)

    def as_of(self, environment_id: Expression, episode: Expression) -> Lookup:
        """With no episode to go by, the latest version applies."""
        moment = sa.case((episode >= whole(0), episode), else_=whole(tables.FOREVER - 1))

        def lookup(path: str, read: Reader) -> Expression:
            if path in self._fields:
                return self._read_field(environment_id, path, read)
            version = self._rows.alias()
            c = version.c
            # Only the first version that ends later can hold, so the search stops there.
            return (
                sa.select(sa.case((c.episode <= moment, read(Value.of_row(version)))))
                .where(c.environment_id == environment_id, c.path == path)
                .where(c.until_episode > moment, c.until_episode > c.episode)
                .order_by(c.until_episode)
                .limit(whole(1))
                .correlate_except(version)
                .scalar_subquery()
            )

        return lookup

    def changes_within(self, paths: list[str]) -> Changes | None:
        """Whether any of these attributes changes after one episode of an environment, and up to another."""

        def changes(environment_id: Expression, first: Expression, last: Expression) -> Expression:
            version = self._rows.alias()
            c, after_first = version.c, first + whole(1)
            own = c.environment_id == environment_id
            # A change is the end of a version, which is indexed, or the start of a path's first one.
            ends = sa.exists().where(
                own, self.scope.dialect.among_texts(c.path, paths), c.until_episode.between(after_first, last)
            )
            earliest = [
                sa.select(c.episode)
                .where(own, c.path == path, c.until_episode > c.episode)
                .order_by(c.until_episode)
                .limit(whole(1))
                .correlate_except(version)
                .scalar_subquery()
                for path in paths
            ]
            starts = [sa.func.coalesce(episode, whole(0)).between(after_first, last) for episode in earliest]
            return sa.or_(ends.correlate_except(version), *starts)

        return changes if paths else None


class RunAttributes(Attributes):
    def __init__(self, scope: Scope, chosen: Expression, fields: Mapping[str, tuple[str, Expression]]) -> None:
        owners, rows = tables.runs, tables.run_attributes
        stored = sa.select().select_from(join_in_order(owners, rows, rows.c.run_id == owners.c.id))
        super().__init__(scope, owners, chosen, fields, stored, rows)

    def of(self, run_id: Expression) -> Lookup:
        def lookup(path: str, read: Reader) -> Expression:
            if path in self._fields:
                return self._read_field(run_id, path, read)
            row = self._rows.alias()
            found = sa.select(read(Value.of_row(row))).where(row.c.run_id == run_id, row.c.path == path)
            return found.correlate_except(row).scalar_subquery()

        return lookup
