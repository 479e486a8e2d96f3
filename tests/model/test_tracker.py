"""The episode tracker against a loop over single entries."""

import math

import numpy as np
import pytest

from metrana.model.errors import MetranaValidationError
from metrana.model.tracker import EpisodeTracker, autoreset_mode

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
    def __init__(self, episode, next_step_reset):
        self.episode, self.next_step_reset, self.length = episode, next_step_reset, 0
        self.reset()

    def reset(self, from_step=0):
        self.episode += self.length > 0
        self.length, self.values, self.whole, self.restarting = from_step, [], from_step == 0, False

    def take(self, terminated, truncated, value, present, first_unused):
        """The entry's position and the episode that it ends, each or both None."""
        if self.restarting:
            self.restarting = False
            return None, None
        if not self.length:
            self.episode = max(self.episode, first_unused)
        position, ended = (self.episode, self.length), None
        self.length += 1
        self.values += [value] if present else []
        if terminated or truncated:
            known = self.whole and self.values
            totals = {how: repr(reduce(self.values)) for how, reduce in REDUCTIONS.items()} if known else {}
            ended = (self.episode, self.length, not terminated, self.whole, totals)
            self.reset()
            self.restarting = self.next_step_reset
        return position, ended


@pytest.mark.parametrize("next_step_reset", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_any_cutting_agrees_with_a_loop(next_step_reset, seed):
    rng = np.random.default_rng(seed)
    first, tracker = rng.integers(0, 5, 4), EpisodeTracker()
    slots = np.concatenate([tracker.allocate(first[:3]), tracker.allocate(first[3:])])
    model = [OneEnvironment(int(episode), next_step_reset) for episode in first]
    compared, first_unused = 0, np.zeros(4, dtype=int)
    for _ in range(30):
        one, from_step = rng.integers(4), int(rng.choice([0, 0, 0, 2]))
        if rng.random() < 0.2:
            if model[one].length or not from_step:
                tracker.reset(slots[[one]], from_step=from_step), model[one].reset(from_step)
        elif rng.random() < 0.2:
            first_unused[one] = model[one].episode + rng.integers(4) + first_unused[one]
        elif rng.random() < 0.3:  # the episodes move to other slots
            saved, earlier = tracker.save(slots), slots
            slots = tracker.allocate(np.zeros(4))
            tracker.release(earlier)
            tracker.restore(slots, saved)
        columns = rng.permutation(4)[: rng.integers(1, 5)] if rng.random() < 0.4 else np.arange(4)
        shape = (rng.choice([1, 1, 2, 9]), len(columns))
        terminated, truncated, padding, absent = (rng.random(shape) < p for p in (0.2, 0.1, 0.2, 0.2))
        values = np.where(rng.random(shape) < 0.03, math.nan, rng.normal(size=shape)).astype(np.float32)
        options = {"next_step_reset": next_step_reset, "first_unused": first_unused[columns]}

        steps = tracker.advance(slots[columns], terminated, truncated, ~padding, **options)
        if skipped := rng.random() < 0.1:
            absent[:] = True
        for how in () if skipped else REDUCTIONS:
            tracker.add(steps, how, values, ~absent, how)

        expected = []
        for at in np.ndindex(shape):
            column = columns[at[1]]
            entry = terminated[at], truncated[at], float(values[at]), not absent[at], first_unused[column]
            position, ended = (None, None) if padding[at] else model[column].take(*entry)
            assert ((steps.episode[at], steps.env_step[at]) if steps.stepped[at] else None) == position
            expected += [(*at, *ended)] if ended else []
        totals = tracker.totals(steps)
        found = [
            (*facts, {how: repr(float(total[index])) for how, (total, known) in totals.items() if known[index]})
            for index, facts in enumerate(zip(*steps.ended, strict=True))
        ]
        assert found == expected
        compared += len(expected)
    assert compared > 3


@pytest.mark.parametrize("next_step_reset", [False, True])
def test_a_wide_rollout_is_numbered_like_its_columns(next_step_reset):
    def numbered(done):
        tracker = EpisodeTracker()
        return tracker.advance(tracker.allocate(np.zeros(done.shape[1])), done, done, next_step_reset=next_step_reset)

    done = np.random.default_rng(0).random((6, 100)) < 0.3
    wide, narrow = numbered(done), [numbered(column[:, None]) for column in done.T]
    for name in ("episode", "env_step", "stepped"):
        assert np.array_equal(getattr(wide, name), np.hstack([getattr(steps, name) for steps in narrow]))


def test_ending_after_the_last_step_gives_the_totals_of_each_agent():
    tracker, never = EpisodeTracker(), np.zeros((3, 2), dtype=bool)
    slots = tracker.allocate([7, 0])
    steps = tracker.advance(slots, never, never)
    tracker.add(steps, "red", np.array([[1, 10], [2, 20], [4, 40]]))
    tracker.add(steps, "blue", np.ones((3, 2)), present=np.array([[False, True]] * 3))
    assert tracker.sum_so_far("red", slots).tolist() == [7, 70]

    steps = tracker.end(slots[:1], truncated=True)

    ended = steps.ended
    assert (ended.episode.tolist(), ended.length.tolist(), ended.truncated.tolist()) == ([7], [3], [True])
    assert {key: total[known].tolist() for key, (total, known) in tracker.totals(steps).items()} == {"red": [7]}
    assert tracker.sum_so_far("red", slots).tolist() == [0, 70]


def test_an_unknown_mode_is_refused():
    with pytest.raises(MetranaValidationError, match="autoreset must be"):
        autoreset_mode("Sometimes")
