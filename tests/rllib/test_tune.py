"""Trials under Tune."""

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from metrana.callbacks import MetranaCallback
from metrana.query import QueryClient
from tests.rllib.configs import IS_OLDEST_RAY, recording, tiny, trained
from tests.rllib.oracle import (
    Stored,
    assert_agrees,
    assert_never_doubles_back,
    assert_returns_are_sums,
    read_diaries,
    run_names,
)

pytestmark = [pytest.mark.training, pytest.mark.usefixtures("ray_session")]


def run_trials(trainable, config, folder, **arguments):
    return tune.run(trainable, name="sweep", config=config, storage_path=str(folder / "tune"), verbose=0, **arguments)


def test_concurrent_trials_are_runs_in_the_default_store_of_the_script(tmp_path, monkeypatch, ray_session):
    monkeypatch.chdir(tmp_path)
    diaries = [tmp_path / "first", tmp_path / "second"]
    for diary in diaries:
        diary.mkdir()
    config = tiny(MetranaCallback, old_stack=IS_OLDEST_RAY).to_dict()
    config["env_config"] = {"diary": tune.grid_search([str(diary) for diary in diaries])}
    trials = run_trials("PPO", config, tmp_path, stop={"training_iteration": 3}).trials

    store = tmp_path / "metrana.db"
    assert list(tmp_path.rglob("*.db")) == [store]
    assert run_names(store) == sorted(map(str, trials))
    with QueryClient(store) as client:
        assert client.list_experiments() == ["sweep"]
    for trial in trials:
        stored, diary = Stored(store, str(trial)), trial.config["env_config"]["diary"]
        assert stored.attributes["config/env_config/diary"] == diary
        assert_agrees(stored, read_diaries(diary, old_stack=IS_OLDEST_RAY))
        assert stored.status == "finished"


def test_function_trainables_with_one_trial_name_get_a_run_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def trainable(parameters):
        trained(tiny(MetranaCallback.configure(step_every=1)), parameters["iterations"])

    config = {"iterations": tune.grid_search([1, 2])}
    trials = run_trials(trainable, config, tmp_path, trial_name_creator=lambda trial: "same").trials

    store = tmp_path / "metrana.db"
    runs = {Stored(store, name).attributes["tune/trial_id"]: Stored(store, name) for name in run_names(store)}
    assert "same" in run_names(store)
    assert [len(runs[trial.trial_id].steps_per_rl_step()) for trial in trials] == [1, 2]


def test_a_trial_that_takes_anothers_checkpoint_stays_its_own_run(store, tmp_path):
    # The trial of long episodes scores higher, so the other takes its checkpoint and its config.
    config = tiny(recording(store, run_name="pbt")).to_dict()
    config["env_config"] = {"length": tune.grid_search([3, 9])}
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        metric="env_runners/episode_len_mean",
        mode="max",
        perturbation_interval=2,
        quantile_fraction=0.5,
        hyperparam_mutations={"lr": [1e-4, 1e-3]},
        synch=True,
    )
    weak, strong = run_trials("PPO", config, tmp_path, scheduler=scheduler, stop={"training_iteration": 4}).trials

    assert run_names(store) == [f"pbt-{weak}", f"pbt-{strong}"]
    for trial, lengths in ((weak, [3, 3, 9, 9]), (strong, [9, 9, 9, 9])):
        stored = Stored(store, f"pbt-{trial}")
        by_rl_step = stored.points("episode_length", "EPISODE").groupby("rl_step")["value"]
        assert by_rl_step.min().tolist() == by_rl_step.max().tolist() == lengths
        assert stored.attributes["config/lr"] == trial.config["lr"]
        assert_never_doubles_back(stored)
        assert_returns_are_sums(stored)
