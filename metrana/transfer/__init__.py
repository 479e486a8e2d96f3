"""Bring logs from other tools in, take runs out, and copy them between stores."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metrana.transfer.calls import EXPORT_FORMATS, IMPORT_FORMATS, copy_runs, export_runs, import_frame, import_path
    from metrana.transfer.destination import Transferred

__all__ = ["EXPORT_FORMATS", "IMPORT_FORMATS", "Transferred", "copy_runs", "export_runs", "import_frame", "import_path"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `safe_csv` can be imported without pandas.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.calls"), name)


def __dir__() -> list[str]:
    return __all__
