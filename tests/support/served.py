"""Running the suite's own tests through a team's server.

One process on loopback serves every store of the session, each under a path of its own. By default the tests in
`IN_CI` run through it, on SQLite. With `METRANA_TEST_SERVER=all`, all those in `ALL` do, on both databases.
"""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from collections import OrderedDict

import pytest

IN_CI = (
    "tests/cli/",
    "tests/offline/test_random_jobs.py",
    "tests/query/test_cautions.py",
    "tests/query/test_reference_examples.py",
    "tests/write/test_mixed_logging.py",
    "tests/write/test_outages.py::test_a_late_replay",
    "tests/write/test_outages.py::test_a_resume_replays_first",
    "tests/write/test_outages.py::test_sync_replays_exactly_once",
    "tests/write/test_writers.py",
)
ALL = ("tests/cli/", "tests/offline/", "tests/query/", "tests/traces/", "tests/write/", "tests/test_housekeeping.py")
LEFT_OUT = (
    # They patch or watch the code that runs beside the database, which is in another process.
    "test_a_delete_that_is_stopped_",
    "test_commits_between_a_querys_statements_",
    "test_curves_from_unpacked_points_",
    "test_listed_episodes_are_those_of_the_model",
    "test_result_curves_",
    "test_texts_stand_beside_their_episodes",
    "test_the_run_has_rollups_",
    "test_the_statements_do_not_grow_",
    # They need the database itself: to copy runs, to relay, to serve it, or for it to be absent or of another format.
    "test_a_missing_store_",
    "test_a_newer_store_",
    "test_batches_that_are_lost_repeated_",
    "test_candidates_are_replaced_through_a_relay_",
    "test_copy_export_and_delete",
    "test_episode_routes.py",
    "test_evaluation_that_shares_an_id_",
    # They need an administrator's token.
    "_outlasts_a_vacuum",
    "test_reclaim_space_",
)

_databases = {}  # by the server's URL, as messages show it


def is_wanted(item):
    kind = getattr(item, "callspec", None) and item.callspec.params.get("new_store")
    if not str(kind).startswith("served"):
        return True
    if any(name in item.nodeid for name in LEFT_OUT):
        return False
    if os.environ.get("METRANA_TEST_SERVER") == "all":
        return item.nodeid.startswith(ALL)
    return kind == "served-sqlite" and item.nodeid.startswith(IN_CI)


def database_behind(store):
    from metrana.store.location import StoreLocation

    return _databases.get(str(StoreLocation.of(store)), store)


def new_token(database, user, role="write", workspace=None):
    from metrana.housekeeping import changing
    from metrana.store.location import StoreLocation
    from metrana.store.tokens import Grant, create_token

    with changing(StoreLocation.of(database), create=True) as engine, engine.begin() as connection:
        return create_token(connection, Grant(user, role, workspace))


def with_token(url, token):
    return url.replace("://", f"://{token}@", 1)


class ServerProcess:
    """`metrana serve` on a free port of loopback, which it keeps when it is started again. Use as a context manager."""

    def __init__(self, database, *options, log=None):
        self._arguments, self._log, self._port = ["--store", str(database), *map(str, options)], log, "0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Returns once it listens. Requests wait from then until it is ready."""
        command = [sys.executable, "-m", "metrana", "serve", "--port", self._port, *self._arguments]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True, start_new_session=True
        )
        self.url, self._port = re.search(r"https?://127.0.0.1:(\d+)", self.process.stdout.readline()).group(0, 1)

    def kill(self):
        """As a crash would, with its workers."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()


class TeamServers:
    """Use as a context manager."""

    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._port, command = listener.getsockname()[1], [sys.executable, "-m", __name__, str(listener.fileno())]
            root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
            self._process = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE, cwd=root)
        self._patch = pytest.MonkeyPatch()
        self._lend_engines()
        return self

    def __exit__(self, *_):
        self._patch.undo()
        self._process.kill()
        self._process.communicate()

    def url_of(self, database):
        url = f"http://127.0.0.1:{self._port}/{len(_databases)}"
        _databases[url] = str(database)
        self._process.stdin.write(f"{database}\n".encode())
        self._process.stdin.flush()
        return url

    def serve(self, database):
        """The URL, with the token of a user who writes and is no administrator."""
        token = new_token(database, "tester")
        return with_token(self.url_of(database), token)

    def _lend_engines(self):
        """Many tests check an answer against SQL of their own. Give them the database that is behind the server."""
        from metrana.query import QueryClient

        real = QueryClient.engine.fget

        def engine(client):
            location = client._reader.location
            if not location.is_server or location.url.port != self._port:
                return real(client)
            if "lent" not in vars(client._reader.server):
                client._reader.server.lent = QueryClient(database_behind(location))
            return client._reader.server.lent.engine

        self._patch.setattr(QueryClient, "engine", property(engine))


class _ByPath:
    """An ASGI application that hands `/N/...` to the team's application of the Nth database on standard input."""

    _MOST_OPEN = 6

    def __init__(self):
        self._databases, self._open, self._opening = [], OrderedDict(), asyncio.Lock()

    async def __call__(self, scope, receive, send):
        from metrana.server import create_team_app

        number = int(scope["path"].split("/")[1])
        async with self._opening:
            while len(self._databases) <= number:
                self._databases.append(sys.stdin.readline().strip())
            if number not in self._open:
                app, running = create_team_app(self._databases[number]), contextlib.AsyncExitStack()
                await running.enter_async_context(app.router.lifespan_context(app))
                self._open[number] = app, running
            self._open.move_to_end(number)
            if len(self._open) > self._MOST_OPEN:
                await self._open.popitem(last=False)[1][1].aclose()
        await self._open[number][0]({**scope, "root_path": f"/{number}"}, receive, send)


if __name__ == "__main__":
    import warnings

    import uvicorn

    import metrana

    warnings.simplefilter("ignore", metrana.MetranaWarning)
    uvicorn.run(_ByPath(), fd=int(sys.argv[1]), log_level="warning", lifespan="off", ws="none", interface="asgi3")
