"""The episode page and Completions."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import metrana
from metrana.transfer import import_path
from tests.server.panels import Visit, assert_same, shows
from tests.server.samples import HOSTILE

PROJECT = "inside"
SPIKE_AT = 12_345
VERL = {  # each prompt's completions in every RL step, as (text, score)
    "What is 2 + 2?": [("5", 0.0), ("4", 1.0)],
    "Divide <b>1</b> by 0": [("=1/0", float("nan")), ("oops", float("nan"))],
    "Name a prime": [("9", float("inf")), ("7", 0.25)],
}


def log_runs(store):
    def init(name, **options):
        return metrana.init(name, store=store, project_name=PROJECT, **options)

    with init("spike") as run:
        run.log_rl_environment_step("force", 1 + 49 * (np.arange(20_000) == SPIKE_AT), 0, episode=0, env_id="a")
    with init("robot") as run:
        _robot(run)
    with init("sampled", keep=metrana.Keep(all_until_mb=0)) as run:
        _sampled(run)
    with tempfile.TemporaryDirectory() as folder:
        (rollouts := Path(folder, "verl")).mkdir()
        for step in range(1, 7):
            rows = (
                {
                    "input": prompt,
                    "output": f"{text} @{step}",
                    "gts": "4",
                    "score": score,
                    "step": step,
                    "acc": score > 0,
                }
                for prompt, completions in VERL.items()
                for text, score in completions
            )
            (rollouts / f"{step}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        import_path(rollouts, store=store, project_name=PROJECT)


def _robot(run):
    """Term t is t + step / 8, and component c of the observation is c + step / 8. env-1 has one episode fewer."""
    rng, steps = np.random.default_rng(0), np.arange(8)[:, None] / 8
    for episode in range(4):
        ids = ["env-0", "env-1"][: 1 if episode == 3 else 2]
        each = np.ones((8, len(ids)))
        board = np.zeros((8, len(ids), 7, 7, 3), np.uint8)
        board[..., 0], board[:, :, 1:-1, 1:-1, 0], board[:, :, 5, 5, :2] = 2, 1, (8, 1)
        board[np.arange(8), :, 1, 1 + np.arange(8) % 5, 0] = 10
        seen = (steps * each)[..., None] + np.arange(20)
        seen[5, 0, 17] = np.nan if episode == 2 else seen[5, 0, 17]
        traces = {
            "observation": seen,
            "board": board,
            "map": np.broadcast_to(np.add.outer(np.arange(24) // 8, np.arange(40) // 10), (8, len(ids), 24, 40)),
            "weights": rng.normal(size=(8, len(ids), 6, 6)),
        }
        terms = {f"term-{number:02}": number + steps * each for number in range(15)}
        rewards = (episode + steps) * each + 10 * np.arange(len(ids))
        run.log_rollout(
            rewards, steps * each == 7 / 8, rl_step=episode, time_axis=0, env_id=ids, terms=terms, traces=traces
        )


def _sampled(run):
    """Of 40 episodes, the traces of the three worst, the best and one more are kept. env-0's is the worst."""
    rewards, seen = np.tile(np.arange(40.0), (3, 1)), np.zeros((3, 40, 2)) + np.arange(3)[:, None, None] * [1, -2]
    run.log_rollout(
        rewards, np.arange(3)[:, None] + 0 * rewards == 2, rl_step=0, time_axis=0, traces={"observation": seen}
    )
    # No trace at all, so that the draw at random cannot fall on it.
    run.log_rollout(
        rewards[:, :1],
        [[0], [0], [1]],
        rl_step=0,
        time_axis=0,
        env_id=["plain"],
        summaries={"observation": seen[:, :1]},
    )


def _steps(run, project=PROJECT, **state):
    return {"view": "steps", "project": project, "run": run, **state}


_EPISODE = {"history", "facts", "steps", "points"}
_COMPLETIONS = {"prompts", "completions", "generation"}
VISITS = [
    Visit(
        "overlay", _steps("robot", pin=["2:env-0", "0:env-0", "1:env-1"], step=5), {*_EPISODE, "trace", "fixed-step"}
    ),
    Visit("long-episode", _steps("spike"), {"steps", "points"}),
    Visit("no-traces", _steps("sampled", env="plain"), {*_EPISODE, "episode-summaries"}),
    Visit("filmed", _steps("filmed", "real", step=6), {"trace", "media"}),
    Visit("one-agents-traces", _steps("sensed", "real", step=2, label="agent=a11"), {*_EPISODE, "trace", "fixed-step"}),
    Visit("rl-step", _steps("walk", "default", env=["env-3", "env-17"], by="rl_step", rlstep=12), _EPISODE),
    Visit("evaluation-episode", _steps("walk", "default", data="evaluation"), _EPISODE),
    Visit("hostile-steps", _steps(HOSTILE[0], "hostile", env=HOSTILE, step=1), {*_EPISODE, "fixed-step"}),
    Visit("verl", {"view": "completions", "project": PROJECT, "run": "verl"}, _COMPLETIONS),
]


