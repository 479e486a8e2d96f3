"""Checkpoints that the first release wrote. first_release/make.py made the sample."""

import pickle
import shutil
from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import metrana
from metrana.callbacks import MetranaCallback
from metrana.recording import Recorder
from metrana.store.location import StoreLocation
from tests.rllib.oracle import Stored, assert_never_doubles_back, assert_returns_are_sums, run_names


@pytest.fixture
def sample(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "first_release" / "checkpoint.zip", tmp_path)
    return tmp_path


@pytest.mark.training
def test_training_goes_on_in_the_run_of_the_checkpoint(sample, ray_session):
    store = sample / "metrana.db"
    before = Stored(store, "old").steps()
    algorithm = Algorithm.from_checkpoint(str(sample / "checkpoint"))
    arguments = algorithm.config.callbacks_class._settings.init_arguments
    assert arguments["store"].path == Path("/tmp/metrana-sample/metrana.db")
    arguments["store"] = StoreLocation.of(store)  # where that store is now
    algorithm.train()
    algorithm.stop()

    stored = Stored(store, "old")
    assert run_names(store) == ["old", "opened"]
    assert stored.steps_per_rl_step() == {1: 64, 2: 64, 3: 64}
    assert stored.steps().items() > before.items()
    assert len(stored.steps("angle")) == 192
    assert_never_doubles_back(stored)
    assert_returns_are_sums(stored)


def test_phantoms_callback_with_an_open_run_loads(sample):
    callback = pickle.loads((sample / "phantom_callback.pkl").read_bytes())
    settings = pickle.loads(pickle.dumps(callback._settings))

    assert issubclass(callback, MetranaCallback)
    assert (settings.run.name, settings.options.info_keys, settings.options.record) == ("opened", {"fee": None}, ())
    assert settings.options.env_attributes(None, {}) == {"env_type": None, "agent_type": {}}
    assert [metric.name for metric in Recorder(metrana.init(disabled=True), settings.options).metrics] == ["angle"]
