"""The files of trainers and dashboards whose columns need no explaining."""

import json

import numpy as np
import pytest

from metrana import MetranaWarning
from metrana.query import QueryClient, SeriesQuery
from metrana.transfer import Transferred, import_path
from tests.transfer.support import curve, refused, write


@pytest.mark.filterwarnings("ignore:.*no time/total_timesteps")
@pytest.mark.parametrize("kind", ["csv", "json"])
def test_a_callbacks_dump_takes_the_next_step(database, tmp_path, kind):
    from stable_baselines3.common.logger import configure

    logger, path, step = configure(str(tmp_path / "run"), [kind]), tmp_path / "run", "time/total_timesteps"

    def dump(values):
        for key, value in values.items():
            logger.record(key, value)
        logger.dump()

    for values in ({"mine": 1}, {step: 8, "loss": 0.5}, {"mine": 2}, {step: 16, "loss": 0.25}, {"last": 3}):
        dump(values)
    with pytest.warns(MetranaWarning, match="take that of the next row"):
        assert import_path(path, store=database) == [Transferred("run", 5)]
    dump({step: 24, "loss": 0.125})
    logger.close()
    assert import_path(path, store=database) == [Transferred("run", 1)]
    expected = {"mine": {8: 1, 16: 2}, "loss": {8: 0.5, 16: 0.25, 24: 0.125}, "last": {16: 3}}
    assert {name: curve(database, "run", name) for name in expected} == expected


def evaluations(store, run, metric):
    with QueryClient(store) as client:
        frame = client.fetch_rl_env_points(run, SeriesQuery(metric).with_scale("EPISODE").with_evaluation())
    return list(zip(frame.episode, frame.rl_step, frame.value, strict=True))


def test_a_real_eval_callbacks_episodes(database, tmp_path):
    import gymnasium
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.monitor import Monitor

    env = Monitor(gymnasium.make("CartPole-v1", max_episode_steps=30))
    callback = EvalCallback(env, n_eval_episodes=2, eval_freq=5, log_path=str(tmp_path / "a2c"), verbose=0)
    A2C("MlpPolicy", "CartPole-v1", seed=0).learn(10, callback)
    assert import_path(tmp_path / "a2c", store=database) == [Transferred("a2c", 3 * 4)]
    for metric, values in (("episode_reward", env.episode_returns), ("episode_length", env.episode_lengths)):
        assert evaluations(database, "a2c", metric) == list(zip(range(4), [5, 5, 10, 10], values, strict=True))


def test_evaluations_beside_monitors_are_on_their_rl_steps_and_can_grow(store, tmp_path):
    write(tmp_path / "run" / "0.monitor.csv", "r,l,t\n1,10,1\n2,10,2\n3,10,3\n")
    for count, added in ((2, 9 + 8), (3, 4), (3, 0)):
        arrays = {"timesteps": [5, 25, 30], "results": [[1.5], [2.5], [3.5]], "ep_lengths": [[7]] * 3}
        arrays["successes"] = [[False], [True], [True]]
        np.savez(tmp_path / "run" / "evaluations", **{key: value[:count] for key, value in arrays.items()})
        assert import_path(tmp_path / "run", store=store) == [Transferred("run", added)]
    assert evaluations(store, "run", "episode_reward") == [(0, 0, 1.5), (1, 2, 2.5), (2, 3, 3.5)]
    assert [value for *_, value in evaluations(store, "run", "timesteps")] == [5, 25, 30]
    assert [value for *_, value in evaluations(store, "run", "is_success")] == [0, 1, 1]


@pytest.mark.filterwarnings("error::metrana.MetranaWarning")
def test_a_spinning_up_tree_gives_a_run_for_each_seed(database, tmp_path):
    for seed in (0, 10):
        folder = tmp_path / "data" / "ppo" / f"ppo_s{seed}"
        write(folder / "progress.txt", f"Epoch\tAverageEpRet\tTotalEnvInteracts\n0\t{seed}.5\t4000\n1\t-3\t8000\n")
        write(folder / "config.json", json.dumps({"seed": seed}, indent=4, separators=(",", ":\t")))
    assert import_path(tmp_path / "data", store=database) == [Transferred("ppo_s0", 6), Transferred("ppo_s10", 6)]
    assert curve(database, "ppo_s10", "AverageEpRet") == {0: 10.5, 1: -3}
    assert curve(database, "ppo_s10", "total_env_steps") == {0: 4000, 1: 8000}
    with QueryClient(database) as client:
        assert sorted(client.fetch_runs(experiment="ppo", attributes=["config/seed"])["config/seed"]) == [0, 10]


