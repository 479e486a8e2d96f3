"""The statistics alone, on arrays. The benchmark measures the rates; these hold a few seeds of each kind."""

import numpy as np
import pytest

from benchmarks.faults import identical, scoring, simulated, trained
from metrana.explain.stats import changes
from metrana.explain.stats.forecasts import chernoff_scores
from metrana.explain.stats.level_shifts import is_counter, level_shifts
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


@pytest.mark.parametrize("seed", [4005, 4020])
def test_the_end_of_a_spike_on_a_steep_curve_is_no_fall(seed):
    case = simulated.simulate("steep rise", seed)
    found = changes.search(case.population).changes
    assert [(change.kind, change.first, change.last) for change in found] == [("spike", case.first, case.last)]


def test_a_long_fall_of_one_environment_hides_no_dip_of_all():
    found = search(NOISE - 4 * between(25, 54) * (SLOT == 7) - 1.5 * between(40, 42))
    assert (40, 42, "everywhere") in [(change.first, change.last, change.assessment.verdict) for change in found]


@pytest.mark.parametrize(("scenario", "seed"), [("learning", 2080), ("learning", 2082), ("curriculum", 2061)])
def test_the_long_bend_of_a_healthy_run_is_no_change(scenario, seed):
    assert changes.search(simulated.simulate(scenario, seed).population).changes == []


@pytest.mark.parametrize("seed", [112, 125, 145])
def test_a_gradual_curriculum_that_lowers_the_mean_is_no_decline(seed):
    assert [found.verdict for found in scoring.answers(simulated.simulate("curriculum", seed))] == ["nothing"] * 2


def test_a_decline_is_not_excused_by_an_attribute_that_only_drifts_beside_it():
    values = NOISE - np.maximum(STEP - 25, 0) / 10 + DRAWN
    drifting = Column("drifting", STEP / 20 + np.roll(DRAWN, 1))
    assert [change.kind for change in search(values, Column("drawn", DRAWN), drifting)] == ["drop"]


def test_a_collapse_during_a_curriculum_is_found():
    difficulty = STEP / 20 + DRAWN
    (change,) = search(NOISE - difficulty - 1.5 * between(40, 44), Column("difficulty", difficulty))
    assert (change.first, change.last, change.assessment.verdict) == (40, 44, "everywhere")


def test_a_curriculum_that_jumps_ahead_of_its_drift_is_a_change_of_mix():
    difficulty = STEP / 60 + DRAWN + 2 * (STEP >= 45) * (np.roll(DRAWN, 1) < 0.3)
    change = search(NOISE - difficulty, Column("difficulty", difficulty))[0]
    assert (change.first, change.assessment.findings[0].kind) == (45, "mix")


def test_the_end_of_a_dip_on_a_steep_curve_is_no_spike():
    case = simulated.simulate("everywhere", 7012)
    first = changes.search(case.population).changes[0]
    assert (first.kind, first.first, first.last) == ("dip", case.first, case.last)


def repeated(values, counts):
    """The changes of a run in which each episode is `counts` episodes, as when they fail early."""
    step, slot = np.repeat(STEP, counts), np.repeat(SLOT, counts)
    noisy = np.repeat(values, counts) + np.random.default_rng(0).normal(size=len(step))
    environments = Column("environment_id", slot, [f"env-{slot}" for slot in range(100)], "environment")
    return changes.search(Population(step, noisy, [environments])).changes


def test_a_brief_dip_does_not_date_a_later_collapse():
    found = repeated(100 - 30.0 * between(20, 21) - 90 * (STEP >= 35), 1 + 9 * (STEP >= 35))
    assert [(change.kind, change.first, change.last) for change in found] == [("dip", 20, 21), ("drop", 35, 59)]


@pytest.mark.parametrize(("broken", "episodes"), [(50, 1), (50, 12), (70, 1)])
def test_a_fault_in_half_of_the_environments_or_more_is_named(broken, episodes):
    is_broken = between(40, 45) & (broken > SLOT)
    (change,) = repeated(100 - 90.0 * is_broken, np.where(is_broken, episodes, 1))
    assert change.assessment.clauses == ((0, "in", tuple(range(broken))),)


def test_a_collapse_to_the_floor_does_not_blame_the_environments_that_had_more_to_lose():
    assert [one.assessment.findings for one in search(NOISE + 20 * (SLOT < 50) * (STEP < 40))] == [()]


def test_environments_that_trade_places_are_no_fault():
    traded = 3 * (STEP >= 30) * (1.0 * (SLOT < 2) - ((SLOT >= 2) & (SLOT < 4)))
    assert search(NOISE + traded) == []
    assert search(NOISE + np.minimum(traded, 0))[0].assessment.clauses == ((0, "in", (2, 3)),)


def test_what_was_learnt_and_then_lost_is_a_drop_and_no_spike():
    assert [(change.kind, change.first) for change in search(NOISE + 3 * between(20, 39))] == [("drop", 40)]


