"""Telling the environments that a script trains on from those that it evaluates on, by who steps them."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from .hooks import callers, is_in
from .learner import learner

# These record an environment themselves, or step it for a vector or a trainer that is recorded, or only check it.
_OWNERS = (
    *("metrana.", "gymnasium.utils.env_checker.", "rsl_rl.", "ray.rllib.", "torchrl.", "pettingzoo."),
    *(f"stable_baselines3.common.{name}." for name in ("base_class", "on_policy_algorithm", "off_policy_algorithm")),
    *("stable_baselines3.common.vec_env.subproc_vec_env.", "stable_baselines3.common.env_checker."),
)
_VECTORS = ("gymnasium.vector.", "gymnasium.experimental.vector.")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_EVALUATION_WORD = re.compile(r"eval(?:s|uat.*)?|test(?:s|ing)?|val|valid(?:ate|ation)?|demo|enjoy")
_TRAINING_WORD = re.compile(r"train.*|learn")
_FRAMES_SEARCHED = 12  # for an environment's variable. More would reach the script through deeper libraries.
# Fewer steps than this with no update may have been a quick trial. More would take a short training for one.
_TRIAL_STEPS = 1000
_STEPS_AFTER_TRIAL = 5000  # in a row, which make an environment the training one. Fewer could be one evaluation.


@dataclass(eq=False)
class Member:
    """What is known of one environment or vector."""

    is_vector: bool
    is_gone: bool = False  # closed, or collected
    has_trained: bool = False
    is_evaluation: bool = False
    is_reset: bool = True  # since its last step
    function: str | None = None  # the one whose name says that it evaluates
    by_variable: bool | None = None  # whether the variable that holds it says so, if it says either


def is_owned(is_vector: bool) -> bool:
    """Whether the present call on an environment comes from something that records it, or has no episodes to give."""
    for frame in callers():
        if is_in(frame, _OWNERS) or (not is_vector and is_in(frame, _VECTORS)):
            return True
        if _says_evaluation(frame.f_code.co_name) is not None or is_in(frame, ("stable_baselines3.common.callbacks.",)):
            break
    return False


def is_surplus() -> bool:
    """Whether SB3's `evaluate_policy` ignores this episode, as it steps an environment that has done its share.

    Only the short ones of those end before it returns, so they would skew the mean.
    """
    slot = None
    for frame in callers():
        if is_in(frame, ("stable_baselines3.common.vec_env.dummy_vec_env.",)):
            slot = frame.f_locals.get("env_idx")
        elif slot is not None and is_in(frame, ("stable_baselines3.common.evaluation.",)):
            return bool(frame.f_locals["episode_counts"][slot] >= frame.f_locals["episode_count_targets"][slot])
    return False


def says_evaluation(name: str) -> bool:
    return bool(_says_evaluation(name))


@functools.lru_cache(4096)
def _says_evaluation(name: str) -> bool | None:
    """None if it speaks neither of evaluation nor of training."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if any(map(_TRAINING_WORD.fullmatch, words)):
        return False
    return any(map(_EVALUATION_WORD.fullmatch, words)) or None


def variable_says_evaluation(env: object) -> bool | None:
    """By the callers' variables that hold it, such as `eval_env` or `train_envs`. They must all agree."""
    for frame in itertools.islice(callers(), _FRAMES_SEARCHED):
        variables = list(frame.f_locals.items())
        if frame.f_locals is not frame.f_globals and not is_in(frame, ("gymnasium.",)):
            variables += list(getattr(frame.f_locals.get("self"), "__dict__", {}).items())
            variables += [(name, frame.f_globals.get(name)) for name in frame.f_code.co_names]
        names = [name for name, value in variables if value is env and isinstance(name, str)]
        for name, value in variables:
            is_named_list = type(value) in (list, tuple) and _says_evaluation(str(name)) is not None
            if is_named_list and any(one is env for one in value):
                return _says_evaluation(name)
        if len(said := set(map(_says_evaluation, names))) == 1 and None not in said:
            return said.pop()
    return None


