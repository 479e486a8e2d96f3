import contextlib

import pytest
from fastapi.testclient import TestClient

from metrana.server import create_app
from tests.server import samples
from tests.server.team import Team
from tests.support import browser as browsers
from tests.support.parts import missing_part

# By database. Where tests run file by file, pytest makes `control_store` anew each time that the database changes.
_control_stores = {}


@pytest.fixture(scope="session")
def control_store(new_store):
    store = new_store()
    if (is_postgres := "://" in store) not in _control_stores:
        samples.control_runs(store)
        _control_stores[is_postgres] = store
    return _control_stores[is_postgres]


@pytest.fixture(scope="session")
def http(control_store):
    with TestClient(create_app(control_store), base_url="http://localhost") as client:
        yield client


@pytest.fixture(scope="session")
def rpc(http):
    def ask(name, status=200, **body):
        run = {} if "runs" in body else {"run": "ppo-seed3"}
        response = http.post(f"/v1/{name}", json={**samples.SCOPE, **run, **body})
        assert response.status_code == status, response.text
        return response.json()

    return ask


@pytest.fixture(scope="session")
def portal_store(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("portal") / "metrana.db")
    samples.portal_runs(store)
    return store


# Not for the whole session: Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    if browsers.find_chromium() is None:
        missing_part(browsers.HOW_TO_GET_CHROMIUM)
    with browsers.chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def team(team_servers, tmp_path_factory):
    with contextlib.closing(Team(tmp_path_factory.mktemp("team") / "metrana.db", team_servers)) as team:
        yield team


@pytest.fixture
def own_spool(tmp_path, monkeypatch):
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"
