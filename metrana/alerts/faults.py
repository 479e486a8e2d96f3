"""The faults of one run, as it grows."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from metrana.diagnose.diagnosis import lines_of
from metrana.explain.lookout import GROWTH
from metrana.explain.watching import News, Watcher
from metrana.query import QueryClient

# A live run is diagnosed again once it has grown, or after this long if it has only run-level series. Less finds a
# fault sooner, and costs more.
_SECS_WITHOUT_RL_STEPS = 60.0

_Row = dict[Any, Any]  # of a diagnosis's findings


class Finding(NamedTuple):
    text: str
    check: str | None  # None for a change that is no fault
    rl_step: int  # by when it had begun
    is_fall: bool = False  # it also tells of a fall, which this fault caused


class Suspicion(NamedTuple):
    """The faults of the last diagnosis, and from when the next is due."""

    checks: Sequence[str] = ()
    next_rl_step: float = 0.0
    next_time: float = 0.0


class RunWatcher:
    """`Watcher` tells of changes and of the first NaN, and `diagnose` of every other fault. Each is told once."""

    def __init__(
        self, client: QueryClient, run: str, series: str, filter: str | None, evaluation: bool | None, max_episodes: int
    ) -> None:
        self.changes = Watcher(client.scoped(evaluation=evaluation)._reader, run, series, filter, max_episodes)
        self._client, self._run, self._max_episodes = client, run, max_episodes
        self._begin()

    def _begin(self) -> None:
        self.suspicion = Suspicion()
        self._told = {"change", "non_finite"}

    def look(self, *, is_live: bool) -> list[Finding]:
        attempt = self.changes.attempt
        news = self.changes.look(is_live=is_live)
        if attempt not in (None, self.changes.attempt):
            self._begin()
        latest = self._client.get_rl_info(self._run).latest_rl_step
        has_grown = time.time() >= self.suspicion.next_time if latest is None else latest >= self.suspicion.next_rl_step
        is_due = has_grown or not is_live or any(one.is_fatal and not one.is_non_finite for one in news)
        suspected, latest = self.suspicion.checks, latest or 0
        rows = self._diagnose(latest) if is_due else []
        told = [self._of_news(one, rows, latest) for one in news]
        # Each look is another chance of a false alarm, so while the run is live a fault must show twice in a row.
        sure = [one for one in rows if one["severity"] == "fault" and (not is_live or one["check"] in suspected)]
        new = [one for one in sure if one["check"] not in self._told]
        self._told |= {one["check"] for one in new}
        return told + [Finding("\n".join(lines_of(one)), one["check"], _start(one, latest)) for one in new]

    def _diagnose(self, latest: int) -> list[_Row]:
        rows = self._client.diagnose(self._run, max_episodes=self._max_episodes).findings.to_dict("records")
        due = max(latest * (1 + GROWTH), latest + 1), time.time() + _SECS_WITHOUT_RL_STEPS
        self.suspicion = Suspicion([one["check"] for one in rows if one["severity"] == "fault"], *due)
        return rows

    def _of_news(self, news: News, rows: list[_Row], latest: int) -> Finding:
        """A lasting fall counts as the fault that caused it, so that the two are one alert."""
        if news.is_non_finite or not news.is_fatal:
            return Finding(news.text, "non_finite" if news.is_non_finite else None, latest)
        if (cause := _cause_of_fall(news.steps, rows)) is None:
            return Finding(news.text, "change", latest)
        lines = [] if cause["check"] in self._told else lines_of(cause)
        self._told.add(cause["check"])
        return Finding("\n".join([*lines, news.text]), cause["check"], _start(cause, latest), is_fall=True)


def _cause_of_fall(steps: tuple[int, int], rows: list[_Row]) -> _Row | None:
    """`diagnose` lists a fall as a `change` only if none of its faults accounts for it."""
    begun = [one for one in rows if _start(one, 0) <= steps[1]]
    if any(one["check"] == "change" and one["to_rl_step"] >= (steps[0] + steps[1]) / 2 for one in begun):
        return None
    faults = [one for one in begun if one["severity"] == "fault" and one["check"] != "change"]
    return min(faults, key=lambda one: abs(_start(one, 0) - steps[0]), default=None)


def _start(row: _Row, latest: int) -> int:
    return row["from_rl_step"] if isinstance(row["from_rl_step"], int) else latest
