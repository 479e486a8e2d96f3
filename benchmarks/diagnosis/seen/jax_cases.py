"""The healthy and the faulty trainings of the JAX PPO."""

import zlib
from collections.abc import Sequence
from typing import Any

from benchmarks.diagnosis.case import Case, Trial
from benchmarks.diagnosis.seen.jax_tasks import GRID, PENDULUM, POLE, REACH, Task
from benchmarks.diagnosis.seen.jax_training import Resume, Training

_TRAINER = "JAX PPO"
_VALUES, _UPDATES, _COLLAPSE = ["value_function"], ["unstable_updates"], ["policy_collapse"]
_TRANSITIONS = "a comparison of the learner's batch with the steps that the environments took"
_WORKING_RUN = "a comparison with the config of a run that works"


def _seeds(task: Task, name: str, count: int) -> range:
    """Each case has seeds of its own, or else a resume would repeat most of the plain run."""
    first = zlib.crc32(f"{task.name} {name}".encode()) % 1000 * 10
    return range(first, first + count)


def _healthy(task: Task, name: str, count: int = 4, **training: Any) -> Case:
    return Case(_TRAINER, task.name, name, Training(task, **training), _seeds(task, name, count))


def _faulty(
    tasks: list[Task], name: str, causes: Sequence[str], twin: str = "healthy", would_show: str = "", **training: Any
) -> list[Case]:
    """`{sensor}` in a cause is the component that sensor faults strike. The seeds are the first of the twin's."""
    return [
        Case(
            _TRAINER,
            task.name,
            name,
            Training(task, **training),
            _seeds(task, twin, 2),
            twin,
            [cause.format(sensor=f"observation[{task.sensor}]") for cause in causes],
            would_show,
        )
        for task in tasks
    ]


def _annealed(progress: float) -> dict[str, float]:
    return {"learning_rate": 1 - progress}


def _stages(progress: float) -> dict[str, float]:
    return {"difficulty": (0.6, 1, 1.6, 2.2)[int(4 * progress)]}


def _ramp(progress: float) -> dict[str, float]:
    return {"difficulty": 0.5 + 2.5 * progress}


_HEALTHY = [
    *(_healthy(task, "healthy", 5) for task in (POLE, REACH, GRID, PENDULUM)),
    *(_healthy(task, "annealed learning rate", 3, schedule=_annealed) for task in (POLE, REACH, PENDULUM)),
    *(_healthy(task, "no entropy bonus", config={"entropy_coef": 0, "learning_rate": 4e-3}) for task in (REACH, GRID)),
    *(_healthy(task, "curriculum in stages", schedule=_stages) for task in (POLE, REACH, GRID)),
    *(_healthy(task, "gradual curriculum", schedule=_ramp) for task in (POLE, REACH)),
    *(_healthy(task, "resumed", 3, resume=Resume()) for task in (POLE, PENDULUM)),
    *(_healthy(task, "rewound", 3, resume=Resume(lost_steps=7)) for task in (REACH, GRID)),
    _healthy(POLE, "resumed at a lower learning rate", 3, resume=Resume(config={"learning_rate": 5e-4})),
    *(_healthy(task, "slow", 3, config={"learning_rate": 2.5e-4}) for task in (POLE, REACH, PENDULUM)),
    _healthy(
        REACH,
        "forgets the old robot",
        5,
        config={"new_robot_share": 0.95},
        schedule=lambda progress: {"new_robot_share": float(progress >= 0.4)},
    ),
]

# The eleven operators of RLMutation (Tambon et al., 2023), from their published descriptions.
_RLMUTATION = [
    *_faulty([REACH], "reward noise", [], would_show="the reward before the noise", bugs={"reward_noise": 1}),
    *_faulty([REACH], "mangled transitions", _VALUES, would_show=_TRANSITIONS, bugs={"mangled_transitions": 1}),
    *_faulty([PENDULUM], "random transitions", _VALUES, would_show=_TRANSITIONS, bugs={"random_transitions": 1}),
    *_faulty(
        [POLE], "repeated observation", ["observation"], would_show=_TRANSITIONS, bugs={"repeated_observation": 1}
    ),
    *_faulty([POLE, PENDULUM], "no discount", _VALUES, config={"gamma": 1}),
    *_faulty([POLE], "no terminal state", _VALUES, would_show=_TRANSITIONS, bugs={"no_terminal_state": 1}),
    *_faulty([POLE, PENDULUM], "returns not reversed", _VALUES, bugs={"returns_not_reversed": 1}),
    *_faulty([POLE, REACH], "observation not updated", ["observation"], bugs={"observation_not_updated": 1}),
    *_faulty([POLE, GRID], "loss of the wrong sign", _COLLAPSE, bugs={"loss_sign": 1}),
    *_faulty([PENDULUM], "sigmoid activation", [], would_show=_WORKING_RUN, config={"sigmoid_activation": 1}),
    *_faulty([POLE], "SGD at the rate of Adam", _UPDATES, would_show=_WORKING_RUN, config={"sgd": 1}),
]