def _script_frames() -> Iterator[FrameType]:
    return (frame for frame in callers() if not is_in(frame, ("gymnasium.",)) and frame.f_code.co_name != "step")


def script_line() -> tuple[str, int] | None:
    """The file and the line from which the script calls its environment."""
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in _script_frames()), None)


class Roles:
    """The first environment to be stepped is for training, and so are those that the same code steps.

    Names count before that, and updates count before names: a script trains on what it samples between them.
    """

    def __init__(self) -> None:
        self.has_trainer = False  # which leaves only evaluation to the script
        self._training: list[Member] = []
        self._stacks: set[tuple[tuple[str, int], ...]] = set()
        self._misleading: set[str | None] = set()  # functions' names
        self._training_steps = 0
        self._is_proven = False  # an update has followed a training step
        self._latest: Member | None = None  # to have been stepped
        self._steps_in_a_row = self._updates_in_a_row = 0

    def is_named_evaluation(self, member: Member) -> bool:
        member.function = self._evaluating_function()
        return bool(member.function or member.by_variable)

    def assign(self, member: Member) -> None:
        """Call at the first step after a reset."""
        has_only_evaluated = member.is_evaluation and not member.has_trained and not member.function
        member.is_evaluation = self.is_named_evaluation(member) or self.has_trainer or has_only_evaluated
        if member.is_evaluation:
            return
        stack = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _script_frames())
        self._training = [one for one in self._training if not one.is_gone]
        takes_over = not self._training or (member.is_vector and not any(one.is_vector for one in self._training))
        is_same_line = any(stack[:1] == known[:1] for known in self._stacks)
        is_successor = (takes_over and self._may_be_a_trial) or (is_same_line and not self._training)
        is_known = member.has_trained or member.by_variable is False or stack in self._stacks
        if is_known or is_successor or not self._stacks:
            self._add(member, stack)
        else:
            member.is_evaluation = True

    def count(self, member: Member, steps: int) -> bool:
        """Call at each step. True if its role no longer holds."""
        has_updated, learner.in_thread.has_updated = learner.in_thread.has_updated, False
        was_reset, member.is_reset = member.is_reset, False
        latest, self._latest = self._latest, member
        if has_updated and latest is not None and not latest.is_evaluation:
            self._is_proven = True
        if not member.is_evaluation:
            self._training_steps += steps
            return False
        if member.is_vector and member.function and not was_reset and not self._evaluating_function():
            return True  # lent to an evaluation that has ended
        if latest is not member:
            self._steps_in_a_row = self._updates_in_a_row = 0
            return False
        is_named = bool(member.function or member.by_variable)
        self._steps_in_a_row += steps
        # A learner with a data set also updates between evaluations, but resets for each.
        self._updates_in_a_row += has_updated and not (is_named and was_reset)
        has_outgrown = self._may_be_a_trial and not is_named and self._steps_in_a_row > _STEPS_AFTER_TRIAL
        if self.has_trainer or not (has_outgrown or self._updates_in_a_row > self._is_proven):
            return False
        self._misleading.add(member.function)
        member.has_trained, member.by_variable = True, None
        return True

    def end_trial(self) -> None:
        """However short the training was, it was the real one."""
        self._is_proven = True

    @property
    def _may_be_a_trial(self) -> bool:
        return not self._is_proven and self._training_steps < _TRIAL_STEPS

    def _add(self, member: Member, stack: tuple[tuple[str, int], ...]) -> None:
        member.has_trained = True
        self._stacks.add(stack)
        if member not in self._training:
            self._training.append(member)

    def _evaluating_function(self) -> str | None:
        for frame in callers():
            name = frame.f_code.co_name
            if name not in self._misleading and (says := _says_evaluation(name)) is not None:
                return name if says else None
        return None
