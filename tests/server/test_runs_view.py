"""The Runs view and the page's frame, in a real browser. `panels/runs.py` has the runs."""

import contextlib
import math
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import metrana
from metrana.query import QueryClient
from tests.server.driving import Portal
from tests.server.panels.runs import SEEDS, UNEVEN, VERDICT
from tests.server.samples import log_update
from tests.server.team import WORKSPACE
from tests.support.browser import serving, settle

pytestmark = pytest.mark.slow


def lines(portal):
    script = "({ lines }) => lines.map(({ label, color, x, y }) => [label, { color, x, y }])"
    return dict(portal.panel("comparison").locator("figure.chart").evaluate(script))


def test_runs_share_buckets_along_environment_steps(portal):
    for series, at_40 in (("EPISODE:episode_reward", 40), ("ML_STEP:loss", 1 / 40)):
        portal.open(**UNEVEN, pick=["whole", "tenth", "large"], axis="total_env_steps", series=series)
        drawn = {name: dict(zip(line["x"], line["y"], strict=True)) for name, line in lines(portal).items()}
        assert [drawn[name][35] for name in ("whole", "tenth", "large")] == [at_40] * 3
        assert drawn["tenth"].items() < drawn["whole"].items()


def test_scores_go_by_seeds_and_put_the_lowest_loss_first(portal):
    portal.open(**UNEVEN, lines="config/lr", series="ML_STEP:loss", siblings=1)
    assert [[row[0], row[2]] for row in portal.rows("scores")] == [
        ["lr 0.0003", "2"],
        ["lr 0.0002", "1"],
        ["lr 0.0001", "1"],
    ]
    expect(portal.panel("scores").locator(".warnings")).to_be_empty()
    portal.click(portal.button("Highest"))
    assert portal.rows("scores")[0][0] == "lr 0.0001"
    portal.open(project="sweep", lines="config/seed")
    assert portal.panel("scores").locator(".scroller").bounding_box()["height"] > 7 * 27


def test_the_default_columns_have_the_swept_value(portal):
    portal.open(**UNEVEN)
    headings = portal.panel("runs").locator("th").all_text_contents()
    assert (headings[8], "seed" in headings, "log_dir" in headings, headings[-2:]) == (
        "lr",
        True,
        False,
        ["tags", "notes"],
    )
    assert headings[9] == "seed"  # before the flags, which one run merely lacks
    portal.open(**SEEDS)
    assert portal.panel("runs").locator("th").all_text_contents()[7:] == ["seed"]


def test_the_table_names_faults_and_never_vouches_for_a_run_it_has_not_examined(portal):
    def verdicts():
        return {row[0]: row[2] for row in portal.rows("runs")}

    held = []
    portal.page.goto("about:blank")
    portal.page.route(
        "**/private/call",
        lambda route: held.append(route) if route.request.post_data_json["method"] == "diagnose" else route.continue_(),
    )
    with portal.page.expect_request(lambda request: "diagnose" in (request.post_data or "")):
        portal.page.goto(f"{portal.link}#project=seeds")
    expect(portal.page.locator("body")).to_have_attribute("aria-busy", "false")
    assert set(verdicts().values()) == {"not checked yet"} and len(lines(portal)) == 4
    while not held:
        portal.page.wait_for_timeout(10)
    held.pop().continue_()
    portal.page.unroute("**/private/call")
    expect(portal.panel("runs")).not_to_contain_text("not checked yet")
    said = verdicts()
    assert [said[name] for name in ("blank", "seed-1", "seed-3")] == ["too little data", "NaN or ∞", "odd seed"]
    assert said["seed-0"].startswith("none found") and "not run" in said["seed-0"]
    assert said["seed-2"] == "notice: NaN or ∞"
    assert "loss was first NaN" in portal.panel("runs").locator(".run-verdict").nth(2).get_attribute("title")
    saved = {row["name"]: row for row in portal.csv("runs")}
    in_python = portal.python("runs")["data"].set_index("name")[VERDICT].astype(str)
    assert in_python.to_dict("index") == {name: {key: row[key] for key in VERDICT} for name, row in saved.items()}
    assert [saved[f"seed-{seed}"]["faults"] for seed in range(4)] == ["", "non_finite", "", "odd_run"]
    assert (saved["seed-2"]["notices"], saved["seed-3"]["is_behind_peers"]) == ("non_finite", "True")
    assert saved["blank"]["experiment"] == ""
    portal.open(**SEEDS, column="attr:config/seed")
    assert "faults" not in portal.csv("runs")[0] and not portal.panel("runs").locator(".run-verdict").count()
    portal.open(**SEEDS, faults=1)
    portal.page.reload()
    expect(portal.panel("runs").locator(".subtitle")).to_contain_text("5 of 5 diagnosed")
    expect(portal.panel("runs").locator("td:first-child")).to_have_text(["seed-3", "seed-1"])
    settle(portal.page)
    assert list(lines(portal)) == ["seed-3", "seed-1"]


