"""A client's hold on its store: the engine, the settings, and a snapshot for each call."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError, QueryTimeoutError, QueryValueError
from metrana.query import checks
from metrana.query.scope import Scope
from metrana.store.databases import dialects
from metrana.store.databases.engine import open_for_reading
from metrana.store.location import StoreLike, StoreLocation

_Self = TypeVar("_Self", bound="Connected")
_Result = TypeVar("_Result")


class Connected:
    def __init__(
        self,
        store: StoreLike = None,
        *,
        workspace_name: str = "default",
        project_name: str = "default",
        max_series: int = 256,
        max_points: int = 1_000_000,
        timeout_secs: float | None = None,
    ) -> None:
        self._configure(workspace_name, project_name, max_series, max_points)
        if timeout_secs is not None and not 0 < checks.number(timeout_secs, "timeout_secs") < 1e9:
            raise QueryValueError(f"timeout_secs must be a positive number of seconds, not {timeout_secs}")
        self._timeout_secs = timeout_secs
        self._location = StoreLocation.of(store)
        self._engine = open_for_reading(self._location)

    def _configure(self, workspace_name: object, project_name: object, max_series: object, max_points: object) -> None:
        self._workspace = checks.text(workspace_name, "workspace_name")
        self._project = checks.text(project_name, "project_name")
        self._max_series = checks.integer(max_series, "max_series", 1)
        self._max_points = checks.integer(max_points, "max_points", 1)

    @property
    def engine(self) -> sa.Engine:
        """The read-only SQLAlchemy engine, on which the statements of `sql` run."""
        return self._engine

    def scoped(
        self: _Self,
        *,
        workspace_name: str | None = None,
        project_name: str | None = None,
        max_series: int | None = None,
        max_points: int | None = None,
    ) -> _Self:
        """A client on the same connections with other settings."""
        given = (workspace_name, project_name, max_series, max_points)
        own = (self._workspace, self._project, self._max_series, self._max_points)
        other = copy.copy(self)
        other._configure(*(old if new is None else new for new, old in zip(given, own, strict=True)))
        return other

    def close(self) -> None:
        """Close the connections."""
        self._engine.dispose()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._location)!r}, project_name={self._project!r})"

    @contextmanager
    def _snapshot(self, project_name: str | None) -> Iterator[Scope]:
        project = self._project if project_name is None else checks.text(project_name, "project_name")
        try:
            with self._engine.connect() as connection, dialects.time_limit(connection, self._timeout_secs):
                yield Scope(connection, self._workspace, project, self._max_series, self._max_points)
        except RecursionError:
            raise QueryValueError("the query is nested too deeply") from None
        except sa.exc.DBAPIError as error:
            if dialects.is_timeout(error) and self._timeout_secs is not None:
                message = f"the query took more than {self._timeout_secs:g} seconds: narrow the range or the selection"
                raise QueryTimeoutError(message) from None
            if dialects.is_too_complex(error):
                raise QueryValueError(f"the query is too complex for the database: {error.orig}") from None
            raise MetranaStoreError(f"cannot read the store {self._location}: {error.orig}") from error

    def _answer(self, project_name: str | None, question: Callable[[Scope], _Result]) -> _Result:
        with self._snapshot(project_name) as scope:
            result = question(scope)
        if isinstance(result, pd.DataFrame):
            result.attrs["warnings"] = list(scope.warnings)
        emit_warnings(scope)
        return result


def emit_warnings(scope: Scope) -> None:
    """At the caller's own line."""
    level = 1
    frame: FrameType | Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__)):
        frame, level = frame.f_back, level + 1
    for message, category in scope.warnings.items():
        warnings.warn(message, category, stacklevel=level)
