"""Reading metrics and attributes inside the sub-environments of a vector, which may live in other processes.

By the time a vector's `step` returns, a sub-environment that finished may have been reset, and its last state is gone.
A probe sits on the sub-environment's own `step` and `reset`, so it reads at the right moment.
"""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from metrana.recording.attributes import read_attributes
from metrana.recording.metric_reading import Failed, MetricReader

_PROBE = "metrana_probe"  # with no underscore: Gymnasium before 1.0 hides those
_INSTALLER = "metrana_probe_installer"


class Report(NamedTuple):
    """What a sub-environment did since the last report."""

    stepped: bool
    reward: Any  # of its latest step, before any vector rounded it
    readings: dict[str, Any]  # of that step, by metric
    attributes: dict[str, Any] | Failed | None  # of its latest reset


class Probe:
    """Watches one sub-environment from now on, and changes nothing that it returns."""

    def __init__(self, env: Any) -> None:
        self._env, self._step, self._reset = env, env.step, env.reset
        self._metrics: Sequence[MetricReader] = ()
        self._env_attributes: Any = None
        self._stepped = False
        self._reward: Any = None
        self._readings: dict[str, Any] = {}
        self._attributes: dict[str, Any] | Failed | None = None
        env.step, env.reset = self.step, self.reset
        setattr(env, _PROBE, self)

    def configure(self, metrics: Sequence[MetricReader], env_attributes: Any, reset_info: Any) -> None:
        """`reset_info` is that of a reset which has already happened, or None."""
        self._metrics, self._env_attributes = metrics, env_attributes
        self._attributes = None if reset_info is None else self._read_attributes(reset_info)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        self._stepped, self._reward = True, result[1]
        if self._metrics:
            env = self._env.unwrapped
            self._readings = {metric.name: metric.read(env) for metric in self._metrics}
        return result

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        result = self._reset(*args, **kwargs)
        self._attributes = self._read_attributes(result[1])
        return result

    def report(self) -> Report:
        stepped, self._stepped = self._stepped, False
        return Report(stepped, self._reward, self._readings, self._attributes)

    def __call__(self) -> Report:
        """The report for another process. A value that cannot travel would end the worker, so it becomes a fault."""
        stepped, _, readings, attributes = self.report()
        return Report(
            stepped, None, {name: _portable(value) for name, value in readings.items()}, _portable(attributes)
        )

    def _read_attributes(self, info: Any) -> dict[str, Any] | Failed | None:
        function = self._env_attributes
        return None if function is None else read_attributes(function, self._env.unwrapped, info)


def _portable(value: Any) -> Any:
    try:
        return value if isinstance(value, float | int | None) else pickle.loads(pickle.dumps(value))
    except Exception as error:
        cause = value.error if isinstance(value, Failed) else error
        return Failed(RuntimeError(f"{type(cause).__name__} in the environment's process: {cause}"))


def _probe_of(env: Any) -> Probe:
    return vars(env).get(_PROBE) or Probe(env)


class _Installer:
    """Is set on a sub-environment in a worker process, and called there."""

    def __init__(self, pickled_settings: bytes) -> None:
        self._pickled_settings = pickled_settings

    def __call__(self) -> str | None:
        try:
            # The workers of Gymnasium and Stable-Baselines3 call an environment's attribute without passing the
            # environment, and have no other way to run code on it. Both hold it in this local.
            env = sys._getframe(1).f_locals["env"]
            _probe_of(env).configure(*pickle.loads(self._pickled_settings))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


Settings = Sequence[tuple[Sequence[MetricReader], Any, Mapping[str, Any] | None]]  # for each `Probe.configure`
Reports = Callable[[], Sequence[Report]]


def probe_locally(envs: Sequence[Any], settings: Settings) -> Reports:
    """Put a probe on each environment, and return the function that collects their reports."""
    probes = [_probe_of(env) for env in envs]
    for probe, own in zip(probes, settings, strict=True):
        probe.configure(*own)
    return lambda: [probe.report() for probe in probes]


def probe_workers(
    set_each: Callable[[str, list[Any]], None], call_each: Callable[[str], Sequence[Any]], settings: Settings
) -> Reports:
    """The same for environments in worker processes, through their vector's ways to set and to call an attribute."""
    import cloudpickle  # comes with Gymnasium

    set_each(_INSTALLER, [_Installer(cloudpickle.dumps(own)) for own in settings])
    for failure in call_each(_INSTALLER):
        if failure:
            raise RuntimeError(f"they could not be set up in an environment's process: {failure}")
    return lambda: call_each(_PROBE)
