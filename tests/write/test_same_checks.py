"""Every call takes ids, labels and steps in the same forms, whatever came before it, and refuses endless input."""

import dataclasses
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import QueryClient
from metrana.store import tables
from tests.write.stored import Stored, reading

ONES, ZEROS = np.ones(2), np.zeros(2)


def log(run, env_id=None, step=3, **others):
    run.log("x", 1.0, step=step, **others)


def steps(run, env_id=("a", "b"), step=3, **others):
    run.log_rl_environment_step("x", ONES, step, episode=step, env_id=env_id, **others)


def episodes(run, env_id=("a", "b"), step=3, **others):
    run.log_rl_episode("x", ONES, step, episode=step, env_id=env_id, **others)


def rollout(run, env_id=("a", "b"), step=3, **others):
    run.log_rollout(ONES, ZEROS, rl_step=step, time_axis=None, env_id=env_id, **others)


def text(run, env_id=("a", "b"), step=3, **others):
    run.log_text("x", ["one", "two"], step, episode=step, env_step=step, env_id=env_id, **others)


def attributes(run, env_id=("a", "b"), step=3, labels=None, **others):
    run.log_env_attributes(env_id, {"x": 1}, episode=step, **others)


CALLS = [log, steps, episodes, rollout, text, attributes]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("same_checks") / "metrana.db"


@pytest.fixture
def run(store, request):
    with metrana.init(request.node.name, store=store) as run:
        yield run


@pytest.mark.parametrize("call", CALLS)
def test_an_argument_is_refused_even_after_one_that_equals_it(run, call):
    pairs = [({"evaluation": True}, {"evaluation": 1.0}), ({"step": 1}, {"step": True})]
    if call is not attributes:
        pairs.append(({"labels": {"k": 1}}, {"labels": {"k": 1.0}}))
    if call is not log:
        pairs += [({"env_id": ["a", 1]}, {"env_id": ["a", odd]}) for odd in (True, 1.0)]
    for taken, refused in pairs:
        call(run, **{"step": 1, **taken})
        with pytest.raises(metrana.MetranaValidationError, match=r"must be .*, not (True|1\.0)"):
            call(run, **{"step": 1, **refused})


@pytest.mark.parametrize("call", [log, steps, episodes, rollout])
def test_a_bool_and_an_integer_are_different_labels(run, store, call):
    for value in (True, 1, np.True_, np.int64(1), "1"):
        call(run, labels={"k": value})
    run.flush()
    labels = {row.labels for row in Stored(store, run.name).series.values()}
    assert labels - {"{}"} == {'{"k":"true"}', '{"k":"1"}'}


@pytest.mark.parametrize("call", CALLS[1:])
def test_every_form_of_ids_names_the_same_environments(run, store, call):
    for env_id in (range(2), [0, "1"], ["0", 1], np.arange(2), np.array(["0", "1"]), {"0": 0, "1": 0}.keys()):
        call(run, env_id)
    run.flush()
    with reading(store) as connection:
        of_run = sa.select(tables.environments.c.name).join(
            tables.runs, tables.runs.c.id == tables.environments.c.run_id
        )
        assert sorted(connection.scalars(of_run.where(tables.runs.c.name == run.name))) == ["0", "1"]


def test_whole_floats_are_steps(run, store):
    for call in CALLS:
        call(run, env_id=[f"{'steps' if call is text else call.__name__}-{slot}" for slot in range(2)], step=50.0)
    run.log("x", [2, 3], step=np.array([1e6, 2e6]))
    for episode in (0, 1):  # the second call finds its series and environments known
        each = np.full(2, episode, np.float32)
        run.log_rl_environment_step("y", ONES, np.float64(60), episode=each, env_step=each + 7, env_id=["a", "b"])
        run.log_rl_environment_step("y", 1, 60, episode=float(episode), env_step=7.0 + episode, env_id="c")
    run.flush()
    stored = Stored(store, run.name)
    assert stored.points["x"] == {50: 1, 1_000_000: 2, 2_000_000: 3}
    assert (stored.steps["x", "steps-0"], stored.steps["reward", "rollout-0"]) == ([(50, 0, 50, 1)], [(0, 0, 50, 1)])
    assert stored.steps["y", "b"] == stored.steps["y", "c"] == [(0, 7, 60, 1), (1, 8, 60, 1)]
    assert stored.episodes["x", "episodes-1"] == {50: (50, 1)}
    assert [stored.environment_attributes("attributes-0", episode) for episode in (49, 50)] == [{}, {"x": 1}]
    assert QueryClient(store).fetch_episode(run.name, "steps-1", 50).texts
    run.close()
    with metrana.init(run.name, store=store, rewind_to_rl_step=50.0) as resumed:
        assert resumed.get_env_last_rl_step_and_episode("c") == (None, None)


