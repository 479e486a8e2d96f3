"""PPO in JAX, with a switch at each place where a bug can go. It is compiled once for each task."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.diagnosis.seen.jax_tasks import Arrays, Bugs, Config, Task

ENVIRONMENTS, STEPS, MINIBATCHES, HIDDEN, GAE_LAMBDA = 24, 48, 4, 24, 0.9
_ADAM = optax.scale_by_adam(eps=1e-5)
Weights = dict[str, Any]


class Normaliser(NamedTuple):
    count: jax.Array
    mean: jax.Array
    var: jax.Array

    def __call__(self, observations: jax.Array) -> jax.Array:
        return jnp.clip((observations - self.mean) / jnp.sqrt(self.var + 1e-8), -10, 10)

    def updated(self, observations: jax.Array) -> "Normaliser":
        count = self.count + len(observations)
        share, gap = len(observations) / count, observations.mean(axis=0) - self.mean
        var = (1 - share) * self.var + share * observations.var(axis=0) + share * (1 - share) * gap**2
        return Normaliser(count, self.mean + share * gap, var)


class Learner(NamedTuple):
    """What a checkpoint holds."""

    weights: Weights
    optimiser: optax.OptState
    normaliser: Normaliser


class Environments(NamedTuple):
    state: Arrays
    observation: jax.Array
    age: jax.Array
    episode_return: jax.Array


@partial(jax.jit, static_argnums=0)
def begin(task: Task, key: jax.Array, config: Config) -> tuple[Learner, Environments]:
    state = task.reset(jax.random.uniform(key, (5, ENVIRONMENTS)), config)
    observation = jnp.stack(task.observe(state), axis=1)
    inputs = observation.shape[1]

    def network(outputs: int, last_gain: float, key: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        draws = jax.random.normal(key, (3, HIDDEN, HIDDEN))
        layers = zip(draws, pairwise([inputs, HIDDEN, HIDDEN, outputs]), [1, 1, last_gain], strict=True)
        return [(gain * draw[:m, :n] / m**0.5, jnp.zeros(n)) for draw, (m, n), gain in layers]

    weights = {
        "actor": network(task.actions, 0.01, jax.random.fold_in(key, 1)),
        "critic": network(1, 1, jax.random.fold_in(key, 2)),
        "log_std": jnp.zeros(task.actions) + config.initial_log_std,
    }
    normaliser = Normaliser(jnp.zeros(()), jnp.zeros(inputs), jnp.ones(inputs))
    zeros = jnp.zeros(ENVIRONMENTS)
    return Learner(weights, _ADAM.init(weights), normaliser), Environments(state, observation, zeros, zeros)


@partial(jax.jit, static_argnums=0)
def iterate(
    task: Task, learner: Learner, environments: Environments, key: jax.Array, rl_step: int, config: Config, bugs: Bugs
) -> tuple[Learner, Environments, dict[str, Any], Arrays]:
    """One rollout and its update. Also returns the rollout, and the learner's signals."""
    collecting, mangling, updating = jax.random.split(jax.random.fold_in(key, rl_step), 3)
    environments, rollout = _collect(task, learner, environments, collecting, config, bugs)
    batch = _batch(task, learner, rollout, mangling, config, bugs)
    learner, signals = _update(task, learner, batch, updating, config, bugs)
    normaliser = learner.normaliser.updated(rollout["observation"].reshape(STEPS * ENVIRONMENTS, -1))
    signals |= {f"normaliser/{name}": value.mean() for name, value in normaliser._asdict().items()}
    return learner._replace(normaliser=normaliser), environments, rollout, signals


def _forward(layers: list[tuple[jax.Array, jax.Array]], values: jax.Array, config: Config) -> jax.Array:
    for matrix, bias in layers[:-1]:
        # A sigmoid is a tanh at half the scale, raised by a half.
        scale = 1 - config.sigmoid_activation / 2
        values = scale * jnp.tanh(scale * (values @ matrix + bias)) + 1 - scale
    return values @ layers[-1][0] + layers[-1][1]


