"""Reading a sweep of 1,000 runs, against the first release."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks import real_shapes
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.releases import call
from benchmarks.setting import DATABASES, Setting
from metrana.query import AttrFilter, AttributeFilter, QueryClient, RLStepRange

SECTION = "sweep"


def run(setting: Setting) -> None:
    rows = []
    for database in DATABASES:
        stores = {first: setting.new_store(database) for first in (False, True)}
        for first, store in stores.items():
            call(first, real_shapes.sweep, store, setting.size)
        for name, question in (("`compare_runs`, 10 groups", _compare), ("`fetch_runs`, sorted, 30 attributes", _list)):
            turns = [
                [call(first, _timed, question, store) for first, store in stores.items()]
                for _ in range(setting.repeats)
            ]
            np.testing.assert_allclose(*(answer for _, answer in turns[0]), rtol=1e-9, atol=1e-12)
            now, before = (Figure([seconds for seconds, _ in side]) for side in zip(*turns, strict=True))
            rows.append([name, database, now, before, ratio(before, now)])
    print_table("A sweep, in seconds", ["Question", "Database", "Now", "First release", "First / now"], rows)


def _timed(question: Callable[[QueryClient], pd.DataFrame], store: str) -> tuple[float, list[list[float]]]:
    with QueryClient(store) as client:
        began = time.perf_counter()
        answer = question(client)
        return time.perf_counter() - began, answer.to_numpy(float).tolist()


def _compare(client: QueryClient) -> pd.DataFrame:
    groups = {name: AttrFilter("sys/experiment") == name for name in client.list_experiments()}
    return client.compare_runs(groups, "episode_reward(scale=EPISODE):avg", RLStepRange())


def _list(client: QueryClient) -> pd.DataFrame:
    return client.fetch_runs(order_by="attr(config/p0) DESC", attributes=AttributeFilter("config/")).filter(
        like="config/"
    )
