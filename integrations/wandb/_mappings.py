"""`wandb.config` and `wandb.summary`: mappings that are also a run's attributes."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from metrana.write.calls.flattening import whole_entries

from .._script_log import ScriptLog
from .._script_runs import lock


def config_entries(config: object) -> dict[str, Any]:
    """From all that `wandb.init` takes as a config: a mapping, an object with fields, or the path of a YAML file."""
    if isinstance(config, str):
        loaded = yaml.safe_load(Path(config).read_text()) or {}
        return {key: one["value"] if isinstance(one, dict) and "value" in one else one for key, one in loaded.items()}
    return {} if config is None else {str(key): fetch() for key, fetch in whole_entries("config", config)}


class _Attributes(MutableMapping[str, Any]):
    """Entries are also reached with a dot."""

    _log: ScriptLog
    _items: dict[str, Any]

    def __init__(self, log: ScriptLog, earlier: Mapping[str, Any]) -> None:
        vars(self).update(_log=log, _items=dict(earlier))

    def _store(self, entries: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def update(self, d: Any = None, allow_val_change: object = None, **more: Any) -> None:  # type: ignore[override]
        with lock(), self._log.guard.watch(f"wandb.{type(self).__name__.lower()}"):
            entries = {**config_entries(d), **more}
            gone = {key: _unset(self._items[key], value) for key, value in entries.items() if key in self._items}
            self._items.update(entries)
            self._store({key: paths for key, paths in gone.items() if paths != {}})
            self._store(entries)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__") or key == "_items" or key not in self:
            raise AttributeError(f"wandb.{type(self).__name__.lower()} has no entry {key!r}")
        return self[key]

    def __delitem__(self, key: str) -> None:
        self.update({key: None})
        del self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    _as_dict = as_dict

    def __repr__(self) -> str:
        return repr(dict(self))


def _unset(old: object, new: object) -> object:
    """None at each path of the old value that the new one lacks, since a nested value is replaced as a whole."""
    if not isinstance(old, Mapping):
        return None if isinstance(new, Mapping) else {}
    kept = new if isinstance(new, Mapping) else {}
    paths = {
        key: _unset(one, kept.get(key)) if key in kept or isinstance(one, Mapping) else None for key, one in old.items()
    }
    return {key: path for key, path in paths.items() if path != {}}


class Config(_Attributes):
    """Stored under `config/`. A value may always change, and the run's timeline then shows that it did."""

    def _store(self, entries: Mapping[str, Any]) -> None:
        self._log.config_keys.update(entries)
        self._log.run.log_config(entries)

    def setdefaults(self, d: object) -> None:
        with self._log.guard.watch("wandb.config"):
            self.update({key: value for key, value in config_entries(d).items() if key not in self})

    def persist(self) -> None:
        """Store it again, after a nested value was changed in place."""
        self.update(self._items)


class Aggregate:
    """What `define_metric(summary=...)` may ask of a metric's values."""

    def __init__(self) -> None:
        self._count, self._total = 0, 0.0
        self._figures = {"min": math.nan, "max": math.nan}

    def add(self, value: float) -> None:
        self._count, self._total = self._count + 1, self._total + value
        figures = self._figures
        figures.setdefault("first", value)
        figures.update(last=value, mean=self._total / self._count)
        if not math.isnan(value):
            figures.update(min=min(value, figures["min"]), max=max(value, figures["max"]))

    def figures(self, kinds: Collection[str]) -> dict[str, float]:
        return {kind: self._figures[kind] for kind in kinds if kind in self._figures}


class Summary(_Attributes):
    """Each metric's last value, or what `define_metric` asked for. It is stored under `summary/`."""

    _aggregates: dict[str, Aggregate]
    _unstored: set[str]
    _earlier_values: Callable[[str, int], Sequence[float]]

    def __init__(
        self, log: ScriptLog, earlier: Mapping[str, Any], earlier_values: Callable[[str, int], Sequence[float]]
    ) -> None:
        super().__init__(log, earlier)
        vars(self).update(_aggregates={}, _unstored=set(), _earlier_values=earlier_values)

    def _store(self, entries: Mapping[str, Any]) -> None:
        self._unstored.difference_update(entries)
        self._log.summarise(entries)

    def _note(self, keys: Sequence[str], value: float, kinds: Collection[str], step: int) -> None:
        """Take in a logged value. Several keys lead into nested mappings."""
        if "none" in kinds:
            return
        self._unstored.add(keys[0])
        section = self._items
        for key in keys[:-1]:
            section[key] = section = dict(section[key]) if isinstance(section.get(key), dict) else {}
        if not kinds:
            section[keys[-1]] = value
            return
        if (name := "/".join(keys)) not in self._aggregates:
            self._aggregates[name] = Aggregate()
            for earlier in self._earlier_values(name, step):
                self._aggregates[name].add(earlier)
        self._aggregates[name].add(value)
        section[keys[-1]] = self._aggregates[name].figures(kinds)

    def _store_logged(self) -> None:
        """At the end only: an attribute for each logged point would cost more than the points."""
        self._store({name: self._items[name] for name in self._unstored})
