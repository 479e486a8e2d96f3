"""The script as a jitted JAX training. Run as a program, it trains on two devices, in each way of using them."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import metrana
from metrana.integrations.jax import log, log_rollout
from tests.conformance import script

SIZE, STEPS, ITERATIONS = 4, 3, 4


def step(slots, state, _):
    at = slots, *state
    ended = script.terminated(*at) | script.truncated(*at)
    observed, final = (jnp.stack(script.observation(slots, state[0], state[1] + later), -1) for later in (0, 1))
    row = {
        "rewards": script.reward(*at),
        "terminated": script.terminated(*at),
        "truncated": script.truncated(*at),
        "terms": {name: value + jnp.zeros(len(slots)) for name, value in script.terms(*at).items()},
        "series": {"info/energy": script.energy(*at)},
        "results": {"is_success": script.success(*at)},
        "traces": {"observation": observed, "action": state[1]},
        "finals": {"observation": final},
        "attributes": {"level": script.level(slots, state[0])},
    }
    return (state[0] + ended, jnp.where(ended, 0, state[1] + 1)), row


def train(runs, slots, run_index=None, first=0, **options):
    def iteration(state, rl_step):
        state, rollout = jax.lax.scan(partial(step, slots), state, length=STEPS)
        shared = {"run_index": run_index, "strict": True}
        log_rollout(runs, **rollout, rl_step=rl_step, time_axis=0, keep="all", **shared, **options)
        log(runs, {"slot": slots.mean()}, step=rl_step, **shared)
        return state, None

    return jax.lax.scan(iteration, (slots * 0, slots * 0), first + jnp.arange(ITERATIONS))[0]


def history(slot, first=0, iterations=ITERATIONS):
    env = script.Scripted(slot)
    for env.rl_step in np.repeat(first + np.arange(iterations), STEPS).tolist():
        if not env.history or env.history[-1].ended:
            env.reset()
        env.step(np.int32(env.steps))
    return env.history


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    slots, by_env = jnp.arange(SIZE), jax.P("env")
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("env", "model"))
    runs = {name: metrana.init(name, store=sys.argv[1]) for name in ("jit", "shard_map", "pmap", "seed-0", "seed-1")}
    jax.jit(partial(train, runs["jit"]))(jax.device_put(slots, jax.NamedSharding(mesh, by_env)))
    jax.jit(jax.shard_map(partial(train, runs["shard_map"]), mesh=mesh, in_specs=by_env, out_specs=by_env))(slots)
    jax.pmap(partial(train, runs["pmap"]))(slots.reshape(2, -1))
    jax.pmap(partial(train, [runs["seed-0"], runs["seed-1"]]))(jnp.stack([slots, slots]), jnp.arange(2))
    for run in runs.values():
        run.close()
