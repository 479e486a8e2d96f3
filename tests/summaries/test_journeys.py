"""Summaries and events go wherever a run goes."""

import numpy as np
import pytest
import sqlalchemy as sa

import metrana
from metrana import transfer
from metrana.model.summaries import SummaryLayout
from metrana.query import QueryClient
from metrana.store import tables
from metrana.store.records import sizing, vetting, wire
from metrana.store.records.batch import Batch, Envelope
from metrana.store.records.events import Event, Events
from metrana.store.records.summaries import Summaries, SummaryBlock
from tests.support import journeys

pytestmark = pytest.mark.filterwarnings("ignore:cannot write to the store")


def play(run):
    """In each of three RL steps, an episode whose actions are that number and its half, then a checkpoint."""
    for rl_step in range(3):
        given = {"summaries": {"action": [[[rl_step]], [[rl_step / 2]]]}, "action_bounds": (-1, 2)}
        run.log_rollout(np.ones((2, 1)), [[False], [True]], rl_step=rl_step, time_axis=0, **given)
        run.log_event("checkpoint", f"{rl_step}'s.pt")


def events(store, run="run"):
    with QueryClient(store) as client:
        return client.fetch_events(run)


def assert_holds(store, rl_steps=(0, 1, 2), run="run"):
    with QueryClient(store) as client:
        means = client.fetch_rl_env_points(run, "action[0]/mean(scale=EPISODE)")
        assert means[["rl_step", "value"]].values.tolist() == [[at, 0.75 * at] for at in rl_steps]
        assert client.list_episode_summaries(run)[["component", "low", "high"]].values.tolist() == [
            ["action[0]", -1, 2]
        ]
    saved = events(store, run).query("kind == 'checkpoint'")
    assert saved[["rl_step", "text"]].values.tolist() == [[at, f"{at}'s.pt"] for at in rl_steps]


def test_through_the_spool(store, impatient, tmp_path, monkeypatch):
    journeys.through_the_spool(play, store, tmp_path, monkeypatch)
    assert_holds(store)


def test_through_a_relay(file):
    journeys.through_a_relay(play, file)
    assert_holds(file)


def test_through_a_server(file, team_servers):
    with metrana.init("run", store=(url := team_servers.serve(file))) as run:
        play(run)
    assert_holds(url)


@pytest.mark.filterwarnings("ignore:this process is no longer the writer")
@pytest.mark.parametrize("is_late", [False, True])
def test_a_rewind_moves_the_later_ones(store, only_explicit_flushes, is_late):
    journeys.through_a_rewind(play, store, is_late=is_late)
    assert_holds(store, [0])
    assert_holds(store, [1, 2], "run.rewound-1")
    if not is_late:
        assert events(store)["kind"].tolist() == ["checkpoint", "rewind", "resume"]
        assert events(store)[["before", "after"]].values.tolist()[1] == [2, 0]


def test_copy_export_and_delete(store, file, tmp_path):
    with metrana.init("run", store=file) as run:
        play(run)
    transfer.copy_runs("run", file, store)
    assert_holds(store)
    transfer.export_runs("run", tmp_path / "export", store=store, format="parquet")
    metrana.delete_run("run", store=store)
    with QueryClient(store) as client, client.engine.connect() as connection:
        for table in (tables.summaries, tables.summary_layouts, tables.events):
            assert not connection.scalar(sa.select(sa.func.count()).select_from(table))
    transfer.import_path(tmp_path / "export", store=store)
    assert_holds(store)


def test_only_a_replaced_config_value_is_a_change(store):
    with metrana.init("run", store=store, config={"lr": 1, "gamma": 0.9}) as run:
        run.log_config({"lr": 2})  # before training
        play(run)
        run.log_config({"lr": 3, "gamma": 0.9, "new": 1})
    metrana.init("run", store=store, resume_strategy="allow", config={"lr": 3, "gamma": "none"}).close()
    changes = events(store).query("kind == 'config'")[["rl_step", "subject", "before", "after"]]
    assert changes.values.tolist() == [[2, "config/lr", 2, 3], [2, "config/gamma", 0.9, "none"]]


def test_a_process_that_joins_a_run_at_work_is_no_resume(store):
    with metrana.init("run", store=store) as run:
        play(run)
        run.flush()
        with metrana.init("run", store=store, resume_strategy="allow"):
            run.log({"loss": 1}, step=2)
            run.flush()
    assert set(events(store)["kind"]) == {"checkpoint"}


LAYOUT = SummaryLayout("observation", (), (2,), False)
BLOCK = SummaryBlock(LAYOUT.to_json(), False, ["a", "b"], np.ones((5, 2), np.int64), np.ones((2, 6), np.float32))


def vetted(records):
    return vetting.decode_and_vet(wire.encode(Envelope("0" * 32, "1" * 32, 1, 0, 0, 0), Batch(records))).batch


@pytest.mark.parametrize(
    "records",
    [
        Summaries([BLOCK._replace(layout="[]")]),
        Summaries([BLOCK._replace(layout=LAYOUT._replace(name="reward").to_json())]),
        Summaries([BLOCK._replace(layout=LAYOUT._replace(shape=(-1, -2)).to_json())]),
        Summaries([BLOCK._replace(layout=LAYOUT._replace(labels=(("agent",),)).to_json())]),
        Summaries([BLOCK._replace(environments=["a"])]),
        Summaries([BLOCK._replace(place=-BLOCK.place)]),
        Summaries([BLOCK._replace(values=BLOCK.values[:, 1:])]),
        Summaries([BLOCK._replace(values=BLOCK.values.astype(np.float16))]),
        Events([Event(-2, "checkpoint")]),
        Events([Event(0, "")]),
        Events([Event(0, "config", "config/lr", 1, 2)]),
    ],
)
def test_a_server_refuses_what_no_call_could_have_made(records):
    with pytest.raises(wire.DamagedBatchError):
        vetted(records)


def test_a_batch_that_is_too_large_is_cut():
    halves = [vetted(*half).get(Summaries).blocks for half in sizing.halves(Batch(Summaries([BLOCK])))]
    assert [block.environments for (block,) in halves] == [["a"], ["b"]]
