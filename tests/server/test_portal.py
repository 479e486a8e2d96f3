"""The portal in a real browser, on each database."""

import re
from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import metrana
from metrana.cli import main
from tests.server.samples import HOSTILE, log_update
from tests.support.browser import serving, settle

pytestmark = pytest.mark.slow


def test_from_run_to_dip_to_environment_to_step(portal):
    portal.open()
    portal.click(portal.page.get_by_role("link", name="walk"))
    portal.arrive("diagnosis")
    portal.press("2")
    portal.arrive("environments")
    expect(portal.page.locator(".extent")).to_have_text("30 environments · RL step 15")
    assert portal.point_at("curve", 8 / 15) == ["RL step 8", "episode_reward", "16", "30 environments"]
    # (29 * 17 - 283) / 30 = 7, and the standard deviation is 300 / sqrt(30).
    assert portal.point_at("curve", 9 / 15) == ["RL step 9", "episode_reward", "7", "-47.77 to 61.77 · 30 environments"]
    portal.click_here()
    assert [row[:3] for row in portal.rows("environments")[:2]] == [["env-17", "-283", "ice"], ["env-0", "17", "grass"]]

    portal.panel("environments").get_by_role("cell", name="-283").click()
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
    assert (portal.state["at"], portal.rows("environments")[0][:2]) == ("0", ["env-0", "8"])
    portal.press("End")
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
    portal.click(portal.button("Remove env-1"))
    assert portal.rows("facts")[:2] == [["episode", "9", "9"], ["episode_reward", "-283", "17"]]


def test_filtering_grouping_and_zooming(portal):
    portal.open(run="walk", at=9)
    portal.choose("Group by", "floor")
    assert portal.point_at("curve", 9 / 15)[1:] == ["grass", "17", "29 environments", "ice", "-283", "1 environment"]
    portal.page.keyboard.down("Shift")
    portal.drag("curve", 4.5 / 15, 10.5 / 15)
    portal.page.keyboard.up("Shift")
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
    portal.open(run="walk", view="environments")
    expect(portal.page.get_by_role("status")).to_contain_text(
        "2 non-finite points. The first: speed was NaN in env-3, episode 12, step 2"
    )
    portal.click(portal.button("Show it"))
    portal.type("Series", "speed")
    assert [row[1] for row in portal.rows("points")] == ["0", "1", "NaN", "3", "4", "5", "+∞", "7"]
    assert portal.point_at("steps", 6 / 7)[:3] == ["Step 6", "env-3", "+∞"]


def test_evaluation_stays_apart(portal):
    portal.open(run="walk", view="environments")
    assert portal.point_at("curve", 1)[2] == "23"
    portal.click(portal.button("Evaluation"))
    assert portal.point_at("curve", 1)[2:] == ["777", "1 environment"]
    portal.press("4")
    portal.arrive("steps")
    assert [row[1] for row in portal.rows("points")] == ["500", "277"]


def test_runs_are_compared(portal):
    portal.open()
    assert [[row[0], row[1], *row[5:]] for row in portal.rows("runs")] == [
        ["walk", "finished", "22.5", "22.5", "3,840", "0.1"],
        ["short", "finished", "11.0", "11.0", "64", "0.2"],
    ]
    assert portal.point_at("comparison", 2 / 15)[1:] == ["walk", "10", "30 episodes", "short", "10", "2 episodes"]
    portal.point_at("comparison", 9 / 15)
    portal.click_here()
    portal.arrive("environments")
    assert portal.rows("environments")[0][:2] == ["env-17", "-283"]
    portal.open()
    portal.choose("Group by", "Experiment")
    assert portal.point_at("comparison", 3 / 15) == ["RL step 3", "both", "11", "2 runs"]
    assert portal.point_at("comparison", 1) == ["RL step 15", "both", "23", "1 of 2 runs"]
    portal.choose("Group by", "Nothing")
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
    assert [portal.csv("curve")[9][name] for name in ("rl_step", "avg")] == ["9", "7.0"]
    portal.open(view="steps", run="walk", env="env-17", episode=9)
    assert portal.python("points")["data"]["value"].min() == -297.875
    assert portal.python("facts")["data"]["value"].tolist() == [-283, "ice"]
    portal.open(project="wide", run="wide", view="environments")
    assert len(portal.python("heatmap")["data"]) == 16_000


@pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")
def test_names_stay_text(portal):
    scope = {"project": "hostile", "run": HOSTILE[0]}
    for view in (
        {"run": []},
        {"view": "episodes"},
        {"view": "metrics"},
        {"view": "steps", "env": HOSTILE},
        {"view": "environments"},
    ):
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
    portal.open(project="other", run="stream", view="environments")
    expect(portal.panel("curve")).to_contain_text("Of the last trade")
    portal.panel("environments").get_by_role("cell", name="5", exact=True).click()
    portal.arrive("steps")
    assert [row[1] for row in portal.rows("points")] == ["3", "5", "7"]
    assert main.get_by_role("alert").count() == 0
    portal.open(project="other", run="stream", view="episodes")
    expect(main.get_by_text("This run has no episodes")).to_be_visible()
    portal.open(project="other", run="supervised")
    assert portal.point_at("metric", 1)[:3] == ["Step 1", "loss", "2"]
    portal.open(project="other", run="supervised", view="environments")
    expect(main).to_contain_text("no environment data yet")
    portal.open(run="wlak")
    expect(main.get_by_role("alert")).to_contain_text("'walk'")
    portal.open(project="unused")
    expect(main.get_by_text("metrana demo")).to_be_visible()


def test_a_running_run_updates_behind_a_token(portal, another_store):
    store = another_store()
    with metrana.init("live", store=store, project_name="only") as run:
        log_update(run, 0, environments=2)
        run.flush()
        with serving(store, token="sesame") as portal.link:
            portal.open(run="live", view="environments")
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


def test_no_attribute_stands_beside_another_episodes_number(portal):
    portal.open(project="real", run="dip", at=26, until=26)
    worst = portal.rows("environments")[:2]
    assert sorted((row[0], row[1], row[3]) for row in worst) == [("env-3", "52", "beta"), ("env-5", "52", "beta")]
    assert all(float(row[2]) < 3 for row in worst)
    portal.click(portal.tool("environments", "beta"))
    assert (portal.state["filter"], portal.rows("environments")) == ('attr(firmware) == "beta"', worst)
    saved = portal.csv("environments")
    assert [(row["episode"], row["firmware"]) for row in saved] == [("52", "beta")] * 2
    assert {row["seed"] for row in saved} == {"1234570", "1234572"}

    portal.press("3")
    portal.arrive("episodes")
    assert [row[:2] for row in portal.rows("worst")] == [row[:2] for row in worst]
    portal.press("4")
    portal.arrive("steps")
    facts = dict(portal.rows("facts"))
    assert (facts["episode"], facts["firmware"], facts["seed"][:6]) == ("52", "beta", "123457")
    assert {row["name"]: row["value"] for row in portal.csv("facts")}["firmware"] == "beta"


def test_a_change_is_marked_and_explained(portal):
    portal.open(project="real", run="dip", view="environments")
    portal.click(portal.button("Dip: why?"))
    finding = portal.panel("explanation").locator(".finding")
    expect(finding).to_contain_text('attr(firmware) == "beta"')
    expect(portal.panel("explanation")).to_contain_text("The curve above counts each environment once")
    assert portal.python("explanation")["result"].verdict == "explained"
    portal.click(finding)
    portal.arrive("steps")
    assert dict(portal.rows("facts"))["firmware"] == "beta"
    portal.page.go_back()
    settle(portal.page)
    assert {row[0] for row in portal.rows("environments")} == {"env-3", "env-5"}
    expect(finding).to_contain_text('attr(firmware) == "beta"')

    portal.press("3")
    portal.arrive("episodes")
    listed, found = portal.python("worst")["data"], portal.python("explanation")["result"]
    assert listed.attrs["total_count"] == found.findings["episodes"][0]

    portal.open(project="real", run="dip", view="environments")
    portal.drag("curve", 13 / 32, 17 / 32)
    expect(portal.panel("explanation")).to_contain_text("in RL steps 13\N{EN DASH}16: within the noise")
    portal.click(portal.button("Zoom in"))
    assert portal.point_at("curve", 0)[0] == "RL step 13"


