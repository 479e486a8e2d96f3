"""Logs in which training starts again, or several values share a step. No value is lost, and no two curves mix."""

import random

import pandas as pd
import pytest

from metrana import MetranaWarning
from metrana.query import QueryClient
from metrana.transfer import Transferred, import_frame, import_path
from tests.transfer.support import curve, env_points, refused, write, write_events


def curves(store, metric):
    """Of each run, siblings included, that has the metric."""
    with QueryClient(store) as client:
        names = client.fetch_runs(include_siblings=True)["name"]
        names = [name for name in names if metric in {m.metric_name for m in client.list_metric_definitions(name)}]
    return {name: curve(store, name, metric) for name in names}


def job(steps, value, tag="reward"):
    return [(tag, step, value) for step in steps]


@pytest.mark.filterwarnings("ignore:.*started again")
@pytest.mark.parametrize("in_one_file", [False, True])
@pytest.mark.parametrize("second", [(64, 128, 192), (100, 200, 300), (128, 256, 384, 512, 640)])
def test_a_training_from_scratch_sets_the_whole_earlier_one_aside(database, tmp_path, in_one_file, second):
    jobs = [job(range(100, 600, 100), 90), job(second, 1)]
    for index, scalars in enumerate([jobs[0] + jobs[1]] if in_one_file else jobs):
        write_events(tmp_path / "run", 100 * index, scalars)
    import_path(tmp_path / "run", store=database)
    assert import_path(tmp_path / "run", store=database) == [Transferred("run", 0)]
    expected = {"run": dict.fromkeys(second, 1), "run.rewound-1": dict.fromkeys(range(100, 600, 100), 90)}
    assert curves(database, "reward") == expected


@pytest.mark.filterwarnings("ignore:.*started again")
@pytest.mark.parametrize("seed", range(8))
def test_jobs_that_resume_and_restart_leave_the_last_history_and_lose_nothing(database, tmp_path, seed):
    """Each job starts from a random checkpoint. The series count different things, as epochs and frames do."""
    rng, strides = random.Random(seed), {"loss": 1, "reward": 512, "fps": 512}
    history, logged, last = dict[int, int](), set(), 0
    for number in range(4):
        checkpoint = rng.choice([0, last, rng.randint(0, last)])
        updates = range(checkpoint + 1, (last := checkpoint + rng.randint(3, 8)) + 1)
        history = {update: history[update] for update in range(1, checkpoint + 1)} | dict.fromkeys(updates, number)
        scalars = [(tag, update * stride, number) for update in updates for tag, stride in strides.items()]
        logged.update(scalars)
        write_events(tmp_path / "run", 100 * number, scalars)
        if number == 3 or rng.random() < 0.3:
            import_path(tmp_path / "run", store=database)
    for tag, stride in strides.items():
        stored = curves(database, tag)
        assert stored["run"] == {update * stride: number for update, number in history.items()}
        assert {(tag, *point) for points in stored.values() for point in points.items()} == {
            scalar for scalar in logged if scalar[0] == tag
        }


def test_jobs_that_ran_at_the_same_time_are_separate_runs(database, tmp_path):
    write_events(tmp_path / "run", 0, job(range(9), 1))
    write_events(tmp_path / "run", 0.015, job(range(9), 2))
    with pytest.warns(MetranaWarning, match="another job logged the same steps"):
        for added in (9, 0):
            assert [item.points for item in import_path(tmp_path / "run", store=database)] == [added, added]
    expected = {"run": dict.fromkeys(range(9), 1), "run/1700000000.015.host": dict.fromkeys(range(9), 2)}
    assert curves(database, "reward") == expected


def test_writers_of_other_series_in_one_folder_are_no_restart(database, tmp_path):
    write_events(tmp_path / "run", 0, job(range(5), 1))
    write_events(tmp_path / "run", 100, job(range(5), 2, "eval"))
    assert import_path(tmp_path / "run", store=database) == [Transferred("run", 10)]
    assert curves(database, "reward") == {"run": dict.fromkeys(range(5), 1)}


