"""What only the current API stack does."""

import warnings
from functools import partial

import gymnasium
import pytest
import ray
from ray.rllib.algorithms.sac import SACConfig

from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.rllib.groups import RunnerGroup
from tests.rllib.configs import build, built, recording, tiny, tiny_game, trained, with_evaluation, with_restarts
from tests.rllib.oracle import (
    Stored,
    assert_agrees,
    assert_returns_are_sums,
    expected_steps,
    read_diaries,
    sampled_steps,
)

pytestmark = [pytest.mark.training, pytest.mark.usefixtures("ray_session")]


def test_sac(sqlite_store, diary):
    config = tiny(recording(sqlite_store), diary, config=SACConfig(), continuous=True)
    config.training(num_steps_sampled_before_learning_starts=20, train_batch_size_per_learner=8)
    results = trained(config.reporting(min_sample_timesteps_per_iteration=15, min_time_s_per_iteration=0), 3)

    assert_agrees(Stored(sqlite_store), read_diaries(diary))
    assert Stored(sqlite_store).steps_per_rl_step() == sampled_steps(results)


def test_a_forced_reset_abandons_episodes(sqlite_store, diary):
    with built(tiny(recording(sqlite_store), diary, length=23)) as algorithm:
        algorithm.train()
        algorithm.env_runner.sample(num_timesteps=60, force_reset=True)

    diaries = read_diaries(diary)
    assert [episode.ended for episode in diaries["worker-0/env-0"]] == [True, False, True, False]
    assert_agrees(Stored(sqlite_store), diaries)


@pytest.mark.parametrize("make", [tiny, partial(tiny_game, in_turns=False)], ids=["one-agent", "two-agents"])
def test_evaluation_keeps_the_steps_whose_callbacks_rllib_skips(sqlite_store, diary, make):
    callbacks = []
    config = with_evaluation(make(recording(sqlite_store), diary, slots=4), evaluation_duration=5)
    config.callbacks(on_episode_step=lambda env_runner, **_: callbacks.append(env_runner.config.in_evaluation))
    trained(config, 6)

    stored = Stored(sqlite_store)
    diaries = {env_id: found for env_id, found in read_diaries(diary, slots=4).items() if env_id.startswith("eval")}
    assert stored.steps(evaluation=True) == expected_steps(diaries)
    assert sum(callbacks) < sum(stored.steps_per_rl_step(evaluation=True).values())
    ended = stored.points("episode_length", "EPISODE", evaluation=True).groupby("rl_step").size()
    assert ended.tolist() == [5] * 6


def test_evaluation_on_the_training_runner_stays_out_of_the_training_data(sqlite_store):
    config = tiny(recording(sqlite_store), slots=1, length=5).evaluation(evaluation_duration=2)
    with built(config) as algorithm:
        results = [algorithm.train()]
        algorithm.evaluate()
        results.append(algorithm.train())

    stored = Stored(sqlite_store)
    assert stored.steps_per_rl_step() == sampled_steps(results)
    assert stored.steps_per_rl_step(evaluation=True) == {1: 10}
    assert set(stored.points("reward", evaluation=True)["environment_id"]) == {"eval-0/env-0"}
    assert_returns_are_sums(stored)


def test_environments_in_subprocesses_give_rewards_and_infos_and_say_why_not_metrics(sqlite_store):
    callback = recording(sqlite_store, info_keys=["energy"], metrics={"clock": lambda env: env.clock})
    with pytest.warns(MetranaWarning, match="'clock'.*another process"):
        results = trained(tiny(callback).env_runners(gym_env_vectorize_mode="async"), 1)

    stored = Stored(sqlite_store)
    assert stored.steps_per_rl_step() == sampled_steps(results)
    assert stored.points("info/energy")["value"].tolist() == (2 * stored.points("reward")["value"]).tolist()


def test_steps_sampled_before_the_run_opens_are_reported(sqlite_store):
    with built(tiny(recording(sqlite_store), length=13)) as algorithm:
        algorithm.env_runner.sample(num_timesteps=10)
        with pytest.warns(MetranaWarning, match="not recorded"):
            algorithm.train()

    assert Stored(sqlite_store).points("reward")["env_step"].iloc[0] == 5
    assert_returns_are_sums(Stored(sqlite_store))


def test_an_info_key_that_never_came_is_named_at_the_end(sqlite_store):
    with pytest.warns(MetranaWarning, match="enrgy"):
        trained(tiny(recording(sqlite_store, info_keys=["enrgy"])), 1)


def test_a_disabled_run_trains_and_writes_nothing(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MetranaWarning)
        trained(tiny(recording(tmp_path / "store" / "metrana.db", disabled=True)), 2)

    assert not (tmp_path / "store").exists()


def test_the_callback_twice_is_refused(sqlite_store):
    with pytest.raises(MetranaValidationError, match="twice"):
        build(tiny([recording(sqlite_store), recording(sqlite_store)]))


def test_an_evaluation_runner_that_rllib_waits_for_records_that_evaluation(sqlite_store):
    config = tiny(recording(sqlite_store, strict=True), slots=1, length=5)
    config = with_evaluation(config, runners=1, evaluation_duration=2, evaluation_unhealthy_workers_timeout_s=600)
    with built(with_restarts(config)) as algorithm:
        algorithm.train()
        manager = RunnerGroup.of(algorithm, evaluation=True)._manager
        ((index, runner),) = manager.actors().items()
        ray.kill(runner, no_restart=False)
        with pytest.raises(ray.exceptions.RayActorError):
            while True:  # until it is down, as RLlib would find
                ray.get(runner.ping.options(max_task_retries=0).remote())
        manager.set_actor_state(index, healthy=False)
        assert algorithm.evaluate()["env_runners"]["num_episodes"] == 2

    assert Stored(sqlite_store).points("episode_length", "EPISODE", evaluation=True)["value"].tolist() == [5] * 4


def test_what_an_older_rllib_would_get_wrong_is_refused(sqlite_store, monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.42.1")
    with pytest.raises(MetranaValidationError, match=r"multi-agent environment needs Ray 2\.43.*old stack"):
        build(tiny_game(recording(sqlite_store), None, in_turns=False))
    build(tiny(recording(sqlite_store, info_keys=["energy"]))).stop()
    build(tiny_game(recording(sqlite_store), None, old_stack=True, in_turns=False)).stop()

    monkeypatch.setattr(gymnasium, "__version__", "0.28.1")
    with pytest.raises(MetranaValidationError, match=r"info_keys needs Ray 2\.43"):
        build(tiny(recording(sqlite_store, info_keys=["energy"])))
    build(tiny(recording(sqlite_store))).stop()

    monkeypatch.setattr(ray, "__version__", "3.0.0")
    with pytest.raises(MetranaValidationError, match=r"ray from 2\.7 to 2\.x, and this is 3\.0"):
        build(tiny(recording(sqlite_store)))
