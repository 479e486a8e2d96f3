import contextlib
import re

import pytest
from fastapi.testclient import TestClient

from metrana.server import create_app
from tests.server import samples
from tests.server.team import Team
from tests.support import browser as browsers
from tests.support.parts import missing_part

# By database. Where tests run file by file, pytest makes `control_store` anew each time that the database changes.
_control_stores, _shown_stores = {}, {}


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


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def another_store(request, tmp_path_factory):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_server").new_store
    return lambda: str(tmp_path_factory.mktemp("store") / "metrana.db")


@pytest.fixture(scope="module")
def shown_store(another_store):
    store = another_store()
    if (is_postgres := "://" in store) not in _shown_stores:
        samples.portal_runs(store)
        samples.misleading_runs(store)
        for module in samples.panel_modules():
            if hasattr(module, "log_runs"):
                module.log_runs(store)
        _shown_stores[is_postgres] = store
    return _shown_stores[is_postgres]


@pytest.fixture(scope="module")
def link(shown_store):
    with browsers.serving(shown_store) as printed:
        yield printed


@pytest.fixture(scope="module")
def watched_page(browser):
    """One page for a module's tests, since loading it takes longer than most of them, and the faults seen in it."""
    from tests.server.driving import PATIENCE_MILLIS  # only these tests need Playwright

    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MILLIS)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on(
            "request",
            lambda request: re.match(r"http://127.0.0.1:|file:|data:", request.url) or faults.append(request.url),
        )
        yield page, faults


@pytest.fixture
def portal(watched_page, link):
    from tests.server.driving import Portal

    page, faults = watched_page
    faults.clear()
    yield Portal(page, link)
    assert not faults


@pytest.fixture(scope="session")
def team(team_servers, tmp_path_factory):
    with contextlib.closing(Team(tmp_path_factory.mktemp("team") / "metrana.db", team_servers)) as team:
        yield team


@pytest.fixture
def own_spool(tmp_path, monkeypatch):
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"
