"""What every query goes through: one snapshot of the store, its errors put in our words, and its warnings."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Literal, TypeVar

import numpy as np
import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import MetranaStoreError, MetranaWarning, QueryTimeoutError, QueryValueError, worded_for
from metrana.read import checks
from metrana.read.scope import Scope
from metrana.store.databases.engine import database_of
from metrana.store.databases.joins import reusing_aliases
from metrana.store.formats.revisions import revision_of
from metrana.store.location import StoreLocation
from metrana.store.server_connection import ServerConnection

_Result = TypeVar("_Result")

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_collected: ContextVar[list[MetranaWarning] | None] = ContextVar("collected_warnings", default=None)


@dataclass(frozen=True)
class Reader:
    """The connections and settings behind a `QueryClient`. Threads may share one."""

    location: StoreLocation
    source: sa.Engine | ServerConnection
    workspace: str
    project: str
    max_series: int
    max_points: int
    timeout_secs: float | None
    evaluation: bool | None = None
    advice_for: Literal["portal"] | None = None  # who reads the advice in `attrs["warnings"]`, if not a Python user
    sees_one_workspace: bool = False  # so that nothing names a run or a project of another

    @property
    def server(self) -> ServerConnection | None:
        return self.source if isinstance(self.source, ServerConnection) else None

    @property
    def engine(self) -> sa.Engine:
        if isinstance(self.source, ServerConnection):
            raise MetranaStoreError(f"`sql` and `engine` need the database itself, and {self.location} is a server")
        return self.source

    def evaluation_or_default(self, evaluation: object) -> bool | None:
        """A call's `evaluation` argument, checked. None stands for the reader's own setting."""
        if evaluation is not None and not isinstance(evaluation, bool | np.bool_):
            raise checks.wrong_type("evaluation", "True, False or None", evaluation)
        return self.evaluation if evaluation is None else bool(evaluation)

    @contextmanager
    def snapshot(self, project_name: str | None = None, evaluation: bool | None = None) -> Iterator[Scope]:
        """A scope that sees the store as it is now. Its warnings are left to the caller."""
        project = self.project if project_name is None else checks.text(project_name, "project_name")
        evaluation, database = self.evaluation_or_default(evaluation), database_of(self.engine)
        try:
            with self.engine.connect() as connection, database.time_limit(connection, self.timeout_secs):
                revision_of(connection)  # refuses a newer format, and keeps an upgrade waiting
                yield Scope(
                    connection=connection,
                    workspace=self.workspace,
                    project=project,
                    max_series=self.max_series,
                    max_points=self.max_points,
                    evaluation=evaluation,
                    sees_one_workspace=self.sees_one_workspace,
                )
        except RecursionError:
            raise QueryValueError("the query is nested too deeply") from None
        except sa.exc.DBAPIError as error:
            if database.is_timeout(error) and self.timeout_secs is not None:
                message = f"the query took more than {self.timeout_secs:g} seconds: narrow the range or the selection"
                raise QueryTimeoutError(message) from None
            if database.is_too_complex(error):
                raise QueryValueError(f"the query is too complex for the database: {error.orig}") from None
            raise MetranaStoreError(f"cannot read the store {self.location}: {error.orig}") from error

    def answer(
        self, question: Callable[[Scope], _Result], project_name: str | None = None, evaluation: bool | None = None
    ) -> _Result:
        """Ask a question of one snapshot, and issue the warnings that it gave."""
        with self.snapshot(project_name, evaluation) as scope, reusing_aliases():
            result = question(scope)
        if isinstance(result, pd.DataFrame):
            result.attrs["warnings"] = [
                worded_for(self.advice_for, warning) if self.advice_for else str(warning)
                for warning in scope.warnings.values()
            ]
        issue_warnings(scope)
        return result

    def statement(
        self, build: Callable[[Scope], _Result], project_name: str | None = None, evaluation: bool | None = None
    ) -> _Result:
        """Build a statement for the user to run later. It shares no alias with others, as they may be combined."""
        with self.snapshot(project_name, evaluation) as scope:
            scope.builds_only = True
            statement = build(scope)
        issue_warnings(scope)
        return statement


def issue_warnings(scope: Scope) -> None:
    warn_at_caller(scope.warnings.values())


@contextmanager
def collecting_warnings() -> Iterator[list[MetranaWarning]]:
    """For a server: the warnings of this thread's queries go to the list, and are not issued."""
    collected: list[MetranaWarning] = []
    before = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(before)


def warn_at_caller(given: Iterable[MetranaWarning]) -> None:
    """Issue them at the line where the user's code called this package."""
    if (collected := _collected.get()) is not None:
        collected += given
        return
    level = 1
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    for warning in given:
        warnings.warn(warning, stacklevel=level)
