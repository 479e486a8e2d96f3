"""One training with every kind of record, logged twice: in peace, and while the database keeps failing."""

import contextlib
import os
import random
import threading
import warnings

import numpy as np
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import AttributeFilter, QueryClient, RLStepRange
from metrana.write.control import control_of
from tests.write.stored import Stored, run_names

SEEDS = range(int(os.environ.get("METRANA_TEST_FAULT_SEEDS", "1")))  # the long form takes 30
FAULTS = ("rollback", "unheard commit", "outage")
IDS = ["env-0", "env-1", "env-2"]


class Faults:
    """Breaks the flusher's transactions: between two statements, just after the commit, or for a whole outage."""

    def __init__(self, seed):
        self.met = set()
        self.coming = None
        self._rng, self._deck, self._statements_left = random.Random(seed), [], 0

    def choose(self):
        self._deck = self._deck or self._rng.sample([*FAULTS, "rollback", None, None], 6)
        self.coming, self._statements_left = self._deck.pop(), self._rng.randrange(3, 30)

    @contextlib.contextmanager
    def installed(self):
        listeners = [("before_cursor_execute", self._before_statement), ("commit", self._before_commit)]
        for listener in listeners:
            sa.event.listen(sa.Engine, *listener)
        try:
            yield self
        finally:
            for listener in listeners:
                sa.event.remove(sa.Engine, *listener)

    def _before_statement(self, *_):
        self._statements_left -= 1
        if self.coming == "outage" or (self.coming == "rollback" and self._statements_left < 0):
            self._fail()

    def _before_commit(self, connection):
        if self.coming == "unheard commit":
            connection.connection.driver_connection.commit()
            self._fail()

    def _fail(self):
        if threading.current_thread().name == "metrana-flusher":
            fault, self.coming = self.coming, "outage" if self.coming == "outage" else None
            self.met.add(fault)
            raise ConnectionError(fault)


def log_rl_step(run, rng, k):
    shape = (int(rng.integers(1, 7)), len(IDS))
    rewards, ends = rng.normal(size=shape).astype(np.float32), rng.random(shape) < 0.12
    observations = np.where(rng.random((*shape, 2)) < 0.02, np.nan, rng.normal(size=(*shape, 2)))
    run.log_rollout(
        rewards,
        ends,
        rl_step=k,
        time_axis=0,
        series={"speed": rng.normal(size=shape), "hit": rng.random(shape) < 0.1},
        terms={"alive": rewards / 2},
        traces={"observation": observations},
        attributes={"mass": (mass := rng.integers(3, size=shape)), "pay": mass + rewards},
    )
    plain = {"env_id": ["plain-0", "plain-1"], "rl_step": k}
    run.log_rl_environment_step({name: rng.normal(size=(2, 3)) for name in "ab"}, episode=k // 2, **plain)
    run.log_env_attributes("plain-1", {"map": f"field-{k // 4}"}, episode=k // 2)
    run.log_text("note", f"at {k}", k, env_id="plain-0", episode=k // 2)
    if k % 2:
        run.log_rl_episode("score", rng.normal(size=2), episode=k // 2, **plain)
    run.log("loss", rng.normal(), step=k)
    run.log_attributes("latest", k)


def train(store, seed, faults):
    """Three processes' worth: the first ends in an outage, the second rewinds it, and the third leaves a spool."""
    rng = np.random.default_rng(seed)
    for steps, rewind in ((range(9), None), (range(7, 13), 6), (range(13, 19), None)):
        run = metrana.init("run", store=store, resume_strategy="allow", rewind_to_rl_step=rewind, keep="all")
        for k in steps:
            faults.coming = None  # a resumed run's first call for a series needs the store
            log_rl_step(run, rng, k)
            faults.choose()
            control_of(run).secure()
        faults.coming = "outage" if rewind is None else None
        run.close()
    metrana.sync(store)


def contents(store, name):
    stored = Stored(store, name)
    found = {part: getattr(stored, part) for part in ("steps", "episodes", "points", "attributes")}
    found = {(part, key): value for part, values in found.items() for key, value in values.items()}
    with QueryClient(store) as client:
        summaries = ["reward(scale=ENV_STEP):count", "episode_reward:max"]
        episodes = client.fetch_rl_episodes(name, attributes=AttributeFilter(), series_summaries=summaries)
        frames = {
            "episodes": episodes,
            "curve": client.aggregate_rl_env_series(name, "speed(scale=ENV_STEP):max", RLStepRange(0, None)),
            "non-finite": client.find_non_finite(name),
        }
        for key, frame in frames.items():
            found[key] = frame.drop(columns=frame.filter(regex="time|_at$").columns).to_csv()
        for key in zip(episodes["environment_id"], episodes["episode"], strict=True):
            one = client.fetch_episode(name, *key)
            traces = {trace: array.tobytes() for trace, array in one.traces.items()}
            found[key] = repr(sorted(traces.items())), one.first_traced_step, one.texts
    return {"status": stored.run.status, **found}


@pytest.mark.training
@pytest.mark.parametrize("seed", SEEDS)
def test_faults_change_nothing(new_store, seed, only_explicit_flushes, tmp_path, monkeypatch):
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path))
    calm, stormy = new_store(), new_store()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", metrana.MetranaWarning)
        train(calm, seed, Faults(seed))
        with Faults(seed).installed() as faults:
            train(stormy, seed, faults)

        assert faults.met == set(FAULTS)
        assert run_names(stormy) == run_names(calm) == ["run", "run.rewound-1"]
        for name in run_names(calm):
            assert contents(stormy, name) == contents(calm, name)
    assert not list(tmp_path.iterdir())
