"""A small store of each released format, on each database. Run this module to add the current format's."""

import gzip
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psycopg

import metrana
from metrana.store.formats.revisions import REVISIONS
from tests.support.postgres import PostgresServer, find_programs

FOLDER = Path(__file__).with_name("formats")
RELEASED = sorted(path.name.partition(".")[0] for path in FOLDER.glob("????.sqlite.gz"))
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


def restore(revision, store):
    if "://" not in store:
        Path(store).write_bytes(gzip.decompress((FOLDER / f"{revision}.sqlite.gz").read_bytes()))
        return
    with psycopg.connect(store) as connection:
        connection.execute(gzip.decompress((FOLDER / f"{revision}.postgres.sql.gz").read_bytes()))


def _save_current():
    with tempfile.TemporaryDirectory() as folder:
        write_sample(path := Path(folder, "sample.db"))
        (FOLDER / f"{REVISIONS[-1]}.sqlite.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
    with PostgresServer() as server:
        write_sample(server.url())
        command = [find_programs() / "pg_dump", "--inserts", "--no-owner", server.url()]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Without its settings, psql commands and schema name, the dump loads into any schema.
    lines = [line for line in dump.splitlines() if not line.startswith(("--", "\\", "SET ", "SELECT pg_catalog.set_c"))]
    text = "\n".join(lines).replace("public.", "")
    (FOLDER / f"{REVISIONS[-1]}.postgres.sql.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    _save_current()
