"""Series that are logged in one call share their positions. Each must still hold exactly what it was given."""

import pickle
from collections import defaultdict

import numpy as np
import pytest

import metrana
from metrana.model.series import Scale, SeriesIdentity
from metrana.query import QueryClient, RLStepRange
from metrana.store.segments import merging, rollups
from metrana.write.calls.step_calls import commit_plans, plan_block
from metrana.write.control import control_of
from metrana.write.sending.relay import RelayServer
from tests.write.stored import Stored

IDS = ["a", "b", "c"]
DRAWS = {
    "noise": lambda rng, shape: rng.normal(size=shape).astype(np.float32),
    "flag": lambda rng, shape: rng.random(shape) < 0.5,
    "rare": lambda rng, shape: rng.choice([0, 0.1, 2, np.inf, 1e200], shape, p=[0.9, 0.04, 0.04, 0.01, 0.01]),
    "constant": lambda rng, shape: np.full(shape, 0.3),
}


def log_block(run, values, ids, episodes, env_steps, rl_step, valid):
    series = tuple(SeriesIdentity(name, Scale.ENVIRONMENT_STEP) for name in values)
    arguments = series, list(values.values()), ids, episodes, env_steps, rl_step, None, valid
    control_of(run).log(lambda calls: commit_plans(calls, plan_block(calls, *arguments)))


class Loop:
    """Logs random blocks, and keeps the points that the run should then hold."""

    def __init__(self, run, seed):
        self.run, self.rng = run, np.random.default_rng(seed)
        self.steps, self.episodes, self.rl_step = defaultdict(list), np.zeros(len(IDS), dtype=int), 0
        self.end_chance, self.rl_chance = self.rng.choice([0.01, 0.3, 1]), self.rng.choice([0.05, 0.5, 1])

    def log(self, names):
        rng = self.rng
        rows = np.arange(len(IDS)) if rng.random() < 0.7 else rng.permutation(len(IDS))[: rng.integers(1, 3)]
        ids, shape = [IDS[row] for row in rows], (len(rows), rng.choice([1, 1, 1, 4, 40]))
        episodes = self.episodes[rows, None] + (rng.random(shape) < self.end_chance).cumsum(axis=1)
        self.episodes[rows] = episodes[:, -1]
        valid = rng.random(shape) < rng.choice([1, 1, 0.7])
        values = {str(name): DRAWS[name](rng, shape) for name in rng.permutation(names)}
        env_steps = {name: np.zeros_like(episodes) for name in values}
        for name, array in values.items():
            for row, column in np.argwhere(valid):
                points, episode = self.steps[name, ids[row]], episodes[row, column]
                env_step = points[-1][1] + 1 if points and points[-1][0] == episode else 0
                points.append((episode, env_step, self.rl_step, array[row, column]))
                env_steps[name][row, column] = env_step
        if not valid.all():
            for steps in {steps.tobytes(): steps for steps in env_steps.values()}.values():
                alike = {name: array for name, array in values.items() if np.array_equal(env_steps[name], steps)}
                log_block(self.run, alike, ids, episodes, steps, self.rl_step, valid)
        else:
            if episodes.size == 1:
                values, episodes, ids = {name: one.item() for name, one in values.items()}, episodes.item(), ids[0]
            elif shape[1] == 1:
                values, episodes = {name: one[:, 0] for name, one in values.items()}, episodes[:, 0]
            self.run.log_rl_environment_step(values, None, self.rl_step, episode=episodes, env_id=ids)
        self.rl_step += int(rng.random() < self.rl_chance)

    def rewind(self):
        """Returns what should have moved."""
        self.rl_step = kept = self.rl_step * 3 // 4
        control_of(self.run).reopen(rewind_to_rl_step=kept)
        moved = self.side(lambda rl_step: rl_step > kept)
        self.steps = defaultdict(list, self.side(lambda rl_step: rl_step <= kept))
        return moved

    def side(self, is_wanted):
        sides = {stream: [point for point in points if is_wanted(point[2])] for stream, points in self.steps.items()}
        return {stream: points for stream, points in sides.items() if points}


