"""Four held-out tasks in JAX. Each function handles one environment, and the trainer maps it over all of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]


class Bugs(NamedTuple):
    """Switches for mistakes in the code. None of them is logged."""

    gradients_not_zeroed: float = 0
    value_loss_broadcasts: float = 0
    update_on_raw_observations: float = 0
    workers_not_synced: float = 0
    done_mask_inverted: float = 0
    noise_key_reused: float = 0
    greedy_collection: float = 0
    mask_left_out_of_update: float = 0
    mask_of_minus_infinity: float = 0
    first_action_for_all: float = 0
    actions_clipped_at_zero: float = 0
    components_swapped: float = 0
    integer_observations: float = 0
    heading_wraps_at_zero: float = 0
    lost_reading_is_9999: float = 0
    only_gains_count: float = 0
    last_distance_not_updated: float = 0
    fuel_not_refilled: float = 0
    mass_randomised_in_place: float = 0
    clock_not_reset: float = 0
    starts_off_narrow_roads: float = 0
    time_limit_in_seconds: float = 0


class Step(NamedTuple):
    state: Arrays
    terms: Arrays
    terminated: jax.Array
    success: jax.Array | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """`reset` is given the last episode's state, which is empty at first. `chance` holds five uniform numbers."""

    name: str
    settings: Mapping[str, float]
    reset: Callable[[Arrays, jax.Array, Arrays, Bugs], Arrays]
    sense: Callable[[Arrays, jax.Array, Bugs], list[jax.Array]]
    step: Callable[[Arrays, jax.Array, jax.Array, Arrays, Bugs], Step]
    actions: int
    horizon: int
    attributes: tuple[str, ...]
    continuous: bool = False
    allowed: Callable[[Arrays], jax.Array] | None = None


