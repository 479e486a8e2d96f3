"""Which files of a folder make one run, and what is said of the rest."""

import warnings

import pandas as pd
import pytest

import metrana
from metrana import MetranaError, MetranaWarning
from metrana.query import QueryClient
from metrana.transfer import Transferred, import_path
from tests.transfer.support import curve, env_points, refused, write
from tests.transfer.test_tensorboard import events


def runs(path, store, **options):
    return {item.run: item.points for item in import_path(path, store=store, **options)}


@pytest.mark.parametrize("names", [("ppo", "dqn"), ("seed1", "seed2")])
@pytest.mark.parametrize("steps", [(0, 2), (1, 3), (5, 6)])
def test_two_logs_in_one_folder_never_become_one_curve(database, tmp_path, names, steps):
    write(tmp_path / "logs" / f"{names[0]}.csv", "step,reward\n0,1\n2,1\n")
    write(tmp_path / "logs" / f"{names[1]}.csv", "step,metric,value\n{},reward,7\n{},reward,7\n".format(*steps))
    assert runs(tmp_path / "logs", database) == {f"logs/{name}": 2 for name in names}
    assert runs(tmp_path / "logs", database) == {f"logs/{name}": 0 for name in names}
    assert runs(tmp_path / "logs" / f"{names[0]}.csv", database) == {f"logs/{names[0]}": 0}
    assert runs(tmp_path / "logs", database, run_name="mine") == {f"mine/{name}": 2 for name in names}
    assert curve(database, f"logs/{names[0]}", "reward") == {0: 1, 2: 1}
    assert curve(database, f"logs/{names[1]}", "reward") == dict.fromkeys(steps, 7)


@pytest.mark.parametrize("first_stays", [True, False])
def test_a_log_that_comes_later_gets_a_run_of_its_own(database, tmp_path, first_stays):
    first = write(tmp_path / "logs" / "ppo.csv", "step,reward\n0,1\n")
    assert runs(first.parent, database) == {"logs": 1}
    if not first_stays:
        first.unlink()
    write(first.with_name("dqn.csv"), "step,reward\n1,7\n")
    assert runs(first.parent, database)["logs/dqn"] == 1
    assert curve(database, "logs", "reward") == {0: 1}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["ppo.monitor", "dqn.monitor"], {"logs/ppo": 3, "logs/dqn": 3}),
        (["ppo", "td3"], {"logs/ppo": 3, "logs/td3": 3}),
        (["seed1.monitor", "seed2.monitor"], {"logs/seed1": 3, "logs/seed2": 3}),
        (["0.monitor", "1.monitor", "monitor", "eval.monitor"], {"logs": 9, "logs/eval": 3}),
        (["train_0.monitor", "train_1.monitor"], {"logs": 6}),
    ],
)
def test_monitor_files_are_one_run_only_if_a_number_tells_them_apart(database, tmp_path, names, expected):
    for name in names:
        write(tmp_path / "logs" / f"{name}.csv", '#{"t_start": 1700000000}\nr,l,t\n1,10,1\n')
    assert runs(tmp_path / "logs", database) == expected
    assert runs(tmp_path / "logs", database) == dict.fromkeys(expected, 0)


def test_a_table_does_not_mix_with_the_event_files_beside_it(database, tmp_path):
    events(tmp_path / "run", {0: 1})
    write(tmp_path / "run" / "baseline.csv", "step,train/loss\n1,7\n")
    assert runs(tmp_path / "run", database) == {"run": 1, "run/baseline": 1}


@pytest.mark.parametrize(
    "files",
    [
        {"loss.csv": "step,loss\n0,1\n", "reward.csv": "step,reward\n0,2\n"},
        {"east.csv": "env,episode,r\ne,0,1\n", "west.csv": "env,episode,r\nw,0,2\n"},
        {"log_9.csv": "step,loss\n0,1\n", "log_10.csv": "step,loss\n1,2\n"},
        {"part-0.csv": "step,loss\n0,1\n2,3\n", "part-1.csv": "step,loss\n1,2\n"},
    ],
)
def test_the_parts_of_one_log_are_one_run(database, tmp_path, files):
    for name, text in files.items():
        write(tmp_path / "run" / name, text)
    assert runs(tmp_path / "run", database) == {"run": sum(text.count("\n") - 1 for text in files.values())}


@pytest.mark.parametrize("by", [["env_id"], ["episode"], ["seed", "env_id"], ["env_id", "seed"]])
def test_a_partition_with_a_role_is_a_column_and_any_other_a_run(database, tmp_path, by):
    rows = [(env, episode, 0, float(episode)) for env in ("007", "a/b") for episode in (2, 10)]
    frame = pd.DataFrame(rows, columns=["env_id", "episode", "env_step", "reward"])
    (frame.assign(seed=1) if "seed" in by else frame).to_parquet(tmp_path / "data", partition_cols=by)
    run = "seed=1" if "seed" in by else "data"
    assert [runs(tmp_path / "data", database) for _ in range(2)] == [{run: 4}, {run: 0}]
    columns = ["environment_id", "episode", "env_step", "value"]
    assert env_points(database, run, "reward", "ENVIRONMENT_STEP", columns) == rows


@pytest.mark.parametrize("steps", [pd.RangeIndex(10, 40, 10, name="step"), pd.Index([1, 2, 4], name="step")])
def test_a_parquet_files_step_may_be_its_index(database, tmp_path, steps):
    (tmp_path / "run").mkdir()
    pd.DataFrame({"loss": [3.0, 2.0, 1.0]}, index=steps).to_parquet(tmp_path / "run" / "loss.parquet")
    import_path(tmp_path / "run", store=database)
    assert curve(database, "run", "loss") == dict(zip(steps, [3, 2, 1], strict=True))


