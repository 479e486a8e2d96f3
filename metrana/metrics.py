"""Metrics: values read from an environment after each step, and reduced to one when its episode ends.

They need no framework. Any other object with `extract` and `reduce` serves as a metric too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import GenericAlias
from typing import Any, Literal

import numpy as np

from metrana.model.errors import MetranaValidationError, suggest

__all__ = ["AggregatedAgentMetric", "LambdaMetric", "Metric", "SimpleAgentMetric", "SimpleEnvMetric"]

_Mode = Literal["train", "evaluate"]
_TrainAction = Literal["last", "mean", "sum"]
_EvalAction = Literal["last", "mean", "sum", "none"]
_GroupAction = Literal["min", "max", "mean", "sum"]

# A misspelling is met again at every step, and the search for near names is slow.
_suggest = lru_cache(maxsize=64)(suggest)


class Metric(ABC):
    """The base of a custom metric: implement `extract`, and `reduce` unless an episode's last value will do.

    Args:
        fsm_stages: Record only after the steps that leave `env.current_stage` at one of these. An environment
            without stages is recorded at every step.
        description: Stored with the run, to say what the metric means.

    Examples:
        >>> from metrana.metrics import Metric
        >>> class Speed(Metric[float]):
        ...     def extract(self, env):
        ...         return abs(env.velocity)
        >>> Speed(description="Metres a second").reduce([1.0, 3.0])
        3.0
    """

    # For subclasses whose constructor does not call this one.
    fsm_stages: Sequence[Hashable] | None = None
    description: str | None = None

    def __class_getitem__(cls, value_type: object) -> GenericAlias:
        """`Metric[float]` names the type of the values, as in Phantom."""
        return GenericAlias(cls, value_type)

    def __init__(self, fsm_stages: Iterable[Hashable] | None = None, description: str | None = None) -> None:
        if description is not None and not isinstance(description, str):
            raise MetranaValidationError(f"description must be text, not {type(description).__name__}.")
        self.fsm_stages = None if fsm_stages is None else _listed("fsm_stages", fsm_stages)
        self.description = description

    @abstractmethod
    def extract(self, env: Any) -> Any:
        """The value now: a number, or an array or dict of numbers. `None` records nothing for this step."""

    def reduce(self, values: Sequence[Any], mode: _Mode = "train") -> Any:
        """An episode's value, from those of its steps: the last one, or `None` if there was none."""
        return _reduce("last", _recorded(values))


