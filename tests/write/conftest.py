import warnings

import pytest

import metrana
from metrana.write.lifecycle import shutdown
from metrana.write.sending import flusher, link


@pytest.fixture(autouse=True)
def _runs_closed_afterwards():
    before = set(shutdown.open_writers())
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", metrana.MetranaWarning)
        for writer in set(shutdown.open_writers()) - before:
            writer.close("finished")


@pytest.fixture
def run(store):
    return metrana.init("run", store=store)


@pytest.fixture
def file(tmp_path):
    """A SQLite store, for what does not depend on the database."""
    return tmp_path / "metrana.db"


@pytest.fixture
def only_explicit_flushes(monkeypatch):
    monkeypatch.setattr(flusher, "FLUSH_INTERVAL_SECS", 3600)


@pytest.fixture
def impatient(monkeypatch):
    """A locked store sends batches to the spool at once."""
    monkeypatch.setattr(link, "PATIENCE_SECS", 0.05)
