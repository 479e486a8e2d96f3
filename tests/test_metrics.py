import math
import pickle
import warnings
from collections import defaultdict
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from metrana.metrics import AggregatedAgentMetric, LambdaMetric, Metric, SimpleAgentMetric, SimpleEnvMetric
from metrana.model.errors import MetranaValidationError


class NotRecorded:
    """Named as Phantom's mark of an off-stage step is."""


@pytest.fixture
def env():
    agents = {
        name: SimpleNamespace(stock=stock, till=SimpleNamespace(cash=10 * stock))
        for name, stock in {"north": 1, "south": 2, "west": 6}.items()
    }
    return SimpleNamespace(agents=agents, market=SimpleNamespace(prices=[3.5, 4.5], book={"items": 7, 2: 8}))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (SimpleAgentMetric("south", "stock"), 2),
        (SimpleAgentMetric("south", "till.cash"), 20),
        (SimpleEnvMetric("market.prices.1"), 4.5),
        (SimpleEnvMetric("market.book.items"), 7),
        (SimpleEnvMetric("market.book.2"), 8),
        (SimpleEnvMetric("agents.west.stock"), 6),
        (AggregatedAgentMetric(["north", "south", "west"], "stock"), 3),
        (AggregatedAgentMetric(["north", "south", "west"], "stock", "min"), 1),
        (AggregatedAgentMetric(["north", "south", "west"], "stock", "max"), 6),
        (AggregatedAgentMetric(iter(["north", "west"]), "till.cash", "sum"), 70),
        (LambdaMetric(lambda env: sum(env.market.prices)), 8),
    ],
)
def test_extract(env, metric, expected):
    assert [metric.extract(env), metric.extract(env)] == [expected, expected]


def test_metrics_pickle(env):
    metric = pickle.loads(pickle.dumps(AggregatedAgentMetric(env.agents.keys(), "stock", "sum", description="All")))
    assert (metric.extract(env), metric.description) == (9, "All")


@pytest.mark.parametrize(("action", "expected"), [("last", 2), ("mean", 3), ("sum", 9)])
def test_each_mode_has_its_own_reduction_and_leaves_out_unrecorded_steps(action, expected):
    values = [1, None, 6, 2, NotRecorded()]
    assert SimpleEnvMetric("x", train_reduce_action=action).reduce(values, "train") == expected
    assert SimpleEnvMetric("x", "sum", eval_reduce_action=action).reduce(values, "evaluate") == expected
    assert SimpleEnvMetric("x", action).reduce([None, NotRecorded()], "train") is None


def test_by_default_training_takes_the_mean_and_evaluation_keeps_every_step():
    metric = SimpleAgentMetric("north", "stock")
    assert metric.reduce([1, 2]) == 1.5
    assert metric.reduce([1, None, 2], "evaluate").tolist() == [1, None, 2]
    assert metric.reduce([[1, 2], None], "evaluate").tolist() == [[1, 2], None]


def test_arrays_and_dicts_reduce_entry_by_entry():
    metric = SimpleEnvMetric("x", "mean")
    assert metric.reduce([np.array([1, 10]), np.array([3, 30])]).tolist() == [2, 20]
    assert metric.reduce([{"a": 1}, {"a": 3, "b": {"c": 5}}]) == {"a": 2, "b": {"c": 5}}


def test_reductions_are_in_float64_and_keep_what_is_not_finite():
    total = SimpleEnvMetric("x", "sum")
    assert total.reduce([np.float32(2**24), np.float32(1)]) == 2**24 + 1
    assert total.reduce([2**62, 2**62]) == 2.0**63
    assert total.reduce([True, True, False]) == 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert math.isnan(total.reduce([math.inf, -math.inf]))
    with pytest.raises(TypeError, match="'12'"):
        total.reduce(["12"])


def test_lambda_metric_reduces_by_mode():
    assert LambdaMetric(id, min, max).reduce([2, None, 1, 3, 2], "train") == 1
    assert LambdaMetric(id, min, max).reduce([2, None, 1, 3, 2], "evaluate") == 3
    assert LambdaMetric(id, min).reduce([1, 3, 2], "evaluate") == 2
    assert LambdaMetric(id, min).reduce([None], "train") is None


