"""The traces of open episodes, held in memory until it is known whether to keep them."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from metrana.model.keep import Keep
from metrana.model.series import SeriesIdentity
from metrana.store.records.trace_parts import Allowance, HeldTraces, TraceParts
from metrana.store.traces.trace_packing import Layout, Section
from metrana.write.calls.state import Calls
from metrana.write.traces.choosing import Chooser

_log = logging.getLogger("metrana")

_SLACK = 1.125  # a growing bytearray takes up to this much more than it holds
_SURE_BYTES = 128_000_000  # held back for longer parts, of traces that are sure to be kept
_AFTER_SHRINKING = 0.9  # of the limit, so that it is not met again at the next call


class OpenEpisode:
    """An episode's rows so far, for each set of traces that is logged together."""

    __slots__ = (
        "environment",
        "faulty",
        "finals",
        "first_step",
        "non_finite",
        "number",
        "reset_state",
        "rows",
        "so_far",
        "spilt",
    )

    def __init__(self, environment: str, number: int) -> None:
        self.environment, self.number = environment, number
        self.rows: dict[Layout, bytearray] = {}
        self.finals: tuple[Section, ...] = ()
        self.reset_state: str | None = None
        self.first_step = 0  # before which some rows have been dropped
        self.so_far = math.nan  # its return
        self.non_finite = False
        self.faulty: tuple[SeriesIdentity, ...] = ()  # the traces whose first non-finite value has been noted
        self.spilt = 0  # the RL step of the last rows that were stored early

    def size(self) -> int:
        return sum(map(len, self.rows.values()))

    def sections(self) -> list[Section]:
        return [Section(layout, np.frombuffer(data, layout.dtype)) for layout, data in self.rows.items()]

    def last_rl_step(self) -> int:
        return max([self.spilt, *(int(section.rows["rl_step"][-1]) for section in self.sections())])

    def keep_last(self, part: float) -> None:
        """Drop all but about this part of the rows."""
        for layout, data in self.rows.items():
            count = len(data) // layout.row_bytes
            if dropped := count - max(int(count * part), 1):
                del data[: dropped * layout.row_bytes]
                self.first_step = max(self.first_step, int.from_bytes(data[:8], "little"))


