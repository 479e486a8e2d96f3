import pytest
from fastapi.testclient import TestClient

import metrana
from metrana.server import create_app
from tests.store.released_formats import restore


@pytest.fixture
def ask(store):
    with TestClient(create_app(store, wait=True), base_url="http://localhost") as http:

        def post(route, **body):
            response = http.post(f"/private/{route}", json=body)
            assert response.status_code == 200, response.text
            return response.json()

        yield post


def test_a_runs_stamp_changes_with_its_own_data_only(ask, store):
    assert not ask("store")["exists"]
    metrana.init("watched", store=store).close()
    first = ask("store", run="watched")
    metrana.init("other", store=store).close()
    second = ask("store", run="watched")
    assert (second["stamp"] != first["stamp"], second["run"]) == (True, first["run"])
    with metrana.init("watched", store=store, resume_strategy="allow") as run:
        run.log("loss", 1.0)
    assert ask("store", run="watched")["run"]["stamp"] != first["run"]["stamp"]


def test_a_store_of_an_older_format_is_surveyed(ask, store):
    restore("0002", store)
    ((workspace, project), *_) = ask("store")["projects"]
    scope = {"workspace": workspace, "project": project}
    names = ask("call", **scope, method="fetch_runs", arguments={})["columns"][0]["values"]
    assert ask("store", **scope, run="traced")["run"]["texts"] == ["note"]
    assert "reward" in {one["metric_name"] for one in ask("series", **scope, runs=names)}
    assert any(one["path"].startswith("config/") for one in ask("runs", **scope)["attributes"])
