"""Real trainings with a local runner, on both API stacks. The legacy environment runs these too."""

import itertools

import numpy as np
import pytest
import tree
from ray.rllib.algorithms.dqn import DQNConfig

import metrana
from metrana.callbacks import MetranaCallback
from metrana.metrics import SimpleEnvMetric
from metrana.model.errors import MetranaError
from metrana.query import QueryClient
from metrana.rllib.callback import RLlibCallback
from tests.rllib.configs import (
    IS_OLDEST_RAY,
    built,
    combined,
    recording,
    tiny,
    tiny_game,
    train,
    trained,
    with_evaluation,
)
from tests.rllib.oracle import (
    Stored,
    assert_agrees,
    assert_returns_are_sums,
    expected_steps,
    read_diaries,
    run_names,
    sampled_steps,
    series_key,
)

pytestmark = pytest.mark.training


def test_each_step_has_its_own_time(sqlite_store, old_stack):
    trained(tiny(recording(sqlite_store), old_stack=old_stack, slots=1, step_secs=0.003), 1)

    times = Stored(sqlite_store).points("reward")["timestamp"]
    assert times.is_monotonic_increasing
    assert times.is_unique


def test_results_go_to_ml_step_and_the_config_to_attributes(sqlite_store, old_stack):
    callback = recording(sqlite_store, config={"note": "mine"}, tags=["quick"])
    results = trained(tiny(callback, old_stack=old_stack, length=5).training(lr=0.002), 2)

    stored = Stored(sqlite_store)
    totals = itertools.accumulate(sampled_steps(results).values())
    assert stored.results("total_env_steps") == dict(enumerate(totals, 1))
    path = "info/learner/default_policy/learner_stats" if old_stack else "learners/default_policy"
    for iteration, result in enumerate(results, 1):
        for key in path.split("/"):
            result = result[key]
        assert stored.results(f"{path}/total_loss")[iteration] == result["total_loss"]
    expected = {"config/lr": 0.002, "config/env_config/length": 5, "config/note": "mine", "sys/tags": {"quick"}}
    assert expected.items() <= stored.attributes.items()
    assert stored.status == "finished"
    with QueryClient(sqlite_store) as client:
        assert client.find_non_finite("run").empty


def test_rewards_are_stored_before_rllib_clips_them(sqlite_store, diary, old_stack):
    config = tiny(recording(sqlite_store), diary, old_stack=old_stack).environment(clip_rewards=0.5)
    if not old_stack:
        config.env_runners(env_to_module_connector=lambda *_, **__: _clipping_connector())
    with built(config) as algorithm:
        algorithm.train()
        if not old_stack:
            episodes = algorithm.env_runner.sample()
            assert max(abs(reward) for episode in episodes for reward in episode.get_rewards()) == 0.5

    assert_agrees(Stored(sqlite_store), read_diaries(diary, old_stack=old_stack))


def _clipping_connector():
    from ray.rllib.connectors.connector_v2 import ConnectorV2

    class ClipRewards(ConnectorV2):
        def __call__(self, *, batch, episodes, **kwargs):
            for episode in filter(len, episodes):
                episode.set_rewards(new_data=np.clip(episode.get_rewards(-1), -0.5, 0.5), at_indices=-1)
            return batch

    return ClipRewards()


def test_complete_episodes(sqlite_store, diary, old_stack):
    config = tiny(recording(sqlite_store), diary, old_stack=old_stack, slots=1)
    config.batch_mode = "complete_episodes"
    results = trained(config, 2)

    assert_agrees(Stored(sqlite_store), read_diaries(diary, slots=1, old_stack=old_stack))
    assert Stored(sqlite_store).steps_per_rl_step() == sampled_steps(results)


def test_an_episode_whose_step_raises_keeps_its_steps_and_has_no_return(sqlite_store, diary, old_stack):
    config = tiny(recording(sqlite_store), diary, old_stack=old_stack, slots=1, length=10, raise_at=95)
    trained(config.fault_tolerance(restart_failed_sub_environments=True), 2)

    stored, episodes = Stored(sqlite_store), read_diaries(diary, slots=1)["worker-0/env-0"]
    assert (len(episodes[9].rewards), episodes[9].ended, episodes[10].ended) == (4, False, True)
    expected = expected_steps({"worker-0/env-0": episodes})
    if old_stack:
        expected.popitem()
    assert stored.steps() == expected
    returns = {episode for _, _, episode in stored.episodes(["episode_reward"])}
    assert 9 not in returns
    assert {8, 10} <= returns


def test_strict_raises_from_train(sqlite_store, old_stack):
    callback = recording(sqlite_store, metrics={"speed": SimpleEnvMetric("sped")}, strict=True)
    with pytest.raises(MetranaError, match=r"'speed'.*sped"):
        trained(tiny(callback, old_stack=old_stack), 1)
    assert Stored(sqlite_store).status == "failed"


