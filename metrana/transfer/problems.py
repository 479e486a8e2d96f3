"""What a transfer tells its user: its progress, and errors and warnings that say where in a file the cause is."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from metrana.model.errors import MetranaValidationError, MetranaWarning

Advance = Callable[[int], object]  # moves a progress bar


class UnreadableFileError(MetranaValidationError):
    """The cause lies in one file alone, so the others of its folder can still be imported."""

    path: str | Path


def warn(message: str) -> None:
    warnings.warn(message, MetranaWarning, stacklevel=3)


class Place(NamedTuple):
    """A file or a frame, and what its positions are called."""

    name: str | Path
    unit: str = "line"

    def error(self, cause: str, position: int | None = None) -> UnreadableFileError:
        error = UnreadableFileError(self._message(cause, position))
        error.path = self.name
        return error

    def conflict(self, cause: str, position: int | None = None) -> MetranaValidationError:
        """The file can be read, but does not agree with the store or the options. That stops the whole import."""
        return MetranaValidationError(self._message(cause, position))

    @contextmanager
    def blamed(self, position: int | None = None) -> Iterator[None]:
        """Say of a validation error in the block that it is about this place."""
        try:
            yield
        except MetranaValidationError as error:
            raise self.error(str(error), position) from error

    def warn(self, cause: str, position: int | None = None) -> None:
        warn(self._message(cause, position))

    def warn_of_cut(self, position: int) -> None:
        self.warn(f"this last {self.unit} is cut off, so it is left out; everything before it is kept", position)

    def _message(self, cause: str, position: int | None) -> str:
        return f"{self.name}: {cause}" if position is None else f"{self.name}, {self.unit} {position}: {cause}"


def progress_bar(progress: bool | None, title: str, total: int, unit: str) -> tqdm:
    disable = None if progress is None else not progress  # with None, it shows only on a terminal
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=disable, leave=False)


def option(flag: str, argument: str) -> str:
    """An option as the command line and as Python spell it."""
    return f"{flag} (in Python, {argument})"


def column_option(role: str, column: str) -> str:
    return option(f"--column {role}={column}", f"columns={ {role: column or None}!r}")


ANOTHER_NAME = option("--run-name", "run_name=")
A_LABEL = option("--label NAME", "labels=[...]")
REPLACE = option("--replace", "replace=True")
