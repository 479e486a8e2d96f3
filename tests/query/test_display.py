"""The charts that notebooks and the report share."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient
from metrana.read.display.charts import Line, chart
from metrana.report import report_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

BROKEN = [1.0, 2.0, 3.0, math.nan, math.inf, 3.0, 2.0]


def drawn(page, title, kind="line"):
    """The unbroken parts of one kind of path in the chart of this title, each as its points in pixels."""
    (svg,) = (one for one in re.findall("<svg.*?</svg>", page) if f'aria-label="{title}"' in one)
    paths = "".join(path.get("d") for path in ElementTree.fromstring(svg).iter("path") if path.get("class") == kind)
    parts = (re.findall(r"([\d.]+),([\d.]+)", part) for part in paths.split("M")[1:])
    return [[(float(x), float(y)) for x, y in part] for part in parts]


def sizes(page, title, kind="line"):
    return [len(part) for part in drawn(page, title, kind)]


def test_every_curve_of_a_report_breaks_where_no_value_is_finite(store):
    with metrana.init("run", store=store) as run:
        for step, value in enumerate(BROKEN):
            place = {"rl_step": step, "episode": step, "env_id": "a"}
            run.log_rl_environment_step("speed", value, **place)
            run.log_rl_episode("episode_reward", value, **place)
            run.log("loss", value, step=2 * step)
            run.log("loss", 1.0, step=2 * step + 1, evaluation=True)
            if math.isfinite(value):
                run.log_rl_episode("seldom", value, **place)
    with QueryClient(store) as client:
        page = report_of(client, "run", episodes=0)
    assert sizes(page, "episode_reward") == sizes(page, "speed") == [3, 2]
    assert sizes(page, "episode_reward", "band") == [6, 4]
    assert sizes(page, "episode_reward", "gaps") == [1, 1]
    assert sorted(sizes(page, "loss")) == [2, 3, 7]
    assert sizes(page, "seldom") == [5] and not sizes(page, "seldom", "gaps")


def test_an_episodes_curve_breaks_too(tmp_path):
    with metrana.init("run", store=tmp_path / "metrana.db") as run:
        run.log_rl_environment_step("speed", [*BROKEN, math.nan, 5.0], 0, episode=0, env_id="a")
    with QueryClient(tmp_path / "metrana.db") as client:
        page = client.fetch_episode("run", "a", 0)._repr_html_()
    assert (sizes(page, "speed"), sizes(page, "speed", "dots")) == ([3, 2], [1])


def test_a_long_line_is_thinned_but_keeps_a_single_spike_and_a_single_gap():
    y = np.zeros(100_000)
    y[20_000], y[70_000] = 1, math.nan
    before, after = drawn(chart("long", "", [Line("", np.arange(len(y)), y)]), "long")
    assert len(before) + len(after) < 1000
    assert len({height for _, height in before}) == 2 and len({height for _, height in after}) == 1


@pytest.mark.parametrize("values", [[-1.7e308, 1.7e308], [0.0, 5e-324], [3.0, 3.0]], ids=str)
def test_extreme_values_stay_within_the_chart(values):
    (points,) = drawn(chart("extreme", "", [Line("", np.arange(2), np.array(values))]), "extreme")
    assert len(points) == 2 and all(0 < height < 170 for _, height in points)


def test_a_nan_among_a_buckets_other_values_breaks_the_curve_and_no_series_hides_another(store):
    """Each point of these curves is five steps, of which only RL step 502 has a NaN."""
    with metrana.init("run", store=store) as run:
        for step in range(1000):
            value, place = math.nan if step == 502 else 1.0, {"rl_step": step, "episode": step, "env_id": "a"}
            run.log_rl_environment_step("speed", [value] * 8, **place)
            run.log_rl_episode("episode_reward", value, **place)
            run.log("loss", 50.0 if step == 100 else value, step=4096 * step)
    with QueryClient(store) as client:
        page = report_of(client, "run", episodes=0)
    for title in ("episode_reward", "speed", "loss"):
        assert [sizes(page, title, kind) for kind in ("line", "dots", "gaps")] == [[100, 99], [1], [1]], title
    (band,), (line, _) = drawn(page, "loss", "band"), drawn(page, "loss")
    assert min(y for _, y in band) < min(y for _, y in line)
    table = ElementTree.fromstring(re.search("<table>.*?</table>", page.partition("<h2>NaN and inf")[2])[0])
    assert [[cell.text for cell in row] for row in table] == [
        ["series", "value", "RL step", "environment", "episode", "step in the episode", "own step"],
        ["speed", "nan", "502", "a", "502", "0", None],
        ["episode_reward", "nan", "502", "a", "502", None, None],
        ["loss", "nan", "502", None, None, None, str(4096 * 502)],
    ]


def test_an_episode_shows_no_nan_for_a_sparse_series_and_summaries_for_what_has_no_trace(tmp_path):
    with metrana.init("run", store=tmp_path / "metrana.db") as run:
        steps = np.arange(4.0)[:, None]
        run.log_rollout(steps, steps == 3, rl_step=0, time_axis=0, summaries={"observation": steps[..., None]})
        run.log_rl_environment_step("sparse", [1, 2], 0, episode=0, env_step=[0, 3], env_id="env-0")
    with QueryClient(tmp_path / "metrana.db") as client:
        page = client.fetch_episode("run", "env-0", 0)._repr_html_()
    assert (sizes(page, "sparse"), sizes(page, "sparse", "gaps")) == ([2], [])
    assert "<td>observation[0]</td><td>0</td><td>3</td><td>1.5</td>" in page
