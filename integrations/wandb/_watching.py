"""`wandb.watch`: histograms of a torch module's gradients and parameters."""

from collections.abc import Callable
from typing import Any

from ._types import Histogram


class _Hook:
    """Logs at every so many calls. A copy of a watched model gets one that does nothing."""

    def __init__(self, log: Callable[..., None] | None, name: str, every: int) -> None:
        self._log, self._name, self._every, self._calls = log, name, max(every, 1), 0

    def _is_due(self) -> bool:
        self._calls += 1
        return self._calls % self._every == 0

    def on_gradient(self, gradient: Any) -> None:
        if self._is_due() and self._log:
            self._log({self._name: Histogram(gradient)})

    def on_forward(self, module: Any, *_: object) -> None:
        if self._is_due() and self._log:
            self._log({self._name + name: Histogram(one) for name, one in module.named_parameters()})

    def __reduce__(self) -> tuple[type["_Hook"], tuple[None, str, int]]:
        return _Hook, (None, self._name, self._every)


def watch_model(model: Any, prefix: str, what: str | None, every: int, log: Callable[..., None]) -> list[Any]:
    """Returns the hooks' handles."""
    handles = []
    if what in ("parameters", "all"):
        handles.append(model.register_forward_hook(_Hook(log, f"parameters/{prefix}", every).on_forward))
    if what in ("gradients", "all"):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                hook = _Hook(log, f"gradients/{prefix}{name}", every)
                handles.append(parameter.register_hook(hook.on_gradient))
    return handles
