"""A hook that records the batches of a TorchRL collector."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from metrana import Run
from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.model.keep import Keep
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording import Names, Recorder, RecordingOptions
from metrana.recording.options import checked_names, whole_number
from metrana.recording.values import as_array, entry_names, leaves

with needs_extra("torchrl"):
    from tensordict import TensorDictBase

from ._rollout_logging import as_rollout, check_run, store_rollout

__all__ = ["MetranaCollectorHook"]

_IN_WORKERS = (
    "A collector with worker processes would run a copy of this hook in each. Leave out post_collect_hook, and call "
    "hook(batch) in your loop."
)
_NOT_IN_ORDER = (
    "each row of a batch must carry on where that row of the previous batch stopped. That rules out split_trajs, "
    "set_truncated, cat_results=-1 and the asynchronous collectors."
)
_REMEMBERED_BATCHES = 256  # more than an asynchronous collector has workers


class MetranaCollectorHook:
    """Records every batch that it is called with. Pass it to a `Collector` as `post_collect_hook`.

    Args:
        run: What `metrana.init` returned.
        record: The traces to keep: keys of the batch, such as "observation", "action" or "pixels".
        terms: The entries of `batch["next"]` that are parts of the reward, or groups of them.
        info_keys: Further entries to keep at each step, from `batch["next"]` or else from the batch itself.
        env_attributes: A function of the batch that returns a mapping of tensors shaped like the batch, or constants.
        keep: Which episodes keep their traces: "all" or a `metrana.Keep`. By default the run's rule.
        strict: Raise on a fault instead of warning once.
        evaluation: Record as evaluation, at the RL step of the run's training.
        env_prefix: The start of the environments' ids, by default "env", or "eval" for evaluation.

    Examples:
        >>> from torchrl.collectors import Collector
        >>> from torchrl.envs import GymEnv
        >>> with metrana.init("ppo-1") as run:
        ...     hook = MetranaCollectorHook(run, record="action")
        ...     batches = list(Collector(GymEnv("Pendulum-v1"), frames_per_batch=5, total_frames=10,
        ...                              post_collect_hook=hook))
        >>> len(QueryClient().fetch_episode("ppo-1", "env-0", 0).steps)
        10
    """

    def __init__(
        self,
        run: Run,
        *,
        record: Names = None,
        terms: Names = None,
        info_keys: str | Iterable[str] | None = None,
        env_attributes: Callable[[Any], Mapping[str, Any] | None] | None = None,
        keep: Keep | str | None = None,
        strict: bool = False,
        evaluation: bool = False,
        env_prefix: str | None = None,
    ) -> None:
        if isinstance(info_keys, bool | Mapping):
            raise MetranaValidationError(f"info_keys must be a list of the batch's keys, not {info_keys!r}.")
        function: Any = env_attributes
        self._options = RecordingOptions(None, info_keys, function, 1, strict, evaluation, env_prefix, (), terms, keep)
        self._traced = checked_names("record", record)
        self._recorder = Recorder(check_run(run), self._options)
        self._order = _Order()
        self._lost_steps = False
        self._process = os.getpid()
        stored = self._recorder.stored_positions([f"{self._options.prefix}-0"])[0][0]
        self._rl_step = 0 if stored is None else stored + (not evaluation)

    def __call__(self, batch: Any, *, rl_step: int | None = None, after_reset: bool | None = None) -> None:
        """Record a batch, whose last axis is time.

        Args:
            batch: A collector's batch, or the result of `env.rollout`.
            rl_step: By default one more than that of the previous batch, from 0.
            after_reset: Whether all the environments were reset just before it. A collector's batch says so itself.
        """
        if os.getpid() != self._process:
            raise MetranaValidationError(_IN_WORKERS)
        if not isinstance(batch, TensorDictBase) or not batch.ndim or "next" not in batch:
            raise MetranaValidationError("The hook takes a TensorDict with a time axis and the key 'next'.")
        if after_reset is None and batch.get(("collector", "traj_ids"), None) is None:
            raise MetranaValidationError(
                "With no trajectory ids, say whether a batch begins new episodes, as in hook(batch, after_reset=True)."
            )
        recorder, evaluation = self._recorder, self._options.evaluation
        if rl_step is not None:
            self._rl_step = whole_number("rl_step", rl_step, least=0)
        if recorder.disabled or self._order.broken or not batch.numel():
            return
        with recorder.guard.watch("this batch, nor those that carry on from it"):
            if evaluation and rl_step is None:
                self._rl_step = max(self._rl_step, recorder.run.get_last_step(TOTAL_ENV_STEPS) or 0)
            self._record(batch, after_reset)
        self._rl_step += not evaluation

    def __reduce__(self) -> NoReturn:
        raise MetranaValidationError(_IN_WORKERS)

    def _record(self, batch: Any, after_reset: bool | None) -> None:
        options, shape = self._options, _shape_of(batch)
        lost_steps, self._lost_steps = self._lost_steps, True  # until this batch is stored
        done = _flags(batch["next", "done"], batch)
        terminated = done & _flags(batch["next"].get("terminated", batch["next", "done"]), batch)
        after_reset = self._order.follow(batch, done) or bool(after_reset)
        if lost_steps and not after_reset:  # the open episodes' returns would be wrong
            return
        shared: dict[str, Any] = {
            "rl_step": self._rl_step,
            "time_axis": 1,
            "env_id": [f"{options.prefix}-{slot}" for slot in range(shape[0])],
            "evaluation": options.evaluation,
            "after_reset": after_reset,
            "attributes": self._attributes(batch),
        }
        parts = list(_parts(batch))
        if not parts:
            raise LookupError("it has no reward, neither at ('next', 'reward') nor in a group of agents")
        rollouts = [
            as_rollout(_reward(part), terminated, done, labels=labels, **self._extras(part), **shared)
            for labels, part in parts
        ]
        for rollout in rollouts:
            store_rollout(self._recorder.run, rollout, options.keep)
        self._lost_steps = False

    def _extras(self, part: Any) -> dict[str, dict[str, np.ndarray]]:
        """What the options name. One that cannot be read leaves the others alone."""
        options: Any = self._options
        found: dict[str, dict[str, np.ndarray]] = {"series": {}, "terms": {}, "traces": {}, "finals": {}}
        watch = self._recorder.guard.watch
        for key in options.info_keys:
            with watch(f"info key {key!r}"):
                found["series"] |= _numbers(f"info/{key}", _look_up(key, part["next"], part), part)
        for key in options.terms:
            with watch(f"term {key!r}"):
                value = _look_up(key, part["next"])
                found["terms"] |= _numbers("" if isinstance(value, Mapping) else key, value, part)
        for key in self._traced:
            with watch(f"trace {key!r}"):
                found["traces"] |= _arrays(key, _look_up(key, part), part)
                if part["next"].get(tuple(key.split("/")), None) is not None:
                    found["finals"] |= _arrays(key, _look_up(key, part["next"]), part)
        return found

    def _attributes(self, batch: Any) -> dict[str, Any]:
        function: Any = self._options.env_attributes
        found: dict[str, Any] = {}
        with self._recorder.guard.watch("env_attributes"):
            for path, value in leaves("", function and function(batch)):
                found |= _numbers(path, value, batch) if getattr(value, "ndim", 0) else {path: value}
        return found


class _Order:
    """Checks by the trajectory ids that a row is one environment's steps, in order and with none missing."""

    def __init__(self) -> None:
        self.broken = False
        self._open: np.ndarray | None = None  # each row's trajectory, or -1 if that ended with the latest batch
        self._last_ids: deque[np.ndarray] = deque(maxlen=_REMEMBERED_BATCHES)

    def follow(self, batch: Any, done: np.ndarray) -> bool:
        """Whether the ids say that all the environments were reset before this batch."""
        if (given := batch.get(("collector", "traj_ids"), None)) is None:
            return False
        ids = as_array(given).reshape(done.shape)
        before, self._open = self._open, np.where(done[:, -1], -1, ids[:, -1])
        goes_on = ids[:, 0] == (before if before is not None and len(before) == len(ids) else -1)
        self.broken = bool(
            "mask" in batch["collector"]
            or "env_index" in batch
            or ((ids[:, 1:] != ids[:, :-1]) != done[:, :-1]).any()
            or (goes_on.any() and (~goes_on & (before != -1)).any())
            or (self._last_ids and np.isin(np.concatenate(self._last_ids), ids[~goes_on, 0]).any())
        )
        if self.broken:
            raise MetranaValidationError(_NOT_IN_ORDER)
        self._last_ids.append(ids[:, -1].copy())
        return not goes_on.any()


