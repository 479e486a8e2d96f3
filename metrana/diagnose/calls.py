"""`QueryClient.diagnose`, on one snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from metrana.diagnose import peers, signals
from metrana.diagnose.causes import by_cause
from metrana.diagnose.checks import CHECKS
from metrana.diagnose.diagnosis import Diagnosis, diagnosis_of
from metrana.diagnose.finding import Check, Finding, Unchecked
from metrana.diagnose.reading import RunReader
from metrana.diagnose.run_data import RunData
from metrana.diagnose.timeline import timeline
from metrana.explain.calls import FEWEST_EPISODES_READ
from metrana.read import checks
from metrana.read.scope import Scope


def diagnose(
    scope: Scope, run: str, against: object, given: object, own_checks: object, max_episodes: object
) -> Diagnosis:
    added = [] if own_checks is None else checks.listed(own_checks)
    if wrong := [one for one in added if not callable(one)]:
        raise checks.wrong_type("each of checks", "a function", wrong[0])
    most = checks.integer(max_episodes, "max_episodes", FEWEST_EPISODES_READ)
    data, sampled = read(scope, run, against, signals.checked(given), most)
    findings, unchecked = examine(data, [*CHECKS, *added])
    return diagnosis_of(data.name, [one.name for one in data.peers], findings, timeline(data), unchecked, sampled)


def read(scope: Scope, name: str, against: object, given: Mapping[str, str], most: int) -> tuple[RunData, float]:
    """The run with its peers, and the least fraction of episodes that was read of any of them."""
    run = scope.run(name)
    reader = RunReader(scope, run, given, most, is_peer=False)
    data = replace(reader.in_full(), changes=reader.listed_changes())
    changed = {one.subject for one in data.events if one.kind == "config"}
    others = peers.seeds(scope, run, changed) if against is None else peers.named(scope, run, against)
    # Together they may take half as much memory as the run itself.
    readers = [
        RunReader(scope, one, given, max(most // (2 * len(others)), FEWEST_EPISODES_READ), is_peer=True)
        for one in others
    ]
    outlines = [
        (one, outline) for one in readers if (outline := one.outline()).signal("return") and outline.axis == data.axis
    ]
    data = replace(data, peers=[outline for _, outline in outlines])
    if data.outcome.lag:
        data = replace(data, peers=[one.in_full() for one, _ in outlines])
    return data, reader.sampled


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
