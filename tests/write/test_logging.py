import argparse
import dataclasses
import struct
from datetime import datetime, timezone

import numpy as np
import pytest

import metrana
from metrana.store.location import StoreLocation
from metrana.store.lookup import find_run
from metrana.write.control import control_of
from tests.support.parts import missing_part
from tests.write.processes import run_script
from tests.write.stored import Stored, run_names

ODD_VALUES = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e308, 5e-324, 0.1]


def positions(stored, key="r", environment="default"):
    return [point[:3] for point in stored.steps[key, environment]]


def test_env_steps_count_in_each_episode_across_calls_and_shapes(run, store):
    run.log_rl_environment_step("r", 1, 0, episode=0, env_id="a")
    run.log_rl_environment_step("r", [2, 20], 0, episode=0, env_id=["a", "b"])
    run.flush()
    run.log_rl_environment_step("r", [[3, 4], [30, 40]], 1, episode=[0, 1], env_id=["a", "b"])
    run.log_rl_environment_step("r", [[50, 60], [5, 6]], 2, episode=[[1, 2], [1, 1]], env_id=("b", "a"))
    run.log_rl_environment_step("r", 7.0, 2, episode=1, env_id="a")
    run.close()

    assert Stored(store).steps == {
        ("r", "a"): [(0, 0, 0, 1), (0, 1, 0, 2), (0, 2, 1, 3), (0, 3, 1, 4), (1, 0, 2, 5), (1, 1, 2, 6), (1, 2, 2, 7)],
        ("r", "b"): [(0, 0, 0, 20), (1, 0, 1, 30), (1, 1, 1, 40), (1, 2, 2, 50), (2, 0, 2, 60)],
    }


def test_explicit_env_steps(run, store):
    run.log_rl_environment_step("start", [1, 2, 3], 0, episode=[0, 0, 1], env_step=5)
    run.log_rl_environment_step("each", [1, 2], 0, episode=0, env_step=[3, 9])
    run.log_rl_environment_step("each", 3, 0, episode=0)
    run.log_rl_environment_step("one", [1, 2, 3], 0, episode=[0, 0, 1], auto_start_from_one=True)
    run.log_rl_environment_step("square", np.ones((2, 2)), 0, episode=[0, 4], env_step=[7, 2], env_id=["a", "b"])
    run.log_rl_environment_step({"flat": [1, 2]}, rl_step=[3, 4], episode=None)
    run.close()

    stored = Stored(store)
    assert positions(stored, "start") == [(0, 5, 0), (0, 6, 0), (1, 0, 0)]
    assert positions(stored, "each") == [(0, 3, 0), (0, 9, 0), (0, 10, 0)]
    assert positions(stored, "one") == [(0, 1, 0), (0, 2, 0), (1, 1, 0)]
    assert positions(stored, "square", "b") == [(4, 2, 0), (4, 3, 0)]
    assert positions(stored, "flat") == [(-1, 0, 3), (-1, 1, 4)]


def test_values_come_back_bit_for_bit_at_every_scale(run, store):
    run.log("loss", ODD_VALUES)
    run.log_rl_environment_step("r", ODD_VALUES, 0, episode=0)
    for value in ODD_VALUES:
        run.log_rl_episode("return", value, 0)
    run.close()

    stored = Stored(store)
    episodes = [value for _, value in stored.episodes["return", "default"].values()]
    for values in (stored.points["loss"].values(), stored.values(), episodes):
        assert struct.pack("8d", *values) == struct.pack("8d", *ODD_VALUES)


def test_a_call_copies_its_input(file, only_explicit_flushes):
    with metrana.init("run", store=file) as run:
        values, episodes, ids = np.array([1.0, 2.0]), np.array([0, 0]), ["a", "b"]
        run.log_rl_environment_step("r", values, 0, episode=episodes, env_id=ids)
        values += 10
        episodes += 1
        ids.reverse()
        run.log_rl_environment_step("r", values, 0, episode=episodes, env_id=ids)
        values[:] = episodes[:] = 99

    assert Stored(file).steps["r", "a"] == [(0, 0, 0, 1.0), (1, 0, 0, 12.0)]


def test_tensors(file):
    try:
        import torch
    except ImportError:
        missing_part("torch is not installed")
    with metrana.init("run", store=file, config={"weights": torch.ones(2)}) as run:
        values = torch.tensor([0.5, 2.0], dtype=torch.bfloat16, requires_grad=True)
        run.log_rl_environment_step("r", values, torch.tensor(3), episode=torch.tensor([1, 2]), env_id=["a", "b"])
        run.log("loss", [values[0], values[1]])

    stored = Stored(file)
    assert stored.steps["r", "b"] == [(2, 0, 3, 2.0)]
    assert stored.points == {"loss": {0: 0.5, 1: 2.0}}
    assert stored.attributes == {"config/weights": "[1.0, 1.0]"}


