"""The losses, the normalisers and the checkpoints of an rsl_rl runner.

Most versions have no callbacks, so this wraps `update` and `save`, on the one algorithm and the one runner.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch

from metrana.recording import Recorder
from metrana.recording.normaliser import normaliser_state
from metrana.store.records.events import CHECKPOINT

_WATCH = "_metrana_watch"  # of the runner


class Follower(Protocol):
    @property
    def _recorder(self) -> Recorder: ...

    def _log_update(self, results: Mapping[str, Any]) -> None: ...

    def _rl_step_of_update(self) -> int: ...


class LearnerWatch:
    """Reports to the wrapper that its runner stepped last."""

    _follower: Callable[[], Follower | None]

    def __init__(self, runner: Any) -> None:
        self._runner = weakref.proxy(runner)
        runner.alg.update = partial(self._update, runner.alg.update)
        runner.save = partial(self._save, runner.save)

    @classmethod
    def attach(cls, runner: Any, follower: Follower) -> None:
        if _WATCH not in vars(runner):
            setattr(runner, _WATCH, cls(runner))
        getattr(runner, _WATCH)._follower = weakref.ref(follower)

    @staticmethod
    def is_attached(runner: Any) -> bool:
        return hasattr(runner, _WATCH)

    def _update(self, update: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = update(*arguments, **keywords)
        if (follower := self._open_follower()) is not None:
            with follower._recorder.guard.watch("the learner's state"):
                losses, stats = (result, {}) if isinstance(result, Mapping) else result  # a pair since rsl_rl 6
                rate = {"Optimizer/learning_rate": getattr(self._runner.alg, "learning_rate", None)}
                follower._log_update({"Loss": losses, **rate, **dict(stats), **self._normalisers()})
        return result

    def _save(self, save: Callable[..., Any], path: Any, *arguments: Any, **keywords: Any) -> Any:
        result = save(path, *arguments, **keywords)
        if (follower := self._open_follower()) is not None:
            with follower._recorder.guard.watch("the checkpoint"):
                follower._recorder.run.log_event(CHECKPOINT, path, follower._rl_step_of_update())
        return result

    def _open_follower(self) -> Follower | None:
        follower = self._follower()
        return None if follower is None or follower._recorder.run.closed else follower

    def _normalisers(self) -> dict[str, float]:
        """Each by the name of what holds it, such as `actor`. Versions keep them in the runner or in the models."""
        state: dict[str, float] = {}
        seen: set[torch.nn.Module] = set()
        for name, held in {**vars(self._runner.alg), **vars(self._runner)}.items():
            is_public_module = isinstance(held, torch.nn.Module) and not name.startswith("_")
            for path, module in held.named_modules(seen, name) if is_public_module else ():
                if type(module).__name__ == "EmpiricalNormalization":
                    owner = path.removesuffix(".obs_normalizer").replace(".", "/")
                    state |= normaliser_state(module.count, module.mean, module.std.square(), owner)
        return state
