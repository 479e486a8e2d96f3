"""What logging every step costs: PPO on CartPole."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import metrana
from benchmarks.cpu_share import cpu_share
from benchmarks.figures import Figure, print_table
from benchmarks.processes import call
from benchmarks.setting import Setting
from examples.local_ray import keep_ray_local

SECTION = "training"

_TURNS = 8  # of about 4,000 steps each, after one that warms up


def run(setting: Setting) -> None:
    rows, profiles = [], []
    for name, trainer in (("Stable-Baselines3", _sb3), ("RLlib", _rllib)):
        turns = max(round(_TURNS * setting.size), 1)
        shares = [call(_measure, trainer, setting.new_store(), turns) for _ in range(setting.repeats)]
        figures = [Figure([one[key] for one in shares]) for key in ("seconds", "percent", "threads")]
        rows.append([name, *figures])
        profiles += [[name, function, f"{percent:.2f}"] for function, percent in shares[0]["functions"]]
    headings = ["Framework", "CPU seconds", "Logging, %", "Of which in the background, %"]
    print_table("PPO on CartPole: the share of the process's CPU time", headings, rows)
    print_table("Where the training thread's part goes", ["Framework", "Function", "%"], profiles)


def _measure(trainer: Callable[[metrana.Run], Callable[[], object]], store: str, turns: int) -> dict[str, Any]:
    with metrana.init(store=store) as run:
        turn = trainer(run)
        turn()
        run.flush()
        share = cpu_share(lambda: ([turn() for _ in range(turns)], run.flush()))
    functions = Counter({name: 100 * seconds / share.process for name, seconds in share.functions.items()})
    threads = 100 * share.threads / share.process
    return {
        "seconds": share.process,
        "percent": share.percent,
        "threads": threads,
        "functions": functions.most_common(6),
    }


def _sb3(run: metrana.Run) -> Callable[[], object]:
    import torch
    from stable_baselines3 import PPO

    from metrana.callbacks.sb3 import MetranaSB3Callback

    torch.set_num_threads(1)
    model, callback = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu"), MetranaSB3Callback(run, strict=True)
    return lambda: model.learn(4096, callback=callback, reset_num_timesteps=False)


def _rllib(run: metrana.Run) -> Callable[[], object]:
    keep_ray_local()
    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    from metrana.callbacks import MetranaCallback

    torch.set_num_threads(1)
    ray.init(num_cpus=2, include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=4).training(train_batch_size=4000, num_epochs=4)
    return config.callbacks(MetranaCallback.configure(run=run, strict=True)).build_algo().train