def test_the_same_position_replaces(run, store):
    for flush in (lambda: None, run.flush):
        run.log("loss", [1, 2, 3], step=[5, 0, 5])
        run.log_rl_episode("return", 1, 9, episode=2, timestamp=10)
        flush()
        run.log("loss", 4, step=0)
        run.log_rl_episode("return", 2, 3, episode=2, timestamp=20)
    run.log("loss", True)
    run.log_rl_episode("return", 5, 1, timestamp=datetime(1970, 1, 2, tzinfo=timezone.utc))
    run.close()

    stored = Stored(store)
    assert stored.points == {"loss": {0: 4, 5: 3, 6: 1}}
    assert stored.episodes == {("return", "default"): {2: (3, 2), 3: (1, 5)}}
    assert stored.timestamps["return", "default"] == [20, 86_400_000]


def test_labels_and_evaluation_make_series(run, store):
    run.log("loss", 1, evaluation=False)
    run.log("loss", 2, labels={"evaluation": "false"})
    run.log("loss", 3, evaluation=True, labels={"b": "%'\\", "a": "é"})
    run.log("loss", 4, labels={"a": "é", "evaluation": "true", "b": "%'\\"})
    control_of(run).describe("loss", "first")
    run.flush()
    control_of(run).describe("loss", "What is minimised")
    control_of(run).describe("later", "Not yet")
    run.flush()
    run.log_rl_episode("later", 0, 0)
    run.close()

    stored = Stored(store)
    assert stored.points == {"loss": {0: 1, 1: 2}, "loss{a=é,b=%'\\,evaluation=true}": {0: 3, 1: 4}}
    assert sorted(row.description for row in stored.series.values()) == ["Not yet", *["What is minimised"] * 2]


def test_a_lagging_episode_number_warns(file):
    run = metrana.init("run", store=file)
    run.log_rl_environment_step("r", 1, 0, episode=2)
    with pytest.warns(metrana.MetranaWarning, match="is at episode 2") as caught:
        run.log_rl_episode("return", 1, 0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("flush_each", [False, True])
def test_environment_attributes_are_versioned_by_episode(run, store, flush_each):
    for value, episode in [({"a": 1, "n": {"b": "x"}}, 1), ({"a": 1}, 500), ({"a": 9}, 3), ({"a": 2, "n/b": None}, 3)]:
        run.log_env_attributes("e", value, episode)
        if flush_each:
            run.flush()
    run.close()

    stored = Stored(store)
    assert [stored.environment_attributes("e", episode) for episode in (0, 2, 3, 499, 500)] == [
        {}, {"a": 1, "n/b": "x"}, {"a": 2}, {"a": 2}, {"a": 1},
    ]  # fmt: skip


def test_attributes_with_no_episode_go_to_the_current_one(run, store):
    run.log_env_attributes("e", {"at": 0})
    run.log_rl_environment_step("r", 1, 0, episode=4, env_id="e")
    run.log_env_attributes("e", {"at": 4})
    run.log_rl_episode("return", 1, 0, episode=4, env_id="e")
    run.close()
    with metrana.init("run", store=store, resume_strategy="allow") as resumed:
        resumed.log_env_attributes("e", {"at": 5})
        resumed.log_rl_environment_step("r", 1, 0, episode=8, env_id="e")

    stored = Stored(store)
    assert [stored.environment_attributes("e", episode)["at"] for episode in range(6)] == [0, 0, 0, 0, 4, 5]


def test_any_real_config_is_accepted(store):
    @dataclasses.dataclass
    class Model:
        sizes: tuple = (64, np.int64(64))

    when = datetime(2020, 1, 2, tzinfo=timezone.utc)
    config = {
        "plain": {"on": np.True_, "n": 3, "lr": np.float32(0.5), 7: "seven", "off": None, "when": when, "set": {"a"}},
        "big": 2**64,
        "object": object(),
        "list": [1, {"f": len}, None],
        "model": Model(),
        "arguments": argparse.Namespace(store="postgresql://me:secret@db/x?password=secret"),
    }
    with metrana.init("run", store=store, config=config, tags=["a", "b"]) as run:
        run.log_attributes("best", 1.5)
        run.log_config({"plain": {"n": None}})
        run.remove_tags("a")
        run.add_tags({"c"})

    assert Stored(store).attributes == {
        "config/plain/on": True,
        "config/plain/lr": 0.5,
        "config/plain/7": "seven",
        "config/plain/when": when,
        "config/plain/set": {"a"},
        "config/big": str(2**64),
        "config/object": "<object object>",
        "config/list": '[1, {"f": "<built-in function len>"}, null]',
        "config/model/sizes": "[64, 64]",
        "config/arguments/store": "postgresql://me:***@db/x?password=***",
        "best": 1.5,
        "sys/tags": {"b", "c"},
    }


def test_resuming_carries_on(run, store):
    run.log("loss", [1, 2])
    run.log_rl_environment_step("r", [1, 2], 3, episode=1)
    run.log_rl_environment_step("flat", 1, 4, episode=None, env_id="other")
    run.log_rl_episode("return", 1, 3)
    assert run.get_env_last_rl_step_and_episode("default") == (3, 1)
    run.close()
    with pytest.raises(metrana.MetranaRunAlreadyExistsError, match="resume_strategy"):
        metrana.init("run", store=store)

    with metrana.init("run", store=store, resume_strategy="allow") as resumed:
        assert Stored(store).run.status == "running"
        assert (resumed.get_last_step("loss"), control_of(resumed).last_value("loss")) == (1, 2.0)
        assert resumed.get_last_step("missing") is None
        assert (resumed.get_last_step("return", "EPISODE"), resumed.get_last_step("r", "ENV_STEP")) == (0, 1)
        latest = [resumed.get_env_last_rl_step_and_episode(name) for name in ("default", "other", "missing")]
        assert latest == [(3, 1), (4, None), (None, None)]
        with pytest.raises(metrana.MetranaValidationError, match="rl_step goes back"):
            resumed.log_rl_environment_step("r", 3, 2, episode=1)
        with pytest.raises(metrana.MetranaValidationError, match="episode must be None"):
            resumed.log_rl_environment_step("flat", 3, 5, episode=1)
        resumed.log("loss", 3)
        resumed.log_rl_environment_step("r", 3, 4, episode=1)
        resumed.log_rl_episode("return", 2, 4)

    stored = Stored(store)
    assert stored.points == {"loss": {0: 1, 1: 2, 2: 3}}
    assert positions(stored) == [(1, 0, 3), (1, 1, 3), (1, 2, 4)]
    assert stored.episodes["return", "default"] == {0: (3, 1), 1: (4, 2)}
    assert find_run(store, "run")[1:4] == ("run", "finished", 4)
    assert find_run(store, "other") is None


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError(), "failed"), (KeyboardInterrupt(), "interrupted"), (SystemExit(0), "finished")]
)
def test_the_status_says_how_the_block_ended(file, error, status):
    with pytest.raises(type(error)), metrana.init("run", store=file) as run:
        raise error
    assert Stored(file).run.status == status
    control_of(run).reopen()
    run.log("loss", 1)
    run.close()
    assert (Stored(file).run.status, Stored(file).points) == ("finished", {"loss": {0: 1}})


