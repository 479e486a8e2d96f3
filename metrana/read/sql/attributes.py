"""Attributes and reserved fields as SQL expressions, for a row of environments, episodes or runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from metrana.model.attributes import AttributeValue, decode_attribute
from metrana.model.errors import NoMatchingAttributeWarning, suggest
from metrana.read import checks
from metrana.read.conditions import ENV_ID, ENV_LATEST_EPISODE, ENV_LATEST_RL_STEP
from metrana.read.scope import Scope
from metrana.read.selections import AttributeFilter
from metrana.read.within.content_filters import PlacedLookup
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, fenced, whole
from metrana.store.databases.joins import alias_of, join_in_order
from metrana.store.episodes.attribute_search import Reader, VersionSearch
from metrana.store.episodes.attribute_search import Value as Value
from metrana.store.episodes.episode_search import is_evaluation
from metrana.store.segments.searching import Changes

LATEST = tables.FOREVER - 1  # as an episode, the one in which the latest version holds
NUMBER_KINDS = frozenset({"int", "float"})
ENVIRONMENT_FIELDS: dict[str, tuple[str, Expression]] = {
    ENV_ID: ("string", tables.environments.c.name),
    ENV_LATEST_EPISODE: ("int", tables.environments.c.latest_episode),
    ENV_LATEST_RL_STEP: ("int", tables.environments.c.latest_rl_step),
}
_MAX_CONSTANTS = 50  # each takes four columns


def _fields_for(evaluation: bool | None) -> Mapping[str, tuple[str, Expression]]:
    """An environment's fields, going by the one kind of data that a call asks for, if any."""
    if evaluation is None:
        return ENVIRONMENT_FIELDS
    stream, series = alias_of(tables.streams), alias_of(tables.series)
    of_environment = stream.c.environment_id == tables.environments.c.id, is_evaluation(series) == whole(evaluation)
    latest = (
        sa.select().select_from(join_in_order(stream, series, series.c.id == stream.c.series_id)).where(*of_environment)
    )
    ends = {
        ENV_LATEST_EPISODE: sa.func.nullif(sa.func.max(stream.c.last_episode), whole(tables.NO_EPISODE)),
        ENV_LATEST_RL_STEP: sa.func.max(stream.c.last_rl_step),
    }
    latest = latest.correlate_except(stream, series)
    return ENVIRONMENT_FIELDS | {path: ("int", latest.add_columns(end).scalar_subquery()) for path, end in ends.items()}


def untag(tagged: str | None) -> AttributeValue | None:
    if tagged is None:
        return None
    kind, _, text = tagged.partition(":")
    return decode_attribute(kind, int(text) if kind in ("int", "bool", "timestamp") else None, text)


Lookup = Callable[[str, Reader], Expression]  # reads the attribute at a path, for the current row


class Attributes(ABC):
    """What is stored under each path for some owners, which are environments or runs."""

    def __init__(
        self, scope: Scope, owners: sa.Table, chosen: Expression, fields: Mapping[str, tuple[str, Expression]]
    ) -> None:
        self.scope, self.fields, self._owners, self._chosen = scope, fields, owners, chosen
        self._kinds: dict[str, frozenset[str]] = {}

    @abstractmethod
    def _find_kinds(self, path: str | None) -> Iterable[tuple[str, str]]:
        """The distinct (path, kind), at one path or at all."""

    @abstractmethod
    def _strings(self, path: str) -> sa.Select[Any]: ...

    @cached_property
    def definitions(self) -> list[tuple[str, str]]:
        """Every (path, kind), in order."""
        pairs = sorted(self._find_kinds(None))
        self._kinds.update(
            (path, frozenset(kind for _, kind in of_path)) for path, of_path in groupby(pairs, itemgetter(0))
        )
        return pairs

    def is_known(self, path: str) -> bool:
        return path in self.fields or self.is_logged(path)

    def is_logged(self, path: str) -> bool:
        return bool(self._stored_kinds(path))

    def kinds(self, path: str) -> frozenset[str]:
        """The kinds that the path ever has. Warns if there is none."""
        if path in self.fields:
            return frozenset({self.fields[path][0]})
        if not self._stored_kinds(path):
            known = [*(path for path, _ in self.definitions), *self.fields]
            self.scope.warn(NoMatchingAttributeWarning, f"no attribute {path!r} was logged.{suggest(path, known)}")
        return self._stored_kinds(path)

    def _stored_kinds(self, path: str) -> frozenset[str]:
        if path not in self._kinds:
            self._kinds[path] = frozenset(kind for _, kind in self._find_kinds(path))
        return self._kinds[path]

    def strings(self, path: str) -> list[str]:
        """The distinct strings at a path, for a regex to be run over."""
        if path not in self.fields:
            return self.scope.values(self._strings(path))
        kind, column = self.fields[path]
        statement = sa.select(column).select_from(self._owners).where(self._chosen, column.is_not(None))
        return self.scope.values(statement.distinct()) if kind == "string" else []

    def paths(self, attributes: object) -> list[str]:
        """The distinct paths that an `attributes` argument means."""
        paths: list[str] = []
        for item in checks.listed(attributes):
            if isinstance(item, AttributeFilter):
                paths += [path for path, kind in self.definitions if item._accepts(path, kind)]
            else:
                paths.append(checks.text(item, "each of attributes"))
        return list(dict.fromkeys(paths))

    def _read_field(self, owner_id: Expression, path: str, read: Reader) -> Expression:
        statement = sa.select(read(Value.of_field(*self.fields[path]))).where(self._owners.c.id == owner_id)
        return statement.correlate_except(self._owners).scalar_subquery()