def test_an_index_called_step_beside_episodes_only_counts_rows(database, tmp_path):
    pd.DataFrame({"episode": [4], "ret": [2.0]}).rename_axis("step").to_parquet(tmp_path / "run.parquet")
    import_path(tmp_path / "run.parquet", store=database)
    assert env_points(database, "run", "ret") == [("default", 4, 0, 2)]


def test_every_file_that_is_left_out_is_named(database, tmp_path):
    for name in ("model.zip", "notes.txt", "progress.json"):
        write(tmp_path / "run" / name, '{"time/total_timesteps": 1, "loss": 2}\n')
    write(tmp_path / "run" / "progress.csv", "time/total_timesteps,loss\n1,2\n")
    with pytest.warns(MetranaWarning) as caught:
        assert runs(tmp_path / "run", database) == {"run": 1}
    same, unknown = (str(warning.message) for warning in caught)
    assert "same log: progress.json" in same
    assert "no known kind of log: notes.txt, model.zip" in unknown


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("runs.xlsx", "PK\x03\x04\0\0", "a .xlsx file cannot be imported.*CSV"),
        ("params.json", '{"lr": 0.1}', "no column says where"),
        ("evaluations.npz", "PK\x03\x04", "not a whole evaluations.npz"),
        ("trainer_state.json", '{"epoch": 1}', "log_history"),
        ("run.csv", 'step,note,r\n0,"a,1\n1,b,2\n', "line 2: .*quotation mark is not closed"),
        ("run.csv", "step,r\n0,1,5\n", "line 2: .*needs quotes"),
    ],
)
def test_a_refusal_gives_the_true_cause(database, tmp_path, name, text, cause):
    with refused(database, cause):
        import_path(write(tmp_path / name, text), store=database)


def test_a_failed_import_leaves_no_store(store, tmp_path):
    path = write(tmp_path / "logs" / "run.csv", "step,loss\n0,1\n1,oops\n")
    before = sorted(tmp_path.rglob("*"))
    for place in (store, tmp_path / "new" / "metrana.db"):
        with pytest.raises(MetranaError, match="oops"):
            import_path(path, store=place)
        with pytest.raises(MetranaError, match="there is no store"), QueryClient(place) as client:
            client.fetch_runs()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_store_that_a_job_creates_during_the_first_import_keeps_both_runs(database, tmp_path):
    def log_meanwhile(*_, **__):
        with metrana.init("live", store=database) as run:
            run.log("loss", 5.0, step=0)

    with warnings.catch_warnings():
        warnings.simplefilter("always", MetranaWarning)
        warnings.showwarning = log_meanwhile
        assert import_path(write(tmp_path / "run.csv", "step,loss\n0,1"), store=database) == [Transferred("run", 1)]
    assert [curve(database, run, "loss") for run in ("live", "run")] == [{0: 5}, {0: 1}]


def test_files_that_cannot_be_read_cost_only_themselves(store, tmp_path):
    write(tmp_path / "logs" / "a" / "loss.csv", "step,loss\n0,1\n")
    write(tmp_path / "logs" / "b" / "0.monitor.csv", "r,l,t\n1,10,1\n")
    broken = {
        "a/reward.csv": "step,reward\n0,1\n1,oops\n",
        "a/data.parquet": "PAR1",
        "b/evaluations.npz": "PK\x03\x04",
        "c/trainer_state.json": '{"log_history": [{"step": 1},]}\n',
        "d/_metrana_runs.json": "{",
    }
    for name, text in broken.items():
        write(tmp_path / "logs" / name, text)
    with pytest.warns(MetranaWarning) as caught:
        assert runs(tmp_path / "logs", store) == {"a": 1, "b": 3}
    for name in broken:
        assert sum(f"left out: {tmp_path / 'logs' / name}" in str(warning.message) for warning in caught) == 1, name
    with QueryClient(store) as client:
        assert sorted(client.fetch_runs().name) == ["a", "b"]
    with refused(store, "a comma follows the last item"):
        import_path(tmp_path / "logs" / "c", store=store)


@pytest.mark.parametrize(
    ("files", "prefixes"),
    [
        (["ppo/walk.csv", "sac/walk.csv"], ["ppo/", "sac/"]),
        (["ppo.csv", "sac.csv"], ["results/ppo/", "results/sac/"]),
    ],
)
def test_separate_logs_whose_runs_are_seeds_never_share_one(database, tmp_path, files, prefixes):
    for value, name in enumerate(files):
        rows = "".join(f"{step + value},{value},{seed}\n" for seed in (1, 2) for step in (0, 100))
        write(tmp_path / "results" / name, f"step,reward,seed\n{rows}")
    for added in (2, 0):
        expected = {f"{prefix}{seed}": added for prefix in prefixes for seed in (1, 2)}
        assert runs(tmp_path / "results", database, columns={"run": "seed"}) == expected
    assert curve(database, f"{prefixes[1]}2", "reward") == {1: 1, 101: 1}


def test_seeds_of_a_log_that_is_imported_later_get_runs_of_their_own(database, tmp_path):
    for value, (name, expected) in enumerate([("ppo", "1"), ("sac", "sac/walk/1")]):
        path = write(tmp_path / name / "walk.csv", f"step,reward,seed\n{value},{value},1\n")
        assert [runs(path, database, columns={"run": "seed"}) for _ in range(2)] == [{expected: 1}, {expected: 0}]
    assert curve(database, "1", "reward") == {0: 0}


def test_tables_that_name_the_same_run_and_hold_other_series_share_it(database, tmp_path):
    for metric in ("loss", "reward"):
        write(tmp_path / "results" / f"{metric}.csv", f"run,step,{metric}\nppo,0,1\n")
    assert runs(tmp_path / "results", database) == {"ppo": 2}
