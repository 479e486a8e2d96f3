"""`QueryClient.diagnose`, on one snapshot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from metrana.diagnose import peers, signals
from metrana.diagnose.causes import by_cause
from metrana.diagnose.checks import CHECKS
from metrana.diagnose.diagnosis import Diagnosis, diagnosis_of
from metrana.diagnose.ending import with_ending
from metrana.diagnose.finding import Check, Finding, Unchecked
from metrana.diagnose.outcome import MAY_BE_BROKEN
from metrana.diagnose.reading import RunReader
from metrana.diagnose.run_data import RunData
from metrana.diagnose.timeline import timeline
from metrana.explain.calls import FEWEST_EPISODES_READ
from metrana.explain.lookout import kept_answer
from metrana.explain.source import Source
from metrana.read import checks
from metrana.read.scope import Scope, StoredRun

MAX_EPISODES = 200_000  # by default. More would find fainter faults in a large run, and take longer.


def diagnose(
    scope: Scope, name: str, against: object, given: object, own_checks: object, max_episodes: object, may_lag: object
) -> Diagnosis:
    added = [] if own_checks is None else checks.listed(own_checks)
    if wrong := [one for one in added if not callable(one)]:
        raise checks.wrong_type("each of checks", "a function", wrong[0])
    most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
    roles, may_lag, run = signals.checked(given), checks.flag(may_lag, "may_lag"), scope.run(name)
    others, needs_all_peers = peers.of(scope, run, against), bool(added) or against is not None

    def diagnosis() -> Diagnosis:
        data, sampled, compared = read(
            scope, run, others, roles, most, needs_all_peers=needs_all_peers, defers_terms=not added
        )
        findings, unchecked = examine(data, [*CHECKS, *added])
        findings, is_behind = with_ending(scope, run, findings), data.outcome.lag is not None
        return diagnosis_of(data.name, compared, findings, timeline(data), unchecked, sampled, is_behind)

    def returns() -> Source | None:
        return RunReader(scope, run, roles, most, is_peer=False).source

    if added:  # which may depend on anything
        return diagnosis()
    question = Diagnosis, tuple(roles.items()), most, needs_all_peers
    return kept_answer(scope, [run, *others], question, diagnosis, returns if may_lag else None, most)


def read(
    scope: Scope,
    run: StoredRun,
    others: Sequence[StoredRun],
    given: Mapping[str, str],
    most: int,
    *,
    needs_all_peers: bool = True,
    defers_terms: bool = False,
) -> tuple[RunData, float, list[str]]:
    """The run with its peers, the least fraction of episodes that was read of any of them, and the peers' names."""
    reader = RunReader(scope, run, given, most, is_peer=False)
    # Evaluation and the peers may each take half as much memory as the run itself.
    evaluation = RunReader(scope, run, given, max(most // 2, FEWEST_EPISODES_READ), is_peer=True, evaluation=True)
    # A learner that works from a data set has no other episodes.
    is_offline = evaluation.has_episodes and not reader.has_episodes
    if is_offline:
        reader = RunReader(scope, run, given, most, is_peer=False, evaluation=True)
    data = replace(reader.in_full(defers_terms=defers_terms), changes=reader.listed_changes())
    if evaluation.has_episodes and not is_offline:
        data = replace(data, evaluation=evaluation.outline())

    def with_peers(read: Iterable[RunData]) -> RunData:
        return replace(data, peers=[one for one in read if one.signal("return") and one.axis == data.axis])

    # A small sample shows whether the run is behind its peers, and only then are they worth reading.
    readers: list[RunReader] = []
    outlines: list[RunData] = []
    compared = data
    for other in others:
        readers.append(RunReader(scope, other, given, FEWEST_EPISODES_READ, is_peer=True, evaluation=is_offline))
        outlines.append(readers[-1].outline())
        compared = with_peers(outlines)
        if not needs_all_peers and cannot_be_behind(data, compared.peers, len(others)):
            unread = [one.name for one in others[len(readers) :]]
            return compared, reader.sampled, [one.name for one in compared.peers] + unread
    sampled = reader.sampled
    if compared.outcome.lag or _succeeds_less(compared):
        for one in readers:
            one.widen(most // (2 * len(others)))
        compared = with_peers(one.in_full() for one in readers)
        sampled = min(one.sampled for one in (reader, *readers))
    return compared, sampled, [one.name for one in compared.peers]


def cannot_be_behind(run: RunData, some_peers: Sequence[RunData], peer_count: int) -> bool:
    """Whether these peers settle that the run is healthy beside all of them, so that the rest need not be read."""
    outcome = run.outcome
    # A run that did badly may be level with a peer that did too, and the others then show what was at stake.
    if not outcome.has_learned or outcome.falls or _succeeds_less(replace(run, peers=some_peers)):
        return False
    level = sum(outcome.keeps_up_with(one) for peer in some_peers if (one := peer.signal("return")))
    return level > peer_count // MAY_BE_BROKEN


def _succeeds_less(run: RunData) -> bool:
    if (success := run.success) is None:
        return False
    late = success.part(0.75, 1)
    return any(success.mean(late).value < 0.7 * one.mean(late).value for one in run.namesakes(success))


def examine(data: RunData, all_checks: Sequence[Check]) -> tuple[list[Finding], dict[str, str]]:
    """A finding for each cause, and for each check that lacked its data, what to log."""
    found, unchecked = [], {}
    for check in all_checks:
        name = getattr(check, "__name__", type(check).__name__)
        try:
            # A diverged series overflows, and a comparison with the result is then rightly true or false.
            with np.errstate(all="ignore"):
                for finding in check(data):
                    if not isinstance(finding, Finding):
                        raise checks.wrong_type(f"what the check {name} yields", "a Finding", finding)
                    found.append(replace(finding, check=name))
        except Unchecked as lack:
            unchecked[name] = str(lack)
    return by_cause(found, data.outcome), unchecked
