"""The held-out trainings of the JAX PPO. A fault's causes are the checks whose definitions fit its direct trace."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.diagnosis.case import Case
from benchmarks.diagnosis.unseen.jax_ppo import Learner
from benchmarks.diagnosis.unseen.jax_tasks import CAR, CATCH, LANDER, SHOP, Task
from benchmarks.diagnosis.unseen.jax_training import ITERATIONS, Checkpoints, Training, newest


def _annealed_over(iterations: int) -> Callable[[int], dict[str, float]]:
    return lambda iteration: {"learning_rate": 3e-3 * (1 - iteration / iterations)}


def _last_by_name(checkpoints: Checkpoints, untrained: Learner) -> Learner:
    return checkpoints[max(checkpoints, key=str)]


def _without_spread(checkpoints: Checkpoints, untrained: Learner) -> Learner:
    saved = newest(checkpoints, untrained)
    return saved._replace(weights=saved.weights | {"log_std": untrained.weights["log_std"]})


def _without_optimiser(checkpoints: Checkpoints, untrained: Learner) -> Learner:
    return newest(checkpoints, untrained)._replace(optimiser=untrained.optimiser)


def _healthy(task: Task, name: str, seeds: int = 2, **training: Any) -> Case:
    first = zlib.crc32(f"{name} {task.name}".encode()) % 10_000
    return Case("JAX PPO", task.name, name, Training(task, **training), range(first, first + seeds))


_HEALTHY = [
    *(_healthy(task, "healthy", 3) for task in (LANDER, CAR, SHOP, CATCH)),
    *(_healthy(task, "annealed", schedule=_annealed_over(ITERATIONS)) for task in (LANDER, SHOP)),
    *(_healthy(task, "no entropy bonus", config={"ent_coef": 0}) for task in (CAR, CATCH)),
    *(_healthy(task, "resumed", load=newest) for task in (LANDER, CAR, CATCH)),
    _healthy(SHOP, "resumed with a new optimiser", load=_without_optimiser),
    _healthy(LANDER, "resumed to fine-tune", load=newest, resumed_config={"learning_rate": 5e-4, "ent_coef": 0}),
    _healthy(LANDER, "starts further out in stages", schedule=lambda at: {"start_offset": 0.3 + 0.6 * (at // 30)}),
    _healthy(CAR, "bends tighten", schedule=lambda at: {"bend_range": 0.2 + 1.1 * at / ITERATIONS}),
    _healthy(CATCH, "court widens in stages", schedule=lambda at: {"court_width": 0.8 + 0.8 * (at // 30)}),
    _healthy(SHOP, "low season begins", schedule=lambda at: {"mean_demand": 4.5 if at < 55 else 2.5}),
    _healthy(
        CAR,
        "forgets left bends",
        config={"bend_range": 0.3},
        schedule=lambda at: {"mean_bend": -0.6 if 35 <= at < 65 else 0.6},
    ),
]


def _fault(
    task: Task, name: str, causes: Sequence[str], would_show: str = "", twin: str = "healthy", **changes: Any
) -> Case:
    """The twin's training and first two seeds, with the changes."""
    (healthy,) = (case for case in _HEALTHY if (case.task, case.name) == (task.name, twin))
    training = replace(healthy.train, **changes)
    return Case(healthy.trainer, task.name, name, training, healthy.seeds[:2], twin, causes, would_show)


def _components(*places: int) -> list[str]:
    return [f"observation:observation[{place}]" for place in places]


_UPDATES, _VALUES = ["unstable_updates"], ["value_function"]
_LEARNER = [
    _fault(CAR, "gradients never zeroed", _UPDATES, bugs=["gradients_not_zeroed"]),
    _fault(LANDER, "learning rate anneals past zero", _UPDATES, twin="annealed", schedule=_annealed_over(60)),
    _fault(LANDER, "value loss broadcasts", _VALUES, bugs=["value_loss_broadcasts"]),
    _fault(CATCH, "update skips the normaliser", _UPDATES, bugs=["update_on_raw_observations"]),
    _fault(LANDER, "workers never get new weights", _UPDATES, bugs=["workers_not_synced"]),
    _fault(SHOP, "done mask inverted", _VALUES, "values beside discounted returns", bugs=["done_mask_inverted"]),
    _fault(SHOP, "action mask left out of the update", _UPDATES, bugs=["mask_left_out_of_update"]),
    _fault(SHOP, "action mask of minus infinity", ["non_finite"], bugs=["mask_of_minus_infinity"]),
]

_ACTIONS = [
    _fault(
        LANDER,
        "noise key never split",
        ["policy_collapse", "weak_slice"],
        "the correlation of the exploration noise from step to step",
        bugs=["noise_key_reused"],
    ),
    _fault(CATCH, "collects greedily", ["policy_collapse"], bugs=["greedy_collection"]),
    _fault(
        CATCH,
        "all environments get the first one's action",
        [],
        "the actions that the environments received, beside those that the policy chose",
        bugs=["first_action_for_all"],
    ),
    _fault(
        CAR,
        "actions clipped to 0 and 1",
        ["action_saturation", "weak_slice:bend"],
        bugs=["actions_clipped_at_zero"],
    ),
]

_SENSORS = [
    _fault(LANDER, "two components change places", _components(1, 2), late_bugs=["components_swapped"]),
    _fault(CAR, "observations cast to integers", _components(0, 1, 2, 3), bugs=["integer_observations"]),
    _fault(CAR, "heading begins to wrap at zero", _components(1), late_bugs=["heading_wraps_at_zero"]),
    _fault(LANDER, "lost readings arrive as 9999", _components(0), late_bugs=["lost_reading_is_9999"]),
]

_REWARDS = [
    _fault(LANDER, "approach paid and retreat free", ["reward_hacking:approach"], bugs=["only_gains_count"]),
    _fault(
        CAR,
        "crashing is cheaper than driving on",
        ["reward_hacking", "no_signal"],
        config={"time_cost": 0.2, "crash_cost": 0},
    ),
    _fault(SHOP, "reward in cents", [*_VALUES, *_UPDATES], config={"reward_scale": 1000}),
    _fault(LANDER, "last distance never updated", ["reward_hacking:approach"], bugs=["last_distance_not_updated"]),
]

_RESETS = [
    _fault(LANDER, "reset leaves the tank empty", _components(4), bugs=["fuel_not_refilled"]),
    _fault(
        LANDER, "mass randomisation compounds", ["task_change", "weak_slice:mass"], bugs=["mass_randomised_in_place"]
    ),
    _fault(LANDER, "reset leaves the clock running", ["time_limit", "no_signal"], bugs=["clock_not_reset"]),
    _fault(CAR, "time limit given in seconds", ["no_signal", "time_limit"], bugs=["time_limit_in_seconds"]),
    _fault(CAR, "starts ignore the road's width", ["weak_slice"], bugs=["starts_off_narrow_roads"]),
]

_RESUMES = [
    _fault(CATCH, "checkpoints sorted as text", ["resume"], twin="resumed", load=_last_by_name),
    _fault(LANDER, "policy's spread not restored", ["resume"], twin="resumed", load=_without_spread),
    _fault(
        LANDER, "resumed at another control rate", ["resume"], twin="resumed", resumed_config={"control_period": 0.02}
    ),
]

CASES = [*_HEALTHY, *_LEARNER, *_ACTIONS, *_SENSORS, *_REWARDS, *_RESETS, *_RESUMES]
