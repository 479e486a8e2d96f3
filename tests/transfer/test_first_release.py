"""What the first release stored, exported and imported."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy as sa

from metrana.query import AttributeFilter, QueryClient
from metrana.store.access import open_for_reading
from metrana.store.formats.revisions import revision_of
from metrana.store.location import StoreLocation
from metrana.transfer import Transferred, copy_runs, export_runs, import_path
from tests.support.first_release import first_release_environment
from tests.transfer.support import curve, env_points, write
from tests.transfer.test_tensorboard import events

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).with_name("samples")
RUNS = [Transferred("old", 14), Transferred("old.rewound-1", 7)]


def assert_holds_the_sample(store):
    assert curve(store, "old", "loss") == {0: 1, 1: 0.5}
    assert curve(store, "old.rewound-1", "loss") == {2: 1 / 3}
    assert env_points(store, "old", "ret") == [("a", 0, 0, 0), ("a", 1, 1, 1), ("b", 0, 0, 0), ("b", 1, 1, -1)]
    rewards = env_points(store, "old", "reward", "ENVIRONMENT_STEP", ["value"])
    assert [value for (value,) in rewards] == [0, 0.5, 1, 0.5, *[-0.25, float("inf")] * 2]
    with QueryClient(store) as client:
        attributes = client.list_run_attributes("old")
        assert (attributes["config/lr"], attributes["sys/tags"]) == (0.1, {"first"})
        assert list(client.fetch_rl_episodes("old", attributes=AttributeFilter())["map"].dropna()) == ["m0", "m1"]


def as_it_is(store):
    """A store's format and every row, read without upgrading it."""
    engine, metadata = open_for_reading(StoreLocation.of(store)), sa.MetaData()
    with engine.connect() as connection:
        revision = revision_of(connection)
        metadata.reflect(connection)
        rows = {name: sorted(map(repr, connection.execute(table.select()))) for name, table in metadata.tables.items()}
    engine.dispose()
    return revision, rows


def logs_that_now_read_differently(root):
    write(root / "mixed" / "ppo.csv", "step,reward\n0,1\n2,1\n")
    write(root / "mixed" / "dqn.csv", "step,reward\n1,7\n3,-0\n")
    write(root / "short" / "loss.csv", "step,loss\n0,0.123456\n1,0.234567\n2,0.5")
    write(root / "monitors" / "0.monitor.csv", '#{"t_start": 1700000000}\nr,l,t\n1,1,0.123456\n2,1,0.5')
    write(root / "monitors" / "dqn.monitor.csv", "r,l,t\n7,1,1\n")
    write(root / "trial" / "result.json", json.dumps({"training_iteration": 1, "reward": float("nan")}) + "\n")
    write(root / "board" / "run-a-tag-loss.csv", "Wall time,Step,Value\n1700000000,1,2\n")
    write(root / "chart" / "wandb_export.csv", "Step,a - r,a - r__MIN,a - r__MAX\n1,2,2,2\n")
    events(root / "resumed", dict.fromkeys(range(0, 100, 10), 1), ".a")
    events(root / "resumed", dict.fromkeys([45, 55, 65], 2), ".b", purge_step=45)
    events(root / "cleanrl", [(8, 10), (8, 20)], tag="charts/episodic_return")
    frame = pd.DataFrame({"env_id": ["a", "b"], "env_step": 0, "r": 1.0}, index=pd.RangeIndex(2, name="episode"))
    frame.to_parquet(root / "partitioned", partition_cols=["env_id"], index=False)
    frame.to_parquet(root / "indexed.parquet")
    return sorted(root.iterdir())


def test_its_export_loads(store):
    assert import_path(SAMPLES / "first_release.parquet", store=store) == RUNS
    assert [item.points for item in import_path(SAMPLES / "first_release.parquet", store=store)] == [0, 0]
    assert_holds_the_sample(store)


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
def test_its_store_is_exported_and_copied_unchanged_and_its_files_add_nothing(store, tmp_path):
    logs = logs_that_now_read_differently(tmp_path / "logs")
    command = [sys.executable, SAMPLES / "make_first_release.py", store, tmp_path / "theirs", *logs]
    subprocess.run(command, env=first_release_environment(), cwd=tmp_path, check=True)
    before = as_it_is(store)

    assert export_runs("old", tmp_path / "ours", store=store) == RUNS
    assert copy_runs("old", store, tmp_path / "copy.db") == RUNS
    assert before[0] == "0001"
    assert as_it_is(store) == before
    assert_holds_the_sample(tmp_path / "copy.db")
    # A run that differed in any way would be refused. The last import upgrades the store.
    for export, place in (("ours", tmp_path / "copy.db"), ("theirs", tmp_path / "copy.db"), ("ours", store)):
        assert [item.points for item in import_path(tmp_path / export, store=place)] == [0, 0]

    with QueryClient(store) as client:
        names = set(client.fetch_runs().name)
    for path in logs:
        found = import_path(path, store=store)
        assert {item.points for item in found} == {0}, path
        assert {item.run for item in found} <= names

    write(tmp_path / "logs" / "short" / "loss.csv", "step,loss\n0,0.123456\n1,0.234567\n2,0.5\n")
    assert import_path(tmp_path / "logs" / "short", store=store) == [Transferred("short", 1)]
    assert import_path(tmp_path / "logs" / "mixed", store=store, replace=True) == [
        Transferred("mixed/dqn", 2),
        Transferred("mixed/ppo", 2),
    ]
