import shutil

import numpy as np
import pytest

import metrana
from metrana import MetranaWarning
from metrana.query import QueryClient
from metrana.transfer import Transferred, import_path
from tests.transfer.support import curve, env_points, refused, write

HEAD = '#{"t_start": 1700000000.5, "env_id": "Maze-v0"}\nr,l,t\r\n'


def play(env, steps):
    """Each finished episode's (slot, return, length), in order, counted apart from the monitors."""
    env.seed(0)
    env.reset()
    rng, episodes = np.random.default_rng(0), []
    returns, lengths = np.zeros(env.num_envs), np.zeros(env.num_envs)
    for _ in range(steps):
        _, rewards, dones, _ = env.step(rng.integers(2, size=env.num_envs))
        returns += rewards
        lengths += 1
        episodes += [(slot, returns[slot], lengths[slot]) for slot in np.flatnonzero(dones)]
        returns[dones] = lengths[dones] = 0
    env.close()
    return episodes


def cartpole():
    import gymnasium

    class Scored(gymnasium.Wrapper):
        def step(self, action):
            observation, _, terminated, truncated, _ = self.env.step(action)
            return observation, -0.25, terminated, truncated, {"is_success": True, "level": "easy", "score": 1.5}

    return Scored(gymnasium.make("CartPole-v1"))


def test_real_monitors_give_one_environment_a_file_numbered_in_time_order(store, tmp_path):
    from stable_baselines3.common.env_util import make_vec_env

    keywords = {"info_keywords": ("is_success", "level", "score")}
    episodes = play(make_vec_env(cartpole, 3, monitor_dir=str(tmp_path / "ppo"), monitor_kwargs=keywords), 150)

    with pytest.warns(MetranaWarning, match="'level' holds text"):
        assert import_path(tmp_path / "ppo", store=store) == [Transferred("ppo", 5 * len(episodes))]

    stored = env_points(store, "ppo", "episode_reward", columns=("rl_step", "environment_id", "value"))
    assert sorted(stored) == [(n, f"env-{slot}", total) for n, (slot, total, _) in enumerate(episodes, 1)]
    totals = np.cumsum([length for *_, length in episodes])
    assert curve(store, "ppo", "total_env_steps") == dict(enumerate(totals, 1))
    assert env_points(store, "ppo", "is_success", columns=["value"]) == [(1.0,)] * len(episodes)
    assert env_points(store, "ppo", "score", columns=["value"]) == [(1.5,)] * len(episodes)
    with QueryClient(store) as client:
        assert client.list_rl_env_attributes("ppo", "env-1") == {"task": "CartPole-v1"}


