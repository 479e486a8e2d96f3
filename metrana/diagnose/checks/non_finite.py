"""A NaN or an infinity: the first, and the way it spread."""

from collections.abc import Iterator

from metrana.diagnose.finding import Finding
from metrana.diagnose.run_data import NonFinite, RunData
from metrana.explain import wording

# The network is lost once these stay NaN. Other series are often NaN by design, as a mean of no episodes is.
_VITAL_ROLES = {"kl", "entropy", "action_std", "value", "value_loss", "policy_loss", "gradient_norm", "reference_kl"}
_VITAL_DATA = ("reward", "episode_reward", "observation", "action")
_MOST_NAMED = 4


def non_finite(run: RunData) -> Iterator[Finding]:
    vital = [one for one in run.non_finite if _is_vital(one)]
    # What is NaN long before anything vital is, and does no harm in between, is not where the trouble began.
    chain = [one for one in run.non_finite if not vital or one.rl_step >= vital[0].rl_step - 1]
    chain = sorted(chain, key=lambda one: (one.rl_step, one.example is None and not _is_vital(one)))
    if not chain:
        return
    first, later = chain[0], [one for one in chain[1:] if _is_vital(one)] or chain[1:]
    kind = "NaN" if first.is_nan else "infinite"
    evidence = f"{first.name} was first {kind} in {run.axis} {first.rl_step}."
    if spread := [f"{one.name} ({run.axis} {one.rl_step})" for one in later[:_MOST_NAMED]]:
        evidence += f" Next came {wording.listed(spread + ['others'] * (len(later) > _MOST_NAMED))}."
    harm = run.outcome.harm((first.rl_step, first.rl_step), run.outcome.slack)
    has_fallen = bool(harm and harm.is_grave and harm.kind == "fall")
    if first.example:
        advice = "Look at that episode's last steps for a division by zero or a simulation that blew up."
    else:
        advice = "Look in the loss for a logarithm, a root or a division of zero, such as by a standard deviation."
    if not (vital or has_fallen):
        advice = "No reward, observation, action or loss has stayed so. If this is by design, there is nothing to do."
    yield Finding(
        is_fault=bool(vital) or has_fallen,
        steps=(first.rl_step, max(one.rl_step for one in chain)),
        subject=first.name,
        evidence=evidence,
        advice=advice,
        consequence=harm.text if harm and has_fallen else "",
        example=first.example,
        is_symptom=not vital,
        # What the environment gave is the learner's input.
        is_setting=first.example is not None and not first.name.startswith("action"),
    )


def _is_vital(point: NonFinite) -> bool:
    if point.example is None:
        return point.role in _VITAL_ROLES and point.is_lasting
    return point.name.replace("[", "{").replace("/", "{").partition("{")[0] in _VITAL_DATA
