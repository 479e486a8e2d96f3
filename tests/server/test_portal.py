import csv
import re
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

import metrana
from tests.server.samples import HOSTILE, log_update
from tests.support.browser import serving, settle

PATIENCE_MILLIS = 60_000
expect.set_options(timeout=PATIENCE_MILLIS)


class Portal:
    def __init__(self, page, link):
        self.page, self.link = page, link

    def open(self, **state):
        self.page.goto(f"{self.link}#{urlencode(state, doseq=True)}")
        settle(self.page)

    def click(self, locator, **options):
        locator.click(**options)
        settle(self.page)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        settle(self.page)

    def choose(self, label, option):
        self.page.get_by_label(label, exact=True).select_option(label=option)
        settle(self.page)

    def type(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)
        self.press("Enter", "Escape")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def panel(self, name):
        return self.page.locator(f"[data-panel={name}]").first

    def rows(self, name):
        script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        return self.panel(name).locator("tbody tr").evaluate_all(script)

    def point_at(self, name, share):
        """Move the mouse to a share of a chart's width, and give the tooltip's texts."""
        area = self.panel(name).locator(".u-over").first
        area.scroll_into_view_if_needed()
        box = area.bounding_box()
        self.page.mouse.move(box["x"] + 1 + share * (box["width"] - 2), box["y"] + box["height"] / 2)
        return self.tooltip(name)

    def tooltip(self, name):
        tooltip = self.panel(name).locator(".tooltip")
        expect(tooltip).to_be_visible()
        return tooltip.locator("strong, span, b, small").all_text_contents()

    def click_here(self):
        self.page.mouse.down()
        self.page.mouse.up()
        settle(self.page)

    def arrive(self, view):
        self.page.wait_for_url(re.compile(f"view={view}"))
        settle(self.page)

    def python(self, name):
        """The variables that a panel's Python leaves behind."""
        self.panel(name).get_by_role("button", name="Python").click()
        variables = {}
        exec(self.page.locator("dialog pre").text_content(), variables)
        variables["client"].close()
        self.button("Close").click()
        return variables

    @property
    def state(self):
        return {key: ",".join(values) for key, values in parse_qs(urlsplit(self.page.url).fragment).items()}


@pytest.fixture(scope="module")
def link(portal_store):
    with serving(portal_store) as printed:
        yield printed


