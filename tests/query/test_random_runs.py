"""Run-level reads and comparisons between runs agree with the naive model."""

import numpy as np
import pytest
from scipy import stats

import metrana
from metrana.query import AttrFilter, AttrOrderBy, QueryClient, RLStepRange, RunsSelection, SeriesSummary
from tests.query.agreement import assert_agree, indexed_rows_of, rows_of
from tests.query.naive import aggregates, series, tables
from tests.query.naive.data import RUN, NaiveRun
from tests.query.naive.maths import Near, summarise
from tests.query.naive.selectors import Range, Selector
from tests.query.questions import AGGREGATIONS, FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

STATISTICS = {
    "mean": np.mean,
    "median": np.median,
    "iqm": lambda values, axis=0: stats.trim_mean(values, 0.25, axis=axis),
}


@pytest.fixture
def by_name(world):
    return {run.name: run for run in world.runs}


def some_runs(ask, by_name):
    return ask.sample(list(by_name), ask.randint(1, len(by_name)))


def test_runs_table(world, interview):
    def arguments(ask):
        return ask.table_options("max_runs") | ask.some(experiment=(0.2, lambda: "first"))

    def model(**arguments):
        return tables.runs_table([*world.runs, world.odd_runs[-1]], **arguments)

    def compare(frame, table, _arguments):
        assert_agree(rows_of(frame[list(table.rows[0])] if table.rows else frame), table.rows)
        assert frame.attrs["total_count"] == table.total_count
        assert frame.attrs["non_finite_points"] in table.non_finite_points
        return table.rows

    interview(12).hold(arguments, model, world.client.fetch_runs, compare, about_runs=True)


def test_every_run_level_point_comes_back(world):
    selectors = [
        Selector(metric, RUN, (("evaluation", "_in", ("true", "false")),))
        for metric in ("loss", "offset", "wild", "team", "total_env_steps")
    ]
    for run in [*world.runs, *world.odd_runs]:
        frame = world.client.fetch_float_series(run.name, [selector.real() for selector in selectors])
        assert frame.index.names == ["run", "step"]
        assert frame.index.tolist() == sorted({(run.name, point.rl_step) for point in run.run_points})
        expected = {key: dict.fromkeys(frame.index, "nan") for key in frame.columns}
        for point in run.run_points:
            expected[point.series.key()][run.name, point.rl_step] = repr(point.value)
        assert_agree(
            {key: dict(zip(frame.index, map(repr, frame[key].tolist()), strict=True)) for key in frame}, expected
        )


def test_float_series(world, interview, by_name):
    def arguments(ask):
        chosen = {"runs": some_runs(ask, by_name), "series": ask.several(ask.series, 3)}
        return chosen | ask.some(steps=(0.6, lambda: ask.range("step")), max_runs=(0.2, lambda: 2))

    def model(runs, series, steps=None, max_runs=None):
        runs = [by_name[name] for name in runs[:max_runs]]
        points = [(run.name, p) for run in runs for one in series for p in run.points_of(one)]
        blank = {point.series.key(): None for _, point in points}
        rows = {}
        for name, point in points:
            if steps is None or steps.holds(point.rl_step):
                rows.setdefault((name, point.rl_step), dict(blank))[point.series.key()] = point.value
        return rows

    def compare(frame, rows, _arguments):
        assert_agree(indexed_rows_of(frame), rows)
        return rows

    interview(8).hold(arguments, model, world.client.fetch_float_series, compare, about_runs=True)


def test_float_series_buckets(world, interview, by_name):
    def arguments(ask):
        return {"runs": some_runs(ask, by_name), "series": ask.several(ask.series, 3)} | ask.some(
            x_range=(0.6, lambda: ask.range("step")),
            buckets_count=(0.9, lambda: ask.choice([1, 3, 7, 20])),
            include_timestamps=(0.4, lambda: True),
        )

    def model(runs, **arguments):
        return series.run_buckets([by_name[name] for name in runs], **arguments)

    def compare(frame, buckets, _arguments):
        assert frame.index.names == ["run", "step"]
        assert_agree(indexed_rows_of(frame), buckets.cells)
        assert frame.attrs["non_finite_buckets"] == buckets.non_finite
        return buckets.cells

    interview(8).hold(arguments, model, world.client.fetch_float_series_buckets, compare, about_runs=True)


def test_series_summaries(world, interview, by_name):
    def arguments(ask):
        return {
            "runs": some_runs(ask, by_name),
            "series": ask.several(ask.series, 3),
            "functions": ask.sample(FUNCTIONS, 4),
        }

    def model(runs, series, functions):
        return {
            (name, one.key()): {function: summarise(function, by_name[name].by_series[one]) for function in functions}
            for name in runs
            for selector in series
            for one in by_name[name].series_of(selector)
        }

    def compare(frame, rows, _arguments):
        assert frame.index.names == ["run", "series"]
        assert_agree(indexed_rows_of(frame), rows)
        return rows

    interview(4).hold(arguments, model, world.client.fetch_series_summaries, compare, about_runs=True)


