"""A second PPO in JAX, with action masks, workers that hold their own weights, and the held-out bugs' switches."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.diagnosis.seen.jax_ppo import Normaliser
from benchmarks.diagnosis.unseen.jax_tasks import Arrays, Bugs, Task

SHAPE = {"num_envs": 20, "num_steps": 48, "num_minibatches": 4, "update_epochs": 3, "hidden_size": 24}
_ENVS, _STEPS, _MINIBATCHES, _EPOCHS, _HIDDEN = SHAPE.values()
_INITIAL_STD = 0.6
_ADAM = optax.scale_by_adam(eps=1e-5)


class Learner(NamedTuple):
    weights: Arrays
    workers_weights: Arrays
    gradient: jax.Array
    optimiser: optax.OptState
    normaliser: Normaliser


class World(NamedTuple):
    state: Arrays
    clock: jax.Array


def begin(task: Task, seed: int, config: Arrays, bugs: Bugs) -> tuple[Learner, World]:
    random = np.random.default_rng(seed)
    state, observation = _first_state(task, random.random((_ENVS, 5), np.float32), config, bugs)
    inputs = observation.shape[1]
    weights = {"log_std": np.full(task.actions, np.log(_INITIAL_STD))}
    for network, outputs, gain in (("actor", task.actions, 0.01), ("critic", 1, 1)):
        for layer, (rows, columns) in enumerate([(inputs, _HIDDEN), (_HIDDEN, _HIDDEN), (_HIDDEN, outputs)]):
            weights[f"{network}/w{layer}"] = random.normal(0, (gain if layer == 2 else 1) / rows**0.5, (rows, columns))
            weights[f"{network}/b{layer}"] = np.zeros(columns)
    flat = np.zeros(sum(weight.size for weight in weights.values()), np.float32)
    weights, normaliser, clock = jax.tree.map(
        np.float32, (weights, Normaliser(0, np.zeros(inputs), np.ones(inputs)), np.zeros(_ENVS))
    )
    return Learner(weights, weights, flat, _ADAM.init(flat), normaliser), World(state, clock)


@partial(jax.jit, static_argnums=0)
def _first_state(task: Task, chance: jax.Array, config: Arrays, bugs: Bugs) -> tuple[Arrays, jax.Array]:
    state = jax.vmap(lambda row: task.reset({}, row, config, bugs))(chance)
    state = jax.tree.map(lambda part: part.astype(jnp.float32), state)
    return state, _observe(task, state, chance, bugs)


@partial(jax.jit, static_argnums=0)
def iterate(
    task: Task, learner: Learner, world: World, draws: Arrays, config: Arrays, bugs: Bugs
) -> tuple[Learner, World, dict[str, Any], Arrays]:
    """One rollout and its update. Also returns the rollout, and the learner's signals."""
    world, rollout = jax.lax.scan(
        partial(_act, task, learner, config, bugs), world, (draws["exploration"], draws["chance"])
    )
    learner, signals = _learn(task, learner, rollout, draws["order"], config, bugs)
    synced = jax.tree.map(partial(jnp.where, bugs.workers_not_synced), learner.workers_weights, learner.weights)
    normaliser = learner.normaliser.updated(jnp.concatenate(rollout["observation"]))
    return learner._replace(workers_weights=synced, normaliser=normaliser), world, rollout, signals


def draw(task: Task, random: np.random.Generator, bugs: Bugs) -> dict[str, np.ndarray]:
    """An iteration's random numbers. They come from NumPy, since JAX's generator is slow to compile."""
    source = np.random.default_rng(0) if bugs.noise_key_reused else random
    noise = (source.normal if task.continuous else source.gumbel)(size=(_STEPS, _ENVS, task.actions))
    if bugs.noise_key_reused:
        noise[:] = noise[0]
    order = np.concatenate([random.permutation(_STEPS * _ENVS) for _ in range(_EPOCHS)])
    return {
        "exploration": np.float32(noise * (1 - bugs.greedy_collection)),
        "chance": random.random((_STEPS, 3, _ENVS, 5), np.float32),
        "order": order.reshape(_EPOCHS * _MINIBATCHES, -1),
    }


