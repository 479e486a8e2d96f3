"""Restoring from checkpoints, on both API stacks. The legacy environment runs these too."""

import os

import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import metrana
from metrana.callbacks import MetranaCallback
from metrana.model.errors import MetranaRunAlreadyExistsError
from tests.rllib.configs import build, built, recording, save, tiny, train, trained, with_evaluation
from tests.rllib.oracle import (
    Stored,
    assert_never_doubles_back,
    assert_returns_are_sums,
    read_diaries,
    run_names,
    sampled_steps,
)

pytestmark = pytest.mark.training


def train_past_a_checkpoint(algorithm, folder):
    """Two iterations, a checkpoint, and two more."""
    results = train(algorithm, 2)
    checkpoint = save(algorithm, folder / "checkpoint")
    return results + train(algorithm, 2), checkpoint


def crash(algorithm):
    def broken():
        raise RuntimeError("out of memory")

    algorithm.training_step = broken
    with pytest.raises(RuntimeError, match="out of memory"):
        algorithm.train()


def test_a_new_algorithm_continues_the_generated_run_of_its_checkpoint(sqlite_store, tmp_path, old_stack, monkeypatch):
    monkeypatch.setenv("METRANA_URL", sqlite_store)
    with built(tiny(MetranaCallback, old_stack=old_stack)) as first:
        results = train(first, 2)
        checkpoint = save(first, tmp_path / "checkpoint")
    with built(tiny(MetranaCallback, old_stack=old_stack)) as second:
        second.restore(checkpoint)
        results += train(second, 2)

    (name,) = run_names(sqlite_store)
    stored = Stored(sqlite_store, name)
    assert stored.steps_per_rl_step() == sampled_steps(results)
    assert stored.results("total_env_steps")[4] == sum(sampled_steps(results).values())
    assert_never_doubles_back(stored)
    assert_returns_are_sums(stored)


def test_a_live_algorithm_goes_back_in_the_middle_of_its_episodes(sqlite_store, tmp_path, old_stack):
    with built(tiny(recording(sqlite_store), old_stack=old_stack, length=23)) as algorithm:
        before, checkpoint = train_past_a_checkpoint(algorithm, tmp_path)
        algorithm.restore(checkpoint)
        after = train(algorithm, 2)

    stored = Stored(sqlite_store)
    assert stored.steps_per_rl_step() == sampled_steps(before[:2] + after)
    assert set(stored.episodes(["episode_length"]).values()) == {23}
    resumed = stored.points("reward").query("rl_step == 3").groupby("environment_id").first()
    assert (resumed["env_step"] > 0).all()
    assert_never_doubles_back(stored)
    assert_returns_are_sums(stored)


def test_a_finished_run_that_went_further_is_left_whole(sqlite_store, tmp_path, old_stack):
    with built(tiny(recording(sqlite_store), old_stack=old_stack)) as first:
        _, checkpoint = train_past_a_checkpoint(first, tmp_path)
    steps = Stored(sqlite_store).steps()

    for _ in range(2):
        second = Algorithm.from_checkpoint(checkpoint)
        after = train(second, 1)
        later = save(second, tmp_path / "later")
        second.stop()
    third = Algorithm.from_checkpoint(later)
    after += train(third, 1)
    third.stop()

    assert run_names(sqlite_store) == ["run", "run.resumed-1", "run.resumed-2"]
    assert Stored(sqlite_store).steps() == steps
    assert list(Stored(sqlite_store, "run.resumed-1").steps_per_rl_step()) == [3]
    assert Stored(sqlite_store, "run.resumed-2").steps_per_rl_step() == sampled_steps(after)


def test_loading_and_evaluating_a_checkpoint_changes_nothing(sqlite_store, tmp_path, old_stack):
    config = with_evaluation(tiny(recording(sqlite_store), old_stack=old_stack), evaluation_duration=1)
    with built(config) as first:
        _, checkpoint = train_past_a_checkpoint(first, tmp_path)
        crash(first)
    stored = Stored(sqlite_store)
    before = stored.steps(), stored.steps(evaluation=True), stored.attributes, stored.status

    second = Algorithm.from_checkpoint(checkpoint)
    second.evaluate()
    second.stop()

    assert (stored.steps(), stored.steps(evaluation=True), stored.attributes, stored.status) == before
    assert run_names(sqlite_store) == ["run"]


def test_a_checkpoint_loaded_under_another_name_starts_that_run(sqlite_store, tmp_path, old_stack):
    with built(tiny(recording(sqlite_store), old_stack=old_stack)) as first:
        before, checkpoint = train_past_a_checkpoint(first, tmp_path)
        crash(first)
    with built(tiny(recording(sqlite_store, run_name="tuned"), old_stack=old_stack)) as second:
        second.restore(checkpoint)
        after = train(second, 1)

    assert Stored(sqlite_store).steps_per_rl_step() == sampled_steps(before)
    assert Stored(sqlite_store, "tuned").steps_per_rl_step() == sampled_steps(after)


def test_a_taken_name_is_refused_before_anything_is_sampled(sqlite_store, diary, old_stack):
    results = trained(tiny(recording(sqlite_store), old_stack=old_stack), 1)

    with pytest.raises(MetranaRunAlreadyExistsError, match="'run'"):
        trained(tiny(recording(sqlite_store), diary, old_stack=old_stack), 1)
    assert not read_diaries(diary)

    again = trained(tiny(recording(sqlite_store, resume_strategy="allow"), old_stack=old_stack), 2)
    assert Stored(sqlite_store).steps_per_rl_step() == sampled_steps(results)
    assert Stored(sqlite_store, "run.resumed-1").steps_per_rl_step() == sampled_steps(again)


def test_building_makes_no_store(sqlite_store, old_stack):
    build(tiny(recording(sqlite_store), old_stack=old_stack)).stop()

    assert not os.path.exists(sqlite_store)


def test_a_requeued_algorithm_rewinds_from_an_offline_folder_alone(sqlite_store, tmp_path, ray_session, monkeypatch):
    monkeypatch.setenv("METRANA_OFFLINE", str(tmp_path / "offline"))
    with built(tiny(recording(sqlite_store), old_stack=True)) as first:
        before, checkpoint = train_past_a_checkpoint(first, tmp_path)
        crash(first)
    metrana.sync(sqlite_store)
    with built(tiny(recording(sqlite_store), old_stack=True)) as second:
        second.restore(checkpoint)
        after = train(second, 1)
    assert metrana.sync(sqlite_store).left == ()

    stored = Stored(sqlite_store)
    assert stored.steps_per_rl_step() == sampled_steps(before[:2] + after)
    assert Stored(sqlite_store, "run.rewound-1").steps_per_rl_step().keys() == {3, 4}
    assert_never_doubles_back(stored)
    assert_returns_are_sums(stored)