def _shape_of(batch: Any) -> tuple[int, int]:
    return batch.numel() // batch.shape[-1], batch.shape[-1]


def _parts(batch: Any) -> Iterator[tuple[dict[str, str] | None, Any]]:
    """The batch if it has a reward of its own, and a like view for each agent in a group that has rewards."""
    if "reward" in batch["next"]:
        yield None, batch
    for group, inner in batch["next"].items():
        if isinstance(inner, TensorDictBase) and inner.ndim == batch.ndim + 1 and "reward" in inner:
            for index in range(inner.shape[-1]):
                agent = batch[group][..., index].copy().set("next", inner[..., index])
                yield {"agent": f"{group}_{index}", "policy": group}, agent


def _reward(part: Any) -> np.ndarray:
    # `MultiStep` puts a discounted sum in the place of the step's reward.
    rewards = _numbers("", part["next"].get("original_reward", part["next", "reward"]), part)
    if len(rewards) != 1:
        raise ValueError(f"a reward must be one number, not {len(rewards)}")
    return rewards.popitem()[1]


def _flags(value: Any, batch: Any) -> np.ndarray:
    return as_array(value).astype(bool).reshape(_shape_of(batch))


def _look_up(key: str, *places: Any) -> Any:
    for place in places:
        if (value := place.get(tuple(key.split("/")), None)) is not None:
            return value
    raise LookupError(f"the batch has no such key. It has: {', '.join(sorted(places[0].keys()))}")


def _arrays(name: str, value: Any, batch: Any) -> dict[str, np.ndarray]:
    """A tensor, or each one of a group, as `[N, T, ...]`."""
    found = {}
    for path, leaf in leaves(name, value):
        if leaf.shape[: batch.ndim] != batch.shape:
            raise ValueError(f"{path!r} has shape {list(leaf.shape)}, which must begin with {list(batch.shape)}")
        found[path] = as_array(leaf).reshape(*_shape_of(batch), *leaf.shape[batch.ndim :])
    return found


def _numbers(name: str, value: Any, batch: Any) -> dict[str, np.ndarray]:
    """Likewise, with an `[N, T]` array for each entry. TorchRL gives single numbers a last axis of length 1."""
    found: dict[str, np.ndarray] = {}
    for path, array in _arrays(name, value, batch).items():
        entries = np.moveaxis(array.reshape(*array.shape[:2], -1), -1, 0)
        found.update(zip([path] if len(entries) == 1 else entry_names(path, array.shape[2:]), entries, strict=True))
    return found
