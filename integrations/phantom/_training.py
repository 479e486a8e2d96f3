"""Phantom's RLlib `train` helper, with every step recorded."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from metrana import Run
from metrana.model.errors import MetranaMissingExtraError
from metrana.recording import Guard
from metrana.recording.options import RecordingKeywords, RecordingOptions, checked_run, is_metric, refuse_unknown
from metrana.recording.readings import ATTRIBUTES_SUBJECT, Failed, read_attributes
from metrana.recording.values import as_floats

from ._attributes import sampled_types


def train(*args: Any, run: Run, **kwargs: Any) -> Any:
    """Call `phantom.utils.rllib.train`, record all of its environments and `metrics`, and return its algorithm.

    Phantom's own metric logger and any `callbacks` in `rllib_config` run as well.

    Args:
        *args: Phantom's.
        run: The run to write to, which stays open.
        **kwargs: Phantom's, and the recording options, which `RecordingKeywords` lists, except `evaluation` and
            `env_prefix`. `metrics` serves both.

    Returns:
        The trained algorithm.

    Examples:
        >>> from metrana.integrations.phantom import train
        >>> def train_shop(env_class, run):
        ...     return train("PPO", env_class, {"shop": ["SHOP"]}, iterations=100, run=run, record=["action"])
    """
    try:
        from phantom.utils.rllib import train as phantom_train
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "phantom":
            raise
        raise MetranaMissingExtraError(
            "train() needs Phantom, which is not on PyPI. Install it from https://github.com/jpmorganchase/Phantom."
        ) from error
    from ray.rllib.algorithms.callbacks import make_multi_callbacks

    from metrana.rllib.settings import REFUSED_OPTIONS

    signature, names = inspect.signature(phantom_train), RecordingKeywords.__annotations__.keys() - {"metrics"}
    refuse_unknown("train", kwargs, [*signature.parameters, *names], REFUSED_OPTIONS)
    keywords = {name: kwargs.pop(name) for name in names & kwargs.keys()}
    arguments = signature.bind(*args, **kwargs).arguments
    options = RecordingOptions(metrics=arguments.get("metrics"), **keywords)
    ours = recording_callbacks(checked_run(run), options)
    config = dict(arguments.get("rllib_config") or {})
    users = [config["callbacks"]] if config.get("callbacks") else []
    # Phantom drops its logger when it is given callbacks, so it is listed here.
    config["callbacks"] = make_multi_callbacks([_phantom_logger(options.metrics or {}), *users, ours])
    return phantom_train(**{**arguments, "rllib_config": config})


def recording_callbacks(run: Run, options: RecordingOptions) -> Any:
    """RLlib's callbacks class for environments that have supertypes."""
    from metrana.rllib.callback import MetranaCallback
    from metrana.rllib.settings import REFUSED_OPTIONS

    keywords = {name: value for name, value in vars(options).items() if name not in REFUSED_OPTIONS}
    keywords["env_attributes"] = _WithSupertypes(options.env_attributes, options.strict)
    return MetranaCallback.configure(run=run, **keywords)


def _phantom_logger(metrics: Mapping[str, Any]) -> Any:
    from phantom.utils.rllib.train import RLlibMetricLogger

    def apart(episode: Any) -> Any:
        # The user's callbacks may hold this logger too, and two that shared their lists would count each step twice.
        return SimpleNamespace(
            user_data=episode.user_data.setdefault(__name__, {}), custom_metrics=episode.custom_metrics
        )

    class MetricLogger(RLlibMetricLogger):
        def on_episode_start(self, *, episode: Any, **kwargs: Any) -> None:
            super().on_episode_start(episode=apart(episode), **kwargs)

        def on_episode_step(self, *, episode: Any, **kwargs: Any) -> None:
            super().on_episode_step(episode=apart(episode), **kwargs)

        def on_episode_end(self, *, episode: Any, **kwargs: Any) -> None:
            super().on_episode_end(episode=apart(episode), **kwargs)

    return MetricLogger({name: _Harmless(metric) for name, metric in metrics.items()})


class _WithSupertypes:
    """The sampled supertypes beside the user's attributes, whose failure does not cost the former.

    Checkpoints pickle this class by its path.
    """

    def __init__(self, function: Callable[[Any, Any], Any] | None, strict: bool) -> None:
        self._function = function
        self._guard = Guard(strict)

    def __call__(self, env: Any, info: Any) -> dict[str, Any]:
        reading = {} if self._function is None else read_attributes(self._function, env, info)
        if isinstance(reading, Failed):
            self._guard.report(ATTRIBUTES_SUBJECT, reading.error)
            reading = {}
        return {**sampled_types(env), **reading}


class _Harmless:
    """A metric for Phantom's logger, where a fault would stop training. Our callback meets it too, and reports it.

    Checkpoints pickle this class by its path.
    """

    def __init__(self, metric: Any) -> None:
        self.fsm_stages = getattr(metric, "fsm_stages", None)
        self._metric = metric

    def extract(self, env: Any) -> Any:
        try:
            return self._metric.extract(env) if is_metric(self._metric) else self._metric(env)
        except Exception as error:
            return Failed(error)

    def reduce(self, values: list[Any], mode: str) -> Any:
        """The episode's value, or NaN, which RLlib leaves out of its summaries."""
        if any(isinstance(value, Failed) for value in values):
            return math.nan
        try:
            return as_floats(self._metric.reduce(values, mode) if is_metric(self._metric) else values[-1])[()]
        except Exception:
            return math.nan
