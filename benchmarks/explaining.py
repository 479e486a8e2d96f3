"""How often `explain` is right, beside a naive ranking."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.faults import identical, scoring, simulated, trained
from benchmarks.faults.simulated import Case
from benchmarks.figures import print_table
from benchmarks.setting import Setting
from metrana.explain.stats import changes
from metrana.explain.stats.population import Population

SECTION = "explain"
FIRST_SEED = 8000  # the method was developed on lower seeds
_MODES = ("With `at`", "Without")


def run(setting: Setting) -> None:
    def seeds(count: int) -> range:
        return range(FIRST_SEED, FIRST_SEED + max(int(count * setting.size), 1))

    headings = ["Fault", "Size", "Runs", *(f"{mode}: right / partly / wrong" for mode in _MODES), "Naive: right"]
    healthy = [
        *_healthy_rows("simulated", simulated.simulate, simulated.HEALTHY, seeds(100)),
        *_healthy_rows("trained", trained.train, trained.HEALTHY, seeds(75)),
    ]
    print_table("False alarms", ["Healthy runs", "Runs", *_MODES, "Naive"], healthy)
    print_table("Simulated faults", headings, _fault_rows(simulated.simulate, simulated.FAULTS, seeds(100)))
    unseen = tuple(name for name in trained.FAULTS if name not in trained.TUNED_ON)
    for title, names in (("not tuned on", unseen), ("tuned on", trained.TUNED_ON)):
        print_table(f"Faults in real trainings, {title}", headings, _fault_rows(trained.train, names, seeds(25)))
    headings = ["Task", "Course", "Runs", "`explain` names a cause", "`watch` names one", "`watch --fail` stops"]
    print_table("Trainings of identical environments", headings, _identical_rows(seeds(100)))
    if folder := os.environ.get("RL_TRAINED_AGENTS"):
        blamed = [_names_a_cause(population) for _, population in identical.public_runs(Path(folder))]
        print_table("DLR-RM/rl-trained-agents", ["Runs", "An environment is blamed"], [[len(blamed), sum(blamed)]])


def _names_a_cause(population: Population) -> bool:
    return any(change.assessment.findings for change in changes.search(population).changes)


def _identical_rows(seeds: range) -> Iterator[list]:
    for task in identical.TASKS:
        by_course: dict[str, list[tuple[bool, ...]]] = {}
        for seed in seeds:
            population = identical.with_idle_attributes(identical.train(task, seed), seed)
            alarms = _names_a_cause(population), *scoring.watch(population)
            by_course.setdefault(identical.outcome(population), []).append(alarms)
        for course, runs in sorted(by_course.items()):
            yield [task, course, len(runs), *np.sum(runs, axis=0).tolist()]


def _healthy_rows(kind: str, make: Callable[[str, int], Case], names: tuple[str, ...], seeds: range) -> Iterator[list]:
    for name in names:
        alarms = np.zeros(3)
        for seed in seeds:
            case = make(name, seed)
            alarms += [*(found.verdict != "nothing" for found in scoring.answers(case)), scoring.naive(case)[1]]
        yield [f"{kind}: {name}", len(seeds), *(f"{count / len(seeds):.0%}" for count in alarms)]


def _fault_rows(make: Callable[[str, int], Case], names: tuple[str, ...], seeds: range) -> Iterator[list]:
    for name in names:
        outcomes, naive, sizes = [Counter(), Counter()], 0, []
        for seed in seeds:
            case = make(name, seed)
            for counter, found in zip(outcomes, scoring.answers(case), strict=True):
                counter[scoring.outcome(case, found)] += 1
            naive += scoring.names_the_fault(case, scoring.naive(case)[0])
            sizes.append(scoring.size_of(case))
        cells = (
            " / ".join(f"{counter[outcome] / len(seeds):.0%}" for outcome in ("right", "partly", "wrong"))
            for counter in outcomes
        )
        yield [name, f"{np.median(sizes):+.1f}", len(seeds), *cells, f"{naive / len(seeds):.0%}"]
