"""The traces of open episodes, held in memory until it is known whether to keep them."""

import logging
import math
import struct
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from metrana.model.keep import Keep
from metrana.model.series import SeriesIdentity
from metrana.store.records.trace_parts import Allowance, HeldTraces, TraceParts
from metrana.store.traces.trace_packing import Layout, Section
from metrana.write.calls.state import Calls
from metrana.write.traces.choosing import Chooser

_log = logging.getLogger("metrana")

_CHUNK_BYTES = 2048  # beyond which rows go in a new chunk: one that grew for ever would be copied over and over
_SLACK = 1.125  # chunks take up to about this much more than they hold
_POSITION = struct.Struct("<qq")  # with which a row begins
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
        "size",
        "so_far",
        "spilt",
    )

    def __init__(self, environment: str, number: int) -> None:
        self.environment, self.number = environment, number
        self.rows: dict[Layout, list[bytearray]] = {}
        self.size = 0
        self.finals: tuple[Section, ...] = ()
        self.reset_state: str | None = None
        self.first_step = 0  # before which some rows have been dropped
        self.so_far = math.nan  # its return
        self.non_finite = False
        self.faulty: tuple[SeriesIdentity, ...] = ()  # the traces whose first non-finite value has been noted
        self.spilt = (0, 0)  # the position of the last rows that were stored early

    def last_step(self) -> tuple[int, int]:
        """The env step and the RL step of its latest row, even if that has been stored already."""
        lasts = (
            _POSITION.unpack(chunks[-1][-layout.row_bytes :][: _POSITION.size]) for layout, chunks in self.rows.items()
        )
        return max([self.spilt, *lasts])

    def keep_last(self, part: float) -> None:
        """Drop all but about this part of the rows."""
        for layout, chunks in self.rows.items():
            count = sum(map(len, chunks)) // layout.row_bytes
            if surplus := (count - max(int(count * part), 1)) * layout.row_bytes:
                self.size -= surplus
                ends = list(accumulate(map(len, chunks)))
                whole = bisect_right(ends, surplus)
                chunks[: whole + 1] = [chunks[whole][surplus - ends[whole] :]]
                self.first_step = max(self.first_step, _POSITION.unpack_from(chunks[0])[0])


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
        if (chunks := episode.rows.get(layout)) is None:
            episode.rows[layout] = [bytearray(rows)]
        elif len(chunks[-1]) < _CHUNK_BYTES:
            chunks[-1] += rows
        else:
            chunks.append(bytearray(rows))
        episode.size += len(rows)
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
            pace = sign * episode.so_far / (episode.last_step()[0] + 1)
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
        self._bytes -= episode.size
        place = episode.environment, episode.number, int(self._evaluation)
        held = HeldTraces(*place, episode.rows, episode.finals, episode.reset_state, episode.first_step, episode.size)
        episode.rows, episode.finals, episode.reset_state, episode.size = {}, (), None, 0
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
        sizes = np.array([episode.size for episode in episodes])
        ascending = np.sort(sizes)
        if self._keeps_all:  # the largest are stored as far as they have got
            stay = np.searchsorted(np.cumsum(ascending), limit * _AFTER_SHRINKING, side="right")
            largest = [episodes[index] for index in np.argsort(sizes, kind="stable")[stay:].tolist()]
            for episode in largest:
                episode.spilt = episode.last_step()
            self._store(calls, [self._release(episode) for episode in largest], [])
            return
        # The short episodes stay whole, and the others share what is left evenly.
        left = limit * _AFTER_SHRINKING - (np.cumsum(ascending) - ascending)
        most = float(np.max(left / np.arange(len(sizes), 0, -1)))
        for episode, size in zip(episodes, sizes.tolist(), strict=True):
            if size > most:
                episode.keep_last(most / size)
        self._bytes = sum(episode.size for episode in episodes)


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
