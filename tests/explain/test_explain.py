import io
import json
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure

import metrana
from metrana.explain.source import Source
from metrana.model.errors import EmptyResultWarning
from metrana.query import (
    EpisodeRange,
    NonFiniteWarning,
    QueryClient,
    QueryNotFoundError,
    QueryTypeError,
    QueryValueError,
    RLStepRange,
    SeriesQuery,
)
from metrana.read.selectors import SummaryFunction
from tests.explain import runs
from tests.explain.runs import DIP, IDS

AT = RLStepRange(DIP[0], DIP[-1])
RETURN = "episode_reward(scale=EPISODE):avg"
SLOTS = np.arange(len(IDS))


@pytest.fixture
def explain(store):
    """Logs a run with the given function, and explains it."""

    def log_and_explain(log, *series, **options):
        with metrana.init("run", store=store) as run:
            log(run)
        with QueryClient(store) as client:
            return client.explain("run", *series, **options)

    return log_and_explain


def test_a_slow_collapse_is_measured_from_the_peak(explain):
    found = explain(lambda run: runs.returns(run, lambda step: min(step, 60 - step) / 4, steps=range(60)))
    assert (found.verdict, found.at.to_rl_step) == ("everywhere", 59)
    assert found.baseline.from_rl_step <= 30 <= found.baseline.to_rl_step
    assert (found.before, found.expected) == pytest.approx((17, 17), abs=0.5) and found.after < 13
    assert "gradual" in str(found) and "has not come back" in str(found)


def test_a_rise_is_not_worded_as_a_loss_and_a_trainers_own_averages_are_no_symptoms(explain):
    def log(run):
        runs.returns(run, lambda step: 5 * (step >= 30))
        for step in range(runs.STEPS):
            names = ["loss", "by_timestep/loss", "rollout/success_rate"]
            run.log(dict.fromkeys(names, 0.1 + 0.8 * (step >= 30)), step=step)

    found = explain(log)
    assert "The mean has stayed higher" in str(found) and list(found.symptoms["name"]) == ["loss"]


def test_one_call_names_the_window_the_slice_the_term_and_the_symptoms(found):
    assert (found.verdict, found.at) == ("explained", AT)
    (first,) = found.findings.to_dict("records")
    assert first["condition"] == 'attr(friction) < 0.5 AND attr(terrain) == "stairs"'
    assert (first["kind"], first["term"], first["series"]) == ("rate", "terms/slip", "episode_reward(scale=EPISODE)")
    assert first["share"] == pytest.approx(1, abs=0.1) and first["p_value"] < 1e-6
    assert first["after"] - first["expected"] == pytest.approx(-30, abs=1.5)
    assert dict(found.terms[["term", "change"]].values) == pytest.approx({"terms/slip": -30, "terms/speed": 0}, abs=1.5)
    symptoms = [["episode", "episode_length"], ["run", "loss"], ["non_finite", "episode_reward"]]
    assert found.symptoms[["kind", "name"]].values.tolist() == symptoms
    for phrase in (
        "fell",
        "RL steps 28-31",
        "term slip",
        "shorter",
        "NaN in env-5, episode 29",
        "association",
        "Left out: 1",
    ):
        assert phrase in str(found)


@pytest.mark.filterwarnings("ignore::metrana.query.NonFiniteWarning")
def test_a_findings_figures_are_those_of_its_condition(walker, found):
    first = found.findings.iloc[0]

    def episodes(x_range, condition=first["condition"]):
        return walker.fetch_rl_episodes("walker", x_range=x_range, filter=condition, series_summaries=RETURN).dropna()

    during = episodes(found.at)
    assert (first["episodes"], first["after"]) == (len(during), pytest.approx(during[RETURN].mean()))
    assert first["before"] == pytest.approx(episodes(found.baseline)[RETURN].mean())
    assert found.after == pytest.approx(episodes(found.at, None)[RETURN].mean())
    worst = during.loc[during[RETURN].idxmin()]
    assert (first["environment_id"], first["episode"]) == (worst["environment_id"], worst["episode"])


