"""One query sees one snapshot, however much is committed while it runs."""

import itertools
import math

import pandas as pd
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import AttrFilter, QueryClient, RLStepRange, SeriesQuery, SeriesSummary

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

REWARD = SeriesQuery("reward").with_scale("ENVIRONMENT_STEP")
TOTAL = SeriesSummary("reward", "sum").with_scale("ENVIRONMENT_STEP")
EVERYONE, ALWAYS = AttrFilter("round").exists(), RLStepRange(0, None)
QUERIES = {
    "table": lambda client: client.fetch_rl_envs("run", attributes=["round"], series_summaries=[TOTAL]),
    "buckets": lambda client: client.fetch_rl_env_float_series_buckets("run", EVERYONE, REWARD),
    "aggregate": lambda client: client.aggregate_rl_env_series("run", TOTAL, ALWAYS, group_by=["round"]),
    "episodes": lambda client: client.fetch_rl_episodes("run", series_summaries=[TOTAL]),
    "across episodes": lambda client: client.aggregate_rl_episodes("run", TOTAL),
    "points": lambda client: client.fetch_rl_env_points("run", REWARD),
    "chunks": lambda client: pd.concat(client.iter_rl_env_points("run", REWARD, chunk_points=50)),
    "non-finite": lambda client: client.find_non_finite("run", max_rows=100_000),
    "run-level": lambda client: client.fetch_float_series_buckets("run", "loss"),
    "comparison": lambda client: client.compare_runs({"a": "run", "b": "run"}, TOTAL, ALWAYS),
}


@pytest.fixture(scope="module")
def training(new_store):
    """A client, and a function that commits something new to every answer."""
    store, rounds = new_store(), itertools.count()
    with metrana.init("run", store=store) as run:

        def train():
            n = next(rounds)
            for name in ("first", f"env-{n % 5}"):
                run.log_env_attributes(name, {"round": n}, episode=0)
                run.log_rl_environment_step("reward", [n, math.nan], n, episode=n, env_id=name)
                run.log_rl_episode("score", n, n, episode=n, env_id=name)
            run.log("loss", n)
            run.flush()

        train()
        with QueryClient(store) as client:
            yield client, train


@pytest.mark.parametrize("name", QUERIES)
def test_commits_between_a_querys_statements_are_unseen(training, name):
    client, train = training

    def commit_after_each_read(_connection, _cursor, statement, *_):
        if "SELECT" in statement and "mt_" in statement:
            train()

    before = QUERIES[name](client)
    sa.event.listen(client.engine, "after_cursor_execute", commit_after_each_read)
    try:
        during = QUERIES[name](client)
    finally:
        sa.event.remove(client.engine, "after_cursor_execute", commit_after_each_read)
    pd.testing.assert_frame_equal(during, before)
    assert during.attrs == before.attrs
    assert not QUERIES[name](client).equals(before)
