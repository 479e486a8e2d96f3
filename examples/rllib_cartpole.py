"""Train PPO on CartPole with RLlib, keep every step of every environment, and ask what happened.

Needs torch and the extras `rllib` and `plot`. Writes metrana.db and rllib_cartpole.png in the current folder.
"""

import argparse
import logging
import os
import time
import warnings
from datetime import datetime

from local_ray import keep_ray_local

keep_ray_local()  # before Ray is imported
os.environ.setdefault("OMP_NUM_THREADS", "1")  # a small network is faster on one thread

import matplotlib.pyplot as plt  # noqa: E402
import ray  # noqa: E402
from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402

import metrana.plot  # noqa: E402
from metrana.callbacks import MetranaCallback  # noqa: E402
from metrana.query import Episode, QueryClient, RLStepRange, SeriesOrderBy, SeriesQuery, SeriesSummary  # noqa: E402

CHART = "rllib_cartpole.png"


def train(run_name: str, seconds: float) -> None:
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(lr=3e-4, train_batch_size_per_learner=2048, minibatch_size=256, num_epochs=8, vf_loss_coeff=0.01)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .debugging(seed=0)
        # The one line that records. Plain `.callbacks(MetranaCallback)` would do; this also keeps the pole's angle.
        .callbacks(MetranaCallback.configure(run_name=run_name, metrics={"pole_angle": lambda env: env.state[2]}))
    )
    algorithm = config.build_algo()
    start = time.monotonic()
    while algorithm.iteration < 2 or time.monotonic() - start < seconds:
        sampled = algorithm.train()["env_runners"]
        print(
            f"\r{time.monotonic() - start:3.0f} s of {seconds:.0f}, iteration {algorithm.iteration}, "
            f"{sampled['num_env_steps_sampled_lifetime']:,.0f} steps, return {sampled['episode_return_mean']:5.1f}",
            end="",
            flush=True,
        )
    print()
    algorithm.stop()


def ask(run_name: str) -> None:
    with QueryClient() as client:
        print(f"\nHow far did {run_name} get?")
        print(client.get_rl_info(run_name))

        print("\nEach environment's last completed episode, worst first:")
        score = SeriesSummary("episode_reward", "avg").with_scale("EPISODE")
        environments = client.fetch_rl_envs(
            run_name,
            series_summaries=[score],
            order_by=SeriesOrderBy("episode_reward", "avg").with_scale("EPISODE").asc(),
            completed=True,
        )
        print(environments.to_string(index=False))

        worst, episode = environments.loc[0, ["environment_id", "current_episode"]]
        print(f"\nThe pole's angle through episode {episode} of {worst}, in 8 buckets:")
        angle = SeriesQuery("pole_angle").with_scale("ENVIRONMENT_STEP")
        buckets = client.fetch_rl_env_float_series_buckets(run_name, worst, angle, at=Episode(episode), buckets_count=8)
        print(buckets.round(3).to_string())

        print("\nThe return across environments, as training went on:")
        curve = client.aggregate_rl_env_series(
            run_name, score, RLStepRange(1, None), aggregations=["avg", "min", "max"], buckets_count=30
        )
        print(curve.round(1).to_string(max_rows=12))

    axes = metrana.plot.aggregate(curve)
    axes.set(title="PPO on CartPole: the mean return, and its range across 8 environments", ylabel="episode return")
    plt.savefig(CHART, dpi=150, bbox_inches="tight")
    print(f"\nThe learning curve is in {CHART}. To browse every step, run: metrana ui")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long to train (default: 60)")
    seconds = parser.parse_args().seconds

    # Ray's notes on its own future would bury the progress line.
    warnings.filterwarnings("ignore", module="ray|gymnasium")
    ray.init(num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)

    run_name = f"cartpole-{datetime.now():%Y%m%d-%H%M%S}"
    train(run_name, seconds)
    ask(run_name)
