"""Real trainings with a local runner, on both API stacks. The legacy environment runs these too."""

import itertools
import warnings

import numpy as np
import pytest
import tree
from ray.rllib.algorithms.dqn import DQNConfig

import metrana
from metrana.callbacks import MetranaCallback
from metrana.metrics import SimpleEnvMetric
from metrana.model.errors import MetranaError, MetranaWarning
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
    expected_episodes,
    expected_steps,
    read_diaries,
    run_names,
    sampled_steps,
    series_key,
)

pytestmark = pytest.mark.training


def test_episodes_that_span_samples_are_stored_as_they_happened(store, diary, old_stack):
    results = trained(tiny(recording(store), diary, old_stack=old_stack), 3)

    stored = Stored(store)
    assert_agrees(stored, read_diaries(diary, old_stack=old_stack))
    assert stored.steps_per_rl_step() == sampled_steps(results)
    points = stored.points("reward")
    assert points.groupby(["environment_id", "episode"])["rl_step"].nunique().max() > 1
    last_rl_steps = points.groupby(["environment_id", "episode"])["rl_step"].max()
    ends = stored.points("episode_reward", "EPISODE").set_index(["environment_id", "episode"])["rl_step"]
    assert ends.to_dict() == last_rl_steps[ends.index].to_dict()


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


def test_metrics_info_keys_and_attributes_see_the_environment_as_each_step_left_it(sqlite_store, diary, old_stack):
    callback = recording(
        sqlite_store,
        metrics={"clock": SimpleEnvMetric("clock", "sum"), "left": lambda env: env.length - env.clock},
        info_keys={"energy": "max"},
        env_attributes=lambda env, info: {"length": info["length"], "clock": env.clock},
        strict=True,
    )
    trained(tiny(callback, diary, old_stack=old_stack), 1)

    stored, diaries = Stored(sqlite_store), read_diaries(diary, old_stack=old_stack)
    rewards = expected_steps(diaries).items()
    assert stored.steps("clock") == {(env, "clock", e, t): t + 1 for (env, _, e, t), _ in rewards}
    assert stored.steps("info/energy") == {(env, "info/energy", e, t): 2 * r for (env, _, e, t), r in rewards}
    reduced = stored.episodes(["clock", "left", "info/energy"])
    with QueryClient(sqlite_store) as client:
        for env_id, episodes in diaries.items():
            for number, episode in enumerate(episodes):
                attributes = client.list_rl_env_attributes("run", env_id, episode=number)
                assert attributes == {"length": episode.length, "clock": 0}
                if episode.ended:
                    assert reduced[env_id, "clock", number] == sum(range(episode.length + 1))
                    assert reduced[env_id, "left", number] == 0
                    assert reduced[env_id, "info/energy", number] == 2 * max(r[""] for r in episode.rewards)


def test_step_every_thins_steps_and_keeps_every_episode(sqlite_store, diary, old_stack):
    trained(tiny(recording(sqlite_store, step_every=3), diary, old_stack=old_stack), 2)

    diaries = read_diaries(diary, old_stack=old_stack)
    kept = {key: value for key, value in expected_steps(diaries).items() if (key[2] + int(key[0][-1])) % 3 == 0}
    assert Stored(sqlite_store).steps() == kept
    assert Stored(sqlite_store).episodes() == expected_episodes(diaries)


def test_a_metric_that_raises_warns_once_and_the_rest_is_stored(sqlite_store, diary, old_stack):
    callback = recording(sqlite_store, metrics={"speed": SimpleEnvMetric("sped")})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained(tiny(callback, diary, old_stack=old_stack), 2)

    (message,) = (str(warning.message) for warning in caught if warning.category is MetranaWarning)
    assert "'speed'" in message
    assert "sped" in message
    assert_agrees(Stored(sqlite_store), read_diaries(diary, old_stack=old_stack))


def test_strict_raises_from_train(sqlite_store, old_stack):
    callback = recording(sqlite_store, metrics={"speed": SimpleEnvMetric("sped")}, strict=True)
    with pytest.raises(MetranaError, match=r"'speed'.*sped"):
        trained(tiny(callback, old_stack=old_stack), 1)
    assert Stored(sqlite_store).status == "failed"