def _assert_lines(picture, groups, x, value="value"):
    """In any order, since the page's is that of the overlay."""

    def plain(xs, ys):
        return [(at, float(y) if y is not None and np.isfinite(y) else None) for at, y in zip(xs, ys, strict=True)]

    shown = [plain(line["x"], line["y"]) for line in picture.lines]
    if value == "avg":  # an aggregate has no row where its line breaks
        shown = [[point for point in line if point[1] is not None] for line in shown]
    assert sorted(shown, key=str) == sorted((plain(rows[x].tolist(), rows[value]) for rows in groups), key=str)


def _by(data, *keys):
    return [rows for _, rows in data.groupby(list(keys), sort=False, dropna=False)]


@shows("history")
def _history(picture, data):
    _assert_lines(picture, _by(data.reset_index(), data.index.names[0]), data.index.names[-1], "avg")


@shows("steps")
def _step_chart(picture, data):
    if "episode" not in data:  # by RL step
        (name,) = data.attrs["series"]
        return _assert_lines(picture, _by(data[name].reset_index(), "environment"), "rollout_idx")
    _assert_lines(picture, _by(data, "environment_id", "episode", "series"), "env_step")
    if data.attrs["grid"]["width"] > 1:
        assert_same([high for line in picture.lines for high in line["high"]], data["max"])


@shows("trace")
def _trace(picture, data):
    if picture.subtitle.startswith("at step") and picture.lines:
        return assert_same(picture.lines[0]["y"], data["value"])
    if picture.lines:
        return _assert_lines(picture, _by(data, "series"), "env_step")
    if not isinstance(data, pd.DataFrame):
        pixels = picture.element.locator("canvas").evaluate(
            "canvas => [...canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data]"
        )
        return assert_same(np.reshape(pixels, (-1, 4))[:, :3].ravel(), data.traces[picture.title].ravel())
    assert f"at step {data['env_step'][0]}" in picture.subtitle
    if picture.rows:  # a table for each channel
        channels = len(picture.element.locator("table").all())
        assert_same(np.ravel(picture.rows), data["value"].to_numpy().reshape(-1, channels).T.ravel())
    else:
        assert picture.element.locator(".planes-key span").all_text_contents() == [
            f"{code:g}" for code in sorted(set(data["value"]))
        ]


def _assert_overlay(picture, data, name):
    """Each of the frame's rows is a cell under its episode, and no other cell has a value."""
    rows = [row for row in picture.rows if row[0] != "episode"]
    assert sum(cell is not None for row in rows for cell in row[1:]) == len(data)
    for point in data.to_dict("records"):
        labels = [f"{point['environment_id']} episode {point['episode']}", point["environment_id"]]
        column = next(picture.headings.index(label) for label in labels if label in picture.headings)
        # An attribute may share its name with a result, which comes first.
        cells = [row[column] for row in rows if row[0] == point[name].replace("{evaluation=true}", "")]
        assert_same([cells[-1 if point.get("kind") == "attribute" else 0]], [point["value"]])


@shows("facts")
def _facts(picture, data):
    of_others = data["name"].str.contains("{", regex=False) & ~data["name"].str.contains(picture.state.get("label", ""))
    _assert_overlay(picture, data[~of_others], "name")


@shows("fixed-step")
def _fixed_step(picture, data):
    assert {f"At step {step}" for step in data["env_step"]} == {picture.title}
    _assert_overlay(picture, data, "series")


@shows("points")
def _points(picture, data):
    for name, rows in data.groupby("series"):
        first_page = rows.head(len(picture.rows))
        assert_same(picture.column(name.replace("{evaluation=true}", "")), first_page["value"])
        assert_same(picture.column("step"), first_page["env_step"])


@shows("episode-summaries")
def _summaries(picture, data):
    for name, values in data.reset_index().dropna(axis="columns", how="all").items():
        assert_same(picture.column(name), values)


@shows("media")
def _media(picture, data):
    texts = [text for held in data.texts.values() for text in (held.values() if isinstance(held, dict) else [held])]
    assert sorted(picture.element.locator(".text pre").all_text_contents()) == sorted(texts)
    assert picture.element.locator("video").count() == len(data.videos)


@shows("prompts")
def _prompts(picture, data):
    for shown, name in zip(zip(*picture.rows, strict=True), ["prompt", "avg", "completions", "unscored"], strict=False):
        assert_same(shown, data[name])


@shows("completions")
def _prompt(picture, data):
    (line,), rewards = picture.lines, data.iloc[:, -1].groupby(data["last_rl_step"])
    for part, values in {"x": rewards.groups, "y": rewards.mean(), "low": rewards.min(), "high": rewards.max()}.items():
        assert_same(line[part], values)


@shows("generation")
def _generation(picture, data):
    rewards = data.filter(regex=re.compile("^episode_reward")).iloc[:, 0]
    scores = picture.element.locator(".completion b").evaluate_all("all => all.map((each) => each.title)")
    assert {f"RL step {step}" for step in data["last_rl_step"]} == {picture.title}
    assert picture.element.locator(".completion pre").all_text_contents() == data["completion"].tolist()
    assert_same(scores, rewards)
    assert picture.subtitle.endswith(f" {rewards.mean():.4g}" if rewards.notna().any() else "completions")
