"""An answer that is empty, or could mislead, says why. One that is sound says nothing."""

import math
from datetime import datetime, timezone

import pytest

import metrana
from metrana.query import (
    AttrFilter,
    EarlierEpisodeWarning,
    EmptyResultWarning,
    Episode,
    EpisodeRange,
    Label,
    MixedEvaluationWarning,
    NoMatchingAttributeWarning,
    NoMatchingSeriesWarning,
    QueryClient,
    QueryTypeError,
    QueryValueError,
    RLInfo,
    RLStep,
    RLStepRange,
    StepRange,
    VaryingAttributeWarning,
)

pytestmark = pytest.mark.filterwarnings("error::metrana.model.errors.MetranaWarning")

RETURN = "episode_reward:avg"
MOMENT = datetime(2030, 1, 1, tzinfo=timezone.utc)


@pytest.fixture(scope="module")
def client(new_store):
    store = new_store()
    with metrana.init("redrawn", store=store, experiment_name="masses") as run:
        # Environment a returns 0 at mass 9 and 100 at mass 1, then begins an episode at mass 4. b never changes.
        for episode, (mass, result) in enumerate([(9, 0), (1, 100), (4, None)]):
            run.log_env_attributes("a", {"mass": mass, "map": "maze"}, episode=episode)
            run.log_env_attributes("b", {"mass": 2, "map": "open"}, episode=episode)
            place = {"rl_step": min(episode, 1), "episode": episode, "env_id": ["a", "b"]}
            run.log_rl_environment_step("reward", [1.0, 2.0], **place)
            if result is not None:
                run.log_rl_episode("episode_reward", [result, 7], **place)
        run.log("loss", [1.0, 2.0])
    with metrana.init("unended", store=store) as run:
        run.log_rl_environment_step("reward", [1, 2], 3, episode=0, env_id="a")
    with metrana.init("shared", store=store) as run:
        # Training has had two episodes in a. Evaluation has had four there, and one in an environment of its own.
        for episode in range(2):
            run.log_rl_episode("episode_reward", 1 + episode, episode, episode=episode, env_id="a")
        for name, episode in [("a", 0), ("a", 1), ("a", 2), ("a", 3), ("eval-0", 0)]:
            run.log_rl_episode("episode_reward", 50 + episode, 5, episode=episode, env_id=name, evaluation=True)
        run.log_rl_environment_step("success", 1, 5, episode=0, env_id="eval-0", evaluation=True)
        run.log("score", 1.0, step=0)
        run.log("score", 9.0, step=0, evaluation=True)
    with metrana.init("named", store=store) as run:
        attributes = {"episode": "pilot", "agent": "x", "gravity": "9.8", "tags": {"t", "u"}, "lr": 0.25}
        run.log_env_attributes("a", {**attributes, "when": MOMENT})
        run.log_env_attributes("b", {"episode": "word-777", "tags": {"word-5"}, "lr": 3})
        run.log_rl_episode("episode_reward", [1, 2], 0, episode=0, env_id=["a", "b"], labels={"agent": "red"})
    with metrana.init("retuned", store=store, project_name="tuning", config={"lr": 0.1, "seed": 1}) as run:
        run.log_rl_episode("episode_reward", 1, 0)
        run.log_rl_episode("episode_reward", 2, 1)
        run.log_config({"lr": 0.2, "seed": 1})
    with QueryClient(store) as client:
        yield client


@pytest.mark.parametrize("at", [RLStepRange(0, 1), EpisodeRange(0, 1), RLStep(1)], ids=repr)
@pytest.mark.parametrize(
    "asked", [{"attributes": ["mass", "map"]}, {"filter": "attr(mass) > 5"}, {"order_by": "attr(mass)"}], ids=str
)
def test_an_attribute_beside_another_episodes_return_warns(client, at, asked):
    with pytest.warns(VaryingAttributeWarning, match="^'mass' changes.*'a'.*per_episode=True") as caught:
        frame = client.fetch_rl_envs("redrawn", at=at, series_summaries=[RETURN], **asked)
    assert frame.attrs["varying_attributes"] == ["mass"]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "asked",
    [
        {"at": RLStepRange(0, 1), "attributes": ["map"]},  # logged again, with the same value
        {"at": RLStepRange(0, 1), "attributes": ["mass"], "filter": 'attr(map) == "open"'},
        {"at": RLStepRange(0, 0), "attributes": ["mass"]},
        {"at": EpisodeRange(1, 1), "attributes": ["mass"]},
        {"at": Episode(1), "attributes": ["mass"]},
        {"at": RLStep(1), "attributes": ["mass"], "completed": True},
        {"at": RLStepRange(0, 1), "filter": 'attr(map) == "swamp"'},
    ],
    ids=str,
)
def test_an_attribute_that_holds_throughout_does_not(client, asked):
    assert client.fetch_rl_envs("redrawn", series_summaries=[RETURN], **asked).attrs["varying_attributes"] == []


