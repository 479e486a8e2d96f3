"""What a query refuses or warns of, and that the message names the cause."""

import math
import sqlite3
import warnings

import pytest
import sqlalchemy as sa

import metrana
from metrana.model.errors import MetranaError
from metrana.query import (
    ENV_ID,
    AttrFilter,
    Bins,
    Episode,
    EpisodeRange,
    IncompleteEpisodeWarning,
    NoMatchingAttributeWarning,
    NoMatchingSeriesWarning,
    NonFiniteWarning,
    QueryClient,
    QueryTypeError,
    QueryValueError,
    RLStep,
    RLStepRange,
    SeriesFilter,
    SeriesOrderBy,
    SeriesQuery,
    SeriesSummary,
    TotalStepRange,
)
from metrana.store.location import StoreLocation

pytestmark = pytest.mark.filterwarnings("error::metrana.model.errors.MetranaWarning")

STEP = "ENVIRONMENT_STEP"
EVERY_EPISODE, EVERY_STEP = EpisodeRange(0, None), RLStepRange(0, None)
MANY = [f"env-{n}" for n in range(1001)]


def summary(metric="reward", function="avg", scale=STEP):
    return SeriesSummary(metric, function).with_scale(scale)


def query(metric="reward", scale=STEP):
    return SeriesQuery(metric).with_scale(scale)


@pytest.fixture(scope="module")
def small_store(new_store):
    store = new_store()
    with metrana.init("cartpole", store=store) as run:
        for name, mixed in (("left", 1), ("right", "one")):
            run.log_env_attributes(name, {"map": name, "tags": {"a"}, "mixed": mixed})
            run.log_rl_environment_step("reward", [1, 2, 3], 0, episode=0, env_id=name)
            run.log_rl_episode("score", 6, 0, episode=0, env_id=name)
            run.log_rl_environment_step("reward", [4, 5], 1, episode=1, env_id=name)
            run.log_rl_environment_step("error", [1, math.nan, math.inf], 1, episode=1, env_id=name)
            run.log_rl_environment_step("load", [1, 2], 1, episode=None, env_id=name)
            run.log_rl_environment_step("success", 1, 1, episode=1, env_id=name, evaluation=True)
        for episode, agent in enumerate("ab"):
            run.log_rl_environment_step("team", 1, episode, episode=episode, env_id="left", labels={"agent": agent})
        run.log("loss", [1, math.nan])
    with metrana.init("crowd", store=store) as run:
        run.log_rl_environment_step("reward", [1.0] * len(MANY), 0, episode=0, env_id=MANY)
    with metrana.init("elsewhere", store=store, project_name="robots") as run:
        run.log_rl_episode("score", 1, 0)
    return store


@pytest.fixture(scope="module")
def client(small_store):
    with QueryClient(small_store) as client:
        yield client


def call(client, method, run="cartpole", **arguments):
    """A valid call, but for `arguments`."""
    valid = {
        "aggregate_rl_env_series": {"series": summary(), "x_range": EVERY_EPISODE},
        "aggregate_rl_episodes": {"series": summary()},
        "fetch_rl_env_float_series_buckets": {"environments": "left", "series": query()},
        "fetch_rl_env_points": {"series": query()},
        "list_rl_env_attributes": {"environment": "left"},
        "fetch_float_series": {"series": "loss"},
        "fetch_float_series_buckets": {"series": "loss"},
        "compare_runs": {"series": summary(), "x_range": EVERY_STEP},
    }
    subject = {"group": [run]} if method == "compare_runs" else run
    return getattr(client, method)(subject, **valid.get(method, {}) | arguments)


