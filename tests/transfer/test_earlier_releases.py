"""What earlier releases stored, exported and imported. samples/make.py made the samples."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from metrana import MetranaWarning
from metrana.query import AttributeFilter, QueryClient
from metrana.transfer import Transferred, copy_runs, export_runs, import_path
from metrana.transfer.job import origin_of
from tests.store.released_formats import RELEASED, assert_histogram_event_and_summaries, restore
from tests.transfer.support import all_rows, curve, env_points, refused, write, write_events

SAMPLES = Path(__file__).with_name("samples")
VERSIONS = ["0.1.0", "0.2.0", "0.3.0"]


def write_logs(root):
    """Files that one release or both read differently from today's."""
    write(root / "mixed" / "ppo.csv", "step,reward\n0,1\n2,1\n")
    write(root / "mixed" / "dqn.csv", "step,reward\n1,7\n3,-0\n")
    write(root / "short" / "loss.csv", "step,loss\n0,0.123456\n1,0.234567\n2,0.5")
    write(root / "monitors" / "0.monitor.csv", '#{"t_start": 1700000000}\nr,l,t\n1,1,0.123456\n2,1,0.5')
    write(root / "monitors" / "dqn.monitor.csv", "r,l,t\n7,1,1\n")
    write(root / "trial" / "result.json", json.dumps({"training_iteration": 1, "reward": float("nan")}) + "\n")
    write(root / "board" / "run-a-tag-loss.csv", "Wall time,Step,Value\n1700000000,1,2\n")
    write(root / "chart" / "wandb_export.csv", "Step,a - r,a - r__MIN,a - r__MAX\n1,2,2,2\n")
    write(root / "named" / "all.csv", "run,step,r\nx,0,1\ny,0,2\n")
    write_events(root / "restarted", 100, [("r", step, 1) for step in range(0, 100, 10)])
    write_events(root / "restarted", 200, [("r", step, 2) for step in (5, 15, 25)])
    write_events(root / "cleanrl", 100, [("charts/episodic_return", 8, value) for value in (10, 20)])
    frame = pd.DataFrame({"env_id": ["a", "b"], "env_step": 0, "r": 1.0}, index=pd.RangeIndex(2, name="episode"))
    frame.to_parquet(root / "partitioned", partition_cols=["env_id"], index=False, basename_template="part-{i}.parquet")
    frame.to_parquet(root / "indexed.parquet")
    return sorted(root.iterdir())


def unpacked(version, tmp_path):
    shutil.unpack_archive(SAMPLES / f"{version}.zip", tmp_path / version)
    return tmp_path / version


def imported_by(version, database, tmp_path, *, moved=False):
    """Fill the store as if that release had imported the logs, from where they are now unless they have `moved`."""
    sample, logs = unpacked(version, tmp_path), write_logs(tmp_path / "logs")
    import_path(sample / "imported", store=database)
    then = Path(json.loads((sample / "logs.json").read_text()))
    with closing(sqlite3.connect(database)) as connection, connection:
        for folder in [] if moved else [tmp_path / "logs", *filter(Path.is_dir, (tmp_path / "logs").rglob("*"))]:
            origins = origin_of(folder), origin_of(then / folder.relative_to(tmp_path / "logs"))
            connection.execute("UPDATE mt_imports SET origin = ? WHERE origin = ?", origins)
    return logs


@pytest.mark.parametrize("version", VERSIONS)
def test_an_export_loads(store, tmp_path, version):
    export = unpacked(version, tmp_path) / "logged"
    assert import_path(export, store=store) == [Transferred("old", 14), Transferred("old.rewound-1", 7)]
    assert [item.points for item in import_path(export, store=store)] == [0, 0]
    assert curve(store, "old", "loss") == {0: 1, 1: 0.5}
    assert curve(store, "old.rewound-1", "loss") == {2: 1 / 3}
    assert env_points(store, "old", "ret") == [("a", 0, 0, 0), ("a", 1, 1, 1), ("b", 0, 0, 0), ("b", 1, 1, -1)]
    rewards = env_points(store, "old", "reward", "ENVIRONMENT_STEP", ["value"])
    assert [value for (value,) in rewards] == [0, 0.5, 1, 0.5, *[-0.25, float("inf")] * 2]
    with QueryClient(store) as client:
        attributes = client.list_run_attributes("old")
        assert (attributes["config/lr"], attributes["sys/tags"]) == (0.1, {"first"})
        assert list(client.fetch_rl_episodes("old", attributes=AttributeFilter())["map"].dropna()) == ["m0", "m1"]


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_an_exports_histograms_events_and_summaries_load(store, tmp_path, version):
    import_path(unpacked(version, tmp_path) / "traced", store=store)
    with QueryClient(store) as client:
        assert_histogram_event_and_summaries(client, "traced", "env-0")


@pytest.mark.parametrize("revision", RELEASED)
def test_a_store_is_exported_and_copied_without_a_change_to_it(database, tmp_path, revision):
    restore(revision, str(old := tmp_path / "old.db"))
    before = old.read_bytes()
    exported = export_runs("sample", tmp_path / "out", store=old)
    assert exported[0].points > 0
    assert copy_runs("sample", old, database) == exported
    assert old.read_bytes() == before
    # A run that differed in any way would be refused. The second import upgrades the store.
    for place in (database, old):
        assert {item.points for item in import_path(tmp_path / "out", store=place)} == {0}


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("version", VERSIONS)
def test_files_that_a_release_imported_are_never_doubled(database, tmp_path, version, moved):
    logs = imported_by(version, database, tmp_path, moved=moved)
    before = all_rows(database)
    for path in logs if moved else [*logs, tmp_path / "logs"]:
        assert {item.points for item in import_path(path, store=database)} == {0}, path
    after = all_rows(database)
    assert len(after.pop("mt_runs")) == len(before.pop("mt_runs"))
    assert after == before


def test_a_file_of_older_parsing_names_the_way_to_import_it_afresh(database, tmp_path):
    imported_by("0.1.0", database, tmp_path)
    with pytest.warns(MetranaWarning, match="left out, with 1 more: an older version.*replace=True"):
        assert import_path(tmp_path / "logs" / "restarted", store=database) == [Transferred("restarted", 0)]
    with pytest.warns(MetranaWarning, match="9 of its points move"):
        import_path(tmp_path / "logs" / "restarted", store=database, replace=True)
    assert curve(database, "restarted", "r") == {0: 1, 5: 2, 15: 2, 25: 2}

    with refused(database, "'x'.*older version.*replace=True"):
        import_path(write(tmp_path / "logs" / "named" / "all.csv", "run,step,r\nx,0,5\ny,0,2\n"), store=database)
