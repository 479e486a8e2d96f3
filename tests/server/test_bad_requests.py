import json

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from metrana.server import create_app, limits
from tests.server.samples import NAMES, SCOPE

JSON = {"Content-Type": "application/json"}
LIST, BUCKETS = "rl-environments:list", "rl-environment-float-series-buckets:list"
AGGREGATE, DEFINITIONS = "rl-environment-series:aggregate", "rl-attribute-definitions:list"
REWARD = "reward(scale=ENV_STEP)"
LINES = {
    "rangeSelector": {"episodeRange": {}},
    "seriesExpression": f"{REWARD}:avg",
    "aggregations": ["RL_ENVIRONMENTS_AGGREGATION_AVG"],
}
SLICE = {"environments": ["env-01"], "seriesQueries": [REWARD]}

REFUSALS = [
    ("rl-info:get", {"run": "ppo-seed4"}, 404, "ppo-seed3"),
    ("rl-info:get", {"run": 5}, 400, "run: Input should be a valid string"),
    ("rl-info:get", {"run": "a\0b"}, 400, "NUL"),
    ("rl-info:get", {"runn": "a"}, 400, "runn: there is no such field"),
    ("rl-info:got", {}, 404, "/v1/rl-info:got"),
    (LIST, {"limit": "ten"}, 400, "limit: must be an integer"),
    (LIST, {"limit": True}, 400, "limit: must be an integer"),
    (LIST, {"limit": limits.MAX_PAGE + 1}, 400, "10000"),
    (LIST, {"offset": "-1"}, 400, "offset"),
    (LIST, {"scaleSelector": {"episode": 1, "rlStep": 1}}, 400, "exactly one of episode and rlStep"),
    (LIST, {"filter": "attr(a) = = 1"}, 400, "^"),
    (LIST, {"filter": 'attr(a) ~= "("'}, 400, "RE2"),
    (LIST, {"filter": "(" * 5000}, 400, "nest"),
    (LIST, {"run": "plain", "seriesSummaries": ["loss:avg"]}, 400, "NAME(scale=EPISODE)"),
    (LIST, {"attributePaths": ["a"] * (limits.MAX_LIST_ITEMS + 1)}, 400, "at most 1000"),
    ("rl-environment-attributes:list", {"environment": "env-7"}, 404, "env-07"),
    (DEFINITIONS, {"resumeToken": "nonsense"}, 400, "resumeToken"),
    (DEFINITIONS, {"attrFilter": {"kinds": ["STRING"]}}, 400, "ATTR_KIND_STRING"),
    (f"{DEFINITIONS}-across-runs", {"runs": []}, 400, "at least 1"),
    (f"{DEFINITIONS}-across-runs", {"runs": ["odd"] * 101}, 400, "at most 100"),
    ("rl-environment-metric-definitions:browse", {}, 400, "environments: Field required"),
    (BUCKETS, {**SLICE, "environments": NAMES}, 400, "useSpecializedRlSeriesBuckets"),
    (BUCKETS, {**SLICE, "environment": "env-02"}, 400, "exactly one of environment and environments"),
    (BUCKETS, {**SLICE, "bucketsCount": 5001}, 400, "5000"),
    (AGGREGATE, {**LINES, "bucketsCount": 5, "bucketWidth": 5}, 400, "bucket"),
    (AGGREGATE, {**LINES, "seriesExpression": REWARD}, 400, "function"),
    (AGGREGATE, {**LINES, "filter": "attr(latest_episode) > 1"}, 400, "latest_episode"),
    (AGGREGATE, {**LINES, "groupings": ["atr(config/map)"]}, 400, "^"),
    (AGGREGATE, {**LINES, "rangeSelector": {"episodeRange": {"fromStep": 5, "toStep": 1}}}, 400, "ends before"),
]


