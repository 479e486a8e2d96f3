import json
import statistics

import pytest

from tests.server.samples import MOMENT

BUCKETS = "rl-environment-float-series-buckets:list"
AGGREGATE = "rl-environment-series:aggregate"
METRICS = "rl-environment-metric-definitions"
AVG = "RL_ENVIRONMENTS_AGGREGATION_AVG"


def documented(http, name, text):
    response = http.post(f"/v1/{name}", content=text, headers={"Content-Type": "application/json"})
    assert response.status_code == 200, response.text
    return response.json()


def test_documented_listing(http):
    text = r"""{
      "workspace": "my-workspace",
      "project": "control",
      "run": "ppo-seed3",
      "scaleSelector": {"episode": "200"},
      "filter": "attr(config/map) == \"maze-large\" AND episode_return(scale=EPISODE):max > 150",
      "orderBy": "episode_return(scale=EPISODE):max DESC",
      "attributePaths": ["config/map", "config/difficulty"],
      "seriesSummaries": ["episode_return(scale=EPISODE):max", "episode_length(scale=EPISODE):avg"],
      "limit": "50"
    }"""
    answer = documented(http, "rl-environments:list", text)
    rows = answer["environments"]
    assert answer["totalCount"] == "6"
    assert [row["environmentId"] for row in rows] == ["env-11", "env-09", "env-07", "env-05", "env-03", "env-01"]
    assert [row["seriesSummaries"][0]["value"] for row in rows] == [247.5, 240, 220, 200, 180, 160]
    assert rows[0]["currentEpisode"] == "150"
    assert rows[2] == {
        "environmentId": "env-07",
        "latestEpisode": "203",
        "latestRlStep": "101",
        "currentEpisode": "200",
        "seriesSummaries": [
            {"seriesSummary": "episode_return(scale=EPISODE):max", "value": 220},
            {"seriesSummary": "episode_length(scale=EPISODE):avg", "value": 4},
        ],
        "attributes": [
            {"path": "config/map", "stringValue": "maze-large"},
            {"path": "config/difficulty", "intValue": "2"},
        ],
    }


def test_documented_attributes(http):
    text = """{"workspace": "my-workspace", "project": "control", "run": "ppo-seed3", "environment": "env-07",
               "episode": "120"}"""
    assert documented(http, "rl-environment-attributes:list", text) == {
        "attributes": [
            {"path": "config/difficulty", "intValue": "2"},
            {"path": "config/map", "stringValue": "maze-large"},
        ]
    }


def test_documented_buckets(http):
    text = """{
      "workspace": "my-workspace",
      "project": "control",
      "run": "ppo-seed3",
      "environments": ["env-07", "env-11"],
      "scaleSelector": {"episode": "120"},
      "seriesQueries": ["reward(scale=ENVIRONMENT_STEP)"],
      "bucketsCount": "500",
      "useSpecializedRlSeriesBuckets": true
    }"""
    layout = documented(http, BUCKETS, text)["rlSeriesOnEpisodeSelector"]
    first, second = layout.pop("series")
    assert layout == {"firstStep": "0", "lastStep": "3", "stepsPerBucket": "1", "bucketsCount": "4"}
    rewards = [127, 127.25, 127.5, 127.75]
    assert first == {
        "definition": {"regular": {"metricName": "reward", "scale": "ENVIRONMENT_STEP", "labels": {}}},
        "environment": "env-07",
        "bucketIndexes": ["0", "1", "2", "3"],
        "counts": ["1"] * 4,
        **dict.fromkeys(["yValues", "minValues", "maxValues"], rewards),
        **{name: [] for name in ["bucketsWithNans", "bucketsWithInfs", "bucketsWithNegInfs"]},
    }
    assert (second["environment"], second["yValues"]) == ("env-11", [reward + 4 for reward in rewards])


def test_documented_aggregate(http):
    text = """{
      "workspace": "my-workspace",
      "project": "control",
      "run": "ppo-seed3",
      "rangeSelector": {"episodeRange": {"fromStep": "0", "toStep": "500"}},
      "seriesExpression": "episode_return(scale=EPISODE):last",
      "aggregations": ["RL_ENVIRONMENTS_AGGREGATION_AVG", "RL_ENVIRONMENTS_AGGREGATION_STD"],
      "filter": "attr(config/difficulty) >= 2",
      "groupings": ["attr(config/map)"],
      "bucketsCount": "250"
    }"""
    maze, open_, unset = documented(http, AGGREGATE, text)["series"]
    assert [line["seriesKeyParts"] for line in (maze, open_, unset)] == [
        [{"stringValue": "maze-large"}],
        [{"stringValue": "open"}],
        [{"unset": True}],
    ]
    starts = range(0, 204, 3)
    returns = [
        [100 + 10 * slot + min(start + 2, last) / 4 for slot, last in [(3, 203), (7, 203), (11, 150)] if start <= last]
        for start in starts
    ]
    assert maze["firstSteps"] == [str(start) for start in starts]
    assert maze["counts"] == [str(len(values)) for values in returns]
    means, spreads = maze["aggregations"]
    assert (means["aggregation"], spreads["aggregation"]) == (AVG, "RL_ENVIRONMENTS_AGGREGATION_STD")
    assert means["values"] == pytest.approx([statistics.mean(values) for values in returns])
    assert spreads["values"] == pytest.approx([statistics.stdev(values) for values in returns])
    assert set(unset["aggregations"][1]["values"]) == {"NaN"}


