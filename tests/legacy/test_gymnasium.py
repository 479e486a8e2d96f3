"""Gymnasium before 1.0: vectors reset within the last step, and `final_info` is an array of dicts."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from tests.support.journal import Walk, assert_attributes_match, every_option, expected_points, stored_points

pytestmark = pytest.mark.legacy

MAKERS = [partial(Walk, seed) for seed in range(3)]
ACTIONS = np.ones(3, dtype=int)


@pytest.fixture
def path(tmp_path):
    assert gymnasium.__version__.startswith("0.")
    return str(tmp_path / "metrana.db")


def test_a_single_environment(path):
    with metrana.init("run", store=path) as run:
        env = MetranaWrapper(Walk(), run, **every_option())
        env.reset()
        for _ in range(30):
            if any(env.step(1)[2:4]):
                env.reset()
    assert stored_points(path, "run") == expected_points([env.unwrapped.journal])


@pytest.mark.parametrize("in_two_calls", [False, True])
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_a_vector(path, kind, in_two_calls):
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(kind(MAKERS), run, **every_option())
        for _ in range(2):
            if in_two_calls:
                envs.reset_async()
                envs.reset_wait()
            else:
                envs.reset(seed=0)
            for _ in range(15):
                if in_two_calls:
                    envs.step_async(ACTIONS)
                    envs.step_wait()
                else:
                    envs.step(ACTIONS)
        journals = envs.get_attr("journal")
        envs.close()
    assert stored_points(path, "run") == expected_points(journals)
    assert_attributes_match(path, "run", journals)


@pytest.mark.parametrize("wrap", [gymnasium.Wrapper, gymnasium.wrappers.VectorListInfo])
def test_every_info_entry_through_a_wrapper_that_is_no_vector(path, wrap):
    inner = SyncVectorEnv(MAKERS)
    inner.is_vector_env = True
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(wrap(inner), run, info_keys=True, strict=True)
        envs.reset()
        for _ in range(20):
            envs.step(ACTIONS)
    expected = expected_points(inner.get_attr("journal"), ["reward", "info/energy", "info/costs/fuel", "info/success"])
    expected = {key: value for key, value in expected.items() if key[3] is not None or "info" not in key[1]}
    assert stored_points(path, "run") == expected