class EnvironmentAttributes(Attributes):
    """Those of the kind of episodes that the call asks for, unless `evaluation` says which."""

    def __init__(
        self, scope: Scope, run_ids: list[int], environment_id: int | None = None, *, evaluation: bool | None = None
    ) -> None:
        kind = scope.evaluation if evaluation is None else evaluation
        self.search = VersionSearch(scope.connection, run_ids, environment_id, kind)
        self._constants: dict[tuple[Expression, str], Value] = {}
        super().__init__(scope, tables.environments, self.search.chosen, _fields_for(scope.evaluation))

    def _find_kinds(self, path: str | None) -> Iterable[tuple[str, str]]:
        return self.search.kinds(path)

    def _strings(self, path: str) -> sa.Select[Any]:
        return self.search.strings(path)

    def is_constant(self, path: str) -> bool:
        """A statement that is handed out may run after the attribute has begun to change."""
        return path in self.fields or (not self.scope.builds_only and self.search.is_constant(path))

    def as_of(self, environment_id: Expression, episode: Expression) -> Lookup:
        """With no episode to go by, the latest version applies."""
        moment = sa.case((episode >= whole(0), episode), else_=whole(LATEST))

        def lookup(path: str, read: Reader) -> Expression:
            if (environment_id, path) in self._constants:
                return read(self._constants[environment_id, path])
            if path in self.fields:
                return self._read_field(environment_id, path, read)
            return self.search.as_of(environment_id, path, moment, read)

        return PlacedLookup(lookup, environment_id, episode, sa.select(self._owners.c.id).where(self._chosen))

    def environments_with(self, paths: list[str]) -> sa.Subquery:
        """The environments' `id`. A lookup on that column reads those of these paths that never change just once."""
        constant = [path for path in dict.fromkeys(paths) if self.is_constant(path)][:_MAX_CONSTANTS]
        lookup = self.as_of(self._owners.c.id, whole(0))
        columns = [
            (Value.of_field(*self.fields[path])[part] if path in self.fields else lookup(path, itemgetter(part)))
            for path in constant
            for part in range(len(Value._fields))
        ]
        named = (column.label(f"constant{index}") for index, column in enumerate(columns))
        owners = fenced(sa.select(self._owners.c.id, *named).where(self._chosen)).subquery()
        parts = iter(list(owners.c)[1:])
        self._constants.update(((owners.c.id, path), Value(*islice(parts, len(Value._fields)))) for path in constant)
        return owners

    def changes_within(self, paths: list[str]) -> Changes | None:
        """Whether a version of any of these attributes begins after one episode of an environment, and by another."""
        changing = [path for path in paths if not self.is_constant(path)]

        def changes(environment_id: Expression, first: Expression, last: Expression) -> Expression:
            return sa.or_(*(self.search.begins_within(environment_id, path, first, last) for path in changing))

        return changes if changing else None

    def varies_within(self, path: str) -> Changes:
        """Whether the attribute has two values from one episode of an environment to another. Unset counts as one."""

        def varies(environment_id: Expression, first: Expression, last: Expression) -> Expression:
            if self.is_constant(path):
                return sa.false()
            version, of_path = self.search.versions(environment_id, path)
            differences = (
                part.is_distinct_from(self.search.as_of(environment_id, path, first, itemgetter(index)))
                for index, part in enumerate(self.search.value(version))
            )
            later = sa.exists().where(
                *of_path, version.c.episode > first, version.c.episode <= last, sa.or_(*differences)
            )
            return later.correlate_except(version)

        return varies


class RunAttributes(Attributes):
    def __init__(self, scope: Scope, chosen: Expression, fields: Mapping[str, tuple[str, Expression]]) -> None:
        owners, rows = tables.runs, tables.run_attributes
        joined = join_in_order(owners, rows, rows.c.run_id == owners.c.id)
        self._stored = sa.select().select_from(joined).where(chosen, rows.c.kind.is_not(None)).distinct()
        super().__init__(scope, owners, chosen, fields)

    def _find_kinds(self, path: str | None) -> Iterable[tuple[str, str]]:
        c = tables.run_attributes.c
        statement = self._stored.add_columns(c.path, c.kind)
        return map(tuple, self.scope.rows(statement if path is None else statement.where(c.path == path)))

    def _strings(self, path: str) -> sa.Select[Any]:
        c = tables.run_attributes.c
        return self._stored.add_columns(c.text_value).where(c.path == path, c.kind == "string")

    def of(self, run_id: Expression) -> Lookup:
        def lookup(path: str, read: Reader) -> Expression:
            if path in self.fields:
                return self._read_field(run_id, path, read)
            row = alias_of(tables.run_attributes)
            statement = sa.select(read(Value.of_row(row))).where(row.c.run_id == run_id, row.c.path == path)
            return statement.correlate_except(row).scalar_subquery()

        return lookup
