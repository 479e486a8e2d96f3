"""Keeps the real `wandb` library from addressing any host. Trainers import it whenever it is installed.

Left alone, it and its native core report errors and usage, and the core's system monitor asks a cloud's metadata
address where it runs. `conftest.py` calls `keep_wandb_offline` before any test, and child processes inherit that.
"""

import os
from pathlib import Path

_CLOSED_PORT = "http://127.0.0.1:1"
_SETTINGS = {
    "MODE": "offline",  # no login, version check or upload
    "ERROR_REPORTING": "false",  # the library's OpenTelemetry, and the core's own reports
    "BASE_URL": _CLOSED_PORT,
    "X_DISABLE_STATS": "true",
    "X_DISABLE_META": "true",
    "X_DISABLE_MACHINE_INFO": "true",
    "X_DISABLE_VIEWER": "true",
    "X_STATS_COREWEAVE_METADATA_BASE_URL": _CLOSED_PORT,
    "X_SAVE_REQUIREMENTS": "false",
    "SAGEMAKER_DISABLE": "true",
    "HOST": "localhost",
    "DISABLE_GIT": "true",
    "DISABLE_CODE": "true",
    "CONSOLE": "off",
    "SILENT": "true",
}


def keep_wandb_offline() -> None:
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update({f"WANDB_{name}": value for name, value in _SETTINGS.items()})


def environment_for(folder: Path) -> dict[str, str]:
    """For a child process that runs the real library, with all its files in `folder`."""
    keep_wandb_offline()
    folders = ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR")
    return {**os.environ, **{f"WANDB_{name}": str(folder) for name in folders}}
