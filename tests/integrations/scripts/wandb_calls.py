"""Seeded sequences of `wandb` calls. Run as a program, it makes them with the real library and prints what it kept."""

import json
import random
import struct
import sys
from pathlib import Path

NAMES = ("loss", "train/kl", "train/lr", "eval/return", "eval/length")
_BLOCK, _HEADER = 32768, 7  # of LevelDB's log format, in which an offline run is kept


def make_calls(wandb, seed):
    """Returns the run's step after each call, and its config and its summary at the end."""
    rng, steps, x = random.Random(seed), [], 0
    run = wandb.init(name=f"seed-{seed}", id=f"id{seed}", config={"lr": 0.1, "net": {"width": 8, "depth": 2}})
    if seed % 4 == 1:
        wandb.define_metric("x")
        wandb.define_metric("*", step_metric="x")
    elif seed % 4 == 2:
        wandb.define_metric("eval/*", step_metric="x", summary="max")
        wandb.define_metric("eval/length", summary="min,mean")
        wandb.define_metric("loss", step_metric="x")
        wandb.define_metric("loss", summary="first,last")
    elif seed % 4 == 3:
        wandb.define_metric("inner.a", step_metric="x", summary="min")
        wandb.define_metric("train/kl", step_metric="x", step_sync=False)
        wandb.define_metric("train/lr", summary="none")
    wandb.log({"x": x})
    for _ in range(60):
        data = {name: rng.randrange(100) / 4 for name in rng.sample(NAMES, rng.randrange(4))}
        if rng.random() < 0.3:
            data["inner"] = {"a": rng.randrange(100), "b": {"c": rng.random()}}
        if rng.random() < 0.5:
            data["x"] = x = x + rng.choice([0, 10, 25])
        step = rng.choice([None, None, None, run.step, run.step + 1, run.step + 7, max(run.step - 2, 0)])
        wandb.log(data, step=step, commit=rng.choice([None, None, True, False]))
        steps.append(run.step)
    wandb.config.update({"net": {"width": 16}, "gamma": 0.5}, allow_val_change=True)
    wandb.config.setdefaults({"lr": 0.2, "clip": 3})
    wandb.config.optimiser = "adam"
    wandb.log({"loss": 1.5}, commit=True)
    run.summary["best"] = 7
    result = {"steps": steps, "config": dict(wandb.config), "summary": _plain(run.summary)}
    wandb.log({"loss": 2.5}, commit=False)  # the end of the run commits it
    wandb.finish()
    return result


def _plain(summary):
    if not hasattr(type(summary), "keys"):
        return summary
    return {key: _plain(summary[key]) for key in summary.keys() if not key.startswith("_")}  # noqa: SIM118


def _records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, parts = path.read_bytes(), _HEADER, b""
    while offset + _HEADER <= len(data):
        if (room := _BLOCK - offset % _BLOCK) < _HEADER:
            offset += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        parts, offset = parts + data[offset + _HEADER : offset + _HEADER + length], offset + _HEADER + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def main(folder, seeds):
    import wandb

    results = {}
    for seed in seeds:
        results[seed] = result = make_calls(wandb, seed)
        (path,) = Path(folder).rglob(f"run-id{seed}.wandb")
        records = list(_records(path))
        result["rows"] = [
            {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], map(int, sys.argv[2:]))