def _log_prob_and_entropy(
    task: Task, weights: Weights, inputs: jax.Array, actions: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array]:
    outputs, log_std = _forward(weights["actor"], inputs, config), weights["log_std"]
    if task.continuous:
        log_prob = jax.scipy.stats.norm.logpdf(actions, outputs, jnp.exp(log_std)).sum(axis=-1)
        return log_prob, (log_std + 0.5 * jnp.log(2 * jnp.pi * jnp.e)).sum()
    logs = jax.nn.log_softmax(outputs)
    return (logs * jax.nn.one_hot(actions, task.actions)).sum(axis=-1), -(jnp.exp(logs) * logs).sum(axis=-1).mean()


def _sense(task: Task, state: Arrays, bugs: Bugs) -> jax.Array:
    components = task.observe(state)
    reading, slot = components[task.sensor], jnp.arange(ENVIRONMENTS)
    reading = jnp.where(bugs.stuck_sensor, 0, reading)
    reading = jnp.where(bugs.sensor_in_other_units * (slot % 3 == 1), 100 * reading, reading)
    reading += bugs.sensor_offset * (slot % 2)
    # The size is rounded before it divides, so a reading close to 0 gives an infinity or a NaN.
    size = jnp.round(jnp.abs(reading), 3)
    components[task.sensor] = jnp.where(bugs.sensor_divides_by_zero, reading / size * size, reading)
    return jnp.stack(components, axis=1)


def _collect(
    task: Task, learner: Learner, environments: Environments, key: jax.Array, config: Config, bugs: Bugs
) -> tuple[Environments, dict[str, Any]]:
    def step(now: Environments, draws: tuple[jax.Array, ...]) -> tuple[Environments, dict[str, Any]]:
        exploration, starts, noise = draws
        outputs = _forward(learner.weights["actor"], learner.normaliser(now.observation), config)
        if task.continuous:
            action = outputs + jnp.exp(learner.weights["log_std"]) * exploration
            command = config.action_scale * action
            applied = jnp.clip(command, -1, 1)
        else:
            action = command = applied = jnp.argmax(outputs + exploration, axis=1)
        state, terms, terminated, success = task.step(now.state, applied, config, bugs)
        terms = {name: term * (1 + 0.1 * bugs.reward_noise * noise) for name, term in terms.items()}
        reward, out_of_time = sum(terms.values()), now.age + 1 >= task.horizon
        terminated |= out_of_time & (bugs.time_limit_terminates > 0)
        done = terminated | out_of_time
        following = jnp.where(bugs.repeated_observation, _sense(task, now.state, bugs), _sense(task, state, bugs))
        following = jnp.where(bugs.observation_not_updated, now.observation, following)
        row = {
            "observation": now.observation,
            "following": following,
            "action": action,
            "command": command,
            "applied": applied,
            "reward": reward,
            "terms": terms,
            "terminated": terminated,
            "truncated": done & ~terminated,
            "success": success,
            "episode_return": now.episode_return + reward,
            "attributes": {name: now.state[name] for name in task.attributes},
        }
        fresh = task.reset(starts, config)
        return Environments(
            {name: jnp.where(done, fresh[name], state[name]) for name in state},
            jnp.where(done[:, None], _sense(task, fresh, bugs), following),
            jnp.where(done, 0, now.age + 1),
            jnp.where(done, 0, row["episode_return"]),
        ), row

    keys = jax.random.split(key, 3)
    draws = (
        (jax.random.normal if task.continuous else jax.random.gumbel)(keys[0], (STEPS, ENVIRONMENTS, task.actions)),
        jax.random.uniform(keys[1], (STEPS, 5, ENVIRONMENTS)),
        jax.random.normal(keys[2], (STEPS, ENVIRONMENTS)),
    )
    return jax.lax.scan(step, environments, draws)


