"""No test here opens a socket but on loopback: other addresses are only text in an ASGI scope."""

import csv
import io
import socket
from pathlib import Path

import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

from metrana.model.errors import MetranaError, MetranaStoreError
from metrana.server import create_app, serve
from metrana.server.serving import Access
from tests.server.samples import HOSTILE

ELSEWHERE = "192.0.2.7"  # reserved for documentation


def client_of(app, reached_at="127.0.0.1"):
    async def as_reached(scope, receive, send):
        await app({**scope, "server": (reached_at, 80)}, receive, send)

    return TestClient(as_reached, base_url="http://127.0.0.1")


@pytest.fixture(scope="module")
def open_app(portal_store):
    app = create_app(portal_store, allowed_hosts=["Lab.example"])
    with app.state.client:
        yield app


@pytest.fixture(scope="module")
def locked_app(portal_store):
    app = create_app(portal_store, token="sesame")
    with app.state.client:
        yield app


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:9", "127.0.0.1:8000", "[::1]:8000", "lab.example:80"])
def test_our_own_names_are_answered(open_app, host):
    assert client_of(open_app).get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "", ELSEWHERE]
)
def test_other_names_are_refused(open_app, host):
    response = client_of(open_app).post("/v1/rl-info:get", json={"run": "walk"}, headers={"Host": host})
    assert (response.status_code, response.json()["code"]) == (403, "permission_denied")


def test_without_a_token_only_loopback_is_answered(open_app):
    response = client_of(open_app, ELSEWHERE).get("/")
    assert response.status_code == 403
    assert "token" in response.json()["message"]


@pytest.mark.parametrize(
    "path", ["/", "/docs", "/openapi.json", "/portal/main.js", "/private/store", "/v1/rl-info:get"]
)
def test_a_token_guards_every_route(locked_app, path):
    http = client_of(locked_app, ELSEWHERE)
    for headers in (
        {},
        {"Authorization": "Bearer sesam"},
        {"Authorization": b"Bearer \xe9"},
        {"Cookie": "metrana-token-="},
    ):
        assert http.get(f"{path}?token=wrong", headers=headers).status_code == 401


def test_a_token_is_taken_from_a_header_or_from_the_link(locked_app):
    http = client_of(locked_app, ELSEWHERE)
    headers = {"Authorization": "Bearer sesame", "Host": ELSEWHERE}
    assert http.post("/v1/rl-info:get", json={"run": "walk"}, headers=headers).json()["numberOfEnvironments"] == "31"
    assert http.get("/", headers={**headers, "Host": "other.example"}).status_code == 403
    assert str(http.get("/?token=sesame").url) == "http://127.0.0.1/"
    assert http.post("/private/store", json={}).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", ELSEWHERE, "lab.example"])
def test_any_address_but_loopback_gets_a_token(host, monkeypatch):
    monkeypatch.delenv("METRANA_TOKEN", raising=False)
    access = Access.of(host, None)
    assert len(access.token) >= 32
    assert access.token != Access.of(host, None).token
    assert access.link(5).endswith(f":5/?token={access.token}")
    monkeypatch.setenv("METRANA_TOKEN", "chosen")
    assert Access.of(host, None).token == "chosen"


def test_loopback_needs_none(monkeypatch):
    monkeypatch.delenv("METRANA_TOKEN", raising=False)
    links = [Access.of(host, None).link(5) for host in ("127.0.0.2", "localhost", "::1")]
    assert links == ["http://127.0.0.2:5/", "http://localhost:5/", "http://[::1]:5/"]


def test_serving_says_what_stands_in_its_way(portal_store, tmp_path):
    with pytest.raises(MetranaStoreError, match=r"absent\.db"):
        serve(tmp_path / "absent.db", port=0, open_browser=False)
    assert not list(tmp_path.iterdir())
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(MetranaError, match="Try another port"):
        serve(portal_store, port=taken.getsockname()[1], open_browser=False)
    with pytest.raises(MetranaError, match="token must be"):
        create_app(portal_store, token="")


def test_the_servers_connections_cannot_write(http):
    with http.app.state.client.engine.connect() as connection, pytest.raises(sa.exc.DBAPIError, match=r"read.?only"):
        connection.exec_driver_sql("DELETE FROM mt_runs")


def test_only_the_portals_files_are_served(open_app):
    http = client_of(open_app)
    assert http.get("/portal/%2e%2e/app.py").status_code == 404
    assert http.get("/portal/%00").status_code == 404
    assert "MIT" in http.get("/portal/vendor/uplot/LICENSE").text
    assert "default-src 'self'" in http.get("/").headers["Content-Security-Policy"]


def test_the_page_has_no_way_to_turn_text_into_markup():
    import metrana.server

    scripts = list((Path(metrana.server.__file__).parent / "portal").rglob("*.js"))
    assert len(scripts) > 10
    for script in scripts:
        assert not any(sink in script.read_text("utf-8") for sink in ("innerHTML", "outerHTML", "AdjacentHTML"))


def test_csv_text_cannot_become_a_formula(open_app):
    arguments = {"run": HOSTILE[0], "attributes": ["=1+1"], "filter": 'attr(environment_id) == "=1+1"'}
    response = client_of(open_app).post(
        "/private/csv", json={"project": "hostile", "method": "fetch_rl_envs", "arguments": arguments}
    )
    header, row = csv.reader(io.StringIO(response.text))
    assert (header[-1], row) == ("'=1+1", ["'=1+1", "0", "0", "0", "'=1+1"])