def test_a_number_is_grouped_in_bins(portal):
    portal.open(project="real", run="dip", view="environments")
    portal.choose("Group by", "mass")
    bins = ["0.5 to under 3.5", "3.5 to under 6.5", "6.5 to under 9.5", "9.5 and up"]
    tooltip = portal.point_at("curve", 0)
    assert tooltip[1::3] == bins
    assert all(note.endswith("3 environments") for note in tooltip[3::3])


def test_agents_are_never_pooled_unsaid(portal):
    portal.open(project="real", run="duel", at=2)
    assert portal.point_at("curve", 1)[1:] == ["blue", "-3", "2 environments", "red", "3", "2 environments"]
    for name in ("heatmap", "environments"):
        expect(portal.panel(name)).to_contain_text("Pooled over agent blue, red")
    portal.choose("Agent", "red")
    assert portal.point_at("curve", 1)[2] == "3"
    assert [row[1] for row in portal.rows("environments")] == ["2", "2"]
    assert set(portal.python("heatmap")["data"]["avg"]) == {0, 1, 2, 3}
    expect(portal.page.locator("main")).not_to_contain_text("Pooled")
    portal.press("3")
    portal.arrive("episodes")
    assert portal.rows("best")[0][2] == "2"
    portal.open(project="real", search="duel")
    expect(portal.panel("comparison")).to_contain_text("Pooled over agent blue, red")
    portal.choose("Agent", "blue")
    assert (portal.point_at("comparison", 1)[2], portal.rows("runs")[0][5]) == ("-3", "-3")


def test_a_sweep_uses_every_run_and_says_which_fall_short(portal):
    portal.open(project="sweep", filter="attr(config/seed) > 0", lines="experiment")
    assert portal.point_at("comparison", 0)[1:] == ["good", "0", "6 of 7 runs", "poor", "0", "7 runs"]
    assert portal.point_at("comparison", 1)[1:] == ["good", "18", "5 of 7 runs", "poor", "9", "7 runs"]
    expect(portal.panel("comparison")).to_contain_text(re.compile(r"14 runs.*Dashed.*: good\..*1 run of good"))
    assert [row[0] for row in portal.rows("scores")] == ["good", "poor"]
    expect(portal.panel("scores").locator(".warnings")).to_contain_text(re.compile("'good-1'.*'good-0'"))

    portal.choose("Group by", "seed")
    assert portal.point_at("comparison", 1)[7:10] == ["seed 1000002", "13.5", "9 to 18 · 2 runs"]
    portal.choose("Group by", "Nothing")
    portal.choose("Series", "score (evaluation)")
    portal.click(portal.tool("comparison", "poor-3"))
    assert portal.point_at("comparison", 1)[:3] == ["Step 9", "poor-3", "103"]
    portal.click(portal.tool("comparison", "poor-3"))
    portal.click(portal.button("All metrics"))
    expect(portal.page.locator("[data-panel=comparison]:visible h2")).to_have_text(
        ["episode_reward", "score (evaluation)"]
    )


def test_bands_stay_with_many_groups(portal):
    portal.open(project="real", run="dip", group="attr(environment_id)", view="episodes")
    # Only a band has this opacity over a whole area.
    tinted = (
        portal.panel("curve")
        .locator("canvas")
        .first.evaluate(
            """canvas => {
          const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
          return data.filter((alpha, byte) => byte % 4 === 3 && alpha === 0x14).length;
        }"""
        )
    )
    assert (portal.panel("curve").locator(".legend button").count(), tinted > 500) == (12, True)


