"""Whether an answer is right, for `explain` and for the naive ranking beside it."""

from dataclasses import replace

import numpy as np

from benchmarks.faults.simulated import Case
from metrana.explain.stats import changes
from metrana.explain.stats.population import Clause, Population, Slice, centred
from metrana.explain.stats.verdicts import Assessment
from metrana.explain.watching import LIVE_ALPHA, is_lasting_fall

LEAST_OVERLAP = 0.6
LEAST_GUILTY = 0.9


def answer(case: Case, *, given: bool, searched: changes.Search | None = None) -> Assessment:
    """What `explain` concludes, with the window as `at` or without."""
    searched = searched or changes.search(case.population)
    if given:
        return changes.assess_range(case.population, searched, case.first, case.last)[0]
    found = searched.changes
    return max(found, key=lambda change: change.prominence).assessment if found else Assessment("nothing")


def answers(case: Case) -> list[Assessment]:
    """With `at`, and without."""
    searched = changes.search(case.population)
    return [answer(case, given=given, searched=searched) for given in (True, False)]


def watch(population: Population, every: int = 4) -> tuple[bool, bool]:
    """Whether `watch`, looking every few RL steps, would name a cause, and whether `--fail` would stop."""
    names_a_cause = False
    for last in [*range(every - 1, int(population.step[-1]), every), population.step[-1]]:
        rows = population.between(0, last)
        columns = [replace(column, values=column.values[rows]) for column in population.columns]
        so_far = Population(population.step[rows], population.value[rows], columns)
        found = changes.search(so_far, alpha=LIVE_ALPHA).changes
        names_a_cause |= any(change.assessment.findings for change in found)
        if any(is_lasting_fall(so_far, change) for change in found):
            return names_a_cause, True
    return names_a_cause, False


def size_of(case: Case) -> float:
    """How far the guilty episodes moved against the others, in standard deviations of the stretch before the window."""
    population, width = case.population, case.last - case.first + 1
    before, now = population.between(case.first - 2 * width, case.first - 1), population.between(*case[1:3])
    spread = centred(population.value[before], population.step[before]).std()

    def level(rows: np.ndarray) -> float:
        values = population.value[rows]
        if case.guilty is None or case.kind == "mix":
            return values.mean()
        return values[case.guilty[rows]].mean() - values[~case.guilty[rows]].mean()

    return float((level(now) - level(before)) / spread)


def names_the_fault(case: Case, clauses: Slice) -> bool:
    """The slice is made of the guilty columns, and shares most of the window's episodes with the guilty slice."""
    population = case.population
    if case.guilty is None or {population.columns[clause.column].name for clause in clauses} != case.columns:
        return False
    window = population.between(case.first, case.last)
    named, guilty = population.holds(clauses, window), case.guilty[window]
    return bool((named & guilty).sum() >= LEAST_OVERLAP * (named | guilty).sum())


def outcome(case: Case, found: Assessment) -> str:
    """`right`, `partly` (guilty episodes, but too few or by another name), `wrong`, or `silent` (no verdict)."""
    if not found.has_changed or found.periods is None:
        return "silent"
    steps = case.population.step[found.periods.window]
    if steps[0] > case.last or steps[-1] < case.first:
        return "wrong"
    if case.guilty is None:
        return "right" if found.verdict == case.verdict else "wrong"
    if not found.findings or found.findings[0].kind != case.kind:
        return "wrong"
    clauses, window = found.findings[0].clauses, case.population.between(case.first, case.last)
    if names_the_fault(case, clauses):
        return "right"
    named = case.guilty[window][case.population.holds(clauses, window)]
    return "partly" if len(named) and named.mean() >= LEAST_GUILTY else "wrong"


def naive(case: Case) -> tuple[Slice, bool]:
    """The slice whose mean fell most from the equally long stretch before the window, and whether a t test flags it.

    It ranks every category, threshold and environment that has ten episodes on each side. The test is corrected for
    their number.
    """
    from scipy import special

    population, clause_index = case.population, case.population.clause_index
    sides = []
    for rows in (population.between(2 * case.first - case.last - 1, case.first - 1), population.between(*case[1:3])):
        values, size = population.value[rows], len(population.columns[0].levels)
        count, total, squares = (
            np.append(
                clause_index.sums(clause_index.bins[:, rows], each),
                np.bincount(population.environment[rows], each, size),
            )
            for each in (None, values, values**2)
        )
        mean = total / np.maximum(count, 1)
        sides.append((count, mean, (squares / np.maximum(count, 1) - mean**2) / np.maximum(count - 1, 1)))
    usable = (sides[0][0] >= 10) & (sides[1][0] >= 10)
    change = np.where(usable, sides[1][1] - sides[0][1], 0)
    z = np.abs(change) / np.sqrt(np.maximum(sides[0][2] + sides[1][2], 1e-12))
    place = int(change.argmin())
    clause = (
        clause_index.clauses[place]
        if place < len(clause_index.clauses)
        else Clause(0, "in", (place - len(clause_index.clauses),))
    )
    return (clause,), bool(2 * special.ndtr(-z.max()) * usable.sum() < 0.05)
