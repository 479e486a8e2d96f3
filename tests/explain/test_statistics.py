"""The statistics alone, on arrays. The benchmark measures the rates; these hold a few seeds of each kind."""

import numpy as np
import pytest

from benchmarks.faults import scoring, simulated, trained
from metrana.explain.stats import changes
from metrana.explain.stats.forecasts import chernoff_scores
from metrana.explain.stats.population import Column, Population

STEP, SLOT = np.repeat(np.arange(60), 100), np.tile(np.arange(100), 60)
NOISE = np.random.default_rng(0).normal(size=len(STEP))
DRAWN = np.random.default_rng(1).random(len(STEP))


def search(values, *columns):
    environments = Column("environment_id", SLOT, [f"env-{slot}" for slot in range(100)], "environment")
    return changes.search(Population(STEP, values, [environments, *columns])).changes


def between(first, last):
    return (first <= STEP) & (last >= STEP)


@pytest.mark.parametrize("scenario", simulated.HEALTHY + simulated.FAULTS)
def test_simulated_runs(scenario):
    case = simulated.simulate(scenario, 3)
    wanted = "silent" if scenario in simulated.HEALTHY else "right"
    assert scoring.outcome(case, scoring.answer(case, given=False)) == wanted


@pytest.mark.parametrize("seed", [114, 149])
def test_a_pair_is_found_among_many_narrow_windows(seed):
    case = simulated.simulate("pair", seed)
    assert scoring.outcome(case, scoring.answer(case, given=False)) == "right"


@pytest.mark.parametrize(("scenario", "seed"), [("learning", 2080), ("learning", 2082), ("curriculum", 2061)])
def test_the_long_bend_of_a_healthy_run_is_no_change(scenario, seed):
    assert changes.search(simulated.simulate(scenario, seed).population).changes == []


@pytest.mark.parametrize("fall", [0.4 * (STEP >= 30), np.maximum(STEP - 25, 0) / 10], ids=["abrupt", "slow and deep"])
def test_a_long_fall_is_a_drop(fall):
    assert [change.kind for change in search(NOISE - fall)] == ["drop"]


def test_a_slow_fall_of_a_slice_is_explained_from_the_peak():
    values = NOISE + 5 * (1 - np.exp(-STEP / 8)) - np.maximum(STEP - 30, 0) / 3 * (DRAWN < 0.3)
    change = search(values, Column("drawn", DRAWN))[0]
    assert (change.kind, change.assessment.findings[0].clauses) == ("drop", ((1, "<", 0.3),))


@pytest.mark.training
@pytest.mark.parametrize(("scenario", "seed"), [("poles", 0), ("prompts", 7), ("prompts", 21), ("prompts", 37)])
def test_healthy_trainings_give_nothing(scenario, seed):
    assert [found.verdict for found in scoring.answers(trained.train(scenario, seed))] == ["nothing"] * 2


def test_each_change_is_listed_once_with_its_kind():
    found = search(
        NOISE + STEP / 20 - 2 * between(12, 14) + 2 * between(25, 26) - 2 * between(36, 38) + 3 * (STEP >= 50)
    )
    expected = [("dip", 12, 14), ("spike", 25, 26), ("dip", 36, 38), ("jump", 50, 59)]
    assert [(change.kind, change.first, change.last) for change in found] == expected


@pytest.mark.parametrize(
    "values",
    [
        np.zeros(len(STEP)),
        np.full(len(STEP), 0.1),
        STEP / 7,
        np.minimum(STEP, 30) + NOISE / 100,
        np.maximum(STEP, 30) + NOISE / 100,
        50 / (1 + np.exp(-(STEP - 30) / 3)) + NOISE,
        NOISE - 40 * ((STEP == 40) & (SLOT == 3)),
        NOISE * (1 + 4 * (STEP >= 40)),
    ],
    ids=["zero", "constant", "line", "plateau", "take-off", "sigmoid", "one outlier", "more noise"],
)
def test_no_change(values):
    assert search(values, Column("drawn", DRAWN), Column("clock", STEP + DRAWN)) == []


def test_a_fault_without_any_noise():
    (change,) = search(1.0 - between(40, 44) * (DRAWN < 0.2), Column("drawn", DRAWN))
    assert (change.first, change.last, change.assessment.findings[0].clauses) == (40, 44, ((1, "<", 0.2),))


def test_two_faults_share_the_change():
    values = 10 + NOISE - between(40, 44) * (6 * (DRAWN < 0.1) + 4 * (DRAWN >= 0.9))
    (change,) = search(values, Column("drawn", DRAWN))
    assert [finding.clauses for finding in change.assessment.findings] == [((1, "<", 0.1),), ((1, ">=", 0.9),)]
    shares = [finding.contribution / change.assessment.overall.error for finding in change.assessment.findings]
    assert shares == pytest.approx([0.6, 0.4], abs=0.12)


def test_an_attribute_that_tells_the_time_is_no_cause():
    (change,) = search(NOISE - 2 * (STEP >= 40), Column("clock", STEP + SLOT / 100), Column("step", STEP * 1.0))
    assert (change.kind, change.assessment.verdict) == ("drop", "everywhere")


def test_tail_scores_are_normal_for_normal_values_and_low_among_disasters():
    means, counts = np.array([0.5, 1.0]), np.array([64.0, 9.0])
    assert chernoff_scores(NOISE, means, counts) == pytest.approx([4, 3], rel=0.05)
    disasters = (DRAWN < 0.01).astype(float)
    assert (
        chernoff_scores(disasters, np.array([0.99]), np.array([1.0]))[0] < 3.1
    )  # ten standard deviations, once in 100