def test_runs_are_searched_sorted_and_ticked(portal):
    portal.open(project="sweep")
    subtitle = portal.panel("runs").locator(".subtitle")
    expect(subtitle).to_have_text("6 of 14 runs ticked")
    for _ in range(2):
        portal.click(portal.button("episode_reward · final"))
    assert [portal.rows("runs")[0][index] for index in (3, 5)] == ["good", "18"]
    assert "1000003" in {cell for row in portal.rows("runs") for cell in row}
    portal.click(portal.button("Tick none"))
    portal.panel("runs").locator(".tick input").evaluate_all("boxes => boxes.slice(0, 5).forEach(box => box.click())")
    settle(portal.page)
    expect(subtitle).to_have_text("5 of 14 runs ticked")
    portal.click(portal.button("Tick all"))
    expect(subtitle).to_have_text("14 of 14 runs ticked")
    portal.page.get_by_label("Search", exact=True).press_sequentially("POOR")
    expect(subtitle).to_have_text("7 of 7 runs ticked")
    portal.click(portal.page.get_by_label("Compare poor-2"))
    before = portal.state
    portal.click(portal.page.get_by_role("link", name="poor-1"))
    portal.click(portal.page.get_by_role("link", name="Runs"))
    assert portal.state == before
    expect(subtitle).to_have_text("6 of 7 runs ticked")


def test_evaluation_that_shares_ids_has_its_own_lists(portal):
    portal.open(project="real", run="shared", view="episodes", data="evaluation")
    assert [row[:3] for row in portal.rows("worst")] == [["env-0", "0", "70"], ["env-0", "1", "71"]]
    portal.press("2")
    portal.arrive("environments")
    assert portal.rows("environments") == [["env-0", "71", "1"]]


def test_the_page_follows_whatever_happens_to_a_store(portal, another_store):
    store, main_area = another_store(), portal.page.locator("main")
    extent = portal.page.locator(".extent")

    def write(name, updates, **options):
        with metrana.init(name, store=store, **options) as run:
            for update in updates:
                log_update(run, update, environments=2)

    with serving(store) as portal.link:
        portal.open(pick=["first", "second"])
        expect(main_area).to_contain_text("Waiting for the first run")
        for name in ("first", "second"):
            write(name, range(2))
        portal.come_back()
        expect(portal.panel("runs")).to_contain_text("2 of 2 runs ticked")
        metrana.rename_run("second", "renamed", store=store)
        portal.come_back()
        expect(portal.page.get_by_label("Compare renamed")).to_be_checked()
        expect(main_area.get_by_role("alert")).to_have_count(0)

        portal.open(run="first")
        write("first", [2, 3], resume_strategy="allow")
        portal.come_back()
        expect(extent).to_contain_text("RL step 3")
        write("first", [], rewind_to_rl_step=1)
        portal.come_back()
        expect(extent).to_contain_text("RL step 1")
        portal.choose("Related runs", "first.rewound-1")
        expect(extent).to_contain_text("RL step 3")
        metrana.delete_run("first", store=store)
        portal.come_back()
        expect(main_area.get_by_role("alert").first).to_contain_text("no run 'first.rewound-1'")

        portal.open(run="renamed")
        if Path(store).exists():
            Path(store).unlink()
        else:
            with psycopg.connect(store, autocommit=True) as connection:
                (schema,) = connection.execute("SELECT current_schema()").fetchone()
                connection.execute(f"DROP SCHEMA {schema} CASCADE; CREATE SCHEMA {schema}")
        write("renamed", range(6))
        portal.come_back()
        expect(extent).to_contain_text("RL step 5")


