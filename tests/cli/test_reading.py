"""The reading commands' warnings, in a shell's words, and the commands that compare runs."""

import math

import pytest

import metrana
from tests.cli.test_commands import invoke, values


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    store = tmp_path_factory.mktemp("reading") / "metrana.db"
    for lr, seed in [(1, 0), (1, 1), (2, 0), (2, 1)]:
        with metrana.init(f"ppo-{lr}-{seed}", store=store, config={"lr": lr}) as run:
            for episode, mass in enumerate([9, 1] if (lr, seed) != (2, 1) else [9]):
                place = {"rl_step": episode, "episode": episode, "env_id": "a"}
                run.log_env_attributes("a", {"mass": mass}, episode=episode)
                run.log_rl_environment_step("reward", [episode, 10, math.nan], **place)
                run.log_rl_episode({"episode_reward": 100 * episode * lr + seed, "terms/x": 1, "terms/y": 2}, **place)
            run.log_rl_episode("episode_reward", -5, 1, episode=0, env_id="eval-0", evaluation=True)
    return store


def test_a_changing_attribute_warns_with_a_flag_that_works(sweep):
    command = "envs ppo-1-0 --rl-steps 0:1 --training -a mass -s episode_reward:avg"
    assert "'mass' changes" in (warning := invoke(command, sweep).stderr) and "Use --per-episode" in warning
    assert values(f"{command} --per-episode", sweep, "mass", "episode_reward:avg") == [(9, 0), (1, 100)]


def test_episodes_by_where_they_ended(store):
    with metrana.init("long", store=store) as run:
        run.log_rl_environment_step("reward", [[1], [1]], 0, episode=0, env_id=["a", "b"])
        run.log_rl_episode("episode_reward", 1, 0, episode=0, env_id="a")
        run.log_rl_episode("episode_reward", 1, 1, episode=0, env_id="b")
    for command in ("episodes long", "envs long --per-episode"):
        assert values(f"{command} --rl-steps 0:0", store, "environment_id") == [("a",), ("b",)]
        assert values(f"{command} --ended-in 0:0", store, "environment_id") == [("a",)]
    assert "use --per-episode" in invoke("envs long --ended-in 0:0", store).stderr


def test_training_or_evaluation(sweep):
    assert values("episodes ppo-1-0 --training", sweep, "environment_id") == [("a",), ("a",)]
    assert values("aggregate ppo-1-0 episode_reward:avg --overall --evaluation", sweep, "avg") == [(-5,)]


def test_several_series_and_steps_within_the_episode(sweep):
    for series in ("'terms/*:avg'", "terms/x:avg terms/y:avg"):
        assert values(f"aggregate ppo-1-0 {series} --overall", sweep, "series", "avg") == [
            ("terms/x", 1),
            ("terms/y", 2),
        ]
    assert values("aggregate ppo-1-0 reward:avg --within-episode", sweep, "env_step", "avg") == [(0, 0.5), (1, 10)]
    assert "metrana non-finite" in invoke("aggregate ppo-1-0 reward:avg", sweep).stderr
    assert values("non-finite ppo-1-0", sweep, "episode", "env_step", "value") == [(0, 2, "nan"), (1, 2, "nan")]


def test_compare_and_scores(sweep):
    assert values("compare -g config/lr", sweep, "config/lr", "rl_step", "value") == [
        (1, 0, 0.5),
        (1, 1, 100.5),
        (2, 0, 0.5),
    ]
    assert "'ppo-2-1'" in (warning := invoke("compare -g config/lr", sweep).stderr) and "--min-runs" in warning
    scores = values("scores -g config/lr --filter 'attr(config/lr) == 1'", sweep, "config/lr", "text")
    assert scores == [(1, "100.5 [100.0, 101.0]")]
    assert values("runs --order-by 'episode_reward:final DESC' -n 1", sweep, "name") == [("ppo-2-0",)]
