"""Reading metrics and attributes inside the sub-environments of a vector, which may live in other processes.

By the time a vector's `step` returns, a sub-environment that finished may have been reset, and its last state is gone.
A probe sits on the sub-environment's own `step` and `reset`, so it reads at the right moment.
"""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from metrana.recording.known_versions import require_known_version
from metrana.recording.readings import Failed, MetricReader, Reading, describe_reset, read_attributes

_PROBE = "metrana_probe"  # with no underscore: Gymnasium before 1.0 hides those
_INSTALLER = "metrana_probe_installer"
_PURPOSE = "Reading a vector's sub-environments"


class ProbeRequest(NamedTuple):
    """What a probe is to read."""

    metrics: Sequence[MetricReader] = ()
    env_attributes: Any = None
    describes_resets: bool = False
    reset_info: Mapping[str, Any] | None = None  # of a reset that has already happened


class ProbeReading(NamedTuple):
    """What a sub-environment did since the last reading."""

    stepped: bool
    reward: Any  # of its latest step, before any vector rounded it
    readings: dict[str, Any]  # of that step, by metric
    attributes: Reading  # of its latest reset
    start: dict[str, Any] | None = None  # what `describe_reset` gave for it


class Probe:
    """Watches one sub-environment from now on, and changes nothing that it returns."""

    def __init__(self, env: Any) -> None:
        self._env, self._step, self._reset = env, env.step, env.reset
        self._request = ProbeRequest()
        self._metrics: Sequence[MetricReader] = ()
        self._stepped = False
        self.reward: Any = None
        self._readings: dict[str, Any] = {}
        self._attributes: Reading = None
        self._start: dict[str, Any] | None = None
        # A wrapper in its place would hide the environment's attributes from the vector's `set_attr` and `envs`.
        env.step, env.reset = self.step, self.reset
        setattr(env, _PROBE, self)

    @classmethod
    def on(cls, env: Any, request: ProbeRequest) -> "Probe":
        probe = vars(env).get(_PROBE) or cls(env)
        probe._request, probe._metrics, probe._start = request, request.metrics, None
        probe._attributes = None if request.reset_info is None else probe._read_attributes(request.reset_info)
        return probe

    def step(self, *args: Any, **kwargs: Any) -> Any:
        result = self._step(*args, **kwargs)
        self._stepped, self.reward = True, result[1]
        if self._metrics:
            env = self._env.unwrapped
            self._readings = {metric.name: metric.read(env) for metric in self._metrics}
        return result

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._start = describe_reset(self._env, kwargs) if self._request.describes_resets else None
        result = self._reset(*args, **kwargs)
        self._attributes = self._read_attributes(result[1])
        return result

    def read(self) -> ProbeReading:
        stepped, self._stepped = self._stepped, False
        return ProbeReading(stepped, self.reward, self._readings, self._attributes, self._start)

    def __call__(self) -> ProbeReading:
        """The reading for another process. A value that cannot travel would end the worker, so it becomes a fault."""
        stepped, _, readings, attributes, start = self.read()
        readings = {name: _portable(value) for name, value in readings.items()}
        return ProbeReading(stepped, None, readings, _portable(attributes), start)

    def _read_attributes(self, info: Any) -> Reading:
        function = self._request.env_attributes
        return None if function is None else read_attributes(function, self._env.unwrapped, info)


def _portable(value: Any) -> Any:
    try:
        return value if isinstance(value, float | int | None) else pickle.loads(pickle.dumps(value))
    except Exception as error:
        cause = value.error if isinstance(value, Failed) else error
        return Failed(RuntimeError(f"{type(cause).__name__} in the environment's process: {cause}"))


class _Installer:
    """Is set on a sub-environment in a worker process, and called there."""

    def __init__(self, pickled_request: bytes) -> None:
        self._pickled_request = pickled_request

    def __call__(self) -> str | None:
        # A worker can only be told to call an attribute, and does not pass its environment. It has it in this local.
        env = sys._getframe(1).f_locals.get("env")
        if not hasattr(env, "unwrapped"):
            return "its worker is not the library's own. Put the values in info, and name them in info_keys."
        try:
            Probe.on(env, pickle.loads(self._pickled_request))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


ReadProbes = Callable[[], Sequence[ProbeReading]]


class LocalProbes(list[Probe]):
    """A probe on each environment of that library's vector. Call it to read them all."""

    def __init__(self, library: str, envs: Sequence[Any], requests: Sequence[ProbeRequest]) -> None:
        require_known_version(library, _PURPOSE)
        super().__init__(Probe.on(env, request) for env, request in zip(envs, requests, strict=True))

    def __call__(self) -> list[ProbeReading]:
        return [probe.read() for probe in self]


def probe_workers(
    library: str,
    set_each: Callable[[str, list[Any]], None],
    call_each: Callable[[str], Sequence[Any]],
    requests: Sequence[ProbeRequest],
) -> ReadProbes:
    """The same for environments in worker processes, through their vector's ways to set and to call an attribute."""
    import cloudpickle  # comes with Gymnasium

    require_known_version(library, _PURPOSE)
    set_each(_INSTALLER, [_Installer(cloudpickle.dumps(request)) for request in requests])
    for failure in call_each(_INSTALLER):
        if failure:
            raise RuntimeError(f"they could not be set up in an environment's process: {failure}")
    return lambda: call_each(_PROBE)
