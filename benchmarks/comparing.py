"""Reading a sweep of 1,000 runs."""

from collections.abc import Callable

import pandas as pd

from benchmarks import real_shapes
from benchmarks.figures import Figure, print_table
from benchmarks.processes import call, cpu_seconds
from benchmarks.setting import DATABASES, Setting
from metrana.query import AttrFilter, AttributeFilter, QueryClient, RLStepRange

SECTION = "sweep"


def run(setting: Setting) -> None:
    rows = []
    for database in DATABASES:
        call(real_shapes.sweep, store := setting.new_store(database), setting.size)
        for name, question in (("`compare_runs`, 10 groups", _compare), ("`fetch_runs`, sorted, 30 attributes", _list)):
            rows.append([name, database, Figure([call(_timed, question, store) for _ in range(setting.repeats)])])
    print_table("A sweep, in seconds", ["Question", "Database", "CPU time"], rows)


def _timed(question: Callable[[QueryClient], pd.DataFrame], store: str) -> float:
    with QueryClient(store) as client:
        return cpu_seconds(lambda: question(client))


def _compare(client: QueryClient) -> pd.DataFrame:
    groups = {name: AttrFilter("sys/experiment") == name for name in client.list_experiments()}
    return client.compare_runs(groups, "episode_reward(scale=EPISODE):avg", RLStepRange())


def _list(client: QueryClient) -> pd.DataFrame:
    return client.fetch_runs(order_by="attr(config/p0) DESC", attributes=AttributeFilter("config/")).filter(
        like="config/"
    )
