"""Some episodes stay far below the rest late in training, with or without a dip."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose.figures import joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import CLEAR
from metrana.diagnose.run_data import Episodes, RunData
from metrana.diagnose.series import Series, z_score
from metrana.explain.columns import described
from metrana.explain.facts import Span
from metrana.explain.stats.candidates import roundest
from metrana.explain.stats.population import Clause, Floats, Ints, Mask, Population, Slice, centred, time_buckets

_FEWEST = 10  # episodes, in the slice and outside it
_FAR = 0.35  # the least gap, as a part of what the rest gained. A smaller one is found in most randomised tasks.
# A slice that gained less than this part of what the rest did has not been learned, and is not merely harder.
_UNLEARNED = 1 / 3


def weak_slice(run: RunData) -> Iterator[Finding]:
    returns, episodes = run.signal("return"), run.episodes
    if episodes is None or returns is None or not run.outcome.is_known:
        raise Unchecked("Log more episodes, each with its episode_reward.")
    population, late = episodes.population, returns.part(2 / 3, 1)
    rows = population.between(*late)
    # Each against the episodes of its own time, so that a slice which only came late is not weak for that.
    errors = centred(population.value[rows], time_buckets(population.step[rows], 20))
    candidates = [_of_attributes(population, rows, errors), _of_environments(population, rows, errors)]
    found = [
        finding for clauses in candidates if clauses and (finding := _judged(run, episodes, returns, clauses, late))
    ]
    yield from found[:1] or _in_evaluation(run, returns, late)
    if len(population.columns) == 1:
        raise Unchecked("Only environments were compared. Log what differs between episodes as attributes.")


def _in_evaluation(run: RunData, returns: Series, late: Span) -> Iterator[Finding]:
    evaluation, outcome = run.evaluation, run.outcome
    if (
        evaluation is None
        or not (scores := evaluation.signal("return"))
        or not outcome.has_learned
        or run.has_opponents
    ):
        return
    low, high = scores.within(late), returns.within(late)
    if len(low) < _FEWEST or z_score(high, low) < CLEAR or high.mean() - low.mean() < _FAR * outcome.scale:
        return
    # Its episodes may be longer or harder, so it is broken only if it gained little on its own start either.
    gain, start = high.mean() - outcome.blocks.means[0], scores.within(scores.part(0, 0))
    has_gained = low.mean() - min(start.mean(), outcome.blocks.means[0]) > _UNLEARNED * gain
    template = "Evaluation episodes scored {0} in {0:when}, against {1} in training."
    evidence = say(template, scores.mean(late), returns.mean(late))
    advice = "Check that evaluation has the trained weights, the same normaliser and the same wrappers."
    is_fault = not (has_gained or run.is_live) and gain > high.std()
    example = evaluation.example(scores, late)
    yield Finding(is_fault, scores.span, "evaluation", evidence, advice, example=example, is_symptom=not is_fault)


def _of_attributes(population: Population, rows: Ints, errors: Floats) -> Slice:
    index = population.clause_index
    if not index.clauses:
        return ()
    bins = index.bins[:, rows]
    count, total = index.sums(bins), index.sums(bins, errors)
    others = len(rows) - count
    scores = np.where(np.minimum(count, others) >= _FEWEST, -total / np.sqrt(np.maximum(count * others, 1)), 0)
    if scores.max() <= 0:
        return ()
    clause = index.clauses[int(scores.argmax())]
    if clause.operator in ("<", ">="):
        # The roundest threshold that moves at most a twentieth of the smaller side.
        values = np.sort(population.columns[clause.column].values[rows])
        place, known = int(np.searchsorted(values, clause.value)), int(np.count_nonzero(~np.isnan(values)))
        leeway = min(place, known - place) // 20
        if 0 < place < known:
            clause = clause._replace(value=roundest(values[place - 1 - leeway], values[place + leeway]))
    return (clause,)


def _of_environments(population: Population, rows: Ints, errors: Floats) -> Slice:
    """Those that are weak in the first half of these rows, and again in the second, which did not pick them."""
    environment, size = population.environment[rows], int(population.environment.max()) + 1
    is_weak = np.ones(size, dtype=bool)
    for half in np.array_split(np.arange(len(rows)), 2):
        counts = np.bincount(environment[half], minlength=size)
        means = np.bincount(environment[half], errors[half], size) / np.maximum(counts, 1)
        if np.count_nonzero(counts) < 2:
            return ()
        usual = np.quantile(means[counts > 0], 0.75)
        within = (errors[half] - means[environment[half]]).std()
        is_low = (usual - means) * np.sqrt(counts) > 3 * within
        is_weak &= (counts >= 3) & is_low & (usual - means > (usual - means[counts >= 3].min(initial=usual)) / 2)
    return (Clause(0, "in", tuple(np.flatnonzero(is_weak).tolist())),) if is_weak.any() else ()


def _judged(run: RunData, episodes: Episodes, returns: Series, clauses: Slice, late: Span) -> Finding | None:
    population = episodes.population
    inside, column = population.holds(clauses), population.columns[clauses[0].column]
    condition, selector = described(population, clauses, episodes.selector)
    where = condition or selector.render()
    weak, rest = returns.only(inside, where), returns.only(~inside, f"NOT ({where})")
    low, high = weak.within(late), rest.within(late)
    if min(len(low), len(high)) < _FEWEST or z_score(high, low) < 1.5 * CLEAR:
        return None
    gain = high.mean() - rest.mean(rest.part(0, 0.03)).value
    if high.mean() - low.mean() < max(_FAR * max(gain, run.outcome.scale), high.std()):
        return None
    blocks = weak.blocks(_FEWEST, 10)
    peak = blocks.span(best := int(blocks.means.argmax()), best + 1)
    has_fallen = blocks.means[best] - low.mean() > _FAR * run.outcome.scale and z_score(weak.within(peak), low) > CLEAR
    is_unlearned = low.mean() - blocks.means[0] < _UNLEARNED * gain and not _is_improving(weak, late, gain)
    steps, earlier = weak.span, blocks.span(0, 1)
    if has_fallen:
        onset = _onset(weak, peak[0], (blocks.means[best] + low.mean()) / 2)
        if _has_recovered(weak, rest, onset):
            return None
        steps, earlier, late = (onset, steps[1]), (peak[0], min(peak[1], onset - 1)), (max(onset, late[0]), late[1])
    # With no others left beside it, the slice only tells the time.
    if len(rest.within(late)) < _FEWEST or not len(weak.within(late)):
        return None
    template = "Episodes {0} {1} scored {2} in {2:when}, against {3} for the rest. They are {4} of the episodes."
    share = returns.share(inside, where, late)
    evidence = say(template, "with" if condition else "of", where, weak.mean(late), rest.mean(late), share)
    if earlier[1] < late[0]:
        evidence = joined(evidence, say("In {0:when} they had scored {0}.", weak.mean(earlier)))
    # Agents may have other aims. And a slice whose share moves is the newest level of a curriculum, or an outcome.
    # Every bank of prompts has some that the model cannot answer.
    may_be_unlearnable = column.source == "label" or (column.source == "environment" and run.is_language_model)
    is_stuck = is_unlearned and gain > high.std() and not (run.is_live or may_be_unlearnable)
    is_fault = bool(has_fallen or is_stuck) and _has_steady_share(returns, inside)
    is_fault &= not (column.source == "label" and run.has_opponents)
    advice = (
        "Look at what sets these episodes apart. Check that they can be solved, and that the policy can observe it."
    )
    example = run.example(weak, late)
    return Finding(
        is_fault,
        steps,
        column.name,
        evidence,
        advice,
        condition=condition,
        example=example,
        is_symptom=not (is_fault or is_unlearned),
        series="" if condition else where,
    )


def _onset(weak: Series, since: int, middle: float) -> int:
    """The RL step from which on its returns are most below the middle of their fall."""
    places = weak.places((since, weak.span[1]))
    steps, excess = weak.steps[places], np.cumsum(weak.values[places] - middle)
    edges = np.flatnonzero(np.diff(steps)) + 1
    return int(steps[edges[excess[edges - 1].argmax()]]) if len(edges) else since + 1


def _has_recovered(weak: Series, rest: Series, onset: int) -> bool:
    """Whether its latest episodes have made up three quarters of the gap. The check `change` tells of such a dip."""
    places, end = weak.places((onset, weak.span[1])), weak.span[1]
    if len(steps := weak.steps[places]) < 2 * _FEWEST:
        return False
    since = min(int(steps[-_FEWEST]), int(steps[-len(steps) // 5]))
    fallen, latest = weak.within((onset, since - 1)), weak.within((since, end))
    others = [rest.within(span) for span in ((onset, since - 1), (since, end))]
    if not all(map(len, (fallen, *others))) or z_score(latest, fallen) < CLEAR:
        return False
    return bool(others[1].mean() - latest.mean() < (others[0].mean() - fallen.mean()) / 4)


def _is_improving(weak: Series, late: Span, gain: float) -> bool:
    earlier, later = weak.within(weak.part(1 / 3, 2 / 3)), weak.within(late)
    return z_score(later, earlier) > CLEAR and later.mean() - earlier.mean() > gain / 8


def _has_steady_share(returns: Series, inside: Mask) -> bool:
    """Whether the slice was there from the start, and is not dying out. It may grow, if its episodes are short."""
    early, late = (returns.share(inside, "", returns.part(*ends)).value for ends in ((0, 0.1), (2 / 3, 1)))
    return 0 < early < 0.9 and late > early / 2
