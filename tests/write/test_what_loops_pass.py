"""Values, ids and timestamps as training loops really hand them over."""

import time
import warnings
from collections import deque
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.query import QueryClient
from tests.write.processes import run_script
from tests.write.stored import Stored


@pytest.fixture
def run(file):
    with metrana.init("run", store=file) as run, warnings.catch_warnings():
        warnings.simplefilter("error", metrana.MetranaWarning)
        yield run


def stored(run, file):
    run.flush()
    return Stored(file)


def test_jax_and_torch_arrays_of_narrow_types_are_taken(file):
    script = """
        import jax.numpy as jnp
        import numpy as np
        import torch

        with metrana.init("run", store=store) as run:
            half, ids = jnp.array([0.5, 1.5], dtype=jnp.bfloat16), jnp.arange(2)
            narrow = {"bf16": half[0], "f8": half[1].astype(jnp.float8_e4m3fn), "torch": torch.tensor(2.0).bfloat16()}
            run.log(narrow, step=jnp.int32(3))
            run.log("mixed", [1.0, torch.tensor(2.0, requires_grad=True)])
            run.log_rl_environment_step("r", half, jnp.int32(0), episode=ids, env_id=ids)
            run.log_rl_environment_step("r", np.asarray(half), 0, episode=ids, env_id=torch.arange(2))
            run.log_rl_episode("return", half[1], 0, episode=ids[1], env_id=ids[1])
    """
    run_script(script, file)
    found = Stored(file)
    assert found.points == {"bf16": {3: 0.5}, "f8": {3: 1.5}, "torch": {3: 2}, "mixed": {0: 1, 1: 2}}
    assert found.steps == {("r", "0"): [(0, 0, 0, 0.5), (0, 1, 0, 0.5)], ("r", "1"): [(1, 0, 0, 1.5), (1, 1, 0, 1.5)]}
    assert found.episodes == {("return", "1"): {1: (0, 1.5)}}


def test_nested_mappings_give_names_with_slashes(run, file):
    run.log({"train": {"loss": 0.5, "layers": {0: Decimal("1.5")}}, "lr": 3})
    run.log("eval", {"score": deque([7])})
    run.log_rl_environment_step({"terms": {"speed": [1, 2]}}, None, 0, episode=0, env_id=["a", "b"])
    run.log_rl_episode("terms", {"speed": 3}, 0, env_id="a", labels={"agent": np.int64(2)})
    found = stored(run, file)
    assert found.points == {"train/loss": {0: 0.5}, "train/layers/0": {0: 1.5}, "lr": {0: 3}, "eval/score": {0: 7}}
    assert (found.values("terms/speed", "b"), list(found.episodes)) == ([2], [("terms/speed{agent=2}", "a")])


def test_every_way_to_give_the_same_ids_means_the_same_environments(run, file):
    ways = [range(2), [0, 1], np.arange(2, dtype=np.uint8), ["0", "1"], np.array(["0", "1"]), pd.Index([0, 1])]
    ways += [{"0": None, "1": None}.keys(), [np.int64(0), "1"], deque([0, 1])]
    for ids in ways:
        run.log_rl_environment_step("r", np.array([1, 2]), 0, episode=0, env_id=ids)
    run.log_rl_environment_step("r", 3, 0, episode=0, env_id=1)
    run.log_rl_environment_step("r", [], 0, episode=0, env_id=np.flatnonzero([False]))
    found = stored(run, file)
    assert (found.values("r", "0"), found.values("r", "1")) == ([1] * len(ways), [2] * len(ways) + [3])


def test_an_odd_entry_is_named_and_costs_nothing_else(run, file):
    with pytest.warns(metrana.MetranaWarning, match=r"left out 'lr' \(NoneType\)") as caught:
        run.log({"loss": 0.5, "lr": None})
    assert caught[0].filename == __file__
    with pytest.warns(metrana.MetranaWarning, match="left out 'weights'") as caught:
        metrana.log({"loss": 0.25, "weights": np.ones((101, 100))})
    assert caught[0].filename == __file__
    with pytest.warns(metrana.MetranaWarning, match="left out 'matrix'"):
        run.log({"loss": [0.125], "matrix": np.ones((2, 2))})
    with pytest.warns(metrana.MetranaWarning, match="left out 'bad'"):
        run.log_rl_environment_step({"r": 1, "bad": "x"}, None, 0, episode=0)
    found = stored(run, file)
    assert (found.points, found.values(), len(found.series)) == ({"loss": {0: 0.5, 1: 0.25, 2: 0.125}}, [1], 2)


