"""Made-up trainings, as raw arrays that a case may bend before they are logged. The benchmark has the real ones."""

import numpy as np
import pandas as pd

import metrana

STEPS, ENVIRONMENTS, LENGTH = 60, 8, 10
ONSET = 35


class Training:
    """Each environment has one episode in each RL step. Arrays are `[RL step, environment]`, and then the env step."""

    def __init__(self, seed=0):
        self.random = random = np.random.default_rng(seed)
        shape, self.step = (STEPS, ENVIRONMENTS), np.arange(STEPS)
        self.late = self.step >= ONSET
        learned = 1 - np.exp(-self.step / 6)
        self.terms = {
            "goal": 20 + 170 * learned[:, None] + random.normal(0, 8, shape),
            "proximity": np.full(shape, 5.0),
        }
        self.results = {"is_success": 1.0 * (random.random(shape) < 0.05 + 0.94 * learned[:, None])}
        self.attributes = {"wind": random.uniform(0, 10, shape).round(3)}
        self.observation = random.normal(size=(*shape, LENGTH, 3)).astype(np.float32)
        self.action = random.normal(0, 0.5, (*shape, LENGTH, 1)).astype(np.float32)
        self.is_truncated = True
        self.signals = {
            "train/approx_kl": 0.005 * random.lognormal(0, 0.3, STEPS),
            "train/entropy_loss": -(1.4 - 0.5 * learned),
            "train/learning_rate": np.full(STEPS, 3e-4),
            "train/value_loss": 50 * random.lognormal(0, 0.3, STEPS),
            "train/explained_variance": 0.9 * learned + random.normal(0, 0.02, STEPS),
            "normaliser/count": 80.0 * (self.step + 1),
        }
        self.resumed_after, self.new_config = None, {}

    def fail(self, where):
        """These RL steps, or these episodes, get the return of a policy that has learned nothing."""
        self.terms["goal"][where] = self.random.normal(15, 3, self.terms["goal"][where].shape)
        self.results["is_success"][where] = 0

    def log(self, name, store, *, experiment=None, config=None):
        config = {"lr": 3e-4, **(config or {})}
        cut = STEPS if self.resumed_after is None else self.resumed_after + 1
        with metrana.init(name, store=store, experiment_name=experiment, config=config) as run:
            self._log_steps(run, range(cut))
        if cut < STEPS:
            with metrana.init(name, store=store, resume_strategy="allow", config=config | self.new_config) as run:
                self._log_steps(run, range(cut, STEPS))

    def _log_steps(self, run, steps):
        is_last = np.broadcast_to(np.arange(LENGTH) == LENGTH - 1, (ENVIRONMENTS, LENGTH))

        def each_step(arrays, step, divisor=1):
            return {name: np.repeat(one[step][:, None] / divisor, LENGTH, axis=1) for name, one in arrays.items()}

        for step in steps:
            terms = each_step(self.terms, step, LENGTH)
            run.log_rollout(
                sum(terms.values()),
                is_last & (not self.is_truncated),
                is_last & self.is_truncated,
                rl_step=step,
                time_axis=1,
                terms=terms,
                results=each_step(self.results, step),
                attributes=each_step(self.attributes, step),
                traces={"observation": self.observation[step], "action": self.action[step]},
                action_bounds=(-1, 1),
            )
            run.log({name: values[step] for name, values in self.signals.items()}, step=step)

    def episodes(self):
        """A row for each episode, with every quantity that a sentence may give a figure of."""
        columns = {
            "rl_step": np.repeat(self.step[:, None], ENVIRONMENTS, axis=1),
            "attr(environment_id)": np.tile([f"env-{slot}" for slot in range(ENVIRONMENTS)], (STEPS, 1)),
            "episode_reward": sum(self.terms.values()),
            "episode_length": np.full((STEPS, ENVIRONMENTS), LENGTH),
            "episode_truncated": np.full((STEPS, ENVIRONMENTS), float(self.is_truncated)),
            **{f"terms/{name}": values for name, values in self.terms.items()},
            **{f"attr({name})": values for name, values in self.attributes.items()},
            **self.results,
            "action[0]/at_bound": (np.abs(self.action[..., 0]) >= 1).mean(axis=2),
            "action/range": np.ptp(self.action[..., 0], axis=2),
        }
        for component in range(self.observation.shape[-1]):
            values = self.observation[..., component].astype(float)
            statistics = {"min": values.min(2), "max": values.max(2), "mean": values.mean(2)}
            statistics |= {"range": np.ptp(values, axis=2), "size": np.abs(values).max(2)}
            columns |= {f"observation[{component}]/{name}": one for name, one in statistics.items()}
        frame = pd.DataFrame({name: np.ravel(values) for name, values in columns.items()})
        return frame[np.isfinite(frame["episode_reward"])]
