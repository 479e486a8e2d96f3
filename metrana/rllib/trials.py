"""Which of Tune's trials an algorithm is."""

import inspect
import warnings
from typing import Any, NamedTuple

from ray import train, tune


class Trial(NamedTuple):
    name: str
    id: str
    experiment: str | None

    @classmethod
    def being_constructed(cls, algorithm: Any) -> "Trial | None":
        """Call while the algorithm is being built, as Tune's trainable or by a function trainable."""
        # RLlib drops Tune's note of the trial from the config, so only the constructor's callers still have it.
        frame = inspect.currentframe()
        while frame is not None:
            arguments = frame.f_locals.get("kwargs") if "kwargs" in frame.f_code.co_varnames else None
            config = arguments.get("config") if isinstance(arguments, dict) else None
            if isinstance(config, dict) and (note := config.get("__trial_info__")):
                return cls(note.trial_name, note.trial_id, note.experiment_name)
            frame = frame.f_back
        context = getattr(tune, "get_context", train.get_context)()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # outside a trial, Ray warns and answers None
            if name := context.get_trial_name():
                return cls(name, context.get_trial_id(), context.get_experiment_name())
        # Tune gives a trial its storage. If that is here and the note was not found, the trial's folder has to do.
        storage = getattr(algorithm, "_storage", None)
        folder = getattr(storage, "trial_dir_name", None)
        return None if storage is None or folder is None else cls(folder, folder, storage.experiment_dir_name)

    def now_in(self, algorithm: Any) -> "Trial":
        """The trial to which Tune has since handed the algorithm, under `reuse_actors`, or else this one."""
        reused = algorithm.trial_id != "default"
        return self._replace(name=algorithm.trial_name, id=algorithm.trial_id) if reused else self
