"""Random questions about summaries, against the naive model, for which they are plain episode results."""

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient
from tests.query.agreement import Interview
from tests.query.naive import aggregates, tables
from tests.query.naive.data import EPISODE, STEP, NaiveRun, Point, Series
from tests.query.naive.selectors import Range, Selector, SeriesTest
from tests.query.test_random_environments import same_aggregate, same_table

pytestmark = pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")

STATISTICS = {"min": np.min, "max": np.max, "mean": np.mean}
NAMES = [f"observation[{component}]/{statistic}" for component in range(2) for statistic in STATISTICS]
AGENTS, SIZE, STEPS, RL_STEPS = ("blue", "red"), 3, 4, 6


@pytest.fixture(scope="module")
def world(new_store):
    """Each agent's episodes have two steps, and the last RL step leaves one open."""
    rng, store, points = np.random.default_rng(0), new_store(), []
    with metrana.init("run", store=store) as run:
        for rl_step in range(RL_STEPS):
            done = np.tile([[False], [True], [False], [rl_step < RL_STEPS - 1]], SIZE)
            for agent in AGENTS:
                seen, labels = rng.integers(-40, 40, (STEPS, SIZE, 2)) / 4, (("agent", agent),)
                seen[rng.random(seen.shape) < 0.03] = rng.choice([np.nan, np.inf])
                given = {"summaries": {"observation": seen.astype(np.float32)}, "labels": dict(labels)}
                run.log_rollout(np.ones(done.shape), done, rl_step=rl_step, time_axis=0, **given)
                for row, column in np.ndindex(done.shape):
                    name, episode, steps = f"env-{column}", 2 * rl_step + row // 2, seen[row - 1 : row + 1, column]
                    points.append(Point(name, Series("reward", STEP, labels), episode, row % 2, rl_step, 0, 1.0))
                    values = [how(one) for one in steps.T for how in STATISTICS.values()] if done[row, column] else []
                    for metric, value in zip(["episode_reward", *NAMES], values and [2, *values], strict=False):
                        points.append(
                            Point(name, Series(metric, EPISODE, labels), episode, None, rl_step, 0, float(value))
                        )
    with QueryClient(store) as client:
        yield client, Interview(0, [NaiveRun("run", points)], 14)


def selector(ask):
    labels = (("agent", "", ask.choice(AGENTS)),) if ask.chance(0.6) else ()
    function = ask.choice(["avg", "min", "max", "sum", "count", "last"])
    return Selector(ask.choice([*NAMES, "episode_reward"]), EPISODE, labels, function)


def narrowing(ask):
    return {"filter": SeriesTest(selector(ask), ask.choice(["gt", "le"]), 1.1)} if ask.chance(0.6) else {}


def test_tables(world):
    def arguments(ask):
        return {"series_summaries": list({selector(ask): None for _ in range(3)}), **narrowing(ask)}

    def of_environments(ask):
        return arguments(ask) | {"at": Range("rl_step", ask.choice([0, 2]), 4)}

    client, interview = world
    interview.hold(arguments, tables.episodes_table, client.fetch_rl_episodes, same_table)
    interview.hold(of_environments, tables.environments_table, client.fetch_rl_envs, same_table)


def test_curves(world):
    def arguments(ask):
        x_range = {"x_range": Range(ask.choice(["rl_step", "episode"]), 1, 7)} if ask.chance(0.7) else {}
        return {"series": selector(ask), **x_range, **narrowing(ask)}

    client, interview = world
    interview.hold(arguments, aggregates.across_episodes, client.aggregate_rl_episodes, same_aggregate("episodes"))