def test_find_changes_lists_the_dip_and_not_its_recovery(walker):
    with pytest.warns(NonFiniteWarning, match="1 episode .* RL step 29"):
        (change,) = walker.find_changes("walker").to_dict("records")
    assert (change["kind"], change["from_rl_step"], change["to_rl_step"]) == ("dip", DIP[0], DIP[-1])
    assert "friction" in change["condition"] and change["after"] < change["expected"]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"at": AT}, "explained"),
        ({"at": RLStepRange(30, 31)}, "explained"),
        ({"at": RLStepRange(24, None)}, "explained"),
        ({"at": AT, "baseline": RLStepRange(15, 27)}, "explained"),
        ({"at": AT, "baseline": RLStepRange(32, None)}, "explained"),
        ({"at": RLStepRange(15, 20)}, "nothing"),
        ({"at": RLStepRange(33, 37)}, "nothing"),
        ({"filter": 'attr(terrain) == "flat"'}, "nothing"),
        ({"filter": 'attr(terrain) == "stairs" AND attr(friction) < 0.5', "at": AT}, "everywhere"),
        ({"filter": 'attr(terrain) == "moon"'}, "too_little_data"),
        ({"at": RLStepRange(0, 1)}, "too_little_data"),
        ({"at": RLStepRange(500, 600)}, "too_little_data"),
        ({"at": AT, "baseline": RLStepRange(500, 600)}, "too_little_data"),
    ],
)
def test_ranges_and_filters(walker, options, verdict):
    found = walker.explain("walker", **options)
    assert found.verdict == verdict, found
    assert ["friction" in text for text in found.findings["condition"]] == [True] * (verdict == "explained")
    assert found.plot(Figure()).axes[0].get_xlabel() == "RL step"
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["sentences"] == str(found).split("\n")


def test_a_sample_is_reported(walker):
    found = walker.explain("walker", max_episodes=1000)
    assert 0.4 < found.sampled < 0.7 and "a sample of" in str(found)
    assert "friction" in found.findings["condition"][0]


def test_a_few_environments(explain):
    found = explain(lambda run: runs.returns(run, lambda step: -3 * np.isin(SLOTS, [2, 30]) * (step >= 30)))
    assert list(found.findings["condition"]) == ['attr(environment_id) IN ["env-2", "env-30"]']
    assert found.at == RLStepRange(30, 39)


def test_a_collapse_that_takes_more_from_those_who_had_more_is_everywhere(explain):
    def log(run):
        for slot, env_id in enumerate(IDS):
            run.log_env_attributes(env_id, {"map": "easy" if slot % 2 else "hard", "build": "old"}, episode=0)
            run.log_env_attributes(env_id, {"build": "new"}, episode=30)
        runs.returns(run, lambda step: (10 + 90 * (SLOTS % 2)) * (0.5 if step >= 30 else 1) - 10)

    found = explain(log)
    assert (found.verdict, len(found.findings)) == ("everywhere", 0)
    assert 'attr(build) == "new" went from 0% to 100%' in str(found)


def test_a_new_value_of_an_attribute_is_a_change_of_mix_and_its_double_is_named(explain):
    def log(run):
        for slot, env_id in enumerate(IDS):
            run.log_env_attributes(env_id, {"firmware": "1.4", "twin": 1}, episode=0)
            if slot < 6:
                run.log_env_attributes(env_id, {"firmware": "<b>$2$", "twin": 2}, episode=30)
        runs.returns(run, lambda step: -4 * (SLOTS < 6) * (step >= 30))

    found = explain(log)
    (first,) = found.findings.to_dict("records")
    assert (first["condition"], first["kind"]) == ('attr(firmware) == "<b>$2$"', "mix")
    assert np.isnan(first["before"]) and first["share"] == pytest.approx(1, abs=0.2)
    assert "attr(twin)" in str(found) and "env-0, env-1, env-2, env-3, env-4 and env-5" in str(found)
    assert "<b>" not in found._repr_html_() and "&lt;b&gt;" in found._repr_html_()
    found.plot(Figure()).savefig(io.BytesIO())


def test_the_loser_of_a_zero_sum_game_is_found_though_the_mean_is_flat(explain):
    def log(run):
        for sign, agent in ((1, "blue"), (-1, "red")):
            runs.returns(run, lambda step, sign=sign: sign * 2 * (step in DIP), seed=sign + 1, labels={"agent": agent})

    found = explain(log)
    first = found.findings.iloc[0]
    assert (first["condition"], first["series"]) == ("", 'episode_reward(scale=EPISODE, filter=(agent="red"))')
    assert "barely moved" in str(found) and "The other episodes rose" in str(found)


