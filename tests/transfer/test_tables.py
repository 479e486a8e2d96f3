import numpy as np
import pandas as pd
import pytest

from metrana import MetranaWarning
from metrana.query import QueryClient, SeriesQuery
from metrana.transfer import Transferred, import_frame, import_path
from tests.transfer.support import curve, env_points, refused, write

POSITION = ["environment_id", "episode", "env_step", "rl_step"]


def wide_frame():
    rng = np.random.default_rng(0)
    rows = [(env, n // 7, n % 7, n // 16) for env in ("007", "7", "NA") for n in range(100)]
    return pd.DataFrame(rows, columns=POSITION).assign(reward=rng.normal(size=300), speed=rng.normal(size=300))


def load(frame, route, tmp_path, **options):
    if route == "frame":
        return import_frame(frame, "run", **options)
    path = tmp_path / f"run.{route}"
    getattr(frame, f"to_{route}")(path)
    return import_path(path, **options)


@pytest.mark.parametrize(("route", "shape"), [("csv", "long"), ("csv", "wide"), ("parquet", "long"), ("frame", "wide")])
def test_rows_in_any_order_give_the_same_points_and_twice_adds_nothing(database, tmp_path, tiny_chunks, route, shape):
    wide = wide_frame()
    frame = wide.melt(POSITION, var_name="metric") if shape == "long" else wide
    frame = frame.sample(frac=1, random_state=0).rename(columns={"environment_id": "worker"})
    options = {"store": database, "columns": {"env_id": "worker"}}

    assert load(frame, route, tmp_path, **options) == [Transferred("run", 600)]
    assert load(frame, route, tmp_path, **options) == [Transferred("run", 0)]

    for metric in ("reward", "speed"):
        expected = list(wide[[*POSITION, metric]].itertuples(index=False, name=None))
        assert env_points(database, "run", metric, "ENVIRONMENT_STEP", [*POSITION, "value"]) == expected


@pytest.mark.parametrize("route", ["csv", "parquet", "frame"])
def test_a_grown_table_adds_the_rest(store, tmp_path, route):
    frame = wide_frame().sort_values(["episode", "env_step"])
    load(frame[:100], route, tmp_path, store=store)
    assert load(frame, route, tmp_path, store=store) == [Transferred("run", 400)]
    assert env_points(store, "run", "speed", "ENVIRONMENT_STEP", ["value"]) == [(x,) for x in wide_frame().speed]


def test_labels_evaluation_times_and_special_values(database, tmp_path):
    text = (
        "episode,agent,evaluation,timestamp,ret\n"
        "0,a,False,2024-01-02T03:04:05.678+01:00,nan\n"
        "0,b,no,2024-01-02 02:04:05Z,-inf\n"
        "1,a,,2024-01-02T02:04:05Z,\n"
        "0,a,TRUE,2024-01-02T02:04:05Z,-0.0\n"
    )
    import_path(write(tmp_path / "run.csv", text), store=database, labels=["agent"])
    series = SeriesQuery("ret").with_scale("EPISODE")
    with QueryClient(database) as client:
        frame = client.fetch_rl_env_points("run", [series, series.with_evaluation()])
    assert dict(zip(frame.series, map(repr, frame.value.tolist()), strict=True)) == {
        "ret{agent=a}": "nan",
        "ret{agent=b}": "-inf",
        "ret{agent=a,evaluation=true}": "-0.0",
    }
    assert frame.timestamp.max() == pd.Timestamp("2024-01-02T02:04:05.678Z")


@pytest.mark.parametrize(
    "time", [1700000000.5, 1700000000500, 1700000000500000000, pd.Timestamp(1700000000.5, unit="s", tz="Asia/Tokyo")]
)
def test_a_times_size_gives_its_unit(database, time):
    import_frame(pd.DataFrame({"episode": [0], "timestamp": [time], "ret": [1]}), "run", store=database)
    assert env_points(database, "run", "ret", columns=["timestamp"]) == [(pd.Timestamp("2023-11-14T22:13:20.5Z"),)]


def test_nan_is_a_gap_in_a_wide_frame_and_a_point_in_a_long_one(database):
    wide = pd.DataFrame({"loss": [1.0, np.nan]}, index=pd.Index([0, 1], name="step"))
    assert import_frame(wide, "wide", store=database) == [Transferred("wide", 1)]
    assert import_frame(wide.reset_index().melt("step", var_name="metric"), "long", store=database)[0].points == 2


def test_a_frame_of_fetched_points_goes_back_in(database):
    frame = wide_frame().assign(agent="a=1")
    import_frame(frame, "run", store=database, labels=["agent"])
    import_frame(pd.DataFrame({"env": ["7"], "episode": [3], "reward": [2.0]}), "run", store=database)
    series = [SeriesQuery("reward").with_scale(scale) for scale in ("ENVIRONMENT_STEP", "EPISODE")]
    with QueryClient(database) as client:
        fetched = client.fetch_rl_env_points("run", series)
        assert import_frame(fetched, "again", store=database) == [Transferred("again", 301)]
        pd.testing.assert_frame_equal(client.fetch_rl_env_points("again", series), fetched)


def test_a_folders_other_tables_are_passed_over_with_a_warning(database, tmp_path):
    write(tmp_path / "run" / "loss.csv", "step,loss\n0,1\n")
    write(tmp_path / "run" / "people.csv", "name,age\nx,1\n")
    with pytest.warns(MetranaWarning, match=r"people\.csv: left out"):
        assert import_path(tmp_path / "run", store=database) == [Transferred("run", 1)]
    assert curve(database, "run", "loss") == {0: 1}


@pytest.mark.parametrize("position", ["step", "episode", "env_step"])
def test_one_file_never_overwrites_anothers_points(store, tmp_path, position):
    for seed in (1, 2):
        write(tmp_path / "run" / f"seed{seed}.csv", f"{position},loss\n0,{seed}\n")
    import_path(tmp_path / "run" / "seed1.csv", store=store, run_name="both")
    with refused(store, r"seed2\.csv.*(line 2.*--run-name|do not fit)"):
        import_path(tmp_path / "run" / "seed2.csv", store=store, run_name="both")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("episode,step,r\n0,0,1\n", "'step' could be.*--column env_step=step.*--column rl_step=step"),
        (
            "env_step,rl_step,r\n1,4,1\n0,5,1\n",
            "line 2: .* has RL step 4, but the step before it, in line 3, has RL step 5",
        ),
        ("episode,env_step,r\n0,0,1\n,1,1\n", "line 3: .* has no episode"),
        ("step,r,r\n0,1,2\n", "two columns are named 'r'"),
        ("step,scale,metric,value\n0,weekly,a,1\n", "line 2: 'weekly' .* is not ML_STEP"),
        ("step,labels,r\n0,[1],1\n", "line 2: .* is not a JSON object"),
        ("step,r\n9007199254740993,1\n", "line 2: .* from 0 to 2\\^53"),
        ("step,metric,value\n0," + "x" * 600 + ",1\n", "line 2: .*512"),
        ("", "is empty"),
        ("PAR1 and then nothing", "cannot be read as Parquet"),
    ],
)
def test_a_table_that_makes_no_sense_is_refused(database, tmp_path, text, cause):
    with refused(database, rf"run\.csv.*{cause}"):
        import_path(write(tmp_path / "run.csv", text), store=database)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": {"stp": "step"}}, "'stp' is not a role"),
        ({"labels": ["agnet"]}, "no column 'agnet'. Did you mean 'agent'"),
        ({"format": "xml"}, "format must be one of"),
        ({"encoding": "klingon"}, "not a known text encoding"),
    ],
)
def test_a_wrong_option_is_named(database, tmp_path, options, cause):
    with refused(database, cause):
        import_path(write(tmp_path / "run.csv", "step,agent,r\n0,a,1\n"), store=database, **options)
