"""Writing and reading episodes and their attributes."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import metrana
from benchmarks import product, real_shapes
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.processes import WRITE_HEADINGS, Writing, call, cpu_seconds, write, write_rows
from benchmarks.setting import DATABASES, Setting

SECTION = "episodes"

_RETURN = "episode_reward(scale=EPISODE):sum"
_TERMS = [f"terms/t{number}" for number in range(20)]
_PAGE = "A page of 50"


def run(setting: Setting) -> None:
    shapes = {"`episodes`": real_shapes.episodes, "`randomised`, an attribute": real_shapes.randomised}
    rows = (row for name, writing in shapes.items() for row in write_rows(setting, name, writing))
    print_table("Writing, in microseconds of CPU time and bytes a point", WRITE_HEADINGS, rows)
    headings = ["Call", "Database", "CPU time"]
    print_table(
        "Reading `episodes`, in milliseconds", headings, _read_rows(setting, real_shapes.episodes, of_a_million)
    )
    title = "Reading 100,000 episodes with 30 attributes and 20 terms, in milliseconds"
    print_table(title, headings, _read_rows(setting, explained, of_wide_episodes))
    headings = ["Episodes", "Database", "A tenth as long", "Full length", "Ratio"]
    print_table("A page of 50 with its total count as a run grows, in milliseconds", headings, _growth_rows(setting))


def explained(size: float) -> real_shapes.Prepared:
    """What `explain` reads: 100,000 episodes in 1,000 environments, each with 30 attributes and 20 terms of its own."""
    ids, rng, count = [f"env-{slot}" for slot in range(1000)], np.random.default_rng(0), max(int(100 * size), 1)

    def log(run: metrana.Run) -> None:
        for episode in range(count):
            attributes = {f"p{number}": rng.uniform(size=len(ids)) for number in range(29)}
            attributes["terrain"] = rng.choice(["flat", "slope", "stairs"], len(ids))
            run.log_env_attributes(ids, attributes, episode)
            terms = dict(zip(_TERMS, rng.normal(size=(len(_TERMS), len(ids))), strict=True))
            run.log_rl_episode(terms, None, episode * 10 + rng.integers(10, size=len(ids)), episode=episode, env_id=ids)

    return 50 * len(ids) * count, log


def uneven(size: float) -> real_shapes.Prepared:
    """A million episodes that end at random RL steps, so that no two share a row of the episodes table."""
    ids, rng, count = [f"env-{slot}" for slot in range(256)], np.random.default_rng(0), int(1_000_000 * size) // 256 + 1

    def log(run: metrana.Run) -> None:
        for episode in range(count):
            ends = episode * 100 + rng.integers(100, size=len(ids))
            run.log_rl_episode("episode_reward", rng.normal(size=len(ids)), ends, episode=episode, env_id=ids)

    return len(ids) * count, log


def of_a_million(client: Any) -> dict[str, Any]:
    from metrana.query import RLStep, RLStepRange

    chosen = {"filter": "attr(difficulty) > 0.25 AND terminated(scale=EPISODE):max > 0", "group_by": "task"}
    return {
        _PAGE: lambda: client.fetch_rl_episodes(product.RUN, series_summaries=_RETURN, max_episodes=50),
        "The top 50 by return": lambda: client.fetch_rl_episodes(
            product.RUN, order_by=f"{_RETURN} DESC", series_summaries=_RETURN, attributes="task", max_episodes=50
        ),
        "A grouped, filtered curve": lambda: client.aggregate_rl_episodes(
            product.RUN, _RETURN, RLStepRange(), buckets_count=100, **chosen
        ),
        "A curve of quantiles": lambda: client.aggregate_rl_episodes(
            product.RUN, _RETURN, RLStepRange(), buckets_count=64, aggregations=["median", "p05", "p95"]
        ),
        "A curve for each environment": lambda: client.aggregate_rl_env_series(
            product.RUN, _RETURN, RLStepRange(), buckets_count=64, group_by="environment_id"
        ),
        "The environments at an early RL step": lambda: client.fetch_rl_envs(
            product.RUN, at=RLStep(10), completed=True, order_by=f"{_RETURN} ASC", max_environments=50
        ),
    }


def of_one_page(client: Any) -> dict[str, Any]:
    return {_PAGE: of_a_million(client)[_PAGE]}


def of_wide_episodes(client: Any) -> dict[str, Any]:
    from metrana.query import AttributeFilter

    columns = {"attributes": AttributeFilter(), "series_summaries": [f"{name}(scale=EPISODE):sum" for name in _TERMS]}
    return {
        "All of them": lambda: client.fetch_rl_episodes(product.RUN, **columns),
        "The attributes' definitions": lambda: client.list_rl_env_attribute_definitions(product.RUN),
    }


def timed(store: str, questions: Any, repeats: int) -> dict[str, list[float]]:
    """For each question, the milliseconds of CPU time that it took each time."""
    from metrana.query import QueryClient

    found = {}
    with QueryClient(store) as client, warnings.catch_warnings():
        warnings.simplefilter("error")
        for name, ask in questions(client).items():
            ask()  # the first call builds the expression parser
            times: list[float] = []
            while len(times) < repeats or sum(times) < 1000:
                times.append(cpu_seconds(ask) * 1000)
            found[name] = times
    return found


def _read_rows(setting: Setting, writing: Writing, questions: Any) -> Iterator[list[object]]:
    for database in DATABASES:
        store = write(setting.new_store(database), writing, setting.size).store
        for name, times in call(timed, store, questions, setting.repeats).items():
            yield [name, database, Figure(times)]


def _growth_rows(setting: Setting) -> Iterator[list[object]]:
    for name, writing in {"alike": real_shapes.episodes, "uneven": uneven}.items():
        for database in DATABASES:
            stores = [write(setting.new_store(database), writing, setting.size * part).store for part in (0.1, 1)]
            short, long = (Figure(call(timed, store, of_one_page, setting.repeats)[_PAGE]) for store in stores)
            yield [name, database, short, long, ratio(long, short)]
