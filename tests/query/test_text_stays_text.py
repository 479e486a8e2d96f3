"""Names and values mean nothing to SQL, its drivers or the expression language."""

import pandas as pd
import pytest

import metrana
from metrana.query import (
    ENV_ID,
    AttrFilter,
    AttributeFilter,
    AttrOrderBy,
    EpisodeRange,
    Label,
    MetricFilter,
    NoMatchingSeriesWarning,
    QueryClient,
    SeriesQuery,
    SeriesSummary,
)

pytestmark = pytest.mark.filterwarnings("error::metrana.model.errors.MetranaWarning")

STEP = "ENVIRONMENT_STEP"
TEXTS = [
    'it\'s "so"',
    "007",
    "'); DROP TABLE mt_runs; --",
    "%",
    "_",
    "%s %(name)s ?",
    "{a=1,b}\\c\\",
    ":name::int $1 __[POSTCOMPILE_x]",
    "line\nbreak\t Straße 日本 \U0001f600\u202e",
    "e\u0301",
    "\u00e9",
    "null",
    "x" * 100 + "1",  # Postgres cuts identifiers at 63 bytes
    "x" * 100 + "2",
]
RUN = TEXTS[2]


@pytest.fixture(scope="module")
def client(new_store):
    """Each text is an environment, a metric, a label's key and value, and an attribute's path and value."""
    store = new_store()
    with metrana.init(RUN, store=store, project_name=TEXTS[5], experiment_name=TEXTS[6]) as run:
        for n, text in enumerate(TEXTS):
            run.log_env_attributes(text, {text: n, "word": text, "words": {text, "all"}})
            run.log_rl_environment_step(text, n, 0, episode=0, env_id=text, labels={text: text})
            run.log_rl_environment_step("reward", n, 0, episode=0, env_id=text, labels={"word": text})
            run.log(text, n)
        run.log_env_attributes(TEXTS[0], {"long": "a" * 100_000 + "!"})
        run.log_rl_environment_step("slow", 1, 0, episode=0, env_id=TEXTS[0], labels={"long": "a" * 500 + "!"})
    with QueryClient(store, project_name=TEXTS[5]) as client:
        yield client


def environments(client, condition):
    return client.fetch_rl_envs(RUN, filter=condition)["environment_id"].tolist()


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_a_text_finds_itself_alone(client, text):
    n = TEXTS.index(text)
    column = SeriesSummary(text, "max").with_scale(STEP).with_label(text, text)
    exact = (AttrFilter("word") == text) | AttrFilter("words").contains(text) | AttrFilter(ENV_ID).is_in([text])
    exact |= AttrFilter(text).exists()
    arguments = {"filter": exact.render(), "attributes": [text], "series_summaries": [column.render()]}
    frame = client.fetch_rl_envs(RUN, **arguments)
    assert frame[["environment_id", text, column.render()]].to_numpy().tolist() == [[text, n, n]]
    assert pd.read_sql(client.sql.envs(RUN, **arguments), client.engine)["environment_id"].tolist() == [text]
    assert environments(client, AttrFilter("word").contains(text)) == sorted(one for one in TEXTS if text in one)

    frame = client.aggregate_rl_env_series(RUN, column, EpisodeRange(0, 0), group_by=[text, "word", Label(text)])
    assert frame["avg"].to_dict() == {(n, text, text, 0): n}
    frame = client.fetch_rl_env_float_series_buckets(RUN, text, SeriesQuery(text).with_scale(STEP))
    assert frame[f"{text}{{{text}={text}}}", "value"].to_dict() == {(text, 0): n}
    assert client.fetch_float_series(RUN, SeriesQuery(text))[text].to_dict() == {(RUN, 0): n}

    starting = sorted(one for one in TEXTS if one.startswith(text))
    assert [one.metric_name for one in client.list_rl_env_metric_definitions(RUN, prefixes=[text])] == starting
    assert list(client.list_rl_env_attributes(RUN, text, filter=AttributeFilter(prefix=text))) == [text]


def test_all_the_texts_as_columns_of_one_table(client):
    frame = client.fetch_rl_envs(RUN, attributes=TEXTS, series_summaries=MetricFilter(prefixes=TEXTS[-2:]))
    assert [frame.set_index("environment_id").loc[text, text] for text in TEXTS] == list(range(len(TEXTS)))
    assert frame.iloc[:, -2:].max().tolist() == [len(TEXTS) - 2, len(TEXTS) - 1]


def test_texts_sort_by_code_point(client):
    assert environments(client, None) == sorted(TEXTS)
    frame = client.fetch_rl_envs(RUN, order_by=AttrOrderBy("word").desc())
    assert frame["environment_id"].tolist() == sorted(TEXTS, reverse=True)
    frame = client.fetch_rl_env_points(RUN, SeriesQuery("reward").with_scale(STEP))
    assert frame["series"].tolist() == [f"reward{{word={text}}}" for text in sorted(TEXTS)]


def test_names_of_runs_and_experiments(client):
    assert client.fetch_runs(experiment=TEXTS[6])["name"].tolist() == [RUN]
    assert client.fetch_runs(filter=AttrFilter("sys/name").contains("%")).empty


@pytest.mark.parametrize("pattern", ["^(a+)+$", "^(a|aa)*$", "(.*a){20}b"])
def test_patterns_that_hang_a_backtracking_engine_end(client, pattern):
    assert environments(client, AttrFilter("long").matches(pattern)) == []
    slow = SeriesQuery("slow").with_scale(STEP).with_label_matches("long", pattern)
    with pytest.warns(NoMatchingSeriesWarning):
        assert client.fetch_rl_env_points(RUN, slow).empty
    assert environments(client, AttrFilter("long").matches(f"{pattern}|!$")) == [TEXTS[0]]
