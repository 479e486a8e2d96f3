"""The script as a Gymnasium environment, with observations of every structure. It also runs on Gymnasium 0.28."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.conformance.script import Scripted

NUMBERS = spaces.Box(-1e6, 1e6, (3,), np.float32)


def _image(array):
    return np.full((2, 2, 3), array[2] + 10 * array[0], np.uint8)


# By name: the observation space, and how the script's three numbers become an observation of it.
STRUCTURES = {
    "array": (NUMBERS, np.array),
    "discrete": (spaces.Discrete(9), lambda array: np.int64(array[2])),
    "dict": (
        spaces.Dict({"position": NUMBERS, "view": spaces.Box(0, 255, (2, 2, 3), np.uint8)}),
        lambda array: {"position": array, "view": _image(array)},
    ),
    "nested": (
        spaces.Tuple([spaces.Discrete(9), spaces.Dict({"pair": spaces.Tuple([NUMBERS, spaces.MultiBinary(2)])})]),
        lambda array: (np.int64(array[2]), {"pair": (array, (array[1:] % 2).astype(np.int8))}),
    ),
}


class ScriptedEnv(Scripted, gymnasium.Env):
    def __init__(self, slot=0, structure=STRUCTURES["array"], first_episode=0, actions=None):
        super().__init__(slot, structure[1], first_episode)
        self.observation_space = structure[0]
        self.action_space = actions or spaces.Discrete(3)
