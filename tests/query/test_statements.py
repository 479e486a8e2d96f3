"""`client.sql` gives statements that do the job by themselves."""

import inspect

import pandas as pd
import pytest
import sqlalchemy as sa

from metrana.query import (
    AttrFilter,
    Episode,
    EpisodeRange,
    QueryClient,
    QueryValueError,
    RLStep,
    RLStepRange,
    SeriesFilter,
    SeriesOrderBy,
    SeriesQuery,
    SeriesSummary,
)
from metrana.query.statements import Statements
from tests.query.agreement import rows_of
from tests.query.conftest import THOROUGHNESS
from tests.query.naive.selectors import real_options
from tests.query.questions import Questions

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

STEP = "ENVIRONMENT_STEP"
TOTAL = SeriesSummary("reward", "sum").with_scale(STEP)


def run_every_way(client, statement):
    """Its frame, once it has been printed, embedded twice over and run."""
    assert isinstance(statement, sa.Select)
    assert "SELECT" in str(statement)
    assert "SELECT" in str(statement.compile(client.engine))
    frame = pd.read_sql(statement, client.engine)
    inner = statement.subquery()
    embedded = pd.read_sql(sa.select(inner), client.engine)
    assert sorted(map(repr, rows_of(embedded))) == sorted(map(repr, rows_of(frame)))
    counts = [sa.select(sa.func.count()).select_from(one).scalar_subquery() for one in (inner, statement.subquery())]
    with client.engine.connect() as connection:
        assert connection.scalar(sa.select(counts[0] + counts[1])) == 2 * len(frame) > 0
    return frame


@pytest.mark.parametrize("name", [name for name in vars(Statements) if not name.startswith("_")])
def test_a_statement_takes_the_arguments_of_its_call(name):
    statement = getattr(Statements, name)
    call = getattr(QueryClient, statement.__doc__.split("`")[1])
    in_sql = [one for one in inspect.signature(call).parameters.values() if one.name != "include_faults"]  # a diagnosis
    assert list(inspect.signature(statement).parameters.values()) == in_sql


def test_info(world):
    run = world.runs[0]
    assert rows_of(run_every_way(world.client, world.client.sql.info(run.name))) == [
        {
            "environments_count": len(run.environments),
            "latest_episode": run.latest_episode,
            "latest_rl_step": run.latest_rl_step,
        }
    ]


@pytest.mark.parametrize("at", [None, Episode(4), RLStep(12), RLStepRange(3, 40)], ids=repr)
def test_the_database_filters_orders_and_pages_the_table(world, at):
    arguments = {
        "at": at,
        "filter": AttrFilter("environment_id").matches("[^2]$") | (SeriesFilter("reward").with_scale(STEP).max() > 9),
        "order_by": SeriesOrderBy("reward", "sum").with_scale(STEP).desc(),
        "attributes": ["cfg/map"],
        "series_summaries": [TOTAL],
        "max_environments": 3,
        "skip": 1,
    }
    expected = world.client.fetch_rl_envs("ragged", **arguments)
    frame = run_every_way(world.client, world.client.sql.envs("ragged", **arguments))
    assert len(frame) == 3
    assert rows_of(frame[expected.columns]) == rows_of(expected)


@pytest.mark.parametrize("at", [Episode(4), RLStep(30)], ids=repr)
def test_buckets_read_one_slice(world, at):
    run = world.runs[0]
    at = at if isinstance(at, Episode) else RLStep(run.latest_rl_step)
    statement = world.client.sql.buckets(run.name, run.environments, SeriesQuery("reward").with_scale(STEP), at=at)
    assert len(run_every_way(world.client, statement)) < len(run.points) / 10


@pytest.mark.parametrize("x_range", [EpisodeRange(1, 90), RLStepRange(1, None)], ids=repr)
@pytest.mark.parametrize("run", ["off-policy", "bandit"])
def test_the_database_reduces_the_aggregate(world, run, x_range):
    arguments = {"aggregations": ["min", "sum", "median"], "group_by": ["cfg/map"], "buckets_count": 7}
    expected = world.client.aggregate_rl_env_series(run, TOTAL, x_range, **arguments).reset_index()
    frame = run_every_way(world.client, world.client.sql.aggregate(run, TOTAL, x_range, **arguments))
    assert rows_of(frame[expected.columns]) == rows_of(expected)


def test_an_aggregate_of_a_whole_run_is_one_row_or_none(world):
    arguments = {"run": "bandit", "series": "ret(scale=EPISODE):sum", "aggregations": ["min", "median"]}
    statement = world.client.sql.aggregate_episodes(**arguments)
    assert rows_of(run_every_way(world.client, statement)) == rows_of(world.client.aggregate_rl_episodes(**arguments))
    # SQLite before 3.39 refuses HAVING without GROUP BY.
    assert "HAVING" not in str(statement)
    statement = world.client.sql.aggregate_episodes(**arguments, filter=AttrFilter("environment_id") == "nobody")
    assert pd.read_sql(statement, world.client.engine).empty


def test_the_database_lists_the_episodes_that_ended_in_a_range(world):
    arguments = {"run": "ragged", "ended_in": RLStepRange(3, 40), "series_summaries": [TOTAL]}
    expected = rows_of(world.client.fetch_rl_episodes(**arguments))
    for statement in (world.client.sql.episodes(**arguments), world.client.sql.envs(**arguments, per_episode=True)):
        assert rows_of(run_every_way(world.client, statement)) == expected


def aggregate_across_episodes(ask):
    x = {"x_range": ask.any_range(), **ask.bucket_options()} if ask.chance(0.5) else {}
    return {"series": ask.several(ask.summary, 2), **x, **ask.aggregate_options()}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("envs", lambda ask: {"at": ask.anchor_or_range(), **ask.table_options("max_environments")}),
        ("episodes", lambda ask: {"ended_in": ask.range("rl_step"), **ask.table_options("max_episodes")}),
        ("aggregate", lambda ask: {"series": ask.summary(), "x_range": ask.any_range(), **ask.aggregate_options()}),
        ("aggregate_episodes", aggregate_across_episodes),
        ("runs", lambda ask: ask.table_options("max_runs")),
    ],
    ids=["envs", "episodes", "aggregate", "aggregate_episodes", "runs"],
)
def test_statements_of_random_questions_run_and_give_their_calls_rows(world, name, arguments):
    """Their last step differs from the calls', so the calls' own tests do not show that a database accepts it."""
    build = getattr(world.client.sql, name)
    call, compared = getattr(world.client, build.__doc__.split("`")[1]), 0
    for number in range(6 * THOROUGHNESS):
        run = None if name == "runs" else world.runs[number % len(world.runs)]
        given = real_options(arguments(Questions(f"{world.seed}/{name}/{number}").about(run)))
        given |= {"run": run.name} if run else {}
        try:
            expected = call(**given)
        except QueryValueError:
            continue
        frame = pd.read_sql(build(**given), world.client.engine)
        assert len(frame) == len(expected), given
        # Attributes are left out: SQL has no sets, and gives times and booleans as integers.
        for column in (column for column in expected if column in frame and column not in given.get("attributes", ())):
            if expected[column].dtype.kind in "if":
                values = [frame[column].astype(float).tolist(), expected[column].astype(float).tolist()]
                assert values[0] == pytest.approx(values[1], nan_ok=True), (column, given)
                compared += len(frame)
    assert compared
