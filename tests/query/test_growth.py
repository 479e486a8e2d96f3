"""No query is quadratic. The measure is SQLite's count of instructions, which does not depend on the machine."""

import numpy as np
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import Episode, EpisodeRange, QueryClient, RLStep, RLStepRange, TotalStepRange

MEAN = "reward(scale=ENVIRONMENT_STEP):avg"
RETURN = "return(scale=EPISODE):sum"
TESTED = {"filter": f"{MEAN} > 0 AND {RETURN} > 0 AND attr(level) >= 0"}
SORTED = {**TESTED, "order_by": [f"{MEAN} DESC", "attr(level) ASC"], "series_summaries": [MEAN]}
CALLS = {
    **{
        f"table at {at}": lambda client, run, at=at: client.fetch_rl_envs(run, at=at, **SORTED)
        for at in (Episode(1), RLStep(3), EpisodeRange(1), RLStepRange(1))
    },
    "one summary at an RL step": lambda client, run: client.fetch_rl_envs(run, at=RLStep(3), order_by=f"{MEAN} ASC"),
    "completed": lambda client, run: client.fetch_rl_envs(run, at=RLStep(3), completed=True, **SORTED),
    "episodes": lambda client, run: client.fetch_rl_episodes(run, x_range=RLStepRange(1), completed=True, **SORTED),
    "a page of episodes": lambda client, run: client.fetch_rl_episodes(run, max_episodes=5, **SORTED),
    **{
        f"{name} over {x}": lambda client, run, name=name, x=x: getattr(client, name)(run, MEAN, x, **TESTED)
        for name in ("aggregate_rl_env_series", "aggregate_rl_episodes")
        for x in (EpisodeRange(), RLStepRange(), TotalStepRange())
    },
    "points": lambda client, run: client.fetch_rl_env_points(run, "reward(scale=ENVIRONMENT_STEP)"),
}
SIZES = {"small": (30, 32), "wide": (120, 32), "long": (30, 128)}  # environments, RL steps


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    store = tmp_path_factory.mktemp("growth") / "metrana.db"
    for name, (environments, rl_steps) in SIZES.items():
        ids = [f"env-{slot}" for slot in range(environments)]
        with metrana.init(name, store=store) as run:
            for step in range(rl_steps):
                run.log_rl_environment_step("reward", np.ones((len(ids), 2)), step, episode=step // 2, env_id=ids)
                run.log("total_env_steps", step * 10, step=step)
                if step % 2:
                    run.log_rl_episode("return", np.ones(len(ids)), step, env_id=ids)
                    for env_id in ids:
                        run.log_env_attributes(env_id, {"level": step}, episode=step // 2)
    with QueryClient(store) as client:
        yield client


def instructions(client, call, run):
    ticks = []

    def count(connection, *_):
        connection.set_progress_handler(lambda: ticks.append(1), 100)

    sa.event.listen(client.engine, "checkout", count)
    assert len(call(client, run)) > 0
    sa.event.remove(client.engine, "checkout", count)
    return len(ticks)


@pytest.mark.parametrize("name", CALLS)
def test_four_times_the_data_is_about_four_times_the_work_at_most(client, name):
    small, wide, long = (instructions(client, CALLS[name], run) for run in SIZES)
    assert max(wide, long) < 4.6 * small
