"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from metrana.model.errors import MetranaMissingExtraError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing module in the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MetranaMissingExtraError(
            f"{error.name!r} is not installed. It comes with the {extra!r} extra of metrana-sql: "
            f'run pip install ".[{extra}]" in a clone, or add [{extra}] to the way you installed it.'
        ) from error
