"""A token goes to its server, encrypted unless on loopback, and nowhere else."""

import logging
import os
import pickle
import socket
import subprocess
from unittest import mock

import pytest

import metrana
from metrana.model.errors import RefusedError
from metrana.query import QueryClient
from metrana.server.serving import Access
from metrana.store.location import StoreLocation
from metrana.store.server_connection import token_to_send
from metrana.write.handle import pickle_with_password
from tests.cli.test_commands import invoke
from tests.support.postgres import free_port
from tests.support.served import ServerProcess, new_token, with_token
from tests.write.stored import Stored

pytestmark = pytest.mark.usefixtures("own_spool")

TOKEN = "mtr_" + "5e" * 24


def only_with(**variables):
    """The environment of a process on another host."""
    return mock.patch.dict(os.environ, {"METRANA_SPOOL": os.environ["METRANA_SPOOL"], **variables}, clear=True)


@pytest.mark.parametrize("host", ["server.invalid", "192.0.2.1:8000", "[2001:db8::1]", "localhost.invalid"])
def test_plain_http_beyond_loopback_needs_leave(host):
    """On the function that decides, which connects to nothing."""
    plain, encrypted = (StoreLocation.of(f"{scheme}://{TOKEN}@{host}") for scheme in ("http", "https"))
    for unwilling in ({}, {"METRANA_ALLOW_HTTP": "0"}, {"METRANA_ALLOW_HTTP": "off"}):
        with only_with(**unwilling), pytest.raises(RefusedError, match="set METRANA_ALLOW_HTTP=1") as raised:
            token_to_send(plain)
        assert TOKEN not in str(raised.value)
    assert token_to_send(encrypted) == TOKEN
    with only_with(METRANA_ALLOW_HTTP="1"):
        assert token_to_send(plain) == TOKEN


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1:8000", "[::1]:8000"])
def test_plain_http_on_loopback_needs_none(host):
    assert token_to_send(StoreLocation.of(f"http://{TOKEN}@{host}")) == TOKEN


def test_that_decision_comes_before_any_connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for attempt in (lambda: metrana.init(store=url), lambda: QueryClient(url), lambda: metrana.sync(url)):
            with pytest.raises(RefusedError, match="needs a token: set METRANA_TOKEN"):
                attempt()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_proxy_in_the_environment_is_not_used(team):
    nobody = f"http://127.0.0.1:{free_port()}"
    proxies = {name: nobody for one in ("http_proxy", "all_proxy") for name in (one, one.upper())}
    with only_with(METRANA_URL=team.url, METRANA_TOKEN=team.tokens["alice"], **proxies), metrana.init("unproxied"):
        assert "unproxied" in QueryClient().fetch_runs()["name"].tolist()


@pytest.mark.parametrize(
    "text",
    [
        TOKEN,
        f"{TOKEN}@localhost:8000",
        f"http:/{TOKEN}@localhost",
        f"http://localhost/{TOKEN}",
        f"http://localhost?token={TOKEN}",
        f"http://{TOKEN}@localhost:port",
        "localhost:8000",
        "https:localhost",
    ],
)
def test_a_mistyped_address_is_neither_repeated_nor_taken_for_a_file(text):
    with pytest.raises(metrana.MetranaStoreError, match="URL") as raised:
        StoreLocation.of(text)
    assert TOKEN not in str(raised.value)


def test_a_user_name_in_the_url_is_no_token():
    with only_with(METRANA_TOKEN=TOKEN):
        assert StoreLocation.of("http://alice@localhost").token == TOKEN