def test_the_banner_reaches_any_series(portal):
    portal.open(project="real", run="crowded")
    portal.click(portal.button("Show it"))
    assert portal.point_at("steps", 1)[:3] == ["Step 1", "a", "NaN"]
    expect(portal.panel("points").locator("tr[aria-current]")).to_contain_text("NaN")
    portal.open(project="real", run="endless")
    portal.click(portal.button("Show it"))
    expect(portal.panel("points").locator("tr[aria-current] td")).to_have_text(
        ["4", "NaN", "\N{EN DASH}", "\N{EN DASH}"]
    )
    # The second point of the sparse series is the sixth step.
    portal.type("Series", "")
    area = portal.page.locator("[data-panel=steps]", has_text="sparse").locator(".u-over")
    portal.click(area, position={"x": area.bounding_box()["width"] - 2, "y": 20})
    expect(portal.panel("points").locator("tr[aria-current] td")).to_have_text(["5", "15", "-2", "\N{EN DASH}"])


def test_the_banner_reaches_a_component_of_a_trace(portal):
    portal.open(project="real", run="sensed")
    expect(portal.page.get_by_role("status")).to_contain_text(
        "At least 1 non-finite point. The first: observation[17]{agent=a11} was NaN in env-0, episode 0, step 2"
    )
    portal.click(portal.button("Show it"))
    expect(portal.panel("trace").locator("h2")).to_have_text("observation{agent=a11}")
    expect(portal.panel("trace")).to_contain_text("at step 2")
    assert portal.point_at("trace", 17 / 39)[::2] == ["Component 17", "NaN"]


def test_metrics_go_by_rl_step_in_sections(portal):
    portal.open(project="real", run="dip", view="metrics", at=7)
    titles = portal.page.locator("[data-panel=metric] h2")
    expect(titles).to_have_text(["eval/score", "train/loss"])
    expect(portal.panel("metric").locator(".subtitle")).to_have_text("7 in steps 6,954\N{EN DASH}7,014")
    portal.press("ArrowRight")
    expect(portal.panel("metric").locator(".subtitle")).to_have_text("8 in steps 7,991\N{EN DASH}8,051")
    portal.click(portal.page.locator(".section > summary").first)
    expect(titles).to_have_text(["train/loss"])
    portal.page.get_by_label("Search", exact=True).press_sequentially("SCO")
    expect(titles).to_have_text(["eval/score"])
    settle(portal.page)
    assert portal.point_at("metric", 20 / 31)[:3] == ["Steps 19,947\N{EN DASH}20,007", "eval/score", "20"]
    portal.click_here()
    portal.arrive("environments")
    assert (portal.state["at"], portal.state["until"]) == ("20", "20")


def test_a_charts_tools(portal):
    portal.open(project="real", run="dip", view="metrics", find="loss")
    canvas, outside = portal.panel("metric").locator("canvas"), portal.panel("metric").locator(".outside")
    pictures = [canvas.evaluate("canvas => canvas.toDataURL()")]
    portal.click(portal.tool("metric", "Trim"))
    expect(outside).to_contain_text("2 off the scale")
    portal.click(portal.tool("metric", "Trim"))
    portal.click(portal.tool("metric", "Log"))
    expect(outside).to_contain_text("1 off the scale")
    portal.click(portal.tool("metric", "Log"))
    for weight in ("0.9", "0"):
        portal.page.get_by_label("Smoothing").fill(weight)
        settle(portal.page)
        pictures.append(canvas.evaluate("canvas => canvas.toDataURL()"))
    assert pictures[0] == pictures[2] != pictures[1]
    smoothed = "import('./portal/widgets/chart-math.js').then(({ smoothed }) => smoothed([3, null, 6], 0.5))"
    assert portal.page.evaluate(smoothed) == [3, None, 5]

    portal.drag("metric", 9.5 / 31, 20.5 / 31)
    assert [portal.point_at("metric", share)[2] for share in (0, 1)] == ["1,000", "20"]
    portal.click(portal.button("Zoom out"))
    assert portal.point_at("metric", 1)[2] == "31"
    assert portal.download("metric", "PNG").read_bytes().startswith(b"\x89PNG")
    portal.click(portal.button("Enlarge"))
    assert portal.page.locator(".enlarged .u-over").bounding_box()["width"] > 1200
    portal.press("Escape")
    assert "large" not in portal.state


