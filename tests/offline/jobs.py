"""What the tests of offline folders share."""

import contextlib
import os

import pytest

import metrana
from metrana.write.control import control_of


def kill(run):
    """As `kill -9` does, just after a flush: the writer stops, and says nothing."""
    run.flush()
    writer = control_of(run).writer
    writer._flusher.call(writer._flusher.stop)
    writer._flusher._thread.join()
    writer.closed = True
    if control_of(run).location.folder is None:
        writer._link.close()


@contextlib.contextmanager
def online():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("METRANA_OFFLINE", raising=False)
        yield


def train(run, values, rl_step=0):
    """A batch for each value."""
    for value in values:
        run.log_rl_environment_step("r", value, rl_step, episode=0)
        run.flush()


def job(values, name="run", **arguments):
    with metrana.init(name, **arguments) as run:
        train(run, values)


def parts(folder):
    return sorted(folder.glob("*/*/*.batches"))


def seeds(count):
    return range(count * int(os.environ.get("METRANA_TEST_SEEDS", "1")))
