"""Bring logs from other tools in, take runs out, and copy them between stores."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metrana.transfer.destination import Transferred
    from metrana.transfer.export_calls import EXPORT_FORMATS, copy_runs, export_runs
    from metrana.transfer.import_calls import IMPORT_FORMATS, import_frame, import_path

__all__ = ["EXPORT_FORMATS", "IMPORT_FORMATS", "Transferred", "copy_runs", "export_runs", "import_frame", "import_path"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `safe_csv` can be imported without pandas.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "import_calls" if name.lower().startswith("import") else "export_calls"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return __all__
