"""What is kept of seeded random histories, against a model that holds every episode and sorts them."""

import os
from dataclasses import dataclass, field

import numpy as np
import pytest

import metrana
from metrana import Keep
from metrana.query import QueryClient
from tests.traces.buffers import listed, same_bits

pytestmark = pytest.mark.filterwarnings("ignore::metrana.MissingTracesWarning")

SEEDS = range(int(os.environ.get("METRANA_TEST_SEEDS", 4)))
SHARE, COHORT, PLACES = 0.1, 50, 5
CARRIERS = ("trace", "term", "series", "reward")


@dataclass
class Episode:
    key: tuple[str, int]
    seen: list = field(default_factory=list)
    total: float = 0.0


class History:
    """Logs random rollouts, and remembers every episode."""

    def __init__(self, run, seed):
        self.run, self.rng, self.rl_step = run, np.random.default_rng(seed), 0
        self.running = [Episode((f"env-{slot}", 0)) for slot in range(self.rng.integers(1, 12))]
        self.end_rate, self.trend = self.rng.uniform(0.2, 0.8), self.rng.choice([-1, 0, 1])
        self.ended, self.origin, self.ended_before_origin = [], None, None

    def log(self, origin=None, storm=False):
        """`origin` is the carrier of a first NaN, which the rows after it have everywhere, as has all of a storm."""
        rng = self.rng
        shape = rng.integers(1, 12), len(self.running)
        values = {name: rng.normal(size=shape) for name in CARRIERS}
        values["reward"] += self.trend * self.rl_step - 1e6 * storm
        done, first = rng.random(shape) < self.end_rate, tuple(rng.integers(shape))
        if origin:
            values[origin][first] = values[origin][first[0] + 1 :] = rng.choice([np.nan, np.inf, -np.inf])
        for carrier in CARRIERS[: rng.integers(1, 5)] if storm else ():
            values[carrier][:] = np.nan
        for row in range(shape[0]):
            if origin and row == first[0]:
                self.origin = self.running[first[1]]
            for slot, episode in enumerate(self.running):
                episode.seen.append(values["trace"][row, slot])
                episode.total += float(values["reward"][row, slot])
                if done[row, slot]:
                    self.ended.append(episode)
                    self.running[slot] = Episode((episode.key[0], episode.key[1] + 1))
            if origin and row == first[0]:
                self.ended_before_origin = len(self.ended)
        options = {"traces": {"seen": values["trace"]}, "terms": {"pace": values["term"]}}
        options["series"] = {"value": values["series"]}
        self.run.log_rollout(values["reward"], done, rl_step=self.rl_step, time_axis=0, **options)
        self.rl_step += 1

    def cohorts(self, count=None):
        ended = self.ended[:count]
        return [ended[start : start + COHORT] for start in range(0, len(ended), COHORT)]


def worst_first(episodes):
    return [episode.key for episode in sorted(episodes, key=lambda episode: episode.total)]


def assert_stored_whole(store, episodes):
    with QueryClient(store) as client:
        for episode in episodes:
            assert same_bits(client.fetch_episode("run", *episode.key).traces["seen"], np.array(episode.seen))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_flush_leaves_each_cohorts_worst_and_best_and_no_more_than_its_places(store, seed):
    with metrana.init("run", store=store, keep=Keep(all_until_mb=0, share=SHARE)) as run:
        history = History(run, seed)
        while len(history.ended) < 3.5 * COHORT:
            history.log()
            if history.rng.random() < 40 / COHORT / len(history.running) or len(history.ended) >= 3.5 * COHORT:
                run.flush()
                kept = listed(store, "has(trace)")
                assert len(kept) == sum(min(len(cohort), PLACES) for cohort in history.cohorts())
                for ranked in map(worst_first, history.cohorts()):
                    assert {*ranked[:3], ranked[-1]} <= kept and len(kept & {*ranked}) == min(len(ranked), PLACES)
        assert_stored_whole(store, [episode for episode in history.ended if episode.key in kept])
    kept = listed(store, "has(trace)")
    for ranked in map(worst_first, history.cohorts()):
        assert ranked[0] in kept and len(kept & {*ranked}) == np.ceil(SHARE * len(ranked))


@pytest.mark.parametrize("carrier", CARRIERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_storm_displaces_neither_its_origin_nor_the_worst_before_it(file, seed, carrier):
    with metrana.init("run", store=file, keep=Keep(all_until_mb=0, share=SHARE)) as run:
        history = History(run, [seed, CARRIERS.index(carrier)])
        calm = history.rng.integers(2 * COHORT)
        while len(history.ended) < calm:
            history.log()
            if history.rng.random() < 0.3:
                run.flush()
        history.log(origin=carrier)
        run.flush()
        assert_stored_whole(file, [history.origin])  # even if it is still running
        while len(history.ended) < calm + 6 * COHORT:
            history.log(storm=True)

    kept = listed(file, "has(trace)")
    assert_stored_whole(file, [history.origin])
    for cohort in history.cohorts(history.ended_before_origin):
        assert {*worst_first(episode for episode in cohort if episode is not history.origin)[:3]} <= kept
    beyond_the_share = kept - {episode.key for episode in history.running}
    assert len(beyond_the_share) <= PLACES * len(history.cohorts()) + 20 + 7 * 7  # seven names go NaN, at most
    assert len(kept) < len(history.ended) / 3
