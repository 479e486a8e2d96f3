"""Recording the rows that rsl_rl's wrapper gathered, once they are on the host.

A row is one of three things: a step, with "rewards" and "dones"; the "fragments", which mark the running episodes that
are not whole; or else the start of every environment's episode.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from metrana.recording import LoopClock, Recorder, VectorRecorder
from metrana.recording.batches import shares
from metrana.recording.readings import read_batched_attributes
from metrana.recording.values import entry_names, leaves
from metrana.write.episodes.step_block import Channel
from metrana.write.gathering.events import STEP_WEIGHT

from ._device_steps import Row


class RolloutRecorder(Recorder):
    """Keeps events until `hand_over`. The writer's work for each environment is then done once a rollout."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._held: list[Any] = []
        self._held_weight = 0

    def put(self, events: Sequence[Any], weight: int = STEP_WEIGHT) -> None:
        self._held += events
        self._held_weight += weight

    def hand_over(self) -> None:
        held, weight, self._held, self._held_weight = self._held, self._held_weight, [], 0
        super().put(held, weight)


class RowRecording:
    def __init__(
        self,
        recorder: RolloutRecorder,
        clock: LoopClock,
        env_ids: Sequence[str],
        term_names: Sequence[str],
        action_space: Any,
    ) -> None:
        self._recorder, self._clock, self._size = recorder, clock, len(env_ids)
        self._vector = VectorRecorder(recorder, env_ids)
        self._vector.spaces = None, action_space
        self._terms = [recorder.channels().term(name, name) for name in term_names]
        self._terminations: dict[str, Channel] = {}

    def record(self, rows: Sequence[Row]) -> None:
        for row in rows:
            try:
                if "rewards" in row:
                    self._step(row)
                elif "fragments" in row:
                    self._vector.withhold_results(self._flags(row["fragments"]))
                else:
                    self._begin(np.ones(self._size, dtype=bool), row)
            except Exception as error:
                self.abandon(error)
        self._recorder.hand_over()
        with self._recorder.guard.watch("the reward's terms"):
            self._check_terms(rows[-1])

    def report_non_finite(self) -> None:
        self._vector.report_non_finite()
        self._recorder.hand_over()

    def abandon(self, error: Exception) -> None:
        """The open episodes may lack a step now. Each environment is recorded again from its next episode."""
        self._vector.abandon()
        self._recorder.hand_over()
        self._recorder.guard.report("a step", error)

    def _step(self, row: Row) -> None:
        vector, recorder = self._vector, self._recorder
        stepped, done = vector.running.copy(), self._flags(row["dones"])
        terminated = done & ~self._flags(row["time_outs"]) if "time_outs" in row else done
        if "terminated" in row:  # a fall at the very last step is a fall
            terminated = terminated | (done & self._flags(row["terminated"]))
        self._clock.tick(self._size)
        observations, actions = row.get("on_device", (None, None))
        vector.observe(row.get("observation"), observations)
        vector.step(stepped, row["rewards"], vector.copy_actions(row.get("action"), actions))
        if "success" in row:
            vector.add_success(stepped & done, row["success"])
        for channel, values in zip(self._terms, row.get("terms", ()), strict=True):
            vector.add(channel, values, stepped)
        for name, fired in row.get("terminations", {}).items():
            if name not in self._terminations:
                self._terminations[name] = Channel(f"terminations/{name}", kind="trace", how="last")
            vector.add(self._terminations[name], done & self._flags(fired), stepped)
        if "info" in row:
            vector.add_info(stepped, row["info"])
        vector.add_metrics(stepped & ~done, row)
        slots = np.flatnonzero(done & stepped).tolist() if "final" in row else []
        vector.finish(terminated, done, dict(zip(slots, shares(row.get("final"), slots), strict=True)))
        if done.any():
            self._begin(done, row)
            for metric in recorder.metrics:
                recorder.warn_of_unseen_last_step(metric)

    def _begin(self, mask: np.ndarray, row: Row) -> None:
        attributes = row.get("attributes") or None
        if isinstance(attributes, Mapping):
            slots = np.flatnonzero(mask)
            attributes = read_batched_attributes(self._by_entry, attributes, None, slots, self._size)
        self._vector.reset(mask, attributes)

    def _by_entry(self, attributes: Mapping[str, Any], _: Any) -> dict[str, Any]:
        """An `[N, k]` tensor as k attributes, and `[N, 1]` as one, which can be compared as numbers."""
        by_name: dict[str, Any] = {}
        for path, value in leaves("", attributes):
            if isinstance(value, np.ndarray) and value.ndim > 1 and len(value) == self._size:
                entries = value.reshape(self._size, -1).T
                names = [path] if len(entries) == 1 else entry_names(path, value.shape[1:])
                by_name.update(zip(names, entries, strict=True))
            else:
                by_name[path] = value
        return by_name

    def _check_terms(self, row: Row) -> None:
        """Their scale is inferred from the simulator's insides, so it is checked against the reward."""
        if "terms" in row:
            terms, rewards = row["terms"], row["rewards"].reshape(self._size)
            with np.errstate(invalid="ignore"):
                differs = np.abs(terms.sum(axis=0) - rewards) > 1e-3 * np.abs(terms).sum(axis=0) + 1e-6
            if differs.any():
                self._recorder.guard.warn(
                    "terms",
                    "The reward manager's terms do not add up to the reward. Either something changes the reward after "
                    "the manager, or this version of the simulator scales its terms in another way than by step_dt.",
                )

    def _flags(self, values: Any) -> np.ndarray:
        return np.asarray(values).astype(bool).reshape(self._size)
