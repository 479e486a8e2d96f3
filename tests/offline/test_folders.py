import contextlib
import errno
import os
import pickle
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import metrana
from metrana.cli import main
from metrana.query import QueryClient
from metrana.store.location import StoreLocation
from metrana.store.lookup import find_run
from metrana.store.offline import journal
from metrana.write.calls import state
from metrana.write.control import control_of
from metrana.write.sending import folder_sync
from metrana.write.sending.relay import RelayServer
from tests.offline.jobs import job, kill, online, parts, train
from tests.support import served
from tests.write.stored import Stored, run_names

pytestmark = pytest.mark.usefixtures("only_explicit_flushes")


def test_a_job_touches_no_store_and_its_folder_is_private(folder, file):
    job([1, 2], store=file)
    assert not file.exists()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    done = CliRunner().invoke(main, ["sync", "--from", str(folder), "--store", str(file)])
    assert (done.exit_code, done.output) == (0, f"Stored 2 points of run in {file}.\n")
    assert (Stored(file).values(), Stored(file).run.status, parts(folder)) == ([1, 2], "finished", [])
    with pytest.raises(metrana.MetranaRunAlreadyExistsError, match=f"rmtree.*{folder}"):
        metrana.init("run")


def test_a_folder_that_cannot_be_used_is_refused(folder, file, monkeypatch):
    with pytest.raises(metrana.MetranaStoreError, match="there is no offline folder"):
        metrana.sync(file)
    folder.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    for call in (metrana.init, lambda: metrana.sync(file)):
        with pytest.raises(metrana.MetranaStoreError, match="another user's"):
            call()
    monkeypatch.setenv("METRANA_OFFLINE", "1")
    with pytest.raises(metrana.MetranaStoreError, match="must name a folder"):
        metrana.init()


def test_a_run_keeps_its_own_times_and_a_killed_one_shows_as_crashed(folder, file, monkeypatch):
    real, began = time.time_ns, time.time() - 3600
    with monkeypatch.context() as patch:
        for module in (time, state):
            patch.setattr(module, "time_ns", lambda: real() - 3600 * 10**9)
        train(run := metrana.init("run"), [1])
        kill(run)
    assert find_run(StoreLocation.for_logging(), "run").status == "crashed"
    metrana.sync(file)
    with QueryClient(file) as client:
        attributes = client.list_run_attributes("run")
    assert attributes["sys/status"] == "crashed"
    assert attributes["sys/created_at"].timestamp() == pytest.approx(began, abs=600)


def test_a_follower_shows_every_config_before_any_backlog(folder, file, monkeypatch):
    monkeypatch.setattr(folder_sync, "_REST_SECS", 0)
    monkeypatch.setattr(folder_sync, "_TURN_SECS", 0)
    with contextlib.closing(folder_sync.FolderSync(folder, StoreLocation.of(file))) as syncing:
        reports = syncing.follow()
        assert next(reports) == metrana.SyncReport()  # the jobs are still in the queue
        for name in "ab":
            train(metrana.init(name, config={"name": name}), range(5))
        next(reports)
        for name in "ab":
            stored = Stored(file, name)
            assert (stored.attributes["config/name"], stored.run.status) == (name, "running")
            assert len(stored.values()) < 5
        while next(reports).batches:
            pass
    assert Stored(file, "b").values() == [0, 1, 2, 3, 4]


def test_a_name_that_the_store_has_becomes_a_sibling_and_stays_one(folder, store):
    with online():
        job([9], store=store)
    job([1], config={"lr": 1})
    with pytest.warns(metrana.MetranaWarning, match="stored as 'run.offline-1'"):
        metrana.sync(store)
    metrana.rename_run("run", "old", store=store)
    job([2], resume_strategy="allow")
    assert metrana.sync(store).runs == ("old.offline-1",)
    assert (Stored(store, "old").values(), Stored(store, "old.offline-1").values()) == ([9], [1, 2])


def test_on_a_server_a_run_is_not_the_sibling_of_another_users(folder, file, team_servers):
    tokens = [served.new_token(file, user) for user in ("ada", "bob")]
    url = team_servers.url_of(file)
    ada, bob = (served.with_token(url, token) for token in tokens)
    with online():
        job([9], store=ada)
    job([1])
    with pytest.warns(metrana.MetranaWarning, match="run.offline-1"):
        metrana.sync(bob)
    assert metrana.delete_run("run", store=ada) == ["run"]
    job([2], resume_strategy="allow")
    assert "belongs to 'bob'" in metrana.sync(ada).left[0]
    assert metrana.sync(bob).left == ()
    assert (Stored(file, "run.offline-1").values(), Stored(file, "run.offline-1").owner) == ([1, 2], "bob")


def test_the_rest_of_a_run_does_not_go_to_another_store_or_bring_back_a_deleted_run(folder, file, tmp_path):
    train(run := metrana.init("run"), [1])
    kill(run)
    metrana.sync(file)
    metrana.delete_run("run", store=file, force=True)
    assert metrana.sync(file) == metrana.SyncReport()
    job([2], resume_strategy="allow")
    for store in (file, tmp_path / "other.db"):
        assert f"its beginning went to {file}" in metrana.sync(store).left[0]
        assert run_names(store) == []
    assert metrana.sync(file, allow_gaps=True).left == ()
    assert Stored(file).values() == [1, 2]


