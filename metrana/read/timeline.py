"""Anchors and ranges on a run's timeline. Ranges include both ends, and `None` leaves an end open."""

from dataclasses import dataclass, fields

from metrana.model.errors import QueryValueError
from metrana.read import checks


@dataclass(frozen=True)
class _Anchor:
    number: int

    def __post_init__(self) -> None:
        self.__dict__["number"] = checks.integer(self.number, f"the number of {type(self).__name__}")

    @property
    def _ends(self) -> tuple[int, int]:
        return self.number, self.number


class Episode(_Anchor):
    """One episode of each environment."""


class RLStep(_Anchor):
    """One RL step."""


@dataclass(frozen=True)
class Range:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            self.__dict__[field.name] = checks.optional_integer(whole, field.name)
        low, high = self._ends
        if low is not None and high is not None and low > high:
            raise QueryValueError(f"{self!r} ends before it starts")

    @property
    def _ends(self) -> tuple[int | None, int | None]:
        low, high = (getattr(self, field.name) for field in fields(self))
        return low, high


@dataclass(frozen=True)
class EpisodeRange(Range):
    """A range of episodes."""

    from_episode: int | None = None
    to_episode: int | None = None


@dataclass(frozen=True)
class RLStepRange(Range):
    """A range of RL steps."""

    from_rl_step: int | None = None
    to_rl_step: int | None = None


@dataclass(frozen=True)
class StepRange(Range):
    """A range of a run-level series' steps."""

    from_step: int | None = None
    to_step: int | None = None


@dataclass(frozen=True)
class TotalStepRange(Range):
    """A range of total environment steps: each RL step stands at its value of the series `total_env_steps`."""

    from_step: int | None = None
    to_step: int | None = None


@dataclass(frozen=True)
class WallTimeRange(Range):
    """A range of whole seconds since the run began: each RL step stands at the time of its `total_env_steps` point."""

    from_secs: int | None = None
    to_secs: int | None = None


At = Episode | RLStep | EpisodeRange | RLStepRange
XRange = EpisodeRange | RLStepRange | TotalStepRange | WallTimeRange


def as_range(at: At | None) -> EpisodeRange | RLStepRange | None:
    """An anchor as the range that holds only it."""
    if isinstance(at, Episode | RLStep):
        return (EpisodeRange if isinstance(at, Episode) else RLStepRange)(at.number, at.number)
    return at
