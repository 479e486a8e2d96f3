"""Diagnoses a folder of trainings, and prints how often the answer was right."""

import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.diagnosis import records, thresholds
from benchmarks.diagnosis.finding import Finding
from benchmarks.diagnosis.records import Record, key_of
from benchmarks.figures import print_table
from metrana.query import QueryClient


def diagnose(client: QueryClient, run: str) -> list[Finding]:
    found = client.diagnose(run).findings[list(Finding._fields)].astype(object).fillna("")
    return [Finding(*row) for row in found.itertuples(index=False)]


METHODS = {"diagnose": diagnose, "thresholds": thresholds.diagnose}


@dataclass(frozen=True)
class Answer:
    """What one method said of one run."""

    record: Record
    run: str
    hurt: bool
    findings: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    @property
    def is_right(self) -> bool:
        return bool(self.findings) and self.findings[0].names(self.record.causes)

    @property
    def is_wrong(self) -> bool:
        return bool(self.faults) and not self.faults[0].names(self.record.causes)

    @property
    def has_stray_fault(self) -> bool:
        return any(not fault.names(self.record.causes) for fault in self.faults)

    @property
    def miss(self) -> str:
        if self.record.twin is None:
            return "false alarm" if self.faults else ""
        if self.is_wrong:
            return "wrong cause" if self.hurt else "wrong cause, unhurt"
        return "not named" if self.hurt and not self.is_right else ""


def score(
    folder: Path, *, unseen: bool = False, only: str = "", methods: Sequence[str] = tuple(METHODS), cost: bool = False
) -> None:
    known = records.load(folder)
    chosen = [record for key, record in known.items() if record.unseen == unseen and only in key]
    if not chosen:
        raise SystemExit(f"{folder} holds no such trainings; generate them first")
    twins = {record.key: key_of(record.trainer, record.task, record.twin) for record in chosen if record.twin}
    if absent := sorted(set(twins.values()) - set(known)):
        raise SystemExit(f"harm is measured against {', '.join(absent)}, which {folder} lacks; generate them first")
    answers: dict[str, list[Answer]] = {method: [] for method in methods}
    for record in chosen:
        twin = known[twins[record.key]] if record.twin else None
        with QueryClient(str(folder / f"{record.key}.db")) as client:
            for run in record.curves:
                hurt = twin is not None and record.was_hurt(run, twin)
                for method in methods:
                    answers[method].append(Answer(record, run, hurt, METHODS[method](client, run)))
    columns, kind = list(answers.values()), "unseen" if unseen else "seen"
    print_table(f"Each {kind} case", ["Case", "Runs", "Hurt", *methods], _case_rows(chosen, columns))
    print_table(f"Misses of {methods[0]}", ["Case", "Run", "Miss", "Expected", "First finding"], _misses(columns[0]))
    print_table(f"Diagnosis of the {kind} trainings", ["", "Target", *methods], _target_rows(columns))
    if cost:
        headings = ["`diagnose` over `explain`", "Target", "Runs", "Median", "Highest", "Runs over the target"]
        print_table("The cost of a diagnosis", headings, _cost_rows(folder, chosen))


def _rate(outcomes: Sequence[bool]) -> str:
    return f"{np.mean(outcomes):.1%} ({sum(outcomes)} of {len(outcomes)})" if outcomes else "no runs"


def _target_rows(columns: list[list[Answer]]) -> Iterator[list[str]]:
    hurt = [[answer for answer in column if answer.hurt] for column in columns]
    faulty = [[answer for answer in column if answer.record.twin] for column in columns]
    healthy = [[answer for answer in column if not answer.record.twin] for column in columns]
    rows: list[tuple[str, str, list[list[Answer]], Callable[[Answer], bool]]] = [
        ("The first finding is the cause, where a fault hurt", "85%", hurt, lambda a: a.is_right),
        ("The same, and it is given as a fault", "", hurt, lambda a: a.is_right and bool(a.faults)),
        ("The first finding is a wrong cause, given as a fault", "At most 5%", faulty, lambda a: a.is_wrong),
        ("Any of the faults given is not the cause", "", faulty, lambda a: a.has_stray_fault),
        ("Any fault in a healthy run", "At most 2%", healthy, lambda a: bool(a.faults)),
    ]
    for title, target, among, holds in rows:
        yield [title, target, *(_rate([holds(answer) for answer in column]) for column in among)]


def _case_rows(chosen: list[Record], columns: list[list[Answer]]) -> Iterator[list[object]]:
    for record in chosen:
        own = [[answer for answer in column if answer.record is record] for column in columns]
        if record.twin:
            cells = [f"{sum(a.is_right for a in each)} right, {sum(a.is_wrong for a in each)} wrong" for each in own]
        else:
            cells = [f"{sum(bool(a.faults) for a in each)} alarms" for each in own]
        yield [record.key, len(record.curves), sum(a.hurt for a in own[0]) if record.twin else "healthy", *cells]


def _misses(answers: list[Answer]) -> Iterator[list[object]]:
    for answer in answers:
        if answer.miss:
            record = answer.record
            expected = " or ".join(record.causes) or ("no check names it" if record.twin else "no fault")
            if record.would_show:
                expected += f" (it would show in {record.would_show})"
            yield [record.key, answer.run, answer.miss, expected, answer.findings[0] if answer.findings else "none"]


def _cost_rows(folder: Path, chosen: list[Record]) -> Iterator[list[object]]:
    """On the first run of each case. Memory is the peak that Python and NumPy allocate during the call."""
    ratios = []
    for record in chosen:
        place = str(folder / f"{record.key}.db"), next(iter(record.curves))
        ratios.append(_cost(QueryClient.diagnose, *place) / _cost(QueryClient.explain, *place))
    for title, each in zip(("CPU time", "Peak memory"), np.transpose(ratios), strict=True):
        yield [title, "At most 2x", len(each), f"{np.median(each):.2f}x", f"{each.max():.2f}x", (each > 2).sum()]


def _cost(method: Callable[[QueryClient, str], object], store: str, run: str) -> np.ndarray:
    def call() -> None:
        with QueryClient(store) as client:  # a new one, which has kept no answer
            method(client, run)

    call()  # imports are no part of either call
    began = time.process_time()
    call()
    seconds = time.process_time() - began
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([seconds, peak])
