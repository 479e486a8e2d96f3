"""Making the `Channel`s of one agent, or of environments that have no agents. Each names one series or trace."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from metrana.model.series import Scale
from metrana.recording.guard import Guard
from metrana.recording.values import as_array
from metrana.write.calls.validation import series_identity
from metrana.write.episodes.step_block import Channel

REWARD = "the reward"


class Channels:
    """Makes each channel once. One whose name cannot be stored is reported at once, and then stores nothing.

    Attributes:
        terms: Every part of the reward that has been met. At a step that lacks one, it is 0.
    """

    def __init__(self, labels: dict[str, str] | None, guard: Guard, record: tuple[str, ...]) -> None:
        self._labels, self._guard, self._record = labels, guard, record
        self._known: dict[tuple[str, str], Channel] = {}
        self.terms: dict[str, Channel] = {}
        self.labels = tuple(sorted((labels or {}).items()))
        self.reward = self.series("reward", "sum", REWARD)

    def series(self, name: str, how: str | None = None, subject: str | None = None) -> Channel:
        """A fault of `subject` in an episode withholds the `EPISODE` point that `how` would give."""
        return self._known.get(("series", name)) or self._add("series", name, how, subject)

    def result(self, name: str) -> Channel:
        """A channel whose last value in an episode is that episode's result. Its steps are not stored."""
        return self._known.get(("result", name)) or self._add("result", name, "last", None)

    def fault(self, subject: str) -> Channel:
        """A channel that stores nothing, and marks the episodes in which `subject` could not be read."""
        return self._known.get(("fault", subject)) or self._add("fault", subject, "max", None)

    def term(self, key: str, entry: str) -> Channel:
        """The channel of `entry`, a path under the info key `key`. In a dict of terms, `key` is no part of the name."""
        if entry not in self.terms:
            inner = entry[len(key) + 1 :]
            name = f"terms/{entry if not inner or inner[0].isdigit() else inner}"
            self.terms[entry] = self._add("trace", name, "sum", term_subject(key))
        return self.terms[entry]

    def traces(self, root: str, value: Any, space: Any = None) -> dict[Channel, np.ndarray]:
        """Copies of the arrays in an "observation" or an "action", as far as `record` names them."""
        arrays = {}
        for name, part in parts_of(root, value, space):
            if channel := self._known.get(("trace", name)) or self._add_trace(name):
                try:
                    array = np.array(as_array(part))
                    if array.dtype.kind not in "biufc":
                        raise TypeError(f"a {type(part).__name__} is not a numeric array")
                    arrays[channel] = array
                except Exception as error:
                    self._guard.report(f"trace {name!r}", error)
        return arrays

    def traced_names(self) -> list[str]:
        return [name for kind, name in self._known if kind == "trace"]

    def _add_trace(self, name: str) -> Channel | None:
        wanted = any(is_under(name, path) for path in self._record)
        return self._add("trace", name, None, None) if wanted else None

    def _add(self, kind: Any, name: str, how: str | None, subject: str | None) -> Channel:
        channel = Channel(name, self._labels, kind, how, self.fault(subject) if how and subject else None)
        try:
            if kind != "fault":
                series_identity(name, Scale.ENVIRONMENT_STEP, self._labels)
        except Exception as error:
            self._guard.report(f"{kind} {name!r}", error)
            channel = Channel(name, kind="fault")
        return self._known.setdefault((kind, name), channel)


def term_subject(key: str) -> str:
    return f"term {key!r}"


def is_under(name: str, path: str) -> bool:
    return name == path or name.startswith(f"{path}/")


def parts_of(name: str, value: Any, space: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a value of a `Dict` or `Tuple` space. The space, if known, tells a tuple from an array."""
    spaces = getattr(space, "spaces", None)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from parts_of(f"{name}/{key}", item, spaces.get(key) if isinstance(spaces, Mapping) else None)
    elif isinstance(value, tuple) if space is None else isinstance(spaces, tuple) and isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from parts_of(f"{name}/{index}", item, spaces[index] if spaces and index < len(spaces) else None)
    elif value is not None:
        yield name, value