def doubled(leaf, pair):
    for _ in range(30):
        leaf = pair(leaf)
    return leaf


@dataclasses.dataclass(repr=False)
class Pair:
    first: object
    second: object


def endless_inputs():
    """Each is small in memory, and would take minutes or gigabytes to go through."""
    looped = []
    looped += [looped, looped]
    huge = "x" * 1_000_000
    return {
        "a list that holds itself": looped,
        "a doubled list": doubled(1, lambda inner: [inner, inner]),
        "a square of one row": [[0] * 100_000] * 100_000,
        "a doubled dict": doubled(1, lambda inner: OrderedDict(a=inner, b=inner)),
        "a doubled dict of nothing": doubled({}, lambda inner: {"a": inner, "b": inner}),
        "a doubled dataclass": doubled(1, lambda inner: Pair(inner, inner)),
        "a range": range(10**10),
        "a range with no len": range(10**30),
        "a broadcast array": np.broadcast_to(0, 10**10),
        "one string many times": [huge] * 100_000,
        "one string under many keys": dict.fromkeys(map(str, range(50_000)), huge),
    }


def rollout_with(run, **arguments):
    run.log_rollout(**{"rewards": ONES, "terminated": ZEROS, "rl_step": 0, "time_axis": None, **arguments})


PLACES = {
    **{f"{call.__name__} env_id": lambda run, given, call=call: call(run, env_id=given) for call in CALLS[1:]},
    **{f"{call.__name__} step": lambda run, given, call=call: call(run, step=given) for call in CALLS},
    **{f"{call.__name__} label": lambda run, given, call=call: call(run, labels={"k": given}) for call in CALLS[:-1]},
    **{
        f"rollout {name}": lambda run, given, name=name: rollout_with(run, **{name: given})
        for name in ("rewards", "valid", "autoreset")
    },
    **{
        f"rollout {name}": lambda run, given, name=name: rollout_with(run, **{name: {"x": given}})
        for name in ("series", "terms", "traces")
    },
    "log value": lambda run, given: run.log("x", given),
    "log scale": lambda run, given: run.log("x", 1, given),
    "log timestamp": lambda run, given: run.log("x", 1, timestamp=given),
    "text": lambda run, given: run.log_text("x", given, episode=0, env_id=["a", "b"]),
    "tags": lambda run, given: run.add_tags([given] if isinstance(given, dict) else given),
    "status": lambda run, given: run.close(given),
    "rewind": lambda run, given: metrana.init("other", store="never.db", rewind_to_rl_step=given),
}
# As an attribute, a range or an array is one short text.
ATTRIBUTE_PLACES = {
    "attributes of a rollout": lambda run, given: rollout_with(run, attributes={"x": given}),
    "config": lambda run, given: run.log_config({"x": given}),
    "config object": lambda run, given: run.log_config(SimpleNamespace(x=given)),
    "run attributes": lambda run, given: run.log_attributes("x", given),
    "attributes of one": lambda run, given: run.log_env_attributes("a", {"x": given}),
    "attributes of each": lambda run, given: run.log_env_attributes(["a", "b"], {"x": given}),
}


@pytest.mark.parametrize("place", [*PLACES, *ATTRIBUTE_PLACES])
def test_endless_input_is_refused(run, store, place):
    for name, given in endless_inputs().items():
        if place in PLACES or not isinstance(given, range | np.ndarray):
            with pytest.raises(metrana.MetranaValidationError) as caught:
                (PLACES | ATTRIBUTE_PLACES)[place](run, given)
            assert len(str(caught.value)) < 1000, name
    run.flush()
    assert not Stored(store, run.name).series


def test_an_object_that_doubles_itself_is_stored_as_its_class(run, store):
    run.log_config({"x": doubled(1, lambda inner: SimpleNamespace(a=inner, b=inner))})
    run.flush()
    assert Stored(store, run.name).attributes == {"config/x": "<types.SimpleNamespace object>"}
