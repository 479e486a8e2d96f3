"""Each way to a curve of one EPISODE series, against the naive model."""

import math

import pytest
import sqlalchemy as sa

from metrana.query import EpisodeRange, QueryClient
from metrana.read.frames import result_curves
from metrana.read.sql.result_points import ResultPoints
from metrana.store import tables
from tests.query.agreement import Interview
from tests.query.conftest import SEEDS, THOROUGHNESS, World
from tests.query.histories import ATTRIBUTES, History, random_value
from tests.query.naive import aggregates
from tests.query.naive.data import EPISODE, Series
from tests.query.naive.selectors import COMPARISONS, Selector, SeriesTest
from tests.query.questions import AGGREGATIONS, FUNCTIONS
from tests.query.test_random_environments import same_aggregate

pytestmark = pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")


class Steady(History):
    """An episode has all its results in one RL step, and of the attributes only `cfg/lr` changes."""

    def play(self, rl_steps):
        rng = self._rng
        for name in self._environments:
            self._set_attributes(name, {path: rng.choice([*kinds, None]) for path, kinds in ATTRIBUTES.items()}, 0)
        for _ in self._rl_steps(rl_steps, lambda: rng.choice([1, 1, 3])):
            for name in self._environments:
                clock = self._clocks[name]
                for _ in range(rng.choice([0, 3, 3, 3, 5])):
                    self._end(name, clock.episode, self._rl_step)
                    clock.episode += rng.choice([1] * 9 + [3])
                if rng.random() < 0.3:
                    self._set_attributes(name, {"cfg/lr": rng.choice(ATTRIBUTES["cfg/lr"])}, clock.episode)
                if rng.random() < 0.2:  # it replaces, or comes late
                    self._end(name, rng.randint(0, clock.episode), rng.randint(0, self._rl_step))
        return self

    def _end(self, name, episode, rl_step):
        timestamp, values = self._tick(), {metric: random_value(self._rng, metric) for metric in ("reward", "wild")}
        values["ret"] = math.nan if self._rng.random() < 0.15 else self._rng.gauss(0, 3)  # never infinite
        for metric, value in values.items():
            self._note(name, Series(metric, EPISODE), episode, None, rl_step, timestamp, value)
        self._run.log_rl_episode(values, None, rl_step, episode=episode, env_id=name, timestamp=timestamp)


@pytest.fixture(scope="module", params=SEEDS, ids="seed{}".format)
def world(request, new_store):
    run = Steady(store := new_store(), "steady", f"{request.param}/steady", 5).play(14).rewind().play(8).close()
    with QueryClient(store) as client:
        with client.engine.connect() as connection:
            run.began = connection.scalar(sa.select(tables.runs.c.created_at).filter_by(name=run.name))
        yield World(request.param, client, [run], [])


@pytest.fixture
def ways(monkeypatch):
    """The methods of `ResultPoints` that were called. Stretches are pooled however short they are."""
    called = []
    monkeypatch.setattr(result_curves, "SHORTEST_STRETCH", 0.5)
    for name in ("pooled", "each"):
        method = getattr(ResultPoints, name)
        monkeypatch.setattr(ResultPoints, name, lambda *given, m=method: called.append(m.__name__) or m(*given))
    return called


def result(ask, functions):
    return Selector(ask.choice(["ret"] * 4 + ["reward", "wild"]), EPISODE, function=ask.choice(functions))


def test_result_curves_across_episodes(world, ways):
    def arguments(ask):
        x = {"x_range": ask.any_range(), **ask.bucket_options()} if ask.chance(0.8) else {}
        options = ask.aggregate_options(["avg", "sum", "min", "max"] if ask.chance(0.6) else [*AGGREGATIONS, "p05"])
        options |= ask.some(filter=(0.3, lambda: SeriesTest(result(ask, ["max"]), ask.choice(list(COMPARISONS)), 0)))
        return {"series": result(ask, FUNCTIONS), **x, **options}

    call = world.client.aggregate_rl_episodes
    interview = Interview(world.seed, world.runs, 30 * THOROUGHNESS)
    interview.hold(arguments, aggregates.across_episodes, call, same_aggregate("episodes"))
    assert min(ways.count("pooled"), ways.count("each")) >= 5


def test_result_curves_across_environments(world, ways):
    def arguments(ask):
        summary = result(ask, ["avg", "avg", "sum", "min", "max", "count"])
        return {"series": summary, "x_range": ask.any_range(), **ask.bucket_options(), **ask.aggregate_options()}

    call = world.client.aggregate_rl_env_series
    interview = Interview(world.seed, world.runs, 24 * THOROUGHNESS)
    interview.hold(arguments, aggregates.across_environments, call, same_aggregate("environments"))
    assert ways.count("pooled") >= 5


@pytest.mark.parametrize(
    ("method", "aggregation", "way"),
    [("episodes", "max", "pooled"), ("episodes", "median", "each"), ("env_series", "median", "pooled")],
)
def test_result_curves_have_the_order_and_the_gaps_of_their_statements(
    world, ways, monkeypatch, method, aggregation, way
):
    def curve():
        given = {"x_range": EpisodeRange(), "aggregations": [aggregation], "group_by": ["cfg/hard", "cfg/map"]}
        return getattr(world.client, f"aggregate_rl_{method}")("steady", "ret:max", **given)

    in_numpy = curve()
    monkeypatch.setattr(result_curves, "MOST_EPISODES", 0)
    in_sql = curve()
    assert ways == [way]
    assert (
        in_numpy.index.equals(in_sql.index) and in_numpy.attrs == in_sql.attrs and in_sql.attrs["non_finite_positions"]
    )
    assert in_numpy.to_numpy() == pytest.approx(in_sql.to_numpy())