def test_each_episode_can_be_judged_by_its_own_attributes(client):
    asked = {"at": RLStepRange(0, 1), "attributes": ["mass"], "series_summaries": [RETURN], "per_episode": True}
    frame = client.fetch_rl_envs("redrawn", filter="attr(mass) > 5", **asked)
    assert frame[["environment_id", "episode", "mass", RETURN]].values.tolist() == [["a", 0, 9, 0.0]]


def test_environments_chosen_by_an_attribute_that_changes_warn(client):
    light = AttrFilter("mass") < 5
    for read in (
        lambda: client.fetch_rl_env_points("redrawn", "reward", environments=light),
        lambda: client.fetch_rl_episodes("redrawn", environments=light),
        lambda: client.fetch_rl_env_float_series_buckets("redrawn", light, "reward", at=RLStep(1)),
    ):
        with pytest.warns(VaryingAttributeWarning, match="'mass'"):
            read()
    assert len(client.fetch_rl_env_points("redrawn", "reward", environments=light, at=Episode(1))) == 2


@pytest.mark.parametrize(
    ("method", "arguments", "options", "cause"),
    [
        ("aggregate_rl_episodes", ["unended", "reward:sum"], {}, "no completed episode.*log_rl_episode"),
        ("fetch_rl_episodes", ["unended"], {"completed": True}, "no completed episode"),
        ("aggregate_rl_episodes", ["redrawn", RETURN, RLStepRange(5)], {}, "after RL step 1"),
        ("aggregate_rl_episodes", ["redrawn", RETURN, EpisodeRange(2, 2)], {}, "in a completed episode"),
        ("aggregate_rl_episodes", ["redrawn", "episode_reward:std"], {}, "two points"),
        ("aggregate_rl_env_series", ["redrawn", RETURN, EpisodeRange(3)], {"filter": "attr(mass) > 0"}, "episode 2"),
        ("aggregate_rl_env_series", ["unended", "reward:avg", RLStepRange(0, 2)], {}, "no value of reward:avg"),
        ("fetch_rl_envs", ["redrawn"], {"at": RLStepRange(2)}, "after RL step 1"),
        ("fetch_rl_envs", ["redrawn"], {"evaluation": True}, "no evaluation points"),
        ("fetch_rl_env_points", ["redrawn", "reward"], {"at": Episode(7)}, "after episode 2"),
        ("fetch_rl_env_float_series_buckets", ["unended", "a", "reward"], {"at": RLStep(1)}, "no such points"),
        ("fetch_float_series", ["redrawn", "loss"], {"steps": StepRange(9)}, "from_step=9"),
        ("fetch_runs", [], {"experiment": "mases"}, "'masses'"),
        ("fetch_runs", [], {"project_name": "other"}, "project 'tuning'"),
    ],
)
def test_an_empty_answer_says_why(client, method, arguments, options, cause):
    with pytest.warns(EmptyResultWarning, match=cause):
        frame = getattr(client, method)(*arguments, **options)
    assert frame.empty and len(frame.attrs["warnings"]) == 1


def test_a_config_value_that_was_changed_during_the_run_warns(client):
    tuning = client.scoped(project_name="tuning")
    for read in (
        lambda path: tuning.fetch_runs(attributes=path, series_summaries="episode_reward:final"),
        lambda path: tuning.compare_scores(None, group_by=path),
    ):
        assert len(read("config/seed")) == 1
        with pytest.warns(VaryingAttributeWarning, match="'config/lr' was changed during the run 'retuned'"):
            read("config/lr")


def test_a_test_that_no_value_could_pass_says_so(client):
    with pytest.warns(NoMatchingAttributeWarning, match="'gravity' holds string values.*number"):
        assert client.fetch_rl_envs("named", filter="attr(gravity) > 5").empty


def test_steps_of_an_earlier_episode_say_so(client):
    with pytest.warns(EarlierEpisodeWarning, match="'a' has no episode 120.*episode 2"):
        frame = client.fetch_rl_env_float_series_buckets("redrawn", "a", "reward", at=Episode(120))
    assert frame.attrs["current_episodes"] == {"a": 2}