def test_text_in_a_mapping_becomes_a_run_attribute(run, file):
    run.log({"loss": 0.5, "phase": "warm-up", "db": {"password": "hunter2", "url": "postgresql://u:hunter2@h/d"}})
    run.log({"phase": "main"})
    run.log("policy", {"mode": "greedy"}, labels={"agent": "red"}, evaluation=True)
    with pytest.warns(metrana.MetranaWarning, match="left out 'sys/status'"):
        run.log({"sys": {"status": "failed"}})
    with pytest.raises(metrana.MetranaValidationError):
        run.log({"phase": "refused", "loss": [1, 2]}, step=[0, 1, 2])
    assert stored(run, file).points == {"loss": {0: 0.5}}
    attributes = QueryClient(file).list_run_attributes("run")
    assert {path: text for path, text in attributes.items() if not path.startswith("sys/")} == {
        "phase": "main",
        "db/password": "***",
        "db/url": "postgresql://u:***@h/d",
        "policy/mode{agent=red,evaluation=true}": "greedy",
    }


def test_an_array_beside_a_scalar_is_a_vector_at_one_step(run, file):
    run.log({"loss": 0.5, "std": [1, 2], "kl": np.array([7]), "none": []}, step=0)
    run.log({"loss": np.float32(0.25), "std": np.array([3, 4]), "w": [[5], [6]]})
    with pytest.raises(metrana.MetranaValidationError, match="two values for 'std/1'"):
        run.log({"std/1": 0, "std": [1, 2]})
    assert stored(run, file).points == {
        "loss": {0: 0.5, 1: 0.25},
        "std/0": {0: 1, 1: 3},
        "std/1": {0: 2, 1: 4},
        "kl": {0: 7},
        "w/0/0": {0: 5},
        "w/1/0": {0: 6},
    }


def test_an_array_that_partly_overlaps_the_last_is_refused(run, file):
    run.log("x", [1, 2, 3], step=4)
    for values, step in (([0, 0, 0], 5), ([0, 0, 0], 3), ([0, 0], 5), ([0, 0], 4)):
        with pytest.raises(metrana.MetranaValidationError, match="partly overlap the previous call's steps 4 to 6"):
            run.log({"other": [0, 0], "x": values}, step=step)
    run.log("x", [4, 5, 6], step=4)
    assert stored(run, file).points == {"x": {4: 4, 5: 5, 6: 6}}
    run.log("x", [4, 5, 6, 7], step=4)  # a history that has grown
    run.log("x", [8, 9], step=8)
    run.log("x", [-9, -10], step=[9, 10])
    assert stored(run, file).points == {"x": {4: 4, 5: 5, 6: 6, 7: 7, 8: 8, 9: -9, 10: -10}}


def test_a_timestamp_may_count_seconds(run, file):
    for timestamp in (1_800_000_000.5, 1_800_000_001, [1_800_000_002], np.int32(1_800_000_003), 1_800_000_004_000):
        run.log_rl_environment_step("r", [1], 0, episode=0, timestamp=timestamp)
    with pytest.warns(metrana.MetranaWarning, match="time.monotonic"):
        run.log("fine", 1, timestamp=12.5)
    for timestamp in (time.time() * 1000, datetime(1970, 1, 20), pd.Timestamp.now(), 5):
        run.log("fine", 1, timestamp=timestamp)
    millis = [1_800_000_000_000 + offset for offset in (500, 1000, 2000, 3000, 4000)]
    assert stored(run, file).timestamps["r", "default"] == millis


def test_running_an_init_cell_again_says_how_to_go_on_and_the_advice_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("METRANA_URL", raising=False)
    metrana.init("run", project_name="maze").log("loss", 1)
    with pytest.raises(metrana.MetranaRunAlreadyExistsError, match=r"still open.*resume_strategy") as caught:
        metrana.init("run", project_name="maze")
    exec(str(caught.value).partition("first call ")[2].rstrip(".").replace(" and ", "\n"))
    with metrana.init("run", project_name="maze") as again:
        assert again.get_last_step("loss") is None
