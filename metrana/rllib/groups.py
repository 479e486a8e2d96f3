"""Reaching an algorithm's runners, on any version of RLlib.

RLlib's own `foreach` calls are avoided: they would mark a dead runner unhealthy and raise its error here, and what
becomes of a failed runner must not depend on whether it is logged.
"""

from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.rllib.utils.actor_manager import FaultTolerantActorManager


class RunnerGroup:
    """The training or the evaluation runners."""

    def __init__(self, group: Any) -> None:
        self.rllib_group = group
        self.local = group.local_env_runner if hasattr(group, "local_env_runner") else group.local_worker()
        self._manager = next(value for value in vars(group).values() if isinstance(value, FaultTolerantActorManager))

    @classmethod
    def of(cls, algorithm: Any, *, evaluation: bool) -> "RunnerGroup | None":
        names = ("eval_env_runner_group", "evaluation_workers") if evaluation else ("env_runner_group", "workers")
        group = next((vars(algorithm)[name] for name in names if name in vars(algorithm)), None)
        return None if group is None else cls(group)

    @property
    def healthy(self) -> set[int]:
        return set(self._manager.healthy_actor_ids())

    @property
    def restarts(self) -> int:
        return self._manager.total_num_restarts()

    def send(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call `function(runner)` on each healthy remote runner, before whatever it is asked next. Nothing waits.

        The function must not raise: RLlib would end the runner's process.
        """
        if not ray.is_initialized():  # it was shut down before the algorithm, and a call would start it again
            return []
        actors = self._manager.actors()
        return [actors[index].apply.remote(function) for index in self.healthy]


def samples_ahead(algorithm: Any) -> bool:
    """Whether a call to its runners queues behind samples. Requests in flight cannot tell: PPO leaves some too."""
    return any(cls.__name__ in ("IMPALA", "Impala", "ApexDQN", "A3C") for cls in type(algorithm).__mro__)


def collect(replies: Iterable[Any], timeout_secs: float) -> tuple[list[Any], list[Any]]:
    """The results of the calls that ended in time, and the calls still out. A runner that died gives neither."""
    replies = list(replies)
    if not replies or not ray.is_initialized():
        return [], []
    ready, waiting = ray.wait(replies, num_returns=len(replies), timeout=timeout_secs)
    results = []
    for reply in ready:
        try:
            results.append(ray.get(reply))
        except ray.exceptions.RayError:
            continue
    return results, waiting
