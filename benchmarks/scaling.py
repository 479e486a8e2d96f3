"""The calls that a person waits for, on a run and on one ten times as long; and the portal's views."""

from collections.abc import Callable, Iterator

from benchmarks import portal, product
from benchmarks.figures import Figure, print_table, ratio, repeated
from benchmarks.setting import DATABASES, Setting
from benchmarks.workloads import SHAPES, Shape, Workload
from metrana.query import Episode, QueryClient

_REWARD = "reward(scale=ENVIRONMENT_STEP)"
_CALLS: dict[str, Callable[[QueryClient, Episode], object]] = {
    "`info`": lambda client, _: client.get_rl_info(product.RUN),
    "A page of the table": lambda client, at: client.fetch_rl_envs(
        product.RUN, at=at, series_summaries=[f"{_REWARD}:avg"], max_environments=50
    ),
    "An episode's buckets": lambda client, at: client.fetch_rl_env_float_series_buckets(
        product.RUN, "env-0", _REWARD, at=at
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
        short, long = (_times(setting, shape, size) for size in (points, points * 10))
        for call in _CALLS:
            pairs = [(short[database, call], long[database, call]) for database in DATABASES]
            yield [f"`{shape.name}`", call, *(cell for a, b in pairs for cell in (a, b, ratio(b, a)))]


def _times(setting: Setting, shape: Shape, points: int) -> dict[tuple[str, str], Figure]:
    workload, figures = Workload(shape, points), {}
    at = Episode(int(workload.episodes[-1].min()) // 2)
    for database in DATABASES:
        store = setting.new_store(database)
        product.write(store, workload, product.log_bulk)
        with QueryClient(store) as client:
            for name, call in _CALLS.items():
                call(client, at)
                figures[database, name] = repeated(lambda: call(client, at), 15).times(1e3)  # noqa: B023
    return figures