def _observe(task: Task, state: Arrays, chance: jax.Array, bugs: Bugs) -> jax.Array:
    readings = jax.vmap(lambda one, row: jnp.stack(task.sense(one, row, bugs)))(state, chance)
    swapped = readings[:, np.array([0, 2, 1, *range(3, readings.shape[1])])]
    readings = jnp.where(bugs.components_swapped, swapped, readings)
    return jnp.where(bugs.integer_observations, jnp.trunc(readings), readings)


def _network(weights: Arrays, name: str, inputs: jax.Array) -> jax.Array:
    first = jnp.tanh(inputs @ weights[f"{name}/w0"] + weights[f"{name}/b0"])
    second = jnp.tanh(first @ weights[f"{name}/w1"] + weights[f"{name}/b1"])
    return second @ weights[f"{name}/w2"] + weights[f"{name}/b2"]


class _Gaussian:
    def __init__(self, weights: Arrays, inputs: jax.Array, allowed: jax.Array, bugs: Bugs) -> None:
        self.mean = _network(weights, "actor", inputs)
        self.std = jnp.exp(weights["log_std"])

    def sample(self, noise: jax.Array) -> jax.Array:
        return self.mean + self.std * noise

    def log_prob(self, actions: jax.Array) -> jax.Array:
        return (-0.5 * ((actions - self.mean) / self.std) ** 2 - jnp.log(self.std * (2 * np.pi) ** 0.5)).sum(axis=1)

    def entropy(self) -> jax.Array:
        return jnp.log(self.std * (2 * np.pi * np.e) ** 0.5).sum()


class _Categorical:
    def __init__(self, weights: Arrays, inputs: jax.Array, allowed: jax.Array, bugs: Bugs) -> None:
        forbidden = jnp.where(bugs.mask_of_minus_infinity, -jnp.inf, -1e8)
        self.logits = jax.nn.log_softmax(jnp.where(allowed, _network(weights, "actor", inputs), forbidden))

    def sample(self, noise: jax.Array) -> jax.Array:
        return (self.logits + noise).argmax(axis=1)

    def log_prob(self, actions: jax.Array) -> jax.Array:
        return jnp.where(actions[:, None] == jnp.arange(self.logits.shape[1]), self.logits, 0).sum(axis=1)

    def entropy(self) -> jax.Array:
        return -(self.logits * jnp.exp(self.logits)).sum(axis=1).mean()


def _act(
    task: Task, learner: Learner, config: Arrays, bugs: Bugs, world: World, draws: tuple[jax.Array, jax.Array]
) -> tuple[World, dict[str, Any]]:
    noise, (sensing, moving, resetting) = draws
    observation = _observe(task, world.state, sensing, bugs)
    allowed = jax.vmap(task.allowed)(world.state) if task.allowed else jnp.ones((_ENVS, task.actions), bool)
    policy = (_Gaussian if task.continuous else _Categorical)(
        learner.workers_weights, learner.normaliser(observation), allowed, bugs
    )
    action = policy.sample(noise)
    sent = jnp.where(bugs.first_action_for_all, action[:1], action)
    if task.continuous:
        sent = jnp.clip(sent, bugs.actions_clipped_at_zero - 1, 1)
    step = jax.vmap(task.step, (0, 0, 0, None, None))(world.state, sent, moving, config, bugs)
    reward, clock = sum(step.terms.values()), world.clock + 1
    done = step.terminated | (clock >= jnp.where(bugs.time_limit_in_seconds, task.horizon / 10, task.horizon))
    fresh = jax.vmap(task.reset, (0, 0, None, None))(step.state, resetting, config, bugs)
    row = {
        "observation": observation,
        "next_observation": _observe(task, step.state, moving[:, ::-1], bugs),
        "allowed": allowed,
        "action": action,
        "log_prob": policy.log_prob(action),
        "reward": reward,
        "terms": step.terms,
        "terminated": step.terminated,
        "done": done,
        "success": step.success,
        "attributes": {name: world.state[name] for name in task.attributes},
    }
    state = jax.tree.map(partial(jnp.where, done), fresh, step.state)
    return World(state, clock * ~(done & (bugs.clock_not_reset == 0))), row


