import numpy as np
import pytest

from metrana import MetranaValidationError, Scale
from metrana.model.attributes import encode_attribute
from metrana.model.series import SeriesIdentity
from metrana.store.access import open_for_writing
from metrana.store.databases import sqlite_values
from metrana.store.location import StoreLocation
from metrana.store.names import NamedPoints
from metrana.store.points import Points
from metrana.store.records.batch import Batch
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.step_points import StepPoints
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rows import create_run
from tests.write.stored import Stored, run_names

REWARD = SeriesIdentity("r", Scale.ENVIRONMENT_STEP)


@pytest.fixture
def engine(store):
    engine = open_for_writing(StoreLocation.of(store))
    yield engine
    engine.dispose()


def points(environment, step):
    step = np.array(step)
    return Points(np.array(environment), step // 2, step % 2, step, step, step * 1.5)


def steps_batch(names, environment, step):
    return Batch(StepPoints(NamedPoints([REWARD], names, points(environment, step))))


def test_columns_are_written_and_rewound_in_the_callers_transaction(engine, store):
    with engine.begin() as connection:
        run = RunImport(connection, create_run(connection, "run", status="finished", created_at=5))
        run.write(steps_batch(["a", "b"], [1, 0, 1, 0], [0, 0, 1, 3]))
        run.write(
            Batch(
                EpisodePoints.of_points(
                    NamedPoints([SeriesIdentity("return", Scale.EPISODE)], ["a"], points([0, 0], [2, 0]))
                )
            )
        )
        run.write_env_attributes([("a", "map", 0, None, encode_attribute("maze"))])
        run.rewind(2)
        run.write(steps_batch(["a"], [0], [2]))
        run.finish()

    stored, sibling = Stored(store), Stored(store, "run.rewound-1")
    assert (stored.values("r", "a"), stored.values("r", "b"), sibling.values("r", "a")) == ([0, 3], [0, 1.5], [4.5])
    assert stored.episodes == {("return", "a"): {0: (0, 0), 1: (2, 3)}}
    assert stored.environment_attributes("a", 9) == {"map": "maze"}
    assert (stored.run.status, stored.run.created_at) == ("finished", 5)


@pytest.mark.parametrize("steps", [[3, 2], [1, 2]])
def test_steps_that_go_back_leave_the_store_as_it_was(engine, store, steps):
    with pytest.raises(MetranaValidationError, match="goes back"), engine.begin() as connection:
        run = RunImport(connection, create_run(connection, "run"))
        run.write(steps_batch(["a"], [0], [1]))
        run.write(steps_batch(["a"], [0, 0], steps))
    assert run_names(store) == []


def test_many_rows_fit_an_old_sqlites_variable_limit(engine, store, monkeypatch):
    monkeypatch.setattr(sqlite_values, "_variable_limit", lambda _: 999)
    names = [f"env,{n}" for n in range(1100)]
    with engine.begin() as connection:
        if hasattr(driver := connection.connection.driver_connection, "setlimit"):
            driver.setlimit(9, 999)
        run = RunImport(connection, create_run(connection, "run"))
        for step in (0, 1):
            run.write(steps_batch(names, range(1100), [step] * 1100))
            run.write_env_attributes([(name, "at", step, step, encode_attribute(step)) for name in names])
        run.write(steps_batch(names, range(1100), [2] * 1100))
        run.rewind(1)

    stored = Stored(store)
    assert all(stored.values("r", name) == [0, 1.5] for name in names)
    assert stored.environment_attributes(names[-1], 0) == {"at": 0}
