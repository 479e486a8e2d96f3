"""The recording options, which every adapter takes as keyword arguments.

Each is named twice: in `RecordingKeywords`, for its documentation and type, and in `RecordingOptions`, for its default
and its check. A new one needs a default, since older checkpoints lack it.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypedDict

import numpy as np

from metrana.model.errors import MetranaValidationError, suggest
from metrana.model.keep import Keep, as_keep
from metrana.write.api import init
from metrana.write.run import Run

InfoKeys = bool | Iterable[str] | Mapping[str, str | None] | None
Names = str | Iterable[str] | None
AttributeFunction = Callable[[Any, Any], Mapping[str, Any] | None]

SUCCESS_KEYS = ("is_success", "success")
INFO_REDUCTIONS = ("sum", "mean", "min", "max", "first", "last")
ALWAYS_RECORDED = ("reward", "episode_reward", "episode_length", "episode_truncated")


class RecordingKeywords(TypedDict, total=False):
    """The recording options: keyword arguments of every wrapper and callback.

    Attributes:
        metrics: Names to metrics, or to functions of the unwrapped environment, whose episode value is their last.
        info_keys: The `info` entries to keep: a list, `True` for every number, or a mapping from keys to reductions.
        env_attributes: A function of the unwrapped environment and its reset `info` that returns a mapping.
        record: The traces to keep: "observation", "action", or parts such as "observation/position".
        summaries: Whether episodes keep summaries of their observations and actions, as they do by default.
        terms: The `info` entries that are parts of the reward, or dicts of them.
        keep: Which episodes keep their traces: "all" or a `metrana.Keep`. By default the run's rule.
        step_every: Keep the steps of one episode in this many. Episode series are always kept.
        strict: Raise on a fault instead of warning once.
        evaluation: Record as evaluation, at the RL step of the run's training unless one is set.
        env_prefix: The start of the environments' ids: by default "env", or "eval" for evaluation. Each wrapper or
            rank that shares a run needs its own.
    """

    metrics: Mapping[str, Any] | None
    info_keys: InfoKeys
    env_attributes: AttributeFunction | None
    record: Names
    summaries: bool
    terms: Names
    keep: Keep | str | None
    step_every: int
    strict: bool
    evaluation: bool
    env_prefix: str | None


@dataclass(frozen=True)
class RecordingOptions:
    """`RecordingKeywords` once they are checked. RLlib's checkpoints pickle this class by its path."""

    metrics: Mapping[str, Any] | None = None
    info_keys: InfoKeys = None
    env_attributes: AttributeFunction | None = None
    step_every: int = 1
    strict: bool = False
    evaluation: bool = False
    env_prefix: str | None = None
    # A checkpoint of version 0.1 lacks these four, and so reads the defaults.
    record: Names = ()
    terms: Names = ()
    keep: Keep | str | None = None
    summaries: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", _checked_metrics(self.metrics))
        object.__setattr__(self, "info_keys", _checked_info_keys(self.info_keys))
        object.__setattr__(self, "step_every", whole_number("step_every", self.step_every, least=1))
        object.__setattr__(self, "evaluation", bool(self.evaluation))
        object.__setattr__(self, "summaries", bool(self.summaries))
        object.__setattr__(self, "record", _checked_record(self.record))
        object.__setattr__(self, "terms", checked_names("terms", self.terms))
        object.__setattr__(self, "keep", None if self.keep is None else as_keep(self.keep))
        if self.env_attributes is not None and not callable(self.env_attributes):
            raise MetranaValidationError(
                f"env_attributes must be a function of the environment and its reset info, not {self.env_attributes!r}."
            )
        if self.env_prefix is not None and not (isinstance(self.env_prefix, str) and self.env_prefix):
            raise MetranaValidationError(f"env_prefix must be a non-empty string, not {self.env_prefix!r}.")

    @classmethod
    def of(
        cls, adapter: str, keywords: Mapping[str, Any], *, refused: Mapping[str, str] | None = None
    ) -> "RecordingOptions":
        """Check the keyword arguments that `adapter`, such as "MetranaWrapper", was given.

        Args:
            refused: The options that make no sense for this adapter, each with a sentence that says why.
        """
        refuse_unknown(adapter, keywords, RecordingKeywords.__annotations__, refused)
        return cls(**keywords)

    @classmethod
    def split(
        cls, keywords: Mapping[str, Any], *, adapter: str = "The callback", refused: Mapping[str, str] | None = None
    ) -> tuple["RecordingOptions", dict[str, Any]]:
        """Like `of`, for a callback that opens its own run. The second result is the arguments for `metrana.init`."""
        names = RecordingKeywords.__annotations__
        refuse_unknown(adapter, keywords, [*names, *inspect.signature(init).parameters], refused)
        options = cls(**{name: value for name, value in keywords.items() if name in names})
        return options, {name: value for name, value in keywords.items() if name not in names}

    @property
    def watches(self) -> bool:
        """Whether observations and actions are wanted, for traces or for summaries."""
        return self.summaries or bool(self.record)

    @property
    def success_keys(self) -> tuple[str, ...]:
        """The entries of an episode's last `info` that become its results. A metric of that name comes first."""
        return tuple(key for key in SUCCESS_KEYS if key not in (self.metrics or ()))

    @property
    def replays(self) -> bool:
        """Whether episodes can be replayed, so that their resets are worth describing."""
        return "action" in (self.record or ())

    @property
    def prefix(self) -> str:
        return self.env_prefix or ("eval" if self.evaluation else "env")

    @property
    def total_labels(self) -> dict[str, str] | None:
        """The labels of `total_env_steps`."""
        return None if self.prefix == "env" else {"env_prefix": self.prefix}


