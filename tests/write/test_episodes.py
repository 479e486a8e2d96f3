"""EPISODE points and the episodes table. `Stored` checks the table against the points whenever it reads a run."""

import numpy as np
import pytest

from metrana.model.series import Scale
from metrana.query import QueryClient, RLStepRange
from metrana.store import tables
from metrana.write.calls.episode_calls import log_episode_rows
from metrana.write.calls.validation import series_identity
from metrana.write.control import control_of
from tests.query.conftest import SEEDS
from tests.test_views import rows as view_rows
from tests.write.stored import Stored, reading

IDS = ("a", "b", "c")
NAMES = [f"r{number}" for number in range(10)]  # more than share a row
ODD = np.array([0x7FF8000000000001, -(2**63), 0x7FF0000000000000, -1]).view(np.float64)


def count_rows(store, table):
    with reading(store) as connection:
        return len(connection.execute(table.select()).all())


class History:
    """Series that keep to no common clock, and results that come late, twice, together and apart."""

    def __init__(self, run, rng):
        self.run, self.rng, self.rl_step, self.results = run, rng, 0, {}
        self.clocks = {}  # for each series, each step's (rl_step, episode, env_step)

    def log_steps(self):
        rng, key = self.rng, (str(self.rng.choice(["x", "y"])), bool(self.rng.random() < 0.3))
        ends, size, gap = rng.choice([0, 0.2, 1]), rng.choice([1, 4]), int(rng.choice([1, 1, 3]))
        for _ in range(rng.choice([1, 5])):
            clock = self.clocks.setdefault(key, [])
            for _ in range(size):
                _, episode, env_step = clock[-1] if clock else (0, 0, 0)
                ended = rng.random() < ends
                clock.append(
                    (self.rl_step, episode + gap, gap - 1) if ended else (self.rl_step, episode, env_step + gap)
                )
            _, episode, env_step = np.tile(np.array(clock[-size:]).T[:, None], (1, len(IDS), 1))
            place = {"episode": episode, "env_step": env_step, "env_id": IDS, "evaluation": key[1]}
            self.run.log_rl_environment_step(key[0], np.ones(episode.shape), self.rl_step, **place)
            self.rl_step += int(rng.choice([0, 1, 1]))

    def log_results(self):
        rng, evaluation = self.rng, bool(self.rng.random() < 0.2)
        names, count = rng.permutation(NAMES)[: rng.choice([1, 2, 10])].tolist(), rng.choice([1, 6])
        slots, episodes = rng.integers(len(IDS), size=count), rng.integers(12, size=count)
        rl_steps, values = rng.integers(self.rl_step + 1, size=count), rng.random((len(names), count))
        values = np.where(rng.random(values.shape) < 0.1, rng.choice(ODD, values.shape), values)
        series = tuple(series_identity(name, Scale.EPISODE, None, evaluation) for name in names)
        timestamp = int(rng.integers(2)) + 10**12
        control_of(self.run).log(
            log_episode_rows, series, values, IDS, slots, episodes, rl_steps, np.full(count, timestamp)
        )
        for (row, at), bits in np.ndenumerate(values.view(np.int64)):
            stream = names[row] + "{evaluation=true}" * evaluation, IDS[slots[at]]
            self.results[(*stream, episodes[at])] = rl_steps[at], bits

    def rewind(self):
        """Returns the results that should have moved."""
        self.rl_step = k = int(self.rng.integers(self.rl_step // 2, self.rl_step + 1))
        control_of(self.run).reopen(rewind_to_rl_step=k)
        self.clocks = {key: [step for step in clock if step[0] <= k] for key, clock in self.clocks.items()}
        moved = {key: point for key, point in self.results.items() if point[0] > k}
        self.results = {key: point for key, point in self.results.items() if key not in moved}
        return moved


def results_of(stored):
    return {
        (*stream, episode): (rl_step, np.float64(value).view(np.int64))
        for stream, points in stored.episodes.items()
        for episode, (rl_step, value) in points.items()
    }


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_the_table_stays_true_through_replacements_and_rewinds(run, store, seed):
    history, moved = History(run, np.random.default_rng(seed)), []
    for turn in history.rng.random(90):
        if turn < 0.05:
            moved.append(history.rewind())
            assert results_of(Stored(store)) == history.results
        elif turn < 0.3:
            run.flush()
        elif turn < 0.6:
            history.log_results()
        else:
            history.log_steps()
    run.close()

    stored = Stored(store)
    assert results_of(stored) == history.results
    with QueryClient(store) as client:
        siblings = [name for name in client.fetch_runs(include_siblings=True)["name"] if name != "run"]
        in_siblings = [results_of(Stored(store, name)) for name in sorted(siblings)]
        assert list(filter(None, in_siblings)) == list(filter(None, moved))
        for evaluation in (False, True):
            listed = client.fetch_rl_episodes("run", evaluation=evaluation).to_numpy().tolist()
            query = "SELECT environment_id, episode, first_rl_step, last_rl_step FROM metrana_episodes"
            query += f" WHERE run = 'run' AND evaluation = {evaluation:d} ORDER BY 1, 2"
            assert list(map(list, view_rows(store, query))) == listed


def test_the_view_gives_each_episode_its_length_while_it_runs_and_after(run, store):
    query = "SELECT episode, first_rl_step, last_rl_step, length, completed FROM metrana_episodes ORDER BY 1"
    run.log_rl_environment_step("r", [1, 1], 3, episode=0, auto_start_from_one=True)
    run.flush()
    run.log_rl_environment_step("r", [1, 1, 1], 4, episode=0)
    run.flush()
    assert view_rows(store, query) == [(0, 3, 4, 5, 0)]
    run.log_rl_environment_step("r", 1, 6, episode=1)
    run.log_rl_episode("return", 5, 5, episode=0)
    run.log_rl_episode("return", 5, 7, episode=2)
    run.flush()
    assert view_rows(store, query) == [(0, 3, 5, 5, 1), (1, 6, 6, 1, 0), (2, 7, 7, None, 1)]


@pytest.mark.parametrize("per_rl_step", [1, 16, 10**9])
def test_episodes_that_are_alike_share_rows(run, store, per_rl_step, only_explicit_flushes):
    episodes = np.arange(5000)
    for part in np.split(episodes, 20):
        run.log_rl_environment_step("r", part, part // per_rl_step, episode=part)
        run.flush()
    run.close()

    Stored(store)
    assert count_rows(store, tables.episodes) <= {1: 100, 16: 22, 10**9: 3}[per_rl_step]
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes("run")
        within = client.fetch_rl_episodes("run", x_range=RLStepRange(low := 17 * (per_rl_step < 100), 70))
    assert frame["episode"].tolist() == episodes.tolist()
    assert frame["first_rl_step"].tolist() == frame["last_rl_step"].tolist() == (episodes // per_rl_step).tolist()
    assert within["episode"].tolist() == [episode for episode in episodes if low <= episode // per_rl_step <= 70]


def test_results_that_are_logged_together_share_a_row(run, store, only_explicit_flushes):
    for episode in range(5):
        run.log_rl_episode(
            {"return": [1, 2, 3], "length": [4, 5, 6]}, None, 0, episode=episode, env_id=IDS, timestamp=10**12
        )
        run.log_rl_episode("won", [0, 1, 0], 0, env_id=IDS, timestamp=10**12)
    run.close()
    assert len(results_of(Stored(store))) == 45 and count_rows(store, tables.results) == 15


def test_the_highest_episode_numbers_are_kept_apart(run, store):
    ids = [f"env-{slot}" for slot in range(1100)]  # with these, a pair of numbers does not fit one integer
    for episode in (2**53 - 1, 2**53):
        run.log_rl_environment_step("r", np.ones(len(ids)), 0, episode=episode, env_id=ids)
        run.log_rl_episode("return", np.ones(len(ids)), 0, episode=episode, env_id=ids)
        run.flush()
    with QueryClient(store) as client:
        frame = client.fetch_rl_episodes("run", completed=True, series_summaries="return:sum")
    assert frame["episode"].tolist() == [2**53 - 1, 2**53] * len(ids) and frame.iloc[:, -1].sum() == 2 * len(ids)
