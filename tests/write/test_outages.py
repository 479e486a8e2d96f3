"""Real databases that lock, stop, cut connections and fill up."""

import contextlib
import errno
import os
import pickle
import shutil
import socket
import sqlite3
import subprocess
import threading

import numpy as np
import psycopg
import pytest
import sqlalchemy as sa

import metrana
from metrana.store import writing_connection as database
from metrana.store.location import StoreLocation
from metrana.write.control import control_of
from metrana.write.sending import outbox
from tests.cli.test_commands import invoke
from tests.support.postgres import PostgresServer
from tests.support.served import database_behind
from tests.write.processes import run_script
from tests.write.stored import Stored, run_names, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:cannot write to the store")


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    monkeypatch.setenv("METRANA_SPOOL", str(tmp_path / "spool"))
    return tmp_path / "spool"


@contextlib.contextmanager
def locked(store):
    store = database_behind(store)
    if path := StoreLocation.of(store).path:
        connection, statement = sqlite3.connect(path, timeout=60, isolation_level=None), "BEGIN IMMEDIATE"
    else:
        connection, statement = psycopg.connect(store), "LOCK TABLE mt_runs IN EXCLUSIVE MODE"
    with contextlib.closing(connection):
        connection.execute(statement)
        yield
        connection.rollback()


def log(run, steps, sign=1, episode=0, env_step=False):
    for step in steps:
        run.log_rl_environment_step("r", sign * step, step, episode=episode, env_step=step if env_step else None)
        run.log_rl_episode("return", sign * step, step, episode=step)
        run.log("loss", sign * step, step=step)
        run.log_attributes("latest", sign * step)
        control_of(run).secure()


def assert_holds(stored, values):
    assert stored.values() == values
    assert [value for _, value in stored.episodes["return", "default"].values()] == values
    assert list(stored.points["loss"].values()) == values
    assert stored.attributes["latest"] == values[-1]


def leave_in_spool(store, spool, stored_steps, spooled_steps):
    """A writer that closed during an outage, on another host: its spool is out of sight until the returned call."""
    run = metrana.init("run", store=store)
    log(run, stored_steps)
    with locked(store):
        log(run, spooled_steps)
        run.close("failed")
        with pytest.raises(metrana.MetranaStoreError, match="not everything is committed"):
            run.flush()
    hidden = spool.rename(spool.with_name("elsewhere"))
    return lambda: hidden.rename(spool)


def test_a_locked_store_gets_everything_from_its_writer_with_one_warning(run, store, spool, impatient):
    log(run, [0])
    with pytest.warns(metrana.MetranaWarning, match="Nothing is lost") as caught, locked(store):
        log(run, [1, 2, 3])
        with pytest.raises(metrana.MetranaStoreError, match="lock"):
            run.flush(0.5)
    wait_until(lambda: len(Stored(store).values()) == 4)
    log(run, [4])
    run.close()

    assert_holds(Stored(store), [0, 1, 2, 3, 4])
    assert len(caught) == 1 and not list(spool.iterdir())


def test_sync_replays_exactly_once(store, spool, impatient):
    leave_in_spool(store, spool, [0], [1, 2])()
    copy = shutil.copytree(spool, spool.with_name("copy"))

    assert metrana.sync(store) == metrana.SyncReport(3, 6, ("run",), ())
    shutil.copytree(copy, spool, dirs_exist_ok=True)
    assert metrana.sync(store) == metrana.SyncReport(0, 0, (), ())

    assert_holds(Stored(store), [0, 1, 2])
    assert Stored(store).run.status == "failed"


def test_a_resume_replays_first(store, spool, impatient):
    leave_in_spool(store, spool, [0], [1, 2])()
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        log(run, [3])
    assert_holds(Stored(store), [0, 1, 2, 3])


def test_a_late_replay_never_overwrites_newer_data(store, spool, impatient):
    bring_back = leave_in_spool(store, spool, [0], [1, 2])
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        log(run, [1, 2], sign=-1)
    bring_back()
    metrana.sync(store)

    assert_holds(Stored(store), [0, -1, -2])
    assert_holds(Stored(store, "run.displaced-1"), [1, 2])
    assert Stored(store).run.status == "finished"


def test_a_late_replay_after_a_rewind_goes_to_both_sides_of_it(store, spool, impatient):
    bring_back = leave_in_spool(store, spool, [0, 1], [2, 3, 4, 5])
    with metrana.init("run", store=store, rewind_to_rl_step=3) as run:
        log(run, [4, 5], sign=-1, episode=1)
        bring_back()
        metrana.sync(store)
        log(run, [6], sign=-1, episode=1)

    assert run_names(store) == ["run", "run.rewound-1"]
    assert_holds(Stored(store), [0, 1, 2, 3, -4, -5, -6])
    assert_holds(Stored(store, "run.rewound-1"), [4, 5])
    assert Stored(store).run.status == "finished"