def test_aggregate_across_runs(world, interview, by_name):
    def arguments(ask):
        return {
            "groups": {"it's": some_runs(ask, by_name), "b%": some_runs(ask, by_name)},
            "series": ask.summary() if ask.chance(0.5) else ask.series(),
            "aggregations": ask.sample(AGGREGATIONS, 3),
            "x_range": Range("step", ask.randint(0, 9), ask.randint(9, 120)),
        } | ask.some(buckets_count=(0.7, lambda: ask.choice([1, 4, 30])))

    def model(groups, **arguments):
        return aggregates.across_runs(
            {key: [by_name[name] for name in names] for key, names in groups.items()}, **arguments
        )

    def compare(frame, aggregate, _arguments):
        assert frame.index.names == ["group", "step"]
        assert_agree(indexed_rows_of(frame), aggregate.rows)
        assert frame.attrs["non_finite_points"] == aggregate.non_finite_points
        return aggregate.rows

    interview(8).hold(arguments, model, world.client.aggregate_run_series, compare, about_runs=True)


@pytest.mark.parametrize("run_level", [False, True])
def test_compare_runs(world, interview, by_name, run_level):
    def arguments(ask):
        ask.about(None if run_level else world.runs[0])
        summary = ask.summary()
        while summary.metric == "wild":  # SciPy, the judge here, overflows
            summary = ask.summary()
        return {
            "groups": {"all": list(by_name), "some": some_runs(ask, by_name)},
            "series": summary,
            "x_range": ask.range("step") if run_level else ask.any_range(),
            "statistic": ask.choice(list(STATISTICS)),
            **ask.bucket_options(),
            **ask.some(min_runs=(0.7, lambda: ask.randint(1, 2))),
        }

    def model(groups, statistic, **arguments):
        curves = aggregates.curves(
            {key: [by_name[name] for name in names] for key, names in groups.items()}, **arguments
        )
        return {key: (float(STATISTICS[statistic](values)), values) for key, values in curves.items()}

    def compare(frame, expected, _arguments):
        rows = indexed_rows_of(frame)
        assert list(frame.columns) == ["value", "low", "high", "runs"]
        assert rows.keys() == expected.keys()
        for key, (value, values) in expected.items():
            slack = 1e-9 * max(map(abs, values)) + 1e-12
            assert_agree([rows[key]["value"], rows[key]["runs"]], [Near(value, slack), len(values)], key)
            if len(values) > 1:
                assert min(values) - slack <= rows[key]["low"] <= rows[key]["high"] <= max(values) + slack
        return rows

    interview(6).hold(arguments, model, world.client.compare_runs, compare, about_runs=True)


def test_discovery_of_runs(world):
    client = world.client
    assert sorted(client.list_experiments()) == ["first", "second"]
    for run in world.runs:
        found = client.list_run_attributes(run.name)
        assert_agree(
            {path: found[path] for path in found if path in run.attributes or "config/" in path}, run.attributes
        )
    together = NaiveRun("", [point for run in [*world.runs, world.odd_runs[-1]] for point in run.run_points])
    keys = {one.metric: set() for one in together.by_series}
    for one in together.by_series:
        keys[one.metric].update(key for key, _ in one.labels)
    found = client.list_metric_definitions()
    assert {one.metric_name: set(one.label_keys) for one in found if one.scale == RUN} == keys


def test_runs_are_chosen_by_a_condition_or_a_selection_without_rewound_ones(world):
    def chosen(runs, **options):
        return list(world.client.fetch_float_series(runs, "total_env_steps", **options).index.unique("run"))

    assert chosen(AttrFilter("sys/name").contains("rewound")) == ["rewound"]
    assert chosen("rewound.rewound-1") == ["rewound.rewound-1"]
    selection = RunsSelection(AttrFilter("sys/name").matches("^[bor]"), AttrOrderBy("sys/name").desc())
    assert chosen(selection, max_runs=3) == ["rewound", "ragged", "off-policy"]


@pytest.fixture(scope="module")
def eleven_seeds(new_store):
    """Skewed scores, one row a run and one column an RL step."""
    store, scores = new_store(), np.random.default_rng(0).lognormal(size=(11, 3))
    for seed, row in enumerate(scores):
        with metrana.init(f"seed-{seed}", store=store) as run:
            for rl_step, score in enumerate(row):
                run.log_rl_episode("score", score, rl_step)
    with QueryClient(store) as client:

        def compare(**options):
            groups = {"all": AttrFilter("sys/name").matches("^seed")}
            score = SeriesSummary("score", "last").with_scale("EPISODE")
            return client.compare_runs(groups, score, RLStepRange(0, 2), **options)

        yield compare, scores


@pytest.mark.parametrize("confidence", [0.95, 0.6])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_intervals_are_scipys_percentile_bootstrap(eleven_seeds, statistic, confidence):
    compare, scores = eleven_seeds
    frame = compare(statistic=statistic, confidence=confidence)
    np.testing.assert_allclose(frame["value"], STATISTICS[statistic](scores, axis=0), rtol=1e-12)
    resampled = stats.bootstrap(
        (scores,), STATISTICS[statistic], n_resamples=20_000, method="percentile", random_state=0
    )
    tail = (1 - confidence) / 2
    # Two bootstraps draw different samples: allow four standard errors of the rank, at a thousand draws.
    slack = 4 * np.sqrt(tail * (1 - tail) / 1000)
    for column, level in (("low", tail), ("high", 1 - tail)):
        least, most = np.quantile(resampled.bootstrap_distribution, [level - slack, level + slack], axis=-1)
        assert (least - 1e-12 <= frame[column].to_numpy()).all() and (frame[column].to_numpy() <= most + 1e-12).all()


def test_intervals_depend_on_the_seed_alone(eleven_seeds):
    compare, _ = eleven_seeds
    assert compare(seed=1).equals(compare(seed=1))
    assert not compare(seed=1).equals(compare(seed=2))
