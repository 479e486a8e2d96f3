"""What a user does in Diagnosis, Environments, Episodes, Summaries and Metrics, in a real browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import metrana
from tests.server.panels.curves import SENSOR, TEAMS, UNEVEN, UNEVEN_IDS
from tests.server.samples import log_update
from tests.support.browser import serving, settle

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")]


def lines_of(portal, name):
    return (
        portal.panel(name).locator("figure.chart").evaluate("figure => figure.lines.map(({ label, x }) => [label, x])")
    )


def total_of(portal, name):
    return int(portal.panel(name).locator(".pager .shown").text_content().split()[-1].replace(",", ""))


def click_on_point(portal, name, share, height=0.5):
    portal.point_at(name, share)
    box = portal.panel(name).locator(".u-over").first.bounding_box()
    portal.page.mouse.move(box["x"] + 1 + share * (box["width"] - 2), box["y"] + height * box["height"])
    portal.click_here()


def test_a_run_opens_on_its_diagnosis_and_each_finding_leads_to_its_evidence(portal):
    def follow(name, view):
        portal.open(**SENSOR, filter="attr(wind) > 100")  # which must hide nothing
        portal.panel("findings").get_by_role("link", name=re.compile(name)).click()
        portal.arrive(view)

    follow(r"Chart of observation\[1\]", "summaries")
    expect(portal.page.locator("[data-panel=summary] h2")).to_have_text(["observation[1]"])
    (_, rest), (condition, concerned) = lines_of(portal, "summary")
    assert ("observation[1]" in condition, concerned[0], rest[0]) == (True, 35, 0)
    expect(portal.panel("summary").locator(".event.fault")).to_have_count(1)

    follow("These episodes", "episodes")
    assert float(portal.rows("best")[0][2]) < 40  # the others return about 195
    expect(portal.panel("curve").get_by_role("button", name=re.compile("resumed"))).to_be_visible()
    portal.click(portal.tool("worst", "Show all"))
    assert total_of(portal, "worst") == 25 * 8

    follow(r"env-\d, episode", "steps")
    assert float(dict(portal.rows("facts"))["episode_reward"]) < 40

    portal.open(**SENSOR, view="metrics", find="advantage")
    expect(portal.panel("histogram").get_by_role("button", name=re.compile("resumed"))).to_be_visible()
    portal.click(portal.panel("histogram").locator(".event.fault"))
    portal.arrive("diagnosis")


def test_system_metrics_wait_in_a_closed_section_and_go_by_seconds(portal):
    portal.open(**SENSOR, view="metrics", closed=["General", "normaliser", "train"])
    expect(portal.page.locator("[data-panel=metric]")).to_have_count(0)
    portal.click(portal.page.locator(".section > summary").last)
    expect(portal.panel("metric").locator("header")).to_contain_text("system/cpu_cores_used3 at second 59")


def test_a_click_on_a_summary_ranks_its_episodes(portal):
    portal.open(**SENSOR, view="summaries", component="observation[1]")
    click_on_point(portal, "summary", 40.5 / 60)
    portal.arrive("episodes")
    expect(portal.panel("best").locator(".subtitle")).to_have_text("by observation[1]/mean, in RL step 40")
    assert total_of(portal, "best") == 8


@pytest.mark.parametrize(
    ("state", "height", "listed"),
    [
        ({}, 0.5, 80),  # of the 120 under way
        ({"series": "EPISODE:success"}, 0.5, 40),
        ({"group": "attr(tint)"}, 0.02, 13),  # those from slot 100 on, which have none
        ({"group": "attr(tint)"}, 0.98, 67),
        ({"group": "bins(mass, 2)"}, 0.98, 40),
        ({"group": "attr(mass) < 3"}, 0.02, 60),
    ],
)
def test_a_click_lists_what_the_point_counts(portal, state, height, listed):
    for view, table, noun in (("episodes", "worst", "episodes"), ("environments", "environments", "environments")):
        portal.open(**UNEVEN, view=view, **state)
        assert any(text.endswith(f" {listed} {noun}") for text in portal.point_at("curve", 3.5 / 12))
        click_on_point(portal, "curve", 3.5 / 12, height)
        assert (portal.state["at"], total_of(portal, table)) == ("3", listed)


def test_the_table_has_one_kind_of_row_on_every_page(portal):
    portal.open(**UNEVEN, view="environments", at=0, until=11, sort="attr:environment_id")
    expect(portal.panel("environments")).to_contain_text("One row an episode, since terrain changed")
    assert total_of(portal, "environments") == 40 * (12 + 6 + 4)
    assert portal.rows("environments")[0][:2] == [UNEVEN_IDS[0], "0"]


def test_a_finding_names_its_agent_and_why_follows_the_toolbar(portal):
    portal.open(**TEAMS, view="episodes", group="bins(zeta, 2)")
    expect(portal.panel("curve").locator("[data-most]")).to_have_attribute("data-most", "16")  # not one for each agent
    portal.open(**TEAMS, view="episodes")
    assert "zeta" in portal.panel("worst").locator("th").all_text_contents()
    portal.click(portal.button("Dip: why?"))
    finding, why = portal.panel("explanation").locator(".finding").first, portal.panel("explanation")
    expect(finding).to_contain_text(re.compile(r"(agent red|policy new), attr\(zeta\) <"))
    portal.click(finding)
    portal.page.go_back()
    settle(portal.page)
    assert total_of(portal, "worst") == 8 * 6
    expect(why).to_contain_text("Among all episodes, as before you followed a finding")

    portal.choose("Agent", "blue")  # whose policy is another
    assert portal.state["label"] == "agent=blue"
    expect(why).to_contain_text(re.compile(r"Among the episodes where attr\(zeta\) < [\d.]+, agent blue\."))
    portal.type("Filter", "")
    portal.choose("Agent", "All")
    expect(why).not_to_contain_text("Among")
    assert portal.python("explanation")["result"].episodes == 3 * 16 * 6


def test_the_evidence_of_one_agents_dip_is_that_agents(portal):
    portal.open(**TEAMS)
    portal.panel("findings").get_by_role("link", name="These episodes").click()
    portal.arrive("episodes")
    assert portal.state["label"] in ("agent=red", "policy=new")
    assert float(portal.rows("worst")[0][2]) < 0  # pooled with the other agents' it would be 6


def test_a_change_of_task_leads_to_the_curves_by_its_attribute(portal, another_store):
    store, ids, random = another_store(), [f"env-{slot}" for slot in range(16)], np.random.default_rng(0)
    with metrana.init("harder", store=store) as run:
        for step in range(40):
            is_hard = (step >= 20) & (np.arange(16) < 6)
            run.log_env_attributes(ids, {"map": np.where(is_hard, "maze", "plain")}, episode=step)
            returns = random.normal(min(step, 10), 0.5, 16) - 8 * is_hard
            run.log_rl_episode("episode_reward", returns, step, episode=step, env_id=ids)
    with serving(store) as portal.link:
        portal.open(run="harder")
        # The findings' figures are means. The median stays near 10.
        last = portal.panel("curve").locator("figure.chart").evaluate("figure => figure.lines[0].y.at(-1)")
        assert last == pytest.approx(returns.mean())
        portal.panel("findings").get_by_role("link", name="Curves by map").click()
        portal.arrive("episodes")
        assert sorted((label, x[0]) for label, x in lines_of(portal, "curve")) == [("maze", 20), ("plain", 0)]
        portal.open(project="none")


def test_a_curve_of_evaluation_says_so(portal):
    portal.open(project="real", run="shared", view="episodes", data="evaluation")
    for name in ("curve", "worst"):
        expect(portal.panel(name).locator(".subtitle")).to_contain_text(re.compile("^evaluation, "))


def test_a_sparse_metric_has_the_timeline_at_the_events_own_places(portal, another_store):
    store = another_store()
    with metrana.init("sparse", store=store) as run:
        for update in range(41):
            log_update(run, update, environments=2)
            if update in (2, 13, 35):
                run.log_event(f"mark {update}")
            if update and update % 10 == 0:
                run.log({"eval/score": update, "train/loss": np.nan if update == 20 else 1}, step=1000 * update)
        run.log({f"time/{name}": 1 for name in "abcdefghi"}, step=0)
    with serving(store) as portal.link:
        portal.open(run="sparse", view="metrics")
        assert portal.page.locator(".section[open] > summary").all_text_contents()[:3] == [
            "General2",
            "eval1",
            "train1",
        ]
        chart = portal.page.locator("[data-panel=metric]", has_text="eval/score")
        expect(chart.get_by_role("button", name=re.compile("mark 2"))).to_have_count(0)  # before its first point
        area = chart.locator(".u-over").bounding_box()
        for update in (13, 35):
            (mark := chart.get_by_role("button", name=re.compile(f"mark {update}"))).hover()
            box = mark.bounding_box()
            share = (box["x"] + box["width"] / 2 - area["x"]) / area["width"]
            assert 10 + 30 * share == pytest.approx(update, abs=0.3)
            expect(chart.locator(".tooltip")).to_contain_text(f"RL step {update}: ")

        expect(portal.page.locator(".banner")).to_contain_text("train/loss was NaN in step 20,000, RL step 20.")
        portal.click(portal.button("Show it"))
        assert (portal.state["find"], portal.state["at"]) == ("train/loss", "20")
        portal.open(project="none")


def test_a_rewind_takes_the_findings_on_its_data_away_at_once(portal, another_store):
    store, held = another_store(), []
    with metrana.init("rewound", store=store) as run:
        for update in range(14):
            log_update(run, update)

    def hold_the_diagnosis(route):
        held.append(route) if '"diagnose"' in route.request.post_data else route.continue_()

    with serving(store) as portal.link:
        portal.open(run="rewound")
        expect(portal.panel("findings")).to_contain_text("NaN in RL step 12")
        portal.page.route("**/private/call", hold_the_diagnosis)
        try:
            metrana.init("rewound", store=store, rewind_to_rl_step=8).close()
            portal.come_back()
            expect(portal.panel("findings")).not_to_contain_text("NaN in RL step 12")
        finally:
            while held:
                held.pop().continue_()
            portal.page.unroute("**/private/call")
        expect(portal.panel("findings")).to_contain_text("No fault found")
        portal.open(project="none")


def test_a_zoom_is_in_the_address_and_an_enlarged_chart_is_finer(portal):
    portal.open(project="real", run="dip", view="metrics", find="loss")
    portal.drag("metric", 9.5 / 31, 20.5 / 31)
    portal.page.reload()
    settle(portal.page)
    ((_, zoomed),) = lines_of(portal, "metric")
    portal.click(portal.button("Enlarge"))
    ((_, finer),) = lines_of(portal, "metric")
    assert len(zoomed) == len(finer) == 11
    assert max(-x % 1000 for x in finer) <= 6 < max(-x % 1000 for x in zoomed)


def test_a_live_refresh_keeps_the_focus_and_the_scroll_position(portal, another_store):
    store = another_store()
    with metrana.init("live", store=store) as run, serving(store) as portal.link:
        log_update(run, 0, environments=50)
        run.flush()
        portal.open(run="live", view="environments")
        scroller = portal.panel("environments").locator(".scroller")
        portal.page.get_by_label("Overlay env-40", exact=True).focus()
        scrolled = scroller.evaluate("element => element.scrollTop")
        log_update(run, 1, environments=50)
        run.flush()
        portal.come_back()
        expect(portal.panel("environments").locator("td.bar").first).to_have_text("9")
        expect(portal.page.get_by_label("Overlay env-40", exact=True)).to_be_focused()
        assert scroller.evaluate("element => element.scrollTop") == scrolled > 0

        portal.click(portal.tool("curve", "Enlarge"))
        log_update(run, 2, environments=50)
        run.flush()
        portal.come_back()
        portal.page.wait_for_function("() => document.querySelector('.chart.enlarged')?.lines[0].y.at(-1) === 10")
        expect(portal.panel("curve")).not_to_contain_text("not marked")
        portal.open(project="none")


def test_no_view_of_a_run_scrolls_sideways_on_a_phone(portal):
    portal.page.set_viewport_size({"width": 360, "height": 740})
    try:
        for view in ("diagnosis", "environments", "episodes", "summaries", "metrics"):
            portal.open(**SENSOR, view=view, at=36, until=50, whyfrom=36, whyto=50, tick="3:env-1")
            assert portal.page.evaluate("document.documentElement.scrollWidth") <= 360, view
    finally:
        portal.page.set_viewport_size({"width": 1440, "height": 900})
