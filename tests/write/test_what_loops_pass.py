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
    with pytest.warns(metrana.MetranaWarning, match=r"left out 'phase' \(str\), 'lr' \(NoneType\)") as caught:
        run.log({"loss": 0.5, "phase": "train", "lr": None})
    assert caught[0].filename == __file__
    with pytest.warns(metrana.MetranaWarning, match="left out 'weights'"):
        run.log({"loss": 0.25, "weights": np.ones((2, 2))})
    with pytest.warns(metrana.MetranaWarning, match="left out 'bad'"):
        run.log_rl_environment_step({"r": 1, "bad": "x"}, None, 0, episode=0)
    found = stored(run, file)
    assert (found.points, found.values(), len(found.series)) == ({"loss": {0: 0.5, 1: 0.25}}, [1], 2)


def test_a_vector_that_spills_over_later_steps_is_stored_with_a_warning(run, file):
    with pytest.warns(metrana.MetranaWarning, match="'std' is an array"):
        run.log({"loss": 0.5, "std": [1, 2, 3]}, step=0)
    run.log("alone", [1, 2], step=0)
    with pytest.warns(metrana.MetranaWarning, match="'alone' is an array"):
        run.log("alone", [3, 4], step=1)
    with pytest.warns(metrana.MetranaWarning, match="'action' is an array"):
        run.log_rl_environment_step({"r": 1, "action": [0.1, 0.2]}, None, 0, episode=0)
    for step in (0, 2):
        run.log({"a": [1, 2], "b": [3, 4]}, step=step)
    found = stored(run, file)
    assert (found.points["std"], found.points["alone"]) == ({0: 1, 1: 2, 2: 3}, {0: 1, 1: 3, 2: 4})


def test_a_timestamp_in_seconds_is_stored_with_a_warning(run, file):
    for timestamp in (1_800_000_000.5, 1_800_000_000, [1_800_000_000], 12.5):
        with pytest.warns(metrana.MetranaWarning, match="looks like seconds"):
            run.log_rl_environment_step("r", [1], 0, episode=0, timestamp=timestamp)
    for timestamp in (time.time() * 1000, datetime(1970, 1, 20), pd.Timestamp.now(), 5):
        run.log("fine", 1, timestamp=timestamp)
    assert stored(run, file).timestamps["r", "default"] == [1_800_000_000] * 3 + [12]


def test_running_an_init_cell_again_says_how_to_go_on_and_the_advice_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("METRANA_URL", raising=False)
    metrana.init("run", project_name="maze").log("loss", 1)
    with pytest.raises(metrana.MetranaRunAlreadyExistsError, match=r"still open.*resume_strategy") as caught:
        metrana.init("run", project_name="maze")
    exec(str(caught.value).partition("first call ")[2].rstrip(".").replace(" and ", "\n"))
    with metrana.init("run", project_name="maze") as again:
        assert again.get_last_step("loss") is None
