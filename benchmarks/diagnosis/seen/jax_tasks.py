"""Four small tasks in JAX, each stepping all its environments at once, and the settings of a training on them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]


class Config(NamedTuple):
    """What a user would log as the run's config. The values are traced, so that one compilation serves them all."""

    learning_rate: float = 2e-3
    gamma: float = 0.97
    clip_range: float = 0.2
    epochs: float = 3
    entropy_coef: float = 0.003
    initial_log_std: float = -0.5
    sigmoid_activation: float = 0
    sgd: float = 0
    action_scale: float = 1
    difficulty: float = 1  # scales the wind, the goal's distance or the grid
    proximity_weight: float = 0.01
    step_reward: float = -0.005
    new_robot_share: float = 0


class Bugs(NamedTuple):
    """Switches for mistakes in the code. None of them is logged."""

    reward_noise: float = 0
    mangled_transitions: float = 0
    random_transitions: float = 0
    repeated_observation: float = 0
    no_terminal_state: float = 0
    returns_not_reversed: float = 0
    observation_not_updated: float = 0
    loss_sign: float = 0
    entropy_sign: float = 0
    critic_not_trained: float = 0
    log_prob_of_clipped_action: float = 0
    time_limit_terminates: float = 0
    stuck_sensor: float = 0
    sensor_in_other_units: float = 0
    sensor_offset: float = 0
    sensor_divides_by_zero: float = 0
    root_of_negative_effort: float = 0
    motor_reversed_for_heavy_loads: float = 0


class Outcome(NamedTuple):
    state: Arrays
    terms: Arrays
    terminated: jax.Array
    success: jax.Array | None = None  # counts only if the episode ends at this step


class Task(NamedTuple):
    """`reset` is given uniform numbers, `[5, environments]`. `step` is given continuous actions clipped to -1 and 1."""

    name: str
    reset: Callable[[jax.Array, Config], Arrays]
    observe: Callable[[Arrays], list[jax.Array]]
    step: Callable[[Arrays, jax.Array, Config, Bugs], Outcome]
    actions: int
    continuous: bool
    horizon: int
    sensor: int  # the component that sensor faults strike
    attributes: tuple[str, ...] = ()
    judged_by_success: bool = False  # or else by the return


def _reset_pole(uniform: jax.Array, config: Config) -> Arrays:
    state = dict(zip(("x", "speed", "angle", "spin"), 0.1 * uniform[:4] - 0.05, strict=True))
    return {**state, "wind": 2 * config.difficulty * uniform[4]}


def _step_pole(state: Arrays, action: jax.Array, config: Config, bugs: Bugs) -> Outcome:
    sin, cos = jnp.sin(state["angle"]), jnp.cos(state["angle"])
    push = (20 * action - 10 + state["wind"] + 0.05 * state["spin"] ** 2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - cos**2 / 11))
    rates = {"x": state["speed"], "speed": push - turn * cos / 22, "angle": state["spin"], "spin": turn}
    state = state | {name: state[name] + 0.02 * rate for name, rate in rates.items()}
    fell = (jnp.abs(state["x"]) > 2.4) | (jnp.abs(state["angle"]) > 0.21)
    return Outcome(state, {"alive": jnp.ones_like(sin)}, fell, ~fell)


def _reset_reach(uniform: jax.Array, config: Config) -> Arrays:
    distance, bearing = config.difficulty * (0.4 + 0.6 * uniform[0]), 2 * jnp.pi * uniform[1]
    return {
        "x": distance * jnp.cos(bearing),
        "y": distance * jnp.sin(bearing),
        "speed_x": 0 * distance,
        "speed_y": 0 * distance,
        "distance": distance,
        "load": 1 + uniform[2],
        "robot": (uniform[3] < config.new_robot_share).astype(float),
    }


