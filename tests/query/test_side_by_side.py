"""The calls behind the episode page, Completions and the report's table of NaNs."""

import math

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.model.errors import EmptyResultWarning
from metrana.query import QueryClient, QueryNotFoundError, QueryTypeError, QueryValueError, StepRange

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.NonFiniteWarning")

STEPS = 50
RNG = np.random.default_rng(0)
REWARDS, SEEN = RNG.normal(size=(2, STEPS, 2)), RNG.normal(size=(2, STEPS, 2, 2, 3))  # episode, step, environment
REWARDS[0, 7, 0], REWARDS[1, 20:30, 1], SEEN[1, 13, 1, 0, 2] = np.inf, np.nan, -np.inf
PAIRS = {"env-0": [0, 1], "env-1": 1}


@pytest.fixture(scope="module")
def client(new_store):
    store, ends = new_store(), np.broadcast_to(np.arange(STEPS)[:, None] == STEPS - 1, (STEPS, 2))
    with metrana.init("run", store=store) as run:
        for episode in range(2):
            run.log_env_attributes("env-0", {"episode_length": f"floor {episode}"}, episode=episode)
            traces = {"observation": SEEN[episode], "wave": REWARDS[episode] + 2j}
            run.log_rollout(REWARDS[episode], ends, rl_step=episode, time_axis=0, traces=traces)
        run.log_text("said", "hello", env_id="env-0", episode=0, env_step=9)
        run.log("loss", [1.0, np.nan, np.nan], step=[1000, 2000, 3000])
        run.log_rollout([5.0], [True], rl_step=1, time_axis=None, traces={"observation": [[4.0]]}, evaluation=True)
    with metrana.init("grpo", store=store) as run:
        for episode, rewards in enumerate([[1, np.nan, np.inf], [2, np.nan, 0.5]]):
            place = {"episode": episode, "env_id": ["good", "nan", "mixed"]}
            run.log_rl_episode("episode_reward", rewards, episode, **place)
            run.log_text("completion", [f"try {episode}"] * 3, **place)
        run.log_text("prompt", ["Good?", "NaN?"], env_id=["good", "nan"], episode=0)
        run.log_rl_episode("episode_length", 1, 0, episode=0, env_id="unjudged")
        run.log_rl_episode("episode_reward", 9, 1, episode=0, env_id="good", evaluation=True)
    with QueryClient(store) as client:
        yield client


def logged(first=0, last=STEPS):
    rows = []
    for slot, episode in ((0, 0), (0, 1), (1, 1)):
        series = {"reward": REWARDS[episode, :, slot]}
        series |= {f"observation[{a}, {b}]": SEEN[episode, :, slot, a, b] for a, b in np.ndindex(2, 3)}
        for name, values in series.items():
            rows += [(f"env-{slot}", episode, name, *point) for point in list(enumerate(values))[first : last + 1]]
    return pd.DataFrame(rows, columns=["environment_id", "episode", "series", "env_step", "value"])


def test_steps_and_components_are_as_logged(client):
    for steps, expected in ((None, logged()), (StepRange(13, 21), logged(13, 21))):
        frame = client.fetch_episode_steps("run", PAIRS, "reward", traces="observation", steps=steps)
        pd.testing.assert_frame_equal(frame.drop(columns="rl_step"), expected, check_exact=True)
    assert frame["rl_step"].dropna().tolist() == frame.query("series == 'reward'")["episode"].tolist()
    wave = client.fetch_episode_steps("run", {"env-0": 0}, traces="wave", steps=StepRange(0, 0))
    assert wave[["series", "value"]].values.tolist() == [["wave.real", REWARDS[0, 0, 0]], ["wave.imag", 2]]
    other = client.fetch_episode_steps("run", {"eval-0": 0}, "reward", traces="observation", evaluation=True)
    assert other["value"].tolist() == [5, 4]


