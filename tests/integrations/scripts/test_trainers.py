"""Real trainers' own loggers, with our layers where they expect `wandb`."""

import sys

import pytest

from metrana.integrations import wandb
from metrana.query import QueryClient
from tests.integrations.scripts.reading import attributes, curves
from tests.integrations.scripts.test_tensorboard import shown_by_tensorboard
from tests.support import language_model

pytestmark = [pytest.mark.training, pytest.mark.filterwarnings("error:Could not record")]


@pytest.fixture
def _as_wandb(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(wandb.__name__)]:
        monkeypatch.setitem(sys.modules, name.removeprefix("metrana.integrations."), sys.modules[name])


def roles_of(run, **scope):
    from metrana.diagnose.signals import assign

    return {role: set(names) for role, names in assign(curves(run, **scope), {}).items()}


def test_stable_baselines3():
    from stable_baselines3 import PPO

    from metrana.integrations.wandb.integration.sb3 import WandbCallback

    with wandb.init(name="a", sync_tensorboard=True, config={"gamma": "mine"}) as run:
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, seed=0, tensorboard_log=f"runs/{run.id}")
        with pytest.warns(UserWarning, match="nothing was kept"):
            model.learn(256, callback=WandbCallback(gradient_save_freq=2, model_save_path="models"))
        model.logger.close()
    shown = shown_by_tensorboard(f"runs/{run.id}/PPO_1")
    assert curves("a") == {tag: pytest.approx(curve) for tag, curve in shown.items()}
    assert attributes("a", "config/").items() >= {"algo": "PPO", "n_steps": 64, "gamma": "mine"}.items()
    assert QueryClient().fetch_histograms("a", "gradients/action_net.weight").index.tolist() == [64, 128, 192, 256]
    assert {"return", "kl", "entropy", "value_loss"} <= set(roles_of("a"))
    assert PPO.load("models/model.zip").n_steps == 64


def test_rsl_rl(monkeypatch):
    from rsl_rl.runners import OnPolicyRunner
    from rsl_rl.utils import wandb_log_writer

    from examples.rsl_rl_balance import Balance, runner_settings

    monkeypatch.setattr(wandb_log_writer, "wandb", wandb)
    settings = {**runner_settings(), "logger": {"class_name": "WandbLogWriter", "project_name": "default"}}
    runner = OnPolicyRunner(Balance(), settings, log_dir="logs/a")
    # Its writer gives every value to both libraries, and under `metrana run` both come to the run.
    wandb.tensorboard.patch()
    try:
        with pytest.warns(UserWarning, match="nothing was kept"):
            runner.learn(3)
    finally:
        wandb.tensorboard.unpatch()
    runner.logger.writer.close()
    assert curves("a") == {tag: pytest.approx(curve) for tag, curve in shown_by_tensorboard("logs/a").items()}
    assert attributes("a", "config/")["train_cfg/num_steps_per_env"] == 24
    assert {"return", "entropy", "learning_rate", "value_loss", "action_std"} <= set(roles_of("a"))


@pytest.mark.usefixtures("_as_wandb")
def test_torchrl():
    import torch
    from torchrl.record.loggers import WandbLogger

    logger = WandbLogger("a", log_env_packages=False)
    logger.log_hparams({"lr": 0.1})
    for frames in (1000, 2000):
        logger.log_metrics({"train/reward": torch.tensor(frames / 10), "eval/reward": 1.0}, step=frames)
        logger.log_scalar("train/kl_approx", 0.5, step=frames)
        logger.log_histogram("train/advantage", torch.arange(10.0), step=frames)
        logger.log_str("train/sample", f"at {frames}", step=frames)
    logger.experiment.finish()
    stored, client = curves("a"), QueryClient()
    assert (stored["train/reward"], stored["train/kl_approx"]) == ({1000: 100, 2000: 200}, {1000: 0.5, 2000: 0.5})
    assert client.fetch_histograms("a", "train/advantage", buckets_count=2000)["count"].to_dict() == {
        1000: 10,
        2000: 10,
    }
    assert client.fetch_episode("a", "media", 1000).texts == {"train/sample": "at 1000"}
    assert (roles_of("a")["return"], attributes("a", "config/")) == ({"train/reward"}, {"lr": 0.1})


def test_transformers_and_trl(request, monkeypatch):
    from datasets import Dataset
    from trl import GRPOTrainer
    from trl.extras import profiling
    from trl.trainer import grpo_trainer

    request.getfixturevalue("_as_wandb")
    for module in (grpo_trainer, profiling):
        monkeypatch.setattr(module, "wandb", wandb, raising=False)
    trainer = GRPOTrainer(
        language_model.model(**language_model.TINY),
        lambda completions, **_: [float(len(one)) for one in completions],
        language_model.settings("out", report_to="wandb", run_name="a", logging_steps=1, log_completions=True),
        train_dataset=Dataset.from_dict({"prompt": ["1 + 1 =", "2 + 2 ="] * 3}),
        processing_class=language_model.tokenizer(),
    )
    trainer.train()
    wandb.finish()
    scope, history = {"project_name": "huggingface"}, trainer.state.log_history
    assert curves("a", **scope)["train/reward"] == {row["step"]: row["reward"] for row in history if "reward" in row}
    assert attributes("a", "summary/", **scope)["train_loss"] == history[-1]["train_loss"]
    assert attributes("a", "config/", **scope)["num_generations"] == 2
    assert "2 + 2 =" in "".join(
        QueryClient(**scope).fetch_episode("a", "media", k).texts["completions"] for k in (1, 2, 3)
    )
    assert {"return", "entropy", "gradient_norm", "equal_groups"} <= set(roles_of("a", **scope))