class LambdaMetric(Metric):
    """A metric made of functions.

    Args:
        extract_fn: Takes the environment, and returns the value now.
        train_reduce_fn: Takes the list of a training episode's values, and returns one. The default is the last.
        eval_reduce_fn: The same for an evaluation episode.

    Examples:
        >>> from metrana.metrics import LambdaMetric
        >>> LambdaMetric(lambda env: env.height, max).reduce([1.0, 3.0, 2.0])
        3.0
    """

    def __init__(
        self,
        extract_fn: Callable[[Any], Any],
        train_reduce_fn: Callable[[Sequence[Any]], Any] | None = None,
        eval_reduce_fn: Callable[[Sequence[Any]], Any] | None = None,
        fsm_stages: Iterable[Hashable] | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(fsm_stages, description)
        self.extract_fn = _function("extract_fn", extract_fn)
        self.train_reduce_fn = None if train_reduce_fn is None else _function("train_reduce_fn", train_reduce_fn)
        self.eval_reduce_fn = None if eval_reduce_fn is None else _function("eval_reduce_fn", eval_reduce_fn)

    def extract(self, env: Any) -> Any:
        """What `extract_fn` returns."""
        return self.extract_fn(env)

    def reduce(self, values: Sequence[Any], mode: _Mode = "train") -> Any:
        """What the mode's function returns for the recorded values, or `None` if there were none."""
        function = self.train_reduce_fn if _is_training(mode) else self.eval_reduce_fn
        recorded = _recorded(values)
        return function(recorded) if function and recorded else _reduce("last", recorded)


class _ActionMetric(Metric):
    """A metric whose reductions are chosen by name."""

    def __init__(
        self,
        train_reduce_action: _TrainAction,
        eval_reduce_action: _EvalAction,
        fsm_stages: Iterable[Hashable] | None,
        description: str | None,
    ) -> None:
        super().__init__(fsm_stages, description)
        self.train_reduce_action = _choice("train_reduce_action", train_reduce_action, ("last", "mean", "sum"))
        self.eval_reduce_action = _choice("eval_reduce_action", eval_reduce_action, ("last", "mean", "sum", "none"))

    def reduce(self, values: Sequence[Any], mode: _Mode = "train") -> Any:
        """The mode's action over the recorded values, or `None` if there were none.

        Arrays and dicts are reduced entry by entry. `"none"` returns every step's value as it was given.
        """
        action = self.train_reduce_action if _is_training(mode) else self.eval_reduce_action
        if action != "none":
            return _reduce(action, _recorded(values))
        try:
            return np.array(values)
        except ValueError:  # Arrays of several shapes, or with gaps between them.
            return np.fromiter(values, dtype=object)


class SimpleEnvMetric(_ActionMetric):
    """A property of the environment, or of a wrapper around it.

    Args:
        env_property: Its name. Dots lead on through attributes, dict keys and positions: `"market.prices.0"`.
        train_reduce_action: What a training episode's value is: the `"last"`, `"mean"` or `"sum"` of its steps.
        eval_reduce_action: The same for an evaluation episode, where `"none"` keeps the steps alone.

    Examples:
        >>> from types import SimpleNamespace
        >>> from metrana.metrics import SimpleEnvMetric
        >>> SimpleEnvMetric("market.prices.0").extract(SimpleNamespace(market={"prices": [4.5, 5.0]}))
        4.5
    """

    def __init__(
        self,
        env_property: str,
        train_reduce_action: _TrainAction = "mean",
        eval_reduce_action: _EvalAction = "none",
        fsm_stages: Iterable[Hashable] | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(train_reduce_action, eval_reduce_action, fsm_stages, description)
        self.env_property = _path("env_property", env_property)

    def extract(self, env: Any) -> Any:
        """The property's value."""
        first, *rest = self.env_property.split(".")
        return _follow(_env_attribute(env, first), rest)


class SimpleAgentMetric(_ActionMetric):
    """A property of one agent. Its series carry the label `agent`.

    Args:
        agent_id: The agent's key in `env.agents`.
        agent_property: The property's name. It and the other arguments are as in `SimpleEnvMetric`.

    Examples:
        >>> from types import SimpleNamespace
        >>> from metrana.metrics import SimpleAgentMetric
        >>> SimpleAgentMetric("SHOP", "stock").extract(SimpleNamespace(agents={"SHOP": {"stock": 7}}))
        7
    """

    def __init__(
        self,
        agent_id: Hashable,
        agent_property: str,
        train_reduce_action: _TrainAction = "mean",
        eval_reduce_action: _EvalAction = "none",
        fsm_stages: Iterable[Hashable] | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(train_reduce_action, eval_reduce_action, fsm_stages, description)
        self.agent_id = agent_id
        self.agent_property = _path("agent_property", agent_property)

    def extract(self, env: Any) -> Any:
        """The property's value."""
        return _agent_values(env, [self.agent_id], self.agent_property)[0]


class AggregatedAgentMetric(_ActionMetric):
    """A property of several agents, made one value at each step.

    Args:
        agent_ids: The agents' keys in `env.agents`.
        group_reduce_action: "min", "max", "mean" or "sum". The other arguments are those of `SimpleAgentMetric`.

    Examples:
        >>> from types import SimpleNamespace
        >>> from metrana.metrics import AggregatedAgentMetric
        >>> env = SimpleNamespace(agents={"A": {"stock": 7}, "B": {"stock": 2}})
        >>> float(AggregatedAgentMetric(["A", "B"], "stock", "sum").extract(env))
        9.0
    """

    def __init__(
        self,
        agent_ids: Iterable[Hashable],
        agent_property: str,
        group_reduce_action: _GroupAction = "mean",
        train_reduce_action: _TrainAction = "mean",
        eval_reduce_action: _EvalAction = "none",
        fsm_stages: Iterable[Hashable] | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__(train_reduce_action, eval_reduce_action, fsm_stages, description)
        self.agent_ids = _listed("agent_ids", agent_ids)
        self.agent_property = _path("agent_property", agent_property)
        self.group_reduce_action = _choice("group_reduce_action", group_reduce_action, ("min", "max", "mean", "sum"))

    def extract(self, env: Any) -> Any:
        """The group's value, leaving out the agents whose property is `None`."""
        return _reduce(self.group_reduce_action, _recorded(_agent_values(env, self.agent_ids, self.agent_property)))


def _recorded(values: Iterable[Any]) -> list[Any]:
    # Phantom, when it drives a metric itself, marks an off-stage step with an object of this class.
    return [value for value in values if value is not None and type(value).__name__ != "NotRecorded"]


def _reduce(action: str, values: Sequence[Any]) -> Any:
    if not values:
        return None
    if action == "last":
        return values[-1]
    if isinstance(values[0], Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _reduce(action, _recorded(value.get(key) for value in values)) for key in keys}
    numbers = np.array([value.tolist() if hasattr(value, "detach") else value for value in values])
    if numbers.dtype.kind not in "biufO":  # NumPy would read "12" as a number, and drop an imaginary part.
        raise TypeError(f"Cannot take the {action} of values such as {values[0]!r}.")
    with np.errstate(invalid="ignore", over="ignore"):
        return getattr(np, action)(numbers.astype(np.float64), axis=0)


def _layers(env: object) -> Iterator[object]:
    """The environment's wrappers from the outside in, then the environment itself."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = getattr(env, "env", None)
        env = getattr(env, "unwrapped", None) if inner is None else inner


def _env_attribute(env: object, name: str) -> Any:
    # A wrapper's own forwarding comes last: by Gymnasium's version it works, warns or refuses.
    for read in (object.__getattribute__, getattr):
        for layer in _layers(env):
            try:
                return read(layer, name)
            except AttributeError:
                if hasattr(type(layer), name):  # A property that fails has its own story to tell.
                    raise
    layers = list(_layers(env))
    raise _missing(layers[-1], name, [known for layer in layers for known in dir(layer)])


def _agent_values(env: object, agent_ids: Iterable[Hashable], path: str) -> list[Any]:
    agents = _env_attribute(env, "agents")
    return [_follow(_agent(agents, agent_id), path.split(".")) for agent_id in agent_ids]


def _agent(agents: Any, agent_id: Hashable) -> Any:
    if isinstance(agents, Mapping):
        if agent_id not in agents:
            raise LookupError(f"There is no agent {agent_id!r}.{_suggest(str(agent_id), tuple(map(str, agents)))}")
        return agents[agent_id]
    try:
        return agents[agent_id]
    except (LookupError, TypeError):
        raise LookupError(f"There is no agent {agent_id!r} in env.agents, a {type(agents).__name__}.") from None


def _follow(value: object, names: Iterable[str]) -> Any:
    for name in names:
        value = _child(value, name)
    return value


def _child(owner: Any, name: str) -> Any:
    if isinstance(owner, Mapping) and name in owner:
        return owner[name]
    try:
        return getattr(owner, name)
    except AttributeError:
        if hasattr(type(owner), name):
            raise
    with suppress(LookupError, TypeError, ValueError):
        position = int(name)
        if not isinstance(owner, Mapping) or position in owner:  # Reading must not add to a defaultdict.
            return owner[position]
    raise _missing(owner, name, map(str, owner) if isinstance(owner, Mapping) else dir(owner))


def _missing(owner: object, name: str, known: Iterable[str]) -> AttributeError:
    near = _suggest(name, tuple(each for each in known if not each.startswith("_")))
    return AttributeError(f"{type(owner).__name__} has no property {name!r}.{near}")


def _is_training(mode: str) -> bool:
    return _choice("mode", mode, ("train", "evaluate")) == "train"


def _choice(argument: str, value: str, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise MetranaValidationError(f"{argument} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def _path(argument: str, value: str) -> str:
    if not isinstance(value, str) or not all(value.split(".")):
        raise MetranaValidationError(f"{argument} must be a name, or names joined by dots, not {value!r}.")
    return value


def _function(argument: str, value: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not callable(value):
        raise MetranaValidationError(f"{argument} must be a function, not {value!r}.")
    return value


def _listed(argument: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise MetranaValidationError(f"{argument} must be a list: write [{values!r}].")
    if not (listed := list(values)):
        raise MetranaValidationError(f"{argument} is empty, so the metric would never have a value.")
    return listed
