"""One Ray on loopback, shared by every test that needs it. Import this module before Ray."""

import os
from pathlib import Path

import pytest

from examples.local_ray import keep_ray_local

keep_ray_local()

REPOSITORY = Path(__file__).parents[2]
# Logical CPUs, which only limit how many actors may exist at once.
RAY_CPUS = 8


def prepare_ray_workers():
    """Let processes started from now on import the tests' environments, and keep each to one thread."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(REPOSITORY) not in paths:
        os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, paths), str(REPOSITORY)])
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def ray_session():
    """The `ray` module, connected to a local Ray that lasts until the tests end."""
    import ray

    prepare_ray_workers()
    ray.init(
        address="local",
        num_cpus=RAY_CPUS,
        include_dashboard=False,
        object_store_memory=200 * 2**20,
        ignore_reinit_error=True,
        # Ray would start an idle worker for each CPU.
        _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
    )
    yield ray
    ray.shutdown()
