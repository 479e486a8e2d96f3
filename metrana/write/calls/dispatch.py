"""From logging calls to buffer entries. Each call checks everything before it changes anything."""

import warnings
from collections.abc import Callable
from time import time_ns
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH, MAX_POSITION
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.batch import EnvironmentAttribute, RunAttribute, TagChange
from metrana.store.records.stream_ids import SeriesLimit
from metrana.store.tables import NO_EPISODE
from metrana.write.calls import buffer as kinds
from metrana.write.calls.buffer import ENTRY_WEIGHT, Buffer, Entry, column_bytes, pack_float, pack_int, text_weight
from metrana.write.calls.flattening import check_tags, flatten_attributes
from metrana.write.calls.steps import Plan, StepArguments, fit_shapes, one_step, one_step_each, plan_steps
from metrana.write.calls.streams import Group, Resume, Series, Streams, environment_ids
from metrana.write.calls.validation import (
    DEFAULT_ENVIRONMENT,
    as_position,
    as_positions,
    as_timestamps,
    as_values,
    check_name,
    check_text,
    named_values,
    series_identity,
)

_NUMBERS = frozenset({float, np.float64, np.float32, bool})
_OPTIONAL_INT = (int, type(None))
_STEP_SCALE = Scale.ENVIRONMENT_STEP


class RunSeries:
    """A run-level series, with its highest point."""

    def __init__(self, identity: SeriesIdentity, number: int) -> None:
        self.identity = identity
        self.number_bytes = pack_int(number)
        self.step = -1
        self.value: float | None = None
        self.resumed = False

    def reach(self, step: int, value: float) -> None:
        if step >= self.step:
            self.step, self.value = step, value