_LEARNER = [
    *_faulty([POLE, PENDULUM], "learning rate 100 times too high", _UPDATES, config={"learning_rate": 0.2}),
    *_faulty(
        [POLE, PENDULUM],
        "learning rate decays upwards",
        _UPDATES,
        schedule=lambda progress: {"learning_rate": 1000**progress},
    ),
    *_faulty([PENDULUM], "clip range in percent", _UPDATES, config={"clip_range": 20, "epochs": 10}),
    *_faulty([PENDULUM], "log-probability of the clipped action", _UPDATES, bugs={"log_prob_of_clipped_action": 1}),
    *_faulty([GRID, PENDULUM], "entropy penalised", _COLLAPSE, config={"entropy_coef": 0.5}, bugs={"entropy_sign": 1}),
    *_faulty([PENDULUM], "no initial exploration", _COLLAPSE, config={"initial_log_std": -6}),
    *_faulty([REACH, PENDULUM], "entropy bonus too large", ["action_saturation"], config={"entropy_coef": 0.5}),
    *_faulty([PENDULUM], "actions scaled twice", ["action_saturation"], config={"action_scale": 30}),
    *_faulty([PENDULUM], "critic left out of the optimiser", _VALUES, bugs={"critic_not_trained": 1}),
    *_faulty([POLE, PENDULUM], "discount above 1", _VALUES, config={"gamma": 1.2}),
]

_SENSOR = ["observation:{sensor}"]
_ENVIRONMENT = [
    *_faulty([REACH, PENDULUM], "sensor sticks", _SENSOR, late_bugs={"stuck_sensor": 1}),
    *_faulty([REACH], "sensor never connected", _SENSOR, bugs={"stuck_sensor": 1}),
    *_faulty([REACH, PENDULUM], "some sensors change units", _SENSOR, late_bugs={"sensor_in_other_units": 1}),
    *_faulty([POLE, REACH], "some sensors gain an offset", _SENSOR, late_bugs={"sensor_offset": 2}),
    *_faulty([POLE, REACH], "sensor divides by zero", ["non_finite"], late_bugs={"sensor_divides_by_zero": 1}),
    *_faulty([REACH], "root of a negative effort", ["non_finite"], late_bugs={"root_of_negative_effort": 1}),
    *_faulty([REACH], "proximity outweighs the goal", ["reward_hacking:proximity"], config={"proximity_weight": 0.4}),
    *_faulty([REACH, GRID], "time penalty of the wrong sign", ["reward_hacking:time"], config={"step_reward": 0.1}),
    *_faulty([GRID], "goal out of reach", ["no_signal"], config={"difficulty": 3}),
    *_faulty(
        [REACH], "motor reversed for heavy loads", ["weak_slice:load"], bugs={"motor_reversed_for_heavy_loads": 1}
    ),
    *_faulty([POLE], "wind stronger than the motor", ["weak_slice:wind"], config={"difficulty": 8}),
    *_faulty([POLE, PENDULUM], "time limit terminates", ["time_limit"], bugs={"time_limit_terminates": 1}),
    *_faulty(
        [POLE, REACH],
        "curriculum jumps to its end",
        ["task_change"],
        schedule=lambda progress: {"difficulty": 1 if progress < 0.6 else 8},
    ),
]

_LATE = (76, 84)
_RESUMES = [
    *_faulty(
        [POLE, PENDULUM], "normaliser not saved", ["resume"], "resumed", resume=Resume(0, ("normaliser",)), onsets=_LATE
    ),
    *_faulty(
        [POLE, PENDULUM], "weights not loaded", ["resume"], "resumed", resume=Resume(0, ("weights",)), onsets=_LATE
    ),
    *_faulty(
        [REACH],
        "resumed with a mistyped learning rate",
        ["resume", "unstable_updates:learning_rate"],
        "rewound",
        resume=Resume(7, config={"learning_rate": 0.2}),
    ),
    *_faulty(
        [REACH],
        "resumed with another action scale",
        ["resume"],
        "rewound",
        resume=Resume(7, config={"action_scale": 0.05}),
    ),
]


def _one_seed_on_old_code(trial: Trial) -> list[float]:
    return Training(PENDULUM, bugs={"returns_not_reversed": trial.seed == 0})(trial)


_ODD_SEEDS = [
    Case(
        _TRAINER,
        PENDULUM.name,
        "one seed runs old code",
        _one_seed_on_old_code,
        [0],
        "healthy",
        ["odd_run", *_VALUES],
        peers=range(1, 5),
    ),
    # With no curriculum, some seeds stumble on the goal in time and the others never do.
    Case(
        _TRAINER,
        GRID.name,
        "curriculum switched off",
        Training(GRID, {"difficulty": 2.2}),
        range(6),
        "curriculum in stages",
        ["odd_run", "no_signal"],
    ),
]

CASES = [*_HEALTHY, *_RLMUTATION, *_LEARNER, *_ENVIRONMENT, *_RESUMES, *_ODD_SEEDS]
