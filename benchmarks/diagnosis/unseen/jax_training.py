"""The script around the held-out PPO: schedules, checkpoints, a restart, and the logging."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import metrana
from benchmarks.diagnosis.case import Trial
from benchmarks.diagnosis.unseen import jax_ppo
from benchmarks.diagnosis.unseen.jax_ppo import Learner
from benchmarks.diagnosis.unseen.jax_tasks import SHOP, Bugs, Task

ITERATIONS, _CHECKPOINT_EVERY = 90, 3
_PPO = {
    "learning_rate": 2.5e-3,
    "gamma": 0.98,
    "gae_lambda": 0.92,
    "clip_coef": 0.2,
    "ent_coef": 0.005,
    "max_grad_norm": 0.5,
}
Checkpoints = Mapping[int, Learner]


def newest(checkpoints: Checkpoints, untrained: Learner) -> Learner:
    return checkpoints[max(checkpoints)]


@dataclass(frozen=True)
class Training:
    """Each seed draws an onset, at which `late_bugs` begin. With `load`, the job dies there and a new one resumes.

    Attributes:
        schedule: The values of the config that differ at an iteration.
        load: Gives the new job's learner.
        resumed_config: The values that the new job is started with, where they differ.
    """

    task: Task
    config: Mapping[str, float] = field(default_factory=dict)
    bugs: Sequence[str] = ()
    late_bugs: Sequence[str] = ()
    schedule: Callable[[int], Mapping[str, float]] = lambda iteration: {}
    load: Callable[[Checkpoints, Learner], Learner] | None = None
    resumed_config: Mapping[str, float] = field(default_factory=dict)

    def __call__(self, trial: Trial) -> list[float]:
        random = np.random.default_rng([trial.seed, 1])
        onset = int(random.integers(70, 80) if self.load else random.integers(45, 75))
        config = {**_PPO, **self.task.settings, **self.config}
        checkpoints: dict[int, Learner] = {}
        scores: dict[int, float] = {}

        def job(iterations: range, config: Mapping[str, float], **options: Any) -> None:
            with metrana.init(**trial.run_arguments(**jax_ppo.SHAPE, **config), **options) as run:
                for iteration, rollout, signals in self._train(trial, random, iterations, config, onset, checkpoints):
                    self._log(run, iteration, rollout, signals)
                    if rollout["done"].any():
                        scores[iteration] = self._score(rollout, config)

        job(range(onset if self.load else ITERATIONS), config)
        if self.load:
            saved = max(checkpoints)
            options = {"resume_strategy": "allow", "rewind_to_rl_step": saved if saved < onset - 1 else None}
            job(range(saved + 1, ITERATIONS), {**config, **self.resumed_config}, **options)
        return list(scores.values())

    def _train(
        self,
        trial: Trial,
        random: np.random.Generator,
        iterations: range,
        config: Mapping[str, float],
        onset: int,
        checkpoints: dict[int, Learner],
    ) -> Iterator[tuple[int, dict[str, Any], dict[str, Any]]]:
        def settings(iteration: int) -> tuple[Any, Bugs]:
            switched_on = [*self.bugs, *(self.late_bugs if iteration >= onset else ())]
            values = {**config, **self.schedule(iteration)}, Bugs(**dict.fromkeys(switched_on, 1))
            return jax.tree.map(np.float32, values)

        learner, world = jax_ppo.begin(self.task, trial.seed + iterations.start, *settings(iterations.start))
        if self.load and checkpoints:
            learner = self.load(checkpoints, learner)
            learner = learner._replace(workers_weights=learner.weights)
        for iteration in iterations:
            values, bugs = settings(iteration)
            draws = jax_ppo.draw(self.task, random, bugs)
            learner, world, *outputs = jax_ppo.iterate(self.task, learner, world, draws, values, bugs)
            rollout, losses = jax.tree.map(np.asarray, outputs)
            signals = {f"losses/{name}": value for name, value in losses.items()}
            signals |= {f"normaliser/{name}": np.asarray(v).mean() for name, v in learner.normaliser._asdict().items()}
            signals |= {f"charts/{name}": values[name] for name in ("learning_rate", *self.schedule(iteration))}
            if iteration % _CHECKPOINT_EVERY == 0:
                checkpoints[iteration] = learner
            yield iteration, rollout, signals

    def _log(self, run: metrana.Run, iteration: int, rollout: dict[str, Any], signals: dict[str, Any]) -> None:
        run.log(signals, step=iteration)
        run.log_rollout(
            rollout["reward"],
            rollout["terminated"],
            rollout["done"] & ~rollout["terminated"],
            rl_step=iteration,
            time_axis=0,
            summaries={name: rollout[name] for name in ("observation", "action")},
            action_bounds=(-1, 1) if self.task.continuous else None,
            results=None if rollout["success"] is None else {"is_success": rollout["success"]},
            terms=rollout["terms"] if len(rollout["terms"]) > 1 else None,
            attributes=rollout["attributes"],
        )

    @staticmethod
    def _score(rollout: dict[str, Any], config: Mapping[str, float]) -> float:
        """The share of successes, or for the shop its profit over a whole season, in the usual unit."""
        if rollout["success"] is None:
            return SHOP.horizon * rollout["reward"].mean() / config["reward_scale"]
        return rollout["success"][rollout["done"]].mean()
