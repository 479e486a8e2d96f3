"""The demo's two toy trainings: a zero-sum game of two agents, and a stand-in for a language model."""

import hashlib

import numpy as np

import metrana

_UPDATES = 24
_SUMS = [(17, 25), (48, 36), (9, 14), (63, 29), (75, 18), (56, 47)]
_GROUP = 4
# Each way to answer, with how often its sum is right.
_STYLES = [
    ("{total}", 0.4),
    ("I think it is about {total}.", 0.3),
    ("Sorry, I cannot work that out.", 0.0),
    ("The tens make {tens} and the ones make {ones}.\nAnswer: {total}", 0.95),
]


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits) / np.exp(logits).sum()


def duel(run: metrana.Run) -> None:
    """Rock, paper, scissors. Red learns that blue favours rock, and wins exactly what blue loses."""
    random, logits, shape = np.random.default_rng(0), np.zeros(3), (20, 8)
    ends = np.broadcast_to((np.arange(shape[0]) % 10 == 9)[:, None], shape)
    for update in range(1, _UPDATES + 1):
        odds = _softmax(logits)
        red, blue = random.choice(3, shape, p=odds), random.choice(3, shape, p=[0.6, 0.2, 0.2])
        won = (red - blue + 1) % 3 - 1
        for agent, sign, action in [("red", 1, red), ("blue", -1, blue)]:
            run.log_rollout(
                sign * won, ends, rl_step=update, time_axis=0, traces={"action": action}, labels={"agent": agent}
            )
        logits += 2 * (won[..., None] * (np.eye(3)[red] - odds)).mean(axis=(0, 1))


def sums(run: metrana.Run) -> None:
    """A policy over four ways to answer a sum, trained on groups of completions as a language model would be."""
    random, logits = np.random.default_rng(0), np.zeros(len(_STYLES))
    prompts = [f"What is {a} + {b}? End with 'Answer:' and the number." for a, b in _SUMS]
    ids = [f"prompt-{hashlib.sha256(prompt.encode()).hexdigest()[:8]}" for prompt in prompts]
    carries = np.array([a % 10 + b % 10 > 9 for a, b in _SUMS])
    for update in range(1, _UPDATES + 1):
        odds = _softmax(logits)
        styles = random.choice(len(_STYLES), (_GROUP, len(ids)), p=odds)
        correct = random.random(styles.shape) < np.array([chance for _, chance in _STYLES])[styles]
        terms = {"correct": 1.0 * correct, "format": 0.25 * (styles == len(_STYLES) - 1)}
        rewards = terms["correct"] + terms["format"]
        for member in range(_GROUP):
            run.log_rollout(
                rewards[member],
                np.ones(len(ids), dtype=bool),
                rl_step=update,
                time_axis=None,
                env_id=ids,
                terms={name: values[member] for name, values in terms.items()},
                attributes={"carry": carries},
            )
            run.log_text("prompt", prompts, env_id=ids)
            run.log_text("completion", list(map(_answer, _SUMS, styles[member], correct[member])), env_id=ids)
        advantages = rewards - rewards.mean(axis=0)
        logits += 1.5 * (advantages[..., None] * (np.eye(len(_STYLES))[styles] - odds)).mean(axis=(0, 1))


def _answer(numbers: tuple[int, int], style: int, is_correct: bool) -> str:
    ones, total = sum(number % 10 for number in numbers), sum(numbers)
    return _STYLES[style][0].format(ones=ones, tens=total - ones, total=total if is_correct else total - 10)