def test_a_damaged_spool_file_is_named_and_nothing_after_it_is_replayed(file, spool, impatient):
    leave_in_spool(file, spool, [0], [1, 2, 3])()
    damaged = sorted(spool.glob("*/*"))[1]
    damaged.write_bytes(damaged.read_bytes()[:-1])

    (problem,) = metrana.sync(file).left

    assert str(damaged) in problem
    assert_holds(Stored(file), [0, 1])


def test_the_sync_command_says_what_it_stored_and_fails_while_anything_is_left(file, spool, impatient):
    leave_in_spool(file, spool, [0], [1, 2, 3])()
    damaged = sorted(spool.glob("*/*"))[1]
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-1])

    result = invoke("sync", file)
    assert (result.exit_code, result.stdout) == (1, "Stored 3 points of run.\n")
    assert str(damaged) in result.stderr

    damaged.write_bytes(whole)
    result = invoke("sync", file)
    assert (result.exit_code, result.output) == (0, "Stored 6 points of run.\n")
    assert_holds(Stored(file), [0, 1, 2, 3])


def test_what_is_dropped_is_said_loudly(file, spool, impatient, only_explicit_flushes, monkeypatch, caplog):
    spool.write_text("a file where the folder should be")
    monkeypatch.setattr(outbox, "MAX_UNSPOOLED_WEIGHT", 250)
    run = metrana.init("run", store=file, provenance=False)
    with locked(file):
        log(run, [0, 1, 2, 3])
    with pytest.raises(metrana.MetranaStoreError, match="6 points and 2 attributes were DROPPED"):
        run.flush()
    log(run, [4])
    run.close()

    assert "DROPPED" in caplog.text
    assert_holds(Stored(file), [0, 1, 4])


def test_a_full_disk(file):
    # A limit on the size of files fails SQLite's writes part-way, as a full disk does, and needs no privilege.
    script = """
        import resource, signal, numpy as np
        from metrana.write.control import control_of
        run = metrana.init("run", store=store)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, resource.RLIM_INFINITY))
        for k in range(10):
            run.log_rl_environment_step("r", np.arange(20_000) + 0.1, k, episode=k)
            control_of(run).secure()
    """
    assert "Nothing is lost" in run_script(script, file).stderr
    assert len(Stored(file).values()) < 200_000

    metrana.sync(file)

    assert Stored(file).values() == np.tile(np.arange(20_000) + 0.1, 10).tolist()


def test_postgres_stops_and_starts(postgres_server):
    with PostgresServer() as server:  # its own, since others' tests hold connections to the shared one
        store = server.new_store()
        with metrana.init("run", store=store) as run:
            log(run, [0])
            run.log("counted", 0)
            control_of(run).reopen()
            server.stop("immediate")
            log(run, [1, 2], episode=1, env_step=True)
            run.log({"counted": 1, "new": 0})
            server.start()
            log(run, [3], episode=1)
            run.flush()
            assert_holds(Stored(store), [0, 1, 2, 3])
            assert (Stored(store).points["counted"], Stored(store).points["new"]) == ({0: 0, 1: 1}, {0: 0})


class Proxy:
    """Passes bytes to the test's Postgres, and on request spoils the next COMMIT."""

    def __init__(self, port):
        self.spoil = None
        self._port = port
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                state = {}
                threading.Thread(target=self._pump, args=(client, server, state, True), daemon=True).start()
                threading.Thread(target=self._pump, args=(server, client, state, False), daemon=True).start()

    def _pump(self, source, target, state, outbound):
        with source, contextlib.suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if outbound and self.spoil and b"COMMIT\0" in data:
                    state[self.spoil], self.spoil = True, None
                if state.get("cut the request" if outbound else "cut the reply"):
                    break
                if outbound or not state.get("withhold the reply"):
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("spoil", ["cut the request", "cut the reply", "withhold the reply"])
def test_a_connection_fails_during_commit(postgres_server, spoil, monkeypatch, only_explicit_flushes):
    store, proxy = postgres_server.new_store(), Proxy(postgres_server.port)
    with proxy.listener:
        run = metrana.init("run", store=sa.make_url(store).set(port=proxy.listener.getsockname()[1]))
        log(run, [0])
        proxy.spoil = spoil
        with monkeypatch.context() as patch, pytest.warns(metrana.MetranaWarning, match="Nothing is lost"):
            if spoil == "withhold the reply":
                patch.setattr(database, "STUCK_SECS", 1.0)
            log(run, [1])
        proxy.spoil = None
        log(run, [2])
        run.close()

    assert_holds(Stored(store), [0, 1, 2])
    assert run_names(store) == ["run"]