def test_every_call_can_ask_for_training_or_evaluation(client):
    for kind, info, rows, mean, score in [
        (False, RLInfo(1, 1, 1), [["a", 1, 1, 1, 2.0]], 1.5, 1.0),
        (True, RLInfo(2, 3, 5), [["a", 3, 5, 3, 53.0], ["eval-0", 0, 5, 0, 50.0]], 51.2, 9.0),
    ]:
        for own, options in ((client, {"evaluation": kind}), (client.scoped(evaluation=kind), {})):
            assert own.get_rl_info("shared", **options) == info
            assert own.fetch_rl_envs("shared", series_summaries=RETURN, **options).values.tolist() == rows
            assert own.aggregate_rl_episodes("shared", RETURN, **options)["avg"].tolist() == [pytest.approx(mean)]
            assert own.fetch_float_series("shared", "score", **options).values.tolist() == [[score]]
            assert len(own.fetch_rl_episodes("shared", **options)) == (5 if kind else 2)
            assert len(own.list_rl_env_series("shared", **options)) == 1 + kind
            steps = own.fetch_rl_env_float_series_buckets("shared", "a", "episode_reward", **options)
            assert steps.attrs["current_episodes"] == {"a": rows[0][3]}
            curve = own.compare_runs({"g": "shared"}, RETURN, **options)
            assert curve.index.tolist() == ([("g", 5)] if kind else [("g", 0), ("g", 1)])
    with pytest.raises(QueryTypeError, match="evaluation"):
        client.get_rl_info("shared", evaluation="false")


def test_episode_numbers_of_the_other_kind_warn(client):
    for read in (
        lambda: client.get_rl_info("shared"),
        lambda: client.fetch_rl_envs("shared", series_summaries=RETURN, completed=True),
        lambda: client.fetch_rl_env_float_series_buckets("shared", "a", "episode_reward"),
    ):
        with pytest.warns(MixedEvaluationWarning, match="'a'.*training is at episode 1.*evaluation's 3"):
            read()
    with pytest.warns(MixedEvaluationWarning, match="'shared'.*'a'"):
        client.compare_runs({"g": "shared"}, RETURN)
    with pytest.warns(NoMatchingSeriesWarning, match="evaluation=True"):
        client.fetch_rl_env_points("shared", "success")


def test_no_two_columns_or_levels_share_a_name(client):
    table = client.fetch_rl_episodes("named", attributes="episode")
    assert table[["episode", "attr(episode)"]].values.tolist() == [[0, "pilot"], [0, "word-777"]]
    curve = client.aggregate_rl_episodes("named", RETURN, EpisodeRange(), group_by=["episode", "agent", Label("agent")])
    assert curve.index.names == ["attr(episode)", "attr(agent)", "label(agent)", "episode"]
    assert curve.index[0] == ("pilot", "x", "red", 0)


def test_a_name_at_one_scale_needs_none(client):
    for name, scale in (("reward", "ENV_STEP"), ("episode_reward", "EPISODE")):
        plain, full = (
            client.aggregate_rl_episodes("redrawn", text) for text in (f"{name}:sum", f"{name}(scale={scale}):sum")
        )
        assert len(plain) == 1 and plain.equals(full)
    assert client.fetch_rl_episodes("redrawn", filter="episode_reward:max > 50")["episode"].tolist() == [1]
    with pytest.warns(NoMatchingSeriesWarning, match="'episode_reward'"):
        client.aggregate_rl_episodes("redrawn", "episode_rewrd:avg")
    with pytest.raises(QueryValueError, match="whole run"):
        client.aggregate_rl_episodes("redrawn", "episode_reward:final")


WORDS = [f"word-{number}" for number in range(5, 1005)]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (AttrFilter("episode").contains_any(WORDS), ["b"]),
        (AttrFilter("tags").contains_any(WORDS), ["b"]),
        (AttrFilter("tags").contains_any([*WORDS[1:], "t"]), ["a"]),
        (~AttrFilter("tags").contains_any(WORDS), ["a"]),
        (AttrFilter("tags").contains_all(WORDS), []),
        (AttrFilter("tags").contains_all(["t", "u"] * 500), ["a"]),
        (AttrFilter("episode").contains_all(["word", "77"] * 500), ["b"]),
        (AttrFilter("lr").is_in([number / 4 for number in range(2, 2000)] + [math.inf, math.nan]), ["b"]),
        (AttrFilter("lr").not_in([number / 4 for number in range(2, 2000)]), ["a"]),
        (AttrFilter("when").is_in([MOMENT.replace(year=year) for year in range(1000, 2500)]), ["a"]),
    ],
    ids=range(10),
)
def test_a_long_list_is_one_test(client, condition, expected):
    assert client.fetch_rl_envs("named", filter=condition)["environment_id"].tolist() == expected


def test_a_list_by_where_episodes_ended_says_why_it_is_empty_or_refused(client):
    with pytest.warns(EmptyResultWarning, match="no episode that ended in RLStepRange"):
        client.fetch_rl_episodes("shared", ended_in=RLStepRange(2, 4), evaluation=True)
    with pytest.warns(EmptyResultWarning, match="no completed episode"):
        client.fetch_rl_episodes("unended", ended_in=RLStepRange())
    with pytest.raises(QueryValueError, match="pass per_episode=True"):
        client.fetch_rl_envs("redrawn", ended_in=RLStepRange())
    with pytest.raises(QueryTypeError, match="ended_in must be an RLStepRange"):
        client.fetch_rl_episodes("redrawn", ended_in=EpisodeRange())
