"""Every sentence of an explanation. Each is made from facts alone, and takes its verbs from the figures beside them.

`explain`, `find_changes` and `watch` get their text here, and the report and the portal show theirs.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from metrana.explain.facts import Attributed, Example, Fact, Measured, Movement, Sentence, Span

ASSOCIATION = Sentence("This is an association, not proof: the cause may be something else that these episodes share.")
SEE_DIAGNOSIS = Sentence("`diagnose` looks for a cause in the learner, the sensors, the reward and the resumes.")
NO_TREND = Sentence("The baseline is too short or too far off to give a trend, so plain learning counts as a change.")
TERMS = "terms/"
_MOST_NAMES = 8
# Figures are called the same if they differ by at most this part of their size. With more, "held" would hide a change.
_SAME = 0.02
# A forecast gets no figure of its own if it is nearer than this to either measurement, as a part of the change.
_FLAT = 0.05
_PLACES = {"episode": "episode", "env_step": "step"}


# Figures and lists


def numbers(*values: float) -> list[str]:
    """Each with three digits, or as many more as it takes to tell them apart."""
    known = [value for value in values if not math.isnan(value)]
    distinct = len({f"{value:.9g}" for value in known}) + (len(known) < len(values))
    for digits in range(3, 10):
        texts = [
            f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < 1e12 else f"{value + 0.0:.{digits}g}"
            for value in values
        ]
        if len(set(texts)) >= distinct:
            break
    return texts


def percent(fraction: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0.995 <= fraction < 1:
        return f"{math.floor(1000 * fraction) / 10:g}%"
    return f"{100 * fraction:.1g}%" if 1e-6 < abs(fraction) < 0.01 else f"{fraction:.0%}"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def steps(first: int, last: int, axis: str = "RL step") -> str:
    return f"{axis} {first}" if first == last else f"{axis}s {first}-{last}"


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _when(fact: Measured) -> str:
    return steps(*fact.steps, fact.axis)


# Verbs


class _Phrase(NamedTuple):
    text: str
    facts: tuple[Fact, ...]


def _moved(movement: Movement, *, dated: bool = False) -> _Phrase:
    """Such as "fell from 165 to 144, where 175 was expected". Without `dated`, the ranges are the headline's."""
    before, after = movement.before, movement.after
    then, now = (f" in {_when(fact)}" if dated else "" for fact in (before, after))
    expected = movement.expected if _has_trend(movement) else None
    is_as_expected = abs(movement.deviation) <= _FLAT * abs(movement.change)
    old, new, *forecast = numbers(
        before.value, after.value, *([expected.value] if expected and not is_as_expected else [])
    )
    if math.isnan(before.value):
        phrase = _Phrase(f"was {new}{now}", (after,))
    elif old == new:
        phrase = _Phrase(f"stayed at {new}{then}{' and' * dated}{now}", (before, after))
    else:
        verb = "fell" if movement.change < 0 else "rose"
        phrase = _Phrase(f"{verb} from {old}{then} to {new}{now}", (before, after))
    if expected is None:
        return phrase
    remark = f"where {forecast[0]} was expected" if forecast else "as expected"
    return _Phrase(f"{phrase.text}, {remark}", (*phrase.facts, expected))


def _has_trend(movement: Movement) -> bool:
    """Whether the forecast says something that the earlier mean does not."""
    if movement.expected is None or math.isnan(movement.expected.value):
        return False
    old, forecast = numbers(movement.before.value)[0], numbers(movement.expected.value)[0]
    return old != forecast and not abs(movement.expected.value - movement.before.value) <= _FLAT * abs(movement.change)


def _is_same(difference: float, size: float, tolerance: float) -> bool:
    """`tolerance` is the largest difference that does not matter here, whatever the figures' size."""
    return abs(difference) <= min(_SAME * abs(size), tolerance)


def _has_held(movement: Movement, tolerance: float) -> bool:
    return all(_is_same(gap, movement.after.value, tolerance) for gap in (movement.change, movement.deviation))


# What happened


def headline(overall: Movement) -> Sentence:
    """For a change that shows in the mean of all episodes."""
    name, moved = overall.after.quantity, _moved(overall, dated=True)
    if overall.change * overall.deviation < 0:
        side = "below" if overall.deviation < 0 else "above"
        return Sentence(f"The mean {name} was {side} its trend: it {moved.text}.", moved.facts)
    return Sentence(f"The mean {name} {moved.text}.", moved.facts)


