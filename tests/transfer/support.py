from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from metrana import MetranaError
from metrana.query import QueryClient, SeriesQuery
from metrana.store import tables
from metrana.store.access import open_for_writing
from metrana.store.location import StoreLocation


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def env_points(store, run, metric, scale="EPISODE", columns=("environment_id", "episode", "rl_step", "value")):
    with QueryClient(store) as client:
        frame = client.fetch_rl_env_points(run, SeriesQuery(metric).with_scale(scale))
    return list(frame[list(columns)].itertuples(index=False, name=None))


def curve(store, run, metric):
    """A run-level series as {step: value}."""
    with QueryClient(store) as client:
        frame = client.fetch_float_series(run, SeriesQuery(metric).with_scale("ML_STEP"))
    return {step: value for (_, step), value in frame.iloc[:, 0].items()}


def all_rows(store):
    engine = open_for_writing(StoreLocation.of(store))
    with engine.connect() as connection:
        found = {
            name: sorted(map(repr, connection.execute(sa.select(table))))
            for name, table in tables.metadata.tables.items()
        }
    engine.dispose()
    return found


@contextmanager
def refused(store, match):
    """The block raises an error that says `match`, and leaves the store as it was."""
    before = all_rows(store)
    with pytest.raises(MetranaError, match=match):
        yield
    assert all_rows(store) == before


def write_events(folder, start, scalars):
    """The event file of a job that began `start` seconds into the test, and logged a (tag, step, value) each 10 ms."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    start += 1_700_000_000
    writer = RecordWriter(str(path := folder / f"events.out.tfevents.{start:.3f}.host"))
    for index, (tag, step, value) in enumerate(scalars):
        summary = {"value": [{"tag": tag, "simple_value": value}]}
        writer.write(Event(wall_time=start + index / 100, step=step, summary=summary).SerializeToString())
    writer.close()
    return path
