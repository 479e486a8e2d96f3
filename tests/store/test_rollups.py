"""When blocks are rolled up and withdrawn. Making a `Stored` checks every roll-up against its segments."""

import pickle

import numpy as np
import pytest

import metrana
from metrana.query import EpisodeRange, QueryClient
from tests.write.stored import Stored

IDS = [f"env-{slot}" for slot in range(20)]
ROLLOUT = 17


def log(run, rl_steps, ids=IDS, value=1.0, episode=lambda rl_step: 0):
    for rl_step in rl_steps:
        values = np.full((len(ids), ROLLOUT), value)
        run.log_rl_environment_step("r", values, rl_step, episode=episode(rl_step), env_id=ids)


def blocks(store, name="run"):
    return sorted({row.block for row in Stored(store, name).rollups})


def total(store):
    with QueryClient(store) as client:
        curve = client.aggregate_rl_env_series("run", "r(scale=ENV_STEP):sum", EpisodeRange(), aggregations=["sum"])
    return curve["sum"].sum()


def test_a_writer_rolls_up_the_blocks_that_it_has_left_and_the_last_on_closing(store, monkeypatch):
    monkeypatch.setattr("metrana.write.sending.flusher.FLUSH_INTERVAL_SECS", 3600)
    with metrana.init("run", store=store) as run:
        log(run, range(47))
        run.flush()
        assert blocks(store) == [0, 16]
        assert total(store) == 47 * len(IDS) * ROLLOUT
    assert blocks(store) == [0, 16, 32]
    assert total(store) == 47 * len(IDS) * ROLLOUT


def test_short_episodes_are_not_rolled_up(store):
    with metrana.init("run", store=store) as run:
        log(run, range(32), episode=lambda rl_step: rl_step // 2)
    assert blocks(store) == []


def test_a_late_writer_withdraws_only_the_blocks_that_it_adds_to(store):
    with metrana.init("run", store=store) as run:
        late = pickle.loads(pickle.dumps(run))
        log(run, range(48))
    log(late, [3, 40], ["late"])
    late.close()
    assert blocks(store) == [16]
    assert total(store) == (48 * len(IDS) + 2) * ROLLOUT


def test_a_rewind_leaves_no_rollup_of_what_moved(store):
    with metrana.init("run", store=store) as run:
        log(run, range(48))
    metrana.init("run", store=store, resume_strategy="allow", rewind_to_rl_step=20).close()
    assert (blocks(store), blocks(store, "run.rewound-1")) == ([0], [32])
    assert total(store) == 21 * len(IDS) * ROLLOUT


def test_sums_that_would_overflow_are_not_rolled_up(store):
    with metrana.init("run", store=store) as run:
        log(run, range(8), IDS[:2], value=1e308)
        log(run, range(8, 16), IDS[:2], value=-1e308)
    assert blocks(store) == []
    assert total(store) == pytest.approx(0, abs=1e296)
