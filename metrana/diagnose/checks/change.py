"""A change of the return that no other check accounts for. Those that one does are merged into its finding."""

from collections.abc import Iterator

from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import DEEP, LONG
from metrana.diagnose.run_data import RunData

_ADVICE = "See the timeline for what else moved then, and `explain` for the episodes concerned."
_TOO_EARLY = "The run is too short to judge: a learner of values often dips in its first few thousand steps."


def change(run: RunData) -> Iterator[Finding]:
    returns, outcome = run.signal("return"), run.outcome
    if returns is None or not outcome.is_known:
        raise Unchecked("Log more episodes, each with its episode_reward.")
    first, last = returns.span
    collapse = next((one for one in outcome.falls if one.is_lasting and one.depth >= DEEP / 2), None)
    # A run that had gained nothing has not collapsed. It never learned, which is told below.
    is_fault = bool(
        outcome.has_gained and collapse and collapse.depth >= DEEP and last - collapse.halfway >= LONG * (last - first)
    )
    if is_fault and outcome.is_warming_up:
        is_fault = False
        yield Finding(False, returns.span, returns.name, _TOO_EARLY, "Train for longer.")
    if not outcome.has_learned and not run.is_live and not collapse:
        yield Finding(False, returns.span, returns.name, "", _ADVICE, outcome.no_learning().text, is_symptom=True)
    for listed in run.changes:
        is_fall = listed.kind in ("dip", "drop")
        is_collapse = bool(
            collapse and is_fall and listed.steps[1] >= collapse.halfway >= listed.steps[0] - outcome.slack
        )
        # The example of a change that some episodes account for is one of them.
        inside = listed.inside
        concerned = returns if inside is None or returns.rows is None else returns.only(inside, listed.condition)
        yield Finding(
            is_collapse and is_fault,
            listed.steps,
            returns.name,
            listed.text,
            _ADVICE,
            condition=listed.condition,
            example=run.example(concerned, listed.steps, 0.05 if is_fall else 0.95),
            is_symptom=True,
            series=listed.series,
        )
        collapse = None if is_collapse else collapse
    if collapse:
        steps, text = (collapse.began, collapse.last), outcome.of_fall(collapse).text
        yield Finding(is_fault, steps, returns.name, text, _ADVICE, "", "", run.example(returns, steps), True)
