"""What one call works with: a snapshot of the store, a project, limits, and the warnings so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import Advice, MetranaWarning, NonFiniteWarning, QueryNotFoundError, suggest
from metrana.read import checks
from metrana.store.databases.dialects import Dialect
from metrana.store.databases.engine import database_of
from metrana.store.databases.expressions import Expression
from metrana.store.public_tables import runs

_Answer = TypeVar("_Answer")

_RUN = sa.select(runs.c.id, runs.c.name, runs.c.created_at).where(
    *(runs.c[name] == sa.bindparam(name) for name in ("workspace", "project", "name"))
)


class StoredRun(NamedTuple):
    id: int
    name: str
    created_at: int


@dataclass
class Scope:
    connection: sa.Connection
    workspace: str
    project: str
    max_series: int
    max_points: int
    builds_only: bool = False  # the call hands out its statement, which will run on another snapshot
    evaluation: bool | None = None  # the only kind of data that the call reads, if it asks for one
    sees_one_workspace: bool = False
    kinds_read: set[bool] = field(default_factory=set)  # else, whether each series read so far is evaluation data
    known: dict[object, Any] = field(default_factory=dict)  # answers that several steps of the call need
    warnings: dict[str, MetranaWarning] = field(default_factory=dict)

    @cached_property
    def dialect(self) -> Dialect:
        return database_of(self.connection).dialect

    @property
    def in_project(self) -> Expression:
        return sa.and_(runs.c.workspace == self.workspace, runs.c.project == self.project)

    @property
    def visible(self) -> Expression:
        """The runs that may be mentioned. Whatever looks beyond the project must keep to them."""
        return runs.c.workspace == self.workspace if self.sees_one_workspace else sa.true()

    def rows(self, statement: sa.Executable) -> list[Any]:
        return list(self.connection.execute(statement).all())

    def values(self, statement: sa.Executable) -> list[Any]:
        return list(self.connection.scalars(statement))

    def once(self, key: object, find: Callable[[], _Answer]) -> _Answer:
        """What `find` gives, which is asked only once in a call."""
        if key not in self.known:
            self.known[key] = find()
        return self.known[key]

    def run(self, name: object) -> StoredRun:
        name = checks.text(name, "a run's name")
        place = {"workspace": self.workspace, "project": self.project, "name": name}
        if rows := self.once((StoredRun, *place.values()), lambda: self.connection.execute(_RUN, place).all()):
            return StoredRun(*rows[0])
        of_that_name = sa.select(runs.c.workspace, runs.c.project).where(runs.c.name == name, self.visible)
        elsewhere = self.rows(of_that_name.limit(1))
        if elsewhere:
            hint = " There is one in project {1!r} of workspace {0!r}.".format(*elsewhere[0])
        else:
            hint = suggest(name, self.values(sa.select(runs.c.name).where(self.in_project)))
        raise QueryNotFoundError(f"no run {name!r} in project {self.project!r} of workspace {self.workspace!r}.{hint}")

    def warn(self, category: type[MetranaWarning], message: str, advice: Advice | None = None) -> None:
        warning = category(message, advice=advice)
        self.warnings[str(warning)] = warning

    def report_non_finite(self, frame: pd.DataFrame, points: int) -> None:
        frame.attrs["non_finite_points"] = int(points)
        if points:
            # A total over several curves takes the place of their own counts.
            self.warnings = {text: one for text, one in self.warnings.items() if not isinstance(one, NonFiniteWarning)}
            where = Advice("find_non_finite(run) says where they are", "`metrana non-finite RUN` says where they are")
            left_out = f"{points:,} NaN or infinite {'point was' if points == 1 else 'points were'} left out."
            self.warn(NonFiniteWarning, left_out, where)
