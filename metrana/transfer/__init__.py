"""Bring logs from other tools in, take runs out, and copy them between stores."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metrana.transfer.exporting import EXPORT_FORMATS, copy_runs, export_runs
    from metrana.transfer.importing import IMPORT_FORMATS, import_frame, import_path
    from metrana.transfer.outcome import Transferred

__all__ = ["EXPORT_FORMATS", "IMPORT_FORMATS", "Transferred", "copy_runs", "export_runs", "import_frame", "import_path"]

# Loaded on first use, so that `safe_csv` can be imported without pandas.
_HOMES = {
    "EXPORT_FORMATS": "exporting",
    "IMPORT_FORMATS": "importing",
    "Transferred": "outcome",
    "copy_runs": "exporting",
    "export_runs": "exporting",
    "import_frame": "importing",
    "import_path": "importing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