def test_the_csv_of_many_runs_need_not_wait_for_their_faults(portal, tmp_path):
    for number in range(80):
        metrana.init(f"run-{number}", store=(store := str(tmp_path / "metrana.db")), provenance=False).close()
    with serving(store) as portal.link:
        portal.open()
        portal.tool("runs", "CSV").click()
        portal.button("Close").click()
        portal.tool("runs", "CSV").click()
        with portal.page.expect_download() as download:
            portal.button("Without faults").click()
        header, *rows = download.value.path().read_text().splitlines()
    assert ("faults" in header, len(rows)) == (False, 80)


def test_picked_runs_stay_through_a_search(portal):
    portal.open(project="sweep", pick=["good-2"])
    portal.type("Search", "poor")
    portal.click(portal.page.get_by_label("Compare poor-3"))
    expect(portal.panel("runs").locator(".subtitle")).to_have_text("1 of 7 runs ticked, and 1 not listed")
    portal.type("Search", "")
    assert list(lines(portal)) == ["good-2", "poor-3"]


def test_a_live_page_keeps_its_colours_focus_and_runs(portal, another_store):
    store, page = another_store(), portal.page

    def write(name):
        with metrana.init(name, store=store, config={f"setting_{n}": name * 20 for n in range(5)}) as run:
            log_update(run, 0, environments=2)

    write("first")
    write("second")
    with serving(store) as portal.link:
        portal.open()
        colors = {name: line["color"] for name, line in lines(portal).items()}
        page.get_by_label("Compare first").focus()
        scroller = portal.panel("runs").locator(".scroller")
        scroller.evaluate("each => each.scrollTo(20, 0)")
        write("third")
        portal.come_back()
        expect(portal.panel("runs")).to_contain_text("3 of 3 runs ticked")
        settle(page)
        now = {name: line["color"] for name, line in lines(portal).items()}
        assert colors.items() < now.items() and len(set(now.values())) == 3
        expect(page.get_by_label("Compare first")).to_be_focused()
        assert scroller.evaluate("each => each.scrollLeft") == 20

        # Another run takes the old name, so that a page that went by names would show the wrong one.
        portal.open(pick="first")
        ticked = page.url
        portal.open(run="first", view="about")
        opened = page.url
        metrana.rename_run("first", "renamed", store=store)
        metrana.rename_run("second", "first", store=store)
        portal.come_back()
        expect(page.locator("h1")).to_have_text("renamed")
        settle(page)
        assert (portal.state["run"], page.get_by_role("alert").count()) == ("renamed", 0)
        page.goto(ticked)
        settle(page)
        assert list(lines(portal)) == ["renamed"]
        page.goto(opened)
        expect(page.locator("h1")).to_have_text("renamed")
        page.goto(page.url.replace("run=renamed", "run=third"))
        expect(page.locator("h1")).to_have_text("third")
        expect(portal.button("Edit")).to_be_disabled()


def test_nothing_scrolls_sideways_on_a_phone(portal):
    portal.page.set_viewport_size({"width": 360, "height": 740})
    try:
        for state in (
            {"lines": "config/lr"},
            {"pick": ["whole", "tenth"]},
            {"charts": "all"},
            {"run": "large", "view": "about"},
        ):
            portal.open(**UNEVEN, **state)
            assert portal.page.evaluate("document.documentElement.scrollWidth") <= 360, state
        portal.open(**UNEVEN, lines="config/lr")
        assert portal.panel("scores").locator(".scroller").evaluate("each => each.scrollWidth == each.clientWidth")
    finally:
        portal.page.set_viewport_size({"width": 1440, "height": 900})


@contextlib.contextmanager
def started_ui(store):
    """The two links that `metrana ui` prints, and the one that it starts a browser with."""
    command = [sys.executable, "-m", "metrana", "ui", "--store", store, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "BROWSER": "echo"}) as server:
        try:
            yield [re.search(r"http://\S+", server.stdout.readline())[0] for _ in range(3)]
        finally:
            server.terminate()


