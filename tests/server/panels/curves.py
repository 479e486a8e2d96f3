"""The views Diagnosis, Environments, Episodes, Summaries and Metrics, and runs that are awkward for them."""

import numpy as np
import pandas as pd

import metrana
from tests.diagnose.cases import sensor_rescaled_in_some_episodes
from tests.diagnose.runs import STEPS, Training
from tests.server.panels import Visit, assert_same, is_same, shows
from tests.server.samples import HOSTILE

SENSOR, UNEVEN, TEAMS = ({"project": "awkward", "run": run} for run in ("sensor", "uneven", "teams"))
UNEVEN_IDS = [f"env-{slot:03}" for slot in range(120)]


def log_runs(store):
    scope = {"store": store, "project_name": "awkward"}
    sensor_rescaled_in_some_episodes(training := Training())
    for steps in (range(20), range(20, STEPS)):
        with metrana.init("sensor", resume_strategy="allow", **scope) as run:
            training._log_steps(run, steps)
            run.log("system/cpu_cores_used", 3, step=steps[-1])
            advantages = training.random.normal(steps[-1] / 10, 1, 200)
            run.log_histogram("train/advantage", np.append(advantages, np.nan), step=100 * steps[-1])
    for log in (_uneven, _teams):
        with metrana.init(log.__name__.lstrip("_"), **scope) as run:
            log(run)


def _uneven(run):
    """Slot s ends an episode every 1 + s % 3 RL steps, with the return s. Only even slots log `success`.

    `terrain` changes with each episode of slot 110, and in no other. At RL step 4 every `speed` is NaN.
    """
    slots, ids = np.arange(len(UNEVEN_IDS)), np.array(UNEVEN_IDS)
    lengths = 1 + slots % 3
    run.log_env_attributes(UNEVEN_IDS, {"mass": slots / 10, "terrain": np.where(slots % 4, "flat", "ice")}, episode=0)
    run.log_env_attributes(UNEVEN_IDS[:100], {"tint": "red"}, episode=0)
    for step in range(12):
        episodes, ends = step // lengths, (step + 1) % lengths == 0
        run.log_env_attributes(UNEVEN_IDS[110], {"terrain": f"new-{episodes[110]}"}, episode=int(episodes[110]))
        speeds = np.full(len(slots), np.nan if step == 4 else step)
        run.log_rl_environment_step("speed", speeds, step, episode=episodes, env_id=UNEVEN_IDS)
        for name, chosen in (("episode_reward", ends), ("success", ends & (slots % 2 == 0))):
            run.log_rl_episode(name, slots[chosen], step, episode=episodes[chosen], env_id=ids[chosen].tolist())


def _teams(run):
    """Each agent has a policy of its own. In RL steps 20 to 25, red loses 10 where `zeta` is low."""
    ids, random = [f"env-{slot}" for slot in range(16)], np.random.default_rng(0)
    zeta = np.arange(16) / 16
    run.log_env_attributes(ids, {"alpha": 1, "beta": 2, "zeta": zeta}, episode=0)
    for step in range(32):
        for agent, policy in (("blue", "old"), ("green", "old"), ("red", "new")):
            returns = random.normal(10, 0.5, 16) - 10 * ((agent == "red") & (20 <= step <= 25) & (zeta < 0.5))
            labels = {"agent": agent, "policy": policy}
            run.log_rl_episode("episode_reward", returns, step, episode=step, env_id=ids, labels=labels)


OVERVIEW, RANKINGS = {"curve", "heatmap", "environments"}, {"curve", "worst", "best"}
_ENVIRONMENTS, _EPISODES = {"view": "environments"}, {"view": "episodes"}
VISITS = [
    Visit("diagnosis", SENSOR, {"findings", "timeline", "unchecked", "curve"}),
    Visit("summaries", {**SENSOR, "view": "summaries", "component": "n[1]", "group": "bins(wind, 2)"}, {"summary"}),
    Visit("saturation", {**SENSOR, "view": "summaries", "statistic": "at_bound"}, {"summary"}),
    Visit("metrics", {**SENSOR, "view": "metrics", "find": "a", "at": 30}, {"metric", "histogram", "attributes"}),
    Visit("gaps", {**UNEVEN, **_ENVIRONMENTS, "series": "ENVIRONMENT_STEP:speed", "band": "ci", "page": 1}, OVERVIEW),
    Visit("changing", {**UNEVEN, **_ENVIRONMENTS, "at": 2, "until": 7, "group": "attr(tint)", "page": 2}, OVERVIEW),
    Visit("agents", {**TEAMS, **_EPISODES, "whyfrom": 20, "whyto": 25, "page": 1}, {*RANKINGS, "explanation"}),
    Visit("evaluation", {"project": "real", "run": "shared", **_EPISODES, "data": "evaluation"}, RANKINGS),
    Visit("hostile", {"project": "hostile", "run": HOSTILE[0], **_ENVIRONMENTS}, OVERVIEW),
]


