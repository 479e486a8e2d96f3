import csv
import json
import warnings
from datetime import datetime, timezone

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.query import AttributeFilter, EpisodeRange, QueryClient, RLStepRange, SeriesQuery
from metrana.store import tables
from metrana.store.access import open_for_writing
from metrana.store.location import StoreLocation
from metrana.transfer import Transferred, copy_runs, export_runs, import_path
from metrana.transfer.whole_runs import contents
from metrana.write.control import control_of
from tests.transfer.support import curve, refused, write

RUN = "=run"
SIBLING = "=run.rewound-1"
ENVIRONMENTS = ["-1", " padded ", 'a,"b"\r\nc', "007", "'=x;=y", "NA"]
METRIC = "@100% \U0001f600"
ODD_VALUES = [np.nan, -np.nan, np.array(0x7FF8000000000123).view(np.float64), -0.0, 0.0, np.inf, 1e308, 5e-324, 0.1]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("original") / "metrana.db")
    rng = np.random.default_rng(0)
    config = {"lr": -0.0, "nan": np.nan, "big": 2**62, "at": datetime(2024, 1, 1, tzinfo=timezone.utc), "s": {"a", "b"}}
    options = {"store": store, "experiment_name": "sweep", "tags": ["x", "y"], "description": "Notes", "config": config}
    with metrana.init(RUN, **options) as run:
        control_of(run).describe("reward", "What the agent gets")
        run.log_env_attributes("idle", {"only": "attributes"})
        for k in range(6):
            for index, env in enumerate(ENVIRONMENTS):
                run.log_env_attributes(
                    env, {"map": f"m{(k + index) % 3}", "hard": None if k == 3 else k > 1}, episode=k
                )
            run.log_rl_environment_step("reward", rng.normal(size=(6, 9)), k, episode=k, env_id=ENVIRONMENTS)
            run.log_rl_environment_step("clock", [k, k], k, episode=None, env_id="007")
            run.log_rl_episode("ret", rng.normal(size=6), k, episode=k, env_id=ENVIRONMENTS, labels={"agent": "a,b=c}"})
            run.log_rl_episode("ret", ODD_VALUES[k], k, episode=k, env_id="eval", evaluation=True)
            run.log_rl_environment_step(METRIC, ODD_VALUES, k, episode=k, env_step=5, env_id="-1", timestamp=k)
            run.log("loss", ODD_VALUES[k], step=k * 1000)
            run.log("total_env_steps", 54 * (k + 1), step=k)
    metrana.init(RUN, store=store, resume_strategy="allow", rewind_to_rl_step=4).close(status="failed")
    with metrana.init("other", store=store) as run:
        run.log("loss", 1.0, step=2**53)
    return store


def selectors(*scales):
    names = {
        "ENVIRONMENT_STEP": ["reward", "clock", METRIC],
        "EPISODE": ["ret"],
        "ML_STEP": ["loss", "total_env_steps"],
    }
    plain = [SeriesQuery(name).with_scale(scale) for scale in scales for name in names[scale]]
    return plain + [query.with_evaluation() for query in plain if query.metric == "ret"]


def points_of(store, run):
    with QueryClient(store) as client:
        frames = [
            client.fetch_rl_env_points(run, selectors("ENVIRONMENT_STEP", "EPISODE")),
            client.fetch_float_series(run, selectors("ML_STEP"), include_timestamps=True).reset_index(
                level=0, drop=True
            ),
        ]
    return [(frame.to_csv(), frame.select_dtypes(float).to_numpy().tobytes()) for frame in frames]