@pytest.mark.parametrize("token", ["", "sesame"])
def test_whoever_started_the_portal_edits(browser, tmp_path, monkeypatch, token):
    monkeypatch.setenv("METRANA_TOKEN", token)
    metrana.init("run", store=(store := str(tmp_path / "metrana.db"))).close()

    def about(context, link):
        page = context.pages[0] if context.pages else context.new_page()
        page.goto(link)
        settle(page)
        assert not re.search("edit|token", page.url)
        portal = Portal(page, page.url.partition("#")[0])
        portal.open(run="run", view="about")
        return portal

    with started_ui(store) as (plain, printed, opened), browser.new_context() as mine, browser.new_context() as other:
        portal = about(mine, opened)
        portal.page.reload()
        portal.button("Edit").click()
        portal.page.get_by_label("Add a tag").fill("paper")
        portal.button("Save").click()
        expect(portal.panel("about")).to_contain_text("Tagspaper")
        expect(about(mine, f"{portal.link}#edit=lapsed").button("Edit")).to_be_enabled()
        for link in (plain, opened):
            portal = about(other, link)
            expect(portal.panel("about")).to_contain_text("Tagspaper")
            expect(portal.button("Edit")).to_be_disabled()
        expect(about(other, printed).button("Edit")).to_be_enabled()


def test_an_enlarged_metric_has_finer_buckets(portal, another_store):
    with metrana.init("long", store=(store := another_store())) as run:
        for step in range(1024):
            run.log("loss", 1.0, step=step)
    with serving(store) as portal.link:
        portal.open()
        assert len(lines(portal)["long"]["x"]) == 256
        portal.click(portal.tool("comparison", "Enlarge"))
        assert len(lines(portal)["long"]["x"]) == 1024


def test_names_and_ticks_are_shortened_legibly(portal):
    portal.open(**SEEDS)

    def formatted(expression):
        return portal.page.evaluate(f"import('./portal/format.js').then((format) => {expression})")

    names = ["reward{agent=agent_0}", *(f"observation[{i}]{{agent=agent_{n}}}" for i in (1, 10) for n in (0, 1))]
    short = formatted(f"[...format.shortNames({names}, 28).values()]")
    assert (short[0], short[4], len(set(short))) == (names[0], "observation[10]{a…t=agent_1}", 5)
    assert formatted("format.ticks([0, 500, 8000, 12000])") == ["0", "500", "8K", "12K"]


def test_an_owner_signs_in_edits_and_signs_out(browser, team):
    for user in ("alice", "bob"):
        with metrana.init(f"of-{user}", **team.place(user), project_name="edited", tags="draft") as run:
            run.log("loss", math.pi)
    with browser.new_context() as context:
        portal = Portal(page := context.new_page(), f"{team.url}/")
        page.goto(f"{portal.link}#workspace={WORKSPACE}&project=edited&run=of-alice&view=about")
        portal.sign_in(team.tokens["former"])
        expect(page.get_by_role("alert")).to_contain_text("revoked")
        portal.sign_in(team.tokens["alice"])
        expect(portal.panel("about")).to_contain_text("Owneralice")
        portal.button("Edit").click()
        portal.button("Remove draft").click()
        page.get_by_label("Add a tag").fill("paper")
        page.get_by_label("Notes").press_sequentially("Figure 2?")
        portal.button("Save").click()
        expect(portal.panel("about")).to_contain_text("TagspaperNotesFigure 2?")
        with QueryClient(**team.place("reader"), project_name="edited") as client:
            stored = client.list_run_attributes("of-alice")
        assert (stored["sys/tags"], stored["sys/notes"]) == ({"paper"}, "Figure 2?")
        portal.open(workspace=WORKSPACE, project="edited", run="of-bob", view="about")
        expect(portal.button("Edit")).to_be_disabled()
        portal.open(workspace=WORKSPACE, project="edited")
        assert [row[-3:] for row in portal.rows("runs")] == [
            ["bob", "draft", "\N{EN DASH}"],
            ["alice", "paper", "Figure 2?"],
        ]
        assert team.tokens["alice"] not in str(context.storage_state())
        portal.button("Sign out").click()
        expect(page.get_by_label("Your token")).to_be_visible()
        assert not context.cookies() and page.evaluate("localStorage.length") == 0
