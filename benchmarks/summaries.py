"""What summaries add to a run's bytes and logging time: on `wide` with 235 observation components, and on CartPole."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import metrana
from benchmarks import processes, product
from benchmarks.figures import Figure, digits, print_table, ratio
from benchmarks.rollouts import ENVIRONMENTS, ROLLOUT_STEPS, Buffers
from benchmarks.setting import Setting

SECTION = "summaries"

_OBSERVED, _ACTED = 235, 12  # components, as a quadruped on rough terrain has
_ROLLOUTS = 100  # by when most environments have ended two episodes
_SERIES_SHARE = 0.2  # of those, where each takes 18 MB
_CARTPOLE_STEPS = 200_000


def wide(store: str, size: float, *, summarised: bool, as_series: bool) -> float:
    """The 20 values besides the reward are stored at every step, or are terms, whose steps few episodes keep."""
    rng, shape = np.random.default_rng(0), (ROLLOUT_STEPS, ENVIRONMENTS)
    widths = {"observation": _OBSERVED, "action": _ACTED}
    seen = {name: rng.standard_normal((*shape, width), np.float32) for name, width in widths.items()}
    given: dict[str, Any] = {"summaries": seen, "action_bounds": (-1, 1)} if summarised else {}
    rollouts, run = Buffers().take(max(round(_ROLLOUTS * size), 2)), metrana.init(product.RUN, store=store)

    def log() -> None:
        for rl_step, rewards, values, done in rollouts:
            others = {"series" if as_series else "terms": values}
            run.log_rollout(rewards, done, rl_step=rl_step, time_axis=0, **others, **given)
        run.close()

    return processes.cpu_seconds(log)


def wide_series(store: str, size: float, summarised: bool) -> float:
    return wide(store, size * _SERIES_SHARE, summarised=summarised, as_series=True)


def wide_terms(store: str, size: float, summarised: bool) -> float:
    return wide(store, size, summarised=summarised, as_series=False)


def cartpole(store: str, size: float, summarised: bool) -> float:
    """Random actions, so episodes of 22 steps. The environment's own time is taken off."""
    import gymnasium

    from metrana.integrations.gymnasium import MetranaWrapper

    actions = np.random.default_rng(0).integers(2, size=round(_CARTPOLE_STEPS * size)).tolist()

    def play(env: gymnasium.Env) -> None:
        env.reset(seed=0)
        for action in actions:
            if True in env.step(action)[2:4]:
                env.reset()

    run = metrana.init(product.RUN, store=store)
    plain, logged = gymnasium.make("CartPole-v1"), gymnasium.make("CartPole-v1")
    wrapped = MetranaWrapper(logged, run, steps_per_rl_step=2048, summaries=summarised)
    return processes.cpu_seconds(lambda: (play(wrapped), run.close())) - processes.cpu_seconds(lambda: play(plain))


def _share_with_summaries(store: str) -> float:
    from metrana.query import QueryClient

    with QueryClient(store) as client:
        counts = [
            len(client.fetch_rl_env_points(product.RUN, f"{name}(scale=EPISODE)"))
            for name in ("observation[0]/min", "episode_length")
        ]
    return counts[0] / counts[1]


def _rows(setting: Setting) -> Iterator[list[object]]:
    shapes = {"`wide`, 21 series": wide_series, "`wide`, a reward and 20 terms": wide_terms, "CartPole": cartpole}
    for name, function in shapes.items():
        seconds: list[list[float]] = [[], []]
        for _ in range(setting.repeats):
            stores = [setting.new_store("SQLite") for _ in seconds]
            for summarised, store in enumerate(stores):
                seconds[summarised].append(processes.call(function, store, setting.size, bool(summarised)))
        without, with_them = map(Figure, seconds)
        plain, summarised = (Figure([product.stored_bytes(store) / 1e6]) for store in stores)
        share = f"{digits(100 * _share_with_summaries(stores[1]))}%"
        yield [name, without, ratio(with_them, without), plain, ratio(summarised, plain), share]


def run(setting: Setting) -> None:
    headings = ["Run", "CPU seconds without", "With / without", "MB without", "With / without", "Episodes summarised"]
    print_table("Summaries of observations and actions, on SQLite", headings, _rows(setting))
