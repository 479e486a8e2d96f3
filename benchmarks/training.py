"""What logging every step costs: PPO on CartPole, and the vector wrapper on `wide`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

import metrana
from benchmarks import real_shapes
from benchmarks.cpu_share import cpu_share
from benchmarks.figures import Figure, print_table
from benchmarks.processes import WRITE_HEADINGS, call, write_rows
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
    rows = write_rows(setting, "`wide`", wide_through_the_wrapper)
    print_table("The vector wrapper, in microseconds of CPU time and bytes a point", WRITE_HEADINGS, rows)


def wide_through_the_wrapper(size: float) -> real_shapes.Prepared:
    """The reward and 19 entries of `info`, from a simulator that costs nothing and resets within the step."""
    import gymnasium

    from metrana.integrations.gymnasium import MetranaVectorWrapper

    data = real_shapes.Wide(real_shapes.wide_steps(size))
    episodes, keys = np.asarray(data.workload.episodes), real_shapes.WIDE_SERIES[1:]
    ends = np.diff(episodes, axis=0, append=episodes[-1:]) > 0

    class Simulator(gymnasium.vector.VectorEnv):
        num_envs = real_shapes.WIDE.environments

        def reset(self, **_: Any) -> Any:
            return None, {}

        def step(self, step: int) -> Any:
            rewards, *terms = data.values[step % len(data.values)]
            return None, rewards, ends[step], np.zeros_like(ends[step]), dict(zip(keys, terms, strict=True))

    def log(run: metrana.Run) -> None:
        options = {"steps_per_rl_step": real_shapes.WIDE.rollout_steps, "autoreset_mode": "SameStep", "strict": True}
        envs = MetranaVectorWrapper(Simulator(), run, info_keys=keys, **options)
        envs.reset()
        for step in range(data.workload.steps):
            envs.step(step)

    return data.points, log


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
