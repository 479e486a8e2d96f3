"""PPO on CartPole with every step logged, against no logging. The two take turns, so that drift hits both."""

from collections.abc import Callable

import metrana
from benchmarks.figures import Figure, print_table, seconds
from benchmarks.setting import Setting
from examples.local_ray import keep_ray_local

_Turn = Callable[[], object]


def run(setting: Setting) -> None:
    rows = ([name, *_compare(make, setting)] for name, make in (("Stable-Baselines3", _sb3), ("RLlib", _rllib)))
    headings = ["Framework", "No logging, seconds", "Logging, seconds", "Slowdown of each pair, %"]
    print_table("Training overhead", headings, rows)


def _compare(make: Callable[[metrana.Run | None], _Turn], setting: Setting) -> list[Figure]:
    samples: list[list[float]] = [[], []]
    with metrana.init(store=setting.new_store()) as logged_run:
        plain_turn, logged_turn = make(None), make(logged_run)
        turns: list[_Turn] = [plain_turn, lambda: (logged_turn(), logged_run.flush())]
        for pair in range(4 * setting.repeats + 1):
            for side in (0, 1) if pair % 2 else (1, 0):
                samples[side].append(seconds(turns[side]))
    plain, logged = (times[1:] for times in samples)  # the first pair warms up
    return [Figure(plain), Figure(logged), Figure([100 * (b / a - 1) for a, b in zip(plain, logged, strict=True)])]


def _sb3(run: metrana.Run | None) -> _Turn:
    import torch
    from stable_baselines3 import PPO

    from metrana.callbacks.sb3 import MetranaSB3Callback

    torch.set_num_threads(1)
    model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    callback = None if run is None else MetranaSB3Callback(run)
    return lambda: model.learn(4096, callback=callback, reset_num_timesteps=False)


def _rllib(run: metrana.Run | None) -> _Turn:
    keep_ray_local()
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig

    from metrana.callbacks import MetranaCallback

    ray.init(num_cpus=2, include_dashboard=False, ignore_reinit_error=True, logging_level="ERROR")
    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=4).training(train_batch_size=4000, num_epochs=4)
    if run is not None:
        config.callbacks(MetranaCallback.configure(run=run))
    return config.build_algo().train
