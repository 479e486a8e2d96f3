"""Histograms, against NumPy on the values themselves."""

import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, QueryNotFoundError, QueryValueError
from metrana.query import QueryClient, StepRange

QUANTILES = {"p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}
SHAPES = {
    "normal": lambda rng: rng.normal(rng.normal(), 1 + rng.random(), 2000).astype(np.float32),
    "narrow": lambda rng: 1e6 + rng.normal(0, 1e-4, 2000),
    "outlier": lambda rng: np.append(rng.normal(0, 1e-3, 1999), 1e9),
    "mostly_zero": lambda rng: rng.exponential(size=2000) * (rng.random(2000) < 0.2),
    "actions": lambda rng: rng.integers(0, 6, (50, 40)),
    "flags": lambda rng: rng.random(7) < 0.5,
    "constant": lambda rng: np.full(3, -0.3),
    "tiny": lambda rng: rng.normal(0, 1e-300, 100),
}


def fetch(store, name, **arguments):
    with QueryClient(store) as client:
        return client.fetch_histograms("run", name, **arguments)


def test_merged_counts_and_moments_are_those_of_the_values(store):
    rng = np.random.default_rng(0)
    logged = {name: [make(rng) for _ in range(6)] for name, make in SHAPES.items()}
    with metrana.init("run", store=store) as run:
        for name, several in logged.items():
            for values in several:
                run.log_histogram(name, values)
    for name, several in logged.items():
        for buckets_count, bins in ((6, 128), (2, 64), (1, 5)):
            frame = fetch(store, name, buckets_count=buckets_count, bins=bins)
            assert frame.index.tolist() == list(range(0, 6, 6 // buckets_count))
            assert len(frame.attrs["edges"]) <= bins + 1
            for values, row in zip(
                np.reshape(several, (buckets_count, -1)).astype(float), frame.itertuples(), strict=True
            ):
                assert row.counts == np.histogram(values, frame.attrs["edges"])[0].tolist(), name
                assert (sum(row.counts), row.count, row.min, row.max) == (
                    len(values),
                    len(values),
                    min(values),
                    max(values),
                )
                scale = np.abs(values).max()
                assert [row.mean / scale, row.std / scale] == pytest.approx(
                    [np.mean(values / scale), np.std(values / scale)], 1e-5, 1e-15
                )
                for column, share in QUANTILES.items():
                    slack = 0 if buckets_count == 6 else 0.025
                    least, most = np.quantile(values, [share - slack, share + slack], method="inverted_cdf")
                    assert least <= getattr(row, column) <= most, (name, column)


def test_a_long_run_gives_a_bounded_answer(file):
    values = np.random.default_rng(1).normal(np.linspace(0, 5, 450)[:, None], 1, (450, 200))
    with metrana.init("run", store=file) as run:
        for step, row in enumerate(values):
            run.log_histogram("x", row, step * 1000)
    assert len(frame := fetch(file, "x")) <= 200 and frame["histograms"].sum() == 450
    whole = fetch(file, "x", buckets_count=1)
    assert whole["counts"][0] == np.histogram(values, whole.attrs["edges"])[0].tolist()
    assert whole.iloc[0][list(QUANTILES)].tolist() == pytest.approx(
        np.quantile(values, [*QUANTILES.values()]), abs=0.02
    )
    assert fetch(file, "x", x_range=StepRange(1000, 3000))["mean"].tolist() == pytest.approx(values[1:4].mean(axis=1))
    assert fetch(file, "x", x_range=StepRange(1, 2)).empty


def test_what_is_not_finite_is_counted_and_what_is_huge_does_not_overflow(store):
    largest = np.finfo(float).max
    with metrana.init("run", store=store) as run:
        for values in ([np.nan, np.inf, 1, -np.inf, np.nan, 3], [np.nan], [], [-largest, largest, largest]):
            run.log_histogram("x", values)
    frame = fetch(store, "x")
    assert frame[["count", "nan", "inf", "neg_inf"]].values.tolist() == [
        [2, 2, 1, 1],
        [0, 1, 0, 0],
        [0] * 4,
        [3, 0, 0, 0],
    ]
    assert frame["mean"].tolist() == pytest.approx([2, np.nan, np.nan, largest / 3], nan_ok=True)
    assert frame["counts"].map(sum).tolist() == [2, 0, 0, 3]
    with QueryClient(store) as client:
        assert client.list_histograms("run").values.tolist() == [["x", {}, 4, 0, 3, 5]]


def test_ready_made_bins_come_back_and_are_shared_out_by_width(file):
    with metrana.init("run", store=file) as run:
        run.log_histogram("x", edges=[0, 1, 3, 7, np.inf], counts=[2, 0, 8, 0])
        run.log_histogram("x", edges=[0.5, 0, 1, 1e308], counts=[0, 1, 1], stats=(0.5, 1.5, 2, 2.5))
    assert fetch(file, "x", bins=[0, 1, 3, 7])["counts"].tolist() == [[2, 0, 8], [1, 1, 0]]
    assert fetch(file, "x", bins=[0.5, 4, 5])["counts"][0] == [3, 2]
    frame = fetch(file, "x")
    assert frame[["min", "max", "mean"]].values.tolist() == [[0, 7, 4.1], [0.5, 1.5, 1]]
    assert [frame["median"][0], frame["std"][1]] == pytest.approx([4.5, 0.5])


def test_steps_carry_on_after_a_resume_and_labels_keep_histograms_apart(store):
    with metrana.init("run", store=store) as run:
        run.log_histogram("x", [9], 4)
        run.log_histogram("x", [1], 4)
        run.log_histogram("x", [2])
        run.log_histogram("x", [7], evaluation=True)
    with metrana.init("run", store=store, resume_strategy="allow"):
        metrana.log_histogram("x", [3])
        metrana.log_histogram("x", [5], 6, labels={"agent": 1})
    assert fetch(store, "x")["mean"].to_dict() == {4: 1, 5: 2, 6: 4}
    assert fetch(store, "x", labels={"agent": 1})["mean"].to_dict() == {6: 5}
    assert fetch(store, "x", evaluation=True)["mean"].to_dict() == {0: 7}
    with pytest.raises(QueryNotFoundError, match=r"x\{agent=1\}"):
        fetch(store, "x", labels={"agent": 2})
    with pytest.raises(QueryNotFoundError, match="no histogram 'y'"):
        fetch(store, "y")
    with pytest.raises(QueryValueError, match="rising"):
        fetch(store, "x", bins=[1, 1])


@pytest.mark.slow
def test_tensors(file):
    torch = pytest.importorskip("torch")
    with metrana.init("run", store=file) as run:
        run.log_histogram("x", torch.nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 6.0]], dtype=torch.bfloat16)))
        counts, edges = torch.histogram(torch.tensor([0.0, 1, 1, 4]), 2)
        run.log_histogram("x", edges=edges, counts=counts, step=torch.tensor(5))
    assert fetch(file, "x")["mean"].to_dict() == {0: 3, 5: 1.5}


def test_bad_input_is_refused_and_nothing_is_stored(file):
    with metrana.init("run", store=file) as run:
        for arguments, cause in [
            ({}, "either values"),
            ({"values": [1], "counts": [1]}, "either values"),
            ({"values": ["a"]}, "real numbers"),
            ({"values": [1j]}, "real numbers"),
            ({"values": range(10**12)}, "limit"),
            ({"values": [1], "step": -1}, "step"),
            ({"values": [1], "timestamp": [1, 2]}, "one time"),
            ({"edges": [0, 1], "counts": [1, 2]}, r"\[n \+ 1\]"),
            ({"edges": [1, 0], "counts": [1]}, "rising"),
            ({"edges": [0, np.inf], "counts": [1]}, "finite"),
            ({"edges": [0, 1], "counts": [np.nan]}, "counts"),
            ({"edges": [0, 1], "counts": [1], "stats": (1, 0, 0, 0)}, "stats"),
            ({"edges": range(10_002), "counts": np.ones(10_001)}, "limit"),
        ]:
            with pytest.raises(MetranaValidationError, match=cause):
                run.log_histogram("x", **arguments)
    with QueryClient(file) as client:
        assert client.list_histograms("run").empty
