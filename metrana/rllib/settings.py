"""What `MetranaCallback.configure` was told."""

from dataclasses import dataclass, field, replace
from typing import Any

from metrana.model.errors import MetranaValidationError
from metrana.recording.options import RecordingOptions, checked_run
from metrana.rllib.passwords import keeper_of, restore_password, strip_password
from metrana.rllib.relay import home_node
from metrana.store.location import StoreLocation
from metrana.write.control import control_of

REFUSED_OPTIONS = {
    "evaluation": "RLlib's evaluation runners are recorded as evaluation.",
    "env_prefix": "Environments are named after their runner.",
    "rewind_to_rl_step": "Restoring a checkpoint rewinds the run.",
}


@dataclass(frozen=True)
class Settings:
    """The settings travel inside the algorithm's config: to runners, to Tune's trials and into checkpoints.

    Attributes:
        run: A run that the user opened and will close. Without one, `init_arguments` open it.
        home_node: The Ray node of the user's script, where a SQLite store is. None until they leave that script.
        keeper: The actor that has the store's password, which a pickle leaves out.
    """

    options: RecordingOptions = field(default_factory=RecordingOptions)
    init_arguments: dict[str, Any] = field(default_factory=dict, repr=False)
    run: Any = None
    home_node: str | None = None
    keeper: str | None = None

    @classmethod
    def of(cls, run: Any, arguments: dict[str, Any], inherited: "Settings | None" = None) -> "Settings":
        """`inherited` gives the default store. Inside a trial, that is how the script's own default is known."""
        options, init_arguments = RecordingOptions.split(arguments, adapter="MetranaCallback", refused=REFUSED_OPTIONS)
        if run is None and arguments.get("store") is None and inherited is not None and inherited.run is None:
            init_arguments["store"] = inherited.init_arguments["store"]
        origin = () if inherited is None else (inherited.home_node, inherited.keeper)
        if run is None:
            # Resolved now, since Tune's trials have another working directory and perhaps another environment.
            init_arguments["store"] = StoreLocation.for_logging(init_arguments.get("store"))
            strip_password(init_arguments["store"])  # so that a checkpoint loaded in this process finds the password
            return cls(options, init_arguments, None, *origin)
        checked_run(run)
        if init_arguments:
            raise MetranaValidationError(f"run is already open, so it cannot take {', '.join(init_arguments)}.")
        return cls(options, {}, run, *origin)

    @property
    def lacks_password(self) -> bool:
        return self._store is not None and strip_password(self._store) == self._store

    def with_password(self) -> "Settings":
        return self if self._store is None else self._at(restore_password(self._store, self.keeper))

    def __getstate__(self) -> dict[str, Any]:
        bare = self._store and strip_password(self._store)
        settings = self if bare is None else replace(self._at(bare), keeper=keeper_of(bare) or self.keeper)
        return vars(replace(settings, home_node=home_node(self.home_node)))

    @property
    def _store(self) -> StoreLocation | None:
        if self.run is None:
            return self.init_arguments.get("store")
        return None if self.run.disabled else control_of(self.run).location

    def _at(self, store: StoreLocation) -> "Settings":
        if store == self._store:
            return self
        if self.run is None:
            return replace(self, init_arguments={**self.init_arguments, "store": store})
        make, (name, handle, *rest) = self.run.__reduce__()
        return replace(self, run=make(name, handle._replace(location=store), *rest))