@pytest.fixture(scope="module")
def watched_page(browser):
    """One page for all tests, since loading it takes longer than most of them, and the faults seen in it."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MILLIS)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield page, faults


@pytest.fixture
def portal(watched_page, link):
    page, faults = watched_page
    faults.clear()
    yield Portal(page, link)
    assert not faults


def test_from_run_to_dip_to_environment_to_step(portal):
    portal.open()
    portal.click(portal.page.get_by_role("link", name="walk"))
    expect(portal.page.locator(".extent")).to_have_text("31 environments · RL step 15")
    assert portal.point_at("curve", 8 / 15) == ["RL step 8", "episode_reward", "16", "30 environments"]
    # (29 * 17 - 283) / 30 = 7, and the standard deviation is 300 / sqrt(30).
    assert portal.point_at("curve", 9 / 15) == ["RL step 9", "episode_reward", "7", "-47.77 to 61.77 · 30 environments"]
    portal.click_here()
    assert [row[:3] for row in portal.rows("environments")[:2]] == [["env-17", "-283", "ice"], ["env-0", "17", "grass"]]

    portal.panel("environments").get_by_role("cell", name="ice").click()
    portal.arrive("steps")
    assert portal.rows("facts") == [["episode", "9"], ["episode_reward", "-283"], ["floor", "ice"]]
    assert portal.point_at("steps", 5 / 7) == ["Step 5", "env-17", "-297.88", "RL step 9"]
    portal.click_here()
    assert portal.rows("points")[4:6] == [["4", "2.125", "4", "9"], ["5", "-297.875", "5", "9"]]
    expect(portal.panel("points").locator("tr[aria-current] td").nth(1)).to_have_attribute("title", "-297.875")

    portal.page.reload()
    settle(portal.page)
    expect(portal.panel("points").locator("tr[aria-current]")).to_contain_text("-297.875")
    portal.page.go_back()
    portal.arrive("environments")
    assert portal.rows("environments")[0][:2] == ["env-17", "-283"]


def test_the_keyboard_scrubs_and_switches_views(portal):
    portal.open(view="steps", run="walk", env=["env-17", "env-2"], episode=7)
    portal.press("ArrowRight", "ArrowRight")
    assert portal.rows("facts")[1:] == [["episode_reward", "-283", "17"], ["floor", "ice", "grass"]]
    assert portal.point_at("steps", 5 / 7)[1::3] == ["env-17", "env-2"]
    portal.press("Shift+ArrowRight")
    assert (portal.state["episode"], portal.rows("facts")[1][1]) == ("15", "23")
    portal.button("RL step").click()
    portal.page.wait_for_url(re.compile("rlstep=15"))
    settle(portal.page)
    portal.press("Home")
    assert (portal.state["rlstep"], portal.rows("points")[0]) == ("0", ["0", "1", "0", "0"])
    portal.press("2")
    portal.arrive("environments")
    portal.press("ArrowLeft")
    assert (portal.state["at"], portal.rows("environments")[0][:2]) == ("14", ["env-0", "22"])
    portal.press("/")
    expect(portal.page.get_by_label("Filter")).to_be_focused()


def test_a_long_drag_of_the_slider_ends_where_it_stopped(portal):
    portal.open(view="steps", run="walk", env="env-17")
    portal.page.get_by_label("Scrub", exact=True).evaluate(
        """slider => {
          for (let move = 0; move < 300; move++) {
            slider.value = move < 299 ? move % 8 : 9;
            slider.dispatchEvent(new Event("input"));
          }
        }"""
    )
    portal.page.wait_for_url(re.compile("episode=9"))
    settle(portal.page)
    assert portal.rows("facts")[1] == ["episode_reward", "-283"]
    portal.page.reload()  # ends the throttling, for the tests that follow


def test_choosing_columns_and_environments(portal):
    portal.open(run="walk", at=9)
    portal.page.get_by_text("Columns").click()
    portal.click(portal.page.get_by_label("reward · min", exact=True))
    portal.click(portal.page.get_by_label("latest_episode"))
    assert portal.rows("environments")[0] == ["env-17", "-283", "ice", "-297.875", "15", "9"]
    portal.page.get_by_text("Columns").click()
    for name in ("env-17", "env-1"):
        portal.click(portal.page.get_by_label(f"Overlay {name}", exact=True))
    portal.click(portal.button("Overlay 2"))
    portal.type("Add an environment", "env-29")
    portal.page.wait_for_url(re.compile("env-29"))
    portal.click(portal.button("Remove env-1"))
    assert portal.rows("facts")[:2] == [["episode", "9", "9"], ["episode_reward", "-283", "17"]]


def test_filtering_grouping_and_zooming(portal):
    portal.open(run="walk", at=9)
    portal.choose("Group by", "floor")
    assert portal.point_at("curve", 9 / 15)[1:] == ["grass", "17", "29 environments", "ice", "-283", "1 environment"]
    portal.point_at("curve", 4.5 / 15)
    portal.page.mouse.down()
    portal.point_at("curve", 10.5 / 15)
    portal.page.mouse.up()
    settle(portal.page)
    assert (portal.state["from"], portal.state["to"], portal.state["at"]) == ("4", "11", "9")
    assert portal.point_at("curve", 0)[:3] == ["RL step 4", "grass", "12"]

    portal.type("Filter", 'attr(floor) == "ice"')
    assert [row[0] for row in portal.rows("environments")] == ["env-17"]
    portal.type("Filter", 'attr(floor) == "lava"')
    expect(portal.panel("environments")).to_contain_text("Loosen the filter")
    portal.type("Filter", "attr(floor) == == 1")
    expect(portal.panel("curve").get_by_role("alert")).to_contain_text("^")


def test_thousands_of_environments_page_sort_and_show_the_odd_one(portal):
    portal.open(project="wide", run="wide", at=5)
    assert portal.rows("environments")[0][:2] == ["env-1234", "-40.000"]
    portal.click(portal.button("environment"))
    portal.click(portal.button("environment"))
    portal.click(portal.button("Next page"))
    expect(portal.panel("environments").locator(".shown")).to_have_text("51\N{EN DASH}100 of 2,000")
    assert portal.rows("environments")[0][0] == sorted((f"env-{slot}" for slot in range(2000)), reverse=True)[50]

    expect(portal.panel("heatmap").locator(".name").first).to_have_text("env-1234")
    box = portal.panel("heatmap").locator("canvas").bounding_box()
    # Its place among all of them, below the eight named rows.
    portal.page.mouse.move(box["x"] + box["width"] * 5.5 / 8, box["y"] + 130 + 144 * 1234 / 2000)
    assert portal.tooltip("heatmap")[:3] == ["RL step 5", "env-1234", "-40"]
    portal.click_here()
    portal.arrive("steps")
    assert portal.rows("facts") == [["episode", "5"], ["score", "-40"]]


def test_worst_and_best_episodes(portal):
    portal.open(view="episodes", run="walk")
    assert portal.rows("worst")[0] == ["env-17", "9", "-283", "ice", "9"]
    assert portal.rows("best")[0] == ["env-0", "15", "23", "grass", "15"]
    assert portal.point_at("curve", 3 / 15) == ["RL step 3", "episode_reward", "11", "30 episodes"]
    portal.click_here()
    assert portal.rows("worst")[0][1:3] == ["3", "11"]


def test_values_that_are_not_finite_are_announced_and_marked(portal):
    portal.open(run="walk")
    expect(portal.page.get_by_role("status")).to_contain_text(
        "2 non-finite points.The first: speed was NaN in env-3, episode 12, step 2"
    )
    portal.click(portal.button("Show it"))
    portal.type("Series", "speed")
    assert [row[1] for row in portal.rows("points")] == ["0", "1", "NaN", "3", "4", "5", "+∞", "7"]
    assert portal.point_at("steps", 6 / 7)[:3] == ["Step 6", "env-3", "+∞"]


def test_evaluation_stays_apart(portal):
    portal.open(run="walk")
    assert portal.point_at("curve", 1)[2] == "23"
    portal.click(portal.button("Evaluation"))
    assert portal.point_at("curve", 1)[2:] == ["777", "1 environment"]
    portal.press("4")
    portal.arrive("steps")
    assert [row[1] for row in portal.rows("points")] == ["500", "277"]


def test_runs_are_compared(portal):
    portal.open()
    assert [[row[0], row[1], *row[4:]] for row in portal.rows("runs")] == [
        ["walk", "finished", "3,840", "0.1"],
        ["short", "finished", "64", "0.2"],
    ]
    assert portal.point_at("comparison", 2 / 15)[1:] == ["walk", "10", "30 episodes", "short", "10", "2 episodes"]
    portal.point_at("comparison", 9 / 15)
    portal.click_here()
    portal.arrive("environments")
    assert portal.rows("environments")[0][:2] == ["env-17", "-283"]
    portal.open()
    portal.click(portal.button("Experiments"))
    assert portal.point_at("comparison", 1) == ["RL step 3", "both", "11", "2 runs"]
    portal.choose("Series", "loss")
    portal.click(portal.page.get_by_label("Compare walk"))
    assert portal.point_at("comparison", 1)[:3] == ["Step 3", "short", "0.25"]
    portal.open(view="metrics", run="walk")
    assert portal.point_at("metric", 1)[:3] == ["Step 15", "loss", "0.0625"]
    expect(portal.panel("attributes")).to_contain_text("config/lr0.1")


@pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")
def test_the_python_and_the_csv_give_the_data_shown(portal):
    portal.open(run="walk", at=9, until=9)
    assert portal.python("curve")["data"]["avg"].loc[9] == 7
    assert portal.python("heatmap")["data"]["avg"].loc["env-17", 9] == -283
    assert portal.python("environments")["data"].iloc[0, -1] == -283
    with portal.page.expect_download() as download:
        portal.panel("curve").get_by_role("button", name="CSV").click()
    assert list(csv.reader(download.value.path().read_text().splitlines()))[10][:2] == ["9", "7.0"]
    portal.open(view="steps", run="walk", env="env-17", episode=9)
    assert portal.python("points")["data"]["value"].min() == -297.875
    assert portal.python("facts")["data1"] == {"floor": "ice"}
    portal.open(project="wide", run="wide")
    assert len(portal.python("heatmap")["data"]) == 16_000


@pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")
def test_names_stay_text(portal):
    scope = {"project": "hostile", "run": HOSTILE[0]}
    for view in ({"run": []}, {"view": "episodes"}, {"view": "metrics"}, {"view": "steps", "env": HOSTILE}, {}):
        portal.open(**{**scope, **view})
        expect(portal.page.locator("main")).to_contain_text(HOSTILE[0])
        assert portal.page.locator("main :is(img, script, [role=alert])").count() == 0
        assert portal.page.title() != "injected"
    assert [row[:2] for row in portal.rows("environments")] == [[name, "-5"] for name in sorted(HOSTILE)]
    assert list(portal.python("environments")["data"]["environment_id"]) == sorted(HOSTILE)
    portal.choose("Group by", HOSTILE[0])
    assert portal.point_at("curve", 0.5)[1::3] == sorted(HOSTILE)


def test_runs_without_episodes_or_environments_say_what_to_do(portal):
    main = portal.page.locator("main")
    portal.open(project="other", run="stream")
    expect(portal.panel("curve")).to_contain_text("Of the last trade")
    portal.panel("environments").get_by_role("cell", name="5", exact=True).click()
    portal.arrive("steps")
    assert [row[1] for row in portal.rows("points")] == ["3", "5", "7"]
    assert main.get_by_role("alert").count() == 0
    portal.open(project="other", run="stream", view="episodes")
    expect(main.get_by_text("This run has no episodes")).to_be_visible()
    portal.open(project="other", run="supervised")
    expect(main).to_contain_text("no environment data yet")
    portal.open(run="wlak")
    expect(main.get_by_role("alert")).to_contain_text("'walk'")
    portal.open(project="unused")
    expect(main.get_by_text("metrana demo")).to_be_visible()


def test_a_running_run_updates_behind_a_token(portal, tmp_path):
    store = tmp_path / "live.db"
    with metrana.init("live", store=store, project_name="only") as run:
        log_update(run, 0, environments=2)
        run.flush()
        with serving(store, token="sesame") as portal.link:
            portal.open(run="live")
            assert "sesame" not in portal.page.url
            first_return = portal.panel("environments").locator("td.bar").first
            expect(first_return).to_have_text("8")
            expect(portal.page.locator(".top .status")).to_have_text("running")
            portal.page.get_by_label("Filter").press_sequentially("attr(ha")
            log_update(run, 1, environments=2)
            run.flush()
            expect(first_return).to_have_text("9")
            expect(portal.page.get_by_label("Filter")).to_have_value("attr(ha")
        expect(portal.page.get_by_role("alert").first).to_contain_text("The server does not answer")


def test_the_theme_is_remembered(portal):
    portal.open()
    portal.click(portal.button("Theme"))
    portal.page.reload()
    expect(portal.page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")


def test_the_openapi_page_works_offline(portal):
    portal.page.goto(f"{portal.link}docs")
    expect(portal.page.locator(".operation")).to_have_count(13)
    operation = portal.page.locator(".operation").first
    operation.locator("summary").click()
    expect(operation).to_contain_text("numberOfEnvironments")
    operation.get_by_label("Request body").fill('{"run": "walk"}')
    operation.get_by_role("button", name="Send").click()
    expect(operation.locator("pre")).to_contain_text('"numberOfEnvironments": "31"')