def test_a_real_vec_monitors_single_file(database, tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    episodes = play(VecMonitor(DummyVecEnv([cartpole] * 3), str(tmp_path / "sac" / "monitor.csv")), 100)
    import_path(tmp_path / "sac" / "monitor.csv", store=database)
    expected = [("default", n, n + 1, length) for n, (*_, length) in enumerate(episodes)]
    assert env_points(database, "sac", "episode_length") == expected


def test_real_files_with_no_header_and_with_no_rows(database, tmp_path):
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv

    folder = tmp_path / "dqn"
    Monitor(cartpole(), str(folder / "0")).close()
    Monitor(cartpole(), str(folder / "1"), override_existing=False).close()
    episodes = play(DummyVecEnv([lambda: Monitor(cartpole(), str(folder / "2"), override_existing=False)]), 100)
    import_path(folder, store=database)
    expected = [("env-2", n, n + 1, total) for n, (_, total, _) in enumerate(episodes)]
    assert env_points(database, "dqn", "episode_reward") == expected


def test_twice_adds_nothing_and_a_late_file_is_numbered_among_the_others(store, tmp_path):
    first = write(tmp_path / "run" / "0.monitor.csv", HEAD + "1,10,1.0\r\n3,30,3.0\r\n")
    import_path(first.parent, store=store)
    assert import_path(first.parent, store=store) == [Transferred("run", 0)]

    import_path(write(first.with_name("1.monitor.csv"), HEAD + "2,20,2.0\r\n"), store=store)
    write(first, HEAD + "1,10,1.0\r\n3,30,3.0\r\n4,40,4.0\r\n")
    assert import_path(first.parent, store=store) == [Transferred("run", 3)]

    expected = [("env-0", 0, 1, 1.0), ("env-0", 1, 3, 3.0), ("env-0", 2, 4, 4.0), ("env-1", 0, 2, 2.0)]
    assert env_points(store, "run", "episode_reward") == expected
    assert curve(store, "run", "total_env_steps") == {1: 10, 2: 30, 3: 60, 4: 100}


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
def test_a_file_imported_at_every_length_ends_up_whole(database, tmp_path):
    rows = "10.5,10,0.843431\r\n-20.25,200,0.865159\r\n12.0,12,11.039172\r\n"
    for size in range(len(rows) + 1):
        import_path(write(tmp_path / "run" / "monitor.csv", HEAD + rows[:size]), store=database)
    assert env_points(database, "run", "episode_reward", columns=["value"]) == [(10.5,), (-20.25,), (12.0,)]
    assert curve(database, "run", "total_env_steps") == {1: 10, 2: 210, 3: 222}


def test_many_episodes_cross_chunk_boundaries(database, tmp_path, tiny_chunks):
    for slot in range(3):
        rows = "".join(f"{n},1,{n}\n" for n in range(1 + slot, 301, 3))
        write(tmp_path / "run" / f"{slot}.monitor.csv", HEAD + rows)
    import_path(tmp_path / "run", store=database)
    assert sorted(env_points(database, "run", "episode_reward", columns=["rl_step", "value"])) == [
        (n, n) for n in range(1, 301)
    ]
    assert curve(database, "run", "total_env_steps") == {n: n for n in range(1, 301)}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD.replace("1700000000", "1700000099") + "1,10,1\n2,20,2\n3,30,3\n", "rewritten.*new t_start"),
        (HEAD + "1,10,1\n9,20,2\n3,30,3\n", "rewritten.*rows have changed"),
        (HEAD + "1,10,1\n", "rewritten.*fewer points"),
    ],
)
def test_a_rewritten_file_is_refused_and_its_neighbour_is_not_kept(database, tmp_path, text, cause):
    path = write(tmp_path / "run" / "1.monitor.csv", HEAD + "1,10,1\n2,20,2\n")
    import_path(path.parent, store=database)
    write(path.with_name("0.monitor.csv"), HEAD + "7,70,7\n")
    with refused(database, rf"1\.monitor\.csv.*{cause}"):
        import_path(write(path, text).parent, store=database)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD + "1,10,1\n2,20,2\n3,30,3.04,40,4\n5,50,5\n", "line 5: it has 5 cells .* spliced"),
        (HEAD + "1,10,1\n2,20,2\n343\n5,50,5\n", "line 5: it has 1 cell"),
        (HEAD + "1,10,1\n2,20,2\n\0\0\0003,30,3\n", "line 5: it holds NUL"),
        (HEAD + "1,10,1\n2,20,2\n3,30.5,3\n", "line 5: '30.5' in column 'l' must be a whole number"),
        (HEAD + "1,10,1\n2,20,2\n3.03.0,30,3\n", "line 5: '3.03.0' in column 'r' is not a number"),
    ],
)
def test_a_broken_file_is_left_out_and_keeps_what_it_gave_before(database, tmp_path, text, cause):
    path = write(tmp_path / "run" / "1.monitor.csv", HEAD + "1,10,1\n2,20,2\n")
    import_path(path.parent, store=database)
    write(path.with_name("0.monitor.csv"), HEAD + "7,70,7\n")
    with refused(database, rf"1\.monitor\.csv.*{cause}"):
        import_path(write(path, text).parent, store=database, replace=True)
    with pytest.warns(MetranaWarning, match=rf"left out: .*1\.monitor\.csv.*{cause}"):
        assert import_path(path.parent, store=database) == [Transferred("run", 3)]
    assert env_points(database, "run", "episode_reward", columns=["value"]) == [(7,), (1,), (2,)]


def test_a_later_jobs_rows_stay_after_the_earlier_ones(database, tmp_path):
    with pytest.warns(MetranaWarning, match="line 5: t goes back"):
        import_path(write(tmp_path / "run" / "monitor.csv", HEAD + "1,1,5\n2,1,9\n3,1,1\n"), store=database)
    assert env_points(database, "run", "episode_reward", columns=["rl_step", "value"]) == [(1, 1), (2, 2), (3, 3)]


def test_folders_of_one_name_stay_apart_and_are_known_again(database, tmp_path):
    for value, folder in enumerate(["ppo/seed1", "dqn/seed1", "dqn/seed2"]):
        write(tmp_path / "logs" / folder / "monitor.csv", HEAD + f"{value},1,1\n")
    assert [item.run for item in import_path(tmp_path / "logs", store=database)] == ["dqn/seed1", "seed2", "ppo/seed1"]
    assert import_path(tmp_path / "logs/ppo/seed1", store=database) == [Transferred("ppo/seed1", 0)]
    moved = shutil.move(tmp_path / "logs/dqn/seed2", tmp_path / "seed2")
    assert import_path(moved, store=database) == [Transferred("seed2", 0)]

    with refused(database, "'seed2' already exists.*other files.*--run-name"):
        import_path(write(tmp_path / "other" / "seed2" / "0.monitor.csv", HEAD + "5,1,1\n"), store=database)


def test_a_logged_run_is_never_mixed_with_an_import(store, tmp_path):
    with metrana.init("run", store=store) as run:
        run.log("loss", 1.0)
    path = write(tmp_path / "run" / "monitor.csv", HEAD + "1,10,1\n")
    with refused(store, "already exists.*--run-name.*--replace"):
        import_path(path, store=store)
    assert import_path(path, store=store, replace=True) == [Transferred("run", 3)]
    with QueryClient(store) as client:
        assert [item.metric_name for item in client.list_metric_definitions("run")] == ["total_env_steps"]
