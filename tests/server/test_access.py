"""Who may read and change what on a team's server. The routes come from the application, so none can be missed."""

import inspect
import json
import typing
import uuid

import numpy as np
import pydantic
import pytest
from fastapi.routing import iter_route_contexts

import metrana
from metrana.model.errors import QueryNotFoundError, QueryValueError, RefusedError
from metrana.query import QueryClient, RLStep
from metrana.read import values
from metrana.server import create_team_app
from metrana.server.writing import _ERRANDS
from metrana.store.lookup import find_run
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.questions import QUESTIONS
from metrana.store.server_connection import ROUTES
from metrana.transfer import export_runs
from tests.cli.test_commands import invoke, records
from tests.server.team import WORKSPACE
from tests.write.stored import Stored, run_names

pytestmark = pytest.mark.usefixtures("own_spool")

RUN = "secret-run"
# A value for each field that some route's request needs.
FIELDS = {
    "workspace": WORKSPACE,
    "run": RUN,
    "runs": [RUN],
    "environment": "env-0",
    "environments": ["env-0"],
    "episode": 0,
    "episodes": [["env-0", 0]],
    "name": "camera",
    "series_queries": ["reward"],
    "series_expression": "episode_reward:avg",
    "range_selector": {"rlStepRange": {}},
    "aggregations": ["RL_ENVIRONMENTS_AGGREGATION_AVG"],
    "method": "get_rl_info",
    "arguments": {"run": RUN},
    "metric": "loss",
    "first": 0,
    "last": 1,
    "width": 1,
}
OPTIONAL_FIELDS = {
    "/v1/rl-environment-float-series-buckets:list": {"environment": "env-0", "scaleSelector": {"episode": 0}},
    "/private/csv": {"method": "fetch_rl_envs"},
}
SETTINGS = {"project": "default", "max_series": 9, "max_points": 9, "timeout_secs": None, "evaluation": None}


@pytest.fixture(scope="module")
def alices(team):
    """The uid of a closed run of Alice's, with a video and a trace that are both named `camera`."""
    with metrana.init(RUN, **team.place("alice")) as run:
        for rl_step in range(30):
            rewards = np.ones((1, 2))
            run.log_rollout(rewards, rewards > 0, rl_step=rl_step, time_axis=0, traces={"camera": rewards})
        run.log("loss", 1.0)
        run.log_video("camera", np.zeros((2, 16, 16, 3), np.uint8), env_id="env-0", episode=0)
    return find_run(team.database, RUN, workspace_name=WORKSPACE).uid


@pytest.fixture(scope="module")
def routes(team):
    contexts = list(iter_route_contexts(create_team_app(team.database).routes))
    assert {"/", "/portal", "/openapi.json", "/private/call", f"{ROUTES}/batches"} < {one.path for one in contexts}
    return contexts


def reading_requests(routes):
    """For each route of the JSON API and of the portal: a request about Alice's run."""
    for route in routes:
        if route.path.startswith(("/v1/", "/private/")):
            hints = [one.annotation for one in inspect.signature(route.endpoint, eval_str=True).parameters.values()]
            fields = next(filter(None, map(_model_in, hints))).model_fields
            body = {name: FIELDS[name] for name, field in fields.items() if field.is_required() or name == "workspace"}
            body |= OPTIONAL_FIELDS.get(route.path, {})
            (method,) = route.methods
            content = {"params": body} if method == "GET" else {"json": body}
            yield method, route.path, content


def _model_in(hint):
    if inspect.isclass(hint) and not typing.get_args(hint) and issubclass(hint, pydantic.BaseModel):
        return hint
    return next(filter(None, map(_model_in, typing.get_args(hint))), None)


def call(team, user, name, *arguments, **settings):
    body = values.encode((name, {"workspace": WORKSPACE, **SETTINGS, **settings}, arguments, {}), as_arguments=True)
    return team.post(user, "calls", body)


def heartbeat(uid, writer=None):
    return wire.encode(Envelope(uid, writer or uuid.uuid4().hex, 0, 0, 0, 0), Batch())


def test_every_route_needs_a_live_token_even_on_loopback(team, routes):
    for route in (one for one in routes if one.path not in ("/", "/docs", "/portal", "/sign-out")):
        path = route.path
        for method in route.methods or ["GET"]:
            for user, query in ((None, {}), ("former", {}), (None, {"token": team.tokens["admin"]})):
                response = team.request(user, method, path, params=query, json={})
                assert response.status_code == 401, (path, user)
            assert team.request("reader", method, path, json={}).status_code != 401, path


