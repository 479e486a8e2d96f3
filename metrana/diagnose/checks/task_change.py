"""A curriculum or a randomisation moved, and the return with it."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose.figures import Figure, Text, moved, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import CLEAR
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series, z_score
from metrana.diagnose.signals import may_set_the_task
from metrana.explain.facts import Span
from metrana.explain.stats.population import MOST_CATEGORIES, Column
from metrana.read.conditions import AttrFilter

_LEAST_SHIFT = 0.5  # of the attribute's standard deviation; less would let any drift explain a fall
_ADVICE = (
    "If the task was meant to get harder, compare returns within one level. If learning stalls, take smaller steps."
)


def task_change(run: RunData) -> Iterator[Finding]:
    returns, outcome = run.signal("return"), run.outcome
    settings = list(_settings(run))
    if returns is None or not settings:
        raise Unchecked("Log what sets the task, such as a level or a friction, as attributes of the environments.")
    moves = [(one.before.steps, one.after.steps, one.began, outcome.of_fall(one).text) for one in outcome.falls]
    for change in run.changes:
        first, last = change.steps
        before = max(first - max(last - first, outcome.slack), returns.span[0]), first - 1
        is_new = not any(one.began <= last and first <= one.last for one in outcome.falls)
        if is_new and len(returns.within(before)):
            text = say("The return {}.", moved(returns.mean(before), returns.mean(change.steps)))
            moves.append((before, change.steps, first, text))
    if (success := run.success) and not moves:
        peak = int((blocks := success.blocks(20, 20)).means.argmax())
        before, late = blocks.span(peak, peak + 1), success.part(0.85, 1)
        if before[1] < late[0] and z_score(success.within(before), success.within(late)) > 2 * CLEAR:
            moves.append((before, late, before[1] + 1, success.movement(before, late)))
    for before, after, began, consequence in moves:
        # Only the start of a long fall says what it began with.
        onset = after[0], min(after[1], after[0] + max(before[1] - before[0], outcome.slack))
        score, series = max(((_score(one, before, onset), one) for one in settings), key=lambda pair: pair[0])
        if score > 0:
            evidence = _evidence(series, series.mean(before), series.mean(onset))
            example = run.example(returns, after)
            # What had been drifting at this rate all along is a poor reason for what begins now.
            earlier = 2 * before[0] - onset[0], before[0] - 1
            old, level, new = (series.mean(steps).value for steps in (earlier, before, onset))
            is_drift = abs(level - old) > abs(new - level) / 3
            yield Finding(False, (began, after[1]), series.name, evidence, _ADVICE, consequence, "", example, is_drift)


def _settings(run: RunData) -> Iterator[Series]:
    """Each attribute as numbers: a category as 1 where it holds."""
    yield from (one for name, one in run.series.items() if may_set_the_task(name))
    for column in run.episodes.population.columns if run.episodes else ():
        if column.source in ("attribute", "member") and len(column.levels or ()) <= MOST_CATEGORIES:
            yield from (one for one in _as_numbers(run, column) if len(one))


def _as_numbers(run: RunData, column: Column) -> Iterator[Series]:
    attribute = AttrFilter(column.name)
    if column.levels is None:
        yield run.of_episodes(attribute.exists().render().removesuffix(" EXISTS"), column.values)
    for place, level in enumerate(column.levels or ()):
        condition = attribute.contains(str(level)) if column.source == "member" else attribute == level
        yield run.of_episodes(condition.render(), (column.values == place) * 1.0)


def _score(series: Series, before: Span, after: Span) -> float:
    """How clearly it moved, or 0. A counter moves all the time, and an outcome goes with the return from the start."""
    old, new = series.within(before), series.within(after)
    if not len(old) or not len(new) or _is_clock(series):
        return 0.0
    shift, spread = abs(new.mean() - old.mean()), np.sqrt((old.var() + new.var()) / 2)
    if shift > _LEAST_SHIFT * spread and (series.rows is None or _is_beyond_batches(series, before, after)):
        return float(shift / max(spread, shift / 100))
    # A randomisation may widen about the same middle.
    wider = np.abs(new - old.mean()), np.abs(old - old.mean())
    return 0.5 if len(np.unique(old)) > 2 and new.std() > 1.5 * old.std() and z_score(*wider) > CLEAR else 0.0


def _is_beyond_batches(series: Series, before: Span, after: Span) -> bool:
    """The episodes of one RL step may share a draw, as a prompt's completions do. So RL steps must differ too."""
    steps, place = np.unique(series.steps, return_inverse=True)
    means = Series("", "", steps, np.bincount(place, series.values) / np.bincount(place))
    usual_step = np.quantile(np.abs(np.diff(means.values)), 0.8)
    shift = abs(means.within(after).mean() - means.within(before).mean())
    fewest = min(len(means.within(one)) for one in (before, after))
    return (
        abs(z_score(series.within(after), series.within(before))) > CLEAR
        and shift > 3 * usual_step / min(fewest, 9) ** 0.5
    )


def _is_clock(series: Series) -> bool:
    """Whole numbers that grow in nearly every part of the run, under a name that does not say what they set."""
    means = series.blocks().means
    is_whole = np.all(series.values == np.round(series.values)) or series.values.min() > 1e9
    return bool(is_whole and np.mean(np.diff(means) > 0) > 0.9 and not may_set_the_task(series.name))


def _evidence(series: Series, before: Figure, after: Figure) -> Text:
    if series.name.startswith("attr(") and not series.name.endswith(")"):
        return say("The task changed: the share of episodes with {} {}.", series, moved(before, after, is_share=True))
    return say("The task changed: the mean of {} {}.", series, moved(before, after))