def _batch(task: Task, learner: Learner, rollout: dict[str, Any], key: jax.Array, config: Config, bugs: Bugs) -> Arrays:
    inputs = learner.normaliser(rollout["observation"])
    values, next_values = (
        _forward(learner.weights["critic"], each, config)[..., 0]
        for each in (inputs, learner.normaliser(rollout["following"]))
    )
    one, other = jax.random.randint(key, (2, STEPS, ENVIRONMENTS), 0, STEPS * ENVIRONMENTS)
    mixed = bugs.mangled_transitions + bugs.random_transitions
    next_values = jnp.where(mixed, next_values.ravel()[one], next_values)
    other = jnp.where(bugs.mangled_transitions, other, one)
    rewards = jnp.where(mixed, rollout["reward"].ravel()[other], rollout["reward"])
    terminated = rollout["terminated"] & (bugs.no_terminal_state == 0)
    errors = rewards + config.gamma * next_values * ~terminated - values

    def accumulate(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        now = step[0] + config.gamma * GAE_LAMBDA * later * ~step[1]
        return now, now

    steps = (errors, terminated | rollout["truncated"])
    advantages = jax.lax.scan(accumulate, jnp.zeros(ENVIRONMENTS), steps, reverse=True)[1]
    returns = advantages + values
    returns = jnp.where(bugs.returns_not_reversed, returns[::-1], returns)
    scored = jnp.where(bugs.log_prob_of_clipped_action, rollout["applied"], rollout["action"])
    log_probs, _ = _log_prob_and_entropy(task, learner.weights, inputs, scored, config)
    batch = {
        "inputs": inputs,
        "actions": rollout["action"],
        "log_probs": log_probs,
        "values": values,
        "returns": returns,
    }
    return {name: array.reshape(STEPS * ENVIRONMENTS, *array.shape[2:]) for name, array in batch.items()}


def _update(
    task: Task, learner: Learner, batch: Arrays, key: jax.Array, config: Config, bugs: Bugs
) -> tuple[Learner, Arrays]:
    def loss_of(weights: Weights, part: Arrays) -> tuple[jax.Array, Arrays]:
        log_probs, entropy = _log_prob_and_entropy(task, weights, part["inputs"], part["actions"], config)
        advantages = part["returns"] - part["values"]
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8) * (1 - 2 * bugs.loss_sign)
        log_ratio = log_probs - part["log_probs"]
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
        policy_loss = -jnp.minimum(ratio * advantages, clipped * advantages).mean()
        value_loss = 0.5 * ((_forward(weights["critic"], part["inputs"], config)[:, 0] - part["returns"]) ** 2).mean()
        bonus = config.entropy_coef * entropy * (1 - 2 * bugs.entropy_sign)
        return policy_loss + value_loss * (1 - bugs.critic_not_trained) - bonus, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clipfrac": (ratio != clipped).mean(),
        }

    def descend(learner: Learner, rows: jax.Array) -> tuple[Learner, Arrays]:
        part = {name: array[rows] for name, array in batch.items()}
        gradient, signals = jax.grad(loss_of, has_aux=True)(learner.weights, part)
        norm = optax.tree.norm(gradient)
        gradient = jax.tree.map(lambda slope: slope / jnp.maximum(norm, 1), gradient)
        direction, optimiser = _ADAM.update(gradient, learner.optimiser)
        weights = jax.tree.map(
            lambda weight, plain, adam: weight - config.learning_rate * jnp.where(config.sgd, plain, adam),
            learner.weights,
            gradient,
            direction,
        )
        return learner._replace(weights=weights, optimiser=optimiser), signals | {"grad_norm": norm}

    def epoch(number: jax.Array, carry: tuple[Learner, Arrays]) -> tuple[Learner, Arrays]:
        order = jax.random.permutation(jax.random.fold_in(key, number), STEPS * ENVIRONMENTS)
        learner, signals = jax.lax.scan(descend, carry[0], order.reshape(MINIBATCHES, -1))
        return learner, jax.tree.map(jnp.mean, signals)

    names = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "grad_norm")
    learner, signals = jax.lax.fori_loop(0, config.epochs.astype(int), epoch, (learner, dict.fromkeys(names, 0.0)))
    signals["explained_variance"] = 1 - (batch["returns"] - batch["values"]).var() / batch["returns"].var()
    # These are CleanRL's names.
    return learner, {f"losses/{name}": value for name, value in signals.items()}
