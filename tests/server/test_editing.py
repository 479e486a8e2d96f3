"""Who may change tags and notes through the portal, and what a browser holds once it has signed in."""

import httpx
import pytest
from fastapi.testclient import TestClient

import metrana
from metrana.query import QueryClient
from metrana.server import create_app
from metrana.server.editing import EditKeys
from tests.server.team import WORKSPACE


@pytest.fixture
def editing(store):
    metrana.init("run", store=store, tags="draft").close()
    app = create_app(store)
    app.state.edit_keys = keys = EditKeys()
    with TestClient(app, base_url="http://localhost", headers={"Metrana-Edit-Key": keys.lasting}) as http:
        yield http, http.post("/private/store", json={"run": "run"}).json()["run"]["uid"]


def annotations(store, name="run", **place):
    with QueryClient(store, **place) as client:
        attributes = client.list_run_attributes(name)
    return attributes.get("sys/tags"), attributes.get("sys/notes")


def test_an_edit_follows_a_rename_and_shows_at_the_next_look(editing, store):
    http, uid = editing
    metrana.rename_run("run", "renamed", store=store)
    metrana.init("run", store=store).close()
    stamps = set()
    for change in ({"add": ["paper"]}, {"remove": ["draft", "paper"]}, {"notes": "Figure 2"}):
        assert http.post("/edit", json={"uid": uid, **change}).status_code == 204
        stamps.add(http.post("/private/store", json={"run": "renamed"}).json()["run"]["stamp"])
    assert (len(stamps), annotations(store, "renamed")[1], annotations(store)) == (3, "Figure 2", (None, None))


def test_notes_that_changed_meanwhile_are_not_written_over(editing, store):
    http, uid = editing
    metrana.set_notes("run", "theirs", store=store)
    refused = http.post("/edit", json={"uid": uid, "add": ["paper"], "notes": "mine"})
    assert (refused.status_code, annotations(store)) == (400, ({"draft"}, "theirs"))
    assert http.post("/edit", json={"uid": uid, "notes": "mine", "notesBefore": "theirs"}).status_code == 204


def test_no_other_site_and_no_plain_portal_can_edit(editing, store):
    http, uid = editing
    body, elsewhere = f'{{"uid": "{uid}", "add": ["x"]}}', {"Origin": "http://localhost:1"}
    for status, headers in (
        (415, {"Content-Type": "text/plain"}),
        (415, {"Content-Type": "application/x-www-form-urlencoded"}),
        (415, {}),
        (403, {"Content-Type": "application/json", "Sec-Fetch-Site": "same-site"}),
    ):
        assert http.post("/edit", content=body, headers=elsewhere | headers).status_code == status
    preflight = http.options("/edit", headers={**elsewhere, "Access-Control-Request-Method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers
    with TestClient(create_app(store), base_url="http://localhost") as plain:
        assert "changes nothing" in plain.post("/edit", json={"uid": uid, "add": ["x"]}).json()["message"]
    assert annotations(store) == ({"draft"}, None)


def test_others_on_the_machine_read_but_do_not_edit(editing, store):
    http, uid = editing
    keys = http.app.state.edit_keys
    del http.headers["Metrana-Edit-Key"]
    for offered in ("", "guess", keys.single_use):
        refused = http.post("/edit", json={"uid": uid, "add": ["x"]}, headers={"Metrana-Edit-Key": offered})
        assert (refused.status_code, "link for editing" in refused.json()["message"]) == (403, True)
    assert annotations(store) == ({"draft"}, None)
    assert http.post("/v1/rl-info:get", json={"run": "run"}).status_code == 200
    offers = "", "é", keys.single_use, keys.single_use, keys.lasting, keys.lasting
    redeemed = [http.post("/edit-key", json={"key": key}).json().get("key") for key in offers]
    assert redeemed == [None, None, keys.lasting, None, keys.lasting, keys.lasting]


def test_a_team_lets_the_owner_and_administrators_edit(team):
    metrana.init("annotated", **team.place("alice")).close()
    visit = {"workspace": WORKSPACE, "run": "annotated"}
    uid = team.request("alice", "POST", "/private/store", json=visit).json()["run"]["uid"]
    for user, status in {
        None: 401,
        "former": 401,
        "reader": 403,
        "bob": 403,
        "outsider": 403,
        "alice": 204,
        "admin": 204,
    }.items():
        edit = {"workspace": WORKSPACE, "uid": uid, "add": [str(user)]}
        assert team.request(user, "POST", "/edit", json=edit).status_code == status, user
    assert annotations(team.database, "annotated", workspace_name=WORKSPACE)[0] == {"alice", "admin"}


def test_neither_half_of_a_browsers_token_is_of_use_alone(team):
    token = team.new_token("visitor")
    with httpx.Client(base_url=team.url, trust_env=False, timeout=120) as browser:
        answer = browser.post("/sign-in", json={}, headers={"Authorization": f"Bearer {token}"})
        key, cookie = answer.json()["key"], answer.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=strict" in cookie and token not in cookie

        def status(**params):
            return browser.post("/private/store", json={}, params=params).status_code

        assert [status(key=key), status(), status(key=key[:-2]), status(key="é")] == [200, 401, 401, 401]
        assert team.request(None, "POST", "/private/store", json={}, params={"key": key}).status_code == 401
        assert browser.post("/sign-out", json={}).status_code == 204
        assert status(key=key) == 401
