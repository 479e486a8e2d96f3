"""The episode page, Completions, and what every chart and table does, in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

import metrana
from tests.server.panels.episode import PROJECT, SPIKE_AT
from tests.support.browser import serving, settle

# What the browser does with an answer is the same on both databases, whose answers `test_every_panel.py` compares.
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("another_store", ["sqlite"], indirect=True)]

# How many columns of pixels have a blue that can be seen, in the top of the chart.
PAINTED = """canvas => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const columns = new Set();
    for (let at = 0; at < width * Math.floor(height * 0.3); at++)
        if (data[4 * at + 3] > 60 && data[4 * at + 2] - data[4 * at] > 80) columns.add(at % width);
    return columns.size;
}"""


def open_steps(portal, run, **state):
    portal.open(view="steps", project=PROJECT, run=run, **state)


def episodes_shown(portal):
    """As the table names them, and as the chart's first values tell: the episode, plus 10 in env-1."""
    firsts = portal.panel("steps").locator("figure").evaluate("figure => figure.lines.map(({ y }) => y[0] % 10)")
    assert portal.rows("facts")[0][1:] == list(map(str, firsts))
    return firsts


def test_overlaid_episodes_stop_together_at_either_end(portal):
    open_steps(portal, "robot", pin=["0:env-0", "1:env-0", "1:env-1"])
    for key, expected in [
        ("ArrowLeft", [0, 1, 1]),
        ("Shift+ArrowRight", [1, 2, 2]),  # env-1 has no episode 3
        ("Home", [0, 1, 1]),
        ("End", [1, 2, 2]),
    ]:
        portal.press(key)
        assert episodes_shown(portal) == expected, key
    saved = [(row["environment_id"], row["episode"], row["env_step"]) for row in portal.csv("steps")]
    assert saved == [(*one, str(step)) for one in (("env-0", "1"), ("env-0", "2"), ("env-1", "2")) for step in range(8)]

    open_steps(portal, "robot", pin=["1:env-0", "57:env-1"])
    expect(portal.panel("steps").locator(".legend button")).to_have_text(["env-0 · episode 1"])
    expect(portal.panel("facts")).to_contain_text("no training episode 57 in environment 'env-1'")


@pytest.mark.parametrize(
    "state", [{"env": ["env-1", "env-2"], "episode": 3}, {"pin": ["3:env-1", "3:env-2"]}], ids=list
)
def test_quick_edits_of_the_overlay_all_count(portal, state):
    portal.open(view="steps", run="walk", **state)
    held = []
    # The page is kept from showing the added environment, as a slow store would keep it.
    portal.page.route(
        "**/private/call", lambda route: held.append(route) if "IN [" in route.request.post_data else route.continue_()
    )
    try:
        portal.page.get_by_label("Add an environment").fill("env-29")
        portal.page.keyboard.press("Enter")
        portal.page.wait_for_url("**env-29**")
        portal.button("Remove env-1").click()
        portal.page.keyboard.press("ArrowRight")
    finally:
        for route in held:
            route.continue_()
        portal.page.unroute_all(behavior="wait")
    settle(portal.page)
    expect(portal.page.locator(".chip button:first-of-type")).to_have_text(["env-2", "env-29"])
    assert portal.rows("facts")[0] == ["episode", "4", "4"]


