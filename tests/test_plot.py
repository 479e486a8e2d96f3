import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import metrana
from metrana import plot
from metrana.query import (
    ENV_ID,
    Bins,
    Episode,
    QueryClient,
    QueryTypeError,
    QueryValueError,
    RLStepRange,
    SeriesSummary,
)

pytestmark = pytest.mark.filterwarnings("ignore::metrana.query.NonFiniteWarning")

IDS = ["env-10", "env-2", "env-1"]
RETURNS = "ret(scale=EPISODE):avg"
HOSTILE = r"_$\undefined{$"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    store = tmp_path_factory.mktemp("plot") / "metrana.db"
    with metrana.init("a", store=store) as run:
        run.log_env_attributes("env-1", {"mass": 1})
        run.log_env_attributes("env-2", {"mass": 3})
        for step in (0, 1, 2, 6):
            run.log_rl_episode("ret", [step + 10.0, step + 2.0, step + 0.0], rl_step=step, env_id=IDS)
        run.log_rl_environment_step("r", [1, 3, np.nan, np.nan, 5, np.inf, -np.inf, 2], 0, episode=0, env_id="env-1")
        run.log("loss", [4.0, np.nan, 2.0, 1.0])
    with metrana.init("b", store=store) as run:
        run.log_rl_episode("ret", [0.0], rl_step=0, env_id=["env-1"])
    with metrana.init(HOSTILE, store=store) as run:
        run.log_rl_episode(HOSTILE, 1.0, rl_step=0, env_id=HOSTILE)
    with QueryClient(store) as client:
        yield client


@pytest.fixture
def ax():
    return Figure().subplots()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def points(line):
    return line.get_xydata().tolist()


def band_at(band, x):
    heights = [y for path in band.get_paths() for position, y in path.vertices if position == x]
    return min(heights), max(heights)


def test_aggregate_draws_the_mean_with_its_bands(client, ax):
    aggregations = ["median", "std", "avg", "min", "max"]
    frame = client.aggregate_rl_env_series("a", RETURNS, RLStepRange(), aggregations=aggregations)
    before = frame.copy()
    assert plot.aggregate(frame, ax=ax) is ax
    mean, median = ax.lines
    assert points(mean) == [[0, 4], [1, 5], [2, 6], [6, 10]]
    assert points(median) == [[0, 2], [1, 3], [2, 4], [6, 8]]
    extremes, spread = ax.collections
    assert band_at(extremes, 1) == (1, 11)
    assert band_at(spread, 1) == pytest.approx((5 - 28**0.5, 5 + 28**0.5))
    assert legend(ax) == ["avg", "min to max", "avg ± std", "median"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("RL step", "Ret\nmean across environments")
    assert frame.equals(before)


def test_opposite_quantiles_are_a_band(client, ax):
    frame = client.aggregate_rl_episodes("a", RETURNS, RLStepRange(), aggregations=["p25", "median", "p75"])
    plot.aggregate(frame, ax=ax)
    assert band_at(ax.collections[0], 0) == (1, 6)
    assert legend(ax) == ["median", "p25 to p75"]
    assert ax.get_ylabel().endswith("median across episodes")


@pytest.mark.parametrize(
    ("grouping", "expected"),
    [
        ("mass", {"mass: 1": 0, "mass: 3": 2, "mass: (unset)": 10}),
        (Bins("mass", [0, 2]), {"mass: [0.0, 2.0)": 0, "mass: (unset)": 6}),
    ],
)
def test_each_group_is_a_line_even_without_a_key(client, ax, grouping, expected):
    plot.aggregate(client.aggregate_rl_env_series("a", RETURNS, RLStepRange(), group_by=grouping), ax=ax)
    assert dict(zip(legend(ax), (line.get_ydata()[0] for line in ax.lines), strict=True)) == expected


def test_skipped_points_are_counted_on_the_chart(client, ax):
    plot.aggregate(client.aggregate_rl_env_series("a", "r(scale=ENV_STEP):avg", RLStepRange()), ax=ax)
    assert ax.get_title("right") == "4 NaN or infinite points left out"
    assert ax.lines[0].get_marker() == "o"  # or its single point would not show


def test_buckets_mark_what_was_not_finite(client, ax):
    frame = client.fetch_rl_env_float_series_buckets("a", "env-1", "r(scale=ENV_STEP)", at=Episode(0), buckets_count=4)
    plot.buckets(frame, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0.5, 2], [2.5, np.nan], [4.5, 5], [6.5, 2]])
    marks = {line.get_gid(): list(line.get_xdata()) for line in ax.lines[1:]}
    assert marks == {"nan": [2.5], "inf": [4.5], "neg_inf": [6.5]}
    assert band_at(ax.collections[0], 0.5) == (1, 3)
    assert set(legend(ax)) == {"env-1", "min to max", "NaN", "+inf", "-inf"}
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Environment step", "r")


