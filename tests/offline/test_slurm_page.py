"""The scripts of the manual's Slurm page, run as the scheduler would."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient
from tests.docs.pages import ROOT, blocks
from tests.write.stored import Stored, run_names, wait_until

pytestmark = pytest.mark.slow

PREEMPTED = """
        if rl_step == 14 and args.seed == 1 and "SLURM_RESTART_COUNT" not in os.environ:
            run.flush()
            os.kill(os.getpid(), 9)
"""


def test_a_job_array_with_a_requeued_task_is_followed_into_a_store(tmp_path, file):
    sweep, training, on_login_node = (block.code for block in blocks(ROOT / "docs" / "slurm.md"))
    (tmp_path / "train.py").write_text(f"import os\n{training}{PREEMPTED}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    cluster = {**os.environ, "PATH": path, "SCRATCH": str(tmp_path)}

    def task(number, **variables):
        ids = {"SLURM_JOB_ID": f"7{number}", "SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": str(number)}
        return subprocess.run(
            ["bash", "-c", sweep], cwd=tmp_path, env=cluster | ids | variables, timeout=300
        ).returncode

    def has_finished(name):
        with QueryClient(file) as client:
            return [name, "finished"] in client.fetch_runs()[["name", "status"]].values.tolist()

    follow = ["bash", "-c", f"exec {sys.executable} -m {on_login_node.splitlines()[1]}"]
    with subprocess.Popen(follow, cwd=tmp_path, env=cluster, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline().startswith("Following")
            assert [task(0), task(1)] == [0, -signal.SIGKILL]
            wait_until(lambda: has_finished("ppo-70-0"))
        finally:
            follower.kill()
    assert task(1, SLURM_RESTART_COUNT="1") == 0
    assert metrana.sync(file, folder=tmp_path / "offline-runs").left == ()

    def rewards(seed, rl_steps):
        return [value for step in rl_steps for value in np.random.default_rng([seed, step]).random((16, 4))[:, 0]]

    assert run_names(file) == ["ppo-70-0", "ppo-70-1", "ppo-70-1.rewound-1"]
    for seed in (0, 1):
        assert Stored(file, f"ppo-70-{seed}").values("reward", "env-0") == rewards(seed, range(30))
    assert Stored(file, "ppo-70-1.rewound-1").values("reward", "env-0") == rewards(1, range(10, 15))
    assert has_finished("ppo-70-1")
    with QueryClient(file) as client:
        assert client.fetch_provenance("ppo-70-1")[["job_id", "rl_step"]].values.tolist() == [["70_1", -1], ["70_1", 9]]
