"""What Isaac Lab, mjlab and Legged Gym know about each environment. Everything here stays on the device."""

from typing import Any

from metrana.model.errors import MetranaValidationError


class Managers:
    """Reads whichever of a reward manager, a termination manager and a terrain the simulator has.

    Attributes:
        term_names: Those of the rows of "terms".
    """

    def __init__(self, simulator: Any, size: int) -> None:
        self._rewards: Any = getattr(simulator, "reward_manager", None)
        self._terminations: Any = getattr(simulator, "termination_manager", None)
        terrain = getattr(getattr(simulator, "scene", None), "terrain", None)
        self._terrain = simulator if terrain is None else terrain
        self.term_names = [] if self._rewards is None else list(self._rewards.active_terms)
        if self.term_names:
            # The public way to the terms takes one environment at a time, and waits for the device for each.
            if getattr(getattr(self._rewards, "_step_reward", None), "shape", None) != (size, len(self.term_names)):
                raise MetranaValidationError(
                    "The reward terms are read from reward_manager._step_reward, of shape [environments, terms], as "
                    "mjlab 1.6 has it. This version of the simulator lacks that; install another, or a newer "
                    "metrana-sql."
                )
            by_time = getattr(getattr(simulator, "cfg", None), "scale_rewards_by_dt", True)
            self._scale = simulator.step_dt if by_time else 1.0

    def after_step(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self.term_names:
            values["terms"] = self._rewards._step_reward.T.contiguous() * self._scale
        if (manager := self._terminations) is not None:
            values["terminations"] = {name: manager.get_term(name) for name in manager.active_terms}
            values["terminated"] = manager.terminated
        return values

    def attributes(self) -> dict[str, Any]:
        terrain = {name: getattr(self._terrain, f"{name}s", None) for name in ("terrain_level", "terrain_type")}
        return {name: value for name, value in terrain.items() if value is not None}