def test_the_page_itself_needs_no_token_and_a_browser_is_never_asked_for_a_password(team):
    assert [team.request(None, "GET", path).status_code for path in ("/", "/portal/main.js")] == [200, 200]
    assert team.request(None, "GET", "/openapi.json").headers["WWW-Authenticate"].startswith("Bearer")


def test_a_reader_may_use_every_reading_route_and_another_workspace_none(team, routes, alices):
    requests = list(reading_requests(routes))
    assert sum("video" in path for _, path, _ in requests) == 1
    answers = {path: team.request("reader", method, path, **content) for method, path, content in requests}
    assert {path: answer.text for path, answer in answers.items() if answer.status_code != 200} == {}
    for method, path, content in requests:
        refused = team.request("outsider", method, path, **content)
        if path == "/private/store":  # tells the page which workspace it may go to
            assert refused.json()["projects"] == [] and [WORKSPACE, "default"] in answers[path].json()["projects"]
        else:
            assert refused.status_code == 403 and "limited to the workspace" in refused.text, path


@pytest.mark.parametrize("name", ["export", "export.csv"])
def test_a_reader_exports_what_the_database_does_and_another_workspace_nothing(team, alices, tmp_path, name):
    def files(path):
        return {file.name: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}

    direct, served, refused = (tmp_path / side / name for side in ("direct", "served", "refused"))
    written = export_runs(RUN, direct, store=team.database, workspace_name=WORKSPACE)
    assert export_runs(RUN, served, **team.place("reader")) == written and files(served) == files(direct)
    with pytest.raises(RefusedError, match="limited to the workspace"):
        export_runs(RUN, refused, **team.place("outsider"))
    with pytest.raises(QueryNotFoundError, match=f"Did you mean '{RUN}'"):
        export_runs("secret-rum", refused, **team.place("reader"))
    assert not refused.exists()


def test_a_limited_token_learns_nothing_of_other_workspaces(team, alices):
    with QueryClient(team.store("outsider"), workspace_name="elsewhere") as client:
        assert WORKSPACE not in client.fetch_workspaces()
        with pytest.raises(QueryNotFoundError) as raised:
            client.get_rl_info(RUN)
        assert WORKSPACE not in str(raised.value)
        with pytest.raises(RefusedError, match="limited to the workspace 'elsewhere'"):
            client.scoped(workspace_name=WORKSPACE).get_rl_info(RUN)
    for which in ({"uid": alices}, {"name": RUN}):
        with pytest.raises(RefusedError, match="limited to the workspace"):
            find_run(**team.place("outsider"), **which)
    assert b"RLInfo" in call(team, "reader", "get_rl_info", RUN).content
    twice = call(team, "outsider", "get_rl_info", RUN, workspace="elsewhere", workspace_name=WORKSPACE)
    assert b"RLInfo" not in twice.content and b"cannot read the call" in twice.content


def test_a_call_runs_only_queries_and_checks_its_arguments_again(team, alices):
    for name in ("close", "scoped", "engine", "_reader", "os:getcwd", "metrana.read.values:import_ours"):
        assert b"has no call" in call(team, "admin", name).content
    vars(at := RLStep(0))["number"] = "zero"
    with QueryClient(**team.place("reader")) as client, pytest.raises((QueryValueError, TypeError), match="number"):
        client.fetch_rl_envs(RUN, at=at)


NO_RUN_CHANGES = ("greet", "find_run", "reclaim_space")  # every other errand changes a run, such as by tagging it
REFUSALS = {
    "bob": "belongs to 'alice'",
    "reader": "only reads",
    "outsider": "limited to the workspace",
    "former": "revoked",
}


