"""What a transfer shows while it works, and what it returns."""

from dataclasses import dataclass
from typing import Any

from tqdm import tqdm


@dataclass(frozen=True)
class Transferred:
    """A run, and the number of its points that were imported, exported or copied. 0 means that nothing was new."""

    run: str
    points: int


def progress_bar(progress: bool | None, title: str, total: int, unit: str) -> Any:
    """With `progress=None` it shows only on a terminal."""
    disable = None if progress is None else not progress
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=disable, leave=False)
