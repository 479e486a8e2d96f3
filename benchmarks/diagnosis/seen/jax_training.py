"""The script around the JAX PPO: schedules, checkpoints, a resume, and the logging."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import metrana
from benchmarks.diagnosis.case import Trial
from benchmarks.diagnosis.seen import jax_ppo
from benchmarks.diagnosis.seen.jax_tasks import Bugs, Config, Task

RL_STEPS = 100
Values = Mapping[str, float]


@dataclass(frozen=True)
class Resume:
    """The job dies `lost_steps` after a checkpoint, and a new one loads it, but for the parts that it `forgets`."""

    lost_steps: int = 0
    forgets: tuple[str, ...] = ()
    config: Values = field(default_factory=dict)


@dataclass(frozen=True)
class Training:
    """The onset is an RL step that each seed draws from `onsets`. Late bugs begin there, and so does a resume.

    `schedule` gives factors for values of the config, from the share of the training that is done.
    """

    task: Task
    config: Values = field(default_factory=dict)
    bugs: Values = field(default_factory=dict)
    late_bugs: Values = field(default_factory=dict)
    schedule: Callable[[float], Values] = lambda progress: {}
    resume: Resume | None = None
    onsets: tuple[int, int] = (55, 75)

    def __call__(self, trial: Trial) -> list[float]:
        onset = int(np.random.default_rng(trial.seed).integers(*self.onsets))
        job = _Job(self, trial, onset, Config(**self.config))
        with job.open() as run:
            curve = job.train(run, range(onset if self.resume else RL_STEPS))
            if self.resume is None:
                return curve
            checkpoint = job.learner
            job.train(run, range(onset, onset + self.resume.lost_steps))
        job = _Job(self, trial, onset, job.config._replace(**self.resume.config), restarts=1)
        job.learner = checkpoint._replace(**{part: getattr(job.learner, part) for part in self.resume.forgets})
        with job.open(resume_strategy="allow", rewind_to_rl_step=onset - 1 if self.resume.lost_steps else None) as run:
            return curve + job.train(run, range(onset, RL_STEPS))


class _Job:
    """One process's share of a training."""

    def __init__(self, training: Training, trial: Trial, onset: int, config: Config, restarts: int = 0) -> None:
        self.training, self.trial, self.onset, self.config = training, trial, onset, config
        self.key = jax.random.fold_in(jax.random.key(trial.seed), restarts)
        self.learner, self.environments = jax_ppo.begin(training.task, self.key, _traced(self._config_at(0)))

    def open(self, **options: Any) -> metrana.Run:
        return metrana.init(**self.trial.run_arguments(**self.config._asdict()), **options)

    def train(self, run: metrana.Run, rl_steps: range) -> list[float]:
        task, scores = self.training.task, []
        for rl_step in rl_steps:
            config = self._config_at(rl_step)
            bugs = Bugs(**self.training.bugs, **(self.training.late_bugs if rl_step >= self.onset else {}))
            self.learner, self.environments, *logged = jax_ppo.iterate(
                task, self.learner, self.environments, self.key, rl_step, _traced(config), _traced(bugs)
            )
            rollout, signals = jax.tree.map(np.asarray, logged)
            run.log_rollout(
                rollout["reward"],
                rollout["terminated"],
                rollout["truncated"],
                rl_step=rl_step,
                time_axis=0,
                terms=rollout["terms"] if len(rollout["terms"]) > 1 else None,
                summaries={"observation": rollout["observation"], "action": rollout["command"]},
                attributes=rollout["attributes"],
                results=None if rollout["success"] is None else {"success": rollout["success"]},
                action_bounds=(-1, 1) if task.continuous else None,
            )
            run.log(signals | {"charts/learning_rate": config.learning_rate}, step=rl_step)
            ended = rollout["terminated"] | rollout["truncated"]
            if ended.any():
                scores.append(rollout["success" if task.judged_by_success else "episode_return"][ended].mean())
        return scores

    def _config_at(self, rl_step: int) -> Config:
        factors = self.training.schedule(rl_step / RL_STEPS)
        return self.config._replace(**{name: getattr(self.config, name) * by for name, by in factors.items()})


def _traced(settings: Config | Bugs) -> Any:
    """Values of one type, so that no setting causes another compilation."""
    return type(settings)(*map(np.float32, settings))
