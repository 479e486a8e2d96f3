"""The episode tracker against a loop over single entries."""

import math

import numpy as np
import pytest

from metrana.model.errors import MetranaValidationError
from metrana.model.tracker import AUTORESET_MODES, EpisodeTracker

REDUCTIONS = {
    "sum": lambda values: _added(values),
    "mean": lambda values: _added(values) / len(values),
    "min": lambda values: float(np.min(values)),
    "max": lambda values: float(np.max(values)),
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}


def _added(values):
    total = 0.0
    for value in values:
        total += value
    return total


class OneEnvironment:
    def __init__(self, episode, mode):
        self.episode, self.mode, self.length, self.restarting = episode, mode, 0, False
        self.reset()

    def abandon(self):
        self.episode += self.length > 0
        self.length, self.values, self.spoiled, self.whole, self.running = 0, [], False, True, False

    def reset(self, from_step=0):
        self.abandon()
        self.length, self.whole, self.running, self.restarting = from_step, from_step == 0, True, False

    def take(self, terminated, truncated, value, present, spoiled):
        """The entry's position and the episode that it ends, each or both None."""
        if self.restarting:
            self.reset()
            return None, None
        position = ended = None
        if self.running:
            position = (self.episode, self.length)
            self.length += 1
            self.values += [value] if present else []
            self.spoiled |= spoiled
        if terminated or truncated:
            if self.running:
                known = self.whole and self.values and not self.spoiled
                totals = {how: repr(reduce(self.values)) for how, reduce in REDUCTIONS.items()} if known else {}
                ended = (self.episode, self.length, not terminated, self.whole, totals)
            self.reset() if self.mode == "SameStep" else self.abandon()
            self.restarting = self.mode == "NextStep"
        return position, ended


@pytest.mark.parametrize("mode", AUTORESET_MODES)
@pytest.mark.parametrize("seed", range(12))
def test_any_cutting_agrees_with_a_loop(mode, seed):
    rng = np.random.default_rng(seed)
    first = rng.integers(0, 5, 4)
    tracker = EpisodeTracker(first[:3], autoreset=mode, step_every=3, first_slot=1)
    tracker.grow(first[3:])
    model = [OneEnvironment(int(episode), mode) for episode in first]
    compared = 0
    for _ in range(30):
        slot, from_step = rng.integers(4), int(rng.choice([0, 0, 0, 2]))
        if rng.random() < (0.9 if mode == "Disabled" else 0.2):
            tracker.reset([slot], from_step=from_step), model[slot].reset(from_step)
        elif rng.random() < 0.15:
            tracker.abandon(np.arange(4) == slot), model[slot].abandon()
        slots = rng.permutation(4)[: rng.integers(1, 5)] if rng.random() < 0.4 else None
        columns = range(4) if slots is None else slots
        shape = (rng.choice([0, 1, 1, 2, 9]), len(columns))
        terminated, truncated, padding, absent, spoiled = (rng.random(shape) < p for p in (0.2, 0.1, 0.2, 0.2, 0.03))
        values = np.where(rng.random(shape) < 0.03, math.nan, rng.normal(size=shape)).astype(np.float32)
        row = 0 if shape[0] == 1 and rng.random() < 0.5 else slice(None)

        steps = tracker.advance(terminated[row], truncated[row], ~padding[row], slots=slots)
        if skipped := rng.random() < 0.1:
            absent[:], spoiled[:] = True, False
        for how in () if skipped else REDUCTIONS:
            tracker.add(how, values[row], ~absent[row], how)
            tracker.spoil(how, spoiled[row])

        assert steps.stepped.shape == terminated[row].shape
        episode, env_step, stepped, sampled = map(np.atleast_2d, steps[:4])
        expected = []
        for at in np.ndindex(shape):
            entry = terminated[at], truncated[at], float(values[at]), not absent[at], spoiled[at]
            position, ended = (None, None) if padding[at] else model[columns[at[1]]].take(*entry)
            assert ((episode[at], env_step[at]) if stepped[at] else None) == position
            assert sampled[at] == (position is not None and (position[0] + columns[at[1]] + 1) % 3 == 0)
            expected += [(*at, *ended)] if ended else []
        totals = tracker.totals()
        found = [
            (*facts, {how: repr(float(total[index])) for how, (total, known) in totals.items() if known[index]})
            for index, facts in enumerate(zip(*steps.ended, strict=True))
        ]
        assert found == expected
        compared += len(expected)
    assert compared > 3


@pytest.mark.parametrize("mode", AUTORESET_MODES)
def test_a_wide_rollout_is_numbered_like_its_columns(mode):
    done = np.random.default_rng(0).random((6, 100)) < 0.3
    wide = EpisodeTracker(np.zeros(100), autoreset=mode).advance(done)
    narrow = [EpisodeTracker([0], autoreset=mode).advance(column[:, None]) for column in done.T]
    for name in ("episode", "env_step", "stepped"):
        assert np.array_equal(getattr(wide, name), np.hstack([getattr(steps, name) for steps in narrow]))


def test_ending_after_the_last_step_gives_the_totals_of_each_agent():
    tracker = EpisodeTracker([7, 0], autoreset="Disabled")
    tracker.advance(np.zeros((3, 2)))
    tracker.add("red", [[1, 10], [2, 20], [4, 40]])
    tracker.add("blue", np.ones((3, 2)), present=[[False, True]] * 3)
    assert tracker.so_far("red").tolist() == [7, 70]

    ended = tracker.end([0], truncated=True).ended

    assert (ended.episode.tolist(), ended.length.tolist(), ended.truncated.tolist()) == ([7], [3], [True])
    assert {key: total[known].tolist() for key, (total, known) in tracker.totals().items()} == {"red": [7], "blue": []}
    assert tracker.advance([False, False]).stepped.tolist() == [False, True]
    assert tracker.so_far("red").tolist() == [0, 70]


@pytest.mark.parametrize(("mode", "resets"), [("SameStep", [0, 1, 0, 0]), ("NextStep", [0, 0, 1, 0])])
def test_resets_are_marked_where_they_happen(mode, resets):
    steps = EpisodeTracker([0], autoreset=mode).advance([[0], [1], [0], [0]])
    assert steps.resets[:, 0].tolist() == resets


def test_an_unknown_mode_is_refused():
    with pytest.raises(MetranaValidationError, match="autoreset must be"):
        EpisodeTracker([0], autoreset="Sometimes")