def hidden_headline(overall: Movement, tolerance: float) -> Sentence:
    """For a change in some episodes that the mean of all does not show."""
    name, (before, after) = overall.after.quantity, (overall.before, overall.after)
    if _has_held(overall, tolerance):
        old, new = numbers(before.value)[0], numbers(after.value)[0]
        text = f"barely moved ({old} in {_when(before)}, {new} in {_when(after)}), but some episodes did"
        return Sentence(f"The mean {name} {text}.", (before, after))
    moved = _moved(overall, dated=True)
    return Sentence(f"The mean {name} {moved.text}. That hides a change in some episodes.", moved.facts)


def no_change(overall: Movement, count: Measured, tolerance: float) -> Sentence:
    name, moved, size = overall.after.quantity, _moved(overall, dated=True), counted(count.value, "episode")
    if _is_same(overall.deviation, overall.after.value, tolerance):
        return Sentence(f"Nothing stands out: the mean {name} {moved.text} ({size}).", (*moved.facts, count))
    doubt = "That is no clear change, since this run's noise or gradual learning could account for it."
    return Sentence(f"The mean {name} {moved.text} ({size}). {doubt}", (*moved.facts, count))


def no_change_in_run(course: Movement, count: Measured, tolerance: float, *, has_non_finite: bool) -> Sentence:
    """`course` goes from the run's start, or from a peak that it has since left, to its end."""
    moved, size = _moved(course, dated=True), counted(count.value, "episode")
    opening = "Among the finite values, nothing" if has_non_finite else "Nothing"
    text = f"{opening} stands out: {count.quantity} has no dip, drop or jump beyond its noise ({size})."
    if course.change < -tolerance:
        text = f"{count.quantity} has no dip, drop or jump that is clear beside its noise and its trend ({size})."
    return Sentence(f"{text} Its mean {moved.text}.", (count, *moved.facts))


def afterwards(movement: Movement, later: Measured, *, is_lasting: bool) -> Sentence:
    """Whether the episodes of `movement` are back, by their mean in the last RL steps or in those after the change."""
    is_all = later.episodes is None or later.episodes.passing is None
    value, left = numbers(later.value)[0], (later.value - movement.before.value) / movement.change
    opening = "The mean" if is_all else "Their mean"
    if is_lasting and left > 0.5:
        verb = "not come back" if movement.change < 0 else "stayed higher"
        opening = f"The mean has {verb}: it" if is_all else f"They have {verb}: their mean"
    elif not is_lasting and left < 0.25:
        verb = "came back" if left < 0.1 else "mostly came back"
        opening = f"The mean {verb}: it" if is_all else f"They {verb}: their mean"
    return Sentence(f"{opening} was {value} in {_when(later)}.", (later,))


def gradual(peak: Span) -> Sentence:
    return Sentence(f"The fall was gradual, so it is measured from the peak in {steps(*peak)}.")


def other_changes(changes: Sequence[tuple[str, Span]], axis: str = "RL step") -> Sentence:
    return Sentence(f"The run also has {listed([f'a {kind} in {steps(*span, axis)}' for kind, span in changes])}.")


def has_lasted(who: str, span: Span) -> Sentence:
    return Sentence(f"The fall in {who} has lasted through {steps(*span)}.")


def follows(kind: str, span: Span) -> Sentence:
    return Sentence(f"This follows a {kind} in {steps(*span)}, so it is compared with the RL steps before that.")


def other_range(asked: Span) -> Sentence:
    return Sentence(f"You asked about {steps(*asked)}. The change shows in the steps above, not in that whole range.")


# In which episodes


def _opening(who: str, share: Attributed | None, overall: Movement) -> _Phrase:
    if share is None:
        return _Phrase(f"The change is in {who}", ())
    names = ("shortfall", "excess") if _has_trend(overall) else ("fall", "rise")
    whole = f"the {names[overall.deviation > 0]}"
    if share.value > 1.15:
        return _Phrase(f"More than all of {whole} is in {who}", (share,))
    return _Phrase(f"{'All' if share.value >= 0.995 else percent(share.value)} of {whole} is in {who}", (share,))


def _closing(term: str | None, example: Example) -> str:
    mostly = f", mostly in the term {term.removeprefix(TERMS)}" if term else ""
    return f"{mostly}. See {example.environment_id}, episode {example.episode}."


def rate_finding(
    who: str,
    share: Attributed | None,
    overall: Movement,
    mean: Movement,
    count: Measured,
    term: str | None,
    example: Example,
) -> Sentence:
    """A slice did worse or better. `share` is None if the mean of all episodes does not show that."""
    opening, moved = _opening(who, share, overall), _moved(mean)
    text = f"{opening.text}: their mean {moved.text} ({counted(count.value, 'episode')}){_closing(term, example)}"
    return Sentence(text, (*opening.facts, *moved.facts, count, example))