@pytest.fixture
def default_spools(tmp_path, monkeypatch):
    monkeypatch.delenv("METRANA_SPOOL")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_close_raises_for_what_it_dropped(file, spool, impatient, only_explicit_flushes):
    spool.write_text("a file where the folder should be")
    run, failing = (metrana.init(name, store=file, provenance=False) for name in ("run", "failing"))
    with locked(file):
        log(run, [0])
        with pytest.raises(metrana.MetranaStoreError, match="3 points and 1 attributes were DROPPED"):
            run.close()
        with pytest.raises(KeyError), failing:  # the program's own error is not hidden
            log(failing, [0])
            raise KeyError
    run.close()
    assert run.closed


def test_the_spool_moves_to_the_state_folder_when_the_stores_disk_fails(file, default_spools, impatient, monkeypatch):
    run, fsync = metrana.init("run", store=file), os.fsync

    def full_once(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        raise OSError(errno.ENOSPC, "No space left on device")

    with locked(file):
        log(run, [0])
        monkeypatch.setattr(os, "fsync", full_once)
        log(run, [1, 2])
        run.close()
    assert len(list(file.parent.glob("metrana.db-spool/*/*"))) == 1

    assert metrana.sync(file).points == 9
    assert_holds(Stored(file), [0, 1, 2])


@pytest.mark.parametrize("replaced", [False, True])
def test_sync_finds_what_was_logged_after_the_stores_folder_was_renamed(tmp_path, default_spools, impatient, replaced):
    old, new = tmp_path / "old" / "metrana.db", tmp_path / "new" / "metrana.db"
    run = metrana.init("run", store=old)
    log(run, [0])
    with locked(old):
        log(run, [1])
        old.parent.rename(new.parent)
    if replaced:
        metrana.init("run", store=old).close()
    with pytest.warns(metrana.MetranaWarning, match="moved.*sync --store <its new path>"):
        log(run, [2])
    run.close()

    assert old.parent.exists() == replaced
    assert metrana.sync(new).points == 6
    assert_holds(Stored(new), [0, 1, 2])
    assert Stored(new).run.status == "finished"


@pytest.mark.parametrize("by", ["init", "a handle"])
def test_a_resume_over_a_damaged_spool_says_so(file, spool, impatient, by):
    pickled = pickle.dumps(metrana.init("run", store=file))
    with pickle.loads(pickled) as handle:
        log(handle, [0])
        with locked(file):
            log(handle, [1, 2])
            handle.close()
    damaged = min(spool.glob("*/*"))
    damaged.write_bytes(b"")

    with pytest.warns(metrana.MetranaWarning, match=f"carries on without.*{damaged.name}.*holds back 2 later"):
        run = metrana.init("run", store=file, resume_strategy="allow") if by == "init" else pickle.loads(pickled)
        run.add_tags("resumed")
    damaged.unlink()
    with pytest.warns(metrana.MetranaWarning, match="has a gap: 1 of its batches"):
        metrana.sync(file)
    assert_holds(Stored(file), [0, 2])


def test_a_writer_whose_own_spool_is_damaged_says_so(file, spool, impatient, only_explicit_flushes):
    run = metrana.init("run", store=file)
    with locked(file):
        log(run, [0])
        min(spool.glob("*/*")).write_bytes(b"")
    with pytest.warns(metrana.MetranaWarning, match="nothing more can be stored.*damaged"):
        run.close()


def test_a_short_lock_spools_quietly_and_does_not_hold_up_a_fork(store, spool, monkeypatch, recwarn):
    monkeypatch.setattr("metrana.write.sending.link.PATIENCE_SECS", 3600)
    monkeypatch.setattr("metrana.write.sending.flusher.FLUSH_INTERVAL_SECS", 0.01)
    run = metrana.init("run", store=store)
    with locked(store):
        run.log_rl_environment_step("r", 0, 0, episode=0)
        wait_until(lambda: list(spool.glob("*/*.batch")))  # safe from a kill, long before the patience ends
        waiting = threading.Thread(target=control_of(run).secure)
        waiting.start()
        waiting.join(0.7)
        monkeypatch.setattr(database, "STUCK_SECS", 3600)
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        assert waiting.is_alive()
    waiting.join()

    assert Stored(store).values() == [0]
    assert not [warning for warning in recwarn if warning.category is metrana.MetranaWarning]


def test_a_closed_run_is_in_the_file_itself_even_beside_a_reader(file):
    run = metrana.init("run", store=file)
    with contextlib.closing(sqlite3.connect(file)) as reader:
        reader.execute("SELECT * FROM metrana_runs").fetchall()
        log(run, [0, 1])
        run.close()
        copy = file.with_name("copy.db")
        subprocess.run(["cp", file, copy], check=True)  # here, closing the file would drop the reader's locks
    assert_holds(Stored(copy), [0, 1])
