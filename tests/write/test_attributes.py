"""The attributes of environments: many at once, unchanged ones, those of evaluation, and rewinds."""

import math
from datetime import datetime, timezone

import numpy as np
import pytest

import metrana
from metrana.query import AttributeFilter, QueryClient
from metrana.store.records import wire
from metrana.store.records.batch import Envelope
from metrana.transfer import export_runs, import_path
from metrana.write.calls.attribute_calls import log_attribute_rows, log_environment_attributes
from metrana.write.calls.buffer import Buffer
from metrana.write.control import control_of
from tests.query.conftest import SEEDS
from tests.test_views import rows as view_rows
from tests.write.stored import Stored

IDS = ("a", "b", "c")
VALUES = [None, True, 0, -(2**63), 2**53 + 1, 0.5, -0.0, math.nan, math.inf, "", "x", {"x"}]
VALUES.append(datetime(3000, 1, 2, 3, 4, 5, 7, timezone.utc))


def versions_of(stored):
    """As text, which tells NaN, the zeros and the kinds apart."""
    return {
        (stored.environments[environment_id].name, path, episode): repr(value)
        for (environment_id, path, _), values in stored.versions.items()
        for episode, value in values.items()
    }


def test_a_sequence_as_long_as_the_ids_is_a_value_for_each(run, store):
    import jax.numpy as jnp
    import torch

    given = {
        "numpy": np.array([0.5, np.nan, -0.0], dtype=np.float32),
        "jax": jnp.array([1, 2, 3], dtype=jnp.bfloat16),
        "torch": torch.tensor([True, False, True]),
        "big": np.array([1, 2**53 + 1, -(2**63)]),
        "names": np.array(["x", "y", "x"]),
        "mixed": [1, None, "z"],
        "rows": np.arange(6).reshape(3, 2),
        "each": [{"p": 1}, {"q": 2}, 3],
        "nested": {"level": (7, 8, 9)},
        "text": "abc",
        "pair": [1, 2],
        "one": np.float32(2),
    }
    run.log_env_attributes(list(IDS), given, episode=[0, 1, 2])
    given["numpy"][:] = 9
    run.close()

    stored, shared = Stored(store), {"text": "abc", "pair": "[1, 2]", "one": 2.0}
    expected = [
        {"numpy": 0.5, "jax": 1.0, "torch": True, "big": 1, "names": "x", "mixed": 1, "rows": "[0, 1]", "each/p": 1},
        {"numpy": math.nan, "jax": 2.0, "torch": False, "big": 2**53 + 1, "names": "y", "rows": "[2, 3]", "each/q": 2},
        {"numpy": -0.0, "jax": 3.0, "torch": True, "big": -(2**63), "names": "x", "mixed": "z", "rows": "[4, 5]"},
    ]
    expected[2]["each"] = 3
    for episode, (name, own) in enumerate(zip(IDS, expected, strict=True)):
        own |= shared | {"nested/level": 7 + episode}
        assert repr(sorted(stored.environment_attributes(name, episode).items())) == repr(sorted(own.items()))
        assert stored.environment_attributes(name, episode - 1) == {}


def test_each_of_many_environments_takes_its_own_current_episode(run, store):
    run.log_rl_environment_step("r", [1, 1], 0, episode=[4, 6], env_id=["a", "b"])
    run.log_rl_episode("return", 1, 0, episode=6, env_id="b")
    run.log_env_attributes(IDS, {"n": [1, 2, 3]})
    run.log_env_attributes([], {"n": []})
    run.close()
    assert versions_of(Stored(store)) == {("a", "n", 4): "1", ("b", "n", 7): "2", ("c", "n", 0): "3"}


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("names 'a' more than once", (["a", "a"], {"n": 1})),
        (r"episode has shape \[2\]", (IDS, {"n": 1}, [0, 1])),
        ("value must be a mapping", (IDS, [1, 2, 3])),
        ("'bad' must be text without NUL", (IDS, {"n": 1, "bad": ["", "\0", ""]})),
        ("env_id must be a string", (None, {"n": 1})),
    ],
)
def test_a_refused_call_for_many_stores_nothing(file, message, arguments):
    with metrana.init("run", store=file) as run, pytest.raises(metrana.MetranaValidationError, match=message):
        run.log_env_attributes(*arguments)
    assert not Stored(file).environments


@pytest.mark.parametrize("flush_each", [False, True])
def test_an_integration_stores_only_what_changes(run, store, flush_each, only_explicit_flushes):
    slots, levels = np.array([0, 1, 0]), [[1, 5, 1], [1, 5, 1.0], [None, 5, None], [math.nan, 5, math.nan]]
    for turn, level in enumerate(levels):
        columns = {"level": level, "sizes": [[1, 2]] * 3, "zero": np.array([0.0, 0.0, -0.0 if turn == 3 else 0.0])}
        control_of(run).log(log_attribute_rows, IDS, slots, np.array([2 * turn, turn, 2 * turn + 1]), turn, columns)
        if flush_each:
            run.flush()
    run.close()

    assert versions_of(Stored(store)) == {
        ("a", "level", 0): "1",
        ("a", "level", 3): "1.0",
        ("a", "level", 4): "None",
        ("a", "level", 6): "nan",
        ("a", "sizes", 0): "'[1, 2]'",
        ("a", "zero", 0): "0.0",
        ("a", "zero", 7): "-0.0",
        ("b", "level", 0): "5",
        ("b", "sizes", 0): "'[1, 2]'",
        ("b", "zero", 0): "0.0",
    }