@pytest.mark.parametrize(("user", "reason"), REFUSALS.items())
def test_nobody_else_changes_a_run(team, alices, user, reason):
    before, place = team.everything_stored(), team.place(user)
    for attempt in (
        lambda: metrana.init(RUN, resume_strategy="allow", tags=["mine"], **place),
        lambda: metrana.init(RUN, rewind_to_rl_step=3, **place),
        lambda: metrana.rename_run(RUN, "mine", **place),
        lambda: metrana.delete_run(RUN, force=True, **place),
    ):
        with pytest.raises(RefusedError, match=reason):
            attempt()
    assert reason in team.deliver(user, heartbeat(alices)).json()["message"]
    given = {"run": alices, "writer": uuid.uuid4().hex, "name": RUN, "project": "default", "workspace": WORKSPACE}
    given["add"], by_type = ["a tag"], {str: "x", int: 0, bool: True, list: []}
    changes = {f"questions/{name}": (question.answer, 1) for name, question in QUESTIONS.items()}
    changes |= {f"errands/{name}": (errand, 2) for name, errand in _ERRANDS.items() if name not in NO_RUN_CHANGES}
    for route, (function, skipped) in changes.items():
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())[skipped:]
        kinds = {one.name: typing.get_origin(one.annotation) or one.annotation for one in parameters}
        arguments = {key: given.get(key, by_type.get(kind)) for key, kind in kinds.items()}
        assert reason in team.post(user, route, json.dumps(arguments)).json()["message"], route
    with pytest.raises(RefusedError):
        metrana.reclaim_space(team.store(user))
    assert team.everything_stored() == before


def test_a_limited_token_creates_runs_only_in_its_workspace(team, alices):
    with pytest.raises(RefusedError, match="limited to the workspace"):
        metrana.init("new", **team.place("outsider"))
    team.tokens["visitor"] = team.new_token("visitor --write --workspace annex")
    metrana.init("visit", store=team.store("visitor"), workspace_name="annex").close()
    uid = find_run(team.database, "visit", workspace_name="annex").uid
    again = {"run": uid, "writer": uid, "name": RUN, "project": "default", "workspace": WORKSPACE}
    again |= dict.fromkeys(["experiment", "description", "rl_step"])
    assert team.post("visitor", "questions/create_run", json.dumps(again)).status_code == 403


@pytest.mark.parametrize("user", ["alice", "admin"])
def test_the_owner_and_an_administrator_change_a_run_which_keeps_its_owner(team, user):
    name, place = f"changed-by-{user}", team.place(user)
    with metrana.init(name, **team.place("alice")) as run:
        for rl_step in range(3):
            run.log_rl_environment_step("r", rl_step, rl_step, episode=0)
    with metrana.init(name, rewind_to_rl_step=1, tags=["again"], **place) as run:
        run.log_rl_environment_step("r", 7, 2, episode=0)
    metrana.rename_run(name, name := f"renamed-by-{user}", **place)
    stored, sibling = Stored(team.database, name), Stored(team.database, f"{name}.rewound-1")
    assert (stored.values(), sibling.values(), stored.attributes["sys/tags"]) == ([0, 1, 7], [2], {"again"})
    assert stored.owner == sibling.owner == "alice"
    with pytest.raises(RefusedError, match="belongs to 'alice'"):
        metrana.delete_run(f"{name}.rewound-1", **team.place("bob"))
    assert metrana.delete_run(name, **place) == [name, f"{name}.rewound-1"]
    assert name not in run_names(team.database)


def test_a_run_with_no_owner_needs_an_administrator(team):
    metrana.init("reused", **team.place("alice")).close()
    metrana.delete_run("reused", **team.place("alice"))
    metrana.init("reused", store=team.database, workspace_name=WORKSPACE).close()
    with pytest.raises(RefusedError, match="has no owner"):
        metrana.init("reused", resume_strategy="allow", **team.place("alice"))
    metrana.init("reused", resume_strategy="allow", **team.place("admin")).close()
    with pytest.raises(RefusedError, match="has no owner"):
        metrana.delete_run("reused", **team.place("alice"))


def test_a_writer_is_bound_to_its_user(team):
    metrana.init("bound", **team.place("alice")).close()
    data = heartbeat(find_run(team.database, "bound", workspace_name=WORKSPACE).uid)
    assert team.deliver("alice", data).status_code == 200
    assert "was started by 'alice'" in team.deliver("admin", data).json()["message"]


def test_tokens_are_stored_hashed_and_listed_without_their_secrets(team):
    listed = records("tokens list", team.database)
    shown = {row["user"]: (row["role"], row["workspace"], row["revoked_at"] is not None) for row in listed}
    assert shown["outsider"] == ("admin", "elsewhere", False) and shown["former"] == ("admin", None, True)
    assert (shown["reader"][0], shown["alice"][0]) == ("read", "write")
    text = "".join(team.everything_stored()) + json.dumps(listed)
    assert not [token for token in team.tokens.values() if token[4:] in text]
    again = invoke(f"tokens revoke {team.tokens['former']}", team.database)
    assert again.exit_code == 1 and "no live token" in again.stderr and team.tokens["former"] not in again.stderr
