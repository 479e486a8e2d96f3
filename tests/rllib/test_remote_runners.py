"""Runners in processes of their own. The legacy environment runs these too."""

import time

import pytest
from ray.rllib.algorithms import impala
from ray.rllib.algorithms.appo import APPOConfig

from metrana.rllib.groups import RunnerGroup
from tests.rllib.configs import (
    BATCH,
    IS_OLDEST_RAY,
    built,
    recording,
    tiny,
    train,
    trained,
    with_evaluation,
    with_restarts,
)
from tests.rllib.oracle import (
    Stored,
    assert_agrees,
    assert_never_doubles_back,
    assert_returns_are_sums,
    expected_steps,
    read_diaries,
    sampled_steps,
)

pytestmark = pytest.mark.training


@pytest.fixture
def old_stack(ray_session):
    """Runners are slow to start, so each environment tests only its own default stack."""
    return IS_OLDEST_RAY


def test_what_a_runner_has_sampled_survives_its_sudden_end(sqlite_store, diary, old_stack, ray_session):
    with built(tiny(recording(sqlite_store), diary, old_stack=old_stack, runners=1)) as algorithm:
        results = train(algorithm, 3)
        assert Stored(sqlite_store).steps_per_rl_step() == sampled_steps(results)
        (runner,) = RunnerGroup.of(algorithm, evaluation=False)._manager.actors().values()

        def sample_slowly(runner):
            time.sleep(0.6)  # samples that follow each other faster share a commit
            runner.sample()

        ray_session.get(runner.apply.remote(sample_slowly))
        ray_session.kill(runner)

        assert_agrees(Stored(sqlite_store), read_diaries(diary, old_stack=old_stack))
        assert sum(Stored(sqlite_store).steps_per_rl_step().values()) >= 4 * BATCH


def test_a_restarted_runner_carries_on_with_fresh_episode_numbers(sqlite_store, diary, tmp_path, old_stack):
    note = tmp_path / "die"
    config = tiny(recording(sqlite_store), diary, old_stack=old_stack, runners=2, slots=1, death_note=str(note))
    stored = Stored(sqlite_store)
    with built(with_restarts(config)) as algorithm:
        train(algorithm, 2)
        note.touch()
        deadline = time.monotonic() + 600
        while sum("rewards" in path.read_text() for path in diary.glob("worker-1.*")) < 2:
            assert time.monotonic() < deadline
            algorithm.train()
            time.sleep(0.5)
        algorithm.train()

    assert not note.exists()
    assert_agrees(stored, read_diaries(diary, slots=1, old_stack=old_stack))
    assert_never_doubles_back(stored)


def test_parallel_evaluation_on_a_remote_runner(sqlite_store, diary, old_stack):
    config = tiny(recording(sqlite_store), diary, old_stack=old_stack, slots=1)
    config = with_evaluation(config, runners=1, evaluation_duration=2, evaluation_parallel_to_training=True)
    results = trained(config, 3)

    stored, diaries = Stored(sqlite_store), read_diaries(diary, slots=1, old_stack=old_stack)
    assert set(diaries) == {"worker-0/env-0", "eval-1/env-0"}
    assert_agrees(stored, diaries)
    assert_agrees(stored, diaries, evaluation=True)
    assert stored.steps_per_rl_step() == sampled_steps(results)
    assert stored.points("episode_reward", "EPISODE", evaluation=True)["rl_step"].tolist() == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("kind", [APPOConfig, getattr(impala, "IMPALAConfig", None) or impala.ImpalaConfig])
def test_the_samples_still_in_flight_are_stored_when_it_stops(sqlite_store, diary, old_stack, kind):
    config = tiny(recording(sqlite_store), diary, config=kind(), old_stack=old_stack, runners=1)
    config.rollout_fragment_length = 16
    config.num_gpus = 0  # Ray 2.7's IMPALA asks for one
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=256)
    with built(config) as algorithm:
        ends = {algorithm.train()["training_iteration"]: time.monotonic_ns() for _ in range(3)}

    stored, diaries = Stored(sqlite_store), read_diaries(diary, old_stack=old_stack)
    assert stored.steps() == expected_steps(diaries)
    assert_returns_are_sums(stored)
    assert_never_doubles_back(stored)
    assert list(stored.steps_per_rl_step()) == [1, 2, 3]
    if not old_stack:  # which steps an environment before it asks for the result
        for point in stored.points("reward").query("rl_step > 1").itertuples():
            assert diaries[point.environment_id][point.episode].times[point.env_step] > ends[point.rl_step - 1]
