"""The class that RLlib is given."""

import copyreg
import pkgutil
from collections.abc import Callable
from typing import Any

from metrana import Run
from metrana.model.extras import needs_extra

with needs_extra("rllib"):
    import ray.rllib  # noqa: F401

    try:
        from ray.rllib.callbacks.callbacks import RLlibCallback
    except ImportError:  # before Ray 2.41
        from ray.rllib.algorithms.callbacks import DefaultCallbacks as RLlibCallback

from metrana.recording import RecordingOptions
from metrana.rllib.driver import AlgorithmLog
from metrana.rllib.patching import check_support
from metrana.rllib.runner import ATTRIBUTE, RunnerLog
from metrana.rllib.settings import Settings
from metrana.rllib.taps import VectorTap


class _CallbackClass(type(RLlibCallback)):  # type: ignore[misc]
    """Exists so that the class can say how it is pickled: see `_pickle_with_settings`."""


class MetranaCallback(RLlibCallback, metaclass=_CallbackClass):
    """Records every step of every environment of an RLlib algorithm, its results and its config.

    `config.callbacks(MetranaCallback)` writes to the default store under a generated run name; `configure` takes
    options. The run opens at the first `train()` or `evaluate()`, and closes at `stop()` or when the script ends.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> from metrana.callbacks import MetranaCallback
        >>> config = PPOConfig().environment("CartPole-v1").callbacks(MetranaCallback)
    """

    _settings: Settings | None = None
    _algorithm_log: AlgorithmLog | None = None
    _runner_log: RunnerLog | None = None

    @classmethod
    def configure(cls, *, run: Run | None = None, **arguments: Any) -> type["MetranaCallback"]:
        """A callback class with options, for `config.callbacks(...)`.

        Args:
            run: An open run to write to, which you close yourself. Otherwise the callback opens one.
            **arguments: The recording options, which `RecordingKeywords` lists, except `evaluation` and `env_prefix`.
                If no `run` is given, also those of `metrana.init`, such as `run_name` and `store`.

        Returns:
            A subclass of this class.

        Examples:
            >>> from metrana.callbacks import MetranaCallback
            >>> callback = MetranaCallback.configure(run_name="ppo-1", record=["observation", "action"])
        """
        return _with_settings(cls, Settings.of(run, arguments, cls._settings))

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        check_support(algorithm.config, self._options)
        self._algorithm_log = AlgorithmLog.attach(algorithm, self._settings or Settings.of(None, {}))

    def on_evaluate_start(self, *, algorithm: Any, **kwargs: Any) -> None:
        if self._algorithm_log is not None:
            self._algorithm_log.start_evaluation()

    def on_evaluate_end(self, *, algorithm: Any, evaluation_metrics: dict[str, Any], **kwargs: Any) -> None:
        if self._algorithm_log is not None:
            self._algorithm_log.end_evaluation(evaluation_metrics)

    def on_evaluate_offline_end(self, *, algorithm: Any, **kwargs: Any) -> None:
        if self._algorithm_log is not None:
            self._algorithm_log.evaluated = True

    def on_environment_created(self, *, env_runner: Any, **kwargs: Any) -> None:
        check_support(env_runner.config, self._options)
        self._join(env_runner)
        if (log := self._runner_log) is not None:
            log.close_shortcut()
            log.tap = VectorTap(env_runner.env, log.take_vector_step, traced=log.traced)

    def on_sub_environment_created(self, *, worker: Any, **kwargs: Any) -> None:
        self._join(worker)

    def on_episode_start(self, *, episode: Any, env_index: int = 0, **kwargs: Any) -> None:
        self._tell(RunnerLog.start_episode, env_index, episode)

    def on_episode_step(self, *, episode: Any, env_index: int = 0, **kwargs: Any) -> None:
        if (log := self._runner_log) is not None and log.shortcut is None:
            log.take_step(env_index, episode)

    def on_episode_end(self, *, episode: Any, env_index: int = 0, **kwargs: Any) -> None:
        self._tell(RunnerLog.end_episode, env_index, episode)

    def on_sample_end(self, **kwargs: Any) -> None:
        self._tell(RunnerLog.end_sample)

    @property
    def _options(self) -> RecordingOptions:
        return (self._settings or Settings()).options

    def _join(self, runner: Any) -> None:
        if not hasattr(runner, ATTRIBUTE):
            self._runner_log = RunnerLog(runner.worker_index or 0, self._options)
            setattr(runner, ATTRIBUTE, self._runner_log)

    def _tell(self, event: Callable[..., None], *arguments: Any) -> None:
        if self._runner_log is not None:
            try:
                event(self._runner_log, *arguments)
            except Exception as error:
                self._runner_log.fault(error)


def _with_settings(base: type[MetranaCallback], settings: Settings) -> type[MetranaCallback]:
    metaclass: Any = type(base)
    return metaclass(base.__name__, (base,), {"_settings": settings, "__module__": base.__module__})


def _pickle_with_settings(cls: type[MetranaCallback]) -> Any:
    """Resolve the default store as the class leaves the user's script, or each trial would use another."""
    return _import_with_settings, (cls.__module__, cls.__qualname__, cls._settings or Settings.of(None, {}))


def _import_with_settings(module: str, name: str, settings: Settings) -> type[MetranaCallback]:
    return _with_settings(pkgutil.resolve_name(f"{module}:{name}"), settings)


copyreg.pickle(_CallbackClass, _pickle_with_settings)