def test_a_custom_metric_needs_only_extract(env):
    class Agents(Metric):
        def __init__(self):
            pass

        def extract(self, env):
            return len(env.agents)

    metric = Agents()
    assert (metric.extract(env), metric.reduce([1, 2, None], "evaluate"), metric.fsm_stages) == (3, 2, None)


def test_properties_are_found_through_gymnasium_wrappers():
    env = gym.make("CartPole-v1", max_episode_steps=7)
    env.reset(seed=0)
    env.step(0)
    env.unwrapped.agents = {"pole": SimpleNamespace(mass=0.1)}
    env = gym.Wrapper(env)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert SimpleEnvMetric("state.0").extract(env) == env.unwrapped.state[0]
        assert SimpleEnvMetric("_elapsed_steps").extract(env) == 1
        assert SimpleAgentMetric("pole", "mass").extract(env) == 0.1
    env.gravity = 1.6
    assert SimpleEnvMetric("gravity").extract(env) == 1.6
    with pytest.raises(AttributeError, match=r"CartPoleEnv has no property 'masspol'.*'masspole'"):
        SimpleEnvMetric("masspol").extract(env)


def test_an_environment_may_make_up_its_properties():
    class Dynamic:
        def __getattr__(self, name):
            if name != "speed":
                raise AttributeError(name)
            return 4

    assert SimpleEnvMetric("speed").extract(Dynamic()) == 4


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (SimpleAgentMetric("nort", "stock"), "no agent 'nort'. Did you mean 'north'"),
        (SimpleAgentMetric("north", "till.csh"), "no property 'csh'. Did you mean 'cash'"),
        (AggregatedAgentMetric(["north", "east"], "stock"), "no agent 'east'"),
        (SimpleEnvMetric("market.prices.2"), "list has no property '2'"),
        (SimpleEnvMetric("market.book.itms"), "no property 'itms'. Did you mean 'items'"),
    ],
)
def test_a_misspelling_is_named(env, metric, message):
    with pytest.raises((LookupError, AttributeError), match=message):
        metric.extract(env)


def test_a_failing_property_keeps_its_own_error():
    class Broken:
        @property
        def speed(self):
            return self.distance

    for path, env in {"speed": Broken(), "car.speed": SimpleNamespace(car=Broken())}.items():
        with pytest.raises(AttributeError, match="distance"):
            SimpleEnvMetric(path).extract(env)


def test_reading_never_changes_the_environment():
    env = SimpleNamespace(counts=defaultdict(int), agents=defaultdict(int))
    for metric in (SimpleEnvMetric("counts.a"), SimpleEnvMetric("counts.1"), SimpleAgentMetric("a", "real")):
        with pytest.raises((LookupError, AttributeError)):
            metric.extract(env)
    assert env.counts == env.agents == {}


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: SimpleEnvMetric("x", "none"), "train_reduce_action"),
        (lambda: SimpleEnvMetric("x", "sum", "max"), "eval_reduce_action"),
        (lambda: SimpleEnvMetric("a..b"), "env_property"),
        (lambda: SimpleEnvMetric("x", fsm_stages="buy"), "fsm_stages"),
        (lambda: SimpleEnvMetric("x", description=3), "description"),
        (lambda: SimpleEnvMetric("x").reduce([1], "eval"), "mode"),
        (lambda: SimpleAgentMetric("a", None), "agent_property"),
        (lambda: AggregatedAgentMetric("north", "x"), "agent_ids"),
        (lambda: AggregatedAgentMetric([], "x"), "agent_ids"),
        (lambda: AggregatedAgentMetric(["a"], "x", "last"), "group_reduce_action"),
        (lambda: LambdaMetric("x"), "extract_fn"),
        (lambda: LambdaMetric(id, "mean"), "train_reduce_fn"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, argument):
    with pytest.raises(MetranaValidationError, match=f"^{argument} "):
        make()


def test_a_metric_may_name_the_type_of_its_values_as_in_phantom():
    class Stock(Metric[float]):
        def extract(self, env):
            return env

    assert Stock.__mro__[1] is Metric
    assert Stock(description="Units").reduce([1.0, 2.0]) == 2.0
    assert SimpleEnvMetric[int]("real", "sum").extract(3) == 3
