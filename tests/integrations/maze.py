"""An environment with nested spaces and reward terms, which writes down the traces that a store should hold of it."""

from collections import defaultdict

import gymnasium
import numpy as np
from gymnasium import spaces

from metrana.query import QueryClient

TRACED = {"record": ["observation", "action"], "terms": ["parts", "bonus"], "strict": True}


class Maze(gymnasium.Env):
    """All its chance comes from `np_random`."""

    render_mode = "rgb_array"
    observation_space = spaces.Dict(
        {"position": spaces.Box(-np.inf, np.inf, (2,), np.float32), "view": spaces.Box(0, 255, (2, 3), np.uint8)}
    )

    def __init__(self, nested_actions=True):
        push = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Tuple((spaces.Discrete(3), push)) if nested_actions else push
        self.journal = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 7))
        self.steps = 0
        self.position = np.full(2, (options or {}).get("start", 0), np.float32)
        self.journal.append({"traces": defaultdict(list), "final": None})
        return self._observe(), {"size": self.left}

    def step(self, action):
        nested = isinstance(action, tuple)
        push = action[1] if nested else action
        self.left -= 1
        self.position = self.position + push
        parts = {"progress": float(self.np_random.normal() + self.position[0]), "effort": -float(abs(push).sum())}
        info = {"parts": parts}
        if self.steps % 2 == 0:  # many environments give a term only when it is due
            info["bonus"] = 0.25
        self.steps += 1
        step = {"action/0": action[0], "action/1": push} if nested else {"action": push}
        step |= {f"terms/{name}": value for name, value in (parts | {"bonus": info.get("bonus", 0.0)}).items()}
        for name, value in (self.seen | step).items():
            self.journal[-1]["traces"][name].append(np.array(value))
        observation = self._observe()
        if not self.left:
            self.journal[-1]["final"] = self.seen
        ends = not self.left and parts["progress"] > 0, not self.left and parts["progress"] <= 0
        return observation, sum(parts.values()) + info.get("bonus", 0.0), *ends, info

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def _observe(self):
        observation = {"position": self.position, "view": self.np_random.integers(256, size=(2, 3), dtype=np.uint8)}
        self.seen = {f"observation/{name}": array.copy() for name, array in observation.items()}
        return observation


def assert_same_arrays(stored, expected):
    assert stored.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(stored[name], np.array(array), err_msg=name, strict=True)


def assert_traces_match(store, journals, env_id="env-{}".format):
    """Every array of every episode, bit for bit and in its type, with the final observations and the terms' sums."""
    ended = 0
    with QueryClient(store) as client:
        for slot, journal in enumerate(journals):
            for number, expected in enumerate(episode for episode in journal if episode["traces"]):
                episode = client.fetch_episode("run", env_id(slot), number)
                assert_same_arrays(episode.traces, expected["traces"])
                assert_same_arrays(episode.final, expected["final"] or {})
                sums = {name: np.cumsum(own)[-1] for name, own in expected["traces"].items() if "terms/" in name}
                stored = {name: value for name, value in episode.results.items() if "terms/" in name}
                assert stored == (sums if expected["final"] else {})
                ended += bool(expected["final"])
    assert ended > len(journals)