def test_info(rpc):
    assert rpc("rl-info:get") == {"numberOfEnvironments": "12", "latestEpisode": "203", "latestRlStep": "101"}
    assert rpc("rl-info:get", run="plain") == {"numberOfEnvironments": "0"}


def test_listing_pages_and_takes_numbers_in_either_form(rpc):
    summaries = ["reward( scale = ENV_STEP ):MAX", "reward(scale=ENVIRONMENT_STEP):max"]
    answer = rpc("rl-environments:list", scaleSelector={"rlStep": 90}, limit=2, offset="10", seriesSummaries=summaries)
    assert answer["totalCount"] == "12"
    assert [row["seriesSummaries"] for row in answer["environments"]] == [
        [{"seriesSummary": text, "value": 191.75} for text in summaries],
        [{"seriesSummary": text} for text in summaries],
    ]


def test_a_misspelt_metric_is_a_warning_with_the_near_name(rpc):
    assert "'reward'" in rpc("rl-environments:list", seriesSummaries=["rewrd(scale=ENV_STEP):avg"])["warnings"][0]


def test_every_kind_of_attribute_by_either_route(rpc):
    expected = [
        {"path": "kinds/deep/drag", "floatValue": "-Infinity"},
        {"path": "kinds/on", "boolValue": True},
        {"path": "kinds/seed", "intValue": "4611686018427387905"},
        {"path": "kinds/start", "timestampValue": "2025-01-02T03:04:05Z"},
        {"path": "kinds/tags", "stringSetValue": {"values": ["a", "b"]}},
    ]
    listed = rpc("rl-environment-attributes:list", environment="env-00", attrFilter={"prefixPath": "kinds/"})
    table = rpc("rl-environments:list", attributePaths=[each["path"] for each in expected], limit=2)
    assert listed["attributes"] == expected
    assert [row["attributes"] for row in table["environments"]] == [expected, []]


def test_attributes_default_to_the_latest_and_filter_by_kind(rpc):
    answer = rpc("rl-environment-attributes:list", environment="env-07", attrFilter={"kinds": ["ATTR_KIND_INT"]})
    assert answer["attributes"] == [{"path": "config/difficulty", "intValue": "9"}]


def test_browsing_attributes(rpc):
    assert rpc("rl-environment-attributes:browse", environment="env-00") == {
        "attributes": [{"path": "note", "stringValue": "top"}],
        "directories": ["config", "kinds"],
    }
    inside = rpc(
        "rl-environment-attributes:browse", environment="env-00", directory="kinds", attrFilter={"regex": "on|dr"}
    )
    assert inside == {"attributes": [{"path": "kinds/on", "boolValue": True}], "directories": ["kinds/deep"]}


def test_attribute_definitions(rpc):
    difficulty = {"path": "config/difficulty", "kind": "ATTR_KIND_INT"}
    assert rpc("rl-attribute-definitions:list", environment="env-10") == {"attributeDefs": [difficulty]}
    assert rpc("rl-attribute-definitions:browse", directory="config/") == {
        "attributeDefs": [difficulty, {"path": "config/map", "kind": "ATTR_KIND_STRING"}],
        "directories": [],
    }
    floats = {"kinds": ["ATTR_KIND_FLOAT"]}
    across = rpc("rl-attribute-definitions:list-across-runs", runs=["ppo-seed3", "odd"], attrFilter=floats)
    assert [each["path"] for each in across["attributeDefs"]] == ["kinds/deep/drag", "other/size"]


@pytest.mark.parametrize(("name", "entries"), [("list", 8), ("browse", 3)])
def test_pages_add_up_to_the_whole(rpc, name, entries):
    whole = rpc(f"rl-attribute-definitions:{name}")
    pages = [rpc(f"rl-attribute-definitions:{name}", limit=1)]
    while "resumeToken" in pages[-1]:
        pages.append(rpc(f"rl-attribute-definitions:{name}", limit=1, resumeToken=pages[-1]["resumeToken"]))
    assert len(pages) == entries
    assert {field: [item for page in pages for item in page[field]] for field in whole} == whole


def test_metric_definitions(rpc):
    def names(answer):
        return [each["metricName"] for each in answer["metricDefinitions"]]

    both = ["ppo-seed3", "odd"]
    assert rpc(f"{METRICS}:list", run="odd", environments=["a"]) == {
        "metricDefinitions": [{"metricName": "info/x", "scale": "ENVIRONMENT_STEP", "labelKeys": ["agent"]}]
    }
    assert names(rpc(f"{METRICS}:list", scales=["EPISODE"], regex="ret")) == ["episode_return"]
    assert names(rpc(f"{METRICS}:list-across-runs", runs=both, metricNamePrefixes=["rew", "info/d"])) == [
        "info/deep/y",
        "reward",
    ]
    inside = rpc(f"{METRICS}:browse", run="odd", environments=["a", "b"], directory="info")
    assert (names(inside), inside["directories"]) == (["info/x"], ["info/deep"])
    top = rpc(f"{METRICS}:browse-across-runs", runs=both)
    assert (names(top), top["directories"]) == (["episode_length", "episode_return", "reward"], ["info"])


