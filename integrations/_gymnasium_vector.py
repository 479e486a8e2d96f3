"""What a Gymnasium vector's results mean, in each autoreset mode and version."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.recording import LoopClock, Recorder, VectorRecorder
from metrana.recording.attributes import read_batched_attributes
from metrana.recording.metric_reading import MetricReader
from metrana.recording.probe import Report, Reports, probe_locally, probe_workers
from metrana.recording.values import as_array

BEFORE_1_0 = not hasattr(gymnasium.vector, "VectorWrapper")
VectorWrapper: Any = gymnasium.vector.VectorEnvWrapper if BEFORE_1_0 else gymnasium.vector.VectorWrapper

_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = ("nextstep", "samestep", "disabled")


def _autoreset_mode(env: Any, given: Any) -> str:
    # The attribute comes first: in some versions every vector of one environment class shares one `metadata`.
    known = (given, getattr(env.unwrapped, "autoreset_mode", None), (env.metadata or {}).get("autoreset_mode"))
    mode = next((mode for mode in known if mode is not None), _SAME_STEP if BEFORE_1_0 else _NEXT_STEP)
    name = str(getattr(mode, "value", mode)).lower().replace("_", "").replace("-", "")
    if name not in _MODES:
        raise MetranaValidationError(f"autoreset_mode must be 'NextStep', 'SameStep' or 'Disabled', not {mode!r}.")
    return name


class VectorRecording:
    """Tells a `VectorRecorder` which environments stepped, ended and restarted."""

    def __init__(
        self, env: Any, recorder: Recorder, clock: LoopClock, env_ids: Sequence[str], autoreset_mode: Any
    ) -> None:
        self._mode = _autoreset_mode(env, autoreset_mode)
        self._vector = env.unwrapped
        self._recorder = recorder
        self._clock = clock
        self._env_ids = env_ids
        self._size = len(env_ids)
        self._is_sync = isinstance(self._vector, gymnasium.vector.SyncVectorEnv)
        self._is_async = isinstance(self._vector, gymnasium.vector.AsyncVectorEnv)
        self._reports: Reports | None = None
        self._probed: list[str] | None = None
        self._restarting = np.zeros(self._size, dtype=bool)  # under next-step autoreset, at the next call

    def prepare(self) -> None:
        """Put probes in the sub-environments, if any are needed, before the first reset."""
        recorder, vector = self._recorder, self._vector
        if self._probed is not None or recorder.disabled:
            return
        self._probed = []
        if not (self._is_sync or self._is_async):
            return
        metrics = [metric for metric in recorder.metrics if _needs_sub_environment(metric, vector)]
        self._probed = [metric.name for metric in metrics]
        # Such a worker may answer the step after a reset with another reset, and only a probe can tell.
        unreliable = self._is_async and self._mode == _NEXT_STEP and not vector.shared_memory
        if metrics or recorder.options.env_attributes or unreliable:
            settings = [(metrics, recorder.options.env_attributes, None)] * self._size
            with recorder.guard.watch("the metrics and env_attributes of the sub-environments"):
                if self._is_sync:
                    self._reports = probe_locally(vector.envs, settings)
                else:
                    self._reports = probe_workers(vector.set_attr, vector.call, settings)

    def reset(self, reset: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        if self._recorder.disabled:
            return reset(**arguments)
        self.prepare()
        mask = (arguments.get("options") or {}).get("reset_mask")  # read first: the vector removes it
        result = reset(**arguments)
        with self._recorder.guard.watch("a reset"):
            if self._clock.start():
                self._environments = VectorRecorder(self._recorder, self._env_ids, self._probed or ())
            mask = np.ones(self._size, dtype=bool) if mask is None else self._as_mask(mask)
            self._restarting &= ~mask
            self._begin(mask, result[1], self._reports() if self._reports else None)
        return result

    def step(self, result: Any) -> Any:
        if not self._clock.started:
            self._clock.tick(0)  # reports it
            return result
        try:
            self._record(*result[1:])
        except Exception as error:
            self._environments.running[:] = False  # their episodes may lack a step now
            self._recorder.guard.report("a step", error)
        return result

    def _record(self, rewards: Any, terminated: Any, truncated: Any, info: Any) -> None:
        environments = self._environments
        reports = self._reports() if self._reports else None
        restarting = self._restarting
        if reports and self._mode == _NEXT_STEP:
            restarting = np.array([not report.stepped for report in reports])
        stepped = environments.running & ~restarting
        terminated = self._as_mask(terminated)
        done = terminated | self._as_mask(truncated)
        any_done = np.count_nonzero(done) > 0
        if self._mode == _NEXT_STEP:
            self._restarting = done
        self._clock.tick(int(np.count_nonzero(stepped)))
        environments.step(stepped, rewards)
        replaced = done if any_done and self._mode == _SAME_STEP else None
        if self._recorder.options.info_keys:
            self._record_info(stepped, replaced, info)
        if self._recorder.metrics:
            self._record_metrics(stepped, replaced, reports)
        if any_done:
            environments.end(stepped & done, truncated=~terminated)
        begun = restarting if replaced is None else replaced
        if np.count_nonzero(begun):
            self._begin(begun, info, reports)
        self._clock.tock()

    def _record_info(self, stepped: np.ndarray, replaced: np.ndarray | None, info: Any) -> None:
        final = None if replaced is None else _final_info(info)
        if replaced is None or final is None:
            self._environments.add_info(stepped, info)
        else:
            self._environments.add_info(stepped & ~replaced, info)
            self._environments.add_info(stepped & replaced, final)

    def _record_metrics(
        self, stepped: np.ndarray, replaced: np.ndarray | None, reports: Sequence[Report] | None
    ) -> None:
        if reports:
            self._environments.add_readings(stepped, [report.readings for report in reports])
        if replaced is not None:
            stepped = stepped & ~replaced
            for metric in self._recorder.metrics:
                if metric.name not in (self._probed or ()):
                    self._recorder.warn_of_unseen_last_step(metric)
        self._environments.add_metrics(stepped, self._vector)

    def _begin(self, mask: np.ndarray, info: Any, reports: Sequence[Report] | None) -> None:
        function = self._recorder.options.env_attributes
        attributes: Sequence[Any] | None = None
        if function is not None and reports:
            attributes = [reports[slot].attributes for slot in np.flatnonzero(mask).tolist()]
        elif function is not None and not (self._is_sync or self._is_async):
            attributes = read_batched_attributes(function, self._vector, info, np.flatnonzero(mask), self._size)
        self._environments.reset(mask, attributes)

    def _as_mask(self, flags: Any) -> np.ndarray:
        return as_array(flags).astype(bool, copy=False).reshape(self._size)


class _Trial:
    """Stands in for a vector, to see what a metric asks of it. It reaches no worker, which a bad call would end."""

    def __init__(self, vector: Any) -> None:
        self._vector = vector
        self._lacked = self._asked_for_each = False

    def __getattr__(self, name: str) -> Any:
        if name in ("call", "get_attr", "envs"):
            self._asked_for_each = True
            raise LookupError(name)
        self._lacked |= not hasattr(self._vector, name)  # noted, since the metric may fall back on a default
        return self if name == "unwrapped" else getattr(self._vector, name)


def _needs_sub_environment(metric: MetricReader, vector: Any) -> bool:
    trial = _Trial(vector)
    metric.read(trial)
    return trial._lacked and not trial._asked_for_each


def _final_info(info: Any) -> Any:
    """The infos of the steps that a same-step reset replaced, or None if the vector has none apart."""
    if isinstance(info, Mapping):
        return info.get("final_info")
    return [own.get("final_info") for own in info]
