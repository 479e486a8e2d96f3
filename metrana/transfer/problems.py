"""Errors and warnings that say where in a file the cause is."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from metrana.model.errors import MetranaValidationError, MetranaWarning


class Place(NamedTuple):
    """A file or a frame, and what its positions are called."""

    name: str
    unit: str = "line"

    def error(self, cause: str, position: int | None = None) -> MetranaValidationError:
        return MetranaValidationError(self._message(cause, position))

    @contextmanager
    def blamed(self, position: int | None = None) -> Iterator[None]:
        """Say of a validation error in the block that it is about this place."""
        try:
            yield
        except MetranaValidationError as error:
            raise self.error(str(error), position) from error

    def warn(self, cause: str, position: int | None = None) -> None:
        warnings.warn(self._message(cause, position), MetranaWarning, stacklevel=2)

    def warn_of_cut(self, position: int) -> None:
        self.warn(f"this last {self.unit} is cut off, so it is left out; everything before it is kept", position)

    def _message(self, cause: str, position: int | None) -> str:
        return f"{self.name}: {cause}" if position is None else f"{self.name}, {self.unit} {position}: {cause}"


def option(flag: str, argument: str) -> str:
    """An option as the command line and as Python spell it."""
    return f"{flag} (in Python, {argument})"


def column_option(role: str, column: str) -> str:
    return option(f"--column {role}={column}", f"columns={ {role: column or None}!r}")


def shown(cell: object) -> str:
    text = str(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")


ANOTHER_NAME = option("--run-name", "run_name=")
REPLACE = option("--replace", "replace=True")
