"""Random rollouts, and what a loop over their entries makes of them."""

import numpy as np

from metrana.query import QueryClient


def random_steps(rng, length=40, width=3, ending=0.15):
    shape = (length, width)
    return {
        "rewards": rng.normal(size=shape).astype(np.float32),
        "terminated": rng.random(shape) < ending * 0.7,
        "truncated": rng.random(shape) < ending * 0.3,
        "series": {"value": rng.normal(size=shape)},
        "terms": {"pace": rng.normal(size=shape).astype(np.float32), "hits": rng.integers(0, 3, shape)},
        "traces": {
            "observation": rng.normal(size=(*shape, 2, 2)).astype(np.float16),
            "action": rng.integers(-100, 100, shape).astype(np.int8),
            "legal": rng.random((*shape, 3)) < 0.5,
        },
        "attributes": {"friction": rng.random(shape), "ground": rng.choice(["ice", "sand"], shape)},
    }


def each_array(steps, change):
    return {
        name: each_array(value, change) if isinstance(value, dict) else change(value) for name, value in steps.items()
    }


def cut(steps, start, end=None):
    return each_array(steps, lambda array: array[start:end])


def episodes_of(steps, autoreset="SameStep"):
    """The rows of each (column, episode), and whether it ended."""
    episodes = {}
    done, valid = steps["terminated"] | steps["truncated"], steps.get("valid")
    for column in range(done.shape[1]):
        number, restarting = 0, False
        for row in range(len(done)):
            if valid is not None and not valid[row, column]:
                continue
            if restarting:
                restarting = False
                continue
            rows, _ = episodes.get((column, number), ([], False))
            episodes[column, number] = [*rows, row], bool(done[row, column])
            if done[row, column]:
                number, restarting = number + 1, autoreset == "NextStep"
    return episodes


def added(values):
    total = 0.0
    for value in values.tolist():
        total += value
    return total


def same_bits(found, expected):
    return (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def fetch(store, environment="env-0", episode=0, run="run", **options):
    with QueryClient(store) as client:
        return client.fetch_episode(run, environment, episode, **options)


def listed(store, condition, run="run"):
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes(run, filter=condition)
    return set(zip(frame["environment_id"], frame["episode"], strict=True))


def total_steps(store, run="run"):
    with QueryClient(store) as client:
        frame = client.fetch_float_series(run, "total_env_steps")
    return frame.droplevel("run").ffill().sum(axis=1).to_dict()
