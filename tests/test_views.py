"""The views, read by programs that know nothing of this package."""

import contextlib
import csv
import io
import math
import re
import sqlite3
import subprocess
from datetime import datetime, timezone

import pytest
import sqlalchemy as sa

import metrana
from metrana.store import tables
from metrana.store.access import open_for_writing
from metrana.store.location import StoreLocation
from tests.docs.pages import ROOT, read
from tests.support import postgres
from tests.support.served import database_behind


def select(store, query):
    """The header and the rows, from Python's own sqlite3 or from psql."""
    if "://" not in (store := database_behind(store)):
        with contextlib.closing(sqlite3.connect(store)) as database:
            cursor = database.execute(query)
            return [column[0] for column in cursor.description], cursor.fetchall()
    command = [postgres.find_programs() / "psql", "--no-psqlrc", "--csv", "--dbname", store, "--command", query]
    header, *lines = csv.reader(io.StringIO(subprocess.check_output(command, text=True)))
    return header, [tuple(map(typed, line)) for line in lines]


def typed(cell):
    try:
        return float(cell)
    except ValueError:
        return cell or None


def rows(store, query):
    return select(store, query)[1]


@pytest.fixture(scope="module")
def filled(new_store):
    store = new_store()
    with metrana.init("ppo", store=store, project_name="p", experiment_name="x", description="d", tags=["t"]) as run:
        run.log_config({"lr": 0.5, "n": 3, "on": True, "algo": "ppo", "gone": 1})
        run.log_config({"gone": None, "at": datetime.fromtimestamp(1.5, timezone.utc)})
        run.log("loss", [2.0, math.nan, math.inf], timestamp=7)
        run.log_env_attributes("a", {"map": "draft"}, episode=0)
        run.flush()
        run.log_env_attributes("a", {"map": "maze"}, episode=0)
        run.log_env_attributes("a", {"map": "field"}, episode=2)
        run.log_env_attributes("a", {"map": None}, episode=5)
        run.log_rl_episode("ret", 1.5, rl_step=4, episode=2, env_id="a", timestamp=9)
        run.log_rl_episode("ret", 2.5, rl_step=5, episode=0, env_id="b", evaluation=True, labels={"agent": "z"})
        run.log_rl_episode("ret", 3.5, rl_step=6, episode=0, env_id="c", evaluation=True)
        run.log_rl_episode("ret", 4.5, rl_step=7, episode=0, env_id="d", labels={"Evaluation": ',"evaluation":"true"'})
    return store


def test_runs(filled):
    query = "SELECT workspace, project, run, experiment, description, status, sibling_of FROM metrana_runs"
    assert rows(filled, query) == [("default", "p", "ppo", "x", "d", "finished", None)]


def test_a_silent_running_run_has_crashed(store):
    for name in ("alive", "silent", "old"):
        metrana.init(name, store=store).close()
    engine = open_for_writing(StoreLocation.of(store))
    runs = tables.runs
    with engine.begin() as connection:
        connection.execute(sa.update(runs).where(runs.c.name != "old").values(status="running"))
        long_ago = runs.c.heartbeat_at - tables.CRASHED_AFTER_MILLIS - 2000
        connection.execute(sa.update(runs).where(runs.c.name != "alive").values(heartbeat_at=long_ago))
    engine.dispose()
    statuses = dict(rows(store, "SELECT run, status FROM metrana_runs"))
    assert statuses == {"alive": "running", "silent": "crashed", "old": "finished"}


def test_run_attributes(filled):
    query = "SELECT path, kind, int_value, float_value, text_value, timestamp_value FROM metrana_run_attributes"
    assert rows(filled, f"{query} WHERE path LIKE 'config/%' OR path = 'sys/tags' ORDER BY path") == [
        ("config/algo", "string", None, None, "ppo", None),
        ("config/at", "timestamp", None, None, None, 1500),
        ("config/lr", "float", None, 0.5, None, None),
        ("config/n", "int", 3, 3.0, None, None),
        ("config/on", "bool", 1, None, None, None),
        ("sys/tags", "string_set", None, None, '[\n"t"\n]', None),
    ]


def test_environments_and_the_versions_of_their_attributes(filled):
    query = "SELECT environment_id, latest_episode, latest_rl_step FROM metrana_environments ORDER BY 1 LIMIT 2"
    assert rows(filled, query) == [("a", 2, 4), ("b", 0, 5)]
    query = "SELECT environment_id, path, from_episode, until_episode, text_value FROM metrana_environment_attributes"
    assert rows(filled, f"{query} ORDER BY 3") == [("a", "map", 0, 2, "maze"), ("a", "map", 2, 5, "field")]


def test_run_points(filled):
    query = "SELECT run, metric, labels, evaluation, step, timestamp, value FROM metrana_run_points ORDER BY step"
    assert rows(filled, query) == [
        ("ppo", "loss", "{}", 0, step, 7, value) for step, value in enumerate([2.0, None, math.inf])
    ]


def test_episode_results_tell_evaluation_from_training(filled):
    query = "SELECT environment_id, episode, rl_step, evaluation, value FROM metrana_episode_results ORDER BY 1"
    assert rows(filled, query) == [("a", 2, 4, 0, 1.5), ("b", 0, 5, 1, 2.5), ("c", 0, 6, 1, 3.5), ("d", 0, 7, 0, 4.5)]


def test_the_manual_lists_each_views_columns(filled):
    documented = re.findall(r"^\| `(metrana_\w+)` \|[^|]+\|(.+)\|$", read(ROOT / "docs" / "sql.md"), re.MULTILINE)
    assert len(documented) == 7
    for view, columns in documented:
        header, _ = select(filled, f"SELECT * FROM {view} LIMIT 1")
        assert header == ["run_id", "workspace", "project", "run", *re.findall(r"`(\w+)`", columns)]