def test_overlay_shows_the_ticked_episodes(portal):
    portal.open(project="real", run="shared", view="environments")
    for name in ("env-0", "env-1"):
        portal.click(portal.page.get_by_label(f"Overlay {name}", exact=True))
    portal.click(portal.button("Overlay 2"))
    assert portal.rows("facts") == [["episode", "9", "4"], ["episode_reward", "9", "4"]]
    portal.press("ArrowLeft")
    assert portal.rows("facts")[0] == ["episode", "8", "3"]
    portal.press("2")
    portal.arrive("environments")
    expect(portal.button("Overlay 2")).to_be_visible()
    portal.open(project="real", run="shared", view="episodes")
    for episode in (0, 2):
        portal.click(portal.panel("worst").get_by_label(f"Overlay env-1, episode {episode}"))
    portal.click(portal.tool("worst", "Overlay 2"))
    assert portal.rows("facts")[0] == ["episode", "0", "2"]


def test_a_csv_holds_every_page_and_attribute(portal):
    portal.open(run="walk", view="episodes", column="")
    saved = portal.csv("worst")
    assert (len(saved), saved[0]["environment_id"], saved[0]["floor"]) == (480, "env-17", "ice")


def test_long_ids_look_different(portal):
    portal.open(project="real", run="long", view="environments")
    beginnings = [
        f"\N{HORIZONTAL ELLIPSIS}{site}\N{HORIZONTAL ELLIPSIS}{n}/sh" for site in ("east", "west") for n in (1, 2)
    ]
    assert [name[:10] for name in portal.panel("heatmap").locator(".name").all_text_contents()] == beginnings
    assert [row[0][:10] for row in portal.rows("environments")] == beginnings


def test_errors_and_warnings_hold_no_python(portal):
    python = re.compile(r"Range\(|QueryClient|with_label|_runs|max_series|=True|find_non_finite")
    portal.open(project="wide", run="wide", group="attr(environment_id)", at=99, until=99)
    expect(portal.panel("curve").get_by_role("alert")).to_contain_text("add a filter")
    expect(portal.panel("environments")).to_contain_text("none at RL step 99")
    assert not python.search(portal.page.locator("main").text_content())
    portal.open(run="walk", view="environments", series="ENVIRONMENT_STEP:speed")
    expect(portal.panel("curve")).to_contain_text("2 NaN or infinite points were left out")
    assert not python.search(portal.page.locator("main").text_content())


def test_video_traces_terms_and_text_share_a_cursor(portal):
    portal.open(project="real", run="filmed", view="steps", env="env-0", episode=0)
    video = portal.page.locator("video")
    expect(video).to_have_js_property("readyState", 4)
    expect(portal.page.locator("[data-panel=trace] h2")).to_have_text(["Reward terms", "pixels", "state"])
    assert portal.point_at("trace", 6 / 9) == ["Step 6", "gain", "12", "", "cost", "-6", ""]
    assert set(portal.page.locator(".shared-cursor").evaluate_all("all => all.map(one => one.dataset.at)")) == {"6"}
    assert video.evaluate("video => video.currentTime") == pytest.approx(0.65)
    expect(portal.page.locator(".text[aria-current] pre")).to_have_text(HOSTILE[0])
    expect(portal.page.locator("[data-panel=trace]", has_text="pixels")).to_contain_text("at step 6")
    assert portal.page.locator(".picture").evaluate("c => c.getContext('2d').getImageData(0, 0, 1, 1).data[0]") == 60
    portal.page.mouse.move(0, 0)
    video.evaluate("video => { video.currentTime = 0.25; }")
    expect(portal.page.locator(".shared-cursor").first).to_have_attribute("data-at", "2")
    expect(portal.page.locator(".text[aria-current] pre")).to_have_text("start")


