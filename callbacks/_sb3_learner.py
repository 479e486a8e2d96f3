"""What shows the health of a Stable-Baselines3 model, and is not among its logger's values."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from metrana.recording.normaliser import running_moments_state

# An off-policy model may update at every step. Reading it more often, or on more states, would slow its training.
_RL_STEPS_BETWEEN_READINGS = 100
_STATES = 64


class LearnerWatch:
    """It draws no random number, and leaves the model as it was."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.proxy(model)
        self._period = 1
        if isinstance(model, OffPolicyAlgorithm) and model.train_freq.unit.value == "step":
            self._period = max(_RL_STEPS_BETWEEN_READINGS // model.train_freq.frequency, 1)
        self._calls = 0

    def read(self, *, is_last: bool = False) -> dict[str, float]:
        """Call it at the end of each RL step."""
        self._calls += 1
        if not is_last and (self._calls - 1) % self._period:
            return {}
        return self._normaliser() | self._q_values()

    def _normaliser(self) -> dict[str, float]:
        if (normalize := self._model.get_vec_normalize_env()) is None:
            return {}
        observations = normalize.obs_rms if normalize.norm_obs else None
        return running_moments_state(observations, normalize.ret_rms if normalize.norm_reward else None)

    def _q_values(self) -> dict[str, float]:
        """The mean value of some transitions from all over the replay buffer."""
        model = self._model
        if not isinstance(model, DQN | SAC | TD3) or not model._n_updates or not model.replay_buffer.size():
            return {}
        buffer, normalize = model.replay_buffer, model.get_vec_normalize_env()
        at = np.linspace(0, buffer.size() - 1, _STATES).astype(int), np.arange(_STATES) % buffer.n_envs
        stored = buffer.observations
        states = {key: part[at] for key, part in stored.items()} if isinstance(stored, Mapping) else stored[at]
        was_training = model.policy.training
        try:
            with torch.no_grad():
                observations = model.policy.obs_to_tensor(normalize.normalize_obs(states) if normalize else states)[0]
                model.policy.set_training_mode(False)
                actions = buffer.to_torch(buffer.actions[at])
                if isinstance(model, DQN):
                    values = model.q_net(observations).gather(1, actions.long())
                else:
                    values = torch.cat(model.critic(observations, actions.float()))
        finally:
            model.policy.set_training_mode(was_training)
        return {"train/q_mean": values.mean().item()}
