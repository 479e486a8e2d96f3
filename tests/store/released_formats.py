"""What each release stored, on each database. Run this module to add the current format's.

`NNNN` is a small store with every kind of row, and `NNNN.history` a larger one with that release's answers beside it.
`NNNN.spool` and `NNNN.run.pickle` belong to the small store's run "sample".
"""

import gzip
import json
import math
import os
import pickle
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psycopg

import metrana
from metrana.store.databases.engine import new_engine
from metrana.store.formats.revisions import REVISIONS, revision_of
from metrana.store.location import StoreLocation
from metrana.write.lifecycle import system_monitor
from tests.store.saved_answers import answers, write_history
from tests.support.postgres import PostgresServer, find_programs

FOLDER = Path(__file__).with_name("formats")
RELEASED = sorted(path.name.partition(".")[0] for path in FOLDER.glob("????.sqlite.gz"))
PICKLED_PATH = "/the/store.db"
REWARDS = [0.1, -0.0, math.inf, math.nan, 1e308, *range(95)]
OBSERVATIONS = np.array([[1, 2, 3], [4, 5, 6]], dtype=np.float16)


def write_sample(store):
    """Every kind of row: flat and strided segments, gaps, plain points, attributes, a rewound sibling, roll-ups."""
    with metrana.init("sample", store=store, config={"seed": 7}, tags=["kept"]) as run:
        run.log_env_attributes("long", {"map": "maze"}, episode=0)
        for step, reward in enumerate(REWARDS):
            run.log_rl_environment_step("reward", reward, step, episode=0, env_id="long", timestamp=1000 + step)
            run.log_rl_environment_step("reward", reward, step // 50, episode=step, env_id="short")
        run.log_rl_environment_step("speed", [1, 2], 0, episode=None, env_step=[3, 9], env_id="long")
        run.log_rl_episode("return", 2.5, 99, env_id="long", evaluation=True)
        run.log("loss", [3.0, 2.0])
        run.log_rl_environment_step("reward", 5.0, 100, episode=1, env_id="long")
    metrana.init("sample", store=store, resume_strategy="allow", rewind_to_rl_step=99).close()
    with metrana.init("wide", store=store) as run:
        for step in range(16):
            run.log_rl_environment_step("reward", [[step] * 17] * 16, step, episode=0, env_id=list("abcdefghijklmnop"))
    with metrana.init("traced", store=store) as run:  # since format 0002
        ends, seen = [[False], [True]], {"observation": OBSERVATIONS[:, None]}
        run.log_rollout([[1.0], [2.0]], ends, rl_step=0, time_axis=0, traces=seen, attributes={"mass": [9.5]})
        run.log_text("note", "kept", env_id="env-0", episode=0)
        _log_histogram_and_event(run)  # since format 0003, as are the two runs below
    metrana.init("forked", store=store, fork_from="traced", fork_at_rl_step=0).close()
    with mock.patch.object(system_monitor, "INTERVAL_SECS", 0.5), metrana.init("measured", store=store):
        time.sleep(2)


def _log_histogram_and_event(run):
    run.log_histogram("weights", [1.0, 2.5, math.nan], step=0)
    run.log_event("checkpoint", "model.pt")


def assert_histogram_event_and_summaries(client, run, environment):
    assert client.fetch_histograms(run, "weights")[["count", "max", "nan"]].to_numpy().tolist() == [[2, 2.5, 1]]
    assert ["checkpoint", "model.pt"] in client.fetch_events(run)[["kind", "text"]].to_numpy().tolist()
    greatest = client.fetch_rl_env_points(run, "observation[1]/max(scale=EPISODE)", environments=environment)
    assert greatest["value"].tolist() == [5]


def restore(name, store):
    if "://" not in store:
        Path(store).write_bytes(_load(f"{name}.sqlite"))
        return
    with psycopg.connect(store) as connection:
        connection.execute(_load(f"{name}.postgres.sql"))


def format_of(store):
    engine = new_engine(StoreLocation.of(store), "read")
    with engine.connect() as connection:
        revision = revision_of(connection)
    engine.dispose()
    return revision


def saved_answers_of(revision):
    return json.loads(_load(f"{revision}.history.json"))


def _load(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())


def _save(name, data):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def save_store(name, write):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "sample.db"))
        _save(f"{name}.sqlite", path.read_bytes())
    with PostgresServer() as server:
        write(server.url())
        command = [find_programs() / "pg_dump", "--rows-per-insert=1000", "--no-owner", server.url()]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Without its settings, psql commands and schema name, the dump loads into any schema.
    lines = [line for line in dump.splitlines() if not line.startswith(("--", "\\", "SET ", "SELECT pg_catalog.set_c"))]
    _save(f"{name}.postgres.sql", "\n".join(lines).replace("public.", "").encode())


def save_history(revision):
    save_store(f"{revision}.history", write_history)
    with tempfile.TemporaryDirectory() as folder:
        restore(f"{revision}.history", path := f"{folder}/history.db")
        _save(f"{revision}.history.json", json.dumps(answers(path)).encode())


def save_spool(revision):
    """What a job logs while the store is locked."""
    shutil.rmtree(spool := FOLDER / f"{revision}.spool", ignore_errors=True)
    os.environ["METRANA_SPOOL"] = str(spool)
    with tempfile.TemporaryDirectory() as folder:
        restore(revision, path := f"{folder}/sample.db")
        run = metrana.init("sample", store=path, resume_strategy="allow")
        lock = sqlite3.connect(path, isolation_level=None)
        lock.execute("BEGIN IMMEDIATE")
        run.log_env_attributes("new", {"mass": 9.5}, episode=0)
        run.log_rl_environment_step(
            "speed", [3, 4], 100, episode=None, env_step=[10, 12], env_id="long", timestamp=10**12
        )
        run.log_rl_environment_step({"a": [[0.1, -0.0]], "b": [[math.inf, 2]]}, rl_step=100, episode=0, env_id=["new"])
        seen = {"observation": OBSERVATIONS[:, None]}
        run.log_rollout([[1.0], [2.0]], [[False], [True]], rl_step=100, time_axis=0, env_id=["traced"], traces=seen)
        run.log_text("note", "kept", env_id="traced", episode=0)
        _log_histogram_and_event(run)
        run.log_rl_episode("return", 7.5, 101, env_id="new")
        run.log("loss", 1.0, step=2)
        run.log_attributes("best", "so far")
        run.add_tags("late")
        run.close("failed")


def save_pickle(revision):
    """Protocol 0 is text, so that a test can put its own store's path in place of this one."""
    with tempfile.TemporaryDirectory() as folder:
        restore(revision, path := f"{folder}/sample.db")
        with metrana.init("sample", store=path, resume_strategy="allow") as run:
            pickled = pickle.dumps((run, metrana.init("off", disabled=True)), protocol=0)
        identity = [socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
    pickled = pickled.replace(path.encode(), PICKLED_PATH.encode())
    for text in identity:
        pickled = pickled.replace(f"V{text}\n".encode(), b"Velsewhere\n")
    (FOLDER / f"{revision}.run.pickle").write_bytes(pickled)


if __name__ == "__main__":
    os.environ["METRANA_PROVENANCE"] = "0"  # it would name this machine
    save_store(REVISIONS[-1], write_sample)
    for save in (save_history, save_pickle, save_spool):
        save(REVISIONS[-1])
