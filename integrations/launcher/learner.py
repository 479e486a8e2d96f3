"""The updates of a script that has no trainer, and the RL steps that they mark."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .hooks import hook

# In steps of all environments. An off-policy learner updates at nearly every step, and an RL step for each would slow
# it. More would merge the iterations of small on-policy trainings.
_SHORTEST_RL_STEP = 100
_CALLS_WITHOUT_UPDATES = 100  # of `step`, in an RL step that no update ends. Fewer would date changes more finely.
# Calls of `step` after which an update is no longer waited for. Fewer would split long rollouts; more would leave a
# learner whose updates cannot be seen, as in a CUDA graph, with one huge RL step.
_PATIENCE = 10_000


class _OfThread(threading.local):
    has_updated = False  # since this thread last stepped an environment


class Learner:
    """What torch's optimizers have done in this process.

    Attributes:
        generation: Counts the networks that were built from scratch after another had been trained, as for each seed.
    """

    def __init__(self) -> None:
        self.exists = self.has_updated = self._has_ever_updated = False
        self.generation = 0
        self.in_thread = _OfThread()
        self._parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def note_optimizer(
        self, original: Callable[..., None], optimizer: Any, /, *arguments: Any, **keywords: Any
    ) -> None:
        original(optimizer, *arguments, **keywords)
        parameters = {id(one): one for group in optimizer.param_groups for one in group["params"]}
        if self._has_ever_updated and not any(key in self._parameters for key in parameters):
            self.generation += 1
            self._has_ever_updated = False
        self._parameters.update(parameters)
        self.exists = True

    def note_update(self, *_: object) -> None:
        # Only constants are assigned, so that `torch.compile` traces this once.
        self.exists = self.has_updated = self._has_ever_updated = self.in_thread.has_updated = True

    def forget(self) -> None:
        """A forked worker has its parent's optimizers, and may never use them."""
        self.exists = self.has_updated = self.in_thread.has_updated = False


learner = Learner()
os.register_at_fork(after_in_child=learner.forget)


def hook_optimizers(torch: Any) -> None:
    from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

    hook(Optimizer, "__init__", learner.note_optimizer)
    register_optimizer_step_post_hook(learner.note_update)


class Clock:
    """An RL step is some sampling and the updates that follow it. The first is 1, and 0 is the time before training."""

    def __init__(self, shared: memoryview) -> None:
        self.rl_step = 0
        self.has_trained = False
        self.generation = learner.generation  # as of the latest training step
        self._shared = shared  # the highest RL step of any process in the run
        self._steps = self._calls = self._calls_since_update = 0

    @property
    def latest(self) -> int:
        """This process's RL step; or the workers', if it only learns or evaluates."""
        return self.rl_step if self.has_trained else max(self.rl_step, self._shared[0])

    def begin_at(self, rl_step: int) -> None:
        """A resumed run has RL steps already."""
        self._shared[0] = max(self._shared[0], rl_step)

    def count_training(self, steps: int) -> int:
        """Call for each `step` of that many environments. Returns its RL step."""
        if learner.has_updated:
            learner.has_updated, self._calls_since_update = False, 0
            is_over = self._steps >= _SHORTEST_RL_STEP
        else:
            is_waiting = learner.exists and self._calls_since_update < _PATIENCE
            is_over = not is_waiting and self._calls >= _CALLS_WITHOUT_UPDATES
        if not self.has_trained:
            self._go_to(max(self.rl_step + 1, self._shared[0]))
            self.has_trained = True
        elif is_over:
            self._go_to(self.rl_step + 1)
        self.generation = learner.generation
        self._steps += steps
        self._calls += 1
        self._calls_since_update += 1
        return self.rl_step

    def count_evaluation(self) -> int:
        """A learner that works from a data set has only evaluations, and each begins an RL step."""
        if learner.has_updated and not self.has_trained and self._shared[0] <= self.rl_step:
            learner.has_updated = False
            self._go_to(self.rl_step + 1)
        return self.latest

    def _go_to(self, rl_step: int) -> None:
        self.rl_step, self._steps, self._calls = rl_step, 0, 0
        self.begin_at(rl_step)
