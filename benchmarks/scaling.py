"""The calls that a person waits for, on a run and on one ten times as long; and the portal's views."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks import portal, product
from benchmarks.figures import Figure, in_turns, print_table, ratio
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import SHAPES, Workload
from metrana.query import Episode, QueryClient

_TURNS = 21
REWARD = "reward(scale=ENVIRONMENT_STEP)"
CALLS: dict[str, Callable[[QueryClient, Episode], object]] = {
    "`info`": lambda client, _: client.get_rl_info(product.RUN),
    "A page of the table": lambda client, at: client.fetch_rl_envs(
        product.RUN, at=at, series_summaries=[f"{REWARD}:avg"], max_environments=50
    ),
    "An episode's buckets": lambda client, at: client.fetch_rl_env_float_series_buckets(
        product.RUN, "env-0", REWARD, at=at
    ),
}


def run(setting: Setting) -> None:
    headings = [
        "Shape",
        "Call",
        *(f"{name}{part}" for name in DATABASES for part in ("", ", ten times as long", " ratio")),
    ]
    print_table("Small queries as a run grows, in milliseconds", headings, _rows(setting))


def run_portal(setting: Setting) -> None:
    store = setting.new_store()
    massive = next(shape for shape in SHAPES if shape.name == "massive")
    product.write(store, Workload(massive, setting.points), product.log_bulk)
    views = portal.time_views(store, product.RUN, repeats=setting.repeats)
    rows = ([view, *map(Figure, samples)] for view, samples in views.items())
    headings = ["View", "From the list of runs", "In a new tab, with an empty cache"]
    print_table("The portal on `massive`, in seconds until drawn", headings, rows)


def _rows(setting: Setting) -> Iterator[list[object]]:
    for shape in setting.shapes:
        # The shorter run must hold a whole episode, or the longer one's queries would read more.
        points = max(setting.points // 10, shape.environments * shape.episode_steps * 3 // 2)
        workloads = [Workload(shape, size) for size in (points, points * 10)]
        cells = [_compare(setting, database, workloads) for database in DATABASES]
        for call in CALLS:
            yield [f"`{shape.name}`", call, *(cell for of_database in cells for cell in of_database[call])]


def _compare(setting: Setting, database: str, workloads: list[Workload]) -> dict[str, list[object]]:
    with ExitStack() as clients:
        sides = []
        for workload in workloads:
            product.write(store := setting.new_store(database), workload, product.log_bulk)
            sides.append((clients.enter_context(QueryClient(store)), Episode(int(workload.episodes[-1].min()) // 2)))
        cells: dict[str, list[object]] = {}
        for name, call in CALLS.items():
            asks = [partial(call, *side) for side in sides]
            in_turns(asks, 1)  # warms up
            short, long = (figure.times(1e3) for figure in in_turns(asks, _TURNS))
            cells[name] = [short, long, ratio(long, short)]
        return cells
