"""Several writers of one run: handles, take-overs, rewinds, the relay."""

import pickle
import threading

import pytest
import sqlalchemy as sa

import metrana
from metrana.store import tables
from metrana.store.access import open_for_writing
from metrana.store.location import StoreLocation
from metrana.store.runs import rows as runs
from metrana.write.calls.attribute_calls import log_environment_attributes
from metrana.write.control import control_of
from metrana.write.sending.relay import RelayServer
from tests.support.served import database_behind
from tests.write.stored import Stored, reading, run_names, wait_until


def handle_on(run):
    return pickle.loads(pickle.dumps(run))


def change_run(store, change, **columns):
    engine = open_for_writing(StoreLocation.of(database_behind(store)))
    with engine.begin() as connection:
        change(connection, runs.find_run(connection, "run").id, **columns)
    engine.dispose()


def test_writers_of_different_streams_share_a_run(run, store):
    handle = handle_on(run)
    for step in range(3):
        for writer, name in [(run, "a"), (handle, "b")]:
            writer.log_rl_environment_step("r", step, step, episode=0, env_id=name)
            writer.flush()
    run.add_tags(["mine", "dropped"])
    handle.add_tags("theirs")
    handle.remove_tags("dropped")
    handle.close()
    assert Stored(store).run.status == "running"
    run.close()

    stored = Stored(store)
    assert stored.values("r", "a") == stored.values("r", "b") == [0, 1, 2]
    assert stored.attributes == {"sys/tags": {"mine", "theirs"}}
    assert run_names(store) == ["run"]


def test_a_stream_passes_from_writer_to_writer(run, store):
    for value in (0, 1):
        handle = handle_on(run)
        handle.log_rl_environment_step("r", value, 0, episode=0)
        handle.log_rl_episode("return", value, 0)
        handle.close()
    run.log_rl_environment_step("r", 2, 0, episode=0)
    run.log_rl_episode("return", 2, 0)
    run.close()

    assert Stored(store).values() == [0, 1, 2]
    assert Stored(store).episodes["return", "default"] == {0: (0, 0), 1: (0, 1), 2: (0, 2)}


def test_a_handle_that_is_dropped_stores_what_it_logged(file, only_explicit_flushes):
    handle_on(metrana.init("run", store=file)).log("loss", 1)
    wait_until(lambda: Stored(file).points == {"loss": {0: 1}})


@pytest.mark.parametrize("new_flushes_first", [False, True])
def test_the_newest_writer_takes_a_stream_over(only_explicit_flushes, run, store, new_flushes_first):
    run.log_rl_environment_step("r", [0, 1], 0, episode=0)
    new = metrana.init("run", store=store, resume_strategy="allow")
    new.log_rl_environment_step("r", 2, 0, episode=0)
    if new_flushes_first:
        new.flush()
    run.log_rl_environment_step("r", -2, 0, episode=0)
    run.flush()
    with pytest.raises(metrana.MetranaRunTakenOverError, match=r"run\.displaced-1"):
        run.log_rl_environment_step("r", -99, 0, episode=0)
    run.log_rl_environment_step("r", -3, 0, episode=0)
    new.close()
    run.close("failed")

    main, sibling = Stored(store), Stored(store, "run.displaced-1")
    assert (main.values(), main.run.status) == ([0, 1, 2], "finished")
    assert sibling.steps["r", "default"] == [(0, 2, 0, -2), (0, 3, 0, -3)]
    assert (sibling.run.sibling_of, sibling.run.status) == (main.run.id, "failed")


