"""One call for each step, against experiment trackers."""

import json
import subprocess
from collections.abc import Iterator

from benchmarks import loggers, product
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import SCALAR, Shape, Workload

SECTION = "live"

_TRIAL_SECONDS = 1.5
_CONTENDER = 2.5  # a peer that is this much slower than another in its trial is not measured at length


def run(setting: Setting) -> None:
    headings = ["Shape", *DATABASES, "Trackio", "MLflow", "TensorBoardX", "Fastest peer / SQLite"]
    print_table("Live logging, in microseconds a point", headings, _rows(setting))


def _rows(setting: Setting) -> Iterator[list[object]]:
    for shape in [*setting.shapes, SCALAR]:
        workload = Workload(shape, setting.points // 10 if shape is SCALAR else setting.points)
        own = [
            Figure(
                [product.write(setting.new_store(database), workload, product.log_live) for _ in range(setting.repeats)]
            ).times(1e6 / workload.points)
            for database in DATABASES
        ]
        peers = {name: _peer(setting, name, shape, _TRIAL_SECONDS, 1) for name in loggers.NAMES}
        best = min(figure.median for figure in peers.values())
        for name in [name for name, figure in peers.items() if figure.median < best * _CONTENDER]:
            peers[name] = _peer(setting, name, shape, setting.peer_seconds / setting.repeats, setting.repeats)
        fastest = min(peers.values(), key=lambda figure: figure.median)
        yield [f"`{shape.name}`", *own, *peers.values(), ratio(fastest, own[0])]


def _peer(setting: Setting, name: str, shape: Shape, seconds: float, repeats: int) -> Figure:
    arguments = map(str, (name, shape.environments, seconds, repeats, setting.points))
    done = subprocess.run(
        [setting.peers_python, "-m", "benchmarks.loggers", *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return Figure(json.loads(done.stdout.splitlines()[-1])).times(1e6)
