"""A reward and 20 terms in 4,096 environments through `log_rollout`."""

from collections.abc import Iterator

import numpy as np

import metrana
from benchmarks import processes, product
from benchmarks.figures import Figure, in_turns, print_table, ratio
from benchmarks.setting import DATABASES, Setting

SECTION = "rollouts"

ENVIRONMENTS, TERMS, ROLLOUT_STEPS = 4096, 20, 24
_LENGTHS = (800, 1200)  # of an episode; each environment's first is shorter, so that they do not end together
_ALL_ROLLOUTS = 60  # with keep="all"
_LARGE_AFTER = 60  # rollouts, by when the default has stored its 100 MB and the open episodes are at full length
_FETCHES = 20


class Buffers:
    """Float32 noise, drawn before the clock starts. A trace never sees the same value twice in one episode."""

    def __init__(self, environments: int = ENVIRONMENTS) -> None:
        self._rng = np.random.default_rng(0)
        self._noise = self._rng.standard_normal((1 + TERMS, ROLLOUT_STEPS, environments + 2048), dtype=np.float32)
        self._left = self._rng.integers(1, _LENGTHS[1], environments)
        self.count = 0
        self.values = (1 + TERMS) * ROLLOUT_STEPS * environments  # in each rollout

    def take(self, count: int) -> list[tuple[int, np.ndarray, dict[str, np.ndarray], np.ndarray]]:
        """Each rollout's RL step, rewards, terms and ends."""
        rollouts = []
        for rl_step in range(self.count, self.count + count):
            rewards, *terms = self._noise[..., rl_step % 2048 :][..., : len(self._left)]
            done = np.arange(1, ROLLOUT_STEPS + 1)[:, None] == self._left
            self._left += np.where(done.any(axis=0), self._rng.integers(*_LENGTHS, len(self._left)), 0) - ROLLOUT_STEPS
            rollouts.append((rl_step, rewards, {f"term_{at}": term for at, term in enumerate(terms)}, done))
        self.count += count
        return rollouts


def _log(run: metrana.Run, rollouts: list) -> None:
    for rl_step, rewards, terms, done in rollouts:
        run.log_rollout(rewards, done, rl_step=rl_step, time_axis=0, terms=terms)


def keeping_all(store: str, count: int) -> tuple[float, int]:
    buffers = Buffers()
    rollouts, run = buffers.take(count), metrana.init(product.RUN, store=store, keep="all")
    seconds = processes.cpu_seconds(lambda: (_log(run, rollouts), run.close()))
    return seconds / (count * buffers.values), count * buffers.values


def by_default(store: str, count: int) -> tuple[float, int, float, float]:
    """Timed once the run is large. The peak of memory is read half-way through that, and at the end."""
    buffers, run = Buffers(), metrana.init(product.RUN, store=store)
    _log(run, buffers.take(_LARGE_AFTER))
    run.flush()
    halves, peaks = [buffers.take(count // 2) for _ in range(2)], []
    seconds = processes.cpu_seconds(
        lambda: ([(_log(run, half), peaks.append(processes.peak_megabytes())) for half in halves], run.close())
    )
    return seconds / (count // 2 * 2 * buffers.values), buffers.count * buffers.values, *peaks


def _writing_rows(setting: Setting, memory: list[list[object]]) -> Iterator[list[object]]:
    ways = {'`keep="all"`': (keeping_all, _ALL_ROLLOUTS), "By default": (by_default, 4 * _LARGE_AFTER)}
    for database in DATABASES:
        for name, (function, count) in ways.items():
            samples = []
            for _ in range(setting.repeats):
                store = setting.new_store(database)
                seconds, values, *peaks = processes.call(function, store, max(round(count * setting.size), 2))
                samples.append((seconds * 1e9, product.stored_bytes(store) / values, *peaks))
            times, sizes, *peaks = map(Figure, zip(*samples, strict=True))
            yield [name, database, times, sizes]
        memory.append([database, *peaks])


def _fetching_rows(setting: Setting) -> Iterator[list[object]]:
    from metrana.query import QueryClient

    for database in DATABASES:
        clients = []
        for rollouts in (100, 1000):
            with metrana.init(product.RUN, store=(store := setting.new_store(database)), keep="all") as run:
                _log(run, Buffers(max(round(64 * setting.size), 2)).take(rollouts))
            clients.append(QueryClient(store))
        # The second episode of the short run, and one from the middle of the long one.
        actions = [
            lambda client=client, episode=episode: client.fetch_episode(product.RUN, "env-1", episode)
            for client, episode in zip(clients, (1, 12), strict=True)
        ]
        if any(len(action().traces) != TERMS for action in actions):
            raise RuntimeError("an episode lacks its traces")
        short, long = (figure.times(1000) for figure in in_turns(actions, _FETCHES))
        yield [database, short, long, ratio(long, short)]
        for client in clients:
            client.close()


def run(setting: Setting) -> None:
    memory: list[list[object]] = []
    print_table(
        "A reward and 20 terms, in nanoseconds of CPU time and bytes a value",
        ["Logged as", "Database", "CPU time", "Bytes"],
        _writing_rows(setting, memory),
    )
    print_table("Peak memory by default, in MB", ["Database", "Half-way", "At the end"], memory)
    print_table(
        "`fetch_episode`, in milliseconds",
        ["Database", "2,400 steps", "24,000 steps", "Long / short"],
        _fetching_rows(setting),
    )
