"""Choosing the few episodes that keep their traces."""

import heapq
import math
import random
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

_Episode = TypeVar("_Episode")

_PLACES = 5  # in a cohort: three for the worst, one for the best, and one drawn by lot
_LEAST_COHORT = 20
_RESERVE = 20  # episodes with a non-finite value that may be kept beyond the share, so that a few cost no place
_LEAST_LEFT_OPEN = 16
_MOST_NON_FINITE_LEFT_OPEN = 100


class Chooser(Generic[_Episode]):
    """Takes ended episodes in cohorts of contemporaries, and chooses a share of each. It holds only the leaders."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._size = max(math.ceil(_PLACES / max(share, 1e-12)), _LEAST_COHORT)
        self._places = round(share * self._size)
        self._reserve = _RESERVE if share else 0
        self._lots = random.Random(0)  # never the training's own random numbers
        self._count = 0  # of the episodes in this cohort
        self._begin_cohort()

    def offer(self, episode: _Episode, low: float, high: float, non_finite: bool) -> Sequence[_Episode]:
        """Take an episode, and give those that are chosen now.

        `low` and `high` are its worst and best result among its agents, lower being worse; NaN if it has none.
        """
        chosen: list[_Episode] = []
        number, self._count = self._count, self._count + 1
        if non_finite and (self._reserve or self._taken < self._places):
            self._taken += not self._reserve
            self._reserve = max(self._reserve - 1, 0)
            chosen.append(episode)  # at once, since the process may not live to the cohort's end
        else:
            if not math.isnan(low):
                _lead(self._worst, (-low, number, episode), self._places)
                _lead(self._best, (high, number, episode), self._places // _PLACES)
            else:
                _lead(self._unranked, (self._lots.random(), number, episode), self._places)
            if number in self._winning:
                self._won.append((0.0, number, episode))
        if self._count == self._size:
            if not self._taken and self._places:
                self._reserve = min(self._reserve + 1, _RESERVE)
            chosen += self.close_cohort()
        return chosen

    def close_cohort(self) -> list[_Episode]:
        """Choose among the episodes that were offered since the last cohort, however few."""
        free = max(min(math.ceil(self._share * self._count), self._places) - self._taken, 0)
        worst, best = sorted(self._worst, reverse=True), sorted(self._best, reverse=True)
        first = self._places - 2 * (self._places // _PLACES)
        ranked = [*worst[:first], *best, *self._won, *worst[first:], *self._unranked]
        self._begin_cohort()
        return list({number: episode for _, number, episode in ranked}.values())[:free]

    def among_open(self, episodes: Iterable[tuple[_Episode, float, bool]]) -> list[_Episode]:
        """Choose among episodes that will never end, each with how well it was going and whether it is non-finite."""
        ranked = sorted(episodes, key=lambda offered: math.inf if math.isnan(offered[1]) else offered[1])
        places = max(math.ceil(self._share * len(ranked)), _LEAST_LEFT_OPEN) if self._share else 0
        non_finite = [episode for episode, _, flag in ranked if flag and places]
        others = [episode for episode, _, flag in ranked if not flag]
        return [*non_finite[: max(places, _MOST_NON_FINITE_LEFT_OPEN)], *others[: max(places - len(non_finite), 0)]]

    def _begin_cohort(self) -> None:
        self._count = 0
        self._taken: int = 0  # by episodes with a non-finite value
        self._winning: set[int] = set(self._lots.sample(range(self._size), self._places // _PLACES))
        self._worst: list[tuple[float, int, _Episode]] = []
        self._best: list[tuple[float, int, _Episode]] = []
        self._won: list[tuple[float, int, _Episode]] = []
        self._unranked: list[tuple[float, int, _Episode]] = []  # they fill the places that are left


def _lead(heap: list[tuple[float, int, _Episode]], entry: tuple[float, int, _Episode], size: int) -> None:
    """Keep the highest entries."""
    if len(heap) < size:
        heapq.heappush(heap, entry)
    elif heap and entry[0] > heap[0][0]:
        heapq.heapreplace(heap, entry)