def test_an_integrations_odd_value_costs_only_itself(run, store):
    with pytest.warns(metrana.MetranaWarning, match="left out the attribute 'name'"):
        control_of(run).log(
            log_attribute_rows, IDS, np.arange(2), np.zeros(2, int), 0, {"name": ["\0", "x"], "n": [1, 2]}
        )
    run.close()
    assert versions_of(Stored(store)) == {("a", "n", 0): "1", ("b", "n", 0): "2", ("b", "name", 0): "'x'"}


@pytest.mark.parametrize("seed", SEEDS)
def test_versions_in_any_order_survive_the_spool_and_rewinds(run, store, seed, monkeypatch):
    rng, calls, siblings = np.random.default_rng(seed), [], []
    take = Buffer.take

    def through_the_wire(self, **options):
        batch, began_at = take(self, **options)
        return wire.decode(wire.encode(Envelope("", "", 1, 0, 0, 0), batch))[1], began_at

    def holding(chosen):
        return {(name, path, episode): repr(value) for name, path, episode, _, value in chosen}

    monkeypatch.setattr(Buffer, "take", through_the_wire)
    for turn in rng.random(80):
        rl_step = int(rng.integers(10))
        if turn < 0.06:
            control_of(run).reopen(rewind_to_rl_step=rl_step)
            siblings.append(holding(call for call in calls if call[3] > rl_step))
            calls = [call for call in calls if call[3] <= rl_step]
            assert versions_of(Stored(store)) == holding(calls)
        elif turn < 0.3:
            run.flush()
        else:
            episodes = rng.integers(4, size=3)
            columns = {
                path: [VALUES[at] for at in rng.integers(len(VALUES), size=3)] for path in "pq"[: rng.integers(1, 3)]
            }
            control_of(run).log(log_environment_attributes, IDS, columns, episodes, rl_step)
            for path, values in columns.items():
                calls += zip(IDS, path * 3, episodes.tolist(), [rl_step] * 3, values, strict=True)
    run.close()

    assert versions_of(Stored(store)) == holding(calls)
    for number, moved in enumerate(filter(None, siblings), start=1):
        assert versions_of(Stored(store, f"run.rewound-{number}")) == moved


def test_rewound_episodes_keep_the_attributes_that_were_set_before_the_rewind(run, store):
    run.log_env_attributes(["a", "idle"], {"map": "maze"}, 0)
    for rl_step, level in enumerate([1, 2, 2, 3]):
        run.log_rollout([[1.0]], [[True]], rl_step=rl_step, time_axis=0, env_id=["a"], attributes={"level": [level]})
    control_of(run).reopen(rewind_to_rl_step=1)
    run.close()
    rewound = Stored(store, "run.rewound-1")
    assert versions_of(rewound) == {("a", "map", 0): "'maze'", ("a", "level", 1): "2", ("a", "level", 3): "3"}
    assert rewound.environment_attributes("a", 2) == {"map": "maze", "level": 2}


def test_evaluation_that_shares_an_id_has_attributes_of_its_own(run, store, tmp_path):
    run.log_env_attributes("a", {"mass": 1, "map": "maze"}, 0)
    run.log_env_attributes("a", {"mass": 2}, 1)
    run.log_env_attributes(["a", "eval-0"], {"mass": [8, 9]}, 0, evaluation=True)
    for episode in range(2):
        run.log_rl_episode("return", 1, 0, episode=episode, env_id="a")
        run.log_rl_episode("return", [1, 1], 0, episode=episode, env_id=["a", "eval-0"], evaluation=True)
    with pytest.raises(metrana.MetranaValidationError, match="episode must be given"):
        run.log_env_attributes("a", {"mass": 3}, evaluation=True)
    run.close()
    export_runs(None, tmp_path / "export", store=store, format="parquet")
    import_path(tmp_path / "export", store=tmp_path / "copy.db")

    for place in (store, tmp_path / "copy.db"):
        with QueryClient(place) as client:
            train, evaluate = (
                client.fetch_rl_episodes("run", attributes=AttributeFilter(), evaluation=kind) for kind in (False, True)
            )
            with pytest.warns(metrana.MixedEvaluationWarning, match="share the environment 'a'"):
                both = client.fetch_rl_episodes("run", attributes="mass")
            by_mass = client.aggregate_rl_episodes("run", "return:sum", group_by="mass", evaluation=True)
        assert [frame["mass"].tolist() for frame in (train, evaluate, both)] == [[1, 2], [8, 8, 9, 9], [1, 2, 9, 9]]
        assert evaluate["map"].tolist()[:2] == ["maze", "maze"]
        assert by_mass["episodes"].to_dict() == {8: 2, 9: 2}
    query = "SELECT environment_id, int_value FROM metrana_environment_attributes WHERE path = 'mass' ORDER BY 2"
    assert view_rows(store, query) == [("a", 1), ("a", 2), ("eval-0", 9)]


def test_an_attribute_named_like_a_fixed_column_gets_a_name_of_its_own(run, store):
    run.log_env_attributes("a", {"episode": "pilot", "attr(episode)": 1, "current_episode": 2, "latest_episode": 3}, 0)
    run.log_rl_episode("return", 1, 0, episode=0, env_id="a")
    run.log_attributes("name", "mine")
    run.close()

    with QueryClient(store) as client:
        frames = [
            client.fetch_rl_episodes("run", attributes=AttributeFilter()),
            client.fetch_rl_envs("run", attributes=AttributeFilter()),
            client.fetch_runs(attributes="name"),
        ]
        episodes = client.fetch_rl_episodes("run", attributes="episode")
    assert all(frame.columns.is_unique for frame in frames)
    assert episodes.loc[0, ["episode", "attr(episode)"]].tolist() == [0, "pilot"]
    assert frames[1].loc[0, ["current_episode", "attr(current_episode)"]].tolist() == [0, 2]
    assert frames[2].loc[0, ["name", "attr(name)"]].tolist() == ["run", "mine"]