def test_one_spike_among_thousands_of_steps_survives_every_tool(portal):
    open_steps(portal, "spike")
    panel = portal.panel("steps")
    canvas, outside = panel.locator("canvas"), panel.locator(".outside")
    plain = canvas.evaluate(PAINTED)
    assert 0 < plain < 8
    panel.get_by_label("Smoothing").fill("0.95")
    settle(portal.page)
    assert canvas.evaluate(PAINTED) == plain
    panel.get_by_label("Smoothing").fill("0")
    portal.click(portal.tool("steps", "Log"))
    assert 0 < canvas.evaluate(PAINTED) < 8 and outside.is_hidden()
    portal.click(portal.tool("steps", "Log"))
    portal.click(portal.tool("steps", "Trim"))
    expect(outside).to_contain_text("1 off the scale")
    portal.click(portal.tool("steps", "Trim"))

    portal.click(portal.tool("steps", "Enlarge"))
    expect(panel.locator(".subtitle")).to_contain_text("5 steps a point")
    portal.drag("steps", 0.6, 0.64)
    portal.page.reload()
    settle(portal.page)
    (line,) = panel.locator("figure.enlarged").evaluate("figure => figure.lines.map(({ x, y }) => ({ x, y }))")
    assert len(line["x"]) < 900 and line["y"][line["x"].index(SPIKE_AT)] == 50


def test_every_term_and_component_is_read_at_the_fixed_step(portal):
    open_steps(portal, "robot", env="env-0", episode=2)
    portal.point_at("trace", 5 / 7)
    portal.click_here()
    values = dict(portal.rows("fixed-step"))
    assert [values[f"terms/term-{term:02}"] for term in range(15)] == [f"{term}.625" for term in range(15)]
    assert (values["reward"], values["observation[17]"], values["observation[19]"]) == ("2.625", "NaN", "19.625")

    board, grid = (portal.page.locator("[data-panel=trace]", has_text=text) for text in ("board", "int64 [24, 40]"))
    expect(board.locator("tr").nth(1).locator("td")).to_have_text(["2", "10", "1", "1", "1", "1", "2"])
    colours = grid.locator("canvas").evaluate(
        "canvas => [...new Set(new Uint32Array(canvas.getContext('2d').getImageData(0, 0, 40, 24).data.buffer))]"
    )
    brightest = np.array(colours, np.uint32).view(np.uint8).reshape(-1, 4)[:, :3].max(axis=1)
    assert len(colours) == 6 and brightest.min() > 100
    grid.locator("canvas").hover(position={"x": 295, "y": 175})
    expect(grid.locator(".tooltip")).to_have_text("Row 23, column 39: 5")


def test_an_episode_without_traces_says_why_and_leads_to_one_with_them(portal):
    open_steps(portal, "sampled", env="plain")
    note = portal.page.get_by_role("note")
    expect(note).to_contain_text("traces were not kept")
    assert portal.rows("episode-summaries") == [["observation[0]", "0", "2", "1"], ["observation[1]", "-4", "0", "-2"]]
    note.get_by_role("button").click()
    expect(portal.panel("trace").locator(".subtitle")).to_have_text("trace of env-0, episode 0")
    expect(note).to_be_hidden()
    expect(portal.panel("episode-summaries")).to_be_hidden()
    portal.open(view="steps", run="walk")
    expect(note).to_contain_text("No episode here has traces")


def test_completions_keep_their_reward_and_every_prompt(portal):
    portal.open(view="completions", project=PROJECT, run="verl", series="EPISODE:terms/acc")
    assert portal.rows("prompts") == [
        ["Name a prime", "0.25", "12", "6"],
        ["What is 2 + 2?", "0.50", "12", "0"],
        ["Divide <b>1</b> by 0", "\N{EN DASH}", "12", "12"],
    ]
    portal.click(portal.panel("prompts").get_by_role("cell", name="Divide"))
    expect(portal.panel("generation").locator(".completion b")).to_have_text(["unscored"] * 2)
    expect(portal.panel("generation").locator("pre")).to_have_text(["=1/0 @1", "oops @1"])
    portal.choose("Reward", "terms/acc")
    assert [row[1] for row in portal.rows("prompts")] == ["0.0", "0.5", "1.0"]


