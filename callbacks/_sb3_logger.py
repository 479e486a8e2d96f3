"""Storing what a Stable-Baselines3 model writes to its logger."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from metrana.recording import Recorder, flatten_results

_BY_TIMESTEP = "by_timestep/"


class _Values(defaultdict[str, Any]):
    """Stands in for a logger's `name_to_value`, and notes what is written to it and when it is dumped.

    An output format would not do. It sees the losses of an update only with the dump after the next rollout.
    """

    def __init__(self, values: dict[str, Any], new: dict[str, Any], on_dump: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(float, values)
        self._new, self._on_dump = new, on_dump

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._new[name] = value

    def clear(self) -> None:
        self._on_dump(self)
        super().clear()

    def copy(self) -> Any:
        return defaultdict(float, self)

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    __copy__ = copy


class LoggerWatch:
    """Stores each value at the RL step that recorded it, where a later one replaces it.

    So evaluation results, and any key once it has been dumped twice in one RL step, are also stored by timestep.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._logger: Any = None
        self.new: dict[str, Any] = {}  # written since the last `store`
        self._latest_dumps: dict[str, tuple[int, int, float]] = {}  # by key: the RL step, the timestep and the value
        self._frequent: set[str] = set()

    def start(self, model: Any, total_env_steps: int) -> None:
        offset = total_env_steps - model.num_timesteps
        self._logger = model.logger
        self._logger.name_to_value = _Values(
            self._logger.name_to_value, self.new, lambda values: self._dumped(values, model.num_timesteps + offset)
        )

    def store(self) -> None:
        if new := self.new.copy():
            self.new.clear()
            self._recorder.log_results(new)

    def stop(self) -> None:
        self.store()
        if self._logger is not None:
            self._logger.name_to_value, self._logger = self._logger.name_to_value.copy(), None

    def _dumped(self, values: dict[str, Any], timestep: int) -> None:
        recorder = self._recorder
        with recorder.guard.watch("the logger's values"):
            for name, value in flatten_results(values).items():
                rl_step, earlier_timestep, earlier = self._latest_dumps.get(name, (None, 0, 0.0))
                self._latest_dumps[name] = recorder.rl_step, timestep, value
                if rl_step == recorder.rl_step and name not in self._frequent and not name.startswith("time/"):
                    self._frequent.add(name)
                    self._store_by_timestep(name, earlier, earlier_timestep)
                    if name.startswith("eval/"):
                        recorder.guard.warn(
                            "frequent evaluation",
                            f"One RL step has several evaluations, and {name} holds the last of each RL step. "
                            f"All of them are in {_BY_TIMESTEP}{name}.",
                        )
                if name in self._frequent or name.startswith("eval/"):
                    self._store_by_timestep(name, value, timestep)

    def _store_by_timestep(self, name: str, value: float, timestep: int) -> None:
        if not self._recorder.run.closed:  # a `learn` that raised leaves this in the logger
            self._recorder.run.log(_BY_TIMESTEP + name, value, step=timestep)