def test_a_prompts_completions_stand_side_by_side_through_training(portal):
    portal.open(project="real", run="language")
    portal.press("6")
    portal.arrive("completions")
    assert portal.rows("prompts") == [["What is 1 + 1?", "3.5", "14"], ["Say <b>hi</b>", "13.5", "14"]]
    cards = portal.page.locator(".completion pre")
    expect(cards).to_have_text([f"try {member} at {step}" for step in (0, 2, 4, 6) for member in (1, 0)])
    saved = portal.csv("completions")
    assert (len(saved), saved[0]["prompt"], saved[0]["completion"]) == (14, "What is 1 + 1?", "try 1 at 6")
    portal.point_at("completions", 0.5)
    portal.click_here()
    expect(cards.nth(4)).to_have_text("try 1 at 3")
    portal.type("Filter", 'text(completion) CONTAINS "0 at 2"')
    assert [row[1:] for row in portal.rows("prompts")] == [["2", "1"], ["12", "1"]]
    expect(cards).to_have_text(["try 0 at 2"])
    portal.type("Filter", "")
    portal.type("Search", "<B>")
    expect(portal.page.locator(".prompt")).to_have_text("Say <b>hi</b>")
    portal.click(portal.button("episode 13 \u203a"))
    expect(portal.panel("media").locator("pre")).to_have_text(["Say <b>hi</b>", "try 1 at 6"])


def test_a_report_opens_alone_and_keeps_text_as_text(portal, shown_store, tmp_path):
    def opened(run, project):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.html"
        result = CliRunner().invoke(main, ["report", run, "--store", shown_store, "--project", project, "-o", file])
        assert (result.exit_code, result.stderr) == (0, ""), result.exception
        portal.page.goto(file.as_uri())
        assert portal.page.locator("script, img").count() == 0
        return portal.page.locator("body")

    body = opened("dip", "real")
    expect(body.locator("h2").first).to_have_text("Diagnosis")
    expect(body.locator("table:not(details *)").first).to_contain_text('attr(firmware) == "beta"')
    expect(body.locator("details").filter(has_not_text="Timeline")).to_contain_text(["beta"] * 6)
    assert (body.locator("rect.change").count(), body.locator("path.line:not(details *)").count()) == (1, 3)
    expect(opened("duel", "real").locator(".legend").first).to_have_text("■ blue■ red")
    expect(opened("filmed", "real").locator("pre")).to_have_text(["start", HOSTILE[0]])
    expect(portal.page.locator("video")).to_have_js_property("videoWidth", 32)
    expect(opened(HOSTILE[0], "hostile").locator("h1")).to_have_text(HOSTILE[0])
    expect(opened("supervised", "other").locator("figcaption")).to_have_text("loss by step")
    expect(opened("endless", "real")).to_contain_text("NaN and infinities")


def test_the_theme_is_remembered(portal):
    portal.open()
    portal.click(portal.button("Theme"))
    portal.page.reload()
    expect(portal.page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")


def test_the_openapi_page_works_offline(portal):
    portal.page.goto(f"{portal.link}docs")
    routes = portal.page.request.get(f"{portal.link}openapi.json").json()["paths"]
    assert len(routes) > 13
    expect(portal.page.locator(".operation")).to_have_count(len(routes))
    operation = portal.page.locator(".operation").first
    operation.locator("summary").click()
    expect(operation).to_contain_text("numberOfEnvironments")
    operation.get_by_label("Request body").fill('{"run": "walk"}')
    operation.get_by_role("button", name="Send").click()
    expect(operation.locator("pre")).to_contain_text('"numberOfEnvironments": "31"')


def test_a_key_works_at_once_after_a_dialog_closes(portal):
    portal.open(project="real", run="duel", view="environments")
    portal.press("?")
    # In one script, so that the key always comes before the dialog's `close` event, as it can on a busy machine.
    portal.page.evaluate(
        """() => {
          document.querySelector("dialog").close();
          document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "3", bubbles: true }));
        }"""
    )
    portal.arrive("episodes")