def _reset_lander(last: Arrays, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Arrays:
    nominal_mass = jnp.where(bugs.mass_randomised_in_place, last.get("mass", 1.0), 1.0)
    height, offset = settings["start_height"] * (0.8 + 0.4 * chance[0]), settings["start_offset"] * (2 * chance[2] - 1)
    return {
        "height": height,
        "last_distance": jnp.hypot(height, offset),
        "climb": -0.2 * chance[1],
        "offset": offset,
        "drift": 0.2 * chance[3] - 0.1,
        "fuel": jnp.where(bugs.fuel_not_refilled, last.get("fuel", 1.0), 1.0),
        "mass": nominal_mass * (0.92 + 0.2 * chance[4]),
    }


def _sense_lander(state: Arrays, chance: jax.Array, bugs: Bugs) -> list[jax.Array]:
    height = jnp.where(chance[0] < 0.005 * bugs.lost_reading_is_9999, 9999, state["height"])
    return [height, state["climb"], state["offset"], state["drift"], state["fuel"]]


def _step_lander(state: Arrays, action: jax.Array, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Step:
    thrust, tick = (action[0] + 1) * (state["fuel"] > 0), settings["control_period"]
    climb = state["climb"] + tick * (2 * thrust / state["mass"] - 2 - 0.4 * state["climb"])
    drift = state["drift"] + tick * (2 * action[1] - state["drift"])
    height, offset = state["height"] + tick * climb, state["offset"] + tick * drift
    down = height <= 0
    landed = down & (climb > -0.6) & (jnp.abs(offset) < 0.25)
    gain = state["last_distance"] - jnp.hypot(height, offset)
    terms = {
        "approach": 2 * jnp.where(bugs.only_gains_count, jnp.maximum(gain, 0), gain),
        "landing": 2.0 * landed,
        "impact": down * jnp.minimum(climb, 0),
        "fuel": -0.01 * thrust,
    }
    fuel = jnp.maximum(state["fuel"] - 0.01 * thrust, 0)
    moved = {"height": height, "climb": climb, "offset": offset, "drift": drift, "fuel": fuel}
    moved["last_distance"] = state["last_distance"] - gain * (1 - bugs.last_distance_not_updated)
    return Step(state | moved, terms, down, landed)


def _reset_car(last: Arrays, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Arrays:
    half_width = 0.6 + 0.9 * chance[0]
    return {
        "offset": (2 * chance[1] - 1) * jnp.where(bugs.starts_off_narrow_roads, 1.4, 0.5 * half_width),
        "heading": 0.4 * chance[2] - 0.2,
        "speed": 0.5 + 0.5 * chance[3],
        "bend": settings["mean_bend"] + settings["bend_range"] * (2 * chance[4] - 1),
        "half_width": half_width,
        "distance": jnp.zeros(()),
    }


def _sense_car(state: Arrays, chance: jax.Array, bugs: Bugs) -> list[jax.Array]:
    heading = jnp.where(bugs.heading_wraps_at_zero, state["heading"] % (2 * jnp.pi), state["heading"])
    return [state["offset"], heading, state["speed"], state["bend"], state["distance"]]


def _step_car(state: Arrays, action: jax.Array, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Step:
    speed = jnp.clip(state["speed"] + 0.1 * action[1], 0.3, 2)
    heading = state["heading"] + 0.1 * speed * (1.5 * action[0] - state["bend"]) + 0.1 * (chance[0] - 0.5)
    offset, advance = state["offset"] + 0.2 * speed * jnp.sin(heading), 0.1 * speed * jnp.cos(heading)
    distance, crashed = state["distance"] + advance, jnp.abs(offset) > state["half_width"]
    finished = (distance > 7) & ~crashed
    terms = {
        "progress": settings["progress_weight"] * advance,
        "finish": 2.0 * finished,
        "centring": -0.03 * jnp.abs(offset),
        "steering": -settings["steering_cost"] * action[0] ** 2,
        "time": -settings["time_cost"],
        "crash": -settings["crash_cost"] * crashed,
    }
    moved = {"offset": offset, "heading": heading, "speed": speed, "distance": distance}
    return Step(state | moved, terms, crashed | finished, finished)


_ORDERS, _SHELF = (0, 2, 4, 6, 8), 18


def _reset_shop(last: Arrays, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Arrays:
    return {
        "stock": jnp.floor(8 * chance[0]),
        "on_order": jnp.zeros(()),
        "demand": settings["mean_demand"] * (0.6 + 0.8 * chance[1]),
        "weekday": jnp.floor(7 * chance[2]),
    }


def _sense_shop(state: Arrays, chance: jax.Array, bugs: Bugs) -> list[jax.Array]:
    return [state[name] for name in ("stock", "on_order", "demand", "weekday")]


def _orders_that_fit(state: Arrays) -> jax.Array:
    return state["stock"] + state["on_order"] + jnp.array(_ORDERS) <= _SHELF


def _step_shop(state: Arrays, action: jax.Array, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Step:
    order = jnp.array(_ORDERS, float)[action]
    wanted = jnp.round(state["demand"] * jnp.where(state["weekday"] >= 5, 1.6, 0.8) * (0.6 + 0.8 * chance[0]))
    sold = jnp.minimum(wanted, state["stock"])
    left = state["stock"] - sold
    money = {"sales": 0.1 * sold, "purchases": -0.04 * order, "storage": -0.02 * left}
    moved = {"stock": left + state["on_order"], "on_order": order, "weekday": (state["weekday"] + 1) % 7}
    return Step(state | moved, {name: settings["reward_scale"] * sum_ for name, sum_ in money.items()}, sold < 0)


def _reset_catch(last: Arrays, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Arrays:
    ball, paddle = settings["court_width"] * (chance[:2] - 0.5)
    return {"ball": ball, "paddle": paddle, "height": jnp.full((), 20.0), "wind": 0.04 * (chance[2] - 0.5)}


def _sense_catch(state: Arrays, chance: jax.Array, bugs: Bugs) -> list[jax.Array]:
    return [state[name] for name in ("ball", "height", "paddle", "wind")]


def _step_catch(state: Arrays, action: jax.Array, chance: jax.Array, settings: Arrays, bugs: Bugs) -> Step:
    ball, paddle = state["ball"] + state["wind"], jnp.clip(state["paddle"] + 0.15 * (action - 1), -1.5, 1.5)
    fallen = state["height"] <= 1
    caught = fallen & (jnp.abs(ball - paddle) < 0.25)
    moved = {"ball": ball, "paddle": paddle, "height": state["height"] - 1}
    return Step(state | moved, {"catch": 2.0 * caught - fallen}, fallen, caught)


LANDER = Task(
    "lander",
    {"start_height": 1.2, "start_offset": 0.6, "control_period": 0.1},
    *(_reset_lander, _sense_lander, _step_lander),
    actions=2,
    horizon=64,
    attributes=("mass",),
    continuous=True,
)
CAR = Task(
    "lane keeping",
    {
        "mean_bend": 0,
        "bend_range": 0.8,
        "progress_weight": 1,
        "steering_cost": 0.01,
        "time_cost": 0.01,
        "crash_cost": 1,
    },
    *(_reset_car, _sense_car, _step_car),
    actions=2,
    horizon=70,
    attributes=("bend", "half_width"),
    continuous=True,
)
SHOP = Task(
    "inventory",
    {"mean_demand": 3.5, "reward_scale": 1},
    *(_reset_shop, _sense_shop, _step_shop),
    actions=len(_ORDERS),
    horizon=42,
    attributes=("demand",),
    allowed=_orders_that_fit,
)
CATCH = Task(
    "catch", {"court_width": 2}, _reset_catch, _sense_catch, _step_catch, actions=3, horizon=100, attributes=("wind",)
)
