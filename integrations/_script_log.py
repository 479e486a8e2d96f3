"""A script's points, kept apart where a run's one value for each step would give a wrong curve.

W&B and TensorBoard keep every point, whatever its step. Here, values at one step are averaged, and a label sets apart a
name's second source, its second x axis, and each time that it starts over.
"""

import contextlib
import statistics
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from metrana.model.errors import MetranaStoreError
from metrana.model.series import MEDIA_ENVIRONMENT, SCRIPT_CURVES
from metrana.recording.guard import Guard
from metrana.store.runs.opening import BEFORE_FIRST_STEP
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.validation import warn_caller
from metrana.write.control import control_of
from metrana.write.run import Run

from ._script_runs import has_rl_steps, host

_EVALUATION_FOLDERS = ("eval", "evaluation", "test", "val", "valid", "validation")
# A point may come this many places late and still belong to its curve. More would take a short rollback for disorder.
_RECENT_STEPS = 32
# With more restarts, a curve's steps count something that starts over by itself, and each would cost a series.
_MOST_ATTEMPTS = 20
# A resumed job's first writes are held in memory, to be made again after a rewind. A slow start needs many.
_MOST_REPEATED_WRITES = 50_000
# A job that starts within this share of a curve is taken to start from scratch. Higher would set aside the history of
# an early checkpoint; lower would leave the first points of a short run under its rerun.
_SCRATCH_SHARE = 0.1