AGGREGATE, EPISODES, TABLE = "aggregate_rl_env_series", "aggregate_rl_episodes", "fetch_rl_envs"
BUCKETS, POINTS = "fetch_rl_env_float_series_buckets", "fetch_rl_env_points"
NON_EPISODIC = r"non-episodic|no episodes"
REFUSALS = [
    (AGGREGATE, {"buckets_count": 2, "bucket_width": 2}, "buckets_count.*bucket_width"),
    (EPISODES, {"x_range": EVERY_STEP, "buckets_count": 2, "bucket_width": 2}, "buckets_count.*bucket_width"),
    (AGGREGATE, {"buckets_count": 0}, "buckets_count"),
    (AGGREGATE, {"bucket_width": math.nan}, "bucket_width"),
    (AGGREGATE, {"aggregations": ["avg", "AVG"]}, "avg"),
    (AGGREGATE, {"aggregations": ["medain"]}, "median"),
    (AGGREGATE, {"aggregations": []}, "aggregation"),
    (EPISODES, {"aggregations": ["p05", "p05"]}, "p05"),
    (AGGREGATE, {"filter": AttrFilter("latest_episode") > 0}, "latest_episode"),
    (AGGREGATE, {"filter": ~(AttrFilter("map").exists() & (AttrFilter("latest_rl_step") > 0))}, "latest_rl_step"),
    (AGGREGATE, {"group_by": ["tags"]}, "tags.*set"),
    (AGGREGATE, {"group_by": ["mixed"]}, "mixed.*(int|number|kind)"),
    (EPISODES, {"group_by": ["mixed"]}, "mixed.*(int|number|kind)"),
    (AGGREGATE, {"group_by": [Bins("map", [0, 1])]}, "map"),
    (AGGREGATE, {"run": "crowd", "group_by": [ENV_ID]}, "max_series"),
    (AGGREGATE, {"series": summary("load")}, NON_EPISODIC),
    (AGGREGATE, {"filter": SeriesFilter("load").with_scale(STEP).exists()}, NON_EPISODIC),
    (AGGREGATE, {"series": summary("team", "last"), "x_range": EpisodeRange(0, 0)}, "several|more than one"),
    (EPISODES, {"series": summary("load")}, NON_EPISODIC),
    (TABLE, {"series_summaries": [summary("team", "first")], "at": Episode(0)}, "several|more than one"),
    (TABLE, {"order_by": SeriesOrderBy("team", "last").with_scale(STEP).asc()}, "several|more than one"),
    (TABLE, {"series_summaries": [summary("load")]}, NON_EPISODIC),
    (TABLE, {"series_summaries": [summary("load")], "at": EVERY_EPISODE}, NON_EPISODIC),
    (TABLE, {"completed": True, "at": EVERY_STEP}, "completed"),
    (TABLE, {"skip": -1}, "skip"),
    (TABLE, {"max_environments": -1}, "max_environments"),
    (BUCKETS, {"buckets_count": 0}, "buckets_count"),
    (BUCKETS, {"buckets_count": 5001}, "5,?000"),
    (BUCKETS, {"run": "crowd", "environments": MANY}, "1,?000"),
    (BUCKETS, {"run": "crowd", "environments": AttrFilter(ENV_ID).exists()}, "1,?000"),
    (BUCKETS, {"series": query("load"), "at": Episode(1)}, NON_EPISODIC),
    (BUCKETS, {"environments": ["left", "rihgt"]}, "'rihgt'.*'right'"),
    (POINTS, {"environments": "lefd"}, "'lefd'.*'left'"),
    (POINTS, {"series": query("load"), "at": Episode(1)}, NON_EPISODIC),
    (POINTS, {"series": "loss"}, "ML_STEP"),
    ("fetch_rl_episodes", {"environments": "lefd"}, "'lefd'.*'left'"),
    ("list_rl_env_attributes", {"environment": "lefd"}, "'lefd'.*'left'"),
    ("list_rl_env_attributes", {"episode": -1}, "episode"),
    ("fetch_float_series", {"series": query()}, "ML_STEP|ENVIRONMENT_STEP"),
    ("compare_runs", {"statistic": "mode"}, "iqm"),
    ("compare_runs", {"confidence": 95}, "confidence"),
    ("get_rl_info", {"run": "elsewhere"}, "elsewhere"),
]


