"""What `configure` accepts, and what survives pickling."""

import pickle

import pytest
from ray import cloudpickle

import metrana
from metrana.callbacks import MetranaCallback
from metrana.model.errors import MetranaValidationError
from metrana.rllib.driver import result_numbers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"run_nam": "a"}, "Did you mean 'run_name'"),
        ({"evaluation": True}, "no option 'evaluation'"),
        ({"run": "a"}, "run_name="),
        ({"rewind_to_rl_step": 3}, "Restoring a checkpoint"),
        ({"step_every": 0}, "step_every"),
        ({"metrics": {"speed": 3}}, "speed"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, message):
    with pytest.raises(MetranaValidationError, match=message):
        MetranaCallback.configure(**arguments)


def test_an_open_run_takes_no_arguments_of_init(sqlite_store):
    with metrana.init(store=sqlite_store) as run, pytest.raises(MetranaValidationError, match="cannot take tags"):
        MetranaCallback.configure(run=run, tags=["a"])


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_the_default_store_is_that_of_the_process_that_sent_the_class(tmp_path, monkeypatch, dumps):
    monkeypatch.chdir(tmp_path)
    sent = dumps(MetranaCallback)
    monkeypatch.chdir("/")

    received = pickle.loads(sent)

    assert issubclass(received, MetranaCallback)
    assert received.configure(step_every=2)._settings.init_arguments["store"].path == tmp_path / "metrana.db"


def test_no_password_shows():
    callback = MetranaCallback.configure(store="postgresql://me:hunter2@localhost/runs")

    assert "hunter2" not in f"{callback!r} {callback._settings!r} {callback._settings.init_arguments!r}"


def test_nan_is_kept_only_as_the_loss_of_an_update():
    nan = float("nan")
    learners = {
        "diverged": {"total_loss": nan, "num_trainable_parameters": nan, "num_module_steps_trained": 64},
        "idle": {"total_loss": nan, "num_module_steps_trained": 0},
    }

    assert list(result_numbers({"learners": learners, "config": {"lr": 1}}, evaluated=False)) == [
        "learners/diverged/total_loss",
        "learners/diverged/num_module_steps_trained",
        "learners/idle/num_module_steps_trained",
    ]
