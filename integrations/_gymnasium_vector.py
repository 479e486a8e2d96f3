"""What a Gymnasium vector's results mean, in each autoreset mode and version."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np

from metrana.model.tracker import NEXT_STEP, SAME_STEP, autoreset_mode
from metrana.recording import LoopClock, Recorder, VectorRecorder
from metrana.recording.batches import as_batched_info, by_part, shares
from metrana.recording.known_versions import require_known_version
from metrana.recording.policy_values import PolicyValues
from metrana.recording.probe import LocalProbes, ProbeReading, ProbeRequest, ReadProbes, probe_workers
from metrana.recording.readings import ATTRIBUTES_SUBJECT, Failed, MetricReader, as_columns, read_batched_attributes
from metrana.recording.values import MAX_ENTRIES, as_array

_NUMBERS = (float, int, np.number, np.ndarray)
BEFORE_1_0 = not hasattr(gymnasium.vector, "VectorWrapper")
VectorWrapper: Any = gymnasium.vector.VectorEnvWrapper if BEFORE_1_0 else gymnasium.vector.VectorWrapper


def is_batched(env: Any) -> bool:
    """Whether it is one `Env` that steps `num_envs` environments at once, as GPU simulators are."""
    base = _base(env)
    size = getattr(base, "num_envs", None)
    if isinstance(base, gymnasium.vector.VectorEnv) or not isinstance(size, Integral):
        return False
    if getattr(base, "is_vector_env", False) or hasattr(base, "single_action_space"):
        return True
    shape = getattr(getattr(base, "action_space", None), "shape", None)
    return int(size) > 1 and (shape is None or shape[:1] == (size,))


def stated_mode(env: Any, given: Any) -> str:
    # The attribute comes first: in some versions every vector of one environment class shares one `metadata`.
    metadata = getattr(env, "metadata", None) or {}
    if is_batched(env) and metadata is gymnasium.Env.metadata:  # inherited, and any vector may have written to it
        metadata = {}
    known = (given, getattr(_base(env), "autoreset_mode", None), metadata.get("autoreset_mode"))
    usual = SAME_STEP if BEFORE_1_0 or is_batched(env) else NEXT_STEP
    return autoreset_mode(next((mode for mode in known if mode is not None), usual), "autoreset_mode")


def _base(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


class VectorRecording:
    """Tells a `VectorRecorder` which environments stepped, ended and restarted."""

    def __init__(
        self, env: Any, recorder: Recorder, clock: LoopClock, policy: PolicyValues, env_ids: Sequence[str], mode: Any
    ) -> None:
        self._mode = stated_mode(env, mode)
        self._vector = vector = _base(env)
        self._spaces = getattr(env, "single_observation_space", None), getattr(env, "single_action_space", None)
        self._recorder, self._clock, self._policy = recorder, clock, policy
        self._env_ids, self._watches = env_ids, recorder.options.watches
        self._size = len(env_ids)
        self._is_sync = isinstance(vector, gymnasium.vector.SyncVectorEnv)
        self._is_async = isinstance(vector, gymnasium.vector.AsyncVectorEnv)
        # Without shared memory, a worker that is reset by hand after its episode's end resets again at the next step.
        # Only a probe can tell that call from a step.
        self._resets_twice = self._is_async and self._mode == NEXT_STEP and not vector.shared_memory
        self._read_probes: ReadProbes | None = None
        self._probed_metrics: list[str] | None = None
        self._rounded_infos: _RoundedInfos | None = None
        self._restarting = np.zeros(self._size, dtype=bool)  # under next-step autoreset, at the next call

    def prepare(self) -> None:
        """Put probes in the sub-environments, if any are needed, before the first reset."""
        recorder, vector, options = self._recorder, self._vector, self._recorder.options
        if self._probed_metrics is not None or recorder.disabled:
            return
        self._probed_metrics = []
        if not (self._is_sync or self._is_async):
            return
        if options.info_keys or options.terms:
            with recorder.guard.watch("the values that the vector rounds"):
                self._rounded_infos = _RoundedInfos.of(vector)
        metrics = [metric for metric in recorder.metrics if _needs_sub_environment(metric, vector)]
        self._probed_metrics = [metric.name for metric in metrics]
        if metrics or options.env_attributes or options.replays or self._resets_twice:
            requests = [ProbeRequest(metrics, options.env_attributes, options.replays)] * self._size
            with recorder.guard.watch("the metrics and env_attributes of the sub-environments"):
                if self._is_sync:
                    self._read_probes = LocalProbes("gymnasium", vector.envs, requests)
                else:
                    self._read_probes = probe_workers("gymnasium", vector.set_attr, vector.call, requests)

    def reset(self, reset: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        recorder = self._recorder
        if recorder.disabled:
            return reset(**arguments)
        self.prepare()
        chosen = (arguments.get("options") or {}).get("reset_mask")  # read first: the vector removes it
        result = reset(**arguments)
        with recorder.guard.watch("a reset"):
            if self._clock.start():
                recorder.forget_environments()
                self._policy.begin()
                self._environments = VectorRecorder(recorder, self._env_ids, self._probed_metrics or ())
                self._environments.spaces = self._spaces
            mask = np.ones(self._size, dtype=bool) if chosen is None else self._as_mask(chosen)
            if (indices := arguments.get("env_ids")) is not None:  # a batched `Env`'s way to reset some
                mask = np.isin(np.arange(self._size), as_array(indices))
            self._restarting = self._restarting & ~mask
            self._begin(mask, result[1], None)
            if self._watches:
                self._observe(result[0])
        return result

    def copy_of(self, actions: Any) -> Any:
        """Call before the step: simulators clip and scale actions in place."""
        if self._watches and self._clock.started:
            try:
                return self._environments.copy_actions(by_part(actions, self._spaces[1]))
            except Exception as error:
                self._recorder.guard.report("the actions", error)
        return None

    def step(self, actions: Any, result: Any) -> Any:
        """`actions` is what `copy_of` gave."""
        self._policy.calls += 1
        if not self._clock.started:
            self._policy.miss()
            self._clock.tick(0)  # reports it
            return result
        try:
            self._record(actions, *result)
        except Exception as error:
            self._policy.miss()
            self._environments.abandon()  # their episodes may lack a step now
            self._recorder.guard.report("a step", error)
        return result

    def _record(
        self, actions: Any, observations: Any, rewards: Any, terminations: Any, truncations: Any, info: Any
    ) -> None:
        environments, options = self._environments, self._recorder.options
        probed = self._read_probes() if self._read_probes and (self._probed_metrics or self._resets_twice) else None
        restarting = self._restarting
        if probed and self._mode == NEXT_STEP:
            restarting = np.array([not reading.stepped for reading in probed])
        stepped = environments.running & ~restarting
        terminated, truncated = self._as_mask(terminations), self._as_mask(truncations)
        done = terminated | truncated
        any_done = np.count_nonzero(done) > 0
        if self._mode == NEXT_STEP:
            self._restarting = done & ~restarting  # the flags of a reset mean nothing
        self._clock.tick(int(np.count_nonzero(stepped)))
        environments.step(stepped, rewards, actions)
        replaced = done if any_done and self._mode == SAME_STEP else None
        info = info if self._rounded_infos is None else self._rounded_infos.restored(info)
        if options.info_keys or options.terms:
            self._record_info(stepped, replaced, info)
        if any_done and info:
            final = None if replaced is None else _final_info(info)
            environments.add_success(stepped & done, info if final is None else final)
        if options.metrics:
            self._record_metrics(stepped, replaced, probed)
        finals = self._finals(done & stepped, observations, info) if any_done and options.record else None
        environments.finish(terminated, truncated, finals)
        begun = restarting if replaced is None else replaced
        if np.count_nonzero(begun):
            self._begin(begun, info, probed)
        if self._watches:
            self._observe(observations)
        self._clock.tock()

    def _observe(self, observations: Any) -> None:
        try:
            self._environments.observe(by_part(observations, self._spaces[0]))
        except Exception as error:
            self._environments.observe(None)  # or the previous observations would stand for these
            self._recorder.guard.report("the observations", error)

    def _record_info(self, stepped: np.ndarray, replaced: np.ndarray | None, info: Any) -> None:
        final = None if replaced is None else _final_info(info)
        if replaced is None or final is None:
            self._environments.add_info(stepped, info)
        else:
            self._environments.add_info(stepped & ~replaced, info)
            self._environments.add_info(stepped & replaced, final)

    def _record_metrics(
        self, stepped: np.ndarray, replaced: np.ndarray | None, probed: Sequence[ProbeReading] | None
    ) -> None:
        if probed:
            self._environments.add_readings(stepped, [reading.readings for reading in probed])
        if replaced is not None:
            stepped = stepped & ~replaced
            for metric in self._recorder.metrics:
                if metric.name not in (self._probed_metrics or ()):
                    self._recorder.warn_of_unseen_last_step(metric)
        self._environments.add_metrics(stepped, self._vector)

    def _finals(self, done: np.ndarray, observations: Any, info: Any) -> dict[int, Any]:
        """The observations that ended episodes. A vector that resets within the step has them in `info`, if at all."""
        slots = np.flatnonzero(done).tolist()
        with self._recorder.guard.watch("the final observations"):
            if self._mode != SAME_STEP:
                return dict(zip(slots, shares(observations, slots, self._spaces[0]), strict=True))
            info = as_batched_info(info, self._size)
            return dict(zip(slots, shares(info.get("final_obs", info.get("final_observation")), slots), strict=True))
        return {}

    def _begin(self, mask: np.ndarray, info: Any, probed: Sequence[ProbeReading] | None) -> None:
        function, slots = self._recorder.options.env_attributes, np.flatnonzero(mask)
        attributes: Any = None
        starts = None
        if self._read_probes:
            probed = probed or self._read_probes()
            begun = [probed[slot] for slot in slots.tolist()]
            starts = [reading.start for reading in begun] if self._recorder.options.replays else None
            attributes = None if function is None else as_columns([self._attributes_in(reading) for reading in begun])
        elif function is not None and not (self._is_sync or self._is_async):
            attributes = read_batched_attributes(function, self._vector, info, slots, self._size)
        self._environments.reset(mask, attributes, starts)

    def _attributes_in(self, reading: ProbeReading) -> Mapping[str, Any]:
        if isinstance(reading.attributes, Failed):
            self._recorder.guard.report(ATTRIBUTES_SUBJECT, reading.attributes.error)
            return {}
        return reading.attributes or {}

    def _as_mask(self, flags: Any) -> np.ndarray:
        return as_array(flags).astype(bool).reshape(self._size)


class _RoundedInfos:
    """Stands in for a vector's `_add_info`, and notes the values that it rounds.

    Gymnasium gives a batched `info` entry the type of the first environment's value. So where that has 0 for a reward
    term, another environment's 0.5 becomes 0 too.
    """

    def __init__(self, vector: Any) -> None:
        self._add_info = vector._add_info
        # The array, the slot and the true value. It is bounded, since the vector may outlive its wrapper.
        self._rounded: deque[tuple[np.ndarray, int, Any]] = deque(maxlen=MAX_ENTRIES * vector.num_envs)

    @classmethod
    def of(cls, vector: Any) -> "_RoundedInfos":
        require_known_version("gymnasium", "Reading a vector's infos")
        if not isinstance(vector._add_info, cls):
            vector._add_info = cls(vector)
        return vector._add_info

    def __call__(self, batch: dict[Any, Any], info: Mapping[Any, Any], slot: int) -> dict[Any, Any]:
        batch = self._add_info(batch, info, slot)
        for key, value in info.items():
            array = batch[key]
            if type(array) is np.ndarray and array.dtype.kind in ("b" if type(value) is int else "iub"):
                is_number = isinstance(value, _NUMBERS) and not str(key).startswith("_")  # such a key may be a mask's
                if is_number and (differs := array[slot] != value) is not np.False_ and np.any(differs):
                    self._rounded.append((array, slot, value))
        return batch

    def restored(self, info: Any) -> Any:
        """The batched `info` of the latest step, or a copy of it with the true values if any were rounded."""
        if not self._rounded:
            return info
        exact: dict[int, np.ndarray] = {}
        for array, slot, value in self._rounded:
            if id(array) not in exact:
                exact[id(array)] = array.astype(np.float64)
            exact[id(array)][slot] = value
        info = _with_arrays_replaced(info, exact)
        self._rounded.clear()
        return info


def _with_arrays_replaced(value: Any, by_id: Mapping[int, np.ndarray]) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_arrays_replaced(item, by_id) for key, item in value.items()}
    return by_id.get(id(value), value)


class _VectorSpy:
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
    spy = _VectorSpy(vector)
    metric.read(spy)
    return spy._lacked and not spy._asked_for_each


def _final_info(info: Any) -> Any:
    """The infos of the steps that a same-step reset replaced, or None if the vector has none apart."""
    if isinstance(info, Mapping):
        return info.get("final_info")
    return [single.get("final_info") for single in info]