def test_a_live_refresh_keeps_the_tooltip_the_focus_and_the_scrolling(portal, another_store):
    store, page = another_store(), portal.page
    with metrana.init("live", store=store) as run, serving(store) as portal.link:

        def play(steps):
            run.log_rl_environment_step("speed", np.full(steps, 7.0), 0, episode=0, env_id="a")
            run.flush()
            portal.come_back()

        play(60)
        portal.open(view="steps", run="live")
        scroller = portal.panel("points").locator(".scroller")
        portal.panel("points").locator("tbody tr").nth(40).focus()
        scrolled = scroller.evaluate("element => element.scrollTop")
        assert portal.point_at("steps", 1)[:3] == ["Step 59", "a", "7"] and scrolled > 0
        play(10)
        expect(portal.panel("steps").locator(".tooltip:visible strong")).to_have_text("Step 69")
        expect(portal.panel("points").locator("tbody tr")).to_have_count(70)
        expect(portal.panel("points").locator("tbody tr").nth(40)).to_be_focused()
        assert scroller.evaluate("element => element.scrollTop") == scrolled

        portal.click(portal.tool("steps", "Enlarge"))
        play(10)
        page.wait_for_function("() => document.querySelector('figure.enlarged').lines[0].x.length === 80")
        expect(portal.tool("steps", "Shrink")).to_be_focused()


def test_events_are_marked_on_a_chart_and_merge_where_they_touch(portal):
    open_steps(portal, "spike")
    portal.page.evaluate(
        """async () => {
          const { chart } = await import("./portal/widgets/chart.js");
          const timeline = [{ x: 500, text: "<b>resumed</b>" }, { x: 501, text: "KL jumped", isFault: true }];
          timeline.push({ x: 900, text: "saved" }, { x: 2000, text: "beyond the curve" });
          const line = { label: "", color: "#000000", x: [0, 500, 1000], y: [1, 2, 3] };
          const figure = chart([line], { title: "", noun: "RL step", zoom: {}, timeline });
          document.querySelector("[data-panel=steps] .body").replaceChildren(figure);
        }"""
    )
    expect(portal.panel("steps").locator(".event")).to_have_class(["event fault", "event"])
    portal.point_at("steps", 0.5)
    texts = ["◆ RL step 501: KL jumped", "◆ RL step 500: <b>resumed</b>"]
    expect(portal.panel("steps").locator(".events div")).to_have_text(texts)
    portal.page.reload()


def test_nothing_scrolls_sideways_on_a_phone(portal):
    size = portal.page.viewport_size
    portal.page.set_viewport_size({"width": 360, "height": 740})
    try:
        for state in (
            {"view": "steps", "project": PROJECT, "run": "robot", "pin": ["2:env-0", "0:env-0", "1:env-1"]},
            {"view": "steps", "project": PROJECT, "run": "sampled", "env": "plain"},
            {"view": "steps", "project": "real", "run": "long"},
            {"view": "completions", "project": PROJECT, "run": "verl"},
        ):
            portal.open(**state)
            assert portal.page.evaluate("document.documentElement.scrollWidth") == 360, state
    finally:
        portal.page.set_viewport_size(size)


def test_agents_are_named_in_full_and_an_open_episode_says_so(portal, tmp_path):
    with metrana.init("team", store=(store := str(tmp_path / "metrana.db"))) as run:
        for episode in (0, 1):
            for agent in ("the_first_of_the_team", "the_first_of_the_others"):
                run.log_rl_environment_step("reward", [1.0], 0, episode=episode, env_id="a", labels={"agent": agent})
        run.log_rl_episode("episode_reward", 1.0, 0, episode=0, env_id="a")
    with serving(store) as portal.link:
        portal.open(run="team", view="steps", episode=0, step=0)
        assert {row[0] for row in portal.rows("fixed-step")} == {
            "reward{agent=the_first_of_the_team}",
            "reward{agent=the_first_of_the_others}",
        }
        assert portal.panel("facts").locator(".note").count() == 0
        portal.press("ArrowRight")
        expect(portal.panel("facts").locator(".note")).to_contain_text("Episode 1 of a has not ended")
