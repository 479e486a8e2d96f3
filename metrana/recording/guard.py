"""A logging fault never stops training, unless the user asks for that."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from metrana.model.errors import MetranaError, MetranaValidationError, MetranaWarning


class RecordingError(MetranaValidationError):
    """A fault met under `strict=True`. The original is its `__cause__`."""


class Guard:
    """Turns faults into one warning for each subject and kind of error, or into an error if `strict`."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._warned: set[object] = set()

    def report(self, subject: str, error: Exception) -> None:
        """Report that `subject`, such as "metric 'speed'", could not be recorded."""
        if isinstance(error, RecordingError):
            raise error
        message = f"Could not record {subject}: {type(error).__name__}: {error}"
        if self.strict:
            raise RecordingError(message) from error
        # The error's text often holds a value or a step, so it cannot tell one cause from another.
        # A closed run or a broken store is one cause, however many subjects meet it.
        of_the_run = isinstance(error, MetranaError) and not isinstance(error, MetranaValidationError)
        self.warn((None if of_the_run else subject, type(error)), f"{message} (shown once; training carries on)")

    def warn(self, cause: object, message: str) -> None:
        """Warn once for `cause`, of something that is no error even under `strict`."""
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, MetranaWarning, stacklevel=3)

    @contextmanager
    def watch(self, subject: str) -> Iterator[None]:
        """Report what the block raises. It costs a microsecond, so per-step code uses `try` and `report`."""
        try:
            yield
        except Exception as error:
            self.report(subject, error)
