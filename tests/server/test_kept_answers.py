"""What the server keeps for the portal is what a new query would give, whatever happens to the run."""

import numpy as np
import pytest
from fastapi.testclient import TestClient

import metrana
from metrana.query import QueryClient, RLStepRange
from metrana.read import curves
from metrana.read.sql import episode_pages, result_points
from metrana.server import create_app, results
from tests.server.team import WORKSPACE

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

IDS = ["a", "b", "c"]
RETURN = "episode_reward(scale=EPISODE):avg"
CURVES = [
    ("aggregate_rl_episodes", {"series": RETURN, "aggregations": ["median", "max"], "group_by": ["label(agent)"]}),
    ("aggregate_rl_env_series", {"series": RETURN, "group_by": "environment_id"}),
    ("aggregate_rl_env_series", {"series": "reward:sum"}),
    ("aggregate_rl_episodes", {"series": "reward:sum"}),
    ("aggregate_rl_episodes", {"series": RETURN, "filter": "attr(mass) > 1"}),
]
RANKING = {"max_episodes": 3, "skip": 1, "completed": True, "attributes": ["mass"], "series_summaries": ["score:avg"]}


class Page:
    """Asks as the portal does, and compares each answer with that of a client that keeps nothing."""

    def __init__(self, http, store):
        self.http, self.store = http, store

    def look(self):
        survey = self.http.post("/private/store", json={"run": "live"}).json()
        self.headers = {"Metrana-Stamps": survey["signedStamps"]}

    def call(self, method, **arguments):
        body = {"method": method, "arguments": {"run": "live", **arguments}}
        return self.http.post("/private/call", json=body, headers=self.headers).json()

    def curves(self, last, chosen=CURVES):
        x_range = {"type": "RLStepRange", "values": [0, last]}
        return [self.call(method, **arguments, x_range=x_range, bucket_width=2) for method, arguments in chosen]

    def rankings(self):
        return [self.call("fetch_rl_episodes", **RANKING, order_by=f"score:avg {order}") for order in ("ASC", "DESC")]

    def check(self):
        self.look()
        with QueryClient(self.store) as client:
            last = client.get_rl_info("live").latest_rl_step
            fresh = [
                getattr(client, method)("live", **arguments, x_range=RLStepRange(0, last), bucket_width=2)
                for method, arguments in CURVES
            ] + [client.fetch_rl_episodes("live", **RANKING, order_by=f"score:avg {one}") for one in ("ASC", "DESC")]
        for answer, frame in zip(self.curves(last) + self.rankings(), fresh, strict=True):
            expected = results.answer_of(frame)
            assert [one["values"] for one in answer["columns"]] == [one["values"] for one in expected["columns"]]
            assert {**answer["attrs"], "warnings": 0} == {**expected["attrs"], "warnings": 0}
            assert len(answer["warnings"]) == len(frame.attrs["warnings"])


@pytest.fixture
def page(store):
    with TestClient(create_app(store, wait=True), base_url="http://localhost") as http:
        yield Page(http, store)


