"""Spools and pickled runs that releases left behind."""

import math
import pickle
import shutil

import pytest
import sqlalchemy as sa

import metrana
from metrana.query import QueryClient
from metrana.store.databases.engine import new_engine
from metrana.store.formats.revisions import REVISIONS
from metrana.store.location import StoreLocation
from tests.store.released_formats import (
    FOLDER,
    OBSERVATIONS,
    PICKLED_PATH,
    RELEASED,
    assert_histogram_event_and_summaries,
    format_of,
    restore,
)
from tests.write.stored import Stored


def change(store, statement, **parameters):
    engine = new_engine(StoreLocation.of(store), "write")
    with engine.begin() as connection:
        connection.execute(sa.text(statement), parameters)
    engine.dispose()


@pytest.fixture
def revision():
    return "0001"


@pytest.fixture
def spool(revision, store, tmp_path, monkeypatch):
    """The saved spool's one folder, with its store in the same format."""
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path / "spool"))
    (folder,) = shutil.copytree(FOLDER / f"{revision}.spool", tmp_path / "spool").iterdir()
    restore(revision, store)
    change(store, "UPDATE mt_runs SET uid = :uid WHERE name = 'sample'", uid=folder.stem)
    return folder


@pytest.mark.parametrize("revision", RELEASED)
def test_sync_stores_a_releases_spool(revision, store, spool):
    report = metrana.sync(store)
    assert (report.runs, report.left) == (("sample",), ())

    stored = Stored(store, "sample")
    assert (format_of(store), stored.run.status) == (REVISIONS[-1], "failed")
    assert stored.steps["speed", "long"][2:] == [(-1, 10, 100, 3), (-1, 12, 100, 4)]
    assert stored.timestamps["speed", "long"][2:] == [5 if revision == "0001" else 10**12] * 2
    assert repr([stored.values("a", "new"), stored.values("b", "new")]) == repr([[0.1, -0.0], [math.inf, 2.0]])
    assert stored.episodes["return", "new"] == {0: (101, 7.5)}
    assert stored.points["loss"] == {0: 3, 1: 2, 2: 1}
    assert stored.environment_attributes("new", 0) == {"mass": 9.5}
    assert stored.attributes == {"config/seed": 7, "best": "so far", "sys/tags": {"kept", "late"}}
    if revision != "0001":
        with QueryClient(store) as client:
            episode = client.fetch_episode("sample", "traced", 0)
        assert (episode.traces["observation"].tobytes(), episode.texts["note"]) == (OBSERVATIONS.tobytes(), "kept")
    if revision >= "0003":
        with QueryClient(store) as client:
            assert_histogram_event_and_summaries(client, "sample", "traced")


@pytest.mark.parametrize("spooled", ["nothing", "what is stored", "another run's", "damage", "a newer release's"])
def test_sync_upgrades_only_if_it_has_something_to_store(store, spool, spooled):
    first = min(spool.iterdir())
    if spooled == "nothing":
        shutil.rmtree(spool)
    elif spooled == "what is stored":
        change(store, "UPDATE mt_writers SET uid = :uid, sequence = 2 WHERE id = 1", uid=spool.suffix[1:])
    elif spooled == "another run's":
        spool = spool.rename(spool.with_stem("other"))
        change(store, "UPDATE mt_runs SET uid = 'changed' WHERE name = 'sample'")
    else:
        first.write_bytes(first.read_bytes()[:-1] if spooled == "damage" else b"metrana9" + first.read_bytes()[8:])

    report = metrana.sync(store)

    assert (format_of(store), report.batches) == ("0001", 0)
    assert spool.exists() == bool(report.left) == (spooled not in ("nothing", "what is stored"))
    assert ("Delete" in str(report.left)) == (spooled == "damage")
    assert ("newer version" in str(report.left)) == (spooled == "a newer release's")


def test_an_upgrade_keeps_who_took_which_stream(store, spool):
    change(store, "UPDATE mt_claims SET claimed_at = 4000000000000000 WHERE environment = 'long'")

    metrana.sync(store)

    assert Stored(store, "sample").values("speed", "long") == [1, 2]
    assert Stored(store, "sample.displaced-1").values("speed", "long") == [3, 4]


@pytest.mark.parametrize("revision", RELEASED)
def test_a_run_that_a_release_pickled_carries_on(revision, tmp_path):
    restore(revision, store := str(tmp_path / "store.db"))
    pickled = (FOLDER / f"{revision}.run.pickle").read_bytes().replace(PICKLED_PATH.encode(), store.encode())
    run, disabled = pickle.loads(pickled)
    assert (run.name, disabled.disabled, format_of(store)) == ("sample", True, revision)

    run.log("loss", 1.0)
    run.close()

    assert Stored(store, "sample").points["loss"] == {0: 3, 1: 2, 2: 1}
