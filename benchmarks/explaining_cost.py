"""What `explain`, `find_changes`, `diagnose` and a look at a live run cost."""

import inspect
import statistics
import sys
from collections.abc import Callable, Iterator

import numpy as np
import scipy.special  # noqa: F401  (loading a library is no part of any call)

import metrana
from benchmarks import processes, product, real_shapes
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.setting import DATABASES, Setting
from metrana.query import QueryClient

SECTION = "explain-cost"
_IDS = [f"env-{slot}" for slot in range(1000)]
_HAS_DIAGNOSIS = hasattr(QueryClient, "diagnose")  # an earlier revision may not
_MOST_SECONDS_OF_LOOKS = 120  # only a revision whose every look searches the whole run takes longer

_CALLS: dict[str, Callable[[QueryClient], object]] = {
    "explain": lambda client: client.explain(product.RUN),
    "find_changes": lambda client: client.find_changes(product.RUN)["text"].tolist(),
    "find_changes, of steps": lambda client: client.find_changes(product.RUN, "reward(scale=ENV_STEP):sum"),
    "diagnose": lambda client: client.diagnose(product.RUN),
}


def run(setting: Setting) -> None:
    calls, looks = [], []
    for database in DATABASES:
        processes.write(store := setting.new_store(database), real_shapes.episodes, setting.size)
        calls += _call_rows(
            setting, store, [database, "`episodes`"], ["find_changes", "find_changes, of steps", "diagnose"]
        )
        short, long = (max(int(steps * setting.size), 20) for steps in (100, 1000))
        stores = {steps: setting.new_store(database) for steps in (short, long)}
        for steps, store in stores.items():
            fill(store, steps)
        labels = [database, "30 attributes, 20 terms"]
        calls += _call_rows(setting, stores[long], labels, ["explain", "find_changes", "diagnose"], guilty="attr(p3)")
        for looker in ("watch", "refresh") if _HAS_DIAGNOSIS else ():
            costs = [processes.call(look_costs, stores[steps], looker) for steps in (short, long)]
            for summary in (statistics.median, statistics.mean):
                figures = [Figure([summary(seconds)]) for seconds in costs]
                looks.append([database, looker, summary.__name__, *figures, ratio(*figures[::-1])])
    headings = ["Database", "Run", "Call", "CPU seconds", "Asked again", "Peak MB"]
    print_table("Asking why, of a million episodes", headings, calls)
    headings = ["Database", "Look", "Of the looks", "A tenth as long", "Full length", "Ratio"]
    print_table("CPU seconds of a look at a live run, after each RL step", headings, looks)


def _call_rows(setting: Setting, store: str, labels: list[str], calls: list[str], guilty: str = "") -> Iterator[list]:
    for call in (one for one in calls if _HAS_DIAGNOSIS or one != "diagnose"):
        turns = [processes.call(call_costs, store, call, guilty) for _ in range(setting.repeats)]
        yield [*labels, call, *map(Figure, zip(*turns, strict=True))]


def fill(store: str, steps: int) -> None:
    """Episodes with 30 attributes and 20 terms, 1,000 to an RL step, and a fault in a pair of attributes."""
    random = np.random.default_rng(0)
    with metrana.init(product.RUN, store=store) as log:
        for step in range(steps):
            _log_step(log, random, step, step / steps)


def _log_step(log: metrana.Run, random: np.random.Generator, step: int, progress: float) -> None:
    drawn = {f"p{number}": random.random(len(_IDS)) for number in range(27)}
    drawn |= {name: random.choice(["a", "b", "c"], len(_IDS)) for name in ("terrain", "robot", "gait")}
    terms = random.normal(size=(20, len(_IDS))) + progress
    terms[7] -= 5 * ((drawn["p3"] < 0.3) & (drawn["terrain"] == "c") & (0.7 <= progress < 0.75))
    log.log_env_attributes(_IDS, drawn, step)
    results = {"episode_reward": terms.sum(axis=0), **{f"terms/t{n}": term for n, term in enumerate(terms)}}
    for name, values in results.items():
        log.log_rl_episode(name, values, rl_step=step, episode=step, env_id=_IDS)


def call_costs(store: str, call: str, guilty: str) -> tuple[float, float, float]:
    """The seconds of a client's first call and of its second, and the peak memory. The answer must name `guilty`."""
    answers = []
    with QueryClient(store) as client:
        first, again = (processes.cpu_seconds(lambda: answers.append(_CALLS[call](client))) for _ in range(2))
    if guilty not in str(answers[0]):
        sys.exit(f"the fault was not found:\n{answers[0]}")
    return first, again, processes.peak_megabytes()


def look_costs(store: str, looker: str) -> list[float]:
    """The run goes on, with a look after each RL step, until it is due to be searched whole. The first is not timed."""
    from metrana.alerts.faults import RunWatcher

    random, seconds = np.random.default_rng(1), []
    with metrana.init(product.RUN, store=store, resume_strategy="allow") as log, QueryClient(store) as client:
        watcher = RunWatcher(client, product.RUN, "episode_reward", None, None, 200_000)
        # What the portal asks. A revision without `may_lag` answers anew each time.
        options = {name: True for name in inspect.signature(client.diagnose).parameters if name == "may_lag"}
        look = {
            "watch": lambda: watcher.look(is_live=True),
            "refresh": lambda: (client.diagnose(product.RUN, **options), client.find_changes(product.RUN, **options)),
        }[looker]
        look()
        begun = client.get_rl_info(product.RUN).latest_rl_step + 1
        for step in range(begun, begun + -(-begun // 20)):
            _log_step(log, random, step, 1.0)
            log.flush()
            seconds.append(processes.cpu_seconds(look))
            if sum(seconds) > _MOST_SECONDS_OF_LOOKS:
                break
    return seconds
