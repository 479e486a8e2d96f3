"""Fuzzes one target with atheris. For each place that fails, an input is saved in build/fuzzing."""

import argparse
import contextlib
import hashlib
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

_UNWATCHED = [f"metrana.{name}" for name in ("diagnose", "explain", "read.frames", "read.sql", "transfer", "write")]

with atheris.instrument_imports(include=["metrana"], exclude=_UNWATCHED):
    from tests.fuzzing import targets

_FOLDER = Path(__file__).parents[2] / "build" / "fuzzing"
_LIMITS = ["-timeout=10", "-rss_limit_mb=2048", "-max_len=4096"]


def main():
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("target", choices=["decoder", "storing", "parser"], help="storing goes on past the decoder")
    parser.add_argument("--seconds", type=int, default=60)
    options, scratch = parser.parse_args(), Path(tempfile.mkdtemp(prefix="metrana-fuzzing-"))
    if options.target == "parser":
        seeds = [text.encode() for text in targets.EXPRESSIONS]
        target, change = targets.parse_expression, targets.with_one_word_changed
    else:
        seeds = [targets.plain_form(*sample) for sample in targets.sample_batches(scratch / "metrana.db").values()]
        target = targets.decode_batch if options.target == "decoder" else targets.StoreBatch(scratch / "metrana.db")
        change = targets.with_one_value_changed
    (corpus := _FOLDER / options.target).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    deadline, faults, tries = time.monotonic() + options.seconds, set(), 0

    def mutate(data, max_size, seed):
        if (rng := random.Random(seed)).random() < 0.7:
            with contextlib.suppress(ValueError, RecursionError):  # it is no JSON, or no text
                return change(data, rng)[:max_size]
        return atheris.Mutate(data, max_size)

    def attempt(data):
        """libFuzzer would stop at the first fault, and never returns, so this ends the process."""
        nonlocal tries
        tries += 1
        try:
            target(data)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            fault = type(error), next(frame[:2] for frame in frames[::-1] if str(_FOLDER.parents[1]) in frame.filename)
            if fault not in faults:
                faults.add(fault)
                (path := _FOLDER / f"{options.target}-fault-{hashlib.sha256(data).hexdigest()[:8]}").write_bytes(data)
                print(f"FAULT {path}\n{traceback.format_exc(limit=-4)}", flush=True)
        if time.monotonic() > deadline:
            shutil.rmtree(scratch)
            print(f"{len(faults)} faults in {tries:,} inputs", flush=True)
            os._exit(bool(faults))

    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *_LIMITS], attempt, custom_mutator=mutate)
    atheris.Fuzz()


main()
