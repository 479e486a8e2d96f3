"""What the adapters for TRL, PettingZoo and rsl_rl cost."""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import metrana
from benchmarks import rollouts
from benchmarks.cpu_share import cpu_share
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.processes import call, cpu_seconds
from benchmarks.setting import Setting

SECTION = "trainers"

_TURNS = 6  # after one that warms up
_ROLLOUTS = 100  # so that most environments end two episodes


def run(setting: Setting) -> None:
    rows, profiles = [], []
    for name, trainer in (("TRL", _trl), ("PettingZoo, parallel", _parallel), ("PettingZoo, in turns", _in_turns)):
        turns = max(round(_TURNS * setting.size), 1)
        shares = [call(_share, trainer, setting.new_store(), turns) for _ in range(setting.repeats)]
        rows.append([name, *(Figure([one[key] for one in shares]) for key in ("seconds", "percent", "threads"))])
        profiles += [[name, function, f"{percent:.2f}"] for function, percent in shares[0]["functions"]]
    headings = ["Trainer", "CPU seconds", "Logging, %", "Of which in the background, %"]
    print_table("The share of the process's CPU time", headings, rows)
    print_table("Where the training thread's part goes", ["Trainer", "Function", "%"], profiles)

    count = max(round(_ROLLOUTS * setting.size), 1)
    pairs = [
        [call(_simulated, setting.new_store(), count, wrapped) for wrapped in (True, False)]
        for _ in range(setting.repeats)
    ]
    wrapper, direct = map(Figure, zip(*pairs, strict=True))
    title = f"rsl_rl: {count} rollouts of 4,096 environments and 20 terms, in CPU seconds"
    print_table(title, ["The wrapper", "`log_rollout`", "Ratio"], [[wrapper, direct, ratio(wrapper, direct)]])


def _share(trainer: Callable[[metrana.Run], Callable[[int], object]], store: str, turns: int) -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    with metrana.init(store=store) as run, contextlib.redirect_stdout(sys.stderr):
        train = trainer(run)
        train(1)
        run.flush()
        share = cpu_share(lambda: (train(turns), run.flush()))
    functions = [(name, 100 * seconds / share.process) for name, seconds in share.functions.most_common(4)]
    threads = 100 * share.threads / share.process
    return {"seconds": share.process, "percent": share.percent, "threads": threads, "functions": functions}


def _trl(run: metrana.Run) -> Callable[[int], object]:
    """GRPO on DistilGPT2's architecture. A turn is a step: 8 completions of 16 tokens, with two reward functions."""
    from tests.support import language_model  # first, since it keeps the libraries offline

    # isort: split
    from datasets import Dataset
    from trl import GRPOTrainer

    from metrana.callbacks.trl import MetranaGRPOCallback

    def digits(completions: list[str], **_: Any) -> list[float]:
        return [sum(map(str.isdigit, text)) for text in completions]

    def brevity(completions: list[str], **_: Any) -> list[float]:
        return [-len(text) / 100 for text in completions]

    model, tokenizer, numbers = language_model.model(), language_model.tokenizer(), itertools.count()

    def train(steps: int) -> None:
        rows = [
            {"prompt": f"{at} + 1 =", "answer": at + 1, "source": "sums"} for at in itertools.islice(numbers, 2 * steps)
        ]
        sizes = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 16}
        with tempfile.TemporaryDirectory() as folder:
            settings = language_model.settings(folder, max_steps=steps, logging_steps=1, **sizes)
            trainer = GRPOTrainer(
                model, [digits, brevity], settings, Dataset.from_list(rows), processing_class=tokenizer
            )
            trainer.add_callback(MetranaGRPOCallback(trainer, run, strict=True))
            trainer.train()

    return train