@pytest.mark.parametrize(("method", "arguments", "cause"), REFUSALS)
def test_refusals_name_their_cause(client, method, arguments, cause):
    with pytest.raises(QueryValueError, match=cause):
        call(client, method, **arguments)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("get_rl_info", {"run": 7}),
        (TABLE, {"at": 3}),
        (TABLE, {"filter": True}),
        (TABLE, {"filter": AttrFilter("map")}),
        (TABLE, {"order_by": 1}),
        (TABLE, {"max_environments": 1.5}),
        (BUCKETS, {"at": EVERY_STEP}),
        (BUCKETS, {"environments": [1]}),
        (AGGREGATE, {"x_range": Episode(1)}),
        (AGGREGATE, {"x_range": (0, 1)}),
        (AGGREGATE, {"group_by": [1]}),
        (AGGREGATE, {"buckets_count": "2"}),
    ],
)
def test_wrong_types(client, method, arguments):
    with pytest.raises(QueryTypeError):
        call(client, method, **arguments)


@pytest.mark.parametrize(
    "method",
    [
        *(AGGREGATE, EPISODES, TABLE, BUCKETS, POINTS, "get_rl_info", "fetch_rl_episodes", "find_non_finite"),
        *("list_rl_env_attributes", "list_rl_env_attribute_definitions", "list_rl_env_metric_definitions"),
        *("list_run_attributes", "fetch_float_series", "fetch_float_series_buckets", "compare_runs"),
    ],
)
def test_a_misspelt_run_suggests_the_near_name(client, method):
    with pytest.raises(QueryValueError, match=r"'cartpol'.*'cartpole'"):
        call(client, method, run="cartpol")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Episode(-1),
        lambda: RLStep(2**53 + 1),
        lambda: EpisodeRange(5, 4),
        lambda: SeriesSummary("reward", "mean-ish"),
        lambda: query(scale="WEEK"),
        lambda: AttrFilter("map").matches("("),
        lambda: AttrFilter("map") == "a\x00b",
        lambda: AttrFilter("map") == "\ud800",
        lambda: Bins("seed", [2, 1]),
    ],
)
def test_a_bad_selector_is_refused_where_it_is_made(make):
    with pytest.raises(QueryValueError):
        make()


def test_a_condition_is_no_bool():
    with pytest.raises(TypeError, match="&"):
        bool(AttrFilter("seed") > 1)


def test_the_limits_are_exact(client, small_store):
    assert len(call(client, BUCKETS, run="crowd", environments=MANY, max_environments=1000, buckets_count=5000)) == 1000
    with QueryClient(small_store, max_series=2, max_points=4) as strict:
        assert len(call(strict, AGGREGATE, group_by=[ENV_ID])) == 4
    for limit in ({"max_series": 1}, {"max_points": 3}):
        with QueryClient(small_store, **limit) as strict, pytest.raises(QueryValueError, match=next(iter(limit))):
            call(strict, AGGREGATE, group_by=[ENV_ID])


def test_projects_are_apart(client, small_store):
    assert client.get_rl_info("elsewhere", project_name="robots").environments_count == 1
    assert client.fetch_runs(project_name="robots")["name"].tolist() == ["elsewhere"]
    assert client.fetch_runs()["name"].tolist() == ["crowd", "cartpole"]
    assert len(client.fetch_projects()) == 2
    with QueryClient(small_store, workspace_name="other") as outsider, pytest.raises(QueryValueError):
        outsider.get_rl_info("cartpole")


@pytest.mark.parametrize(
    ("metric", "scale", "hint"),
    [("rewrad", STEP, "'reward'"), ("score", STEP, "EPISODE"), ("success", STEP, "evaluation")],
)
def test_no_matching_series_says_what_exists(client, metric, scale, hint):
    def warned(method, **arguments):
        with pytest.warns(NoMatchingSeriesWarning, match=hint) as caught:
            frame = call(client, method, **arguments)
        assert [warning.filename for warning in caught] == [__file__]
        return frame

    column = summary(metric, scale=scale)
    table = warned(TABLE, series_summaries=[column])[column.render()]
    assert (table.isna().tolist(), table.dtype) == ([True, True], "float64")
    assert warned(TABLE, filter=SeriesFilter(metric).with_scale(scale).exists()).empty
    assert warned(BUCKETS, series=query(metric, scale)).empty
    assert warned(POINTS, series=query(metric, scale)).empty
    assert warned(EPISODES, series=column, x_range=EVERY_STEP).empty
    frame = warned(AGGREGATE, series=column, group_by=["map"], aggregations=["min", "std"])
    assert (len(frame), frame.index.names, list(frame)) == (0, ["map", "episode"], ["min", "std", "environments"])