def test_evaluation_and_training_are_explained_apart(store):
    with metrana.init("run", store=store) as run:
        runs.returns(run, lambda step: 0)
        runs.returns(run, lambda step: -5 * (step in DIP), seed=1, evaluation=True)
    with QueryClient(store) as client:
        assert client.explain("run").verdict == "nothing"
        found = client.explain("run", SeriesQuery("episode_reward").with_evaluation())
        assert (found.verdict, found.at, found.episodes) == ("everywhere", AT, len(DIP) * len(IDS))
        assert client.explain("run", evaluation=True).to_dict() == found.to_dict()
        with pytest.raises(QueryValueError, match="explained apart"):
            client.explain("run", SeriesQuery("episode_reward").with_label_in("evaluation", ["true", "false"]))


def test_a_summary_of_steps(explain):
    def log(run):
        runs.returns(run, lambda step: 0)
        for step in range(runs.STEPS):
            slip = np.random.default_rng(step).random((len(IDS), 2)) + 3 * ((SLOTS == 7) & (step in DIP))[:, None]
            run.log_rl_environment_step("slip", slip, rl_step=step, episode=step, env_id=IDS)

    found = explain(log, "slip(scale=ENV_STEP):max")
    assert list(found.findings["condition"]) == ['attr(environment_id) == "env-7"'] and found.at == AT


def test_one_wild_return_hides_nothing_and_is_named(explain):
    found = explain(
        lambda run: runs.returns(run, lambda step: -3 * (step in DIP) + 1e300 * ((SLOTS == 3) & (step == 20)))
    )
    assert (found.verdict, found.at) == ("everywhere", AT)
    assert found.expected == pytest.approx(10, abs=0.5)


def test_a_short_run_is_too_little_data(explain, store):
    assert explain(lambda run: runs.returns(run, lambda step: -step, steps=range(2))).verdict == "too_little_data"
    with QueryClient(store) as client, pytest.warns(EmptyResultWarning, match="96 episodes in 2 RL steps"):
        assert client.find_changes("run").empty


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"run": "walke"}, QueryNotFoundError, "Did you mean 'walker'"),
        ({"series": "episode_rewards"}, QueryValueError, "Did you mean 'episode_reward'"),
        ({"series": "los(scale=ML_STEP)"}, QueryValueError, "Did you mean 'loss'"),
        ({"series": "loss", "filter": "attr(mass) > 0"}, QueryValueError, "run-level series, and filter applies only"),
        ({"series": "reward(scale=ENV_STEP)"}, QueryValueError, ":sum"),
        ({"at": (1, 2)}, QueryTypeError, "at must be an RLStepRange"),
        ({"baseline": EpisodeRange(1, 2)}, QueryTypeError, "baseline must be an RLStepRange"),
        ({"at": AT, "baseline": RLStepRange(0, 28)}, QueryValueError, "overlaps"),
        ({"max_findings": 0}, QueryValueError, "max_findings"),
        ({"max_episodes": 5}, QueryValueError, "max_episodes"),
    ],
)
def test_bad_arguments(walker, options, error, message):
    with pytest.raises(error, match=message):
        walker.explain(**{"run": "walker", **options})


@pytest.mark.parametrize("steps_an_episode", [1, 2, 40])
def test_each_episodes_summary_of_steps_is_that_of_the_table(store, steps_an_episode):
    random, ids = np.random.default_rng(0), ["a", "b", "c"]
    with metrana.init("short", store=store) as run:
        for step in range(160):
            episode, values = step // steps_an_episode, np.where(random.random(3) < 0.1, np.nan, random.normal(size=3))
            run.log_rl_environment_step("reward", values, step // 80, episode=episode, env_id=ids)
            run.log_rl_episode("episode_reward", np.ones(3), step // 80, episode=episode, env_id=ids)
    with QueryClient(store) as client, warnings.catch_warnings(), client._reader.snapshot() as scope:
        warnings.simplefilter("ignore", NonFiniteWarning)
        for function in SummaryFunction:
            summary = f"reward(scale=ENV_STEP):{function.value}"
            table = client.fetch_rl_episodes("short", series_summaries=[summary])
            expected = table.sort_values(["environment_id", "episode"]).iloc[:, -1].to_numpy(float)
            sample = Source(scope, "short", summary, None).read([(0, 1)], 1000)
            order = np.lexsort((sample.episode, sample.population.environment))
            np.testing.assert_allclose(sample.values[order], expected[~np.isnan(expected)], atol=1e-12)
            assert len(sample.non_finite_steps) == np.isnan(expected).sum()
