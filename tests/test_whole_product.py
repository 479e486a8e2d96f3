"""A short way through every dependency. It also runs on their oldest admitted versions, and on the newest Python."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import gymnasium
import pandas as pd
import psycopg
import pytest

import metrana
from metrana import plot
from metrana.integrations.gymnasium import MetranaVectorWrapper
from metrana.query import QueryClient, RLStepRange
from metrana.transfer import export_runs, import_path

LENGTH = "episode_length(scale=EPISODE):sum"


@pytest.fixture(scope="module")
def trained(new_store):
    store = new_store()
    with metrana.init("run", store=store, config={"seed": 1}) as run:
        envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4)
        envs = MetranaVectorWrapper(envs, run, steps_per_rl_step=20, env_attributes=lambda env, _: {"g": env.gravity})
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(200):
            envs.step(envs.action_space.sample())
        envs.close()
    return store


def episodes(store):
    with QueryClient(store) as client:
        summaries = ["reward(scale=ENV_STEP):sum", LENGTH]
        return client.fetch_rl_episodes("run", completed=True, filter="attr(g) > 9", series_summaries=summaries)


def test_the_databases_are_ones_that_the_readme_admits(postgres_server):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    claim = re.search(r"SQLite must be 3\.(\d+)\s+or\s+later.*?Postgres\D+(\d+)\s+or\s+later", readme, re.DOTALL)
    with psycopg.connect(postgres_server.url()) as connection:
        used = [sqlite3.sqlite_version_info[1], connection.info.server_version // 10_000]
    for version, oldest in zip(used, map(int, claim.groups()), strict=True):
        assert version == oldest if os.environ.get("METRANA_TEST_OLDEST") else version >= oldest


def test_logging_and_reading(trained, tmp_path):
    found = episodes(trained)
    assert len(found) > 10
    assert found.iloc[:, -2].tolist() == found.iloc[:, -1].tolist()  # CartPole pays 1 a step
    with QueryClient(trained) as client:
        curve = client.aggregate_rl_episodes("run", LENGTH, RLStepRange(), aggregations=["avg", "std", "p90"])
        whole = pd.read_sql(client.sql.aggregate_episodes("run", LENGTH), client.engine)
    assert curve["episodes"].sum() == whole["episodes"].item() == len(found)
    assert plot.aggregate(curve).lines


def test_export_and_import(trained, tmp_path):
    export_runs("run", tmp_path / "export", store=trained, format="parquet")
    import_path(tmp_path / "export", store=tmp_path / "copy.db")
    assert episodes(tmp_path / "copy.db").equals(episodes(trained))


def test_the_portal_starts_and_answers(trained):
    command = [sys.executable, "-u", "-m", "metrana", "ui", "--store", trained, "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            lines = []
            for line in server.stdout:
                lines.append(line)
                if address := re.search(r"http://127\.0\.0\.1:\d+", line):
                    break
            assert address, "".join(lines)
            body = json.dumps({"workspace": "default", "project": "default", "run": "run"}).encode()
            request = urllib.request.Request(
                f"{address[0]}/v1/rl-environments:list", body, {"Content-Type": "application/json"}
            )
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert json.load(direct.open(request))["totalCount"] == "4"
            assert "/v1/rl-environments:list" in json.load(direct.open(f"{address[0]}/openapi.json"))["paths"]
        finally:
            server.kill()
