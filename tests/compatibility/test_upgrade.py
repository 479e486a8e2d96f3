"""Stores that the first release wrote: reading them as they are, and upgrading them."""

import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

import metrana
from metrana.cli import main
from metrana.query import QueryClient
from metrana.server import create_app
from metrana.store.formats.revisions import REVISIONS, revision_of
from metrana.transfer import export_runs, import_path
from tests.compatibility import programs
from tests.store.released_formats import restore
from tests.support.first_release import first_release_environment

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::metrana.NonFiniteWarning")]

# Dies at the last statement of the upgrade, when all else has been changed.
KILLED_UPGRADE = """
import os, signal, sys, sqlalchemy as sa, metrana
@sa.event.listens_for(sa.Engine, "before_cursor_execute")
def die(connection, cursor, statement, *_):
    if statement.startswith("UPDATE mt_version"):
        os.kill(os.getpid(), signal.SIGKILL)
metrana.upgrade(sys.argv[1])
"""


def first_release(program, store, folder, **options):
    command = [sys.executable, programs.__file__, program, store]
    environment = first_release_environment()
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, **options)


def result_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def contents(store):
    """Every row of every table and view, by name, without the one view that reads the clock."""
    if "://" in store:
        connect, names = psycopg.connect, "SELECT table_name FROM information_schema.tables"
        names += " WHERE table_schema = current_schema()"
    else:
        connect, names = sqlite3.connect, "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
    with closing(connect(store)) as database:
        found = [name for (name,) in database.execute(names).fetchall() if name != "metrana_runs"]
        return {name: sorted(map(repr, database.execute(f"SELECT * FROM {name}"))) for name in found}


def format_of(store):
    with QueryClient(store) as client, client.engine.connect() as connection:
        return revision_of(connection)


def test_an_old_store_gives_the_same_answers_unchanged_exported_and_upgraded(store, tmp_path):
    result_of(first_release("write", store, tmp_path))
    expected, before = result_of(first_release("answers", store, tmp_path)), contents(store)
    read_only = f"{store}%20-cdefault_transaction_read_only%3Don" if "://" in store else store

    assert programs.answers(read_only) == expected
    with TestClient(create_app(read_only), base_url="http://localhost") as http:
        body = {"workspace": "default", "project": "default", "run": "seed-0", "attributePaths": ["mass"]}
        assert http.post("/v1/rl-environments:list", json=body).json()["totalCount"] == str(
            len(expected["seed-0"][0]["index"])
        )
    export_runs(None, tmp_path / "export", store=read_only, format="parquet")
    assert metrana.sync(store).batches == 0
    assert contents(store) == before

    import_path(tmp_path / "export", store=tmp_path / "imported.db")
    assert programs.answers(tmp_path / "imported.db") == expected

    with QueryClient(store) as opened_before:
        assert len(opened_before.fetch_rl_episodes("seed-0", attributes="mass")) > 300
        done = CliRunner().invoke(main, ["upgrade", "--store", store])
        assert len(opened_before.fetch_rl_episodes("seed-0", attributes="mass")) == len(expected["seed-0"][4]["index"])
    assert (done.exit_code, format_of(store)) == (0, REVISIONS[-1])
    assert "now has the current format" in done.stdout and "Upgrading" in done.stderr
    assert programs.answers(store) == expected
    views = [name for name in before if name.startswith("metrana_")]
    assert {name: contents(store)[name] for name in views} == {name: before[name] for name in views}
    assert "already has" in CliRunner().invoke(main, ["upgrade", "--store", store]).stdout


def test_an_upgrade_that_is_killed_leaves_the_old_store_whole(store):
    restore("0001", store)
    before = contents(store)

    assert subprocess.run([sys.executable, "-c", KILLED_UPGRADE, store]).returncode == -signal.SIGKILL

    assert contents(store) == before
    assert metrana.upgrade(store)
    assert format_of(store) == REVISIONS[-1]


def test_upgrading_creates_no_store(store):
    with pytest.raises(metrana.MetranaStoreError, match="no store"):
        metrana.upgrade(store)


def test_an_old_writer_that_outlives_the_upgrade_spools_and_nothing_is_lost(store, tmp_path):
    with first_release("keep_logging", store, tmp_path, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as writer:

        def log_an_episode(patience):
            print(patience, file=writer.stdin, flush=True)
            return writer.stdout.readline().strip()

        assert log_an_episode(600) == "stored"
        with pytest.warns(metrana.MetranaWarning, match="older version.*'live'.*metrana sync"):
            metrana.upgrade(store)
        upgraded = contents(store)
        assert [log_an_episode(0.3) for _ in range(2)] == ["not stored"] * 2
        result_of(writer)
    assert contents(store) == upgraded

    assert metrana.sync(store).points == 6
    with QueryClient(store) as client:
        summaries = [f"{programs.REWARD}:sum", f"{programs.RETURN}:max"]
        episodes = client.fetch_rl_episodes("live", completed=True, attributes="mass", series_summaries=summaries)
        assert client.list_run_attributes("live")["sys/status"] == "finished"
    assert episodes.iloc[:, -3:].to_numpy().tolist() == [[0, 1, 1], [1, 2, 2], [2, 3, 3]]
