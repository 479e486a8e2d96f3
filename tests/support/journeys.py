"""The ways that every kind of record must travel. `play` logs some of that kind to the run that it is given."""

import pickle

import metrana
from metrana.write.control import control_of
from metrana.write.sending.relay import RelayServer
from tests.write.test_outages import locked


def through_the_spool(play, store, folder, monkeypatch):
    """The test needs the fixture `impatient`."""
    monkeypatch.setenv("METRANA_SPOOL", str(folder))
    run = metrana.init("run", store=store)
    with locked(store):
        play(run)
        run.close()
    assert metrana.sync(store).batches


def through_a_relay(play, store):
    with metrana.init("run", store=store) as run, pickle.loads(pickle.dumps(run)) as handle:
        control_of(handle).relay_through((server := RelayServer(store)).serve)
        play(handle)
    server.close()


def through_a_rewind(play, store, *, is_late):
    """To RL step 0. With `only_explicit_flushes`, a late batch arrives after the rewind."""
    with metrana.init("run", store=store) as run:
        play(run)
        if not is_late:
            run.close()
        metrana.init("run", store=store, rewind_to_rl_step=0).close()