ODD = {"run": "odd", "environment": "a", "seriesQueries": ["info/x(scale=ENV_STEP)"], "bucketsCount": 5}


def test_buckets_mark_gaps_and_values_that_are_not_finite(rpc):
    layout = rpc(BUCKETS, **ODD, useSpecializedRlSeriesBuckets=True)["rlSeriesOnEpisodeSelector"]
    [series] = layout.pop("series")
    assert layout == {"firstStep": "10", "lastStep": "19", "stepsPerBucket": "2", "bucketsCount": "5"}
    assert series["definition"]["regular"]["labels"] == {"agent": "p"}
    assert series["bucketIndexes"] == ["0", "1", "4"]
    assert (series["yValues"], series["counts"]) == ([2, "NaN", 5], ["2", "0", "1"])
    assert [series[f"bucketsWith{kind}"] for kind in ("Nans", "Infs", "NegInfs")] == [["1"], ["1"], ["4"]]


def test_the_plain_layout_has_every_bucket(rpc):
    answer = rpc(BUCKETS, **ODD)
    assert (answer["firstStep"], answer["lastStep"], answer["bucketStepWidth"]) == ("10", "19", "2")
    assert answer["series"][0]["buckets"]["buckets"] == [
        {"y": 2, "stats": {"count": "2", "sum": 4, "min": 1, "max": 3}},
        {"y": "NaN", "stats": {"count": "0"}},
        {"stats": {"count": "0"}},
        {"stats": {"count": "0"}},
        {"y": 5, "stats": {"count": "1", "sum": 5, "min": 5, "max": 5}},
    ]


def test_buckets_give_the_positions_that_their_axis_lacks(rpc):
    request = {
        "environments": ["env-01"],
        "seriesQueries": ["reward(scale=ENV_STEP)"],
        "bucketsCount": 2,
        "includeTimestamps": True,
        "useSpecializedRlSeriesBuckets": True,
    }
    layout = rpc(BUCKETS, **request, scaleSelector={"rlStep": "3"})["rlSeriesOnRlStepSelector"]
    [series] = layout.pop("series")
    assert layout == {
        "firstRolloutIdx": "0",
        "lastRolloutIdx": "7",
        "rolloutIndexesPerBucket": "4",
        "bucketsCount": "2",
    }
    assert series["yValues"] == [7.375, 8.375]
    assert (series["episodes"], series["lastEnvSteps"]) == (["6", "7"], ["3", "3"])
    [series] = rpc(BUCKETS, **request, scaleSelector={"episode": 7})["rlSeriesOnEpisodeSelector"]["series"]
    assert (series["lastRlSteps"], series["lastTimestampMillis"]) == (["3", "3"], [str(MOMENT)] * 2)
    assert "episodes" not in series

    request.update(run="odd", environments=["b"], seriesQueries=["info/deep/y(scale=ENV_STEP)"])
    [series] = rpc(BUCKETS, **request, scaleSelector={"rlStep": 0})["rlSeriesOnRlStepSelector"]["series"]
    assert (series["yValues"], series["lastEnvSteps"], "episodes" in series) == ([1, 2], ["0", "1"], False)
    assert rpc(BUCKETS, **request, scaleSelector={"rlStep": 5})["rlSeriesOnRlStepSelector"]["series"] == []


def test_aggregate_keys_keep_their_types(rpc):
    request = {
        "rangeSelector": {"rlStepRange": {"fromStep": 100}},
        "seriesExpression": "episode_return(scale=EPISODE):max",
        "aggregations": [AVG],
        "bucketWidth": 2,
    }
    groupings = ["attr(config/difficulty)", 'attr(config/map) == "open"', "attr(kinds/seed)"]
    lines = rpc(AGGREGATE, **request, groupings=groupings, filter='attr(environment_id) IN ["env-00", "env-01"]')[
        "series"
    ]
    assert [(line["seriesKeyParts"], line["aggregations"][0]["values"]) for line in lines] == [
        ([{"intValue": "0"}, {"boolValue": True}, {"intValue": "4611686018427387905"}], [150.75]),
        ([{"intValue": "1"}, {"boolValue": False}, {"unset": True}], [160.75]),
    ]
    [whole] = rpc(AGGREGATE, **request)["series"]
    assert (whole["seriesKeyParts"], whole["firstSteps"], whole["counts"]) == ([], ["100"], ["11"])
    assert rpc(AGGREGATE, **request, filter="attr(config/difficulty) > 99")["series"] == []


def test_the_openapi_document_has_every_rpc_and_nothing_private(http):
    document = http.get("/openapi.json").json()
    assert len(document["paths"]) == 19
    assert all(path.startswith("/v1/") for path in document["paths"])
    assert "HTTPValidationError" not in json.dumps(document)