@pytest.mark.filterwarnings("ignore:.*the same log")
def test_a_trainers_checkpoints_are_one_log(database, tmp_path):
    history = [
        {"step": 10, "epoch": 0.5, "episode": 80, "loss": 2.0},
        {"step": 10, "epoch": 0.5, "eval_loss": 3.0},
        {"step": 20, "epoch": 1.0, "episode": 160, "loss": 1.0, "grad_norm": None},
    ]
    for count, added in ((2, 4), (3, 3)):
        state = json.dumps({"global_step": count, "log_history": history[:count]}, indent=2)
        write(tmp_path / "grpo" / f"checkpoint-{count * 4}" / "trainer_state.json", state)
        assert import_path(tmp_path / "grpo", store=database) == [Transferred("grpo", added)]
    assert [curve(database, "grpo", name) for name in ("loss", "eval_loss")] == [{10: 2, 20: 1}, {10: 3}]


def test_tensorboards_downloads_are_named_after_their_run_and_tag(database, tmp_path):
    write(tmp_path / "dl" / "run-PPO_1-tag-train_loss.csv", "Wall time,Step,Value\r\n1700000000.5,8,0.5\r\n")
    write(tmp_path / "dl" / "run-PPO_2-tag-train_loss.csv", "STEP;WALL TIME;VALUE\r\n9;1700000000;0,25\r\n")
    path = write(tmp_path / "dl" / "run-PPO_1-tag-reward.json", "[[1700000000.5, 8, 21.0], [1700000001, 16, 34.0]]")
    assert import_path(tmp_path / "dl", store=database) == [Transferred("dl/PPO_1", 3), Transferred("dl/PPO_2", 1)]
    assert [curve(database, f"dl/PPO_{n}", "train_loss") for n in (1, 2)] == [{8: 0.5}, {9: 0.25}]
    assert import_path(path, store=database, project_name="alone") == [Transferred("PPO_1", 2)]
    assert curve(database, "dl/PPO_1", "reward") == {8: 21, 16: 34}


@pytest.mark.parametrize("axis", ["Step", "train/global_step", "Relative Time (Process)"])
def test_a_wandb_chart_gives_a_run_for_each_line(database, tmp_path, axis):
    names = ["charts/return"] if axis == "Step" else ["_step", "charts/return"]
    lines = [f"{run} - {name}{band}" for run in ("a - 1", "b") for name in names for band in ("", "__MIN", "__MAX")]
    rows = [
        [axis, *lines],
        *([step, *[a] * 3 * len(names), *[b] * 3 * len(names)] for step, a, b in ((0, 1, ""), (5, 2, 7))),
    ]
    path = write(tmp_path / "dl" / "wandb_export.csv", "".join(",".join(f'"{c}"' for c in row) + "\n" for row in rows))
    if "Time" in axis:
        with refused(database, "x axis is 'Relative Time"):
            import_path(path.parent, store=database)
        return
    assert import_path(path.parent, store=database) == [Transferred("a - 1", 2), Transferred("b", 1)]
    assert [curve(database, run, "charts/return") for run in ("a - 1", "b")] == [{0: 1, 5: 2}, {5: 7}]


def test_a_wandb_chart_whose_headers_became_words_still_loses_its_bands(database, tmp_path):
    lines = [f"a - {name}{band}" for name in ("_step", "mean_return") for band in ("", "__MIN", "__MAX")]
    header = ",".join(["global_step", *lines]).replace("_", " ").replace("-", " ").title()
    path = write(tmp_path / "wandb_export.csv", f"{header}\n8,1,1,1,5,4,6\n")
    assert import_path(path, store=database) == [Transferred("A", 1)]
    assert curve(database, "A", "Mean Return") == {8: 5}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("history.csv", ",_step,epoch,loss,_timestamp\n0,3,9,0.5,1700000000.5\n"),
        ("wandb-history.jsonl", '{"_step": 3, "episode": 9, "loss": 0.5, "_timestamp": 1700000000.5}\n'),
    ],
)
def test_a_wandb_history(database, tmp_path, name, text):
    assert import_path(write(tmp_path / "run" / name, text).parent, store=database) == [Transferred("run", 2)]
    assert curve(database, "run", "loss") == {3: 0.5}
