"""A component of the observation that is stuck, rescaled or shifted, in all episodes or in some.

What a policy sees also changes with what it does. So a component counts as broken only if it leaves, at once, all that
it had ever been, under the first random policy too; or if the episodes fall into two groups with nothing between them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from metrana.diagnose import sensors
from metrana.diagnose.figures import Text, between, joined, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.judging import Rarity, judged, strongest
from metrana.diagnose.outcome import CLEAR, SHALLOWEST
from metrana.diagnose.run_data import RunData, Summaries
from metrana.diagnose.sensors import Departure
from metrana.diagnose.series import EVER, Series, z_score
from metrana.explain import wording
from metrana.explain.facts import Span
from metrana.explain.stats.candidates import roundest
from metrana.explain.stats.population import Floats, Ints, Mask
from metrana.read.conditions import AttrFilter
from metrana.read.selectors import SeriesFilter

_MOST_JUDGED = 12  # of the departures; each costs a pass over the episodes
_NEARLY_ALL = 0.9
_LARGE = 50  # an input that saturates a network with the usual initial weights
_WORDS = {
    "stuck": "stuck",
    "larger": "much larger",
    "smaller": "much smaller",
    "higher": "shifted up",
    "lower": "shifted down",
}
_QUANTITIES = {"stuck": "range", "larger": "size", "smaller": "size", "higher": "mean", "lower": "mean"}
_DESCRIPTIONS = {"range": "its range", "size": "its largest size", "mean": "its mean"}
_ADVICE = "Find where {} is computed, and check its unit, its offset and that it is updated at each step."


def observation(run: RunData) -> Iterator[Finding]:
    seen, returns = run.observations, run.signal("return")
    if seen is None or returns is None or run.episodes is None:
        raise Unchecked(
            'Log the observations: an adapter does by default, and log_rollout takes traces={"observation": ...}.'
        )
    steps, length = run.episodes.population.step[seen.rows], run.signal("length")
    is_long = (
        run.by_row(length)[seen.rows] >= 5 if length and length.rows is not None else np.ones(len(steps), dtype=bool)
    )
    theirs = _alike_peers(run, seen)
    starts = [
        sensors.first_episodes(one, peer.episodes.population.step[one.rows]) for peer, one in theirs if peer.episodes
    ]
    departures = sensors.departures(seen, steps, is_long, starts)
    furthest = sorted(departures, key=lambda one: -one.strength)[:_MOST_JUDGED]
    found = [finding for one in furthest if (finding := _judged(run, seen, returns, one))]
    if not any(one.is_fault for one in found) and (unusable := strongest(_from_the_start(run, seen, is_long))):
        found = found if any(not one.is_symptom for one in found) else unusable
    if found:
        best = min(found, key=lambda one: (not one.is_fault, one.is_symptom, one.steps[0]))
        best = next(one for one in found if _is_with(run, one, best))
        if others := list(
            dict.fromkeys(one.subject for one in found if _is_with(run, one, best) and one.subject != best.subject)
        ):
            best = replace(
                best, evidence=joined(best.evidence, f"Also out of the ordinary: {wording.listed(others[:5])}.")
            )
        yield best


def _alike_peers(run: RunData, seen: Summaries) -> list[tuple[RunData, Summaries]]:
    """The peers that observe the same components, each with its observations."""
    return [(one, one.observations) for one in run.peers if one.observations and one.observations.names == seen.names]


def _from_the_start(run: RunData, seen: Summaries, is_long: Mask) -> Iterator[Finding | None]:
    """With no better past and no better peers, a component can only be held against the others."""
    is_known = np.isfinite(seen.low) & np.isfinite(seen.high) & is_long[:, None]
    if not len(usable := np.flatnonzero(is_known.sum(axis=0) >= 30)):
        return
    low, high = (np.where(is_known, one, np.nan)[:, usable] for one in (seen.low, seen.high))
    # The very first observation often comes by another way than the rest.
    is_still = (high > low).sum(axis=0) <= (1 - _NEARLY_ALL) / 3 * np.isfinite(low).sum(axis=0)
    is_dead = is_still & np.equal(*np.nanquantile(low, [0.03, 0.97], axis=0))

    def finding(rarity: Rarity, place: int, statistic: str, template: str, advice: str = _ADVICE) -> Finding | None:
        name, quantity = seen.names[usable[place]], _quantity(run, seen, usable[place], statistic)
        evidence = say(template, name, quantity.mean(), quantity.count())
        return judged(run, rarity, quantity.span, name, evidence, advice.format(name))

    if is_still.all():
        # A bandit's context is rightly constant, but its episodes are seldom this long.
        template = "The observation does not change within an episode: the range of {0} averages {1} in {2} episodes."
        yield finding("odd", 0, "range", template, "Check that the loop replaces the observation after each step.")
    # Many dead components are padding or a one-hot code.
    elif 0 < is_dead.sum() <= max(len(usable) // 8, 1) and _has_continuous(low, high):
        yield finding(
            "hint", int(is_dead.argmax()), "range", "{0} is stuck at one value: its range averages {1} in {2} episodes."
        )
    # A normaliser takes any unit, and an image is scaled by the network.
    sizes = np.nanmedian(np.maximum(high, -low), axis=0)
    if not run.signal("normaliser_count") and len(usable) > 1 and sizes.max() > _LARGE and not _are_bytes(low, high):
        is_alone = sizes.max() > _LARGE * np.quantile(sizes, 0.25, method="lower")
        template = "{0} is too large for a network: its largest size in an episode averages {1}."
        advice = "Check the unit and the offset of {}, or normalise the observations."
        yield finding("odd" if is_alone else "hint", int(sizes.argmax()), "size", template, advice)


def _has_continuous(low: Floats, high: Floats) -> bool:
    return len(np.unique(np.nan_to_num(high - low)[:200])) > 5


def _are_bytes(low: Floats, high: Floats) -> bool:
    return bool(np.nanmin(low) >= 0 and np.nanmax(high) <= 255 and not np.nan_to_num(high % 1).any())


def _is_with(run: RunData, one: Finding, best: Finding) -> bool:
    return (one.is_fault, one.is_symptom) == (best.is_fault, best.is_symptom) and abs(
        one.steps[0] - best.steps[0]
    ) <= run.outcome.slack


def _quantity(run: RunData, seen: Summaries, component: int, statistic: str) -> Series:
    low, high, mean = (np.asarray(one[:, component], dtype=float) for one in (seen.low, seen.high, seen.mean))
    values = {"range": high - low, "size": np.maximum(high, -low), "mean": mean}[statistic]
    return run.of_episodes(f"{seen.names[component]}/{statistic}", values, seen.rows)


def _judged(run: RunData, seen: Summaries, returns: Series, found: Departure) -> Finding | None:
    assert run.episodes is not None
    population, name, outcome = run.episodes.population, seen.names[found.component], run.outcome
    statistic = _QUANTITIES[found.kind]
    quantity, rows = _quantity(run, seen, found.component, statistic), seen.rows[found.is_affected]
    steps = int(population.step[rows[0]]), int(population.step[rows[-1]])
    inside, outside = np.zeros((2, len(population.step)), dtype=bool)
    is_inside, where = _selection(seen, found)
    inside[seen.rows[is_inside]], outside[seen.rows[~is_inside]] = True, True
    share = quantity.share(inside, where, steps)
    hit, rest = returns.only(inside, where), returns.only(outside, f"NOT ({where})")
    is_some = share.value < _NEARLY_ALL and len(rest.within(steps)) >= 10 and found.beside != "peers"
    before = quantity.span[0], steps[0] - 1
    template = "In {0:when}, {1} is {2} in {3} episodes: {4} in an episode averages {5}, against {6}."
    if is_some:
        usual = say("{} in the rest", quantity.only(outside, f"NOT ({where})").mean(steps))
    elif found.beside == "peers":
        steps, usual = _beside_peers(run, found, statistic, quantity)
    elif found.beside == "past":
        usual = say("{0} in {0:when}", quantity.mean(before))
    else:
        return None
    own = quantity.only(inside, where).mean(steps) if found.beside != "peers" else quantity.mean(steps)
    part = say("{} of the", share) if found.beside != "peers" else "its"
    evidence = say(template, own, name, _WORDS[found.kind], part, _DESCRIPTIONS[statistic], own, usual)

    span = quantity.span if found.beside == "peers" else steps
    late = max(span[0], span[1] - (span[1] - span[0]) // 2), span[1]
    harm = outcome.harm((span[0], span[0]), outcome.slack) if found.beside != "rest" else None
    is_lasting = span[1] >= quantity.part(0.9, 1)[0]
    is_fault = bool(harm and (harm.is_grave or (harm.kind == "fall" and is_lasting and found.is_sure)))
    consequence = harm.text if harm else Text()
    if is_some:
        gap = rest.mean(late).value - hit.mean(late).value
        is_worse = gap > SHALLOWEST / 2 * outcome.scale and z_score(rest.within(late), hit.within(late)) > CLEAR
        if is_worse:
            consequence = say("In {0:when} they scored {0}, and the rest {1}.", hit.mean(late), rest.mean(late))
        # Failed episodes may differ just because they failed. A broken sensor is far off, or stays in its environments.
        is_pinned = bool(_environments(run, seen, is_inside, steps))
        is_sure = is_pinned or (
            found.is_sure and (found.kind != "stuck" or found.beside == "past" or _is_steady(quantity, inside))
        )
        is_fault = (is_worse or (is_fault and found.beside == "past")) and is_sure
        if not is_sure:
            return None
    if not is_fault and (not found.is_sure or _has_gained(run, returns, hit, span)):
        return None
    if harm and harm.kind != "fall" and not found.is_sure:
        return None
    condition = (_environments(run, seen, is_inside, steps) or _as_filter(where)) if is_some else ""
    example = run.example(hit, span) or run.example(returns, span)
    # A worse policy cannot account for what grew before the policy got worse.
    fall = outcome.fall_after((span[0], span[0]))
    came_first = (
        is_fault and found.kind == "larger" and fall is not None and span[0] < min(fall.began + 1, fall.halfway)
    )
    is_symptom = not (found.is_sure or came_first)
    return Finding(is_fault, span, name, evidence, _ADVICE.format(name), consequence, condition, example, is_symptom)


def _has_gained(run: RunData, returns: Series, hit: Series, steps: Span) -> bool:
    """Whether these episodes are better than those before: then the policy has learned to go somewhere new."""
    before = steps[0] - 3 * run.outcome.slack, steps[0] - 1
    return z_score(hit.within(steps), returns.within(before)) > 2


def _is_steady(quantity: Series, inside: np.ndarray) -> bool:
    """Whether it is as common late as early. An object that lies untouched gets rarer as the policy learns."""
    early, late = (quantity.share(inside, "", quantity.part(*ends)).value for ends in ((0, 0.2), (0.7, 1)))
    return 0 < early < 0.6 and late > 0.7 * early


def _beside_peers(run: RunData, found: Departure, statistic: str, quantity: Series) -> tuple[Span, Text]:
    assert run.observations is not None
    peers, steps = _alike_peers(run, run.observations), quantity.part(0, 0.1)
    theirs = [_quantity(peer, seen, found.component, statistic) for peer, seen in peers]
    figures = [one.mean(steps if len(one.within(steps)) else EVER) for one in theirs if one]
    return steps, say("{} for its peers", between(figures))


def _selection(seen: Summaries, found: Departure) -> tuple[np.ndarray, str]:
    """The episodes that a round threshold near the departure's own selects, and that condition."""
    low, high = (np.asarray(one[:, found.component], dtype=float) for one in (seen.low, seen.high))
    name, (metric, scale, labels) = seen.names[found.component], seen.components[found.component]
    ends = [SeriesFilter(f"{metric}/{end}").with_scale(scale) for end in ("min", "max")]
    for key, value in labels:
        ends = [end.with_label(key, value) for end in ends]
    least, most = (end.avg() for end in ends)
    if found.kind == "stuck":
        return low == high, f"{name}/range == 0"
    values = sensors.feature(low, high, found.kind)
    edge = values[found.is_affected].min()
    below = values[values < edge].max(initial=edge - abs(edge) / 10 - 1e-12)
    sign = 1 if found.kind in ("larger", "higher") else -1
    limit = sign * roundest(float(below), float(np.nextafter(edge, -np.inf)))
    condition = {
        "larger": (most >= limit) | (least <= -limit),
        "smaller": (most <= limit) & (least >= -limit),
        "higher": least >= limit,
        "lower": most <= limit,
    }[found.kind]
    return values >= np.float64(sign * limit), condition.render()


def _as_filter(where: str) -> str:
    """A filter cannot compare one summary with another, so there is none for a stuck component."""
    return "" if where.endswith("/range == 0") else where


def _environments(run: RunData, seen: Summaries, is_inside: Floats, steps: Span) -> str:
    """The condition for the environments that hold nearly all these episodes and nearly no others, if any do."""
    assert run.episodes is not None
    population = run.episodes.population
    during = (population.step[seen.rows] >= steps[0]) & (population.step[seen.rows] <= steps[1])
    environment: Ints = population.environment[seen.rows][during]
    counts, hits = np.bincount(environment), np.bincount(environment, is_inside[during])
    chosen = (counts >= 3) & (hits >= 0.8 * counts)
    others = (counts > 0) & ~chosen
    if not chosen.any() or not others.any() or hits[chosen].sum() < 0.95 * hits.sum():
        return ""
    names = population.columns[0].levels or ()
    return (
        AttrFilter(population.columns[0].name).is_in(names[place] for place in np.flatnonzero(chosen).tolist()).render()
    )
