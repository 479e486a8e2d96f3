"""How a training went: where its return fell, whether it learned, and how it stands beside its peers.

Most odd signals also occur in healthy runs. A check calls one a fault only if it goes with harm that is found here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from metrana.diagnose.figures import Figure, Text, between, joined, moved, say
from metrana.diagnose.series import Blocks, Series, stretches, z_score
from metrana.explain.facts import Span
from metrana.explain.stats.population import Ints, centred_in_groups

FEWEST_EPISODES = 20  # with fewer, nothing is said about how a run went
_SMALLEST_BLOCK = 5  # episodes
CLEAR = 4.0  # the z-score of a difference that is no accident, even if it was picked from some dozens
# Depths are parts of `Outcome.scale`. A shallower fall than this is the wandering of any learner.
SHALLOWEST = 0.2
# A fall lasts if it reaches the end of the run and covers this part of it. Less would call a late dip a collapse.
_LASTING = 0.08
# A fall of this depth, for this part of the run, is a collapse even if it passed. Lower figures would blame the
# forgetting that healthy learners recover from.
DEEP, LONG = 0.6, 0.25
# A run is behind if it is this far below the worst peer, and twice as far below the middle one.
_BEHIND = 0.12
MAY_BE_BROKEN = 6  # the worst of every so many peers is left out, since it may itself be broken
FAR_BEHIND = 0.3  # healthy seeds often differ by less
# A run has not learned if it has come less than this part of the way from its start to its own best episodes.
_LEAST_PROGRESS = 0.25
_SOLVED = 0.8  # a success rate


class Fall(NamedTuple):
    """The return left its level at `began`, had lost half of the depth at `halfway`, and was low until `last`."""

    began: int
    halfway: int
    last: int
    before: Figure
    after: Figure
    depth: float
    reaches_end: bool
    is_lasting: bool


class Lag(NamedTuple):
    """From `since` on the run was below all its peers. `gap` is to the worst of them at the end, as a depth."""

    since: int
    own: Figure
    peers: list[Figure]
    gap: float


class Harm(NamedTuple):
    kind: Literal["fall", "lag", "no_learning", "unsolved"]
    is_grave: bool  # False for a dip that passed, and for what a running training may yet grow out of
    steps: Span
    text: Text


@dataclass(frozen=True)
class Outcome:
    """How a training went. Checks mostly ask it for the `harm` that goes with what they saw."""

    returns: Series | None
    success: Series | None
    peers: Sequence[Series]
    is_live: bool
    has_opponents: bool = False
    is_warming_up: bool = False  # too short for a low return alone to be a fault
    agents: Ints | None = None  # a number for each return's labels, if they have any

    @cached_property
    def is_known(self) -> bool:
        return self.returns is not None and len(self.returns) >= FEWEST_EPISODES and len(self.blocks.means) >= 3

    @cached_property
    def _clipped(self) -> Series:
        """One return of 1e30 would hide all else."""
        assert self.returns is not None
        low, high = np.quantile(np.clip(self.returns.values, -1e100, 1e100), [0.005, 0.995])
        reach = 3 * (high - low) or 1e100
        return Series("", "", self.returns.steps, np.clip(self.returns.values, low - reach, high + reach))

    @cached_property
    def _returns(self) -> Series:
        """For the statistics. A steady gap between agents is no noise, and goes. Each RL step keeps its mean."""
        returns = self._clipped
        if self.agents is None:
            return returns
        step = np.unique(returns.steps, return_inverse=True)[1]
        apart = centred_in_groups(returns.values, step)
        noise = centred_in_groups(centred_in_groups(apart, self.agents), step)
        return Series("", "", returns.steps, returns.values - apart + noise)

    @cached_property
    def blocks(self) -> Blocks:
        return self._returns.blocks(_SMALLEST_BLOCK)

    @cached_property
    def slack(self) -> int:
        """The RL steps by which an effect on the return may trail its cause: an episode counts only when it ends."""
        if not self.is_known:
            return 2
        return max(2, math.ceil(1.5 * np.median(np.diff(self.blocks.first))))

    @cached_property
    def scale(self) -> float:
        """The size of what is at stake: what the run or its peers gained, or else the spread of its returns."""
        if not self.is_known:
            return math.inf
        means, values = self.blocks.means, self._returns.values
        spread = (values - np.repeat(means, self.blocks.counts)).std()
        gains = [one.mean(one.part(0.75, 1)).value - one.mean(one.part(0, 0.03)).value for one in self.peers]
        gain = max(self._levels.max() - means[:2].min(), np.median(gains) if gains else 0)
        return float(max(gain, 2 * spread, 0.2 * abs(self._levels.max()), 1e-300))

    @cached_property
    def _levels(self) -> np.ndarray:
        """Each block's mean with that of the block before, so that one lucky block is no peak."""
        means = self.blocks.means
        return np.append(means[0], (means[1:] + means[:-1]) / 2)

    @cached_property
    def falls(self) -> list[Fall]:
        """In order. A fall within an earlier one, from which the run had partly recovered, is listed too."""
        if not self.is_known:
            return []
        found: list[Fall] = []
        start, means = 0, self.blocks.means
        while start < len(means) - 1:
            levels = np.append(means[start], self._levels[start + 1 :])
            peaks = np.maximum.accumulate(levels)
            low = stretches(peaks - means[start:] > SHALLOWEST * self.scale)
            if not low:
                break
            first, end = start + low[0][0], start + low[0][1]
            # It ends where the run has made up half of its loss, so that a new fall from there is seen.
            loss = peaks[first - start] - means[first:end]
            has_recovered = loss < np.maximum.accumulate(loss) / 2
            end = first + int(has_recovered.argmax()) if has_recovered.any() else end
            found += filter(None, [self._fall(start, first, end, peaks[first - start])])
            start = end
        return found

    def _fall(self, earliest: int, first: int, end: int, peak: float) -> Fall | None:
        """The blocks `first:end` are well below `peak`."""
        assert self.returns is not None
        blocks, returns = self.blocks, self._returns
        loss = peak - blocks.means
        deepest = loss[first:end].max()
        halfway = first + int((loss[first:end] >= deepest / 2).argmax())
        level = earliest + int(np.flatnonzero(loss[earliest:halfway] <= deepest / 5).max(initial=0))
        # The RL step itself: the one from which on the returns are most below the middle of the fall.
        near = returns.places(blocks.span(level, halfway + 1))
        steps, excess = returns.steps[near], returns.values[near] - (peak - loss[halfway] / 2)
        edges = np.flatnonzero(np.diff(steps)) + 1
        if not len(edges):
            return None
        onset = int(steps[edges[np.cumsum(excess)[edges - 1].argmax()]])
        began = min(int(blocks.last[level]) + 1, onset) if halfway > level + 1 else onset
        before = int(blocks.first[max(level - 3, earliest)]), began - 1
        # While the run was still learning, only the latest blocks show the level from which it fell.
        if peak - returns.mean(before).value > deepest / 5:
            before = int(blocks.first[max(level - 1, earliest)]), began - 1
        after = onset, int(blocks.last[end - 1])
        old, new = returns.within(before), returns.within(after)
        if z_score(old, new) < CLEAR or (depth := (old.mean() - new.mean()) / self.scale) < SHALLOWEST:
            return None
        reaches_end, (start, last) = end == len(loss), returns.span
        is_lasting = reaches_end and last - began + 1 >= max(_LASTING * (last - start), 3) and not self.has_opponents
        measured = self.returns.mean(before), self.returns.mean(after)
        return Fall(began, onset, after[1], *measured, float(depth), reaches_end, is_lasting)

    @cached_property
    def lag(self) -> Lag | None:
        """How the run is behind its peers, if it is, by more than they differ among themselves."""
        if not self.is_known or not self.peers or self.has_opponents:
            return None
        assert self.returns is not None
        first, last = self.returns.span
        last = min(last, int(np.median([one.span[1] for one in self.peers])))
        late = last - (last - first) // 4, last
        own, theirs = self.returns.mean(late), [one.mean(late) for one in self.peers]
        theirs = sorted((one for one in theirs if not math.isnan(one.value)), key=lambda one: one.value)
        if not theirs or math.isnan(own.value):
            return None
        values = np.array([one.value for one in theirs])[len(theirs) // MAY_BE_BROKEN :]
        gap, usual = values[0] - own.value, np.median(values) - own.value
        if gap < _BEHIND * self.scale or usual < max(2 * _BEHIND * self.scale, 2 * values.std()):
            return None
        if z_score(np.concatenate([one.within(late) for one in self.peers]), self._returns.within(late)) < CLEAR:
            return None
        return Lag(self._behind_since(last, gap), own, theirs, float(gap / self.scale))

    def keeps_up_with(self, peer: Series) -> bool:
        """Whether the run ends too near this peer, or too far above it, to be behind it."""
        if not self.is_known or self.has_opponents:
            return False
        assert self.returns is not None
        first, last = self.returns.span[0], min(self.returns.span[1], peer.span[1])
        late = last - (last - first) // 4, last
        return peer.mean(late).value - self.returns.mean(late).value < _BEHIND * self.scale

    def _behind_since(self, last: int, gap: float) -> int:
        blocks = self.blocks
        for block in reversed(range(int(np.searchsorted(blocks.first, last, side="right")))):
            steps = blocks.span(block, block + 1)
            theirs = [values.mean() for one in self.peers if len(values := one.within(steps))]
            if theirs and np.median(theirs) - blocks.means[block] < gap / 4:
                return min(steps[1] + 1, last)
        return int(blocks.first[0])

    @cached_property
    def is_solved(self) -> bool:
        """Whether logged success says so. Without that, whether most of the last episodes got full marks."""
        if self.success is not None:
            return self.success.mean(self.success.part(0.8, 1)).value >= _SOLVED
        if not self.is_known:
            return False
        returns = self._clipped
        low, top = returns.values.min(), returns.values.max()
        is_full = returns.within(returns.part(0.8, 1)) >= top - (top - low) / 100
        return bool(top > max(low, 0) and is_full.mean() >= _SOLVED)

    @cached_property
    def has_gained(self) -> bool:
        """Whether it was ever well above its start."""
        start = self._returns.within(self.blocks.span(0, 1))
        return bool(self._levels.max() - start.mean() > min(start.std(), self.scale / 2))

    @cached_property
    def has_worsened(self) -> bool:
        """Whether it never gained much, and ends clearly below the untrained policy."""
        if not self.is_known or self.has_opponents or self.has_gained:
            return False
        returns = self._returns
        start, end = returns.within(self.blocks.span(0, 1)), returns.within(returns.part(0.75, 1))
        return z_score(start, end) > CLEAR and bool(start.mean() - end.mean() > start.std() / 4)

    @cached_property
    def has_learned(self) -> bool:
        """Whether the return has come a good part of the way from its start to that of the run's best episodes."""
        if not self.is_known or self.is_solved or self.has_opponents:
            return True
        return self._has_progressed(self._returns.part(0.75, 1))

    def _has_progressed(self, steps: Span) -> bool:
        returns = self._returns
        start, later = returns.within(self.blocks.span(0, 1)), returns.within(steps)
        gain, score = later.mean() - start.mean(), z_score(later, start)
        # Where luck spreads the returns widely, no policy gets near the best episodes, and a clear gain must do.
        if score > CLEAR and gain > max(2 * start.std(), later.std() / 2):
            return True
        way = np.quantile(returns.values, 0.99) - start.mean()
        return score > CLEAR / 2 and bool(gain > _LEAST_PROGRESS * way)

    @cached_property
    def _best(self) -> Span:
        """The RL steps of the best three blocks in a row."""
        start = int(np.convolve(self.blocks.means, np.ones(3), "valid").argmax())
        return self.blocks.span(start, start + 3)

    def failure(self, since: int) -> Harm | None:
        """An end that no healthy run comes to, if a cause from this RL step on can have led to it."""
        if not self.is_known or self.is_live:
            return None
        assert self.returns is not None
        if (lag := self.lag) and lag.gap >= FAR_BEHIND and since <= lag.since + self.slack:
            return self.of_lag(lag)
        has_failed = self.has_worsened and not self.is_warming_up
        return self.no_learning() if has_failed and since <= self.returns.part(0, 0.5)[1] else None

    def fall_after(self, steps: Span, lead: int = 0) -> Fall | None:
        """The worst fall that a cause in these RL steps can have led to. It may precede the cause's date by `lead`."""
        possible = (one for one in self.falls if steps[0] <= one.halfway + lead and one.began <= steps[1] + self.slack)
        return max(possible, key=lambda one: (one.is_lasting, one.depth), default=None)

    def harm(self, steps: Span, lead: int = 0) -> Harm | None:
        """The worst that followed a cause in these RL steps: a fall, a lag behind the peers, or no learning."""
        fall, lag = self.fall_after(steps, lead), self.lag
        found = [self.of_fall(fall)] if fall else []
        # What comes after the run was already down is not why it is down.
        is_first = not any(one.reaches_end and one.halfway + lead < steps[0] for one in self.falls)
        if lag and is_first and steps[0] <= lag.since + max(lead, self.slack):
            found.append(self.of_lag(lag))
        if not self.is_known:
            return None
        if steps[1] >= self._returns.part(0.9, 1)[0] and is_first:
            found += filter(None, [self._below_best(steps[0] - lead)])
        if is_first and steps[0] <= self._returns.part(0, 0.5)[1]:
            found += filter(None, [self._unsolved() if self.has_learned else self.no_learning()])
        return next((one for one in found if one.is_grave), found[0] if found else None)

    def _below_best(self, since: int) -> Harm | None:
        """Under a cause that lasts, the return may swing, and so have no single fall that reaches the end."""
        assert self.returns is not None
        returns, blocks, late = self._returns, self.blocks, self._returns.part(0.8, 1)
        if len(blocks.means) < 10 or self.has_opponents:
            return None
        best = self._best
        # It must have come down after the cause began, or have been at its best then.
        just_before = returns.within((since - 2 * self.slack, since))
        if best[1] >= late[0] or (best[1] < since and z_score(just_before, returns.within(late)) < CLEAR):
            return None
        old, new = returns.within(best), returns.within(late)
        if z_score(old, new) < CLEAR or old.mean() - new.mean() < SHALLOWEST * self.scale:
            return None
        text = say("The return {}.", moved(self.returns.mean(best), self.returns.mean(late)))
        return Harm("fall", True, late, text)

    def _unsolved(self) -> Harm | None:
        success = self.success
        if success is None or self.has_opponents or success.blocks(20, 10).means.max() > _SOLVED:
            return None
        earlier, late = success.mean(success.part(0.5, 0.75)), success.mean(success.part(0.75, 1))
        is_stalled = late.value < earlier.value + 0.03 and late.value < 0.5
        return Harm(
            "unsolved",
            is_stalled and not self.is_live,
            late.steps,
            say("{0} was only {1:%} in {1:when}.", success, late),
        )

    def of_fall(self, fall: Fall) -> Harm:
        assert self.returns is not None
        text = say("The return {}.", moved(fall.before, fall.after))
        if not fall.reaches_end:
            later = self.returns.mean((fall.last + 1, self.returns.span[1]))
            text = joined(text, say("Afterwards it was {0}, in {0:when}.", later))
        first, last = self.returns.span
        is_collapse = fall.depth >= DEEP and fall.last - fall.halfway >= LONG * (last - first)
        return Harm("fall", fall.is_lasting or (is_collapse and not self.has_opponents), fall.after.steps, text)

    def of_lag(self, lag: Lag) -> Harm:
        text = say("The return was {0} in {0:when}, against {1} for its peers.", lag.own, between(lag.peers))
        return Harm("lag", True, lag.own.steps, text)

    @property
    def _may_have_begun_solved(self) -> bool:
        """Whether the return never left its first level, and neither success nor a peer shows that to be poor."""
        returns = self._returns
        start, end = returns.within(self.blocks.span(0, 1)), returns.within(returns.part(0.75, 1))
        is_flat = abs(z_score(end, start)) < CLEAR and not self.has_gained
        return is_flat and self.success is None and self.lag is None

    def no_learning(self) -> Harm:
        assert self.returns is not None
        start, end = self.returns.mean(self.blocks.span(0, 1)), self.returns.mean(self.returns.part(0.75, 1))
        text = say("Little was learned: the return {}.", moved(start, end))
        if self._best[1] < end.steps[0] and self.has_gained and self._has_progressed(self._best):
            text = say("What was learned did not last: the return {}.", moved(self.returns.mean(self._best), end))
        elif self._may_have_begun_solved:
            template = (
                "The return was flat from the start: it {}. Either the task was solved already, or nothing was learned."
            )
            text = say(template, moved(start, end))
        return Harm("no_learning", not self.is_live, end.steps, text)