def test_messages_and_logs_hold_no_token(team, caplog):
    caplog.set_level(logging.DEBUG, "metrana")
    away = f"http://{TOKEN}@127.0.0.1:{free_port()}"
    with QueryClient(team.store("alice")) as client, metrana.init("shown", store=team.store("alice")) as run:
        texts = [repr(client), repr(client._reader), repr(run), repr(StoreLocation.of(away))]
        for attempt in (
            lambda: QueryClient(away),
            lambda: metrana.sync(away),
            lambda: QueryClient(team.store("former")),
            lambda: metrana.init("shown", store=team.store("alice")),
            lambda: pickle.dumps(client),
        ):
            with pytest.raises((metrana.MetranaError, TypeError)) as raised:
                attempt()
            texts.append(str(raised.value))
    for command in ("runs", "sync", "ui", "serve", "tokens list"):
        texts.append(invoke(command, away).output)
    texts.append(team.request("alice", "GET", f"/{team.tokens['alice']}").text)
    texts.append(team.request("alice", "POST", "/private/store", json={}).text)
    assert not [text for text in [*texts, caplog.text] if "mtr_" in text]


def test_a_config_is_stored_without_it(team):
    token, store = team.tokens["alice"], team.store("alice")
    config = {"store": store, "token": token, "argv": ["train.py", f"--token={token}"], "env": {"T": token}}
    with metrana.init("configured", store=store, config=config, description=f"logged to {store}") as run:
        run.log_attributes("launcher", f"METRANA_TOKEN={token} python train.py")
    assert Stored(team.database, "configured").attributes["config/token"] == "***"
    assert token not in "".join(team.everything_stored())


def test_a_pickled_run_takes_it_from_where_it_is_loaded(team, own_spool):
    def log_once(step):
        with pickle.loads(pickled) as copy:
            copy.log("loss", 1, step=step)

    with metrana.init("pickled", store=team.store("alice")) as run:
        pickled = pickle.dumps(run)
    assert b"mtr_" not in pickled + pickle.dumps(pickle.loads(pickled))
    log_once(0)  # as in a child, which inherits the environment
    with only_with(METRANA_TOKEN=team.tokens["alice"]):
        log_once(1)
        assert team.tokens["alice"].encode() in pickle_with_password(pickle.loads(pickled))  # as runners get it
    with only_with(), pytest.warns(metrana.MetranaWarning, match="needs a token: set METRANA_TOKEN. Nothing is lost"):
        log_once(2)
    assert Stored(team.database, "pickled").points == {"loss": {0: 1, 1: 1}}
    assert metrana.sync(team.store("alice")).points == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_the_link_of_metrana_ui_does_not_hold_it(host):
    with only_with(METRANA_TOKEN=TOKEN):
        assert TOKEN not in Access.of(host, None).link(8000) + Access.of(host, TOKEN).link(8000)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:cannot write to the store")
def test_metrana_serve_with_tls_and_workers_loses_nothing_when_it_is_killed(postgres_server, tmp_path, monkeypatch):
    certificate, key, database = tmp_path / "certificate.pem", tmp_path / "key.pem", postgres_server.new_store()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    assert "needs its unencrypted key" in invoke(f"serve --certificate {certificate}", database).stderr
    token, options = new_token(database, "alice"), ("--certificate", certificate, "--key", key, "--workers", 2)
    with (tmp_path / "log").open("w") as log, ServerProcess(database, *options, log=log) as server:
        store = with_token(server.url, token)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setattr("metrana.store.server_connection._CONNECT_SECS", 120)  # while its workers start
        with metrana.init("run", store=store) as run:
            run.log_rl_environment_step("r", [0, 1], 0, episode=0)
            run.flush()
            server.kill()
            run.log_rl_environment_step("r", [2, 3], 1, episode=0)
            with pytest.raises(metrana.MetranaStoreError, match="It has been kept"):
                run.flush(timeout_secs=1)
            server.start()
            run.log_rl_environment_step("r", [4], 2, episode=0)
            run.flush(timeout_secs=120)
        assert QueryClient(store).fetch_rl_env_points("run", "r")["value"].tolist() == [0, 1, 2, 3, 4]
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(metrana.MetranaStoreError, match=r"certificate verify failed.*set SSL_CERT_FILE"):
            QueryClient(store)
    assert Stored(database).values() == [0, 1, 2, 3, 4]
    assert token not in (tmp_path / "log").read_text()
