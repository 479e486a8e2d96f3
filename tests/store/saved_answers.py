"""A history that each release wrote, and the questions whose answers it saved. Both use only the calls of 0.1."""

import json
import warnings

import numpy as np

import metrana
from tests.query import episode_worlds
from tests.query.histories import ATTRIBUTES

ENVIRONMENTS = [f"env-{slot}" for slot in range(6)]
RANDOM_RUNS = ["apart", "apart.rewound-1", "shared", "shared.rewound-1"]
REWARD, RETURN = "reward(scale=ENV_STEP)", "episode_reward(scale=EPISODE)"


def write_history(store):
    """Two seeds with episodes of many lengths, changing attributes, two agents, evaluation, a NaN and a rewind.

    Then random runs, with every kind of attribute and with replaced results.
    """
    for seed in range(2):
        rng = np.random.default_rng(seed)
        with metrana.init(f"seed-{seed}", store=store, experiment_name="ppo", config={"seed": seed}) as run:
            episodes = np.zeros(len(ENVIRONMENTS), dtype=np.int64)
            for step in range(120):
                place = {"rl_step": step // 8, "episode": episodes, "env_id": ENVIRONMENTS}
                rewards = rng.integers(-8, 8, len(episodes)) / 4
                rewards[0] = np.nan if step == 50 else rewards[0]
                run.log_rl_environment_step("reward", rewards, **place)
                run.log_rl_environment_step("speed", rewards * 2, labels={"agent": "red"}, **place)
                for slot in np.flatnonzero(rng.random(len(episodes)) < [0.02, 0.1, 0.2, 0.5, 1, 1]).tolist():
                    name, episode = ENVIRONMENTS[slot], int(episodes[slot])
                    if step % 5:
                        run.log_rl_episode("episode_reward", step / 2, step // 8, episode=episode, env_id=name)
                    drawn = {"mass": int(rng.integers(3)) + 0.5, "map": ["maze", "field", None][step % 3]}
                    run.log_env_attributes(name, drawn, episode + 1)
                    episodes[slot] += 1
                run.log("total_env_steps", (step + 1) * len(episodes), step=step // 8)
            run.log_rl_episode("episode_reward", 3.0, 5, evaluation=True, env_id="eval-0")
    metrana.init("seed-1", store=store, rewind_to_rl_step=11).close()
    episode_worlds.write_runs(store, seed=0)


def answers(store):
    """Many reads, as JSON."""
    from metrana.query import Episode, EpisodeRange, QueryClient, RLStep, RLStepRange

    found = {}
    with QueryClient(store) as client, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        table = {"attributes": ["mass", "map"], "series_summaries": [f"{REWARD}:sum", f"{RETURN}:max"]}
        for run in ("seed-0", "seed-1", "seed-1.rewound-1"):
            frames = [
                *(
                    client.fetch_rl_envs(run, at=at, **table)
                    for at in (None, Episode(3), RLStep(12), RLStepRange(2, 13))
                ),
                client.fetch_rl_episodes(run, **table),
                client.fetch_rl_episodes(run, max_episodes=7, skip=9),
                client.fetch_rl_episodes(run, x_range=RLStepRange(3, 12), completed=True, filter="attr(mass) > 1"),
                client.fetch_rl_episodes(run, order_by=f"{RETURN}:max DESC", max_episodes=5, **table),
                client.fetch_rl_env_points(run, REWARD).drop(columns="timestamp"),
                client.aggregate_rl_env_series(run, f"{REWARD}:sum", RLStepRange(), aggregations="sum", group_by="map"),
                client.aggregate_rl_env_series(
                    run, f"{REWARD}:max", EpisodeRange(), aggregations="max", buckets_count=7
                ),
                client.aggregate_rl_episodes(run, f"{RETURN}:max", RLStepRange(), aggregations="sum", group_by="mass"),
                client.fetch_float_series(run, "total_env_steps"),
            ]
            found[run] = [frame.reset_index().to_dict("list") for frame in frames]
        for run in RANDOM_RUNS:
            frames = [
                client.fetch_rl_episodes(run, attributes=list(ATTRIBUTES)),
                client.fetch_rl_episodes(run, x_range=RLStepRange(3, 12), completed=True),
                client.fetch_rl_envs(run, at=RLStep(9), attributes=list(ATTRIBUTES)),
            ]
            found[run] = [frame.reset_index().to_dict("list") for frame in frames]
    return json.loads(
        json.dumps(
            found, default=lambda value: sorted(value) if isinstance(value, set | frozenset) else str(value)
        ).replace("NaN", '"NaN"')
    )
