"""Stores that earlier releases wrote: reading them as they are, and upgrading them."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from click.testing import CliRunner
from fastapi.testclient import TestClient

import metrana
from metrana.cli import main
from metrana.query import QueryClient
from metrana.server import create_app
from metrana.store.formats.revisions import REVISIONS
from metrana.store.tables import deleted_runs
from metrana.transfer import export_runs, import_path
from tests.store.released_formats import format_of, restore, saved_answers_of
from tests.store.saved_answers import RANDOM_RUNS, answers
from tests.write.stored import Stored

pytestmark = pytest.mark.filterwarnings("ignore::metrana.NonFiniteWarning")

# Dies at the last statement of the upgrade, when all else has been changed.
KILLED_UPGRADE = """
import os, signal, sys, sqlalchemy as sa, metrana
@sa.event.listens_for(sa.Engine, "before_cursor_execute")
def die(connection, cursor, statement, *_):
    if statement.startswith("UPDATE mt_version"):
        os.kill(os.getpid(), signal.SIGKILL)
metrana.upgrade(sys.argv[1])
"""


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


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_readable(revision, store):
    return revision != "0001" or "://" not in store


@pytest.mark.slow
@pytest.mark.parametrize("revision", REVISIONS[:-1])
def test_an_older_store_gives_its_releases_answers_unchanged_exported_and_upgraded(revision, store, tmp_path):
    restore(f"{revision}.history", store)
    expected, before = saved_answers_of(revision), contents(store)
    read_only = f"{store}%20-cdefault_transaction_read_only%3Don" if "://" in store else store

    if is_readable(revision, store):
        assert answers(read_only) == expected
        with TestClient(create_app(read_only), base_url="http://localhost") as http:
            body = {"workspace": "default", "project": "default", "run": "seed-0", "attributePaths": ["mass"]}
            assert http.post("/v1/rl-environments:list", json=body).json()["totalCount"] == "7"
        export_runs(None, tmp_path / "export", store=read_only, format="parquet")
        import_path(tmp_path / "export", store=tmp_path / "imported.db")
        assert answers(tmp_path / "imported.db") == expected
    else:
        with pytest.raises(metrana.MetranaStoreError, match="metrana upgrade"):
            QueryClient(store)
    assert metrana.sync(store).batches == 0
    assert contents(store) == before

    done = CliRunner().invoke(main, ["upgrade", "--store", store])
    assert (done.exit_code, format_of(store)) == (0, REVISIONS[-1])
    assert "now has the current format" in done.stdout
    assert answers(store) == expected
    for name in RANDOM_RUNS:
        Stored(store, name)  # which checks the tables against one another
    views, after = [name for name in before if name.startswith("metrana_")], contents(store)
    assert {name: after[name] for name in views} == {name: before[name] for name in views}
    assert "already has" in CliRunner().invoke(main, ["upgrade", "--store", store]).stdout


@pytest.mark.parametrize("revision", REVISIONS[:-1])
def test_an_open_client_follows_a_store_through_its_upgrade(revision, store):
    restore(revision, store)
    if not is_readable(revision, store):
        metrana.upgrade(store)
    with QueryClient(store) as client:
        assert client.fetch_float_series("sample", "loss")["loss"].tolist() == [3, 2]
        with metrana.init("sample", store=store, resume_strategy="allow") as run:
            run.log("loss", 1.0)
        assert client.fetch_float_series("sample", "loss")["loss"].tolist() == [3, 2, 1]


def test_a_table_that_a_store_lacks_reads_as_empty_until_it_is_there(store):
    restore("0002", store)
    one = sa.select(sa.literal(1).label("n")).cte()
    count = sa.select(sa.func.count()).select_from(deleted_runs).scalar_subquery()
    statements = sa.select(count + 1), sa.select(count + one.c.n)
    with QueryClient(store) as client:
        with client.engine.connect() as connection:
            assert [connection.scalar(statement) for statement in statements] == [1, 1]
        metrana.upgrade(store)
        with closing((psycopg.connect if "://" in store else sqlite3.connect)(store)) as database:
            database.execute("INSERT INTO mt_deleted_runs VALUES (99)")
            database.commit()
        with client.engine.connect() as connection:
            assert [connection.scalar(statement) for statement in statements] == [2, 2]


def test_the_private_copy_is_made_once_for_each_state_of_the_store(tmp_path, cache):
    def copies():
        return [(path, path.stat().st_mtime_ns) for path in cache.rglob("*.db")]

    restore("0001", store := str(tmp_path / "old.db"))
    with QueryClient(store) as client:
        (first,) = copies()
        assert first[0].parent.stat().st_mode & 0o077 == 0
        QueryClient(store).close()
        assert copies() == [first]

        with closing(sqlite3.connect(store)) as job:  # as a job of version 0.1 that is still running
            for name in ("second", "third"):
                job.execute("UPDATE mt_runs SET name = ? WHERE id = 1", [name])
                job.commit()
                assert client.fetch_float_series(name, "loss")["loss"].tolist() == [3, 2]
        assert len(copies()) == 1 and copies() != [first]

    metrana.upgrade(store)
    assert copies() == []


def test_a_copy_that_cannot_be_made_names_the_ways_out(tmp_path, cache):
    restore("0001", store := str(tmp_path / "old.db"))
    cache.write_text("not a folder")
    with pytest.raises(metrana.MetranaStoreError, match=r"could not be made in .*cache.*metrana upgrade"):
        QueryClient(store)


def test_an_upgrade_warns_of_running_jobs_of_the_first_release_and_makes_their_writes_fail(store):
    restore("0001", store)
    connect = psycopg.connect if "://" in store else sqlite3.connect
    with closing(connect(store)) as database:
        database.execute("UPDATE mt_runs SET status = 'running', heartbeat_at = 4000000000000 WHERE name = 'sample'")
        database.commit()

    with pytest.warns(metrana.MetranaWarning, match=r"0\.1 was writing.*'sample'.*metrana sync"):
        metrana.upgrade(store)

    with closing(connect(store)) as database, pytest.raises((sqlite3.Error, psycopg.Error), match="generation"):
        database.execute("SELECT generation FROM mt_runs")  # with which each of those writes begins


@pytest.mark.slow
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