def test_agents_that_take_turns_keep_the_environments_clock(sqlite_store, diary, old_stack):
    callback = recording(sqlite_store, info_keys=["clock"], record=["observation", "action"], strict=True)
    trained(tiny_game(callback, diary, old_stack=old_stack, in_turns=True), 2)

    stored, diaries = Stored(sqlite_store), read_diaries(diary, old_stack=old_stack)
    assert_agrees(stored, diaries)
    clocks = stored.points("info/clock")
    assert set(clocks["series"]) == {"info/clock{agent=a,policy=for_a}", "info/clock{agent=b,policy=for_b}"}
    assert (clocks["value"] == clocks["env_step"] + 1).all()
    with QueryClient(sqlite_store) as client:
        for number, expected in enumerate(diaries["worker-0/env-1"]):
            traces = client.fetch_episode("run", "worker-0/env-1", number).traces
            for agent in {agent for actions in expected.actions for agent in actions}:
                steps = [step for step, actions in enumerate(expected.actions) if agent in actions]
                assert traces[series_key("action", agent)].tolist() == [expected.actions[step][agent] for step in steps]
                clock = traces[series_key("observation", agent)][:, 0] * expected.length
                assert clock == pytest.approx(steps, abs=1e-5)


def test_dqn(sqlite_store, diary, ray_session):
    old_stack = IS_OLDEST_RAY  # Ray 2.61 cannot build DQN's replay buffer on the old stack
    config = tiny(recording(sqlite_store), diary, config=DQNConfig(), old_stack=old_stack)
    config.training(num_steps_sampled_before_learning_starts=40, train_batch_size=8)
    results = trained(config.reporting(min_sample_timesteps_per_iteration=30, min_time_s_per_iteration=0), 3)

    stored = Stored(sqlite_store)
    assert_agrees(stored, read_diaries(diary, old_stack=old_stack))
    assert stored.steps_per_rl_step() == sampled_steps(results)


def test_evaluate_by_hand_stands_at_the_last_iteration(sqlite_store, old_stack):
    config = with_evaluation(tiny(recording(sqlite_store), old_stack=old_stack, slots=1, length=4))
    with built(config.evaluation(evaluation_interval=100, evaluation_duration=1)) as algorithm:
        algorithm.evaluate()
        train(algorithm, 2)
        result = algorithm.evaluate()
        train(algorithm, 1)  # whose result repeats that evaluation

    stored = Stored(sqlite_store)
    assert stored.steps_per_rl_step(evaluation=True) == {0: 4, 2: 4}
    assert stored.results(_evaluation_length_key(result)) == {0: 4, 2: 4}


def _evaluation_length_key(evaluation):
    return "evaluation/env_runners/episode_len_mean" if "env_runners" in evaluation else "evaluation/episode_len_mean"


class Counting(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        result["mine"] = 10 * result["training_iteration"]


class CountingSubclass(MetranaCallback):
    on_train_result = Counting.on_train_result


@pytest.mark.parametrize("way", ["before", "after", "subclass"])
def test_beside_the_users_own_callbacks(sqlite_store, diary, old_stack, way):
    callbacks = {
        "before": combined([Counting, recording(sqlite_store)], old_stack),
        "after": combined([recording(sqlite_store), Counting], old_stack),
        "subclass": CountingSubclass.configure(store=sqlite_store, run_name="run"),
    }[way]
    trained(tiny(callbacks, diary, old_stack=old_stack), 2)

    assert Stored(sqlite_store).results("mine") == {1: 10, 2: 20}
    assert_agrees(Stored(sqlite_store), read_diaries(diary, old_stack=old_stack))


def test_a_seeded_training_gives_the_same_results_with_and_without_logging(sqlite_store, old_stack):
    def outcome(callbacks):
        with built(tiny(callbacks, old_stack=old_stack).environment("CartPole-v1", env_config={})) as algorithm:
            results = train(algorithm, 3)
            returns = [result.get("env_runners", result)["episode_len_mean"] for result in results]
            return returns, [np.asarray(weights).tolist() for weights in tree.flatten(algorithm.get_weights())]

    logged = outcome(MetranaCallback.configure(store=sqlite_store, info_keys=True, metrics={"x": lambda e: e.state}))

    assert logged == outcome(None)
    (name,) = run_names(sqlite_store)
    assert_returns_are_sums(Stored(sqlite_store, name))


def test_a_run_that_the_user_opened_is_written_to_and_left_open(sqlite_store, diary, old_stack):
    with metrana.init("run", store=sqlite_store) as run:
        trained(tiny(MetranaCallback.configure(run=run), diary, old_stack=old_stack), 2)
        assert Stored(sqlite_store).status == "running"
        run.log("afterwards", 1.0)

    assert_agrees(Stored(sqlite_store), read_diaries(diary, old_stack=old_stack))
    assert Stored(sqlite_store).results("afterwards") == {0: 1.0}
