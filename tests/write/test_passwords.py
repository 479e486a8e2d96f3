"""A pickled run holds no password, and still writes to a store that asks for one."""

import os
import pickle
import subprocess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import psycopg
import pytest

import metrana
from metrana.write.control import control_of
from tests.write.processes import command
from tests.write.stored import Stored

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def _user_with_a_password(postgres_server):
    with psycopg.connect(postgres_server.url(), autocommit=True) as connection:
        connection.execute(f"CREATE ROLE pickler LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
        rules = Path(connection.execute("SHOW hba_file").fetchone()[0])
        rules.write_text(f"host all pickler 127.0.0.1/32 md5\n{rules.read_text()}")
        connection.execute("SELECT pg_reload_conf()")


@pytest.fixture(params=["before the host", "as a parameter"])
def url(request, postgres_server, _user_with_a_password):
    address = postgres_server.new_store()
    with mock.patch.dict(os.environ):  # which undoes what `init` leaves there
        if request.param == "before the host":
            yield address.replace("metrana@", f"pickler:{PASSWORD}@")
        else:
            yield address.replace("metrana@", "pickler@") + f"&password={PASSWORD}"


def as_on_another_host(**variables):
    return mock.patch.dict(os.environ, {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"], **variables}, clear=True)


def log_once(pickled, step):
    with pickle.loads(pickled) as handle:
        handle.log("loss", 1, step=step)


def test_another_host_takes_the_password_from_its_environment(url):
    with metrana.init("run", store=url) as run:
        pickled, through_a_pipe = pickle.dumps(run), ForkingPickler.dumps(run)
    assert PASSWORD.encode() not in pickled + pickle.dumps(pickle.loads(pickled))
    with as_on_another_host(METRANA_URL=url):
        log_once(pickled, 0)
    with as_on_another_host(PGPASSWORD=PASSWORD):
        log_once(pickled, 1)
    with as_on_another_host():
        log_once(through_a_pipe, 2)
        with pytest.warns(metrana.MetranaWarning, match="A pickled run holds no password"):
            log_once(pickled, 3)
    assert Stored(url).points == {"loss": {0: 1, 1: 1, 2: 1}}
    assert metrana.sync(url).points == 1


def test_the_password_of_another_account_is_not_used(url):
    with metrana.init("run", store=url) as run:
        pickled = pickle.dumps(run)
    for other in (url.replace("pickler", "other"), url.replace("127.0.0.1", "localhost"), "not://an address"):
        with as_on_another_host(METRANA_URL=other):
            address = control_of(pickle.loads(pickled)).location.url
        assert PASSWORD not in address.render_as_string(hide_password=False)


@pytest.mark.slow
@pytest.mark.parametrize("url", ["before the host"], indirect=True)
def test_a_child_inherits_the_password(url):
    script = "import pickle; pickle.load(sys.stdin.buffer).log('loss', 1)"
    with metrana.init("run", store=url) as run:
        subprocess.run(command(script, ""), input=pickle.dumps(run), check=True, timeout=300)
    assert Stored(url).points == {"loss": {0: 1}}