def _learn(
    task: Task, learner: Learner, rollout: dict[str, Any], order: jax.Array, config: Arrays, bugs: Bugs
) -> tuple[Learner, Arrays]:
    inputs = learner.normaliser(jnp.stack([rollout["observation"], rollout["next_observation"]]))
    values, next_values = _network(learner.weights, "critic", inputs)[..., 0]
    inverted = bugs.done_mask_inverted > 0
    deltas = rollout["reward"] + config["gamma"] * next_values * (rollout["terminated"] == inverted) - values
    decays = config["gamma"] * config["gae_lambda"] * (rollout["done"] == inverted)
    _, advantages = jax.lax.scan(
        lambda later, now: (now[0] + now[1] * later,) * 2, jnp.zeros(_ENVS), (deltas, decays), reverse=True
    )
    columns = (
        jnp.where(bugs.update_on_raw_observations, rollout["observation"], inputs[0]),
        rollout["allowed"] | (bugs.mask_left_out_of_update > 0),
        rollout["action"],
        rollout["log_prob"],
        advantages,
        advantages + values,
    )
    minibatches = [column.reshape(-1, *column.shape[2:])[order] for column in columns]
    flat_weights, unflatten = ravel_pytree(learner.weights)

    def loss(flat: jax.Array, minibatch: list[jax.Array]) -> tuple[jax.Array, Arrays]:
        seen, allowed, actions, old_log_probs, advantage, returns = minibatch
        weights = unflatten(flat)
        policy = (_Gaussian if task.continuous else _Categorical)(weights, seen, allowed, bugs)
        shift = policy.log_prob(actions) - old_log_probs
        ratio, limit = jnp.exp(shift), config["clip_coef"]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        value = _network(weights, "critic", seen)[:, 0]
        # The mean of ([n, 1] - [n]) ** 2, without the square matrix.
        broadcast_error = ((value - returns.mean()) ** 2).mean() + returns.var()
        signals = {
            "policy_loss": -jnp.minimum(advantage * ratio, advantage * ratio.clip(1 - limit, 1 + limit)).mean(),
            "value_loss": jnp.where(bugs.value_loss_broadcasts, broadcast_error, ((value - returns) ** 2).mean()) / 2,
            "entropy": policy.entropy(),
            "approx_kl": (ratio - 1 - shift).mean(),
            "clipfrac": (jnp.abs(ratio - 1) > limit).mean(),
        }
        return signals["policy_loss"] + signals["value_loss"] / 2 - config["ent_coef"] * signals["entropy"], signals

    def descend(carry: tuple[Any, ...], minibatch: list[jax.Array]) -> tuple[tuple[Any, ...], Arrays]:
        flat, leftover, optimiser = carry
        gradient, signals = jax.grad(loss, has_aux=True)(flat, minibatch)
        gradient += jnp.where(bugs.gradients_not_zeroed, leftover, 0)
        norm = jnp.linalg.norm(gradient)
        direction, optimiser = _ADAM.update(gradient * jnp.minimum(1, config["max_grad_norm"] / norm), optimiser)
        return (flat - config["learning_rate"] * direction, gradient, optimiser), signals | {"grad_norm": norm}

    start = (flat_weights, learner.gradient, learner.optimiser)
    (flat_weights, gradient, optimiser), signals = jax.lax.scan(descend, start, minibatches)
    signals = jax.tree.map(jnp.mean, signals)
    signals["explained_variance"] = 1 - advantages.var() / (advantages + values).var()
    return learner._replace(weights=unflatten(flat_weights), gradient=gradient, optimiser=optimiser), signals