def _step_reach(state: Arrays, action: jax.Array, config: Config, bugs: Bugs) -> Outcome:
    # The new robot's motors are turned against the old one's, and the policy is not told which robot it drives.
    force = (action[:, 0] + 1j * action[:, 1]) * jnp.exp(1.2j * state["robot"]) / state["load"]
    force *= jnp.where(bugs.motor_reversed_for_heavy_loads * (state["load"] > 1.8), -1, 1)
    speed = 0.8 * (state["speed_x"] + 1j * state["speed_y"]) + 0.3 * force
    before = state["x"] + 1j * state["y"]
    place = before + 0.1 * speed
    arrived = jnp.abs(place) < 0.1
    effort = (action**2).sum(axis=1)
    terms = {
        "progress": jnp.abs(before) - jnp.abs(place),
        "proximity": config.proximity_weight * jnp.exp(-2 * jnp.abs(place)),
        "goal": 2.0 * arrived,
        "time": jnp.full_like(effort, config.step_reward),
        "effort": -0.005 * jnp.sqrt(effort - 0.05 * bugs.root_of_negative_effort),
    }
    moved = {"x": place.real, "y": place.imag, "speed_x": speed.real, "speed_y": speed.imag}
    return Outcome(state | moved, terms, arrived, arrived)


def _reset_grid(uniform: jax.Array, config: Config) -> Arrays:
    size = jnp.full_like(uniform[0], jnp.round(5 * config.difficulty))
    return {"x": jnp.floor(2 * uniform[0]), "y": jnp.floor(2 * uniform[1]), "size": size}


def _step_grid(state: Arrays, action: jax.Array, config: Config, bugs: Bugs) -> Outcome:
    x = jnp.clip(state["x"] + (action == 0) - (action == 1), 0, state["size"])
    y = jnp.clip(state["y"] + (action == 2) - (action == 3), 0, state["size"])
    arrived = (x == state["size"]) & (y == state["size"] - 1)
    terms = {"goal": 1.0 * arrived, "time": jnp.full_like(x, config.step_reward)}
    return Outcome(state | {"x": x, "y": y}, terms, arrived, arrived)


def _reset_pendulum(uniform: jax.Array, config: Config) -> Arrays:
    return {"angle": jnp.pi * (2 * uniform[0] - 1), "spin": 2 * uniform[1] - 1}


def _step_pendulum(state: Arrays, action: jax.Array, config: Config, bugs: Bugs) -> Outcome:
    spin = jnp.clip(state["spin"] + 0.75 * jnp.sin(state["angle"]) + 0.6 * action[:, 0], -8, 8)
    angle = (state["angle"] + 0.05 * spin + jnp.pi) % (2 * jnp.pi) - jnp.pi
    terms = {"upright": -0.1 * angle**2, "spin": -0.01 * spin**2, "effort": -0.001 * action[:, 0] ** 2}
    return Outcome({"angle": angle, "spin": spin}, terms, jnp.zeros_like(angle, bool))


def _reading(*names: str) -> Callable[[Arrays], list[jax.Array]]:
    return lambda state: [state[name] for name in names]


POLE = Task(
    "cart-pole",
    _reset_pole,
    _reading("x", "speed", "angle", "spin"),
    _step_pole,
    actions=2,
    continuous=False,
    horizon=120,
    sensor=3,
    attributes=("wind",),
)
REACH = Task(
    "reach",
    _reset_reach,
    _reading("x", "y", "speed_x", "speed_y"),
    _step_reach,
    actions=2,
    continuous=True,
    horizon=40,
    sensor=1,
    attributes=("distance", "load", "robot"),
    judged_by_success=True,
)
GRID = Task(
    "grid",
    _reset_grid,
    _reading("x", "y"),
    _step_grid,
    actions=4,
    continuous=False,
    horizon=30,
    sensor=0,
    attributes=("size",),
    judged_by_success=True,
)
PENDULUM = Task(
    "pendulum",
    _reset_pendulum,
    lambda state: [jnp.cos(state["angle"]), jnp.sin(state["angle"]), state["spin"]],
    _step_pendulum,
    actions=1,
    continuous=True,
    horizon=80,
    sensor=2,
)