@pytest.mark.parametrize("in_turns", [False, True], ids=["together", "in-turns"])
def test_agents_are_labelled_and_keep_the_environments_clock(sqlite_store, diary, old_stack, in_turns):
    callback = recording(sqlite_store, info_keys=["clock"], strict=True)
    trained(tiny_game(callback, diary, old_stack=old_stack, in_turns=in_turns), 2)

    stored = Stored(sqlite_store)
    assert_agrees(stored, read_diaries(diary, old_stack=old_stack))
    clocks = stored.points("info/clock")
    assert set(clocks["series"]) == {"info/clock{agent=a,policy=for_a}", "info/clock{agent=b,policy=for_b}"}
    assert (clocks["value"] == clocks["env_step"] + 1).all()


def test_dqn(sqlite_store, diary, ray_session):
    old_stack = IS_OLDEST_RAY  # Ray 2.61 cannot build DQN's replay buffer on the old stack
    config = tiny(recording(sqlite_store), diary, config=DQNConfig(), old_stack=old_stack)
    config.training(num_steps_sampled_before_learning_starts=40, train_batch_size=8)
    results = trained(config.reporting(min_sample_timesteps_per_iteration=30, min_time_s_per_iteration=0), 3)

    stored = Stored(sqlite_store)
    assert_agrees(stored, read_diaries(diary, old_stack=old_stack))
    assert stored.steps_per_rl_step() == sampled_steps(results)


def test_evaluation_has_its_own_environments_and_only_its_own_iterations(sqlite_store, diary, old_stack):
    config = tiny(recording(sqlite_store), diary, old_stack=old_stack, slots=1)
    results = trained(with_evaluation(config, evaluation_interval=2, evaluation_duration=3), 5)

    stored, diaries = Stored(sqlite_store), read_diaries(diary, slots=1, old_stack=old_stack)
    assert_agrees(stored, diaries)
    assert_agrees(stored, diaries, evaluation=True)
    assert stored.points("episode_reward", "EPISODE", evaluation=True)["rl_step"].tolist() == [2, 2, 2, 4, 4, 4]
    assert stored.results("total_env_steps")[5] == sum(sampled_steps(results).values())
    assert list(stored.results(_evaluation_length_key(results[1]["evaluation"]))) == [2, 4]


def test_evaluate_by_hand_stands_at_the_last_iteration(sqlite_store, old_stack):
    config = with_evaluation(tiny(recording(sqlite_store), old_stack=old_stack, slots=1, length=4))
    with built(config.evaluation(evaluation_interval=100, evaluation_duration=1)) as algorithm:
        algorithm.evaluate()
        train(algorithm, 2)
        result = algorithm.evaluate()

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


@pytest.mark.parametrize("agents", ["one", "together", "in turns"])
def test_traces_hold_what_each_agent_saw_and_did(sqlite_store, diary, old_stack, agents):
    term = "energy" if agents == "one" else "clock"
    callback = recording(sqlite_store, record=["observation", "action"], terms=term, strict=True)
    if agents == "one":
        trained(tiny(callback, diary, old_stack=old_stack), 2)
    else:
        trained(tiny_game(callback, diary, old_stack=old_stack, in_turns=agents == "in turns"), 2)

    with QueryClient(sqlite_store) as client:
        for number, expected in enumerate(read_diaries(diary, old_stack=old_stack)["worker-0/env-1"]):
            episode = client.fetch_episode("run", "worker-0/env-1", number)
            for agent in {agent for actions in expected.actions for agent in actions}:
                steps = [step for step, actions in enumerate(expected.actions) if agent in actions]
                action, observation = series_key("action", agent), series_key("observation", agent)
                assert episode.traces[action].tolist() == [expected.actions[step][agent] for step in steps]
                assert episode.traces[observation][:, 0] * expected.length == pytest.approx(steps, abs=1e-5)
            if expected.ended:
                assert episode.final[series_key("observation", "" if agents == "one" else "a")][0] == 1
            if expected.ended and agents == "one":
                assert episode.traces["terms/energy"].tolist() == [2 * step[""] for step in expected.rewards]
                assert episode.results["terms/energy"] == 2 * episode.results["episode_reward"]