def assert_same_answers(first, second):
    def answers(store, run):
        with QueryClient(store) as client, warnings.catch_warnings():
            warnings.simplefilter("ignore", metrana.MetranaWarning)
            reward = "reward(scale=ENVIRONMENT_STEP):std"
            exact = [
                client.get_rl_info(run),
                client.list_rl_env_metric_definitions(run),
                {k: sorted(v) if isinstance(v, set) else v for k, v in sorted(client.list_run_attributes(run).items())},
                points_of(store, run),
            ]
            frames = [
                client.fetch_runs(experiment="sweep", attributes=["sys/tags", "config/big"]),
                client.fetch_rl_envs(run, attributes=AttributeFilter(), series_summaries=[reward]),
                client.fetch_rl_episodes(run, attributes=AttributeFilter(), series_summaries=[reward]),
                client.aggregate_rl_env_series(run, reward, EpisodeRange(0, None), group_by="map"),
                client.aggregate_rl_env_series(run, "clock(scale=ENVIRONMENT_STEP):sum", RLStepRange(0, None)),
                client.find_non_finite(run),
            ]
            return repr(exact), frames

    for run in (RUN, SIBLING):
        (expected, expected_frames), (found, found_frames) = answers(first, run), answers(second, run)
        assert found == expected
        for frame, other in zip(expected_frames, found_frames, strict=True):
            assert len(frame)
            pd.testing.assert_frame_equal(other, frame, rtol=1e-12)


def test_a_parquet_export_answers_every_query_the_same(original, store, tmp_path, tiny_chunks):
    exported = export_runs(RUN, tmp_path / "out.parquet", store=original)
    assert [item.run for item in exported] == [RUN, SIBLING]
    assert len(pd.read_parquet(tmp_path / "out.parquet")) == sum(item.points for item in exported) == 6 * 74

    assert import_path(tmp_path / "out.parquet", store=store) == exported
    assert import_path(tmp_path, store=store) == [Transferred(RUN, 0), Transferred(SIBLING, 0)]
    assert_same_answers(original, store)


def test_a_copy_there_and_back_answers_every_query_the_same(original, store, database):
    copied = copy_runs(None, original, store)
    assert [item.run for item in copied] == [RUN, SIBLING, "other"]
    assert copy_runs(None, store, database) == copied
    assert [item.points for item in copy_runs(None, database, original)] == [0, 0, 0]
    assert_same_answers(original, store)


def test_a_copy_can_be_resumed_and_is_then_replaced_only_on_request(original, store):
    copy_runs("other", original, store)
    with metrana.init("other", store=store, resume_strategy="allow") as run:
        assert run.get_last_step("loss") == 2**53
        run.log("loss", 2.0, step=0)
    with refused(store, "'other' already exists.*differs.*--replace"):
        copy_runs(None, original, store)
    assert copy_runs("other", original, store, replace=True) == [Transferred("other", 1)]
    assert curve(store, "other", "loss") == {2**53: 1.0}


def test_every_table_is_carried_rebuilt_or_known_to_serve_live_writers_only():
    rebuilt = {"runs", "streams", "zones", "rollups", "segments", "run_points", "numbers"}
    rebuilt |= {"episodes", "episode_counts", "results", "result_columns"}
    attributes = {"attribute_paths", "attribute_versions", "replaced_attributes"}
    carried = contents.PARTS.keys() - {"environment_attributes", "evaluation_attributes"} | attributes
    rebuilt |= {"trace_sizes"}
    of_live_writers = {"deleted_runs", "writers", "stream_claims", "rewinds", "tag_changes", "writer_users"}
    of_live_writers |= {"idle_batches", "batch_reach"}
    of_the_store = {"tokens"}
    assert {f"mt_{name}" for name in (*carried, *rebuilt, *of_live_writers, *of_the_store)} == set(
        tables.metadata.tables
    )


def test_events_summaries_the_owner_and_system_attributes_are_carried(database, store, tmp_path):
    with metrana.init("run", store=(first := tmp_path / "first.db")) as run:
        traces = {"observation": np.arange(4.0).reshape(2, 1, 2)}
        run.log_rollout([[1.0], [2.0]], [[False], [True]], rl_step=0, time_axis=0, traces=traces)
        run.log_event("checkpoint", "model.zip", rl_step=0)
    with contents.transaction(open_for_writing(place := StoreLocation.of(first)), place) as connection:
        connection.execute(tables.run_owners.insert().values(run_id=1, user_name="owner"))
    export_runs("run", tmp_path / "out", store=first)
    import_path(tmp_path / "out", store=database)
    copy_runs("run", database, store)

    with QueryClient(first) as before, QueryClient(store) as after:
        assert after.list_run_attributes("run") == before.list_run_attributes("run")
        assert list(after.fetch_events("run")["text"]) == ["model.zip"]
        summaries = after.list_episode_summaries("run")
        assert len(summaries)
        pd.testing.assert_frame_equal(summaries, before.list_episode_summaries("run"))
    with contents.stored_runs(StoreLocation.of(store), "default", "default", "run") as [copy]:
        assert list(copy.rows("run_owners")) == [[{"user_name": "owner"}]]


