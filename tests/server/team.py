"""A team's server with one user of each sort."""

import contextlib
import sqlite3

import httpx

from metrana.store.server_connection import MEDIA_TYPE, ROUTES
from tests.cli.test_commands import invoke
from tests.support.served import with_token

WORKSPACE = "lab"
_USERS = {
    "alice": "--write",
    "bob": "--write",
    "reader": "",
    "admin": "--admin",
    "outsider": "--admin --workspace elsewhere",
    "former": "--admin",
}


class Team:
    """`former`'s token has been revoked."""

    def __init__(self, database, servers):
        self.database = str(database)
        self.tokens = {user: self.new_token(f"{user} {options}") for user, options in _USERS.items()}
        assert invoke("tokens revoke former", database).exit_code == 0
        self.url = servers.url_of(database)
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=120)

    def new_token(self, arguments):
        (token,) = invoke(f"tokens create {arguments}", self.database).stdout.splitlines()
        return token

    def store(self, user):
        return with_token(self.url, self.tokens[user])

    def place(self, user):
        """The arguments of `init`, `QueryClient` and their kin."""
        return {"store": self.store(user), "workspace_name": WORKSPACE}

    def request(self, user, method, path, headers=(), **content):
        authorization = {"Authorization": f"Bearer {self.tokens[user]}"} if user else {}
        return self._http.request(method, path, headers={**authorization, **dict(headers)}, **content)

    def post(self, user, route, body):
        """As a Python client does."""
        return self.request(user, "POST", f"{ROUTES}/{route}", {"Content-Type": MEDIA_TYPE}, content=body)

    def deliver(self, user, data):
        return self.post(user, "batches?late=0&patience=60", data)

    def everything_stored(self):
        with contextlib.closing(sqlite3.connect(self.database)) as connection:
            return [line for line in connection.iterdump() if "sqlite_sequence" not in line]  # a try uses up an id

    def close(self):
        self._http.close()