def mix_finding(
    who: str,
    share: Attributed | None,
    overall: Movement,
    size: Movement,
    means: tuple[Measured, Measured],
    count: Measured,
    term: str | None,
    example: Example,
) -> Sentence:
    """There was more or less of a slice. `means` are its own and that of the other episodes."""
    opening = _opening(who, share, overall)
    text = f"{opening.text}: they went from {percent(size.before.value)} to {percent(size.after.value)} of all episodes"
    facts = [*opening.facts, size.before, size.after]
    if not any(math.isnan(mean.value) for mean in means):
        inside, outside = numbers(*(mean.value for mean in means))
        text += f", and average {inside} against {outside} for the rest ({counted(count.value, 'episode')})"
        facts += [*means, count]
    return Sentence(text + _closing(term, example), (*facts, example))


def the_rest(mean: Movement, tolerance: float) -> Sentence:
    if _has_held(mean, tolerance):
        return Sentence(f"The other episodes held at {numbers(mean.after.value)[0]}.", (mean.after,))
    moved = _moved(mean)
    subject = "The mean of the other episodes" if math.isnan(mean.before.value) else "The other episodes"
    return Sentence(f"{subject} {moved.text}.", moved.facts)


def ran_in(environments: Sequence[str]) -> Sentence:
    return Sentence(f"They ran in {listed(environments)}.")


def look_alikes(descriptions: Sequence[str]) -> Sentence:
    return Sentence(f"Nearly the same episodes are the {listed(descriptions)}.")


def look_at(who: str) -> Sentence:
    return Sentence(f"Look at {who}.")


def _beyond(size: Movement) -> str:
    episodes = size.after.episodes
    assert episodes is not None
    side = f"below {episodes.below:.15g}" if math.isfinite(episodes.below) else f"at {episodes.at_least:.15g} or more"
    return f"the share of episodes {side} went from {percent(size.before.value)} to {percent(size.after.value)}"


def everywhere(size: Movement | None) -> Sentence:
    """`size` is the share of the episodes beyond some value."""
    if size is None:
        return Sentence("It changed everywhere.")
    return Sentence(f"It changed everywhere: {_beyond(size)}.", (size.before, size.after))


def in_part(size: Movement, changed: Measured, others: Measured, *, dated: bool) -> Sentence:
    """`dated` if the figures are of only the start of the headline's range."""
    inside, outside = numbers(changed.value, others.value)
    when = f" in {_when(changed)}" if dated else ""
    which = "Only some" if size.change < 0.5 else "Not all"
    text = f"{which} episodes changed: {_beyond(size)}{when}. Those average {inside}, and the others {outside}."
    return Sentence(text, (size.before, size.after, changed, others))


def no_cause(example: Example | None, *, but_attributes: bool) -> Sentence:
    """`example` is one of the episodes that changed, if only some did. `but_attributes` if some moved for all."""
    if example is None:
        return Sentence("No attribute, label or environment accounts for it.")
    text = "Nothing that was logged sets them apart from the others of the same RL steps" if but_attributes else ""
    text = text or "No attribute, label or environment clearly sets them apart"
    return Sentence(f"{text}. See {example.environment_id}, episode {example.episode}.", (example,))


def main_term(term: str) -> Sentence:
    return Sentence(f"It is mostly in the term {term.removeprefix(TERMS)}.")


# What else moved


def result_moved(mean: Movement) -> Sentence:
    is_all, moved = mean.after.episodes is None or mean.after.episodes.passing is None, _moved(mean)
    if mean.after.quantity == "episode_length":
        opening = f"{'Episodes' if is_all else 'These episodes'} were {'shorter' if mean.change < 0 else 'longer'}"
        return Sentence(f"{opening}: their mean length {moved.text}.", moved.facts)
    return Sentence(f"{'The' if is_all else 'Their'} mean {mean.after.quantity} {moved.text}.", moved.facts)


def attribute_moved(movement: Movement) -> Sentence:
    """Of an attribute's mean, or of the share of the episodes that pass a condition on it."""
    before, after = movement.before, movement.after
    if after.episodes and after.episodes.passing:
        shares = f"from {percent(before.value)} to {percent(after.value)}"
        change = f"{after.episodes.passing.filter} went {shares} of all episodes"
    else:
        change = f"the mean {after.quantity} {_moved(movement).text}"
    reason = "That may be the cause, but it changed for most episodes at once, so there is no rest to compare with."
    return Sentence(f"At the same time, {change}. {reason}", (before, after))