class OpenEpisodes:
    """The open episodes that one `Keep` judges together.

    Attributes:
        latest: Each environment's open episode.
    """

    def __init__(self, keep: Keep, evaluation: bool, allowance: Allowance) -> None:
        self.latest: dict[str, OpenEpisode] = {}
        self._keep, self._evaluation, self._allowance = keep, evaluation, allowance
        self._keeps_all = keep.share == 1 or math.isinf(keep.all_until_mb)
        self._chooser: Chooser[HeldTraces] = Chooser(keep.share)
        self._earlier: dict[tuple[str, int], OpenEpisode] = {}  # those that the block under way has left behind
        self._bytes = 0
        self._ranking_checked = self._keeps_all

    def find(self, environment: str, number: int) -> OpenEpisode | None:
        episode = self.latest.get(environment)
        return episode if episode and episode.number == number else self._earlier.get((environment, number))

    def append(self, environment: str, number: int, layout: Layout, rows: memoryview) -> None:
        episode = self.latest.get(environment)
        if episode is None or episode.number != number:
            episode = self._earlier.get((environment, number)) or self._begin(environment, number)
        if layout in episode.rows:
            episode.rows[layout] += rows
        else:
            episode.rows[layout] = bytearray(rows)
        self._bytes += len(rows)

    def finish(self, calls: Calls, ended: Sequence[tuple[str, int]], low: list[float], high: list[float]) -> None:
        """End a block: judge the episodes that ended or were abandoned, and keep the rest within their memory."""
        over = []
        for (environment, number), *ranks in zip(ended, low, high, strict=True):
            if episode := self.find(environment, number):
                over.append((episode, ranks))
                if self._earlier.pop((environment, number), None) is None:
                    del self.latest[environment]
        over += [(episode, [math.nan, math.nan]) for episode in self._earlier.values()]
        self._earlier = {}
        at_once: list[HeldTraces] = []
        chosen: list[HeldTraces] = []
        for episode, (worst, best) in over:
            at_once.append(held := self._release(episode))
            if not self._keeps_all:
                chosen += self._chooser.offer(held, worst, best, episode.non_finite)
        self._store(calls, at_once, chosen)
        self._shrink(calls)

    def end(self, calls: Calls) -> None:
        """The writer closes, so the episodes that are still open are judged as they stand."""
        sign, offered = 1 if self._keep.worst == "lowest" or self._keep.rank_by != "episode_reward" else -1, []
        for episode in sorted(self.latest.values(), key=lambda episode: not episode.non_finite):
            length = 1 + max((int(section.rows["env_step"][-1]) for section in episode.sections()), default=0)
            pace = sign * episode.so_far / length
            offered.append((self._release(episode), pace, episode.non_finite))
        self.latest = {}
        chosen = [] if self._keeps_all else [*self._chooser.close_cohort(), *self._chooser.among_open(offered)]
        self._store(calls, [held for held, _, _ in offered], chosen)

    def check_ranking(self, results: set[str]) -> None:
        if not self._ranking_checked and len(results) > 2:
            self._ranking_checked = True
            if self._keep.rank_by not in results:
                _log.warning(
                    "keep ranks episodes by %r, which the first to end do not have. They have: %s.",
                    self._keep.rank_by,
                    ", ".join(sorted(results)),
                )

    def _begin(self, environment: str, number: int) -> OpenEpisode:
        episode = OpenEpisode(environment, number)
        older, newer = self.latest.get(environment), episode
        if older is not None and older.number > number:  # another agent has got further in this block
            older, newer = episode, older
        if older is not None:
            self._earlier[environment, older.number] = older
        self.latest[environment] = newer
        return episode

    def _release(self, episode: OpenEpisode) -> HeldTraces:
        """Take an episode's rows out of it. Nothing changes them afterwards."""
        size = episode.size()
        self._bytes -= size
        place = episode.environment, episode.number, int(self._evaluation)
        held = HeldTraces(*place, episode.rows, episode.finals, episode.reset_state, episode.first_step, size)
        episode.rows, episode.finals, episode.reset_state = {}, (), None
        return held

    def _store(self, calls: Calls, at_once: list[HeldTraces], chosen: list[HeldTraces]) -> None:
        """`at_once` are stored while there is room for every episode; `chosen` in any case."""
        until = None if self._keeps_all else self._keep.all_until_mb * 1e6
        entries = [TraceParts.entry(held, self._allowance, None, counted=False) for held in chosen]
        if until is None or self._allowance.used < until:
            entries = [*(TraceParts.entry(held, self._allowance, until) for held in at_once), *entries]
        if entries:
            calls.add(entries)

    def _shrink(self, calls: Calls) -> None:
        limit = self._keep.open_mb * 1e6 / _SLACK
        if self._bytes <= (limit := min(limit, _SURE_BYTES) if self._keeps_all else limit):
            return
        episodes = list(self.latest.values())
        sizes = np.array([episode.size() for episode in episodes])
        ascending = np.sort(sizes)
        if self._keeps_all:  # the largest are stored as far as they have got
            stay = np.searchsorted(np.cumsum(ascending), limit * _AFTER_SHRINKING, side="right")
            largest = [episodes[index] for index in np.argsort(sizes, kind="stable")[stay:].tolist()]
            for episode in largest:
                episode.spilt = episode.last_rl_step()
            self._store(calls, [self._release(episode) for episode in largest], [])
            return
        # The short episodes stay whole, and the others share what is left evenly.
        left = limit * _AFTER_SHRINKING - (np.cumsum(ascending) - ascending)
        most = float(np.max(left / np.arange(len(sizes), 0, -1)))
        for episode, size in zip(episodes, sizes.tolist(), strict=True):
            if size > most:
                episode.keep_last(most / size)
        self._bytes = sum(episode.size() for episode in episodes)


class Shelves:
    """All of a writer's open episodes. Training and evaluation are judged apart."""

    def __init__(self) -> None:
        self._allowance = Allowance()
        self._shelves: dict[tuple[Keep, bool], OpenEpisodes] = {}

    def shelf(self, keep: Keep, evaluation: bool) -> OpenEpisodes:
        if (keep, evaluation) not in self._shelves:
            self._shelves[keep, evaluation] = OpenEpisodes(keep, evaluation, self._allowance)
        return self._shelves[keep, evaluation]

    def end(self, calls: Calls) -> None:
        for shelf in self._shelves.values():
            shelf.end(calls)