def test_an_axis_without_its_series_warns(client):
    with pytest.warns(NoMatchingSeriesWarning, match="total_env_steps"):
        assert call(client, AGGREGATE, x_range=TotalStepRange(0, None)).empty


def test_a_misspelt_run_level_metric_warns(client):
    with pytest.warns(NoMatchingSeriesWarning, match="'loss'"):
        assert call(client, "fetch_float_series", series="los").empty


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        (TABLE, {"attributes": ["mapp"]}),
        (TABLE, {"filter": AttrFilter("mapp") == 1}),
        (AGGREGATE, {"group_by": ["mapp"]}),
    ],
)
def test_a_misspelt_attribute_warns(client, method, arguments):
    with pytest.warns(NoMatchingAttributeWarning, match="'map'"):
        call(client, method, **arguments)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        (TABLE, {"series_summaries": [summary("error")]}),
        ("fetch_rl_episodes", {"series_summaries": [summary("error")]}),
        (AGGREGATE, {"series": summary("error")}),
    ],
)
def test_skipped_points_are_counted_and_warned_of(client, method, arguments):
    with pytest.warns(NonFiniteWarning, match="4"):
        assert call(client, method, **arguments).attrs["non_finite_points"] == 4


def test_a_blank_episode_column_points_to_completed(client):
    column = summary("score", "last", "EPISODE")
    with pytest.warns(IncompleteEpisodeWarning, match="completed=True"):
        assert call(client, TABLE, series_summaries=[column])[column.render()].isna().all()
    for arguments in ({"completed": True}, {"at": Episode(0)}):
        assert call(client, TABLE, series_summaries=[column], **arguments)[column.render()].tolist() == [6, 6]


def test_healthy_queries_do_not_warn(client):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert call(client, TABLE, series_summaries=[summary()]).attrs["non_finite_points"] == 0
        assert call(client, AGGREGATE).attrs["non_finite_points"] == 0


def first_query(store):
    with QueryClient(store) as client:
        client.get_rl_info("run")


def test_a_reader_never_creates_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for store, tried in ((None, tmp_path / "metrana.db"), ("deep/runs.db", tmp_path / "deep" / "runs.db")):
        with pytest.raises(MetranaError) as refusal:
            first_query(store)
        assert str(tried) in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_reader_leaves_an_empty_database_empty(postgres_server):
    store = postgres_server.new_store()
    with pytest.raises(MetranaError, match="no store") as refusal:
        first_query(store.replace("metrana@", "metrana:hunter2@"))
    assert "hunter2" not in str(refusal.value)
    engine = sa.create_engine(StoreLocation.of(store).url, poolclass=sa.NullPool)
    assert sa.inspect(engine).get_table_names() == []


@pytest.mark.parametrize("kind", ["text", "empty", "another database"])
def test_a_file_that_is_not_a_store_is_left_alone(tmp_path, kind):
    path = tmp_path / "other.db"
    path.write_text("step,reward\n" * 100 if kind == "text" else "")
    if kind == "another database":
        connection = sqlite3.connect(path)
        connection.execute("CREATE TABLE accounts (name)")
        connection.close()
    before = path.read_bytes()
    with pytest.raises(MetranaError, match=r"other\.db"):
        first_query(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_a_newer_store_is_refused_and_unchanged(store):
    with metrana.init("run", store=store) as run:
        run.log_rl_episode("score", 1, 0)
    engine = sa.create_engine(StoreLocation.of(store).url, poolclass=sa.NullPool)

    def contents():
        with engine.connect() as connection:
            names = sa.inspect(connection).get_table_names()
            return {name: connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in names}

    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE mt_version SET version_num = '9999'")
    before = contents()
    with pytest.raises(MetranaError, match=r"newer version.*Upgrade"):
        first_query(store)
    assert contents() == before