@pytest.mark.parametrize("is_killed", [False, True])
def test_damage_holds_back_only_its_own_run_and_nothing_is_deleted(folder, file, is_killed):
    train(run := metrana.init("run"), [1, 2, 3])
    (kill if is_killed else metrana.Run.close)(run)
    (path,) = parts(folder)
    frame = next(f for f, _ in journal.Part(path.parent, 1).frames(0) if f.sequence == 2)
    data = bytearray(path.read_bytes())
    data[frame.end - 1] ^= 1
    path.write_bytes(data)
    job([7], "other")

    (problem,) = metrana.sync(file).left
    assert str(path) in problem
    assert (Stored(file).values(), Stored(file, "other").values()) == ([1], [7])
    with pytest.warns(metrana.MetranaWarning, match="has a gap"):
        assert metrana.sync(file, allow_gaps=True).left == ()
    assert (Stored(file).values(), path.read_bytes()) == ([1, 3], data)


@pytest.mark.parametrize("has_room_again", [False, True])
def test_a_full_disk_loses_nothing(folder, file, monkeypatch, has_room_again):
    def write_half(path, offset, data):
        real(path, offset, data[: len(data) // 2])
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    real = journal.write_at
    train(run := metrana.init("run"), [1])
    with monkeypatch.context() as patch:
        patch.setattr(journal, "write_at", write_half)
        run.log_rl_environment_step("r", 2, 0, episode=0)
        with pytest.warns(metrana.MetranaWarning, match=f"quota.*metrana sync --from {folder}"):
            control_of(run).secure()
        if not has_room_again:
            run.close()
    run.close()
    with online():
        job([], "other", store=file)
        assert metrana.sync(file) == metrana.SyncReport()  # the spool alone would skip the first batch
    assert metrana.sync(file).left == ()
    assert (Stored(file).values(), Stored(file).run.status) == ([1, 2], "finished")


def test_ranks_that_start_at_once_share_one_run_and_one_rewind(folder, file):
    def rank(number, rewind, rl_step):
        everyone.wait()
        with metrana.init("run", rewind_to_rl_step=rewind) as run:
            everyone.wait()
            for step in (rl_step, rl_step + 1):
                run.log_rl_environment_step("r", rl_step, step, episode=0, env_id=number)

    everyone = threading.Barrier(4, timeout=120)
    for rewind in (-1, 0):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(rank, range(4), [rewind] * 4, [rewind + 1] * 4))
    metrana.sync(file)
    assert run_names(file) == ["run", "run.rewound-1"]
    assert [Stored(file).values("r", str(number)) for number in range(4)] == [[0, 1, 1]] * 4


def test_a_job_that_was_taken_for_dead_does_not_mix_with_its_successor(folder, file):
    train(first := metrana.init("run"), [1])
    with metrana.init("run", resume_strategy="allow") as second:
        second.log_rl_environment_step("r", 2, 0, episode=0)
        train(first, [9])
    first.close()
    with pytest.warns(metrana.MetranaWarning, match="no longer the writer"):
        metrana.sync(file)
    assert (Stored(file).values(), Stored(file, "run.displaced-1").values()) == ([1, 2], [9])


def test_a_run_that_was_rewound_in_the_store_meanwhile_loses_nothing(folder, file):
    with metrana.init("run") as run:
        for rl_step in range(3):
            train(run, [rl_step], rl_step)
    metrana.sync(file)
    with online(), metrana.init("run", store=file, rewind_to_rl_step=0) as run:
        train(run, [5], 1)
    with metrana.init("run", rewind_to_rl_step=1) as run:
        train(run, [7], 2)
    with pytest.warns(metrana.MetranaWarning, match="no longer the writer"):
        assert metrana.sync(file).left == ()
    assert Stored(file).values() == [0, 5]
    assert sorted(value for name in run_names(file) for value in Stored(file, name).values()) == [0, 1, 2, 5, 7]


def test_handles_write_directly_or_through_a_relay_that_restarts(folder, file):
    with metrana.init("run") as run:
        train(run, [1])
        with pickle.loads(pickle.dumps(run)) as handle:
            train(handle, [2])
        servers = [RelayServer(control_of(run).location)]
        with pickle.loads(pickled := pickle.dumps(run)) as relayed:
            control_of(relayed).relay_through(lambda request: servers[-1].serve(request))
            train(relayed, [3])
            servers.append(RelayServer(control_of(run).location))
            train(relayed, [4])
    servers[-1].close()
    assert metrana.sync(file).left == ()
    assert (Stored(file).values(), parts(folder)) == ([1, 2, 3, 4], [])
    shutil.rmtree(folder)
    with pytest.raises(metrana.MetranaStoreError, match="does not see"):
        train(pickle.loads(pickled), [5])
