"""The `keep` option, which says which episodes keep their traces. `write/traces/choosing.py` applies it."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from metrana.model.errors import MetranaValidationError


@dataclass(frozen=True, kw_only=True)
class Keep:
    """Which episodes keep their traces, for the `keep` option. Series, text and video are always kept.

    A run keeps every episode's traces until it has stored `all_until_mb` of them, and from then on about a `share` of
    the episodes: the worst of their time, the best, and a random few. The episode in which a NaN or an infinity began,
    and the worst before it, are kept besides.

    Args:
        all_until_mb: Megabytes of stored traces up to which every episode is kept.
        share: The part of the later episodes that is kept, from 0 to 1. With 1, nothing is ever left out.
        open_mb: Megabytes that the open episodes may take, in memory and in a temporary file. Beyond that, the longest
            keep only the last steps of their largest traces.
        rank_by: The episode result that says how good an episode was, such as "episode_length" or "terms/collision".
        worst: Whether its "lowest" or its "highest" values are the worst.

    Examples:
        >>> keep = metrana.Keep(all_until_mb=20, share=0.05, rank_by="terms/collision", worst="highest")
        >>> metrana.init("ppo-1", keep=keep).close()
    """

    all_until_mb: float = 100
    share: float = 0.01
    open_mb: float = 512
    rank_by: str = "episode_reward"
    worst: Literal["lowest", "highest"] = "lowest"

    def __post_init__(self) -> None:
        for name, most, meaning in (
            ("all_until_mb", math.inf, "a number of megabytes"),
            ("share", 1, "a number from 0 to 1"),
            ("open_mb", math.inf, "a number of megabytes"),
        ):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
                raise MetranaValidationError(f"Keep's {name} must be {meaning}, not {value!r}.")
            object.__setattr__(self, name, float(value))
        if not isinstance(self.rank_by, str) or not self.rank_by:
            raise MetranaValidationError(f"Keep's rank_by must be the name of an episode result, not {self.rank_by!r}.")
        if self.worst not in ("lowest", "highest"):
            raise MetranaValidationError(f"Keep's worst must be 'lowest' or 'highest', not {self.worst!r}.")


def as_keep(given: object) -> Keep:
    """What the `keep` option means: None is the default, and "all" leaves nothing out."""
    if given is None:
        return Keep()
    if isinstance(given, Keep):
        return given
    if isinstance(given, str) and given == "all":
        return Keep(share=1)
    raise MetranaValidationError(f"keep must be 'all', a metrana.Keep or None, not {given!r}.")
