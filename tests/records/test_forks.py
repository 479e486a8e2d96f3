"""A fork holds what its parent would after a rewind, and goes its own way from there."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

import metrana
from metrana import MetranaStoreError, MetranaValidationError, QueryNotFoundError
from metrana.query import QueryClient
from metrana.store import tables
from metrana.store.location import StoreLocation
from metrana.store.runs import forking
from metrana.transfer.chunks import Codebook
from metrana.transfer.whole_runs.contents import PARTS, stored_runs
from metrana.write.sending.link import DirectLink
from tests.support.served import new_token, with_token
from tests.write.test_outages import locked


def train(run, rl_steps, seed=0):
    """Two agents whose episodes straddle RL steps, with evaluation and every other kind of record."""
    for rl_step in rl_steps:
        rng = np.random.default_rng([seed, rl_step])
        done, mass = rng.random((5, 4)) < 0.15, rng.random((5, 4))
        for agent in ("red", "blue"):
            rewards, seen = rng.normal(size=(5, 4)), rng.normal(size=(5, 4, 2))
            seen[0, 0, 0] = np.nan if rl_step % 3 == 1 else 0
            given = {"traces": {"observation": seen}, "terms": {"speed": rewards}, "attributes": {"mass": mass}}
            run.log_rollout(rewards, done, rl_step=rl_step, time_axis=0, labels={"agent": agent}, **given)
        run.log_rollout([1.0], [True], rl_step=rl_step, time_axis=None, env_id=[f"new-{rl_step}"], evaluation=True)
        run.log_rl_environment_step("clock", [1, 2], rl_step, episode=None, env_id="env-0")
        run.log_text("note", f"at {rl_step}", env_id="env-1", env_step=rl_step)
        run.log({"loss": rng.random(), f"only/{rl_step}": 1})
        run.log_histogram("weights", rng.normal(size=9))
        run.log_attributes("best", rl_step)
        run.log_event("checkpoint", f"{rl_step}.pt")
        run.flush()


def history(store, name, *, with_times=True):
    """All that a copy would carry, but for what is about the run's own jobs."""

    def is_history(row):
        is_own_event = row.get("kind") in ("fork", "rewind", "resume", "provenance")
        return not (is_own_event or row.get("path", "").startswith("sys/"))

    left_out = () if with_times else ("logged_at", "timestamp")
    with stored_runs(StoreLocation.of(store), "default", "default", name, siblings=False) as [run]:
        held = {
            part: sorted(
                repr({key: row[key] for key in row if key not in left_out})
                for rows in run.rows(part)
                for row in filter(is_history, rows)
            )
            for part in PARTS.keys() - {"run_owners"}
        }
        codebook = Codebook()
        points = [
            pd.DataFrame(codebook.portable(chunk)).drop(columns=[*left_out[1:]]) for chunk in run.points(codebook)
        ]
        held["points"] = sorted(row for frame in points for row in frame.itertuples(index=False, name=None))
    with QueryClient(store) as client:
        for evaluation in (False, True):
            episodes = client.fetch_rl_episodes(name, evaluation=evaluation) if points else pd.DataFrame()
            held[evaluation] = (
                client.get_rl_info(name, evaluation=evaluation),
                sorted(episodes.to_csv(index=False).split("\n")),
            )
    return held


def run_names(store):
    with QueryClient(store) as client:
        return sorted(client.fetch_runs(include_siblings=True)["name"])


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
@pytest.mark.parametrize("rl_step", [pytest.param(-1, marks=pytest.mark.slow), 2])
def test_a_fork_is_its_parent_rewound_and_carries_on_as_that_would(store, rl_step, monkeypatch):
    monkeypatch.setattr(forking, "_POINTS_PER_WRITE", 100)
    with metrana.init("parent", store=store, config={"lr": 1}) as run:
        train(run, range(5))
    before = history(store, "parent")
    fork = metrana.init("fork", store=store, fork_from="parent", fork_at_rl_step=rl_step)
    assert run_names(store) == ["fork", "parent"]
    assert history(store, "parent") == before
    rewound = metrana.init("parent", store=store, rewind_to_rl_step=rl_step)
    assert history(store, "fork") == history(store, "parent") != before
    for run in (fork, rewound):
        with run:
            train(run, range(rl_step + 1, rl_step + 3), seed=1)
    expected = history(store, "parent", with_times=False)
    metrana.delete_run("parent", store=store)
    assert history(store, "fork", with_times=False) == expected
    metrana.delete_run("fork", store=store)
    with QueryClient(store) as client, client.engine.connect() as connection:
        filled = [table for table in tables.metadata.tables.values() if connection.execute(sa.select(table)).first()]
    assert filled == [tables.numbers]