def train(run, steps, ids=IDS, agent="red"):
    for step in steps:
        values, place = np.random.default_rng(step).integers(50, size=len(ids)), {"episode": step, "env_id": ids}
        run.log_rl_environment_step("reward", values, step, **place)
        run.log_rl_episode("episode_reward", values, step, labels={"agent": agent}, **place)
        run.log_rl_episode("score", values // 10, step, **place)
    run.flush()


def test_kept_answers_follow_whatever_changes_the_past(page, store):
    def result(name, value, rl_step, episode, environment="a", **labels):
        run.log_rl_episode(name, value, rl_step, episode=episode, env_id=environment, labels=labels)

    with metrana.init("live", store=store) as run:
        run.log_env_attributes(IDS, {"mass": [1, 2, 3]}, episode=0)
        train(run, range(8))
        changes = [
            lambda: None,
            lambda: train(run, [8, 9, 10]),
            lambda: (result("episode_reward", 99, 1, 1, agent="red"), result("score", 99, 1, 1)),
            lambda: (result("score", 100, 2, 2), train(run, [11])),
            # Replacements that are dated now, of which the second takes an episode off the page.
            lambda: (result("episode_reward", -5, 11, 2, agent="red"), result("score", 2, 11, 1)),
            lambda: result("episode_reward", 7, 11, 3, agent="blue"),  # a second result of an old episode
            lambda: train(run, [0, 1], ["late"]),
            lambda: run.log_rl_environment_step("reward", 4, 1, episode=1, env_id="late"),
            lambda: run.log_env_attributes("a", {"mass": 9}, episode=2),
            lambda: train(run, [12], ["0 sorts first"], "amber"),
            lambda: result("episode_reward", np.nan, 13, 13, agent="red"),
            lambda: result("episode_reward", 1, 13, 13, agent="red"),
        ]
        for change in changes:
            change()
            run.flush()
            page.check()
    with metrana.init("live", store=store, rewind_to_rl_step=4) as run:
        train(run, range(9, 14))
        page.check()
    metrana.delete_run("live", store=store)
    with metrana.init("live", store=store) as run:
        train(run, range(6, 16))
        page.check()


def test_a_second_visit_reads_nothing_and_a_refresh_only_the_end(page, store, monkeypatch):
    read, build, best = [], curves.build, episode_pages._best
    monkeypatch.setattr(curves, "build", lambda *given: read.append(given[2].x_range) or build(*given))
    monkeypatch.setattr(
        episode_pages, "_best", lambda *given, **named: read.append("all episodes") or best(*given, **named)
    )

    def reads(last):
        read.clear()
        page.look()
        assert all("columns" in answer for answer in page.curves(last, CURVES[:3]) + page.rankings())
        return read

    with metrana.init("live", store=store) as run:
        run.log_env_attributes(IDS, {"mass": 1}, episode=0)
        train(run, range(20))
        assert reads(19) == [RLStepRange(0, 19)] * 3 + ["all episodes"] * 2
        train(run, [20, 21])
        assert reads(21) == [RLStepRange(20, 21)] * 3
    reads(21)
    metrana.init("another", store=store).close()
    assert reads(21) == []


def test_an_answer_is_kept_only_for_those_who_may_ask_and_under_an_issued_stamp(team):
    def attributes(user, stamps):
        body = {"workspace": WORKSPACE, "method": "list_run_attributes", "arguments": {"run": "kept"}}
        return team.request(user, "POST", "/private/call", json=body, headers={"Metrana-Stamps": stamps})

    def stamp(user):
        return team.request(user, "POST", "/private/store", json={"workspace": WORKSPACE}).json()["signedStamps"]

    metrana.init("kept", tags="first", **team.place("alice")).close()
    issued = stamp("reader")
    made_up = f"{issued.partition('.')[0]}.{'0' * 16}"
    assert all("first" in attributes("reader", one).text for one in (issued, made_up))
    assert {attributes("outsider", one).status_code for one in (issued, stamp("outsider"))} == {403}
    metrana.tag_run("kept", "second", **team.place("alice"))
    assert ["second" in attributes("reader", one).text for one in (issued, made_up, stamp("reader"))] == [0, 1, 1]


def test_a_curve_and_its_heatmap_share_one_reading_until_the_run_changes(page, store, monkeypatch):
    readings, read = [], result_points.aggregate_for_each
    monkeypatch.setattr(result_points, "aggregate_for_each", lambda *given: readings.append(1) or read(*given))
    whole = {"series": "score:avg", "x_range": {"type": "RLStepRange", "values": [0, 0]}}
    with metrana.init("live", store=store) as run:
        for level in (1, 3):
            for episode in range(50):
                run.log_rl_episode("score", [level, 2 * level], 0, episode=episode, env_id=IDS[:2])
            run.flush()
            page.look()
            answers = [page.call("aggregate_rl_env_series", **whole, group_by=by) for by in (None, "environment_id")]
            assert [one["columns"][-2]["values"] for one in answers] == [[1.5 * level], [level, 2 * level]]
    assert len(readings) == 2