@pytest.mark.parametrize("count", [1, 7, 10, 1000])
def test_buckets_keep_extremes_and_count_what_is_not_finite(client, count):
    frame = client.fetch_episode_steps("run", PAIRS, "reward", traces="observation", buckets_count=count)
    width, points = math.ceil(STEPS / count), logged()
    keys = ["environment_id", "episode", "series", points["env_step"] // width * width]
    for row, (key, values) in zip(frame.itertuples(), points.groupby(keys, sort=False)["value"], strict=True):
        finite = values[np.isfinite(values)]
        expected = [finite.mean() if len(finite) else values.iloc[0], finite.min(), finite.max(), len(finite)]
        expected += [values.isna().sum(), (values == np.inf).sum(), (values == -np.inf).sum()]
        assert row[1:5] == key and list(row[6:]) == pytest.approx(expected, nan_ok=True)


def test_an_episode_that_does_not_exist_is_never_replaced_by_another(client):
    with pytest.warns(EmptyResultWarning, match="episode 7"):
        steps = client.fetch_episode_steps("run", {"env-0": [1, 7]}, "reward", traces="observation")
    with pytest.warns(EmptyResultWarning, match="Its latest episode is 1"):
        facts = client.describe_episodes("run", {"env-0": [1, 7]})
    assert set(steps["episode"]) == set(facts["episode"]) == {1}
    with pytest.warns(EmptyResultWarning):
        assert client.fetch_episode_steps("run", {"env-0": 7}, "reward", buckets_count=5).empty


def test_bad_arguments_name_their_cause(client):
    for error, cause, episodes, options in [
        (QueryTypeError, "episodes must be a dict", ["env-0"], {"series": "reward"}),
        (QueryTypeError, "number must be an integer", {"env-0": "1"}, {"series": "reward"}),
        (QueryTypeError, "steps must be a StepRange", PAIRS, {"series": "reward", "steps": (1, 2)}),
        (QueryNotFoundError, "no environment 'env-9'", {"env-9": 0}, {"traces": "wave"}),
        (QueryValueError, "too many", {"env-0": range(201)}, {"series": "reward"}),
        (QueryValueError, "give series, traces or both", PAIRS, {}),
        (QueryValueError, "more than max_points=100", PAIRS, {"traces": "observation"}),
    ]:
        with pytest.raises(error, match=cause):
            client.scoped(max_points=100).fetch_episode_steps("run", episodes, **options)


def test_results_and_attributes_of_several_episodes(client):
    frame = client.describe_episodes("run", PAIRS).set_index(["environment_id", "episode", "kind", "name"])
    values = frame["value"].to_dict()
    assert values["env-0", 0, "result", "episode_reward"] == np.inf
    assert math.isnan(values["env-1", 1, "result", "episode_reward"])
    assert [values["env-0", 1, kind, "episode_length"] for kind in ("result", "attribute")] == [STEPS, "floor 1"]
    assert client.describe_episodes("run", {"env-0": None})["value"].tolist() == ["floor 1"]


def test_an_episode_has_its_summaries_and_can_be_read_in_part(client):
    part = client.fetch_episode("run", "env-0", 0, steps=StepRange(3, 4))
    assert (part.steps.index.tolist(), part.texts) == ([3, 4], {})
    assert (part.traces["observation"] == SEEN[0, 3:5, 0]).all()
    whole = SEEN[0, :, 0, 1, 2]
    expected = [whole.min(), whole.max(), whole.mean(), np.nan, np.nan]
    assert part.summaries.loc["observation[1, 2]"].tolist() == pytest.approx(expected, nan_ok=True, rel=1e-5)
    assert client.fetch_episode("run", "eval-0", 0).summaries["mean"].to_dict() == {"observation[0]": 4}


def test_the_first_non_finite_point_of_each_series(client):
    frame = client.find_first_non_finite("run").drop(columns="timestamp")
    rows = frame.astype(object).where(frame.notna(), None).values.tolist()
    assert [row for row in rows if row[0] != "wave"] == [
        ["reward", np.inf, 0, "env-0", 0, 7, None],
        ["episode_reward", np.inf, 0, "env-0", 0, None, None],
        ["observation[0, 2]", -np.inf, 1, "env-1", 1, 13, None],
        ["loss", None, 1, None, None, None, 2000],
    ]
    assert client.find_first_non_finite("run", max_rows=1).attrs["total_count"] == len(rows) == 5
    assert client.find_first_non_finite("run", evaluation=True).empty


def test_no_prompt_vanishes_for_want_of_a_finite_reward(client):
    def rows(**options):
        frame = client.fetch_prompts("grpo", **options)
        return frame.astype(object).where(frame.notna(), None).values.tolist()

    good, mixed = ["good", "Good?", 1.5, 2, 0], ["mixed", None, 0.5, 2, 1]
    assert rows() == [mixed, good, ["nan", "NaN?", None, 2, 2], ["unjudged", None, None, 1, 1]]
    assert rows(descending=True, skip=1, max_environments=1) == [mixed]
    assert rows(filter='text(completion) == "try 1"', order_by="unscored", descending=True)[:2] == [
        ["nan", "NaN?", None, 1, 1],
        ["good", "Good?", 2, 1, 0],
    ]
    assert rows(evaluation=True) == [["good", None, 9, 1, 0]]
    assert rows(filter='text(completion) == "never"') == []
    assert client.fetch_prompts("grpo", max_environments=1).attrs["unscored_prompts"] == 2
    with pytest.raises(QueryValueError, match="order_by must be one of avg"):
        rows(order_by="reward")