@pytest.mark.parametrize(("name", "body", "status", "cause"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_names_its_cause(rpc, name, body, status, cause):
    answer = rpc(name, status, **body)
    assert answer["code"] == {400: "invalid_argument", 404: "not_found"}[status]
    assert cause in answer["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000, b'{"run": "\\ud800"}', b'{"run": %s}' % (b"9" * 5000)],
    ids=range(8),
)
def test_a_body_that_is_no_request(http, body):
    response = http.post("/v1/rl-info:get", content=body, headers=JSON)
    assert (response.status_code, response.json()["code"]) == (400, "invalid_argument")


def test_wrong_method_or_media_type(http):
    assert http.get("/v1/rl-info:get").json()["code"] == "method_not_allowed"
    assert "application/json" in http.post("/v1/rl-info:get", data={"run": "odd"}).json()["message"]


def test_the_body_has_a_limit_whether_or_not_it_states_its_length(http):
    request = json.dumps({**SCOPE, "run": "odd"}).encode()
    assert http.post("/v1/rl-info:get", content=request.ljust(limits.MAX_BODY_BYTES), headers=JSON).status_code == 200
    too_long = request.ljust(limits.MAX_BODY_BYTES + 1)
    for content in (too_long, iter([too_long])):
        response = http.post("/v1/rl-info:get", content=content, headers=JSON)
        assert (response.status_code, response.json()["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("limit", "name", "body", "status", "cause"),
    [
        ({"max_series": 11}, AGGREGATE, {**LINES, "groupings": ["attr(environment_id)"]}, 400, "11"),
        ({"max_points": 203}, AGGREGATE, LINES, 400, "203"),
        ({"max_points": 3}, BUCKETS, SLICE, 400, "3"),
        ({"max_points": 23}, LIST, {"attributePaths": ["config/map", "config/difficulty"]}, 400, "23"),
        ({"timeout_secs": 1e-6}, AGGREGATE, LINES, 422, "second"),
    ],
)
def test_results_and_time_have_limits(control_store, limit, name, body, status, cause):
    with TestClient(create_app(control_store, **limit), base_url="http://localhost") as http:
        response = http.post(f"/v1/{name}", json={**SCOPE, "run": "ppo-seed3", **body})
    assert response.status_code == status
    assert cause in response.json()["message"]


# Each valid, so that one spoilt field gets as far into the server as it can.
_FILTER = {"attrFilter": {"kinds": ["ATTR_KIND_INT"], "regex": "c", "prefixPath": "config"}}
_PLACE = {"scaleSelector": {"episode": "3"}}
_RUN = {**SCOPE, "run": "ppo-seed3"}
_PAGE = {"limit": 2, "resumeToken": "", "directory": ""}
_METRICS = {"metricNamePrefixes": ["r"], "regex": "e", "scales": ["EPISODE"], **_PAGE}
_TABLE = {"filter": "attr(config/difficulty) > 0", "orderBy": f"{REWARD}:max DESC", "offset": 0, "limit": 3}
VALID = {
    f"/v1/{LIST}": {**_RUN, **_PLACE, **_TABLE, "seriesSummaries": [f"{REWARD}:avg"], "attributePaths": ["note"]},
    "/v1/rl-environment-attributes:browse": {**_RUN, **_FILTER, "environment": "env-00", "episode": 1, "directory": ""},
    "/v1/rl-attribute-definitions:browse": {**_RUN, **_FILTER, **_PAGE, "environment": "env-00"},
    "/v1/rl-environment-metric-definitions:browse": {**_RUN, **_METRICS, "environments": ["env-00"]},
    "/v1/rl-environment-metric-definitions:browse-across-runs": {**SCOPE, **_METRICS, "runs": ["odd"]},
    f"/v1/{BUCKETS}": {**_RUN, **_PLACE, **SLICE, "bucketsCount": 2, "useSpecializedRlSeriesBuckets": True},
    f"/v1/{AGGREGATE}": {
        **_RUN,
        **LINES,
        "rangeSelector": {"rlStepRange": {"fromStep": 0, "toStep": 3}},
        "groupings": ["attr(config/map)"],
        "filter": f"{REWARD}:max > 2",
        "bucketWidth": 2,
    },
    "/private/call": {
        **SCOPE,
        "method": "fetch_rl_envs",
        "arguments": {"run": "odd", "at": {"type": "RLStep", "values": [0]}, "attributes": ["other/size"], "skip": 0},
    },
}
_NEAR_MISSES = [
    *("", "\0", "\ud800", "odd", "plain", "env-11", "environment_id", "current_episode", "kinds/tags", "ML_STEP"),
    *("attr(kinds/tags)", "attr(kinds/start)", "label(agent)", "bins(config/difficulty, [0, 2])", "attr(a) EXISTS"),
    *(REWARD, f"{REWARD}:std", "episode_return(scale=EPISODE)", "compare_runs", "list_run_attributes", "EpisodeRange"),
    *(0, -1, 2**53, 2**63, str(2**53), 0.5, 1e308, float("nan"), float("inf"), None, True),
]
_VALUES = st.sampled_from(_NEAR_MISSES) | st.recursive(
    st.sampled_from(_NEAR_MISSES) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def spoilt(value, draw):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 19)):
        copy = value.copy()
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy[key] = spoilt(value[key], draw)
        return copy
    return draw(_VALUES)


@pytest.mark.parametrize("path", VALID)
def test_no_request_is_a_server_error(http, path):
    assert http.post(path, json=VALID[path]).status_code == 200

    @settings(max_examples=40)
    @given(st.data())
    def check(data):
        response = http.post(path, content=json.dumps(spoilt(VALID[path], data.draw)), headers=JSON)
        assert response.status_code in (200, 400, 404)
        assert response.status_code == 200 or set(response.json()) == {"code", "message"}

    check()
