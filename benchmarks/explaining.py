"""How often `explain` is right, beside a naive ranking, and what it costs beside fetching the same episodes."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import metrana
from benchmarks import processes
from benchmarks.faults import identical, scoring, simulated, trained
from benchmarks.faults.simulated import Case
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.setting import DATABASES, Setting
from metrana.explain.stats import changes
from metrana.explain.stats.population import Population
from metrana.query import AttributeFilter, QueryClient

SECTION = "explain"
FIRST_SEED = 8000  # the method was developed on lower seeds
_MODES = ("With `at`", "Without")


def run(setting: Setting) -> None:
    rates(setting.size)
    cost(setting)


def rates(size: float) -> None:
    def seeds(count: int) -> range:
        return range(FIRST_SEED, FIRST_SEED + max(int(count * size), 1))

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


def cost(setting: Setting) -> None:
    def rows() -> Iterator[list[object]]:
        for database in DATABASES:
            for episodes in (100_000, 1_000_000):
                store, count = setting.new_store(database), int(episodes * setting.size)
                fill(store, count)
                # Fetching a million episodes whole is what the sample is there to avoid.
                tasks = ["explain", *(["fetch"] if episodes == 100_000 else [])]
                turns = [[processes.call(measure, store, task) for task in tasks] for _ in range(setting.repeats)]
                times = [Figure([turn[place]["seconds"] for turn in turns]) for place in range(len(tasks))]
                beside = [times[1], ratio(*times)] if len(times) == 2 else ["", ""]
                last = turns[-1][0]
                yield [database, f"{count:,}", times[0], *beside, Figure([last["peak"]]), f"{last['read']:.0%}"]

    headings = ["Database", "Episodes", "`explain`, CPU seconds", "Fetching them", "Ratio", "Peak MB", "Read"]
    print_table("The cost of an explanation", headings, rows())


def fill(store: str, episodes: int) -> None:
    """Episodes with 30 attributes and 20 terms, 1,000 to an RL step, and a fault in a pair of attributes."""
    random, ids, steps = np.random.default_rng(0), [f"env-{slot}" for slot in range(1000)], max(episodes // 1000, 20)
    with metrana.init("run", store=store) as log:
        for step in range(steps):
            drawn = {f"p{number}": random.random(len(ids)) for number in range(27)}
            drawn |= {name: random.choice(["a", "b", "c"], len(ids)) for name in ("terrain", "robot", "gait")}
            terms = random.normal(size=(20, len(ids))) + step / steps
            terms[7] -= 5 * ((drawn["p3"] < 0.3) & (drawn["terrain"] == "c") & (0.7 <= step / steps < 0.75))
            log.log_env_attributes(ids, drawn, step)
            results = {"episode_reward": terms.sum(axis=0), **{f"terms/t{n}": term for n, term in enumerate(terms)}}
            for name, values in results.items():
                log.log_rl_episode(name, values, rl_step=step, episode=step, env_id=ids)


def measure(store: str, task: str) -> dict[str, float]:
    import scipy.special  # noqa: F401  (loading a library is no part of either task)

    found = []
    with QueryClient(store) as client:
        if task == "fetch":
            columns = {"attributes": AttributeFilter(), "series_summaries": ["episode_reward:avg", "terms/*:avg"]}
            return {"seconds": processes.cpu_seconds(lambda: client.fetch_rl_episodes("run", **columns))}
        seconds = processes.cpu_seconds(lambda: found.append(client.explain("run")))
    first = found[0].findings.iloc[0]
    if first["term"] != "terms/t7" or "p3" not in first["condition"]:
        sys.exit(f"the fault was not found:\n{found[0]}")
    return {"seconds": seconds, "peak": processes.peak_megabytes(), "read": found[0].sampled}
