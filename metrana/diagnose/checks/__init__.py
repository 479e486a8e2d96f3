"""The built-in checks. Each is a function from `RunData` to findings, and its findings bear its name."""

from metrana.diagnose.checks.action_saturation import action_saturation
from metrana.diagnose.checks.change import change
from metrana.diagnose.checks.no_signal import no_signal
from metrana.diagnose.checks.non_finite import non_finite
from metrana.diagnose.checks.observation import observation
from metrana.diagnose.checks.odd_run import odd_run
from metrana.diagnose.checks.policy_collapse import policy_collapse
from metrana.diagnose.checks.resume import resume
from metrana.diagnose.checks.reward_hacking import reward_hacking
from metrana.diagnose.checks.task_change import task_change
from metrana.diagnose.checks.time_limit import time_limit
from metrana.diagnose.checks.unstable_updates import unstable_updates
from metrana.diagnose.checks.value_function import value_function
from metrana.diagnose.checks.weak_slice import weak_slice
from metrana.diagnose.finding import Check

# From causes to effects: of two findings that begin together, that of the earlier check is taken for the cause.
CHECKS: tuple[Check, ...] = (
    resume,
    task_change,
    observation,
    reward_hacking,
    time_limit,
    unstable_updates,
    non_finite,
    action_saturation,
    policy_collapse,
    no_signal,
    value_function,
    weak_slice,
    odd_run,
    change,
)