@pytest.mark.parametrize("seed", range(4))
def test_series_keep_their_points_as_they_go_together_part_resume_and_rewind(run, store, seed, monkeypatch):
    monkeypatch.setattr(merging, "MAX_HELD_POINTS", [300, 3000][seed % 2])
    monkeypatch.setattr(rollups, "MIN_SEGMENTS", 2)
    monkeypatch.setattr(rollups, "MIN_SEGMENTS_PER_EPISODE", 0)
    monkeypatch.setattr("metrana.store.segments.rows._VALUES_AT_ONCE", [1, 10**6][seed // 2])
    monkeypatch.setattr("metrana.store.ids._MANY_STREAMS", 2)
    loop, names = Loop(run, seed), list(DRAWS)
    for turn in range(120):
        loop.log(names if turn < 40 or loop.rng.random() < 0.9 else loop.rng.permutation(names)[: seed % 3 + 1])
        if turn == 70:
            control_of(run).reopen()
        elif turn == 95:
            moved = loop.rewind()
        elif loop.rng.random() < 0.15:
            run.flush()
    run.close()
    assert Stored(store).steps == loop.steps
    assert Stored(store, "run.rewound-1").steps == moved


def test_batches_that_are_lost_repeated_and_spooled_arrive_exactly_once(run, store, only_explicit_flushes):
    server, rng, failing = RelayServer(store), np.random.default_rng(0), [False]

    def transport(request):
        if failing[0] and rng.random() < 0.3:
            raise TimeoutError("the request was lost")
        reply = server.serve(request)
        if failing[0] and rng.random() < 0.3:
            raise TimeoutError("the reply was lost")
        return reply

    handle = pickle.loads(pickle.dumps(run))
    control_of(handle).relay_through(transport)
    loop = Loop(handle, 1)
    loop.log(list(DRAWS))
    failing[0] = True
    with pytest.warns(metrana.MetranaWarning, match="cannot write"):
        for turn in range(60):
            loop.log(list(DRAWS)[: 2 if turn == 32 else 4])
            if turn % 5 == 0:
                control_of(handle).secure()
    failing[0] = False
    handle.flush()
    handle.close()
    server.close()
    assert Stored(store).steps == loop.steps


def test_a_block_that_one_series_refuses_stores_nothing(run, store):
    run.log_rl_environment_step("ahead", [1, 2], 0, episode=5, env_id=["a", "b"])
    ones, valid = np.ones((2, 3), dtype=int), np.array([[False] * 3, [True] * 3])
    with pytest.raises(metrana.MetranaValidationError, match="episode goes back: 'ahead' in environment 'b'"):
        log_block(run, {"new": ones, "ahead": ones}, ["a", "b"], 4 * ones, ones.cumsum(axis=1), 0, valid)
    run.close()
    assert set(Stored(store).steps) == {("ahead", "a"), ("ahead", "b")}


@pytest.mark.filterwarnings("ignore::metrana.model.errors.NonFiniteWarning")
def test_buckets_that_end_inside_a_shortened_segment_read_its_values(run, store):
    rng, steps = np.random.default_rng(0), 300
    values = {name: draw(rng, steps) for name, draw in DRAWS.items()}
    values["rare"] = rng.choice([0, 0.1, 2, np.nan], steps, p=[0.8, 0.1, 0.05, 0.05])
    run.log_rl_environment_step(values, None, np.arange(steps) // 2, episode=0)
    run.close()
    with QueryClient(store) as client:
        for name, given in values.items():
            for summary, reduce in (("sum", np.nansum), ("max", np.nanmax), ("std", lambda *a: np.nanstd(*a, ddof=1))):
                curve = client.aggregate_rl_env_series(
                    "run", f"{name}(scale=ENV_STEP):{summary}", RLStepRange(), aggregations=["sum"], buckets_count=30
                )
                assert curve["sum"].tolist() == pytest.approx(reduce(given.reshape(30, -1).astype(float), 1))
    lengths = {row.series_id: len(row.packed_values) for row in Stored(store).segments if row.size == 128}
    noise, *plain = (lengths[series_id] for series_id in sorted(lengths))
    assert max(plain) < noise * 0.7
