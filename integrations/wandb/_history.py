"""`wandb.log` and `define_metric`: rows of values, and the step at which each value is stored."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from metrana.model.limits import MAX_ATTRIBUTE_NESTING, MAX_POSITION
from metrana.model.series import WANDB_STEP
from metrana.write.calls.validation import as_position, as_values

from .._script_log import Origin, ScriptLog
from ._mappings import Summary
from ._types import Histogram, Image, Media, Table, Text

_BY_ROW = Origin("wandb", replaces=True)
_LONGEST_VECTOR = 32  # as in W&B, a longer array is a histogram


@dataclass(frozen=True)
class Metric:
    """What `define_metric` said of a name, or of all that begin with what stands before a `*`."""

    name: str
    step_metric: str | None = None
    step_sync: bool = True
    summary: tuple[str, ...] = ()


_UNDEFINED = Metric("")


class History:
    """A value that goes by the row's step is stored at once. One with a step metric waits for its row's end."""

    def __init__(self, log: ScriptLog, summary: Summary, step: int, is_resumed: bool) -> None:
        self.step = step
        self._may_go_back = is_resumed  # once, since a job that loads a checkpoint logs from that step on
        self._log, self._summary = log, summary
        self._definitions: dict[str, Metric] = {}
        self._by_name: dict[str, Metric] = {}
        self._row: dict[str, float | Media] = {}
        self._waiting: set[str] = set()
        self._fractional_axes: set[str] = set()
        self._last_numbers: dict[str, float] = {}  # by dotted name

    def define(self, name: str, overwrite: bool, **given: Any) -> Metric:
        earlier = None if overwrite else self._definitions.get(name)
        self._definitions[name] = replace(earlier or Metric(name), **{k: v for k, v in given.items() if v is not None})
        self._by_name.clear()
        return self._definitions[name]

    def log(self, data: Mapping[Any, object], step: object, commit: bool | None) -> None:
        if step is not None and not self._go_to(step):
            return
        values = dict(self._leaves(data, "", 0))
        if values and not self._row:
            self._log.bookkeep(WANDB_STEP, self.step)  # so that a resumed run knows its step
        self._row.update(values)
        self._waiting.update(name for name in values if self._definition(name).step_metric)
        self._store({name: value for name, value in values.items() if name not in self._waiting}, self.step, _BY_ROW)
        if commit or (commit is None and step is None):
            self.commit()
            self.step += 1

    def commit(self) -> None:
        row, waiting, self._row, self._waiting = self._row, self._waiting, {}, set()
        numbers = {_dotted(name): value for name, value in row.items() if isinstance(value, float)}
        self._last_numbers.update(numbers)
        synced = {one.step_metric for one in map(self._definition, waiting) if one.step_sync}
        numbers |= {axis: x for axis in synced if axis and (x := self._last_numbers.get(axis)) is not None}
        by_place: dict[tuple[int, Origin], dict[str, float | Media]] = defaultdict(dict)
        for name, value in row.items():
            definition, step = self._definition(name), self.step
            if name in waiting:
                step, origin = self._place(definition, numbers)
                by_place[step, origin][name] = value
            if isinstance(value, float):
                try:
                    self._summary._note(name.split(_NESTING), value, definition.summary, step)
                except Exception as error:
                    self._log.guard.report(f"the summary of {_slashed(name)!r}", error)
        for (step, origin), values in by_place.items():
            self._store(values, step, origin)

    def _go_to(self, given: Any) -> bool:
        """False for a step that has passed."""
        try:
            step = as_position("step", int(given))
        except (ValueError, TypeError, OverflowError, RuntimeError):
            self._log.guard.warn("step", f"wandb.log cannot use the step {given!r}, so it used the current one.")
            return True
        may_go_back, self._may_go_back = self._may_go_back, False
        if step < self.step and not may_go_back:
            self._log.guard.warn(
                "step back",
                f"wandb.log was given step {step}, but is at step {self.step}. As in W&B, such calls are ignored. "
                "To log out of order, use define_metric(step_metric=...).",
            )
            return False
        if step != self.step:
            self.commit()
            self.step = step
        return True

    def _place(self, definition: Metric, row: Mapping[str, float]) -> tuple[int, Origin]:
        axis = definition.step_metric or "_step"
        if (x := row.get(axis)) is None:
            return self.step, _BY_ROW._replace(is_stray=axis not in ("_step", "_runtime", "_timestamp"))
        if not (x.is_integer() and 0 <= x <= MAX_POSITION):
            self._log.guard.warn(
                ("axis", axis), f"Steps are whole numbers, but {axis!r} is {x}. Its metrics go by wandb.log's step."
            )
            self._fractional_axes.add(axis)
        return (self.step, _BY_ROW) if axis in self._fractional_axes else (int(x), Origin("wandb", axis))

    def _definition(self, name: str) -> Metric:
        """Its own, or else that of the longest pattern that fits. A step metric is not its own x axis."""
        if (definition := self._by_name.get(name)) is None:
            dotted = _dotted(name)
            fitting = [one for one in self._definitions if one.endswith("*") and dotted.startswith(one[:-1])]
            key = dotted if dotted in self._definitions else max(fitting, key=len, default="")
            definition = self._definitions.get(key, _UNDEFINED)
            self._by_name[name] = definition = (
                replace(definition, step_metric=None) if definition.step_metric == dotted else definition
            )
        return definition

    def _store(self, values: Mapping[str, float | Media], step: int, origin: Origin) -> None:
        if numbers := {_slashed(name): value for name, value in values.items() if isinstance(value, float)}:
            self._log.scalars(numbers, step, origin)
        for name, value in values.items():
            if isinstance(value, Media):
                with self._log.guard.watch(repr(_slashed(name))):
                    value.store(self._log, _slashed(name), step, origin)

    def _leaves(self, data: Mapping[Any, object], prefix: str, depth: int) -> Iterator[tuple[str, float | Media]]:
        for key, value in data.items():
            name = f"{prefix}{key}"
            if type(value) is float:
                yield name, value
            elif value is not None:
                try:
                    yield from self._converted(name, value, depth)
                except _TooDeepError as error:
                    if depth:  # give up on the whole entry, which may hold itself many times
                        raise
                    self._log.guard.report(repr(name), error)
                except Exception as error:
                    self._log.guard.report(repr(_slashed(name)), error)

    def _converted(self, name: str, value: Any, depth: int) -> Iterator[tuple[str, float | Media]]:
        is_list = isinstance(value, list | tuple) and len(value) > 0
        if isinstance(value, Mapping) or (is_list and isinstance(value[0], Media | Mapping | str)):
            if depth >= MAX_ATTRIBUTE_NESTING:
                raise _TooDeepError(f"it holds itself, or is nested more than {MAX_ATTRIBUTE_NESTING} deep")
            yield from self._leaves(dict(enumerate(value)) if is_list else value, name + _NESTING, depth + 1)
        elif isinstance(value, Media):
            yield name, value.frozen()
        elif isinstance(value, str):
            if self._summary.get(_slashed(name)) != value:
                self._summary[_slashed(name)] = value
                yield name, Text(value)
        elif hasattr(value, "itertuples") and value.ndim == 2:
            yield name, Table(dataframe=value).frozen()
        elif hasattr(value, "savefig") or hasattr(value, "getbands"):
            yield name, Image(value)
        elif (array := as_values(_slashed(name), value)).size == 1:
            yield name, float(array.item())
        elif array.size > _LONGEST_VECTOR:
            yield name, Histogram(array.copy())
        else:
            yield from ((f"{name}{_NESTING}{index}", float(one)) for index, one in enumerate(array.flat))


class _TooDeepError(ValueError):
    pass


# Between the keys of nested mappings. `define_metric` spells it as a dot, and a series' name as a slash.
_NESTING = "\x1f"


def _dotted(name: str) -> str:
    return name.replace(_NESTING, ".")


def _slashed(name: str) -> str:
    return name.replace(_NESTING, "/")
