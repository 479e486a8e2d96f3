"""`WandbCallback`, which Stable-Baselines3 scripts pass to `learn`. Their metrics come by `sync_tensorboard`."""

import os

from stable_baselines3.common.callbacks import BaseCallback

from ... import wandb


class WandbCallback(BaseCallback):
    """Puts the model's settings in the config, logs its gradients, and saves it to `model_save_path`."""

    def __init__(
        self,
        verbose: int = 0,
        model_save_path: str | None = None,
        model_save_freq: int = 0,
        gradient_save_freq: int = 0,
        log: str | None = "all",
    ) -> None:
        super().__init__(verbose)
        if wandb.run is None:
            raise wandb.Error("You must call wandb.init() before WandbCallback()")
        self._run, self.log, self.gradient_save_freq = wandb.run, log, gradient_save_freq
        self.model_save_path, self.model_save_freq = model_save_path, model_save_freq

    def _init_callback(self) -> None:
        # The rest is state, such as buffers and counters, by which the seeds of one setting would seem to differ.
        settings = {
            name: value
            for name, value in vars(self.model).items()
            if isinstance(value, int | float | str) and not name.startswith("_")
            if name not in ("start_time", "num_timesteps", "tensorboard_log")
        }
        self._run.config.setdefaults({"algo": type(self.model).__name__, **settings})
        if self.gradient_save_freq > 0:
            self._run.watch(self.model.policy, log=self.log, log_freq=self.gradient_save_freq)

    def _on_step(self) -> bool:
        if self.model_save_freq > 0 and self.n_calls % self.model_save_freq == 0:
            self.save_model()
        return True

    def _on_training_end(self) -> None:
        self.save_model()

    def save_model(self) -> None:
        if self.model_save_path is not None:
            os.makedirs(self.model_save_path, exist_ok=True)
            self.model.save(path := os.path.join(self.model_save_path, "model.zip"))
            self._run.save(path)
