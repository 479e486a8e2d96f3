"""The faults of one run, as it grows."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from metrana.diagnose.diagnosis import lines_of
from metrana.explain.watching import Watcher
from metrana.query import QueryClient

# A live run is diagnosed again once it has grown by this factor. A smaller one finds a fault sooner, and costs more.
_GROWTH = 1.05
_SECS_WITHOUT_RL_STEPS = 60.0  # the same, for a run that has only run-level series


class Finding(NamedTuple):
    text: str
    check: str | None  # None for a change that is no fault
    rl_step: int  # by when it had begun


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
        self.suspicion = Suspicion()
        self._told = {"change", "non_finite"}

    def look(self, *, is_live: bool) -> list[Finding]:
        news = self.changes.look(is_live=is_live)
        latest = self._client.get_rl_info(self._run).latest_rl_step
        checks = ["non_finite" if one.is_non_finite else "change" if one.is_fatal else None for one in news]
        told = [Finding(one.text, check, latest or 0) for one, check in zip(news, checks, strict=True)]
        has_grown = time.time() >= self.suspicion.next_time if latest is None else latest >= self.suspicion.next_rl_step
        if has_grown or not is_live:
            told += self._diagnose(is_live, latest or 0)
        return told

    def _diagnose(self, is_live: bool, latest: int) -> list[Finding]:
        """Each look is another chance of a false alarm, so while the run is live a fault must show twice in a row."""
        findings = self._client.diagnose(self._run, max_episodes=self._max_episodes).findings
        faults = findings[findings["severity"] == "fault"].to_dict("records")
        sure = [one for one in faults if not is_live or one["check"] in self.suspicion.checks]
        new = [one for one in sure if one["check"] not in self._told]
        due = max(latest * _GROWTH, latest + 1), time.time() + _SECS_WITHOUT_RL_STEPS
        self.suspicion = Suspicion([one["check"] for one in faults], *due)
        self._told |= {one["check"] for one in new}
        starts = [one["from_rl_step"] if isinstance(one["from_rl_step"], int) else latest for one in new]
        return [Finding("\n".join(lines_of(one)), one["check"], at) for one, at in zip(new, starts, strict=True)]
