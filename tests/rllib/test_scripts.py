"""Whole scripts, each with a Ray of its own."""

import json
import os
import subprocess
import sys

import pytest

from tests.rllib.oracle import (
    Stored,
    assert_agrees,
    assert_never_doubles_back,
    assert_returns_are_sums,
    read_diaries,
    run_names,
)
from tests.support.ray_session import REPOSITORY, prepare_ray_workers

pytestmark = pytest.mark.training

JUST_ENDS = """
import sys
import tests.support.ray_session
import ray
from ray.rllib.algorithms.appo import APPOConfig
from metrana.callbacks import MetranaCallback
from tests.rllib.configs import build, tiny, train

ray.init(num_cpus=2, include_dashboard=False)
config = tiny(MetranaCallback, "diary", runners=1, config=APPOConfig() if sys.argv[1] == "APPO" else None)
algorithm = build(config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=64))
train(algorithm, 2)
if sys.argv[1] == "PPO, then ray.shutdown":
    ray.shutdown()
"""


def run_python(*arguments, folder):
    prepare_ray_workers()
    command = [sys.executable, *map(str, arguments)]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=840, check=False)
    assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-6000:]
    assert "MetranaWarning" not in ended.stderr
    return ended.stdout


@pytest.mark.parametrize("algorithm", ["PPO", "PPO, then ray.shutdown", "APPO"])
def test_the_script_just_ends_and_everything_is_stored(tmp_path, diary, algorithm):
    run_python("-c", JUST_ENDS, algorithm, folder=tmp_path)

    store = tmp_path / "metrana.db"
    (name,) = run_names(store)
    stored = Stored(store, name)
    assert_agrees(stored, read_diaries(diary))
    assert list(stored.results("total_env_steps")) == [1, 2]
    assert stored.status == "finished"


def test_a_cluster_relays_to_sqlite_and_writes_to_postgres_directly(tmp_path, sqlite_store, postgres_server):
    postgres_store = postgres_server.new_store()
    run_python("-m", "tests.rllib.cluster_script", sqlite_store, postgres_store, tmp_path, folder=tmp_path)

    seen = json.loads((tmp_path / "seen.json").read_text())
    for process in ("sqlite", "postgres", "trial", "back"):
        assert seen[process]["node"] != seen["driver"]["node"]
        assert not seen[process]["has_the_file"]
    assert "Relay" in seen["sqlite"]["actors"]
    assert "Relay" not in seen["postgres"]["actors"]
    for diary, stored in (
        ("sqlite", Stored(sqlite_store)),
        ("postgres", Stored(postgres_store)),
        ("trial", Stored(sqlite_store, seen["trial"]["run"])),
    ):
        assert_agrees(stored, read_diaries(tmp_path / diary))
        assert stored.status == "finished"
    for name, steps in (("back", "kept"), ("back.rewound-1", "rewound")):
        stored = Stored(sqlite_store, name).steps_per_rl_step()
        assert {str(rl_step): count for rl_step, count in stored.items()} == seen["back"][steps]
    assert_never_doubles_back(Stored(sqlite_store, "back"))
    assert Stored(sqlite_store, "back").status == "finished"


def test_the_example_runs_twice_in_one_folder(tmp_path):
    for _ in range(2):
        output = run_python(REPOSITORY / "examples" / "rllib_cartpole.py", "--seconds", "0", folder=tmp_path)

    names = run_names(tmp_path / "metrana.db")
    assert len(names) == 2
    assert any(name in output for name in names)
    assert "worker-0/env-0" in output
    assert_returns_are_sums(Stored(tmp_path / "metrana.db", names[0]))
    assert (tmp_path / "rllib_cartpole.png").read_bytes().startswith(b"\x89PNG")


def test_the_other_trainers_hooks_need_no_ray(tmp_path):
    run_python("-c", "import sys, metrana.callbacks.sb3; assert 'ray' not in sys.modules", folder=tmp_path)


def test_without_ray_the_error_names_the_extra(tmp_path):
    code = """
import sys
sys.modules["ray"] = None
try:
    from metrana.callbacks import MetranaCallback
except ImportError as error:
    print(error)
"""
    assert "'rllib' extra" in run_python("-c", code, folder=tmp_path)


def test_keeping_ray_local_comes_before_importing_it(tmp_path):
    code = """
import os, sys
from examples.local_ray import keep_ray_local
del os.environ["RAY_USAGE_STATS_ENABLED"]
sys.modules["ray"] = None
try:
    keep_ray_local()
except RuntimeError as error:
    print(error)
del sys.modules["ray"]
keep_ray_local()
print(os.environ["RAY_USAGE_STATS_ENABLED"], os.environ["HOME"], *os.listdir(os.environ["HOME"]))
"""
    refusal, settings = run_python("-c", code, folder=tmp_path).splitlines()

    assert "before Ray is imported" in refusal
    enabled, home, file = settings.split()
    assert (enabled, file) == ("0", "ray_bootstrap_config.yaml")
    assert not os.path.exists(home)
