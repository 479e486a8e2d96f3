"""The four shapes of one series against the first release, to show that no figure of theirs has become worse."""

from collections.abc import Iterator
from functools import partial

from benchmarks import footprint, product, scaling
from benchmarks.figures import Figure, in_turns, print_table, ratio
from benchmarks.releases import call
from benchmarks.setting import Setting
from benchmarks.workloads import Shape, Workload
from metrana.query import Episode, EpisodeRange, QueryClient, RLStepRange

SECTION = "one-series"


def run(setting: Setting) -> None:
    headings = ["Shape", "Measure", "Now", "First release", "First / now"]
    print_table("One series, on SQLite", headings, (row for shape in setting.shapes for row in _rows(setting, shape)))


def _rows(setting: Setting, shape: Shape) -> Iterator[list[object]]:
    def turn(first: bool) -> dict[str, float]:
        stores = [setting.new_store() for _ in range(3)]
        peak = call(first, footprint.peak_growth, stores.pop(), shape, setting.points // 2)
        return {**call(first, _measure, *stores, shape, setting.points), "Peak memory, MB": peak / 1e6}

    sides = list(zip(*([turn(False), turn(True)] for _ in range(setting.repeats)), strict=True))
    for name in sides[0][0]:
        now, before = (Figure([one[name] for one in side]) for side in sides)
        yield [f"`{shape.name}`", name, now, before, ratio(before, now)]


def _measure(live: str, bulk: str, shape: Shape, points: int) -> dict[str, float]:
    workload = Workload(shape, points)
    found = {
        "Live calls, ns a point": product.write(live, workload, product.log_live) * 1e9 / workload.points,
        "Rollouts, ns a point": product.write(bulk, workload, product.log_bulk) * 1e9 / workload.points,
    }
    with QueryClient(bulk) as client:
        curve = partial(client.aggregate_rl_env_series, product.RUN, f"{scaling.REWARD}:avg", buckets_count=200)
        middle = Episode(int(workload.episodes[-1].min()) // 2)
        asks = {
            "A curve by episode": partial(curve, EpisodeRange()),
            "A curve by RL step": partial(curve, RLStepRange()),
            **{name: partial(ask, client, middle) for name, ask in scaling.CALLS.items()},
        }
        for name, ask in asks.items():
            ask()
            found[f"{name}, ms"] = in_turns([ask], 21, patience=1)[0].median * 1e3
    return found