def test_a_rewind_moves_everything_logged_after_its_step(run, store):
    run.log("before_rl", [0, 1, 2, 3])
    for k in range(4):
        run.log_rl_environment_step("r", k, k, episode=0)
        run.log("loss", k, step=100 - k)
        control_of(run).log_results({"result": 3 - k}, 3 - k)
        run.log_env_attributes("default", {"level": k})
        run.log_attributes("best", k)
    run.log_rl_episode("return", 1, 3, env_id="late")
    control_of(run).log(log_environment_attributes, "default", {"early": True}, 0, 1)
    run.log_attributes("summary", "done")
    run.close()

    with metrana.init("run", store=store, resume_strategy="allow", rewind_to_rl_step=1) as resumed:
        assert resumed.get_env_last_rl_step_and_episode("default") == (1, 0)
        resumed.log_rl_environment_step("r", 20, 2, episode=0)
    metrana.init("run", store=store, rewind_to_rl_step=2).close()

    main, sibling = Stored(store), Stored(store, "run.rewound-1")
    assert run_names(store) == ["run", "run.rewound-1"]
    assert (main.values(), sibling.values()) == ([0, 1, 20], [2, 3])
    assert main.points == {"before_rl": {0: 0, 1: 1}, "loss": {99: 1, 100: 0}, "result": {0: 0, 1: 1}}
    assert sibling.points == {"before_rl": {2: 2, 3: 3}, "loss": {97: 3, 98: 2}, "result": {2: 2, 3: 3}}
    assert main.environment_attributes("default", 0) == {"level": 1, "early": True}
    assert sibling.environment_attributes("default", 0) == {"level": 3, "early": True}
    assert (main.attributes, sibling.attributes) == ({"best": 1}, {"best": 3, "summary": "done"})
    assert (main.episodes, sibling.episodes) == ({}, {("return", "late"): {0: (3, 1)}})


def test_a_rewind_fences_off_live_writers_but_not_unused_handles(run, store):
    used, unused = handle_on(run), handle_on(run)
    used.log_rl_environment_step("r", [0, 1], [0, 1], episode=0)
    control_of(run).reopen(rewind_to_rl_step=0)
    used.log_rl_environment_step("r", 2, 2, episode=0)
    used.flush()
    with pytest.raises(metrana.MetranaRunTakenOverError, match="rewound"):
        used.log("loss", 1)
    unused.log_rl_environment_step("r", 10, 1, episode=0)
    unused.close()

    assert (Stored(store).values(), Stored(store, "run.rewound-1").values()) == ([0, 10], [1, 2])


def test_threads_lose_nothing(file):
    def work(name):
        for step in range(500):
            run.log_rl_environment_step("r", step, 0, episode=0, env_id=name)
            run.log_rl_environment_step("r", 1, 0, episode=0)
            if step % 100 == 0:
                run.flush()

    with metrana.init("run", store=file) as run:
        threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    stored = Stored(file)
    assert all(stored.values("r", name) == list(range(500)) for name in "abcd")
    assert [point[1] for point in stored.steps["r", "default"]] == list(range(2000))


def test_a_full_buffer_makes_the_caller_wait(file, only_explicit_flushes, monkeypatch):
    monkeypatch.setattr("metrana.write.sending.writer.WAKE_WEIGHT", 1000)
    monkeypatch.setattr("metrana.write.sending.writer.MAX_WEIGHT", 1000)
    metrana.init("run", store=file).log_rl_environment_step("r", [1] * 1000, 0, episode=0)
    assert len(Stored(file).values()) == 1000


@pytest.mark.parametrize(("whole", "under_way", "sent_early"), [(900, 200, 900), (200, 900, 1100)])
def test_a_full_buffer_keeps_back_the_rl_step_under_way_if_it_is_the_lesser_part(
    file, only_explicit_flushes, monkeypatch, whole, under_way, sent_early
):
    monkeypatch.setattr("metrana.write.sending.writer.WAKE_WEIGHT", 1000)
    monkeypatch.setattr("metrana.write.sending.writer.MAX_WEIGHT", 1000)
    run = metrana.init("run", store=file)
    run.log_rl_environment_step("r", [0] * whole, 0, episode=0)
    run.log_rl_environment_step("r", [1] * under_way, 1, episode=0)
    assert len(Stored(file).values()) == sent_early

    run.flush()
    assert Stored(file).values() == [0] * whole + [1] * under_way


