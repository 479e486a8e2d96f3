"""Train several seeds of REINFORCE on gymnax's CartPole in one jitted call, with a run for each seed.

python examples/jax_gymnax.py
"""

import argparse

import gymnax
import jax
import jax.numpy as jnp

import metrana
from metrana.integrations.jax import log, log_rollout
from metrana.query import QueryClient, RLStepRange

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=100)
iterations = parser.parse_args().iterations

SEEDS, ENVIRONMENTS, STEPS = 3, 16, 128
env, params = gymnax.make("CartPole-v1")
runs = [metrana.init(experiment_name="reinforce", config={"seed": seed}) for seed in range(SEEDS)]


def loss_of(weights, observations, actions, rewards, done):
    def discount(later, step):
        now = step[0] + 0.98 * later * ~step[1]
        return now, now

    returns = jax.lax.scan(discount, jnp.zeros(ENVIRONMENTS), (rewards, done), reverse=True)[1]
    chosen = jnp.take_along_axis(jax.nn.log_softmax(observations @ weights), actions[..., None], -1)[..., 0]
    return -(chosen * (returns - returns.mean()) / (returns.std() + 1e-8)).mean()


def train(key, seed):
    def step(carry, key):
        weights, observations, states = carry
        acting, stepping = jax.random.split(key)
        actions = jax.random.categorical(acting, observations @ weights)
        keys = jax.random.split(stepping, ENVIRONMENTS)
        following, states, *outcome, _ = jax.vmap(env.step, (0, 0, 0, None))(keys, states, actions, params)
        return (weights, following, states), (observations, actions, *outcome)

    def iteration(carry, rl_step):
        keys = jax.random.split(jax.random.fold_in(key, rl_step), STEPS)
        (weights, *rest), (observations, actions, rewards, terminated, truncated) = jax.lax.scan(step, carry, keys)
        traces = {"observation": observations, "action": actions}
        log_rollout(runs, rewards, terminated, truncated, rl_step=rl_step, time_axis=0, traces=traces, run_index=seed)
        loss, gradient = jax.value_and_grad(loss_of)(weights, observations, actions, rewards, terminated | truncated)
        log(runs, {"loss": loss}, step=rl_step, run_index=seed)
        return (weights - 5 * gradient, *rest), None

    start = jax.vmap(env.reset, (0, None))(jax.random.split(key, ENVIRONMENTS), params)
    return jax.lax.scan(iteration, (jnp.zeros((4, 2)), *start), jnp.arange(iterations))[0][0]


jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), SEEDS), jnp.arange(SEEDS))
for run in runs:
    run.close()

with QueryClient() as client:
    for run in runs:
        print(f"\nReturn in {run.name}:")
        print(client.aggregate_rl_episodes(run.name, "episode_reward:last", RLStepRange(0, None), buckets_count=5))
