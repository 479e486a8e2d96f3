import json

import pandas as pd
import pytest

from metrana import MetranaWarning
from metrana.query import QueryClient
from metrana.transfer import Transferred, export_runs, import_path
from tests.support.ray_session import ray_session  # noqa: F401
from tests.transfer.support import curve, refused, write


def results(*pairs):
    rows = (
        {
            "training_iteration": iteration,
            "learner": {"loss": loss},
            "timesteps_total": 100 * iteration,
            "hist_stats": {"episode_reward": [1.0, 2.0]},
            "config": {"lr": 0.1},
            "time_total_s": loss,
            "timestamp": 1_700_000_000 + iteration,
            "done": False,
        }
        for iteration, loss in pairs
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.training
def test_a_real_experiment_gives_a_run_for_each_trial(ray_session, database, tmp_path):  # noqa: F811
    from ray import tune

    def trainable(config):
        for iteration in (1, 2, 3):
            late = {"late": 7} if iteration == 3 else {}
            tune.report({"learner": {"loss": config["lr"] / iteration}, "window": [1, 2], **late})

    grid = tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search([0.1, 0.2]), "model": {"layers": [8, 8], "norm": None}},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(name="sweep", storage_path=str(tmp_path / "results"), verbose=0),
    ).fit()

    assert len(import_path(tmp_path / "results", store=database)) == 2
    assert [item.points for item in import_path(tmp_path / "results", store=database)] == [0, 0]

    with QueryClient(database) as client:
        assert len(client.fetch_runs(experiment="sweep")) == 2
        for result in grid:
            name, lr = result.path.rpartition("/")[2], result.config["lr"]
            import_path(f"{result.path}/progress.csv", store=database, run_name=f"csv {lr}")
            for run in (name, f"csv {lr}"):
                assert curve(database, run, "learner/loss") == {n: lr / n for n in (1, 2, 3)}
                attributes = client.list_run_attributes(run)
                assert (attributes["config/lr"], json.loads(attributes["config/model/layers"])) == (lr, [8, 8])
            assert curve(database, name, "late") == {3: 7}
            from_json, from_csv = (
                {item.metric_name for item in client.list_metric_definitions(run)} for run in (name, f"csv {lr}")
            )
            assert from_json == from_csv | {"late"}


def test_iterations_that_go_back_are_a_rewind_made_once(store, tmp_path):
    pairs = [(1, 10), (2, 20), (3, 30), (2, 21), (3, 31), (3, 32), (3, 32), (4, 42)]
    for size in (3, 4, 4, 8, 8):
        import_path(write(tmp_path / "trial" / "result.json", results(*pairs[:size])).parent, store=store)
    assert curve(store, "trial", "learner/loss") == {1: 10, 2: 21, 3: 32, 4: 42}
    assert curve(store, "trial", "total_env_steps") == {1: 100, 2: 200, 3: 300, 4: 400}
    assert curve(store, "trial.rewound-1", "learner/loss") == {2: 20, 3: 30}
    assert curve(store, "trial.rewound-2", "learner/loss") == {3: 31}
    with refused(store, "no run 'trial.rewound-3'"):
        curve(store, "trial.rewound-3", "learner/loss")
    with QueryClient(store) as client:
        assert [client.list_run_attributes(run)["config/lr"] for run in ("trial", "trial.rewound-1")] == [0.1, 0.1]
        assert client.list_rl_env_metric_definitions("trial") == []
        assert {item.metric_name for item in client.list_metric_definitions("trial")} == {
            "learner/loss", "time_total_s", "timestamp", "timesteps_total", "total_env_steps", "training_iteration",
        }  # fmt: skip


def test_a_cut_result_is_left_out_and_a_spliced_one_is_refused(database, tmp_path, tiny_chunks):
    path = tmp_path / "trial" / "result.json"
    with refused(database, r"result\.json, line 3: this is not valid JSON.*spliced"):
        import_path(write(path, results((1, 1), (2, 2), (3, 3))[:-30] + results((4, 4))), store=database)
    with pytest.warns(MetranaWarning, match="line 3: this last line is cut off"):
        import_path(write(path, results((1, 1), (2, 2), (3, 3))[:-30]), store=database)
    assert curve(database, "trial", "learner/loss") == {1: 1, 2: 2}
    write(path, results((1, 1), (2, 2)).replace("\n", "\r\n\r\n"), "utf-16")
    assert import_path(path, store=database) == [Transferred("trial", 0)]


def test_a_progress_file_from_a_spreadsheet_loses_no_column_silently(database, tmp_path):
    text = "Training Iteration;loss;ok;window;wait\n1;0,5;TRUE;[1, 2];3 s\n"
    with pytest.warns(MetranaWarning, match="'wait' is left out"):
        assert import_path(write(tmp_path / "trial" / "progress.csv", text), store=database)[0].points == 2
    assert curve(database, "trial", "loss") == {1: 0.5}


@pytest.mark.parametrize("name", ["result.json", "progress.csv"])
def test_nan_for_no_value_is_no_point_but_a_nan_loss_is(database, tmp_path, name):
    rows = [(1, "NaN", 1, "NaN"), (2, 5, "NaN", "NaN")]
    keys = ["training_iteration", "episode_reward_mean", "policy_loss", "never"]
    lines = [",".join(keys), *(",".join(map(str, row)).lower() for row in rows)]
    if name == "result.json":
        lines = [json.dumps(dict(zip(keys, map(float, row), strict=True))) for row in rows]
    path = write(tmp_path / "trial" / name, "\n".join(lines) + "\n")
    assert import_path(path, store=database) == [Transferred("trial", 5)]
    assert curve(database, "trial", "episode_reward_mean") == {2: 5}
    with QueryClient(database) as client:
        assert len(client.find_non_finite("trial")) == 1
        assert {item.metric_name for item in client.list_metric_definitions("trial")} == set(keys[:3])


@pytest.mark.filterwarnings("ignore:.*holds no points")
def test_a_trial_with_no_result_yet_is_known_again(database, tmp_path):
    write(tmp_path / "trial" / "params.json", '{"lr": 0.1}')
    assert import_path(write(tmp_path / "trial" / "result.json", "").parent, store=database) == [
        Transferred("trial", 0)
    ]
    import_path(write(tmp_path / "trial" / "result.json", results((1, 10))).parent, store=database)
    assert curve(database, "trial", "learner/loss") == {1: 10}


@pytest.mark.parametrize("time", [1_700_000_000, 1_700_000_000_000])
def test_a_time_may_be_in_seconds_or_milliseconds(database, tmp_path, time):
    path = write(
        tmp_path / "trial" / "result.json", json.dumps({"training_iteration": 1, "timestamp": time, "loss": 1}) + "\n"
    )
    import_path(path, store=database)
    export_runs("trial", tmp_path / "out.csv", store=database)
    assert set(pd.read_csv(tmp_path / "out.csv")["timestamp_ms"]) == {1_700_000_000_000}
