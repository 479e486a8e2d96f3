"""Trains the cases that a folder lacks."""

import importlib
import pkgutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.diagnosis.case import Case, Trial
from benchmarks.diagnosis.records import Record, key_of


def cases(unseen: bool, modules: Sequence[str] = ()) -> Iterator[Case]:
    package = importlib.import_module(f"benchmarks.diagnosis.{'unseen' if unseen else 'seen'}")
    for name in modules or [module.name for module in pkgutil.iter_modules(package.__path__)]:
        yield from getattr(importlib.import_module(f"{package.__name__}.{name}"), "CASES", ())


def generate(folder: Path, *, unseen: bool = False, modules: Sequence[str] = (), only: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for case in cases(unseen, modules):
        key = key_of(case.trainer, case.task, case.name)
        if only not in key or (folder / f"{key}.json").exists():
            continue
        # The record is written last, so a store without one was interrupted.
        for leftover in folder.glob(f"{key}.db*"):
            leftover.unlink()
        began, store = time.process_time(), str(folder / f"{key}.db")
        for seed in case.peers:
            case.train(Trial(store, seed))
        trials = [Trial(store, seed) for seed in case.seeds]
        curves = {trial.run_name: [float(value) for value in case.train(trial)] for trial in trials}
        record = Record(case.trainer, case.task, case.name, case.twin, [*case.causes], case.would_show, unseen, curves)
        record.save(folder)
        finals = " ".join(f"{record.final(run):.3g}" for run in curves)
        print(f"{key}: ended at {finals}, in {time.process_time() - began:.0f} CPU seconds", flush=True)
