"""Answers that come from roll-ups agree with the naive model."""

import pytest
import sqlalchemy as sa

from metrana.query import QueryClient
from metrana.store import tables
from metrana.store.segments import rollups
from tests.query.agreement import Interview
from tests.query.conftest import SEEDS, THOROUGHNESS
from tests.query.histories import History
from tests.query.naive import aggregates
from tests.query.naive import tables as naive_tables
from tests.query.naive.data import STEP
from tests.query.naive.selectors import Range, Selector
from tests.query.test_random_environments import same_aggregate, same_table

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")


@pytest.fixture(scope="module", params=SEEDS, ids="seed{}".format)
def rolled_up(request, new_store):
    """A client, and a maker of interviews about a run in which all blocks but the smallest are rolled up."""
    store = new_store()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollups, "MIN_SEGMENTS", 4)
        patch.setattr(rollups, "MIN_SEGMENTS_PER_EPISODE", 0)
        history = History(store, "run", request.param, 3).long_episodes(20, size=17).ragged(6).long_episodes(8)
        run = history.short_episodes(1, 5).ragged(3).rewind().long_episodes(20, size=17).close()
    with QueryClient(store) as client:
        yield client, lambda count: Interview(request.param, [run], count * THOROUGHNESS)


def summary(ask):
    metric = ask.choice(["reward", "reward", "offset", "wild", "team"])
    return Selector(metric, STEP, function=ask.choice(["min", "max", "sum", "avg", "count"]))


def around_block_edges(ask):
    low = ask.choice([0, 0, 1, 15, 16, 17])
    return Range("rl_step", low, ask.choice([None, *(end + nudge for end in (31, 47) for nudge in (-1, 0, 1))]))


def test_the_run_has_rollups_beside_strided_segments(rolled_up):
    rollup, zone = tables.rollups.c, tables.zones.c
    kinds = [
        rollup.last_rl_step > rollup.rl_step + 4,
        rollup.non_finite > 0,
        (zone.rolled_up == 1) & (zone.rl_span + zone.episode_span > 0),
        zone.rolled_up == 0,
    ]
    with rolled_up[0].engine.connect() as connection:
        assert [str(kind) for kind in kinds if not connection.scalar(sa.select(sa.func.count()).where(kind))] == []


def test_aggregate_across_environments(rolled_up):
    def arguments(ask):
        if ask.chance(0.35):
            place = {"x_range": ask.range("episode"), **ask.bucket_options()}
        else:
            place = {"x_range": around_block_edges(ask), "bucket_width": ask.choice([16, 16, 17, 20.5, 32, 1000])}
        return {"series": summary(ask), **place, **(ask.aggregate_options() if ask.chance(0.4) else {})}

    client, interview = rolled_up
    call = client.aggregate_rl_env_series
    interview(24).hold(arguments, aggregates.across_environments, call, same_aggregate("environments"))


def test_aggregate_across_episodes(rolled_up):
    def arguments(ask):
        return {"series": summary(ask), "x_range": ask.range()}

    client, interview = rolled_up
    interview(4).hold(arguments, aggregates.across_episodes, client.aggregate_rl_episodes, same_aggregate("episodes"))


def test_environments_table(rolled_up):
    def arguments(ask):
        at = around_block_edges(ask) if ask.chance(0.7) else ask.range("episode")
        return {"at": at, "series_summaries": [summary(ask)]}

    client, interview = rolled_up
    interview(6).hold(arguments, naive_tables.environments_table, client.fetch_rl_envs, same_table)


def test_episodes_table(rolled_up):
    def arguments(ask):
        scope = ask.some(environments=(0.5, lambda: ask.sample(ask.run.environments, 2)), x_range=(0.5, ask.range))
        return {"series_summaries": [summary(ask)], **scope}

    client, interview = rolled_up
    interview(6).hold(arguments, naive_tables.episodes_table, client.fetch_rl_episodes, same_table)