class Calls:
    """The state behind one writer's calls. Its caller holds the writer's lock."""

    def __init__(self, buffer: Buffer, resume: Resume, resume_run_series: Callable[[list[RunSeries]], None]) -> None:
        self.limit = SeriesLimit()
        self.streams = Streams(buffer, resume, self.limit)
        self.highest_rl_step: int | None = None  # of those that this writer was given
        self.resumed_at_rl_step: int | None = None
        self._buffer = buffer
        self._resume_run_series = resume_run_series
        self._run_series: dict[Any, RunSeries] = {}  # by identity, and by the arguments that named it
        self._logged_at = 0

    def steps(
        self,
        metric_name: Any,
        value: Any,
        rl_step: Any,
        episode: Any,
        evaluation: Any,
        env_step: Any,
        first_step: int,
        env_id: Any,
        labels: Any,
        timestamp: Any,
    ) -> None:
        now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(timestamp)
        if (
            type(rl_step) is type(now) is int
            and type(metric_name) is str
            and 0 <= rl_step <= MAX_POSITION
            and (
                entry := self._plain_step(
                    metric_name, value, rl_step, episode, evaluation, env_step, first_step, env_id, labels, now
                )
            )
        ):
            self._add((entry,), rl_step)
            return
        arguments = StepArguments(
            NO_EPISODE if episode is None else as_positions("episode", episode),
            None if env_step is None else as_positions("env_step", env_step),
            as_positions("rl_step", rl_step),
            now,
            first_step,
        )
        ids, single = environment_ids(env_id)
        plans = []
        for name, given in named_values(metric_name, value):
            series = self.streams.series(name, _STEP_SCALE, labels, evaluation)
            values, fitted = fit_shapes(name, as_values(name, given), len(ids), single, arguments)
            if values.size:
                plans.append(plan_steps(series, self.streams.group(series, ids, env_step is None), values, fitted))
        self._commit(plans, [], arguments.rl_step)

    def _plain_step(
        self,
        metric_name: str,
        value: Any,
        rl_step: int,
        episode: Any,
        evaluation: Any,
        env_step: Any,
        first_step: int,
        env_id: Any,
        labels: Any,
        now: int,
    ) -> Entry | None:
        """The calls that a training loop makes at every step. None, with nothing changed, for any other."""
        series = self.streams.series(metric_name, _STEP_SCALE, labels, evaluation)
        if type(episode) is np.int64:
            episode = int(episode)
        if episode is None:
            episode = NO_EPISODE
        elif not series.episodic or (type(episode) is int and not 0 <= episode <= MAX_POSITION):
            return None
        if env_id is None or type(env_id) is str:
            slot = series.slots.get(DEFAULT_ENVIRONMENT if env_id is None else env_id)
            if slot is not None and _is_number(value) and type(episode) is int and type(env_step) in _OPTIONAL_INT:
                return one_step(series, slot, value, rl_step, episode, env_step, first_step, now)
        elif (
            type(value) is np.ndarray
            and type(env_id) in (list, tuple)
            and value.shape in ((len(env_id),), (len(env_id), 1))
            and value.dtype.kind in "fiub"
            and len(value)
            and series.episodic is (episode is not NO_EPISODE)
        ):
            if value.ndim == 2:
                shape, value = value.shape, value[:, 0]
                if type(episode) is np.ndarray and episode.shape == shape:
                    episode = episode[:, 0]
                if type(env_step) is np.ndarray and env_step.shape == shape:
                    env_step = env_step[:, 0]
            group = self.streams.group(series, env_id, env_step is None)
            return one_step_each(series, group, value, rl_step, episode, env_step, first_step, now)
        return None

    def episodes(
        self,
        metric_name: Any,
        value: Any,
        rl_step: Any,
        evaluation: Any,
        episode: Any,
        env_id: Any,
        labels: Any,
        timestamp: Any,
    ) -> None:
        given_episode = None if episode is None else as_positions("episode", episode)
        rl_step = as_positions("rl_step", rl_step)
        now = time_ns() // 1_000_000 if timestamp is None else as_timestamps(timestamp)
        if type(given_episode) is type(rl_step) is type(now) is int and type(env_id) is str and _is_number(value):
            series = (
                self.streams.series(metric_name, Scale.EPISODE, labels, evaluation)
                if type(metric_name) is str
                else None
            )
            if series is not None and (slot := series.slots.get(env_id)) is not None:
                self._add((_one_episode(series, slot, value, rl_step, given_episode, now),), rl_step)
                return
        ids, single = environment_ids(env_id)
        count = len(ids)
        for argument, column in (("episode", given_episode), ("rl_step", rl_step), ("timestamp", now)):
            _check_shape(argument, column, (count,), "one for each env_id")
        plans, numbered = [], []
        for name, given in named_values(metric_name, value):
            series = self.streams.series(name, Scale.EPISODE, labels, evaluation)
            values = as_values(name, given)
            if values.shape != (count,) and not (single and not values.ndim):
                expected = "one env_id it must be a scalar" if single else f"{count} env_ids it must be [{count}]"
                raise MetranaValidationError(
                    f"the value of {name!r} has shape {list(values.shape)}, but for {expected}"
                )
            if not count:
                continue
            group = self.streams.group(series, ids, episode is None)
            last = series.episode[group.slots]
            episodes = self._next_episodes(series, group) if given_episode is None else given_episode
            if episode is None:
                numbered.append((kinds.NUMBERED, 1 + count, group.streams.tolist()))
            columns = (column_bytes(column, count) for column in (episodes, 0, rl_step, now))
            entry = (kinds.EPISODES, ENTRY_WEIGHT + count, group.stream_bytes, *columns, values.tobytes())
            highest = np.maximum(last, episodes), 0, np.maximum(series.rl_step[group.slots], rl_step)
            plans.append(Plan(series, group, entry, True, *highest))
        self._commit(plans, numbered, rl_step)

    def run_points(
        self, metric_name: Any, value: Any, step: Any, labels: Any, evaluation: Any, timestamp: Any, own_step: bool
    ) -> None:
        given_step = None if step is None else as_positions("step", step)
        logged_at = self._now()
        now = logged_at // 1000 if timestamp is None else as_timestamps(timestamp)
        named: list[tuple[RunSeries, Any]] = [
            (self.run_series(name, labels, evaluation), given if type(given) is float else as_values(name, given))
            for name, given in named_values(metric_name, value)
        ]
        if step is None and (unread := [series for series, _ in named if not series.resumed]):
            self._resume_run_series(unread)
        entries, reached = [], []
        for series, values in named:
            shape = () if type(values) is float else values.shape
            if len(shape) > 1:
                name = series.identity.metric
                raise MetranaValidationError(
                    f"the value of {name!r} has shape {list(shape)}; it must be a scalar or 1-D"
                )
            _check_shape("step", given_step, shape, "one for each value")
            _check_shape("timestamp", now, shape, "one for each value")
            steps: Any = series.step + 1 if given_step is None else given_step
            if not shape:
                count, highest, data = 1, (steps, float(values)), pack_float(values)
            elif count := shape[0]:
                steps = np.arange(steps, steps + count) if isinstance(steps, int) else steps
                at = count - 1 - int(steps[::-1].argmax())
                highest, data = (int(steps[at]), float(values[at])), values.tobytes()
            else:
                continue
            if highest[0] > MAX_POSITION:
                raise MetranaValidationError(f"step of {series.identity.key!r} would pass 2**53")
            step_bytes = column_bytes(steps, count)
            by = step_bytes if own_step or self.highest_rl_step is None else pack_int(self.highest_rl_step) * count
            times = column_bytes(now, count), pack_int(logged_at) * count
            entries.append(
                (kinds.RUN_POINTS, ENTRY_WEIGHT + count, series.number_bytes * count, step_bytes, by, *times, data)
            )
            reached.append((series, highest))
        for series, highest in reached:
            series.reach(*highest)
        self._buffer.add(entries)

    def run_series(self, metric_name: Any, labels: Any, evaluation: Any) -> RunSeries:
        try:
            key = (metric_name, evaluation, labels if labels is None else (*labels.items(),))
            return self._run_series[key]
        except (KeyError, TypeError, AttributeError):
            identity = series_identity(metric_name, Scale.ML_STEP, labels, evaluation)
        if identity not in self._run_series:
            self.limit.admit(identity)
            self._buffer.run_series.append(identity)
            self._run_series[identity] = RunSeries(identity, len(self._buffer.run_series) - 1)
        self._run_series[key] = self._run_series[identity]
        return self._run_series[identity]

    def environment_attributes(self, env_id: Any, value: Any, episode: Any, rl_step: Any) -> None:
        name = check_name("env_id", env_id)
        position = self.streams.latest(name)[2] if episode is None else as_position("episode", episode)
        rl_step = self._rl_step_of_attributes() if rl_step is None else as_position("rl_step", rl_step)
        now = self._now()
        versions = [
            EnvironmentAttribute(name, path, position, rl_step, stored, now, or_current=episode is None)
            for path, stored in flatten_attributes(value).items()
        ]
        self._buffer.add([(kinds.ENVIRONMENT_ATTRIBUTE, text_weight(v.value.text_value), v) for v in versions])

    def run_attributes(self, attributes: dict[str, Any]) -> None:
        rl_step, now = self._rl_step_of_attributes(), self._now()
        changes = [RunAttribute(path, rl_step, stored, now) for path, stored in attributes.items()]
        self._buffer.add([(kinds.RUN_ATTRIBUTE, text_weight(change.value.text_value), change) for change in changes])

    def tags(self, tags: Any, present: bool) -> None:
        now = self._now()
        self._buffer.add([(kinds.TAG, text_weight(tag), TagChange(tag, present, now)) for tag in check_tags(tags)])

    def describe(self, metric_name: Any, description: Any) -> None:
        item = check_name("metric_name", metric_name), check_text("description", description, MAX_ATTRIBUTE_LENGTH)
        self._buffer.add([(kinds.DESCRIPTION, text_weight(description), item)])

    def _now(self) -> int:
        """Microseconds that never go back, since the later of two calls must win."""
        self._logged_at = max(time_ns() // 1000, self._logged_at + 1)
        return self._logged_at

    def _rl_step_of_attributes(self) -> int | None:
        return self.resumed_at_rl_step if self.highest_rl_step is None else self.highest_rl_step

    def _next_episodes(self, series: Series, group: Group) -> Any:
        episodes = np.maximum(series.episode[group.slots], -1) + 1
        if episodes[episodes.argmax()] > MAX_POSITION:
            raise MetranaValidationError(f"episode of {series.identity.key!r} would pass 2**53")
        for name, episode in zip(group.names, episodes.tolist(), strict=True):
            if series.warned_of_lag:
                break
            if (latest := self.streams.latest(name)[1]) > episode + 1:
                series.warned_of_lag = True
                warnings.warn(
                    f"{series.identity.key!r} was logged with no episode, so it goes to its own next one, {episode}, "
                    f"but environment {name!r} is at episode {latest}. Pass episode= to line them up.",
                    MetranaWarning,
                    stacklevel=5,
                )
        return episodes

    def _commit(self, plans: list[Plan], others: list[Entry], rl_step: Any) -> None:
        # Positions first: Ctrl-C in between then leaves a gap, never two points at one position.
        for plan in plans:
            plan.advance()
            others.append(plan.entry)
        if plans:
            self._add(others, rl_step if isinstance(rl_step, int) else int(rl_step.max()))

    def _add(self, entries: Any, rl_step: int) -> None:
        if is_new := self.highest_rl_step is None or rl_step > self.highest_rl_step:
            self.highest_rl_step = rl_step
        self._buffer.add(entries, begins_rl_step=is_new)


def _one_episode(series: Series, slot: int, value: float, rl_step: int, episode: int, now: int) -> Entry:
    episodes, _, rl_steps, streams = series.cells
    episodes[slot], rl_steps[slot] = max(episodes[slot], episode), max(rl_steps[slot], rl_step)
    columns = map(pack_int, (streams[slot], episode, 0, rl_step, now))
    return (kinds.EPISODES, ENTRY_WEIGHT + 1, *columns, pack_float(value))


def _is_number(value: Any) -> bool:
    return type(value) in _NUMBERS or (type(value) is int and abs(value) <= MAX_POSITION)


def _check_shape(argument: str, column: Any, shape: tuple[int, ...], meaning: str) -> None:
    if isinstance(column, np.ndarray) and column.shape != shape:
        raise MetranaValidationError(
            f"{argument} has shape {list(column.shape)}, but must be a scalar or {meaning} ({list(shape)})"
        )
