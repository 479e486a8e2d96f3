import numpy as np
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import QueryClient, QueryValueError
from metrana.store import tables
from metrana.store.access import open_for_reading, open_for_writing
from metrana.store.location import StoreLocation
from tests.support.served import database_behind


def fill(store, name, steps=10, **options):
    """A run with rows in every table that a writer fills, and the sibling `<name>.rewound-1`."""
    with metrana.init(name, store=store, tags=["t"], config={"lr": 1}, **options) as run:
        for rl_step in range(2):
            values = np.random.default_rng(rl_step).random(steps)
            run.log_rl_environment_step("reward", values, rl_step, episode=rl_step)
            run.log_env_attributes("default", {"level": rl_step})
            run.log_rl_episode("ret", 1.0, rl_step)
            run.log("loss", 0.5)
    metrana.init(name, store=store, resume_strategy="allow", rewind_to_rl_step=0, **options).close()


def contents(store):
    engine = open_for_reading(StoreLocation.of(database_behind(store)))
    with engine.connect() as connection:
        rows = {
            table: sorted(map(repr, connection.execute(sa.select(table)))) for table in tables.metadata.sorted_tables
        }
    engine.dispose()
    return rows


def names(store, project="default"):
    engine = open_for_reading(StoreLocation.of(database_behind(store)))
    with engine.connect() as connection:
        found = set(connection.scalars(sa.select(tables.runs.c.name).where(tables.runs.c.project == project)))
    engine.dispose()
    return found


def rewards(store, name):
    with QueryClient(store) as client:
        return client.fetch_rl_env_points(name, "reward(scale=ENV_STEP)")["value"].tolist()


def test_rename_takes_siblings_along_and_leaves_look_alikes(store):
    fill(store, "a%")
    fill(store, "a%", project_name="other")
    metrana.init("a%.mine", store=store).close()
    before = rewards(store, "a%")
    metrana.rename_run("a%", "a%", store=store)
    metrana.rename_run("a%", "b'", store=store)
    assert names(store) == {"b'", "b'.rewound-1", "a%.mine"}
    assert names(store, "other") == {"a%", "a%.rewound-1"}
    assert rewards(store, "b'") == before


def test_a_refused_rename_changes_nothing(store):
    fill(store, "alpha")
    for name in ("b", "c.rewound-1"):
        metrana.init(name, store=store).close()
    before = contents(store)
    for taken in ("b", "c"):
        with pytest.raises(metrana.MetranaRunAlreadyExistsError, match=f"the run '{taken}"):
            metrana.rename_run("alpha", taken, store=store)
    for bad in ("", "x" * 401, "a\x00", None):
        with pytest.raises(metrana.MetranaValidationError, match="new_name"):
            metrana.rename_run("alpha", bad, store=store)
    with pytest.raises(QueryValueError, match="Did you mean 'alpha'"):
        metrana.rename_run("alhpa", "z", store=store)
    assert contents(store) == before


def test_a_live_writer_follows_a_rename_and_outlasts_a_vacuum(store):
    with metrana.init("old", store=store) as run:
        run.log_rl_environment_step("reward", 1.0, 0, episode=0)
        run.flush()
        metrana.rename_run("old", "new", store=store)
        metrana.init("old", store=store).close()
        metrana.reclaim_space(store)
        run.log_rl_environment_step("reward", 2.0, 0, episode=0)
    assert rewards(store, "new") == [1.0, 2.0]
    assert names(store) == {"old", "new"}


def test_delete_leaves_no_row_and_touches_no_other_run(store):
    fill(store, "kept")
    fill(store, "gone", project_name="other")
    before = contents(store)
    fill(store, "gone")
    assert metrana.delete_run("gone", store=store) == ["gone", "gone.rewound-1"]
    assert contents(store) == before


def test_a_sibling_can_be_deleted_alone(store):
    fill(store, "a")
    before = rewards(store, "a")
    assert metrana.delete_run("a.rewound-1", store=store) == ["a.rewound-1"]
    assert rewards(store, "a") == before


def test_a_running_run_is_deleted_only_by_force_or_once_it_has_crashed(store):
    for name in ("live", "crashed"):
        metrana.init(name, store=store).close()
    engine = open_for_writing(StoreLocation.of(database_behind(store)))
    with engine.begin() as connection:
        connection.execute(sa.update(tables.runs).values(status="running"))
        connection.execute(sa.update(tables.runs).where(tables.runs.c.name == "crashed").values(heartbeat_at=0))
    engine.dispose()
    with pytest.raises(metrana.MetranaValidationError, match="still running"):
        metrana.delete_run("live", store=store)
    assert metrana.delete_run("crashed", store=store) == ["crashed"]
    assert metrana.delete_run("live", store=store, force=True) == ["live"]


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
def test_the_writer_of_a_deleted_run_fails_and_spares_its_namesake(store):
    run = metrana.init("a", store=store)
    run.log_rl_environment_step("reward", 1.0, 0, episode=0)
    run.flush()
    metrana.delete_run("a", store=store, force=True)
    with metrana.init("a", store=store) as namesake:
        namesake.log_rl_environment_step("reward", 5.0, 0, episode=0)
    with pytest.raises(metrana.MetranaError, match="deleted"), run:
        run.log_rl_environment_step("reward", 2.0, 0, episode=0)
        run.flush()
    assert rewards(store, "a") == [5.0]


def test_reclaim_space_frees_what_a_deleted_run_held(store):
    fill(store, "kept")
    fill(store, "big", steps=50_000)
    metrana.reclaim_space(store)
    metrana.delete_run("big", store=store)
    before = contents(store)
    assert metrana.reclaim_space(store) >= 2 * 50_000 * 8
    assert contents(store) == before


def test_a_missing_store_is_not_created(store):
    for call in (
        lambda: metrana.rename_run("a", "b", store=store),
        lambda: metrana.delete_run("a", store=store),
        lambda: metrana.reclaim_space(store),
        lambda: QueryClient(store).fetch_projects(),
    ):
        with pytest.raises(metrana.MetranaStoreError, match="there is no store"):
            call()


@pytest.mark.parametrize("finish", [metrana.reclaim_space, lambda store: metrana.delete_run("other", store=store)])
def test_a_delete_that_is_stopped_has_hidden_the_run_and_the_next_one_finishes_it(store, monkeypatch, finish):
    fill(store, "kept")
    alone = contents(store)
    fill(store, "gone", steps=2000)
    monkeypatch.setattr("metrana.store.runs.deleting._ROWS_AT_ONCE", 2)
    commits = []

    def stop_part_way(connection):
        commits.append(connection)
        if len(commits) == 12:
            raise KeyboardInterrupt

    sa.event.listen(sa.Engine, "commit", stop_part_way)
    try:
        with pytest.raises(KeyboardInterrupt):
            metrana.delete_run("gone", store=store)
    finally:
        sa.event.remove(sa.Engine, "commit", stop_part_way)
    assert names(store) == {"kept", "kept.rewound-1"}
    assert contents(store)[tables.segments] != alone[tables.segments]

    if finish is not metrana.reclaim_space:
        metrana.init("other", store=store).close()
    finish(store)
    assert contents(store) == alone
