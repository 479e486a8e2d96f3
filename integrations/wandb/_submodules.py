"""The submodules of `wandb` from which trainers import. Each holds only a few names, so they are made from a table."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from . import _types
from ._mappings import Config, Summary
from ._opening import generate_id
from ._run import Run
from ._types import Artifact, Error, NotKept, Settings

_ERRORS = ("Error", "CommError", "UsageError", "AuthenticationError", "UnsupportedError")
_DATA_TYPES = ("Histogram", "Html", "Image", "Table", "Video")
_CHARTS = (
    "bar",
    "confusion_matrix",
    "histogram",
    "line",
    "line_series",
    "plot_table",
    "pr_curve",
    "roc_curve",
    "scatter",
)


def not_kept(name: str) -> type[NotKept]:
    return type(name, (NotKept,), {})


def termlog(string: str = "", *_: object, **__: object) -> None:
    print(f"wandb: {string}", file=sys.stderr)


def install_submodules(package: ModuleType, patch: Callable[..., None], unpatch: Callable[[], None]) -> None:
    """`patch` and `unpatch` are those of `wandb.tensorboard`."""

    def monitor() -> None:
        if package.run is not None:
            package.run.say_not_kept("wandb.gym.monitor")

    runs: dict[str, object] = {"Run": Run}
    contents: dict[str, dict[str, object]] = {
        "util": {"generate_id": generate_id},
        "errors": dict.fromkeys(_ERRORS, Error),
        "data_types": {name: getattr(_types, name) for name in _DATA_TYPES},
        "plot": {name: not_kept(f"plot.{name}") for name in _CHARTS},
        "tensorboard": {"patch": patch, "unpatch": unpatch},
        "gym": {"monitor": monitor},
        "wandb_run": runs,
        "sdk": {"Artifact": Artifact, "Config": Config, "Settings": Settings},
        "sdk.wandb_run": runs,
        "sdk.wandb_config": {"Config": Config},
        "sdk.wandb_settings": {"Settings": Settings},
        "sdk.wandb_summary": {"Summary": Summary},
        "sdk.lib": {"RunDisabled": type("RunDisabled", (), {})},
        "sdk.lib.config_util": {"ConfigError": Error},
        "sdk.lib.runid": {"generate_id": generate_id},
    }
    for path, names in contents.items():
        name = f"{package.__name__}.{path}"
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(names)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