def test_what_an_early_batch_keeps_back_is_stored_unasked(file, monkeypatch):
    monkeypatch.setattr("metrana.write.sending.writer.WAKE_WEIGHT", 1000)
    monkeypatch.setattr("metrana.write.sending.writer.MAX_WEIGHT", 1000)
    monkeypatch.setattr("metrana.write.sending.flusher.FLUSH_INTERVAL_SECS", 0.02)  # so that a tick is put off
    with metrana.init("run", store=file) as run:
        both = [0] * 900 + [1] * 200
        run.log_rl_environment_step("r", both[:900], 0, episode=0)
        run.log_rl_environment_step("r", both[900:], 1, episode=0)
        wait_until(lambda: Stored(file).values() == both)


def test_a_writer_follows_a_rename(run, store):
    change_run(store, runs.update_run, name="renamed")
    metrana.init("run", store=store).close()
    run.log("loss", 1)
    run.close()
    assert (run.name, Stored(store, "renamed").points, Stored(store).points) == ("renamed", {"loss": {0: 1}}, {})


def test_deleting_a_run_leaves_no_row_and_stops_its_writer(store):
    run = metrana.init("run", store=store, tags=["a"], config={"a": 1}, rewind_to_rl_step=0)
    control_of(run).reopen(rewind_to_rl_step=0)
    run.log_rl_environment_step("r", 1, 0, episode=0)
    run.log_rl_episode("return", 1, 0)
    run.log_env_attributes("default", {"a": 1})
    run.log("loss", 1)
    control_of(run).describe("loss", "text")
    run.flush()

    metrana.delete_run("run", store=store, force=True)

    with reading(store) as connection:
        kept = [table for table in tables.metadata.tables.values() if connection.execute(sa.select(table)).first()]
    assert set(kept) - {tables.tokens} == {tables.numbers}
    metrana.init("run", store=store).close()
    run.log("loss", 2)
    for call in (run.flush, lambda: run.log("loss", 3)):
        with pytest.raises(metrana.MetranaStoreError, match="was deleted"):
            call()
    assert Stored(store).points == {}


def test_a_handle_never_makes_a_second_file(file):
    with metrana.init("run", store=file) as run:
        handle = handle_on(run)
    file.rename(file.with_name("moved"))

    with pytest.raises(metrana.MetranaStoreError, match="does not exist on this host"):
        handle.log("loss", 1)
    assert not file.exists()


def test_a_relayed_handle_survives_lost_replies(file):
    server, losing = RelayServer(file), threading.Event()

    def transport(request):
        reply = server.serve(request)
        if losing.is_set():
            raise TimeoutError("no reply")
        return reply

    with metrana.init("run", store=file) as run:
        run.log_rl_environment_step("r", 0, 0, episode=0)
        handle = handle_on(run)
        control_of(handle).relay_through(transport)
        handle.log_rl_environment_step("r", 1, 0, episode=0)
        losing.set()
        with pytest.warns(metrana.MetranaWarning, match="no reply"):
            control_of(handle).secure()
        handle.log_rl_environment_step("r", 2, 0, episode=0)
        control_of(handle).secure()
        losing.clear()
        handle.close()
    server.close()

    assert Stored(file).values() == [0, 1, 2]
    assert not file.with_name("metrana.db-spool").exists()


def test_a_take_over_follows_what_the_old_writer_added_meanwhile(only_explicit_flushes, run, store):
    run.log_rl_environment_step("r", [0, 0, 0], 0, episode=0, env_id=["a", "b", "c"])
    new = metrana.init("run", store=store, resume_strategy="allow")
    new.log_rl_environment_step("r", 1, 0, episode=0, env_id="a")
    for value, (writer, name) in enumerate([(run, "b"), (new, "b"), (run, "c")], 2):
        writer.log_rl_environment_step("r", value, 0, episode=0, env_id=name)
        writer.flush()

    assert run_names(store) == ["run"]
    assert [Stored(store).values("r", name) for name in "abc"] == [[0, 1], [0, 2, 3], [0, 4]]


def test_claims_take_no_row_for_each_environment(run, store):
    for step in range(2):
        run.log_rl_environment_step("r", [step] * 500, 0, episode=0, env_id=[str(n) for n in range(500)])
        run.flush()
    with reading(store) as connection:
        assert len(connection.execute(sa.select(tables.stream_claims)).all()) == 1
