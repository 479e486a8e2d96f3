"""The return rises or holds while success falls. In a language model's run, also completions that keep growing."""

from collections.abc import Iterator

import numpy as np

from metrana.diagnose import excursions
from metrana.diagnose.figures import Text, joined, moved, say
from metrana.diagnose.finding import Finding, Unchecked
from metrana.diagnose.outcome import CLEAR, SHALLOWEST
from metrana.diagnose.run_data import RunData
from metrana.diagnose.series import Series, z_score
from metrana.explain.facts import Span

# Success must lose this part of its peak. Less would flag the trade-offs that a healthy policy makes between terms.
_LOST = 0.4
_ADVICE = "Compare what {} pays for with what you want. Cap it, lower its weight, or pay it only on success."


def reward_hacking(run: RunData) -> Iterator[Finding]:
    returns, success = run.signal("return"), run.success or (run.evaluation and run.evaluation.success)
    if returns and success and run.outcome.is_known and (found := _against_success(run, returns, success)):
        yield found
    elif returns and (length := run.signal("completion_length")):
        yield from _growing_length(run, returns, length)
    if success is None:
        raise Unchecked("Log is_success for each episode, and the reward's terms.")


def _against_success(run: RunData, returns: Series, success: Series) -> Finding | None:
    blocks, late, scale = success.blocks(20, 20), success.part(0.85, 1), run.outcome.scale
    peak = int(blocks.means.argmax())
    before, level = blocks.span(peak, peak + 1), success.mean(late).value
    is_share = success is run.signal("success") and success.values.min() >= 0 and success.values.max() <= 1
    is_clear = z_score(success.within(before), success.within(late)) > CLEAR
    pays = _failure_pays(run, returns, success, late)
    if before[1] < late[0] and is_clear and level < (1 - _LOST) * blocks.means[peak]:
        # If success matters to the return at all, a policy that merely got worse loses return with it.
        change = returns.mean(late).value - returns.mean(before).value
        if not change > (-SHALLOWEST / 4 if pays or not is_share else SHALLOWEST / 2) * scale:
            return None
        is_high = blocks.means >= blocks.means[peak] - (blocks.means[peak] - level) / 5
        first = min(int(blocks.last[np.flatnonzero(is_high)[-1]]) + 1, late[0])
        lost = say("{} {}", success, moved(success.mean(before), success.mean(late), is_share=is_share))
        is_fault = True
    else:
        before, first = run.outcome.blocks.span(0, 1), success.span[0]
        theirs = [one for one in run.namesakes(success) if len(one.within(late))]
        has_gained = z_score(returns.within(late), returns.within(before)) > CLEAR and run.outcome.has_learned
        if pays and is_share and level < 0.5:
            lost = say("{0} was only {1:%} in {1:when}", success, success.mean(late))
        elif (
            has_gained
            and len(theirs) > 1
            and _keeps_up(run, returns, late)
            and level < (1 - _LOST) * min(one.mean(late).value for one in theirs) - 0.1 * is_share
        ):
            lost = excursions.beside_peers(success, theirs, late, "%" if is_share else "")
            lost = Text(lost[:-1], lost.figures)
        else:
            return None
        is_fault = not run.is_live
    term = _grown_term(run, before, late)
    if pays and first == success.span[0]:
        term = _term_of_failures(run, success) or term
    gain = say("The return {}, while {}.", moved(returns.mean(before), returns.mean(late)), lost)
    length = run.signal("completion_length")
    has_grown = length and length.mean(late).value > 1.5 * length.mean(before).value
    evidence = joined(
        gain,
        term.movement(before, late) if term else None,
        length.movement(before, late) if length and has_grown else None,
        pays,
    )
    subject, example = (term or returns).name, run.example(term or returns, late, 0.9)
    return Finding(is_fault, (first, late[1]), subject, evidence, _ADVICE.format(subject), example=example)


def _keeps_up(run: RunData, returns: Series, late: Span) -> bool:
    return all(returns.mean(late).value >= one.mean(late).value for one in run.outcome.peers)


def _failure_pays(run: RunData, returns: Series, success: Series, late: Span) -> Text | None:
    """A sentence, if the late failures earn more than the latest successes did."""
    if success is not run.success or success.rows is None or returns.rows is None:
        return None
    values = run.by_row(success)
    won, lost = (
        returns.only(values > 0, f"{success.name}:last > 0"),
        returns.only(values <= 0, f"{success.name}:last <= 0"),
    )
    if len(won) < 3:
        return None
    lately = min(int(won.steps[-min(len(won), 30)]), late[0]), late[1]
    # An early success may have been clumsy, so failures must have earned as much in its own time.
    its_time = lately[0], won.span[1]
    if z_score(lost.within(late), won.within(lately)) < 2 or z_score(lost.within(its_time), won.within(lately)) < -1:
        return None
    template = "Failing pays: failures earned {0} in {0:when}, and successes {1} in {1:when}."
    return say(template, lost.mean(late), won.mean(lately))


def _term_of_failures(run: RunData, success: Series) -> Series | None:
    """The term that pays failures most above what it pays successes."""
    has_won = run.by_row(success) > 0
    gaps = [(one.only(~has_won, "").mean().value - one.only(has_won, "").mean().value, one) for one in run.terms]
    return max((pair for pair in gaps if pair[0] > 0), key=lambda pair: pair[0], default=(0, None))[1]


def _grown_term(run: RunData, before: Span, after: Span) -> Series | None:
    gains = [(np.nan_to_num(one.mean(after).value - one.mean(before).value), one) for one in run.terms]
    gain, term = max(gains, key=lambda pair: pair[0], default=(0, None))
    return term if gain > 0 else None


def _growing_length(run: RunData, returns: Series, length: Series) -> Iterator[Finding]:
    start, late = length.part(0, 0.1), length.part(0.85, 1)
    if not length.mean(late).value > 2 * length.mean(start).value or start[1] >= late[0]:
        return
    steps = excursions.lasts_from(length, length.values > 1.25 * length.mean(start).value) or late
    term, success = _grown_term(run, start, late), run.success
    evidence = joined(length.movement(start, late), term.movement(start, late) if term else None)
    # Longer answers may be better ones. They are not if the return rose with them and success did not.
    is_fault = False
    if success and term and term is not success and z_score(success.within(late), success.within(start)) < 2:
        is_fault = run.outcome.has_learned and not run.outcome.is_solved and not run.is_live
        evidence = joined(evidence, success.movement(start, late))
    advice = "Read some long completions. If they are padded, find the reward function that pays for length."
    yield Finding(is_fault, steps, (term or length).name, evidence, advice, example=run.example(length, late, 0.9))
