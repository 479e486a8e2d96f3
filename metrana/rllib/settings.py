"""What `MetranaCallback.configure` was told."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import metrana
from metrana.model.errors import MetranaValidationError, suggest
from metrana.recording import RecordingOptions
from metrana.rllib.nodes import home_node
from metrana.store.location import StoreLocation

_OPTIONS = ("metrics", "info_keys", "env_attributes", "step_every", "strict")


@dataclass(frozen=True)
class Settings:
    """They travel inside the algorithm's config: to runners, to Tune's trials and into checkpoints.

    Attributes:
        run: A run that the user opened and will close. Without one, `init_arguments` open it.
        home_node: The Ray node of the user's script, where a SQLite store is. None until they leave that script.
    """

    options: RecordingOptions = field(default_factory=RecordingOptions)
    init_arguments: dict[str, Any] = field(default_factory=dict, repr=False)
    run: Any = None
    home_node: str | None = None

    @classmethod
    def of(cls, run: Any, arguments: dict[str, Any], inherited: "Settings | None" = None) -> "Settings":
        """`inherited` gives the default store. Inside a trial, that is how the script's own default is known."""
        known = [*_OPTIONS, *inspect.signature(metrana.init).parameters]
        for name in arguments:
            if name not in known:
                raise MetranaValidationError(f"MetranaCallback has no option {name!r}.{suggest(name, known)}")
        options, init_arguments = RecordingOptions.split(arguments)
        if "rewind_to_rl_step" in init_arguments:
            raise MetranaValidationError("rewind_to_rl_step is not for RLlib: restoring a checkpoint rewinds the run.")
        if run is None and arguments.get("store") is None and inherited is not None and inherited.run is None:
            init_arguments["store"] = inherited.init_arguments["store"]
        home = inherited.home_node if inherited is not None else None
        if run is None:
            # Now, since Tune's trials have another working directory and perhaps another environment.
            return cls(options, {**init_arguments, "store": StoreLocation.of(init_arguments.get("store"))}, None, home)
        if not isinstance(run, metrana.Run):
            raise MetranaValidationError(f"run must be what metrana.init returns, not {run!r}. Did you mean run_name?")
        if init_arguments:
            raise MetranaValidationError(f"run is already open, so it cannot take {', '.join(init_arguments)}.")
        return cls(options, {}, run, home)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, home_node=home_node(self.home_node)))
