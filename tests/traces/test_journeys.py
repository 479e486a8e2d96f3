"""Traces, text and video go wherever a run goes."""

import json
import pickle
import sqlite3

import numpy as np
import pytest
import sqlalchemy as sa
import zstandard

import metrana
from metrana import transfer
from metrana.model.video import Video
from metrana.query import QueryClient
from metrana.store import tables
from metrana.store.traces import trace_packing
from metrana.write.control import control_of
from metrana.write.sending.relay import RelayServer
from tests.support import journeys
from tests.traces.buffers import fetch, listed, same_bits
from tests.write.test_outages import locked

SEEN = np.random.default_rng(0).normal(size=(6, 1, 3)).astype(np.float32)
SEEN[4, 0, 1] = np.nan
FILM = Video(np.random.default_rng(0).bytes(1_100_000), "mp4", 5.0, 6)  # more than one chunk

pytestmark = pytest.mark.filterwarnings("ignore:cannot write to the store")


def play(run):
    """One episode, with two steps in each of three RL steps."""
    for rl_step in range(3):
        seen, done = SEEN[2 * rl_step :][:2], [[False], [rl_step == 2]]
        options = {"traces": {"seen": seen}, "finals": {"seen": seen + 1}}
        run.log_rollout(np.ones((2, 1)), done, rl_step=rl_step, time_axis=0, **options)
        run.log_text("said", f"at {rl_step}", env_id="env-0", env_step=2 * rl_step)
    run.log_video("camera", FILM, env_id="env-0")


def faults(store, run="run"):
    with QueryClient(store) as client:
        return client.find_non_finite(run)[["series", "env_step"]].values.tolist()


def assert_whole(store):
    episode = fetch(store)
    assert same_bits(episode.traces["seen"], SEEN[:, 0]) and same_bits(episode.final["seen"], SEEN[5, 0] + 1)
    assert (episode.texts, episode.videos) == ({"said": {0: "at 0", 2: "at 1", 4: "at 2"}}, {"camera": FILM})
    assert faults(store) == [["seen[1]", 4]]


def assert_rewound_to_the_first_rl_step(store):
    left, moved = fetch(store), fetch(store, run="run.rewound-1")
    assert same_bits(left.traces["seen"], SEEN[:2, 0]) and same_bits(moved.traces["seen"], SEEN[2:, 0])
    assert (left.final, list(moved.final), moved.first_traced_step) == ({}, ["seen"], 2)
    assert (left.texts, moved.texts) == ({"said": {0: "at 0"}}, {"said": {2: "at 1", 4: "at 2"}})
    assert (left.videos, moved.videos) == ({}, {"camera": FILM})
    assert (faults(store), faults(store, "run.rewound-1")) == ([], [["seen[1]", 4]])


def test_through_the_spool(store, impatient, tmp_path, monkeypatch):
    journeys.through_the_spool(play, store, tmp_path, monkeypatch)
    assert_whole(store)


def test_through_a_relay(file):
    journeys.through_a_relay(play, file)
    assert_whole(file)


def test_a_rewind_cuts_an_episode(store):
    with metrana.init("run", store=store) as run:
        play(run)
    with metrana.init("run", store=store, rewind_to_rl_step=0) as run:
        run.log_rollout([5], [True], rl_step=1, time_axis=None, traces={"seen": SEEN[0]})
    assert_rewound_to_the_first_rl_step(store)
    assert fetch(store, episode=1).results["episode_reward"] == 5


@pytest.mark.filterwarnings("ignore:this process is no longer the writer")
def test_a_batch_that_comes_after_a_rewind_is_cut_too(store, only_explicit_flushes):
    with metrana.init("run", store=store) as run:
        play(run)
        metrana.init("run", store=store, rewind_to_rl_step=0).close()
    assert_rewound_to_the_first_rl_step(store)


def test_copy_export_and_delete(store, file, tmp_path):
    with metrana.init("run", store=file) as run:
        play(run)
    transfer.copy_runs("run", file, store)
    assert_whole(store)
    transfer.export_runs("run", tmp_path / "export", store=store, format="parquet")
    metrana.delete_run("run", store=store)
    own = (tables.traces, tables.trace_sizes, tables.trace_faults, tables.texts, tables.videos)
    with QueryClient(store) as client, client.engine.connect() as connection:
        assert not any(connection.scalar(sa.select(sa.func.count()).select_from(table)) for table in own)
    transfer.import_path(tmp_path / "export", store=store)
    assert_whole(store)


