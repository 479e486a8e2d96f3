"""Episodes that end at one length as terminations, where a truncation would be expected."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.run_data import RunData

_SHORTEST, _FEWEST = 10, 10  # the steps of a limit, and the episodes that reach it; less could be the task's own rule
_ADVICE = (
    "If that is a time limit, report it as truncated, so that the learner still counts the value of the last state."
)


def time_limit(run: RunData) -> Iterator[Finding]:
    length, truncated = run.signal("length"), run.signal("truncated")
    if not length or not truncated or length.rows is None or truncated.rows is None:
        raise Unchecked("Log episode_length and episode_truncated for each episode.")
    limit, lengths = length.values.max(), run.by_row(length)
    where = f"{length.name}:last == {limit:.0f}"
    at_limit = truncated.only(lengths == limit, where)
    just_below = int(np.count_nonzero((lengths < limit) & (lengths >= limit - 3)))
    if limit < _SHORTEST or len(at_limit) < max(_FEWEST, 2 * just_below) or at_limit.values.mean() > 0.05:
        return
    ended = truncated.only((lengths == limit) & (run.by_row(truncated) == 0), f"{where} AND {truncated.name}:last == 0")
    template = "{} of {} episodes ended after exactly {:.0f} steps as terminations, and none was longer."
    evidence = say(template, ended.count(), truncated.count(), limit)
    # A horizon may be a part of the task. It is not if the peers are cut off there, and do better.
    theirs = run.namesakes(truncated)
    harm = (
        run.outcome.harm(ended.span, run.outcome.slack) if theirs and all(one.values.any() for one in theirs) else None
    )
    if harm:
        evidence = joined(evidence, "Its peers have truncations.")
    is_fault, example = bool(harm and harm.is_grave), run.example(ended, quantile=1)
    consequence = harm.text if harm else ""
    yield Finding(is_fault, ended.span, truncated.name, evidence, _ADVICE, consequence, where, example, not harm)