class _Learner:
    """PPO with one network for the three agents of simple spread. A turn is 40 episodes and four epochs on them."""

    def __init__(self, env: Any, play: Callable[[Any, Callable[[Any], Any]], list[list[float]]]) -> None:
        import torch

        layers = [torch.nn.Linear(18, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()]
        self.network = torch.nn.Sequential(*layers, torch.nn.Linear(64, 5 + 1))
        self.optimiser = torch.optim.Adam(self.network.parameters(), lr=3e-4)
        self.env, self.play = env, play

    def __call__(self, turns: int) -> None:
        import torch

        for _ in range(turns):
            self.taken: list[tuple[Any, ...]] = []
            with torch.no_grad():
                rewards = torch.tensor([self.play(self.env, self.act) for _ in range(40)], dtype=torch.float32)
            returns = rewards.flip(1).cumsum(1).flip(1).flatten()
            seen, actions, before, values = map(torch.cat, zip(*self.taken, strict=True))
            advantages = (returns - values - (returns - values).mean()) / (returns - values).std()
            for rows in torch.cat([torch.randperm(len(seen)) for _ in range(4)]).split(250):
                choice, value = self.judge(seen[rows])
                change = (choice.log_prob(actions[rows]) - before[rows]).exp()
                gain = torch.minimum(change * advantages[rows], change.clamp(0.8, 1.2) * advantages[rows])
                self.optimiser.zero_grad()
                (0.5 * (value - returns[rows]) ** 2 - gain).mean().backward()
                self.optimiser.step()
            self.env.rl_step += 1

    def judge(self, seen: Any) -> tuple[Any, Any]:
        import torch

        output = self.network(seen)
        return torch.distributions.Categorical(logits=output[:, :5]), output[:, 5]

    def act(self, observations: list[np.ndarray]) -> list[int]:
        import torch

        choice, value = self.judge(seen := torch.as_tensor(np.stack(observations)))
        actions = choice.sample()
        self.taken.append((seen, actions, choice.log_prob(actions), value))
        return actions.tolist()


def _parallel(run: metrana.Run) -> Callable[[int], object]:
    from mpe2 import simple_spread_v4

    from metrana.integrations.pettingzoo import MetranaParallelWrapper

    def play(env: Any, act: Callable[[Any], Any]) -> list[list[float]]:
        (seen, _), rewards = env.reset(), []
        while agents := env.agents:
            seen, earned, *_ = env.step(dict(zip(agents, act([seen[agent] for agent in agents]), strict=True)))
            rewards.append(list(earned.values()))
        return rewards

    return _Learner(MetranaParallelWrapper(simple_spread_v4.parallel_env(), run, strict=True), play)


def _in_turns(run: metrana.Run) -> Callable[[int], object]:
    from mpe2 import simple_spread_v4

    from metrana.integrations.pettingzoo import MetranaAECWrapper

    def play(env: Any, act: Callable[[Any], Any]) -> list[list[float]]:
        env.reset()
        rewards = []
        for _ in env.agent_iter():
            seen, reward, terminated, truncated, _ = env.last()
            rewards.append(reward)
            env.step(None if terminated or truncated else act([seen])[0])
        return np.reshape(rewards, (-1, 3))[1:].tolist()

    return _Learner(MetranaAECWrapper(simple_spread_v4.env(), run, strict=True), play)


def _simulated(store: str, count: int, wrapped: bool) -> float:
    """The CPU seconds that it takes to store the same tensors in either way. The simulator only points at them."""
    from types import SimpleNamespace

    import torch

    from metrana.integrations.rsl_rl import MetranaVecEnvWrapper

    torch.set_num_threads(1)
    size, steps = rollouts.ENVIRONMENTS, rollouts.ROLLOUT_STEPS
    names = [f"term_{index}" for index in range(rollouts.TERMS)]
    terms = torch.randn(steps + count, size, len(names))  # as a reward manager lays them out
    rewards, dones = terms.sum(-1), [torch.as_tensor(done) for *_, done in rollouts.Buffers().take(count)]
    by_name = dict(zip(names, terms.permute(2, 0, 1).contiguous(), strict=True))

    class Simulator:
        num_envs, step_dt, get_observations = size, 1.0, dict
        reward_manager = SimpleNamespace(active_terms=names, _step_reward=terms[0])

        def step(self, at: tuple[int, int]) -> Any:
            self.reward_manager._step_reward = terms[sum(at)]
            return None, rewards[sum(at)], dones[at[0]][at[1]], {}

    def log() -> None:
        with metrana.init(store=store) as run:
            if wrapped:
                env = MetranaVecEnvWrapper(Simulator(), run, steps_per_rl_step=steps, strict=True)
                for at in itertools.product(range(count), range(steps)):
                    env.step(at)
                return
            for at, done in enumerate(dones):
                own = {name: values[at : at + steps] for name, values in by_name.items()}
                run.log_rollout(rewards[at : at + steps], done, rl_step=at, time_axis=0, terms=own)

    return cpu_seconds(log)