def test_run_level_frames(client):
    left, right = Figure().subplots(2)
    plot.buckets(client.fetch_float_series_buckets("a", "loss(scale=ML_STEP)"), ax=left)
    assert legend(left) == ["a", "NaN"]
    plot.aggregate(client.aggregate_run_series({"g": ["a"]}, "loss(scale=ML_STEP)", aggregations=["avg"]), ax=right)
    np.testing.assert_array_equal(points(right.lines[0]), [[0, 4], [1, np.nan], [2, 2], [3, 1]])


def test_heatmap_has_natural_rows_and_leaves_gaps_blank(client, ax):
    plot.heatmap(client.aggregate_rl_env_series("a", RETURNS, RLStepRange(), group_by=ENV_ID), ax=ax)
    (mesh,) = ax.collections
    assert [label.get_text() for label in ax.get_yticklabels()] == ["env-1", "env-2", "env-10"]
    assert mesh.get_array().reshape(3, -1).tolist() == [[0, 1, 2, None, 6], [2, 3, 4, None, 8], [10, 11, 12, None, 16]]
    assert mesh.get_coordinates()[0, :, 0].tolist() == [-0.5, 0.5, 1.5, 2.5, 5.5, 6.5]


def test_comparison_draws_the_interval(client, ax):
    frame = client.compare_runs({"both": ["a", "b"]}, RETURNS, RLStepRange(), statistic="mean", min_runs=1)
    plot.comparison(frame, ax=ax)
    assert points(ax.lines[0])[:2] == [[0, 2], [1, 5]]
    assert band_at(ax.collections[0], 0) == (0, 4)
    assert legend(ax) == ["both (1 to 2 runs)", "95% bootstrap interval"]
    assert ax.get_ylabel() == "Ret\nmean across runs"


def test_names_are_never_mathematics(client):
    series = SeriesSummary(HOSTILE, "avg").with_scale("EPISODE")
    each = client.aggregate_rl_env_series(HOSTILE, series, RLStepRange(), group_by=ENV_ID)
    figure = Figure(figsize=(4, 3))
    axes = figure.subplots(4)
    plot.aggregate(each, ax=axes[0])
    plot.heatmap(each, ax=axes[1])
    plot.comparison(client.compare_runs({HOSTILE: [HOSTILE]}, series, RLStepRange()), ax=axes[2])
    selector = metrana.query.SeriesQuery(HOSTILE).with_scale("EPISODE")
    plot.buckets(client.fetch_rl_env_float_series_buckets(HOSTILE, HOSTILE, selector), ax=axes[3])
    figure.savefig(io.BytesIO(), format="png")  # mathtext would raise here
    assert legend(axes[0]) == legend(axes[3]) == [HOSTILE]


@pytest.mark.parametrize("draw", [plot.aggregate, plot.heatmap])
def test_an_empty_result_says_so(client, ax, draw):
    draw(client.aggregate_rl_env_series("a", RETURNS, RLStepRange(50, 60), group_by=ENV_ID), ax=ax)
    assert [text.get_text() for text in ax.texts] == ["No data"]