def _groups(data):
    """Its rows for each line, by x alone."""
    keys = [str(key[:-1]) if isinstance(key, tuple) else "" for key in data.index]
    by_x = data.set_axis(data.index.get_level_values(-1))
    return [rows for _, rows in by_x.groupby(np.array(keys), sort=False)]


def _assert_line(line, expected):
    """A line has these columns at their index, and no other point."""
    drawn = pd.DataFrame({name: line[name] for name in expected}, line["x"]).dropna(subset="y")
    assert_same(drawn.index, expected["y"].index)
    for name, values in expected.items():
        assert_same(drawn[name], values)


@shows("curve")
def _curve(picture, data):
    for line, rows in zip(picture.lines, _groups(data), strict=True):
        middle, counts = rows.iloc[:, 0], rows.iloc[:, -1]
        low, high = rows.iloc[:, 1], rows.iloc[:, 2]
        if "std" in rows:
            half = rows["std"].fillna(0) * (1.96 / np.sqrt(counts) if picture.state.get("band") == "ci" else 1)
            low, high = middle - half, middle + half
        _assert_line(line, {"y": middle, "low": low, "high": high, "counts": counts})
        assert set(data.attrs.get("non_finite_positions", ())) <= set(line["x"])


@shows("summary")
def _summary(picture, data):
    statistic = picture.state.get("statistic", "mean")
    names = ["mean", "min", "max"] if statistic == "mean" else [statistic] * 3
    parts = (_groups(data.loc[f"{picture.title}/{name}"]) for name in names)
    for line, middle, low, high in zip(picture.lines, *parts, strict=True):
        _assert_line(line, {"y": middle["avg"], "low": low["min"], "high": high["max"], "counts": middle["episodes"]})


@shows("heatmap")
def _heatmap(picture, data):
    cells = picture.element.locator("figure").evaluate("figure => figure.rows.flatMap(({ cells }) => cells)")
    first, width = data.attrs["grid"]["first"], data.attrs["grid"]["width"]
    drawn = {(one["name"], first + width * one["bucket"]): one for one in cells if one.get("value") is not None}
    assert set(drawn) == set(data.index)
    assert_same([drawn[key]["value"] for key in data.index], data["avg"])
    assert_same([drawn[key]["middle"] for key in data.index], data["avg"].groupby(level=1).transform("median"))


@shows("environments", "worst", "best")
def _table(picture, data):
    summaries = iter(name for name in data.columns if "(scale=" in name)
    renamed = {"environment": "environment_id", "RL steps": "first_rl_step"}
    for heading in picture.headings:
        name = "current_episode" if heading == "episode" and "episode" not in data else renamed.get(heading, heading)
        assert_same(picture.column(heading), data[name if name in data else next(summaries)])
    assert f"of {data.attrs['total_count']:,}" in picture.text


@shows("explanation")
def _explanation(picture, data):
    cards = picture.element.locator(".finding").all_text_contents()
    for card, row in zip(cards, data.itertuples(), strict=True):
        assert row.condition in card and f"{row.episodes} episodes" in card and f"{row.after:.4g}" in card
        assert f"{row.environment_id}, episode {row.episode}" in card


@shows("findings")
def _findings(picture, data):
    cards = picture.element.locator(".cause").all_text_contents()
    for card, row in zip(cards, data.itertuples(), strict=True):
        assert card.startswith(row.severity.capitalize()) and row.text in card and row.advice.replace("`", "") in card
        assert f" {row.from_rl_step}" in card.split(row.text)[0]
    assert ("No fault found" in picture.text) == ("fault" not in set(data["severity"]))


@shows("timeline", "unchecked")
def _listing(picture, data):
    assert picture.rows == [[str(cell) for cell in row] for row in data[[data.columns[0], "text"]].to_numpy()]


@shows("metric")
def _metric(picture, data):
    for line, key in zip(picture.lines, data.columns.unique(0), strict=True):
        rows = data[key].droplevel("run").dropna(subset="value")
        band = {"low": rows["min"], "high": rows["max"]} if data.attrs["grid"]["width"] > 1 else {}
        _assert_line(line, {"y": rows["value"], **band})


@shows("histogram")
def _histogram(picture, data):
    (line,) = picture.lines
    _assert_line(line, {"y": data["median"], "low": data["min"], "high": data["max"]})


@shows("attributes")
def _attributes(picture, data):
    shown = dict(zip(*(picture.element.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
    assert list(shown) == [path for path in data if picture.state.get("find", "") in path.lower()]
    # A time is shown in the browser's zone, to the minute.
    assert all(is_same(shown[path], data[path]) for path in shown if path != "sys/created_at")
