"""Python runs this as each process under `metrana run` starts, since its folder is first in `$PYTHONPATH`.

It imports only the standard library. A script may set `OMP_NUM_THREADS` and the like before it imports NumPy.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_WANDB = "metrana.integrations.wandb"
# By the module that has just been imported, the function of `metrana.integrations.launcher` that is given it.
_HOOKS = {
    "metrana": "session:begin",
    "torch": "learner:hook_optimizers",
    "gymnasium": "environments:hook_gymnasium",
    "stable_baselines3": "trainers:hook_sb3",
    "rsl_rl.runners": "trainers:hook_rsl_rl",
    "trl.trainer.grpo_trainer": "trainers:hook_trl",
    "torch.utils.tensorboard.writer": "session:hook_writer",
    "tensorboardX.writer": "session:hook_writer",
}


class _Finder:
    """Gives our `wandb` in place of any other, and hooks libraries once they have been imported."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        is_wandb = name.partition(".")[0] == "wandb"
        if not (is_wandb or name in _HOOKS):
            return None
        if name != "metrana" and importlib.util.find_spec("metrana") is None:  # another environment's Python
            return None
        if is_wandb:
            return _alias_spec(name)
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _HookingLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Libraries ask `importlib.metadata` whether wandb is installed."""
        from importlib.metadata import Distribution

        if getattr(context, "name", None) in (None, "wandb"):
            yield Distribution.at(os.path.join(_LAUNCH, "wandb.dist-info"))


class _HookingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        ours, _, function = _HOOKS[module.__name__].partition(":")
        try:
            getattr(importlib.import_module(f"metrana.integrations.launcher.{ours}"), function)(module)
        except Exception as error:
            warnings.warn(f"metrana run records nothing of {module.__name__}: {error!r}", stacklevel=1)


class _AliasLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` afterwards."""
        sys.modules[module.__name__] = importlib.import_module(_WANDB + module.__name__.removeprefix("wandb"))


def _alias_spec(name: str) -> ModuleSpec:
    if name != "wandb" and importlib.util.find_spec(_WANDB + name.removeprefix("wandb")) is None:  # nor the real one's
        raise ModuleNotFoundError(f"No module named {name!r} under metrana run", name=name)
    return ModuleSpec(name, _AliasLoader(), origin=_WANDB, is_package=True)  # type: ignore[arg-type]


def _run_next_sitecustomize() -> None:
    """The one that Python would have run without this."""
    if (spec := PathFinder.find_spec("sitecustomize")) is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_LAUNCH = os.environ.get("METRANA_LAUNCH", "")
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if _LAUNCH:
    sys.meta_path.insert(0, _Finder())
_run_next_sitecustomize()
