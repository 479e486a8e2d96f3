"""The search for components of the observation that are out of the ordinary. `checks.observation` judges them."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from metrana.diagnose.run_data import Summaries
from metrana.diagnose.series import block_starts
from metrana.explain.stats.population import Floats, Ints, Mask

Kind = Literal["stuck", "larger", "smaller", "higher", "lower"]

_FEWEST_BEFORE, _FEWEST_AFFECTED, _SMALLEST_BLOCK = 25, 5, 5  # episodes
# How far a component must go: beyond the most extreme episode so far, or by its median beyond the furthest median.
# For a size these are factors, and for a shift parts of an episode's usual range. Lower ones find milder faults, and
# blame the sensor more often for what a bad policy does.
_BEYOND_EXTREME = {"larger": 3.0, "smaller": 3.0, "higher": 0.25, "lower": 0.25}
_BEYOND_MEDIAN = {"larger": 5.0, "smaller": 3.0, "higher": 0.75, "lower": 0.75}
_SURE = 2.0  # times those margins, which no change of behaviour is likely to reach
_EMPTY_GAP = 3.0  # the factor between two groups of sizes with no episode in between
_CONTINUOUS = 0.9  # a component that varies in fewer of the episodes may be a flag, which is rightly constant


class Departure(NamedTuple):
    component: int
    kind: Kind
    beside: Literal["past", "rest", "peers"]  # what it differs from
    is_affected: Mask  # for each episode
    strength: float  # how far it went, in margins

    @property
    def is_sure(self) -> bool:
        return self.strength >= _SURE


def feature(low: Floats, high: Floats, kind: Kind) -> Floats:
    """A value for each episode that this kind of fault raises.

    A shift goes by the episode's near end. Every episode passes through its starting state, whatever the policy does,
    so only the sensor can take all of an episode away from there.
    """
    if kind in ("larger", "smaller"):
        return np.maximum(high, -low) * (1 if kind == "larger" else -1)
    return low if kind == "higher" else -high


def first_episodes(seen: Summaries, steps: Ints) -> tuple[Floats, Floats]:
    """The `low` and `high` of the first episodes, whose policy was much the same in every seed."""
    count = int(np.searchsorted(steps, steps[min(15, len(steps) - 1)], side="right"))
    return seen.low[:count], seen.high[:count]


def departures(
    seen: Summaries, steps: Ints, is_long: Mask, peers: Sequence[tuple[Floats, Floats]]
) -> Iterator[Departure]:
    """`is_long` says which episodes have enough steps to vary. `peers` are their first episodes."""
    if len(steps) < _FEWEST_BEFORE + _FEWEST_AFFECTED:
        return
    starts, own_first = block_starts(steps, _SMALLEST_BLOCK), first_episodes(seen, steps)
    for component in range(len(seen.components)):
        low, high = (np.asarray(one[:, component], dtype=float) for one in (seen.low, seen.high))
        is_known = np.isfinite(low) & np.isfinite(high)
        if is_known.sum() < _FEWEST_BEFORE:
            continue
        theirs = [(one[0][:, component], one[1][:, component]) for one in peers]
        found = [
            *_unlike_peers((own_first[0][:, component], own_first[1][:, component]), theirs, is_known),
            *_stuck(low, high, is_long & is_known, steps),
            *_beyond_past(low, high, starts, is_known),
            *_apart_from_rest(low, high, is_known),
        ]
        if found:
            yield max(found, key=_preference)._replace(component=component)


def _preference(found: Departure) -> tuple[bool, bool, float]:
    """Of two that are beyond doubt, the one that takes in more episodes describes the fault better."""
    return found.is_sure, found.kind == "stuck", found.is_affected.sum() if found.is_sure else found.strength


def _scaled(low: Floats, high: Floats, kind: Kind, usual_range: float) -> Floats:
    """The feature on a scale on which margins are added: logarithms of sizes, and shifts in usual ranges."""
    if kind in ("higher", "lower"):
        return feature(low, high, kind) / usual_range
    return np.log(np.maximum(np.maximum(high, -low), 1e-30)) * (1 if kind == "larger" else -1)


def _margin(margins: dict[str, float], kind: Kind) -> float:
    return margins[kind] if kind in ("higher", "lower") else float(np.log(margins[kind]))


def _stuck(low: Floats, high: Floats, is_usable: Mask, steps: Ints) -> Iterator[Departure]:
    is_stuck = (low == high) & is_usable
    if is_stuck.sum() < _FEWEST_AFFECTED:
        return
    moving = is_usable & ~is_stuck
    # A flag takes the same few values in every episode in which it moves at all.
    is_continuous = len(np.unique((high - low)[moving])) > min(20, moving.sum() / 2)
    usable = np.flatnonzero(is_usable)
    # The first stuck episode from which on they are common.
    excess = np.cumsum(is_stuck[usable][::-1] - is_stuck.sum() / len(usable) / 2)[::-1]
    onset = int(usable[excess.argmax()])
    before = is_usable & (steps < steps[onset])
    if before.sum() >= _FEWEST_BEFORE and is_stuck[before].mean() <= (1 - _CONTINUOUS) / 5:
        is_affected = is_stuck & (steps >= steps[onset])
        is_all = is_affected.sum() > _CONTINUOUS * np.count_nonzero(is_usable & ~before)
        # While a policy is still forming, it may well give up a flag or a move for good.
        is_formed = steps[onset] - steps[0] > 0.2 * (steps[-1] - steps[0])
        yield Departure(0, "stuck", "past", is_affected, 2 * _SURE if is_continuous or (is_all and is_formed) else 1.0)
    elif is_continuous and moving.sum() >= _FEWEST_BEFORE:
        yield Departure(0, "stuck", "rest", is_stuck, _SURE)


def _beyond_past(low: Floats, high: Floats, starts: Ints, is_known: Mask) -> Iterator[Departure]:
    counts = np.diff(starts, append=len(low))
    early = (high - low)[is_known][: max(_FEWEST_BEFORE, starts[min(2, len(starts) - 1)])]
    # One that is constant within an episode, such as a goal, is measured by how it differs between them.
    usual_range = float(np.median(early)) or float(np.ptp(low[is_known][: len(early)]))
    if not usual_range:
        return
    # Each block is judged by those up to the last but one, since a fault may begin in the middle of an episode.
    judged = np.flatnonzero(np.append(0, starts[:-1]) >= _FEWEST_BEFORE)
    # One that used to move and now stays at zero is stuck, which is judged apart. A flag is often zero.
    is_drawn = not early.any() and len(np.unique(low[: len(early)])) > 2
    is_usable = is_known & (is_drawn | (low != 0) | (high != 0))
    kinds: tuple[Kind, ...] = ("larger", "smaller", "higher", "lower")
    for kind in kinds if len(judged) else ():
        values = np.where(is_usable, _scaled(low, high, kind, usual_range), -np.inf)
        tops = np.maximum.reduceat(values, starts)
        middles = _block_medians(values, starts, counts)
        for levels, margins in ((tops, _BEYOND_EXTREME), (middles, _BEYOND_MEDIAN)):
            margin, past = _margin(margins, kind), np.maximum.accumulate(levels)[judged - 2]
            found = (
                _from_block(values, starts[block - 1], level, margin, kind, is_median=levels is middles)
                for block, level in zip(
                    judged[levels[judged] > past + margin][:5], past[levels[judged] > past + margin], strict=False
                )
            )
            if departure := next((one for one in found if one and _is_new_ground(low, high, one)), None):
                yield departure


def _is_new_ground(low: Floats, high: Floats, found: Departure) -> bool:
    """A policy can keep to one end of the usual values, but only a shift takes the far end beyond them."""
    if found.kind in ("larger", "smaller"):
        return True
    far, onset = high if found.kind == "higher" else -low, int(found.is_affected.argmax())
    first = np.flatnonzero(found.is_affected)[:100]
    leeway = np.nanmedian((high - low)[:onset]) / 20
    return bool(np.quantile(far[first], 0.9) > np.nanquantile(far[:onset], 0.99) + leeway)


def _block_medians(values: Floats, starts: Ints, counts: Ints) -> Floats:
    """Of at most 31 episodes in each block, which is enough for a median and bounds the time."""
    places = starts[:, None] + (counts[:, None] * np.arange(31)) // 31
    return np.sort(values[places], axis=1)[:, 15]


def _from_block(
    values: Floats, start: int, past: float, margin: float, kind: Kind, *, is_median: bool
) -> Departure | None:
    is_affected = values > past + (margin / 2 if is_median else margin)
    is_affected[:start] = False
    if is_median:
        # Ordinary episodes pass this limit now and then, so it begins where most do.
        is_affected[: start + int(np.cumsum(np.append(0, is_affected[start:] - 0.5)).argmin())] = False
    if not is_affected.any():
        return None
    places = np.flatnonzero(is_affected)
    if len(places) < max(_FEWEST_AFFECTED, (0.5 if is_median else 0.02) * (places[-1] - places[0])):
        return None
    # By the first of them: a policy that learns to go far gets there bit by bit.
    strength = float(np.median(values[places[: max(20, len(places) // 20)]]) - past) / margin
    return Departure(0, kind, "past", is_affected, min(strength, 10.0))


def _apart_from_rest(low: Floats, high: Floats, is_known: Mask) -> Iterator[Departure]:
    """Two groups of sizes, both there from the start."""
    is_usable = is_known & (high > low)
    sizes = _scaled(low, high, "larger", 1)
    ordered = np.sort(sizes[is_usable])
    least = max(2 * _FEWEST_AFFECTED, len(ordered) // 50)
    if len(ordered) < 4 * least:
        return
    # Across three neighbours, so that a stray episode does not close the gap.
    gaps = ordered[least + 2 : len(ordered) - least + 1] - ordered[least - 1 : len(ordered) - least - 2]
    place = least + int(gaps.argmax())
    if gaps.max() < np.log(_EMPTY_GAP) / 2:
        return
    is_above = is_usable & (sizes > (ordered[place - 1] + ordered[place + 2]) / 2)
    first = slice(0, max(len(sizes) // 10, 2 * _FEWEST_BEFORE))
    if min(is_above[first].sum(), (is_usable & ~is_above)[first].sum()) < 2:
        return
    ratio = np.median(sizes[is_above]) - np.median(sizes[is_usable & ~is_above])
    strength = float(min(ratio / np.log(1.5 * _EMPTY_GAP), _SURE * gaps.max() / np.log(_EMPTY_GAP) * 1.5))
    if is_above[first].sum() <= (is_usable & ~is_above)[first].sum():
        yield Departure(0, "larger", "rest", is_above, strength)
    else:
        yield Departure(0, "smaller", "rest", is_usable & ~is_above, strength)


def _unlike_peers(
    own: tuple[Floats, Floats], peers: Sequence[tuple[Floats, Floats]], is_known: Mask
) -> Iterator[Departure]:
    if not peers or not np.isfinite([one.sum() for ends in (own, *peers) for one in ends]).all():
        return
    ranges = [float(np.median(high - low)) for low, high in peers]
    if min(ranges) > 0 and np.mean(own[0] == own[1]) > _CONTINUOUS:
        yield Departure(0, "stuck", "peers", is_known, 2 * _SURE)
        return
    usual_range = float(np.median(ranges)) or float(np.median([np.ptp(low) for low, _ in peers]))
    kinds: tuple[Kind, ...] = ("larger", "smaller", "higher", "lower")
    for kind in kinds if usual_range else ():
        theirs = [np.median(_scaled(*ends, kind, usual_range)) for ends in peers]
        margin = max(
            _margin(_BEYOND_EXTREME, kind) * (0.8 if kind in ("larger", "smaller") else 2), 2 * float(np.ptp(theirs))
        )
        if kind in ("higher", "lower"):
            # A greedy policy with other initial weights leans another way.
            margin *= 3
        if (excess := float(np.median(_scaled(*own, kind, usual_range)) - max(theirs))) > margin:
            yield Departure(0, kind, "peers", is_known, min(excess / margin, 10.0))
            return