def test_it_records_its_parent_and_inherits_nothing_about_the_parents_job(file):
    with metrana.init("parent", store=file, config={"lr": 1, "gamma": 0.9}, tags="best") as parent:
        train(parent, range(2))
        parent.log_rl_episode("late", 1, rl_step=3)  # which is not flushed
        parent.log_video("camera", np.zeros((2, 16, 16, 3), np.uint8), env_id="env-0", episode=0)
        metrana.init("fork", store=file, fork_from="parent", config={"lr": 2}, provenance=False).close()
    with QueryClient(file) as client:
        about = client.list_run_attributes("fork")
        assert [about[f"sys/fork/{key}"] for key in ("parent", "rl_step")] == ["parent", 3]
        assert (about["config/lr"], about["config/gamma"]) == (2, 0.9)
        assert not {"sys/tags", "sys/host"} & about.keys() and client.fetch_provenance("fork").empty
        events = client.fetch_events("fork")[["rl_step", "kind", "subject"]].values.tolist()
        assert events[2:] == [[3, "fork", "parent"], [3, "config", "config/lr"]]
        assert client.fetch_runs(filter='attr(sys/fork/parent) == "parent"')["name"].tolist() == ["fork"]
    assert history(file, "fork")["videos"] == history(file, "parent")["videos"] != []


@pytest.mark.filterwarnings("ignore:cannot write to the store")
def test_what_the_parent_left_in_the_spool_is_taken_too(file, impatient):
    parent = metrana.init("parent", store=file)
    with locked(file):
        parent.log("loss", [3.0, 2.0])
        parent.close()
    with metrana.init("fork", store=file, fork_from="parent") as fork:
        assert fork.get_last_step("loss") == 1


def test_ranks_and_restarts_share_one_fork(store):
    with metrana.init("parent", store=store) as run:
        run.log("loss", [3.0, 2.0, 1.0])
    arguments = {"store": store, "fork_from": "parent", "fork_at_rl_step": 1, "resume_strategy": "allow"}
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(lambda _: metrana.init("fork", **arguments).close(), range(2)))
    metrana.delete_run("parent", store=store)
    with metrana.init("fork", **arguments) as run:
        run.log("loss", 7.0)
    with QueryClient(store) as client:
        assert client.fetch_float_series("fork", "loss")["loss"].tolist() == [3, 2, 7]
        assert client.fetch_events("fork")["kind"].tolist().count("fork") == 1
    for other in ({"fork_at_rl_step": 0}, {"fork_from": "another"}):
        with pytest.raises(MetranaValidationError, match="is no fork of"):
            metrana.init("fork", **{**arguments, **other})


def test_a_question_whose_answer_was_lost_forks_once(file):
    with metrana.init("parent", store=file) as run:
        train(run, [0])
    link, uid = DirectLink(StoreLocation.of(file)), uuid.uuid4().hex
    place = {"project": "default", "workspace": "default", "experiment": None, "description": None, "rl_step": None}
    for _ in range(2):
        assert link.ask("create_run", run=uid, writer=uid, name="fork", parent="parent", **place)["latest_rl_step"] == 0
    link.close()
    assert history(file, "fork") == history(file, "parent")


def test_refusals_leave_no_run(store, tmp_path, monkeypatch):
    metrana.init("parent", store=store).close()
    for arguments, error, cause in [
        ({"fork_from": "parnet"}, QueryNotFoundError, "no run 'parnet'.*'parent'"),
        ({"fork_from": "parent", "workspace_name": "other"}, QueryNotFoundError, "no run 'parent'"),
        ({"fork_from": "fork"}, MetranaValidationError, "of its own"),
        ({"fork_at_rl_step": 1}, MetranaValidationError, "needs fork_from"),
        ({"fork_from": "parent", "fork_at_rl_step": -2}, MetranaValidationError, "fork_at_rl_step must"),
    ]:
        with pytest.raises(error, match=cause):
            metrana.init("fork", store=store, **arguments)
    assert run_names(store) == ["parent"]
    monkeypatch.setenv("METRANA_OFFLINE", str(tmp_path / "offline"))
    with pytest.raises(MetranaStoreError, match="cannot fork 'parent' in the offline folder"):
        metrana.init("fork", fork_from="parent")
    assert not (tmp_path / "offline").exists()


@pytest.mark.slow
def test_through_a_server_it_takes_read_access_to_the_parent_and_belongs_to_whoever_made_it(file, team_servers):
    url = team_servers.url_of(file)
    grants = [("owner",), ("colleague",), ("reader", "read"), ("outsider", "write", "elsewhere")]
    owner, colleague, reader, outsider = (with_token(url, new_token(file, *grant)) for grant in grants)
    with metrana.init("parent", store=owner) as run:
        train(run, range(3))
    for store in (reader, outsider):
        with pytest.raises(MetranaStoreError, match="refused"):
            metrana.init("fork", store=store, fork_from="parent")
    with pytest.raises(QueryNotFoundError):
        metrana.init("fork", store=outsider, fork_from="parent", workspace_name="elsewhere")
    with metrana.init("fork", store=colleague, fork_from="parent", fork_at_rl_step=1) as fork:
        train(fork, [2], seed=1)
    with metrana.init("parent", store=owner, rewind_to_rl_step=1) as run:
        train(run, [2], seed=1)
    assert history(file, "fork", with_times=False) == history(file, "parent", with_times=False)
    with pytest.raises(MetranaStoreError, match="belongs to 'colleague'"):
        metrana.delete_run("fork", store=owner)
    metrana.delete_run("parent", store=owner)
    with QueryClient(reader) as client:
        assert client.list_run_attributes("fork")["sys/owner"] == "colleague"
