"""Which episodes keep their traces: a share of each cohort, and those in which a non-finite value began.

A *cohort* is some consecutive ended episodes, which compete for a fixed number of *places*. An *outbreak* is a NaN or
an infinity that appears after enough finite episodes, with all its repeats in the episodes that follow.

`keeping.py` acts on these choices, and makes those among episodes that have not ended. `model/keep.py` has the options.
"""

import heapq
import math
import random
from dataclasses import dataclass

EpisodeId = tuple[str, int]  # its environment and its number
Moment = tuple[int, int]  # an RL step, and the order within it
NonFiniteCause = tuple[str, bool]  # the name of what was not finite, and whether it was NaN rather than infinite

_Ranking = list[tuple[float, int, EpisodeId]]  # a heap of the highest scores, each with its position in the cohort

# Of each five places in a cohort, three are for the worst, one for the best and one is drawn at random. More places
# would make cohorts longer, and so compare episodes from different stages of training.
_PLACES = 5
_LEAST_COHORT = 20  # at a large share, shorter cohorts would round the share badly
_RESERVE = 20  # non-finite episodes kept beyond the share: enough to see how a NaN spread, and few beside a run
# Each outbreak of one cause needs this many times more clean episodes before it than the last did. Less would keep more
# episodes of a series that is often NaN; more could miss a second fault's start.
_BACKOFF = 4


class Chooser:
    """Ranks ended episodes in cohorts, which are consecutive and of equal size, and chooses a share of each."""

    def __init__(self, share: float) -> None:
        self.cohort_size = max(math.ceil(_PLACES / max(share, 1e-12)), _LEAST_COHORT)
        self._share = share
        self._places = round(share * self.cohort_size)
        self._random = random.Random(0)  # never the training's random numbers
        self._chosen: list[EpisodeId] = []
        self._begin_cohort()

    def offer(self, episode: EpisodeId, low: float, high: float, non_finite_since: Moment | None) -> None:
        """`low` and `high` are its worst and best finite result among its agents, lower being worse; NaN for none."""
        position = self._count
        if not math.isnan(low):
            _rank(self._worst, (-low, position, episode), self._places)
            _rank(self._best, (high, position, episode), self._places // _PLACES)
        elif non_finite_since is None:
            _rank(self._unranked, (self._random.random(), position, episode), self._places)
        if non_finite_since is not None and len(self._non_finite) < self._places:
            self._non_finite.append(episode)
        if position in self._drawn_positions:
            self._drawn.append(episode)
        self.count_without_ranking()

    def count_without_ranking(self) -> None:
        self._count += 1
        if self._count == self.cohort_size:
            self.close_cohort()

    def worst(self) -> list[EpisodeId]:
        """The episodes that hold the places for the worst in the cohort under way."""
        return _in_order(self._worst)[: self._places - 2 * (self._places // _PLACES)]

    def candidates(self) -> list[EpisodeId]:
        """The episodes that hold a place in the cohort under way. One that is not among them is out for good."""
        by_priority = [*self.worst(), *self._non_finite, *_in_order(self._best), *self._drawn]
        by_priority += [*_in_order(self._worst), *_in_order(self._unranked)]
        return list(dict.fromkeys(by_priority))[: self._places]

    def close_cohort(self) -> None:
        """Choose among the episodes since the last cohort, however few they are."""
        self._chosen += self.candidates()[: math.ceil(self._share * self._count)]
        self._begin_cohort()

    def take_chosen(self) -> list[EpisodeId]:
        """The choice of the cohorts that have closed since the last call."""
        chosen, self._chosen = self._chosen, []
        return chosen

    def _begin_cohort(self) -> None:
        self._count = 0
        self._drawn_positions = set(self._random.sample(range(self.cohort_size), self._places // _PLACES))
        self._drawn: list[EpisodeId] = []
        self._non_finite: list[EpisodeId] = []
        self._worst: _Ranking = []
        self._best: _Ranking = []
        self._unranked: _Ranking = []  # they have no result to rank by, and fill the places that are left


def _rank(ranking: _Ranking, entry: tuple[float, int, EpisodeId], size: int) -> None:
    if len(ranking) < size:
        heapq.heappush(ranking, entry)
    elif ranking and entry[0] > ranking[0][0]:
        heapq.heapreplace(ranking, entry)


def _in_order(ranking: _Ranking) -> list[EpisodeId]:
    return [episode for _, _, episode in sorted(ranking, reverse=True)]


@dataclass
class _Outbreak:
    """The latest outbreak of one cause."""

    began_at: Moment
    clean_needed: int  # episodes that must end without this cause before its next appearance is a new outbreak
    clean_from: int = 0  # the count of ended episodes, less those that have ended clean since it last appeared


class Outbreaks:
    """Tells the episode in which a non-finite value began from the many to which it then spreads.

    Each cause has outbreaks of its own, so that a series that is always NaN hides nothing else.
    """

    def __init__(self, cohort_size: int) -> None:
        self._cohort_size = cohort_size
        self._latest: dict[NonFiniteCause, _Outbreak] = {}
        self._ended = 0
        self._reserve, self._reserve_used_at = _RESERVE, 0

    def count_ended(self, causes: tuple[NonFiniteCause, ...]) -> None:
        self._ended += 1
        for cause in causes:
            self._latest[cause].clean_from += 1

    def begins(self, cause: NonFiniteCause, moment: Moment) -> bool:
        """Note that a cause has appeared in one more episode, and say whether an outbreak begins there."""
        outbreak = self._latest.get(cause)
        if outbreak is None or self._ended - outbreak.clean_from >= outbreak.clean_needed:
            clean_needed = _BACKOFF * (outbreak.clean_needed if outbreak else 1)
            self._latest[cause] = _Outbreak(moment, min(clean_needed, self._cohort_size), self._ended)
            return True
        outbreak.clean_from = self._ended
        is_earlier = moment < outbreak.began_at  # other environments' steps of the same time may be logged later
        outbreak.began_at = min(outbreak.began_at, moment)
        return is_earlier

    def take_from_reserve(self) -> bool:
        """Whether one more non-finite episode may be kept beyond the share. Each clean cohort gives one back."""
        reserve = min(self._reserve + (self._ended - self._reserve_used_at) // self._cohort_size, _RESERVE)
        self._reserve, self._reserve_used_at = max(reserve - 1, 0), self._ended
        return reserve > 0