def test_what_was_imported_is_remembered_through_export_and_copy(database, store, tmp_path):
    path = write(tmp_path / "run.csv", "step,loss\n0,1\n")
    import_path(path, store=tmp_path / "first.db")
    export_runs("run", tmp_path / "out", store=tmp_path / "first.db")
    import_path(tmp_path / "out", store=database)
    copy_runs("run", database, store)
    assert import_path(write(path, "step,loss\n0,1\n1,2\n"), store=store) == [Transferred("run", 1)]


def test_an_export_can_come_back_under_another_name(original, database, tmp_path):
    export_runs(RUN, tmp_path / "out", store=original)
    assert [item.run for item in import_path(tmp_path / "out", store=database, run_name="new")] == [
        "new",
        "new.rewound-1",
    ]
    with QueryClient(database) as client:
        assert list(client.fetch_runs().name) == ["new"]


def test_csv_holds_no_formula_and_comes_back_with_the_same_names(original, database, tmp_path):
    exported = export_runs(None, tmp_path / "out.csv", store=original)
    with open(tmp_path / "out.csv", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            float(row.pop("value"))
            assert not any(cell.startswith(tuple("=+-@\t\r ")) for cell in row.values())
    assert import_path(tmp_path / "out.csv", store=database) == exported
    assert [text for text, _ in points_of(database, RUN)] == [text for text, _ in points_of(original, RUN)]
    assert curve(database, "other", "loss") == {2**53: 1.0}


def test_an_export_is_one_snapshot_while_training_writes(store, tmp_path, monkeypatch):
    with metrana.init("run", store=store) as run:

        def log_a_step():
            run.log("loss", 1.0)
            run.log_rl_environment_step("reward", 1.0, 0, episode=0)
            run.flush()

        def all_points(*arguments, real=contents.all_points):
            log_a_step()
            return real(*arguments)

        log_a_step()
        monkeypatch.setattr(contents, "all_points", all_points)
        export_runs("run", tmp_path / "out", store=store)
    assert list(pd.read_parquet(tmp_path / "out").metric) == ["loss", "reward"]


def test_an_edited_or_newer_export_is_refused(original, database, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    export_runs("other", tmp_path / "out", store=original)
    table = pq.read_table(tmp_path / "out" / "points.parquet")
    pq.write_table(
        table.set_column(table.num_columns - 1, "value", pa.array([2.0])), tmp_path / "out" / "points.parquet"
    )
    with refused(database, "'other' is not as it was exported"):
        import_path(tmp_path / "out", store=database)
    assert import_path(tmp_path / "out" / "points.parquet", store=database) == [Transferred("other", 1)]
    write(tmp_path / "out" / "_metrana_runs.json", json.dumps({"format": 2}))
    with refused(database, "newer version"):
        import_path(tmp_path / "out", store=database)


def test_export_destroys_nothing_it_was_not_told_to(original, tmp_path):
    mine = write(tmp_path / "folder" / "notes.csv", "mine")
    for path, overwrite, cause in [
        (mine, False, "--overwrite"),
        (mine.parent, True, "other files"),
        (original, True, "store itself"),
    ]:
        with refused(original, cause):
            export_runs("other", path, store=original, overwrite=overwrite)
    with refused(original, "no run 'othr'.*Did you mean 'other'"):
        export_runs("othr", mine, store=original, overwrite=True)
    assert mine.read_text() == "mine"
    export_runs("other", mine, store=original, overwrite=True)
    assert [path.name for path in mine.parent.iterdir()] == ["notes.csv"]
    assert list(pd.read_csv(mine).value) == [1.0]


def test_progress_bars_show_on_request(original, database, tmp_path, capsys):
    export_runs("other", tmp_path / "out.csv", store=original)
    assert capsys.readouterr().err == ""
    import_path(tmp_path / "out.csv", store=database, progress=True)
    assert "Importing" in capsys.readouterr().err
