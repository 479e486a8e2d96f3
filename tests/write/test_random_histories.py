"""Random calls, flushes, resumes and rewinds against a list of the points that each run should hold."""

import numpy as np
import pytest

import metrana
from metrana.store.segments import merging, rollups
from metrana.write.control import control_of
from tests.write.stored import Stored

IDS = ["a", "b", "c"]


class History:
    def __init__(self, run, rng):
        self.run, self.rng = run, rng
        self.steps, self.episodes = {}, {}
        self.rl_step = 0
        self.end_chance, self.rl_chance = rng.choice([0.01, 0.3, 1]), rng.choice([0.02, 0.5, 1])

    def log_steps(self):
        rng = self.rng
        key = str(rng.choice(["r", "r", "flat"]))
        ids = IDS if rng.random() < 0.7 else rng.permutation(IDS)[: rng.integers(1, 3)].tolist()
        values = rng.integers(0, 9, (len(ids), rng.choice([1, 1, 1, 4, 40]))).astype(float)
        values[rng.random(values.shape) < 0.02] = rng.choice([np.inf, 1e200, 0.1])
        episodes = np.empty(values.shape, dtype=int)
        for (row, column), value in np.ndenumerate(values):
            points = self.steps.setdefault((key, ids[row]), [])
            episode, env_step = points[-1][:2] if points else (0 if key == "r" else -1, -1)
            if key == "r" and rng.random() < self.end_chance:
                episode, env_step = episode + 1, -1
            points.append((episode, env_step + 1, self.rl_step, value))
            episodes[row, column] = episode
        if values.size == 1:
            values, episodes, ids = values.item(), episodes.item(), ids[0]
        elif values.shape[1] == 1 and rng.random() < 0.5:
            values, episodes = values[:, 0], episodes[:, 0]
        self.run.log_rl_environment_step(
            key, values, self.rl_step, episode=episodes if key == "r" else None, env_id=ids
        )
        self.rl_step += int(rng.random() < self.rl_chance)

    def log_episode(self):
        name, episode, rl_step = str(self.rng.choice(IDS)), *self.rng.integers([6, self.rl_step + 1]).tolist()
        self.episodes.setdefault(("return", name), {})[episode] = (rl_step, value := self.rng.random())
        self.run.log_rl_episode("return", value, rl_step, episode=episode, env_id=name)

    def rewind(self):
        """Returns what should have moved."""
        self.rl_step = k = int(self.rng.integers(self.rl_step // 2, self.rl_step + 1))
        control_of(self.run).reopen(rewind_to_rl_step=k)
        sides = []
        for moved in (False, True):
            steps = {s: [p for p in points if (p[2] > k) == moved] for s, points in self.steps.items()}
            episodes = {s: {e: p for e, p in ps.items() if (p[0] > k) == moved} for s, ps in self.episodes.items()}
            sides.append(tuple({stream: kept for stream, kept in side.items() if kept} for side in (steps, episodes)))
        self.steps, self.episodes = sides[0]
        return sides[1]


@pytest.mark.parametrize("seed", range(4))
def test_each_run_holds_exactly_its_points(run, store, seed, monkeypatch):
    monkeypatch.setattr(merging, "MAX_HELD_POINTS", [300, 3000][seed % 2])
    for limit in ("WAKE_WEIGHT", "MAX_WEIGHT"):
        monkeypatch.setattr(f"metrana.write.sending.writer.{limit}", 100 if seed in (1, 2) else 10**9)
    monkeypatch.setattr(rollups, "MIN_SEGMENTS", 2)
    monkeypatch.setattr(rollups, "MIN_SEGMENTS_PER_EPISODE", 0)
    monkeypatch.setattr("metrana.store.records.step_points._PAGE_SEGMENTS", 20)
    history, siblings = History(run, np.random.default_rng(seed)), []
    for turn in history.rng.random(200):
        if turn < 0.015:
            siblings.append(history.rewind())
        elif turn < 0.025:
            control_of(run).reopen()
        elif turn < 0.2:
            run.flush()
        elif turn < 0.3:
            history.log_episode()
        else:
            history.log_steps()
    run.close()

    stored = Stored(store)
    assert (stored.steps, stored.episodes) == (history.steps, history.episodes)
    for number, moved in enumerate((moved for moved in siblings if any(moved)), start=1):
        sibling = Stored(store, f"run.rewound-{number}")
        assert (sibling.steps, sibling.episodes) == moved
        assert sibling.run.sibling_of == stored.run.id


@pytest.mark.parametrize("steps_per_rl_step", [1, 10**9], ids=["off-policy", "rl_step never advances"])
def test_frequent_flushes_cost_hardly_more_rows_than_one(store, steps_per_rl_step, only_explicit_flushes):
    for name, flush_every in [("once", 10**9), ("often", 20)]:
        with metrana.init(name, store=store) as run:
            for step in range(1200):
                run.log_rl_environment_step("r", [1, 2, 3], step // steps_per_rl_step, episode=step // 500, env_id=IDS)
                if step % flush_every == 0:
                    run.flush()
            if name == "often":
                while_running = Stored(store, name)

    once, often = Stored(store, "once"), Stored(store, "often")
    assert often.steps == once.steps
    assert len(often.segments) <= len(once.segments)
    assert len(while_running.segments) <= len(once.segments) + len(IDS) * 512 / 20
