"""Random jobs leave the same runs through an offline folder as they do in a store, whatever befalls the syncs."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient
from metrana.store.location import StoreLocation
from metrana.store.offline import journal
from metrana.write.control import control_of
from metrana.write.lifecycle import opening
from metrana.write.sending import folder_sync, run_sync
from metrana.write.sending.link import DirectLink
from metrana.write.sending.server_link import ServerLink
from tests.offline.jobs import kill, online, parts, seeds
from tests.write.stored import Stored, run_names


class Killed(BaseException):
    pass


def play(seed, store, between=lambda: None, after_kill=lambda run: None):
    """Attempts at one training, each by one or two ranks. Returns all that the jobs were told of the run."""
    chance, told, rl_step, checkpoint = random.Random(seed), [], 0, None
    ranks = [[f"{rank}-{index}" for index in range(2)] for rank in range(chance.choice([1, 2]))]
    for attempt in range(4):
        how = chance.choice(["resume", "init", "adapter"] if attempt else ["resume", "init"])
        if how != "resume":
            checkpoint = (
                checkpoint if checkpoint is not None and chance.random() < 0.4 else chance.randint(-1, rl_step - 1)
            )
            rl_step = checkpoint + 1
        runs = []
        for env_ids in ranks:
            rewind = checkpoint if how == "init" else None
            arguments = {"resume_strategy": "allow", "rewind_to_rl_step": rewind, "config": {"attempt": attempt}}
            runs.append(metrana.init("run", store=store, experiment_name=f"try-{attempt}", **arguments))
            if how == "adapter":
                control_of(runs[-1]).rewind_with_other_ranks(checkpoint, env_ids)
            between()
        for _ in range(chance.randint(1, 3)):
            for run, env_ids in zip(runs, ranks, strict=True):
                told.append(run.get_env_last_rl_step_and_episode(env_ids[0]))
                log_an_iteration(run, env_ids, rl_step, np.random.default_rng(chance.getrandbits(32)))
                told.append(
                    [run.get_last_step("loss", labels={"rank": env_ids[0]}), run.get_last_step("won", "EPISODE")]
                )
                between()
            rl_step += 1
        ending = chance.choice(["kill", "kill", "interrupted", "finished"])
        for run in runs:
            if ending == "kill":
                kill(run)
                after_kill(run)
            else:
                run.close(ending)
            between()
    return told


def log_an_iteration(run, env_ids, rl_step, numbers):
    rewards, done = numbers.random((3, 2)), numbers.random((3, 2)) < 0.4
    extras = {"traces": {"action": rewards * 2}, "attributes": {"level": numbers.integers(3, size=2)}}
    run.log_rollout(rewards, done, rl_step=rl_step, time_axis=0, env_id=env_ids, **extras)
    if numbers.random() < 0.5:
        run.flush()
    run.log_rl_environment_step({"heat": rewards.T, "wind": -rewards.T}, rl_step=rl_step, episode=None, env_id=env_ids)
    run.log_rl_episode("won", numbers.random(), rl_step, env_id=env_ids[numbers.integers(2)])
    run.log("loss", numbers.random(), labels={"rank": env_ids[0]})
    run.log_attributes("best", numbers.random())
    run.flush()


def contents(store):
    runs = {}
    with QueryClient(store) as client:
        for name in run_names(store):
            stored, events = Stored(store, name), client.fetch_events(name)[["rl_step", "kind", "subject"]]
            levels = client.fetch_rl_episodes(name, attributes=["level"])["level"].to_csv() if stored.steps else None
            about = stored.run.status, stored.run.experiment, stored.attributes, sorted(events.values.tolist())
            runs |= {(name, at): one for at, one in enumerate((stored.steps, stored.episodes, stored.points))}
            runs[name, "levels"] = levels
            runs[name] = about
    return runs


class Syncs:
    """Two syncs that follow the folder a step at a time, and are killed before or after any request to the store."""

    def __init__(self, seed, folder, store, monkeypatch):
        self._chance, self._folder, self._location = random.Random(seed), folder, StoreLocation.of(store)
        self._live, self._is_deadly = {}, False
        for owner in (DirectLink, ServerLink):
            for name in ("ask", "deliver"):
                monkeypatch.setattr(owner, name, self._deadly(getattr(owner, name)))
        save = run_sync.RunSync._write_progress
        monkeypatch.setattr(run_sync.RunSync, "_write_progress", lambda run: self._chance.random() < 0.5 and save(run))

    def _deadly(self, method):
        def perhaps_die():
            if self._is_deadly and self._chance.random() < 0.04:
                raise Killed

        def call(*arguments, **keywords):
            perhaps_die()
            answer = method(*arguments, **keywords)
            perhaps_die()
            return answer

        return call

    def step(self):
        for _ in range(self._chance.choice([0, 0, 1, 4])):
            if (which := self._chance.randrange(2)) not in self._live:
                syncing = folder_sync.FolderSync(self._folder, self._location)
                self._live[which] = syncing, syncing.follow()
            self._is_deadly = True
            try:
                with self._a_file_half_copied():
                    assert not any("Trying again" in problem for problem in next(self._live[which][1]).left)
            except Killed:
                self._live.pop(which)[0].close()
            self._is_deadly = False

    @contextlib.contextmanager
    def _a_file_half_copied(self):
        files = sorted(path for path in self._folder.rglob("*.*") if path.is_file() and path.name != "synced.json")
        if self._chance.random() < 0.7:
            yield
            return
        whole = (path := self._chance.choice(files)).read_bytes()
        path.write_bytes(whole[: self._chance.randrange(len(whole))])
        try:
            yield
        finally:
            if path.exists():
                path.write_bytes(whole)

    def leave_half_a_frame(self, run):
        control = control_of(run)
        for path in parts(self._folder):
            if path.parent.name == control.writer.sender._uid and not path.with_suffix(".positions").exists():
                path.write_bytes(path.read_bytes() + path.read_bytes()[: self._chance.randrange(60)])

    def close(self):
        for syncing, _ in self._live.values():
            syncing.close()


@pytest.mark.filterwarnings("ignore:.won. was logged with no episode")
@pytest.mark.usefixtures("only_explicit_flushes")
@pytest.mark.parametrize("seed", seeds(1))
def test_jobs_and_syncs_that_are_killed_store_every_point_once(seed, store, folder, file, monkeypatch):
    seed = f"{seed} {store.partition(':')[0] if '://' in store else 'sqlite'}"
    for module, name in ((opening, "_HEARTBEATS_AWAITED"), (folder_sync, "_TURN_SECS"), (folder_sync, "_REST_SECS")):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(journal, "PART_FRAMES", 3)
    with online():
        told_directly = play(seed, file)

    with monkeypatch.context() as patch, contextlib.closing(Syncs(seed, folder, store, patch)) as syncs:
        assert play(seed, None, syncs.step, syncs.leave_half_a_frame) == told_directly
    with ThreadPoolExecutor() as threads:
        assert [report.left for report in threads.map(metrana.sync, [store] * 2)] == [(), ()]

    synced, direct = contents(store), contents(file)
    assert synced.keys() == direct.keys()
    for key in direct:
        assert synced[key] == direct[key], key
    assert not any(path.with_suffix(".positions").exists() for path in parts(folder))
    assert metrana.sync(store) == metrana.SyncReport()
