"""Which of Tune's trials an algorithm is."""

import inspect
from typing import Any, NamedTuple

from ray.tune.result import TRIAL_INFO


class Trial(NamedTuple):
    name: str
    id: str
    experiment: str | None

    @classmethod
    def of(cls, algorithm: Any, info_at_construction: Any) -> "Trial | None":
        """The algorithm may be the trainable, or a function trainable may have built it."""
        storage = getattr(algorithm, "_storage", None)
        experiment = getattr(storage, "experiment_dir_name", None)
        if info := getattr(algorithm, "_trial_info", None) or info_at_construction or _function_trial():
            return cls(info.trial_name, info.trial_id, getattr(info, "experiment_name", None) or experiment)
        folder = getattr(storage, "trial_dir_name", None)
        return None if folder is None else cls(folder, folder, experiment)


def trial_being_constructed() -> Any:
    """Tune's note of the trial, while an algorithm's constructor runs.

    RLlib drops it from the config, so `algorithm.trial_name` is always "default". Only the constructor's caller still
    has it.
    """
    frame = inspect.currentframe()
    while frame is not None:
        arguments = frame.f_locals.get("kwargs") if "kwargs" in frame.f_code.co_varnames else None
        config = arguments.get("config") if isinstance(arguments, dict) else None
        if isinstance(config, dict) and TRIAL_INFO in config:
            return config[TRIAL_INFO]
        frame = frame.f_back
    return None


def _function_trial() -> Any:
    try:
        from ray.train._internal.session import get_session
    except ImportError:
        return None
    session = get_session()
    return session if getattr(session, "trial_info", None) else None
