"""Real trainings, with and without the command."""

import pytest

from tests.launcher.launching import SCRIPTS, launch, run_alone
from tests.support import language_model

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("ppo"), SCRIPTS / "ppo.py")


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("trainers"), SCRIPTS / "trainers.py", "--track")


def test_a_plain_loop_learns_the_same_weights(ppo, tmp_path):
    assert ppo.report == run_alone(tmp_path, SCRIPTS / "ppo.py").report
    assert "MetranaWarning" not in ppo.err


def test_each_learner_has_a_run(ppo):
    first, second, *others, _ = ppo.runs
    assert (first, second) == ("seed0", "seed1")
    assert [ppo.returns(run)["env-0"] for run in others] == [ppo.report["scores"][:3], ppo.report["scores"][3:]]
    assert ppo.client.list_run_attributes("seed1")["config/seed"] == 1
    assert list(ppo.returns("seed1")) == ["env-0", "env-1", "env-2", "env-3"]
    assert len(ppo.returns("seed1", True)["eval-0"]) == 24
    assert len(list(ppo.folder.glob("runs/*/events.out.*"))) == 2


def test_updates_show_which_environment_trains(ppo):
    assert ppo.returns(ppo.runs[-1])["env1-0"] == ppo.report["late"][2:]
    assert ppo.returns(ppo.runs[-1], True)["eval-0"] == ppo.report["late"][:2]


def test_an_rl_step_is_an_iteration_and_dates_the_scripts_numbers(ppo):
    assert list(ppo.series("seed1", "total_env_steps")) == list(range(1, 25))
    assert list(ppo.series("seed1", "charts/learning_rate")) == list(range(128, 25 * 128, 128))
    for run, check, rl_step in [("seed1", "unstable_updates", 14), ("seed0", "non_finite", 7)]:
        findings = ppo.client.diagnose(run).findings.set_index("check")
        assert findings.loc[check, "from_rl_step"] == rl_step
    assert "charts/learning_rate rose from 0.003" in ppo.err


def test_trainers_learn_the_same_weights(trainers, tmp_path):
    assert trainers.report == run_alone(tmp_path, SCRIPTS / "trainers.py").report


def test_each_sb3_model_is_recorded_once_in_a_run_of_its_own(trainers):
    (first, second, _), scores = trainers.runs, trainers.report["scores"]
    evaluated = scores["first"].pop("eval")
    assert trainers.returns(first) == scores["first"]
    assert [one for each in trainers.returns(first, True).values() for one in each] == evaluated
    assert trainers.returns(second) == {"env-0": scores["second"]}
    assert list(trainers.series(first, "train/value_loss")) == [1, 2, 3, 4]
    assert trainers.err.count(f"recording Stable-Baselines3's PPO to the run {first!r}") == 1


def test_evaluation_holds_the_episodes_that_sb3_counts(trainers):
    stored = trainers.returns(trainers.runs[1], True)
    assert sorted(one for each in stored.values() for one in each) == trainers.report["scores"]["counted"]


def test_an_rsl_rl_runner_is_recorded_in_the_run_that_it_opens(trainers):
    by_env = zip(*trainers.report["scores"]["walk"], strict=True)
    assert trainers.returns("walk") == {f"env-{slot}": list(scores) for slot, scores in enumerate(by_env)}
    assert list(trainers.series("walk", "Loss/value")) == [0, 1, 2]
    assert trainers.client.list_run_attributes("walk")["sys/status"] == "finished"


def test_trl_is_recorded_in_the_run_that_it_opens(tmp_path, monkeypatch):
    if not language_model.FOLDER.exists():
        language_model.tokenizer()  # which says how to get it
    monkeypatch.setenv("WANDB_PROJECT", "default")
    done = launch(tmp_path, SCRIPTS / "grpo.py", language_model.FOLDER)
    assert sorted(done.report) == sorted(one for each in done.returns("sums").values() for one in each)
    assert done.runs == ["sums"]
    losses = done.client.fetch_float_series("sums", "train/loss")
    assert (losses.shape[1], [step for _, step in losses.index]) == (1, [1, 2, 3])
