"""Keeps Ray on this machine. Left alone, it asks cloud metadata services where it is and reports usage statistics."""

import atexit
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

_SETTINGS = {
    # Despite its name this works on Linux: Ray listens on loopback, and opens no socket to learn its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # A remote learner's torch.distributed asks the name server about its own address. With this, glibc asks nothing.
    "RES_OPTIONS": "attempts:0",
}
# Where this file exists, Ray reads its cloud from it and asks no metadata service.
_CLUSTER_FILE = "ray_bootstrap_config.yaml"


def keep_ray_local() -> None:
    """Make Ray address nothing but loopback, in this process and its children. Call it before Ray is imported.

    `HOME` becomes a temporary folder for the rest of the process, so `~/ray_results` is temporary too.
    """
    os.environ.pop("RAY_ADDRESS", None)
    if _SETTINGS.items() <= os.environ.items() and (Path.home() / _CLUSTER_FILE).exists():
        return
    if "ray" in sys.modules:
        raise RuntimeError("keep_ray_local() must be called before Ray is imported")

    # Packages installed with --user, and caches, stay where they are.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    home = tempfile.mkdtemp(prefix="ray-home-")
    Path(home, _CLUSTER_FILE).write_text("{}\n")
    os.environ.update(_SETTINGS, HOME=home, USERPROFILE=home)
    atexit.register(_remove_home, home, os.getpid())


def _remove_home(home: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits exit handlers.
        shutil.rmtree(home, ignore_errors=True)