def series_moved(mean: Movement, extreme: Measured | None, *, onset: int | None = None) -> Sentence:
    """The change of a run-level series. `onset` is the RL step at which the explained change began."""
    moved, opening = _moved(mean, dated=True), ""
    if onset is not None:
        lead = onset - mean.after.steps[0]
        opening = (
            f"{counted(abs(lead), 'RL step')} {'earlier' if lead > 0 else 'later'}, " if lead else "At the same time, "
        )
    reached = f", and reached {numbers(extreme.value)[0]} in {_when(extreme)}" if extreme else ""
    return Sentence(f"{opening}{mean.after.quantity} {moved.text}{reached}.", (*moved.facts, *filter(None, [extreme])))


def no_series_change(course: Movement) -> Sentence:
    moved = _moved(course, dated=True)
    return Sentence(f"{course.after.quantity} has no abrupt change beyond its noise. It {moved.text}.", moved.facts)


# NaN, and too little data


def first_non_finite(point: Mapping[str, Any]) -> Sentence:
    """Where one of `first_non_finite_points` is."""
    value = "NaN" if math.isnan(point["value"]) else "infinite"
    known = {name: part for name, part in point.items() if not pd.isna(part)}
    name = point["series"]
    if "environment_id" not in known:
        when = "" if point["step"] == point["rl_step"] else f" (RL step {point['rl_step']})"
        return Sentence(f"{name} was first {value} at step {point['step']}{when}.")
    place = [point["environment_id"], *(f"{word} {known[key]}" for key, word in _PLACES.items() if key in known)]
    return Sentence(f"{name} was first {value} in {', '.join(place)} (RL step {point['rl_step']}).")


def non_finite(count: Measured, finite: Measured) -> Sentence:
    size = counted(count.value, "episode")
    which = f"in {size} of {_when(count)}, and finite in {finite.value:,.0f}"
    if not finite.value:
        which = f"in all {size} of {_when(count)}"
    return Sentence(f"{count.quantity} is NaN or infinite {which}.", (count, finite) if finite.value else (count,))


def non_finite_in(who: str, count: Measured, finite: Measured, example: Example) -> Sentence:
    text = f"Among {who}, it is NaN or infinite in {count.value:,.0f} and finite in {finite.value:,.0f}"
    return Sentence(text + _closing(None, example), (count, finite, example))


def left_out(count: Measured) -> Sentence:
    return Sentence(f"Left out: {counted(count.value, 'episode')} whose {count.quantity} is NaN or infinite.", (count,))


def extreme_values(count: int, value: float, example: Example) -> Sentence:
    such_as = f"{value:.3g} in {example.environment_id}, episode {example.episode}"
    return Sentence(f"The tests gave less weight to {counted(count, 'extreme value')}, such as {such_as}.", (example,))


def sampled(fraction: float) -> Sentence:
    return Sentence(f"This is from a sample of {percent(fraction)} of the episodes, counts included.")


def too_few_in_range(count: Measured) -> Sentence:
    size = counted(count.value, "episode")
    text = f"Too little data: {size} in {_when(count)} cannot show whether {count.quantity} changed. Try a wider range."
    return Sentence(text, (count,))


def too_few_in_either(count: Measured, in_baseline: Measured) -> Sentence:
    sizes = [f"{counted(one.value, 'episode')} in {_when(one)}" for one in (count, in_baseline)]
    return Sentence(f"Too little data: {sizes[0]}, and {sizes[1]}, the baseline.", (count, in_baseline))


def too_short_history(at: Span, episodes: int, rl_steps: int) -> Sentence:
    needed = f"that takes {episodes} episodes in {rl_steps} RL steps, or a baseline of your choice"
    return Sentence(f"Too little data before {steps(*at)} to know what is usual: {needed}.")


def too_few_to_search(name: str, has: tuple[int, int], needs: tuple[int, int], *, is_filtered: bool) -> Sentence:
    """`has` and `needs` are numbers of episodes and of RL steps."""
    size = f"{counted(has[0], 'episode')}{' that pass the filter' * is_filtered} in {counted(has[1], 'RL step')}"
    return Sentence(f"Too little data: {name} has {size}, and a search takes {needs[0]} in {needs[1]}.")


def too_few_points_around(name: str, at: Span, axis: str, needed: int) -> Sentence:
    return Sentence(f"Too little data: {name} needs a finite value in {steps(*at, axis)}, and {needed} before.")


def too_few_points(name: str, count: int, needed: int) -> Sentence:
    return Sentence(f"Too little data: {name} has finite values at {counted(count, 'step')}, and this takes {needed}.")
