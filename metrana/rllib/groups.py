"""Reaching an algorithm's runners, on any version of RLlib.

RLlib's own `foreach` calls are avoided: they would mark a dead runner unhealthy and raise its error here, and what
becomes of a failed runner must not depend on whether it is logged.
"""

from collections.abc import Callable, Iterable
from typing import Any

import ray

from metrana.model.errors import MetranaValidationError
from metrana.rllib.patching import watch


class RunnerGroup:
    """The training or the evaluation runners."""

    def __init__(self, group: Any) -> None:
        self.rllib_group = group
        self.local = group.local_env_runner if hasattr(group, "local_env_runner") else group.local_worker()
        # No public call gives the actors themselves, which `send` needs.
        managers = [value for value in vars(group).values() if hasattr(value, "healthy_actor_ids")]
        if not managers:
            raise MetranaValidationError(
                f"the runners of Ray {ray.__version__} cannot be reached. Upgrade metrana-sql."
            )
        self._manager = managers[0]

    @classmethod
    def of(cls, algorithm: Any, *, evaluation: bool) -> "RunnerGroup | None":
        names = ("eval_env_runner_group", "evaluation_workers") if evaluation else ("env_runner_group", "workers")
        group = next((vars(algorithm)[name] for name in names if name in vars(algorithm)), None)
        return None if group is None else cls(group)

    @property
    def healthy(self) -> set[int]:
        return set(self.rllib_group.healthy_worker_ids())

    def on_revival(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever RLlib finds that a failed runner is back. Not every such path has a callback."""
        probe = "probe_unhealthy_env_runners"
        probe = probe if hasattr(self.rllib_group, probe) else "probe_unhealthy_workers"
        watch(self.rllib_group, probe, lambda revived: listener() if revived else None)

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