def test_module_functions_act_on_the_latest_open_run(file):
    first, second = metrana.init("run", store=file), metrana.init("second", store=file)
    metrana.log("loss", 2)
    metrana.close()
    metrana.log("loss", 1)
    first.close()

    assert [Stored(file, name).points["loss"] for name in ("run", "second")] == [{0: 1}, {0: 2}]
    with pytest.raises(metrana.MetranaNotInitializedError, match="closed"):
        second.log("loss", 3)


def test_the_interpreter_is_left_as_it_was_found(file):
    script = """
        import signal
        before = sys.getswitchinterval(), signal.getsignal(signal.SIGTERM)
        with metrana.init("run", store=store, tags="a") as run:
            assert signal.getsignal(signal.SIGTERM) != before[1]
        assert (sys.getswitchinterval(), signal.getsignal(signal.SIGTERM)) == before
        assert not {"pandas", "torch"} & set(sys.modules)
        metrana.log("loss", 1)
    """
    assert "MetranaNotInitializedError: metrana.log needs an open run" in run_script(script, file, 1).stderr


def test_disabled_does_nothing(file, monkeypatch):
    monkeypatch.setenv("METRANA_DISABLED", "1")
    with metrana.init("run", store=file) as run:
        metrana.log("loss", "not even checked")
        run.log_rl_environment_step("r", 1, 0, episode=0)
        run.flush()
        assert (run.disabled, run.get_last_step("loss")) == (True, None)
    assert not file.exists() and find_run(file, "run") is None


def test_the_default_store_is_fixed_at_init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with metrana.init() as run:
        monkeypatch.chdir("/")
        run.log("loss", 1)
    assert run_names(tmp_path / "metrana.db") == [run.name]


def test_a_password_is_never_shown():
    url = "postgres://me:secret@127.0.0.1:1/name?password=secret"
    with pytest.raises(metrana.MetranaStoreError, match=r"127\.0\.0\.1") as caught:
        metrana.init("run", store=url)
    assert "secret" not in f"{caught.value} {caught.value.__cause__} {StoreLocation.of(url)!r}"