@pytest.mark.parametrize("fall", [0.4 * (STEP >= 30), np.maximum(STEP - 25, 0) / 10], ids=["abrupt", "slow and deep"])
def test_a_long_fall_is_a_drop(fall):
    assert [change.kind for change in search(NOISE - fall)] == ["drop"]


def test_a_slow_fall_of_a_slice_is_explained_from_the_peak():
    values = NOISE + 5 * (1 - np.exp(-STEP / 8)) - np.maximum(STEP - 30, 0) / 3 * (DRAWN < 0.3)
    change = search(values, Column("drawn", DRAWN))[0]
    assert (change.kind, change.assessment.findings[0].clauses) == ("drop", ((1, "<", 0.3),))


@pytest.mark.training
@pytest.mark.parametrize(("scenario", "seed"), [("poles", 0), *(("prompts", seed) for seed in (7, 21, 37, 8030))])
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


@pytest.mark.parametrize("seed", range(5))
def test_environments_that_each_failed_once_are_not_blamed(seed):
    has_failed = between(40, 40) & (np.random.default_rng(seed).random(len(STEP)) < 0.2)
    (change,) = search(NOISE - 16 * has_failed)
    assert (change.first, change.last, change.assessment.verdict) == (40, 40, "unexplained")


def test_of_the_environments_that_failed_only_those_that_did_so_repeatedly_are_named():
    (change,) = search(NOISE - 16 * ((between(40, 45) & (SLOT < 3)) | (between(42, 42) & (SLOT == 50))))
    assert change.assessment.clauses == ((0, "in", (0, 1, 2)),)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        (200 - 180.0 * between(40, 45) * (DRAWN < 0.15), "unexplained"),
        (NOISE - 8 * between(40, 45) * (DRAWN < 0.83), "unexplained"),
        (NOISE + STEP / 3 - 9 * (STEP >= 25) * (DRAWN < 0.2), "unexplained"),
        (NOISE - 0.6 * between(40, 45), "everywhere"),
        (NOISE - 30 * between(40, 45) * DRAWN, "everywhere"),
        (200 - 180.0 * between(40, 45) * (DRAWN < 0.97), "everywhere"),
    ],
    ids=["a few", "most", "while learning", "a small shift", "each by its own amount", "nearly all"],
)
def test_it_is_everywhere_only_if_no_sizeable_part_held(values, verdict):
    assert [change.assessment.verdict for change in search(values)] == [verdict]


def test_a_dip_that_comes_and_goes_in_stages_is_one_change():
    (change,) = search(NOISE - np.interp(STEP, [29, 30, 31, 37, 38, 39], [0, 3, 9, 9, 3, 0]))
    assert (change.kind, change.first, change.last) == ("dip", 30, 38)


@pytest.mark.parametrize("end", [20, 59])
def test_a_success_rate_that_peaks_early_and_slides_is_a_drop(end):
    falls = [
        one.kind for one in search(1.0 * (np.interp(STEP, [0, 6, end], [0.1, 0.99, 0.08]) > DRAWN)) if one.direction < 0
    ]
    assert falls == ["drop"]


@pytest.mark.training
@pytest.mark.parametrize(("task", "seed"), [("pendulum", 12), ("pendulum", 24)])
def test_watch_neither_blames_nor_stops_a_healthy_training_that_levels_off(task, seed):
    population = identical.with_idle_attributes(identical.train(task, seed), seed)
    assert identical.outcome(population) == "healthy" and scoring.watch(population, 8) == (False, False)


TIME = np.arange(300)
WOBBLE = NOISE[:300]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.where(TIME < 40, 0.001, 0.3), [(40, 300, 1)]),
        (0.005 * np.exp(WOBBLE / 2) + 12.6 * (TIME == 65), [(65, 66, 1)]),
        (60 * np.exp(WOBBLE / 8 - np.minimum(TIME, 18) / 5) + 60 * (TIME >= 18), [(18, 300, 1)]),
        (np.where((TIME >= 100) & (TIME < 150), 0, 0.6 + WOBBLE / 100), [(100, 150, -1)]),
        (WOBBLE + 4 * (TIME >= 200), [(200, 300, 1)]),
        (WOBBLE, []),
        (np.exp(WOBBLE), []),
        (np.exp(-TIME / 30), []),
        (1e-3 * (1 - TIME / 300), []),
        (1e-3 * (1 + np.cos(TIME / 300 * np.pi)), []),
        (1.0 * (TIME % 25 == 24), []),
    ],
    ids=["step", "spike", "after a decay", "dip", "small", "noise", "heavy", "decay", "linear", "cosine", "periodic"],
)
def test_level_shifts(values, expected):
    assert [(shift.start, shift.end, shift.direction) for shift in level_shifts(values)] == expected


def test_a_counter_is_told_from_a_series_that_jumps():
    assert is_counter(TIME * 2048.0) and is_counter(np.cumsum(np.exp(WOBBLE)))
    assert not is_counter(np.where(TIME < 40, 0.001, 0.3)) and not is_counter(TIME + 1e4 * (TIME > 50))
