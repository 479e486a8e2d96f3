"""The views Runs and About."""

import math

import numpy as np

import metrana
from tests.server.panels import Visit, assert_same, shows
from tests.server.samples import HOSTILE

UNEVEN, SEEDS = {"project": "uneven"}, {"project": "seeds"}
VERDICT = ["faults", "notices", "unchecked", "is_behind_peers"]
_ALONG_STEPS = {**UNEVEN, "axis": "total_env_steps", "omit": ""}

VISITS = [
    Visit("runs-by-env-steps", {**_ALONG_STEPS, "sort": "final:EPISODE:episode_reward"}, {"runs", "comparison"}),
    Visit(
        "groups-of-a-loss",
        {**_ALONG_STEPS, "series": "ML_STEP:loss", "lines": "config/lr", "siblings": 1},
        {"runs", "comparison", "scores"},
    ),
    Visit("two-runs", {**UNEVEN, "pick": ["whole", "tenth"], "series": "ML_STEP:loss"}, {"comparison", "differences"}),
    Visit("all-metrics", {**UNEVEN, "charts": "all"}, {"runs", "comparison"}),
    Visit("about", {**UNEVEN, "run": "large", "view": "about"}, {"about", "origin", "starts", "differences"}),
    Visit("about-hostile", {"project": "hostile", "run": HOSTILE[0], "view": "about"}, {"about", "origin"}),
]


def log_runs(store):
    """In `uneven` a return is the number of steps taken so far. In `seeds`, 1 and 2 have NaNs; 3 never learns."""
    flags = {f"flag_{number}": number % 2 == 0 for number in range(6)}
    for name, updates, batch, lr in (
        ("old", 1, 10, 1),
        ("whole", 40, 10, 3),
        ("tenth", 4, 10, 2),
        ("large", 10, 40, 3),
    ):
        # The swept value has more values than the flags, in which only an older experiment differs.
        config = {"lr": lr * 0.0001, "seed": updates, "log_dir": name, **({} if name == "old" else flags)}
        place = {"store": store, "project_name": "uneven", "experiment_name": "old" if name == "old" else "new"}
        with metrana.init(name, config=config, tags=HOSTILE[:2], **place) as run:
            for update in range(updates):
                total = (update + 1) * batch
                run.log_rl_environment_step("reward", np.ones(batch), update, episode=update, env_id="a")
                returned = math.nan if (name, update) == ("large", 4) else total
                run.log_rl_episode("episode_reward", returned, update, episode=update, env_id="a")
                run.log({"loss": 1 / total, **({} if name == "large" else {"total_env_steps": total})}, step=update)
    metrana.init("large", store=store, project_name="uneven", rewind_to_rl_step=8).close()
    metrana.set_notes("large", f"{HOSTILE[3]}\nsecond line", store=store, project_name="uneven")

    ids, noise = [f"env-{slot}" for slot in range(8)], np.random.default_rng(0).normal(size=(4, 40, 8))
    for seed in range(4):
        options = {"project_name": "seeds", "experiment_name": "ppo", "config": {"seed": seed, "gamma": 0.99}}
        with metrana.init(f"seed-{seed}", store=store, **options) as run:
            for step in range(40):
                returns = noise[seed, step] + 10 * min(step, 10) * (seed != 3)
                run.log_rl_episode("episode_reward", returns, step, episode=step, env_id=ids)
                run.log("loss", math.nan if (seed == 1 and step >= 30) or (seed, step) == (2, 20) else 1.0, step=step)
    metrana.init("blank", store=store, project_name="seeds").close()


@shows("runs")
def _runs(picture, data):
    for heading, name in (("run", "name"), ("status", "status"), ("experiment", "experiment")):
        assert_same(picture.column(heading), data[name])
    chosen = picture.headings[5:]
    summaries = [heading for heading in chosen if " · " in heading]
    in_frame = [heading for heading in chosen if heading not in summaries] + summaries
    for heading, (name, values) in zip(in_frame, data.iloc[:, 5:].drop(columns=VERDICT).items(), strict=True):
        assert all(word in name for word in heading.split(" · "))
        assert_same(picture.column(heading), values)


@shows("comparison")
def _comparison(picture, data):
    if data.columns.nlevels > 1:  # a run-level series by its own steps
        data = data.droplevel(0, axis="columns")
    lines = {line["label"]: line for line in picture.lines}
    assert list(lines) == list(data.index.unique(0))
    for label, rows in data.groupby(level=0):
        assert_same(lines[label]["x"], rows.index.get_level_values(1))
        for part, name in (("y", "value"), ("low", "low"), ("high", "high")):
            if name in rows:
                assert_same(lines[label][part], rows[name])


@shows("scores")
def _scores(picture, data):
    for shown, values in zip(zip(*picture.rows, strict=True), (data.index, data["value"], data["runs"]), strict=True):
        assert_same(shown, values)
    assert all(text in picture.text for text in data["text"].dropna())


@shows("differences")
def _differences(picture, data):
    assert picture.headings[1:] == list(data.columns)
    for shown, values in zip(zip(*picture.rows, strict=True), data.reset_index().T.to_numpy(), strict=True):
        assert_same(shown, values)


@shows("about")
def _about(picture, data):
    assert picture.element.locator(".tags .pill").all_text_contents() == sorted(data.get("sys/tags", ()))
    assert picture.element.locator(".notes").text_content() == data.get("sys/notes", "none")
    assert data["sys/experiment"] in picture.text


@shows("origin")
def _origin(picture, data):
    assert all(data[path] in picture.text for path in ("sys/command", "sys/host", "sys/versions/python"))


@shows("starts")
def _starts(picture, data):
    for heading, name in (("time", "timestamp"), ("after RL step", "rl_step"), ("host", "host")):
        assert_same(picture.column(heading), data[name])