def test_any_tag_with_several_values_at_a_step_keeps_them_all(database, tmp_path):
    scalars = [("score", 8, 1), ("score", 16, 2), ("score", 16, 3), ("score", 24, 4)]
    import_path(write_events(tmp_path / "run", 0, scalars[:2]), store=database)
    with pytest.warns(MetranaWarning, match="steps repeat or go back in 'score'"):
        import_path(write_events(tmp_path / "run", 0, scalars), store=database)
    assert curve(database, "run", "score") == {8: 1, 16: 3, 24: 4}
    assert env_points(database, "run", "score") == [("score", n, s, v) for n, (_, s, v) in enumerate(scalars)]


@pytest.mark.filterwarnings("error::metrana.MetranaWarning")
@pytest.mark.parametrize("route", ["csv", "long", "parquet", "jsonl", "frame"])
def test_a_tables_episodes_may_share_a_step(database, tmp_path, route):
    whole = pd.DataFrame({"step": [8, 16, 16, 24], "return": [1.0, 2.0, 3.0, 4.0], "length": [8, 7, 7, 9]})
    for frame in (whole[:2], whole):
        if route == "frame":
            import_frame(frame, "run", store=database)
            continue
        path = tmp_path / f"run.{route}".replace("long", "csv")
        if route == "long":
            frame = frame.melt("step", var_name="metric", ignore_index=False).sort_index(kind="stable")
        if route == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        else:
            getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
        import_path(path, store=database)
    for metric in ("return", "length"):
        expected = [("by-step", n, *point) for n, point in enumerate(zip(whole.step, whole[metric], strict=True))]
        assert env_points(database, "run", metric) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run-run-tag-charts_episodic_return.csv", "Wall time,Step,Value\n1700000000,8,1\n1700000001,8,2\n"),
        ("run.csv", "_step,global_step,charts/episodic_return,loss\n0,8,1,\n1,8,2,\n2,8,,0.5\n"),
    ],
)
def test_cleanrls_episodes_come_through_a_dashboards_table(database, tmp_path, name, text):
    import_path(write(tmp_path / name, text), store=database)
    assert env_points(database, "run", "episode_reward") == [("default", 0, 8, 1), ("default", 1, 8, 2)]


@pytest.mark.parametrize("text", ["step,reward,seed\n0,1,1\n0,2,2\n", "step,reward\n0,1\n1,1\n0,2\n1,2\n"])
def test_rows_that_may_be_separate_logs_are_not_taken_for_episodes(database, tmp_path, text):
    with refused(database, "If a column tells the two apart"):
        import_path(write(tmp_path / "run.csv", text), store=database)


def test_a_second_training_in_a_progress_file_is_a_run_of_its_own(database, tmp_path):
    rows = "".join(f"{step},{value}\n" for value in (1, 2) for step in (8, 16, 24))
    path = write(tmp_path / "run" / "progress.csv", f"time/total_timesteps,loss\n{rows}")
    with pytest.warns(MetranaWarning, match="line 5: the steps start again"):
        for added in (3, 0):
            assert [item.points for item in import_path(path.parent, store=database)] == [added, added]
    assert curves(database, "loss") == {"run": {8: 1, 16: 1, 24: 1}, "run/restart-1": {8: 2, 16: 2, 24: 2}}


@pytest.mark.filterwarnings("ignore:.*started again")
def test_a_resume_also_supersedes_what_was_logged_seldom(database, tmp_path):
    """As under Stable-Baselines3, whose evaluations fall on other steps after a resume."""

    def training(start, value):
        rollouts = job(range(start + 128, start + 641, 128), value)
        evaluations = [
            one for tag in ("eval/a", "eval/b") for one in job(range(start + 200, start + 641, 200), value, tag)
        ]
        return sorted(rollouts + evaluations, key=lambda scalar: scalar[1])

    write_events(tmp_path / "run", 0, training(0, 1))
    write_events(tmp_path / "run", 100, training(256, 2))
    import_path(tmp_path / "run", store=database)
    assert curves(database, "eval/a") == {"run": {200: 1, 456: 2, 656: 2, 856: 2}, "run.rewound-1": {400: 1, 600: 1}}
