"""Small runs with known faults. `runs.py STORE` logs the walker, with either release."""

import sys

import numpy as np

import metrana

IDS = [f"env-{slot}" for slot in range(48)]
STEPS = 40
DIP = range(28, 32)
TERRAINS = np.array(["flat", "rough", "stairs"])


def walker(store, name="walker"):
    """In the dip, low friction on stairs costs 30 in the term `slip`, and half the episode's length."""
    random = np.random.default_rng(0)
    with metrana.init(name, store=store) as run:
        for step in range(STEPS):
            friction, terrain = random.random(len(IDS)), random.choice(TERRAINS, len(IDS))
            guilty = (friction < 0.5) & (terrain == "stairs") & (step in DIP)
            slip, speed = random.normal(size=len(IDS)) - 30 * guilty, 50 + step / 2 + 2 * random.normal(size=len(IDS))
            for slot, env_id in enumerate(IDS):
                drawn = {"friction": friction[slot], "terrain": terrain[slot], "mass": random.random()}
                odd = {"constant": 1, "uuid": f"{step}-{slot}", "clock": step * 100 + slot, "episode": step}
                sometimes = {"sometimes": [None, 1.5, "text", np.nan, True, {"a", "b"}][random.integers(6)]}
                run.log_env_attributes(env_id, drawn | odd | sometimes, episode=step)
            results = {"episode_reward": slip + speed, "terms/slip": slip, "terms/speed": speed}
            results["episode_length"] = random.integers(90, 110, len(IDS)) // (1 + guilty)
            if step == DIP[1]:
                results["episode_reward"][5] = np.nan
            for metric, values in results.items():
                run.log_rl_episode(metric, values, rl_step=step, episode=step, env_id=IDS)
            run.log({"loss": 1 + random.normal() / 20 + 3 * (step in DIP), "entropy": random.normal()}, step=step)


def returns(run, shift, *, steps=range(STEPS), seed=0, ids=IDS, **options):
    """Returns of about 10, plus `shift(step)`: a number, or one for each environment."""
    for step in steps:
        values = 10 + np.random.default_rng([seed, step]).normal(size=len(ids)) + shift(step)
        run.log_rl_episode("episode_reward", values, rl_step=step, episode=step, env_id=ids, **options)


if __name__ == "__main__":
    walker(sys.argv[1])
