"""Histograms and system metrics go wherever a run goes."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

import metrana
from metrana import MetranaWarning, plot, transfer
from metrana.cli import main
from metrana.model.histograms import Bins, histogram_of_values
from metrana.query import QueryClient
from metrana.store.records import wire
from metrana.store.records.histograms import HistogramRow, Histograms
from metrana.store.records.system_points import SystemPoint, SystemPoints
from metrana.write.control import control_of
from tests.summaries.test_journeys import vetted
from tests.support import journeys

pytestmark = pytest.mark.filterwarnings("ignore:cannot write to the store")

CORES = "system/cpu_cores_used"


def play(run):
    for rl_step in range(3):
        run.log_rl_episode("episode_reward", 1, rl_step=rl_step)
        run.log_histogram("x", [rl_step, rl_step + 1, np.nan], step=100 * rl_step)
        entry = SystemPoints, 1, SystemPoint(CORES, "{}", 30 * rl_step, rl_step, 1, 1, rl_step)
        control_of(run).log(lambda calls, entry=entry: calls.add([entry]))


def means(store, run="run", name="x"):
    with QueryClient(store) as client:
        return client.fetch_histograms(run, name, buckets_count=5000)["mean"].to_dict()


def assert_holds(store, rl_steps=(0, 1, 2), run="run"):
    assert means(store, run) == {100 * at: at + 0.5 for at in rl_steps}
    with QueryClient(store) as client:
        assert client.list_histograms(run).query("name == 'x'")["non_finite"].tolist() == [len(rl_steps)]
        assert client.fetch_float_series(run, CORES)[CORES].tolist() == list(rl_steps)


def test_through_the_spool(store, impatient, tmp_path, monkeypatch):
    journeys.through_the_spool(play, store, tmp_path, monkeypatch)
    assert_holds(store)


@pytest.mark.slow
def test_through_an_offline_folder_with_a_rewind_and_then_a_server(file, folder, team_servers, monkeypatch):
    with metrana.init("run") as run:
        play(run)
    with metrana.init("run", rewind_to_rl_step=1) as run:
        run.log_histogram("y", [4])
    with metrana.init("run", resume_strategy="allow") as run:
        run.log_histogram("y", [5])
    monkeypatch.delenv("METRANA_OFFLINE")
    metrana.sync(url := team_servers.serve(file), folder=folder)
    assert means(url, name="y") == {0: 4, 1: 5}
    assert means(url) == {0: 0.5, 100: 1.5}
    assert_holds(url, [2], "run.rewound-1")


@pytest.mark.filterwarnings("ignore:this process is no longer the writer")
@pytest.mark.parametrize("is_late", [False, True])
def test_a_rewind_moves_the_later_ones(store, only_explicit_flushes, is_late):
    journeys.through_a_rewind(play, store, is_late=is_late)
    assert_holds(store, [0])
    assert_holds(store, [1, 2], "run.rewound-1")


def test_copy_export_and_delete(store, file, tmp_path):
    with metrana.init("run", store=file) as run:
        play(run)
        run.log_histogram("empty", [np.nan])
    transfer.copy_runs("run", file, store)
    assert_holds(store)
    transfer.export_runs("run", tmp_path / "export", store=store)
    metrana.delete_run("run", store=store)
    transfer.import_path(tmp_path / "export", store=store)
    assert_holds(store)
    assert transfer.copy_runs("run", file, store) == [transfer.Transferred("run", 0)]


def test_the_commands_and_the_plot(file):
    def printed(*arguments):
        result = CliRunner().invoke(main, [*arguments, "--store", str(file)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    with metrana.init("run", store=file) as run:
        play(run)
        run.log_histogram("y", [1], labels={"agent": "red"})
    assert "agent=red" in printed("histograms", "run")
    rows = json.loads(printed("histograms", "run", "x", "--steps", "100:", "--buckets", "1", "--format", "json"))
    assert [(row["step"], row["median"], row["nan"]) for row in rows] == [(100, 2, 2)]
    assert json.loads(printed("system", "run", "--format", "json")) == [
        {"series": CORES, "last": 2, "avg": 1, "min": 0, "max": 2}
    ]
    printed("fork", "run", "fork", "--rl-step", "1")
    assert means(file, "fork") == {0: 0.5, 100: 1.5}
    with QueryClient(file) as client:
        assert not client.list_metric_definitions("fork", prefixes="system/")
        ax = plot.histograms(client.fetch_histograms("run", "x", bins=[0, 1, 2, 3]), Figure().subplots())
    assert ax.collections[0].get_array().filled(0).tolist() == [[0.5, 0, 0], [0.5, 0.5, 0], [0, 0.5, 1]]
    assert [len(line.get_xdata()) for line in ax.lines if line.get_gid() == "nan"] == [3]


ROW = HistogramRow("x", 0, "{}", 0, 0, 0, *histogram_of_values(np.array([1.0, 2.0])))


@pytest.mark.parametrize(
    "records",
    [
        *(
            Histograms([ROW._replace(**changes)])
            for changes in (
                {"step": -1},
                {"nan": -1},
                {"size": 3.0},
                {"low": 0.0},
                {"mean": None},
                {"labels": '{ "a":"b"}'},
                {"data": b"not zstd"},
                {"data": Bins(*np.array([[1.0, 2], [2, 1], [1, 1]])).pack()},
                {"data": Bins(*np.ones((3, 20_000))).pack()},
            )
        ),
        SystemPoints([SystemPoint("loss", "{}", 0, 0, 0, 0, 1.0)]),
        SystemPoints([SystemPoint(CORES, "{}", -1, 0, 0, 0, 1.0)]),
    ],
)
def test_a_server_refuses_what_no_call_could_have_made(records):
    assert vetted(Histograms([ROW])).get(Histograms).rows == [ROW]
    with pytest.raises(wire.DamagedBatchError):
        vetted(records)


def write_events(folder, suffix, steps, offset=0):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder), filename_suffix=suffix) as writer:
        for step in steps:
            writer.add_histogram("x", np.array([step + offset, step + offset + 1.0]), 100 * step)
            writer.add_scalar("loss", step + offset, step)


def test_from_event_files_with_a_restart(store, tmp_path):
    write_events(tmp_path / "run", ".a", range(6))
    transfer.import_path(tmp_path / "run", store=store)
    write_events(tmp_path / "run", ".b", [3, 4], offset=10)
    with pytest.warns(MetranaWarning, match="move to run.rewound"):
        transfer.import_path(tmp_path / "run", store=store)
    transfer.import_path(tmp_path / "run", store=store)
    assert means(store) == {0: 0.5, 100: 1.5, 200: 2.5, 300: 13.5, 400: 14.5}
    assert means(store, "run.rewound-1").items() >= {300: 3.5, 400: 4.5, 500: 5.5}.items()


def test_from_one_event_file_that_starts_again(file, tmp_path):
    write_events(tmp_path / "run", "", [*range(6), 0, 1, 2])
    with pytest.warns(MetranaWarning, match="move to run.rewound"):
        transfer.import_path(tmp_path / "run", store=file)
    assert (list(means(file)), len(means(file, "run.rewound-1"))) == ([0, 100, 200], 6)


@pytest.mark.slow
def test_from_torchs_and_tensorflows_forms_in_a_file_without_scalars_that_grows(file, tmp_path):
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.histogram.summary_v2 import histogram_pb
    from torch.utils.tensorboard import SummaryWriter

    values = np.random.default_rng(0).normal(3, 1, 5000)
    with SummaryWriter(str(tmp_path / "run")) as writer:
        writer.add_histogram("torch", values, 7)
        writer.flush()
        transfer.import_path(tmp_path / "run", store=file)
        writer.file_writer.add_summary(Summary.FromString(histogram_pb("tf", values).SerializeToString()), 7)
        writer.add_histogram_raw("broken", 0, 1, 1, 0, 0, [1], [-1], 7)
    with pytest.warns(MetranaWarning, match="left out the histogram 'broken'"):
        transfer.import_path(tmp_path / "run", store=file)
    with QueryClient(file) as client:
        for name in ("torch", "tf"):
            row = client.fetch_histograms("run", name).loc[7]
            assert row[["count", "min", "max"]].tolist() == pytest.approx([5000, values.min(), values.max()])
            assert row[["mean", "std", "median"]].tolist() == pytest.approx([3, 1, 3], abs=0.05)
