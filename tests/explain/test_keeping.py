"""What a client keeps is what a new client would find, and a look at a live run does not grow with the run."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metrana
from metrana.explain import lookout, watching
from metrana.explain.stats import changes
from metrana.explain.watching import Watcher
from metrana.query import NoMatchingAttributeWarning, QueryClient, RLStepRange
from metrana.read import keeping
from tests.explain import runs

IDS = runs.IDS[:16]


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


@pytest.fixture
def searched(monkeypatch):
    """The number of episodes in each search."""
    sizes, search = [], changes.search

    def counted(population, **options):
        sizes.append(len(population.step))
        return search(population, **options)

    monkeypatch.setattr(changes, "search", counted)
    return sizes


@pytest.fixture
def few_are_newest(monkeypatch):
    """So that a run of a few thousand episodes is a long one."""
    for module in (lookout, watching):
        monkeypatch.setattr(module, "NEWEST_EPISODES", 100)


def answers(client):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        listed = client.find_changes("run")
        found = [listed.to_json(), listed.attrs, client.diagnose("run").to_dict(), client.explain("run").to_dict()]
    return found, [str(one.message) for one in given]


def fresh_answers(store):
    with QueryClient(store) as client:
        return answers(client)


class Training:
    """A run, and each thing that can befall it. Every one changes some answer."""

    def __init__(self, store, random):
        self._store, self._random = store, random
        self._begin()

    def _begin(self):
        self.run, self._steps = metrana.init("run", store=self._store, experiment_name="seeds"), 0
        self.run.log_env_attributes(IDS, {"side": ["left", "right"] * 8}, 0)
        self._log(self.run, range(16), IDS, lambda step: -6 * (step >= 10) * (np.arange(16) % 2))
        self._steps = 16

    def _log(self, run, steps, ids=IDS, shift=lambda step: 0):
        runs.returns(run, shift, steps=steps, seed=int(self._random.integers(2**30)), ids=ids)
        run.flush()

    def more_steps(self):
        self._steps += 2
        self._log(self.run, range(self._steps - 2, self._steps))

    def late_batch(self):
        with metrana.init("run", store=self._store, resume_strategy="allow") as other:
            self._log(other, range(8, 12), [f"late-{self._random.integers(2**30)}"])

    def replaced_results(self):
        self._log(self.run, [11], shift=lambda step: np.where(np.arange(16) == 3, np.nan, -3))

    def replaced_attributes(self):
        self.run.log_env_attributes(IDS, {"side": ["up", "down"] * 8}, 0)
        self.run.flush()

    def rewind(self):
        self.run.close()
        self._steps -= 1
        self.run = metrana.init("run", store=self._store, rewind_to_rl_step=self._steps - 1)

    def remade(self):
        self.run.close()
        metrana.delete_run("run", store=self._store)
        self._begin()

    def new_peer(self):
        with metrana.init(f"peer-{self._random.integers(2**30)}", store=self._store, experiment_name="seeds") as peer:
            self._log(peer, range(16), shift=lambda step: step)

    EVENTS = (more_steps, late_batch, replaced_results, replaced_attributes, rewind, remade, new_peer)


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
@pytest.mark.slow
def test_a_kept_answer_is_the_fresh_one_whatever_befalls_the_run(store, searched):
    random = np.random.default_rng(0)
    training = Training(store, random)
    with QueryClient(store) as client:
        earlier = answers(client)
        # The run is first remade with as many batches as it had, so that only its uid tells the two apart.
        for event in [Training.remade, *random.permutation(Training.EVENTS), lambda training: training.run.close()]:
            event(training)
            searched.clear()
            now = answers(client)
            assert answers(client) == now and len(searched) <= 1
            assert now == fresh_answers(store), event
            assert now != earlier or event not in Training.EVENTS, event
            earlier = now


def test_threads_share_one_search_and_nobody_can_spoil_it(walker_store, searched):
    with QueryClient(walker_store) as client, ThreadPoolExecutor(3) as threads:
        first, second, _ = threads.map(lambda ask: ask("walker"), [client.diagnose, client.diagnose, client.explain])
        first.findings.loc[0, "text"] = "spoilt"
        assert client.diagnose("walker").to_dict() == second.to_dict() != first.to_dict()
    assert len(searched) == 1


def test_what_is_kept_is_bounded(walker_store, monkeypatch):
    monkeypatch.setattr(keeping, "MOST_BYTES", 1_000_000)
    with QueryClient(walker_store) as client, client._reader.snapshot() as scope:

        def keep(question, size):
            return keeping.kept(scope, [scope.run("walker")], question, lambda: np.zeros(size, np.uint8))

        arrays = [keep(question, 300_000) for question in range(4)]
        assert keep("too large", 2_000_000) is not keep("too large", 2_000_000)
        assert [keep(question, 300_000) is arrays[question] for question in (3, 2, 1, 0)] == [True, True, True, False]


def lagging(client):
    return client.find_changes("run", may_lag=True), client.diagnose("run", may_lag=True)


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
@pytest.mark.parametrize("news", ["fall", "nan", "nan loss", "replacement", "growth", "rewind", "end"])
def test_an_answer_lags_only_while_there_is_no_news(path, searched, few_are_newest, news):
    def log(steps, shift=0.0):
        runs.returns(run, lambda step: shift, steps=steps, ids=IDS)
        run.flush()

    with metrana.init("run", store=path) as run, QueryClient(path) as client:
        log(range(200))
        lagging(client)
        searched.clear()
        log([200])
        assert lagging(client)[0].attrs["episodes"] == 200 * 16 and searched == [29 * 16]
        if news in ("rewind", "end"):
            run.close()
            run = metrana.init("run", store=path, rewind_to_rl_step=199) if news == "rewind" else run
        elif news == "nan loss":
            run.log("loss", np.nan, step=200)
            run.flush()
        else:
            steps = {"replacement": range(50, 60), "growth": range(201, 211)}.get(news, range(201, 205))
            log(steps, {"nan": np.nan, "growth": 0.0}.get(news, -5.0))
        listed, diagnosis = lagging(client)
        fresh, _ = fresh_answers(path)
        assert [listed.to_json(), listed.attrs, diagnosis.to_dict()] == fresh[:3]
        run.close()


@pytest.mark.slow
def test_a_watcher_of_a_long_run_tells_the_same_and_mostly_reads_only_its_end(store, searched, few_are_newest):
    def shift(step):
        return -5 * (np.arange(16) < 3) * (step >= 308)

    told, small_looks = [], 0
    with metrana.init("run", store=store) as run, QueryClient(store) as client:
        runs.returns(run, shift, steps=range(300), ids=IDS)
        watcher = Watcher(client._reader, "run", "episode_reward", None, 200_000)
        for step in range(300, 342, 3):
            runs.returns(run, shift, steps=range(step, step + 3), ids=IDS)
            run.log_rl_episode("other", np.inf if step == 303 else 1.0, rl_step=step, episode=step, env_id=IDS[0])
            run.flush()
            searched.clear()
            told += [(step, news.is_fatal, news.text) for news in watcher.look(is_live=True)]
            small_looks += searched == [29 * 16]
    assert [one[:2] for one in told] == [(303, True), (309, False), (339, True)]
    assert "env-0, env-1 and env-2" in told[1][2] and "has lasted through RL steps 308-340" in told[2][2]
    assert small_looks >= 7


def test_a_watcher_starts_afresh_after_a_rewind(path):
    metrana.init("other", store=path).close()
    with QueryClient(path) as client:
        watcher = Watcher(client._reader, "run", "episode_reward", None, 200_000)
        for first, options in ((0, {}), (15, {"rewind_to_rl_step": 14})):
            with metrana.init("run", store=path, **options) as run:
                runs.returns(run, lambda step: -5 * (step >= 20), steps=range(first, 26), ids=IDS)
                run.flush()
                assert [news.steps for news in watcher.look(is_live=True)] == [(20, 24)]


def test_a_kept_search_repeats_the_warnings_of_its_filter(walker_store):
    misspelt = "attr(fricton) < 1 OR attr(friction) < 2"
    with QueryClient(walker_store) as client:
        # With `at`, the episodes are listed before the search that is kept begins.
        for at in (RLStepRange(28, 31), None):
            with pytest.warns(NoMatchingAttributeWarning, match="fricton"):
                client.explain("walker", filter=misspelt, at=at)