def refuse_unknown(
    adapter: str, names: Iterable[str], known: Iterable[str], refused: Mapping[str, str] | None = None
) -> None:
    """Raise for the first of `names` that is misspelt, or that is among the `refused` of `RecordingOptions.of`."""
    refused = refused or {}
    known = [name for name in known if name not in refused]
    for name in names:
        if name not in known:
            advice = f" {refused[name]}" if name in refused else suggest(name, known)
            raise MetranaValidationError(f"{adapter} has no option {name!r}.{advice}")


def checked_run(run: object) -> Run:
    if not isinstance(run, Run):
        advice = " A callback takes a name as run_name=." if isinstance(run, str) else ""
        raise MetranaValidationError(f"run must be what metrana.init returned, not {run!r}.{advice}")
    return run


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise MetranaValidationError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def is_metric(candidate: Any) -> bool:
    return callable(getattr(candidate, "extract", None)) and callable(getattr(candidate, "reduce", None))


def _checked_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise MetranaValidationError(f"metrics must map names to metrics or functions, not be {metrics!r}.")
    for name, metric in metrics.items():
        if not isinstance(name, str) or not name:
            raise MetranaValidationError(f"A name in metrics must be a non-empty string, not {name!r}.")
        if name in ALWAYS_RECORDED:
            raise MetranaValidationError(f"metrics cannot use the name {name!r}, which is always recorded.")
        if isinstance(metric, type) or not (is_metric(metric) or callable(metric)):
            raise MetranaValidationError(
                f"metrics[{name!r}] must be an object with extract and reduce, or a function of the environment, "
                f"not {metric!r}."
            )
    return dict(metrics)


def checked_names(option: str, given: Any) -> tuple[str, ...]:
    names = [] if given is None else [given] if isinstance(given, str) else given
    if isinstance(names, Iterable) and not isinstance(names, Mapping):
        names = tuple(names)
        if all(isinstance(name, str) and name for name in names):
            return tuple(dict.fromkeys(names))
    raise MetranaValidationError(f"{option} must be a name or a list of names, not {given!r}.")


def _checked_record(given: Any) -> tuple[str, ...]:
    paths, roots = checked_names("record", given), ("observation", "action")
    for path in paths:
        if (root := path.partition("/")[0]) not in roots:
            raise MetranaValidationError(
                f"record takes 'observation', 'action' and their parts, not {path!r}.{suggest(root, roots)}"
            )
    return paths


def _checked_info_keys(keys: Any) -> bool | dict[str, str | None]:
    if keys is None or isinstance(keys, bool | np.bool_):
        return True if keys else {}
    if isinstance(keys, str):
        keys = [keys]
    if not isinstance(keys, Iterable):
        raise MetranaValidationError(f"info_keys must be a list, a mapping or True, not {keys!r}.")
    checked: dict[str, str | None] = {}
    for key in keys:
        if not isinstance(key, str):
            raise MetranaValidationError(f"A key in info_keys must be a string, not {key!r}.")
        reduction = keys[key] if isinstance(keys, Mapping) else None
        if reduction not in (None, "none", *INFO_REDUCTIONS):
            raise MetranaValidationError(
                f"info_keys[{key!r}] must be one of {', '.join(INFO_REDUCTIONS)} or none, not {reduction!r}."
            )
        checked[key] = None if reduction == "none" else reduction
    return checked