def get_worse(run, rl_steps):
    """Each episode is worse than the one before, and is sent before the next replaces it."""
    for rl_step in rl_steps:
        run.log_rollout([-rl_step], [True], rl_step=rl_step, time_axis=None, traces={"seen": [rl_step]})
        control_of(run).secure()


def with_traces(store, run="run"):
    return sorted(episode for _, episode in listed(store, "has(trace)", run))


def test_candidates_are_replaced_through_the_spool(store, impatient, tmp_path, monkeypatch):
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path))
    run = metrana.init("run", store=store, keep=metrana.Keep(all_until_mb=0))
    get_worse(run, range(6))
    with locked(store):
        get_worse(run, range(6, 8))
        run.close()
    assert metrana.sync(store).batches and with_traces(store) == [7]


def test_candidates_are_replaced_through_a_relay_and_travel_with_a_copy(file, store):
    with metrana.init("run", store=file, keep=metrana.Keep(all_until_mb=0)) as run:
        with pickle.loads(pickle.dumps(run)) as handle:
            control_of(handle).relay_through((server := RelayServer(file)).serve)
            get_worse(handle, range(8))
            assert with_traces(file) == [0, 4, 5, 6, 7]
            transfer.copy_runs("run", file, store)
        server.close()
    assert (with_traces(file), with_traces(store)) == ([7], [0, 4, 5, 6, 7])


@pytest.mark.filterwarnings("ignore:this process is no longer the writer")
def test_what_follows_a_rewind_replaces_nothing_before_it(store, only_explicit_flushes):
    with metrana.init("run", store=store, keep=metrana.Keep(all_until_mb=0)) as run:
        get_worse(run, range(5))
        metrana.init("run", store=store, rewind_to_rl_step=2).close()
        for rl_step in range(5, 12):
            run.log_rollout([-rl_step], [True], rl_step=rl_step, time_axis=None, traces={"seen": [rl_step]})
    assert (with_traces(store), with_traces(store, "run.rewound-1")) == ([0, 1, 2], [11])  # 3 and 4 moved, and lost


def test_a_long_episode_is_stored_in_parts_and_read_by_name(file, monkeypatch):
    monkeypatch.setattr(trace_packing, "_PART_BYTES", 100)
    traces = {
        "seen": SEEN.astype(">f8"),
        "wave": SEEN * 1j,
        "none": np.zeros((6, 1, 0)),
        "big": np.full((6, 1), 2**64 - 1),
    }
    with metrana.init("run", store=file) as run:
        run.log_rollout(np.ones((6, 1)), np.zeros((6, 1)), rl_step=0, time_axis=0, traces=traces)
    assert sqlite3.connect(file).execute("SELECT count(*) FROM mt_traces").fetchone()[0] > 3
    assert all(same_bits(fetch(file).traces[name], values[:, 0]) for name, values in traces.items())
    assert (list(fetch(file, traces=["wave"]).traces), fetch(file, traces=False).traces) == (["wave"], {})


def _part(fields, count, body=b""):
    header = json.dumps({"sections": [[fields, count, False]], "reset": None}).encode()
    return zstandard.compress(header + b"\n" + body)


def _zeros(size, *, declared):
    compressor = zstandard.ZstdCompressor(level=1).compressobj(size if declared else -1)
    return b"".join([*(compressor.compress(bytes(10**6)) for _ in range(size // 10**6)), compressor.flush()])


@pytest.mark.parametrize(
    "make",
    [
        lambda: pickle.dumps(np.ones(3)),
        lambda: _part([["seen", "|O", []]], 1, bytes(24)),
        lambda: _part([["seen", "<f4", [10**8]]], 10**9),
        lambda: _part([["seen", "<f4", [-1]]], 1, bytes(24)),
        lambda: _part([["seen", "<f4", []]], 1, bytes(20))[:-2],
        lambda: _zeros(101_000_000, declared=True),
        lambda: _zeros(2_000_000, declared=False),
    ],
)
def test_damaged_or_hostile_bytes_are_refused(file, make):
    with metrana.init("run", store=file) as run:
        run.log_rollout([1], [1], rl_step=0, time_axis=None, traces={"seen": [1]})
    with sqlite3.connect(file) as connection:
        connection.execute("UPDATE mt_traces SET data = ?", [make()])
    with pytest.raises(metrana.MetranaStoreError, match="a stored trace is damaged"):
        fetch(file)
    assert fetch(file, traces=False).results["episode_reward"] == 1