class ScriptGuard(Guard):
    """Its warnings point at the script's own line, however deep in these layers they arise."""

    def warn(self, cause: object, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn_caller(message)


class Origin(NamedTuple):
    """Where points come from."""

    source: str  # "wandb", or a writer's folder
    axis: str = "_step"  # what their steps count
    replaces: bool = False  # whether a second value at a step corrects the first, as in a row of W&B
    is_stray: bool = False  # whether they lack the x value that their name's other points have


class _Curve:
    """The points of one name from one origin."""

    def __init__(self, name: str, labels: dict[str, str]) -> None:
        self.name, self._labels = name, labels
        self.earlier_attempts, self.restarts = 0, 0  # those of earlier jobs that it overlaps, and its own
        self.recent: dict[int, float] = {}  # by step, the latest last
        self.highest = -1
        self.total, self.count = 0.0, 0  # of the values at the latest step
        self.overlap: tuple[int, int] | None = None  # its first step, and the higher one that an earlier job reached

    @property
    def is_past_last_attempt(self) -> bool:
        return self.earlier_attempts + self.restarts >= _MOST_ATTEMPTS

    def labels(self, restarts: int = 0) -> dict[str, str] | None:
        """Those of its points after so many restarts."""
        if (attempt := 1 + self.earlier_attempts + restarts) == 1:
            return self._labels or None
        return {**self._labels, "attempt": str(attempt) if attempt <= _MOST_ATTEMPTS else "later"}

    def add(self, step: int | None, value: float, replaces: bool) -> tuple[int | None, float]:
        """The step and the value to store. No step means the one after the series' highest."""
        if step is None or self.is_past_last_attempt:
            return None, value
        is_repeat = step == next(reversed(self.recent), None)
        if not is_repeat and self._starts_over(step):
            self.restarts, self.recent, self.highest = self.restarts + 1, {}, -1
            return self.add(step, value, replaces)
        self.total, self.count = (self.total + value, self.count + 1) if is_repeat and not replaces else (value, 1)
        self.recent[step], self.highest = value, max(step, self.highest)
        if len(self.recent) > _RECENT_STEPS:
            del self.recent[next(iter(self.recent))]
        return step, self.total / self.count

    def _starts_over(self, step: int) -> bool:
        if step > self.highest:
            return False
        is_far_back = len(self.recent) > 2 and 2 * step <= self.highest
        return is_far_back or step in self.recent or (len(self.recent) == _RECENT_STEPS and step < min(self.recent))


class ScriptLog:
    """All that a script's `wandb` calls and writers log to one run. Get it from `log_of`, and use it under `lock`."""

    def __init__(self, run: Run) -> None:
        self.run, self.guard = run, ScriptGuard()
        self.is_of_wandb = self._has_other_steps = False
        self.writers_step: int | None = None  # the highest that a writer has given a number
        self.config_keys: set[str] = set()  # those of `wandb.config`
        self._curves: dict[tuple[str, Origin, bool], _Curve] = {}  # the flag marks a histogram
        self._plain: dict[tuple[str, bool], tuple[Origin, _Curve]] = {}  # the one curve of each name without labels
        self._prefixes: dict[str, str] = {}
        self._long_curves: set[str] = set()  # those with several steps; a single point is a setting
        self._axes: set[str] = set()  # step metrics, which go on when their metrics go back
        self._earlier_curves = 0
        self._at_close: Callable[[], None] | None = None
        self._is_going_back = False
        self._writes: list[Callable[[], None]] | None = None  # while the job may still turn out to have gone back

    def begin_job(self, purge_step: int | None = None) -> None:
        """Say that the run has been resumed, by a job that may go over its steps again: from `purge_step`, if given."""
        self._curves, self._plain, self._long_curves, self._writes = {}, {}, set(), []
        self._earlier_curves = int(control_of(self.run).last_value(SCRIPT_CURVES) or 0)
        if purge_step is not None:
            self._go_back(purge_step - 1)

    def before_close(self, callback: Callable[[], None]) -> None:
        """Have this called at the run's end, and not when a rewind closes it for a moment."""
        self._at_close = callback
        control_of(self.run).before_close(self._on_close)

    def _on_close(self) -> None:
        if self._at_close is not None and not self._is_going_back:
            self._at_close()

    def purge(self, step: int) -> None:
        """A writer's `purge_step`. In a run that others share, it counts only while they have not got under way."""
        if self._writes is not None and not self._long_curves:
            self._go_back(step - 1)

    def prefix_of(self, folder: str) -> str:
        """Nothing for the first folder, and its name for each other one. Evaluation never passes for training."""
        if folder not in self._prefixes:
            parts = PurePath(folder).parts
            choices = ["/".join(parts[-count:]) + "/" for count in range(1, len(parts) + 1)]
            if parts[-1].lower() not in _EVALUATION_FOLDERS:
                choices.insert(0, "")
            taken = self._prefixes.values()
            self._prefixes[folder] = next((choice for choice in choices if choice not in taken), f"{folder}/")
        return self._prefixes[folder]

    def default_config(self, config: Mapping[str, object]) -> None:
        """A config read from text, which must not replace the typed values of `wandb.config`."""
        self.run.log_config({name: value for name, value in config.items() if name not in self.config_keys})

    def summarise(self, values: Mapping[str, object]) -> None:
        """Set attributes under `summary/`. One that cannot be stored is only left out."""
        control_of(self.run).set_run_attributes(flatten_attributes(values, "summary", lenient=True))

    def bookkeep(self, name: str, step: int) -> None:
        """A point that only tells a later job how far this one came."""
        self._write(lambda: self.run.log(name, step, step=step))

    def scalars(self, values: Mapping[str, float], step: int | None, origin: Origin, time: float | None = None) -> None:
        if (prefix := host().before_log(self.run, values, step, origin.source)) is None:
            return
        if origin.source != "wandb" and step is not None:
            self.writers_step = max(step, self.writers_step or 0)
        for name, value in values.items():
            try:
                if (series := host().scalar_name(prefix + name)) is not None:
                    self._scalar(series, value, step, origin, time)
            except Exception as error:
                self.guard.report(repr(name), error)

    def histogram(self, name: str, step: int | None, origin: Origin, **histogram: Any) -> None:
        """`histogram` has the arguments of `Run.log_histogram`."""
        if (prefix := host().before_log(self.run, [name], step, origin.source)) is not None:
            curve = self._curve(prefix + name, origin, None, is_histogram=True)
            step, _ = curve.add(step, 0.0, replaces=True)
            labels = curve.labels(curve.restarts)
            self._write(lambda: self.run.log_histogram(curve.name, step=step, labels=labels, **histogram))

    def text(self, name: str, text: str, step: int, origin: Origin) -> None:
        if place := self._media_place(name, step, origin):
            self._write(lambda: self.run.log_text(text=text, **place))

    def video(self, name: str, video: Any, fps: float, step: int, origin: Origin) -> None:
        if place := self._media_place(name, step, origin):
            self._write(lambda: self.run.log_video(video=video, fps=fps, **place))

    def _media_place(self, name: str, step: int, origin: Origin) -> dict[str, Any] | None:
        if (prefix := host().before_log(self.run, [name], step, origin.source)) is None:
            return None
        rl_step = None if has_rl_steps(self.run) else step
        return {"name": prefix + name, "rl_step": rl_step, "episode": step, "env_id": MEDIA_ENVIRONMENT}

    def _scalar(self, name: str, value: float, step: int | None, origin: Origin, time: float | None) -> None:
        first_origin, plain = self._plain.get((name, False), (origin, None))
        if plain and first_origin.source != origin.source and step in plain.recent:
            same = plain.recent[step]
            if same == value or (same != same and value != value):  # a trainer that tells both libraries everything
                return
        curve = self._curve(name, origin, step)
        step, value = curve.add(step, value, origin.replaces)
        restarts = curve.restarts
        self._write(lambda: self.run.log(name, value, None, step, curve.labels(restarts), None, time))
        if len(curve.recent) == 2 and name not in self._long_curves and name not in self._axes:
            self._long_curves.add(name)
            self._store_curve_count()
        if curve.overlap and len(curve.recent) == 1:
            self._go_back_if_most_did()

    def _curve(self, name: str, origin: Origin, step: int | None, *, is_histogram: bool = False) -> _Curve:
        if curve := self._curves.get((name, origin, is_histogram)):
            return curve
        first_origin, plain = self._plain.get((name, is_histogram), (origin, None))
        labels = {}
        if origin.source != first_origin.source:
            labels["source"] = self._prefixes.get(origin.source) or ("wandb" if origin.source == "wandb" else "writer")
        if origin.is_stray or origin.axis != first_origin.axis:
            labels["axis"] = origin.axis
        curve = _Curve(name, labels)
        while step is not None and not curve.is_past_last_attempt and (last := self._last_step(curve)) > step:
            curve.earlier_attempts, curve.overlap = curve.earlier_attempts + 1, curve.overlap or (step, last)
        self._curves[name, origin, is_histogram] = curve
        self._axes.add(origin.axis)
        if self.is_of_wandb and not origin.replaces and not self._has_other_steps:
            self._has_other_steps = True  # so a step of `wandb.log` no longer says where to cut the run
            self.run.log_attributes("wandb/other_steps", True)
        if plain is None and not labels:
            self._plain[name, is_histogram] = origin, curve
        return curve

    def _last_step(self, curve: _Curve) -> int:
        with contextlib.suppress(MetranaStoreError):  # in an outage, logging the point matters more
            if (step := self.run.get_last_step(curve.name, labels=curve.labels())) is not None:
                return step
        return -1

    def _write(self, write: Callable[[], None]) -> None:
        write()
        if self._writes is not None:
            self._writes.append(write)
            if len(self._writes) > _MOST_REPEATED_WRITES:
                self._writes = None

    def _store_curve_count(self) -> None:
        """For a later job, which rewinds the run only if it goes back over most of them."""
        self.run.log(SCRIPT_CURVES, max(len(self._long_curves), self._earlier_curves), step=0)

    def _go_back_if_most_did(self) -> None:
        """A job that only logs a few curves again, as a second evaluation does, must not cut the training's short."""
        overlaps = [curve.overlap for curve in self._curves.values() if curve.overlap]
        if self._writes is None or 2 * len(overlaps) <= self._earlier_curves:
            return
        usual = statistics.median_high(first for first, _ in overlaps)
        # A curve whose steps are far smaller counts something else, such as epochs.
        first = min(start for start, _ in overlaps if 2 * start >= usual)
        is_from_scratch = 2 * sum(start <= _SCRATCH_SHARE * end for start, end in overlaps) >= len(overlaps)
        self._go_back(BEFORE_FIRST_STEP if is_from_scratch else first - 1)

    def _go_back(self, step: int) -> None:
        writes, self._writes = self._writes or [], None
        self._is_going_back = True
        try:
            has_gone_back = host().go_back(self.run, max(step, BEFORE_FIRST_STEP))
        finally:
            self._is_going_back = False
        if has_gone_back:
            control_of(self.run).before_close(self._on_close)
            for curve in self._curves.values():
                if curve.overlap and curve.overlap[0] > step:
                    curve.earlier_attempts, curve.overlap = 0, None
            for write in writes:
                write()
            self._store_curve_count()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_writes": None}  # a worker that is handed the run never rewinds it


_logs: dict[Run, ScriptLog] = {}


def log_of(run: Run) -> ScriptLog:
    if (log := _logs.get(run)) is None:
        for closed in [other for other in _logs if other.closed]:
            del _logs[closed]
        log = _logs[run] = ScriptLog(run)
    return log
