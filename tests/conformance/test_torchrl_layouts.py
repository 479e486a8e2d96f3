"""Placing a TorchRL batch's steps, on seeded random collections in each layout. No framework is needed."""

from collections import defaultdict
from itertools import count, groupby

import numpy as np
import pytest

from metrana.integrations._torchrl_trajectories import StepFlags, Trajectories

STEP = np.dtype([(name, int) for name in ("env", "episode", "step", "id")] + [("done", bool), ("real", bool)])


def collect(random, resets):
    """`[batches, environments, steps]`, with trajectory ids from one pool."""
    size, length, chance = random.integers(1, 5), random.integers(2, 7), random.choice([0.05, 0.3, 0.6])
    steps, ids = np.zeros((8, size, length), STEP), count()
    states = [(0, 0, next(ids)) for _ in range(size)]
    for batch in steps:
        if resets:
            states = [(episode + 1, 0, next(ids)) for episode, _, _ in states]
        for time, env in np.ndindex(length, size):
            (episode, step, trajectory), done = states[env], random.random() < chance
            batch[env, time] = env, episode, step, trajectory, done, True
            states[env] = (episode + 1, 0, next(ids)) if done else (episode, step + 1, trajectory)
    return steps


def split(batch, renumbered):
    batch = batch.copy()
    for env in range(1, len(batch) if renumbered else 0):
        batch["id"][env] += batch["id"][env - 1].max() + 1
    trajectories = [list(steps) for _, steps in groupby(batch.ravel(), key=lambda step: step["id"])]
    rows = np.zeros((len(trajectories), max(map(len, trajectories))), STEP)
    for row, steps in zip(rows, trajectories, strict=True):
        row[: len(steps)] = steps
    return rows


LAYOUTS = {
    "rows": lambda batch: [batch],
    "end_to_end": lambda batch: [batch.reshape(1, -1)],
    "split": lambda batch: [split(batch, False)],
    "split_and_renumbered": lambda batch: [split(batch, True)],
    "in_turns": lambda batch: list(batch[:, None]),
}


def flags_of(rows, is_split):
    steps = rows.ravel()
    never = np.zeros(len(steps), bool)

    def states(places, after):
        return [hash((step["env"], step["episode"], step["step"] + after)) for step in steps[places]]

    return StepFlags(
        row_length=rows.shape[1],
        real=steps["real"],
        done=steps["done"],
        terminated=steps["done"],
        truncated=never,
        agent_was_done=never,
        agent_is_done=never,
        ids=steps["id"],
        env_index=None,
        is_split=is_split,
        row_is_trajectory=not steps["real"].all(),
        states=states,
    )


@pytest.mark.parametrize(
    ("layout", "resets"),
    [(name, resets) for name in LAYOUTS for resets in (False, True) if (name, resets) != ("in_turns", True)],
)
def test_every_step_is_placed_and_every_episode_is_whole(layout, resets):
    for seed in range(150):
        collected = collect(np.random.default_rng(seed), resets)
        trajectories, running, placed = Trajectories(asynchronous=layout == "in_turns"), defaultdict(list), 0
        for rows in (rows for batch in collected for rows in LAYOUTS[layout](batch)):
            placement = trajectories.place(flags_of(rows, "split" in layout), after_reset=False)
            assert placement.warning is None, seed
            for slot, index, after_reset in zip(placement.slots, placement.index, placement.after_reset, strict=True):
                if after_reset:
                    assert resets, seed
                    running[slot].clear()
                for env, episode, step, _, done, _ in rows.ravel()[index[index >= 0]].tolist():
                    assert running[slot] == [(env, episode, earlier) for earlier in range(step)], seed
                    assert layout != "rows" or slot == env, seed
                    running[slot] = [] if done else [*running[slot], (env, episode, step)]
                    placed += 1
        assert placed == collected.size, seed
