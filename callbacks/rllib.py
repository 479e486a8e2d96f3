"""RLlib's callback, for both API stacks. `metrana.callbacks` has it too."""

from metrana.rllib.callback import MetranaCallback

__all__ = ["MetranaCallback"]
