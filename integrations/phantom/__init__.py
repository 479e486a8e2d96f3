"""Phantom's three routes: its RLlib helpers, a loop over `env.step()`, and a custom `Trainer`.

Only `train` imports Phantom and Ray, when it is called.
"""

from ._loop import Recording, record
from ._rollouts import export_rollouts
from ._training import train

__all__ = ["Recording", "export_rollouts", "record", "train"]