def test_the_wrong_frame_is_refused(client, ax):
    curve = client.aggregate_rl_env_series("a", RETURNS, RLStepRange())
    for draw, frame, advice in [
        (plot.heatmap, curve, "group_by=ENV_ID"),
        (plot.buckets, curve, "fetch_rl_env_float_series_buckets"),
        (plot.comparison, curve, "compare_runs"),
        (plot.aggregate, client.aggregate_rl_episodes("a", RETURNS, group_by="mass"), "x_range"),
    ]:
        with pytest.raises(QueryValueError, match=advice):
            draw(frame, ax=ax)
    with pytest.raises(QueryTypeError, match="not list"):
        plot.aggregate([1, 2], ax=ax)


def test_a_bucket_is_drawn_at_its_middle(client, ax):
    frame = client.aggregate_rl_episodes(
        "a", RETURNS, RLStepRange(), aggregations=["avg", "min", "max"], bucket_width=4
    )
    plot.aggregate(frame, ax=ax)
    assert points(ax.lines[0]) == [[1.5, 5], [5, 10]]  # the run ends at 6, within the second bucket
    assert band_at(ax.collections[0], 5) == (6, 16)


def test_terms_stack_up_and_down_under_readable_labels(tmp_path, ax):
    with metrana.init("terms", store=tmp_path / "terms.db") as run:
        for step, slip in enumerate([-1, 4]):
            terms = {"terms/a": 2, "terms/b": 3, "terms/slip": slip, "episode_reward": 5 + slip}
            run.log_rl_episode(terms, rl_step=step, labels={"agent": "red"}, evaluation=True)
    with QueryClient(tmp_path / "terms.db") as client:
        frame = client.aggregate_rl_episodes("terms", "terms/*:avg", RLStepRange(), evaluation=True)
        selector = 'episode_reward(scale=EPISODE, filter=(agent="red", evaluation="true")):max'
        whole = client.aggregate_rl_episodes("terms", selector, RLStepRange())
    plot.stacked(frame, ax=ax)
    assert [[band_at(area, x) for x in (0, 1)] for area in ax.collections] == [
        [(0, 2), (0, 2)],
        [(2, 5), (2, 5)],
        [(5, 5), (5, 9)],
        [(-1, 0), (0, 0)],
    ]
    assert points(ax.lines[0]) == [[0, 4], [1, 9]]
    assert legend(ax) == ["total", "terms/a", "terms/b", "terms/slip"]
    assert ax.get_ylabel() == "Terms\nmean across episodes"
    label = plot.aggregate(whole, ax=Figure().subplots()).get_ylabel()
    assert label == "Episode reward (maximum, agent red, evaluation)\nmean across episodes"
    with pytest.raises(QueryValueError, match="several series"):
        plot.stacked(whole, ax=ax)


@pytest.mark.parametrize("kind", ["episodes", "environments", "steps", "runs", "comparison", "stacked"])
def test_a_line_breaks_where_every_point_was_nan(tmp_path, ax, kind):
    values = [1, 2, np.nan, 4, 5]
    with metrana.init("run", store=tmp_path / "db") as run:
        run.log("loss", values)
        for step, value in enumerate(values):
            run.log_rl_environment_step("reward", value, step, episode=0)
            run.log_rl_episode({"terms/a": value, "terms/b": 0}, rl_step=step)
    with QueryClient(tmp_path / "db") as client:
        draw, frame = {
            "episodes": (plot.aggregate, client.aggregate_rl_episodes("run", "terms/a:avg", RLStepRange())),
            "environments": (plot.aggregate, client.aggregate_rl_env_series("run", "reward:avg", RLStepRange())),
            "steps": (plot.aggregate, client.aggregate_rl_episode_steps("run", "reward:avg")),
            "runs": (plot.aggregate, client.aggregate_run_series({"all": ["run"]}, "loss")),
            "comparison": (plot.comparison, client.compare_runs({"all": ["run"]}, "terms/a:avg")),
            "stacked": (plot.stacked, client.aggregate_rl_episodes("run", "terms/*:avg", RLStepRange())),
        }[kind]
    np.testing.assert_array_equal(draw(frame, ax).lines[0].get_xydata(), list(enumerate(values)))
