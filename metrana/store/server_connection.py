"""Requests to a team's server. It follows no redirect and uses no proxy, so a token goes only where the URL says."""

import contextlib
import functools
import http.client
import json
import os
import re
import socket
import ssl
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from metrana.model import errors
from metrana.model.errors import MetranaError, MetranaStoreError, RefusedError
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation, is_loopback
from metrana.store.runs.delivery import RunGoneError

ROUTES = "/link/v1"
MEDIA_TYPE = "application/x-metrana"

# For a server that is restarting. More would ride out a slower restart, and take longer to report a wrong address.
RESTART_PATIENCE_SECS = 15.0
_RETRY_SECS = 0.25
_CONNECT_SECS = 5.0
_GREETING_SECS = 30.0
_LONGEST_ERROR_BYTES = 1 << 16


class ServerAwayError(MetranaStoreError):
    """The server did not answer, and may soon."""


def token_to_send(location: StoreLocation) -> str:
    """Raises `RefusedError` if there is none, or if it would cross a network unencrypted. It goes by the text alone."""
    if (token := location.token) is None:
        raise RefusedError(f"the server {location} needs a token: set METRANA_TOKEN")
    if not re.fullmatch(r"[!-~]+", token):
        raise RefusedError(f"the token for {location} has a space or an odd character in it")
    is_allowed = os.environ.get("METRANA_ALLOW_HTTP", "").strip().lower() in ("1", "true", "yes")
    if location.url.drivername == "http" and not (is_loopback(location.url.host or "") or is_allowed):
        raise RefusedError(
            f"a token is not sent to {location}, since anybody on the network could read it. "
            "Use https://, or on a network that you trust set METRANA_ALLOW_HTTP=1"
        )
    return token


class ServerConnection:
    """Threads may share one. Each request has a socket to itself, which is kept for a later one."""

    def __init__(self, location: StoreLocation) -> None:
        self._location, url = location, location.url
        self._root = (f"/{quote(url.database)}" if url.database else "") + ROUTES
        self._idle: list[http.client.HTTPConnection] = []
        self._process = os.getpid()

    def ask(self, route: str, body: bytes, timeout_secs: float | None, *, insist: bool = False) -> Any:
        """The JSON answer. With `insist`, a restart is waited out, so the request must be safe to repeat."""
        deadline = time.monotonic() + insist * RESTART_PATIENCE_SECS
        while True:
            try:
                with self.request(route, body, timeout_secs) as response:
                    return json.loads(response.read())
            except ServerAwayError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY_SECS)

    @contextlib.contextmanager
    def request(self, route: str, body: bytes, timeout_secs: float | None) -> Iterator[http.client.HTTPResponse]:
        """The response, if it is a success. `timeout_secs` limits each silence of the server's."""
        try:
            connection, response = self._send(route, body, timeout_secs)
            try:
                if response.status != 200 or response.getheader("Content-Type") != MEDIA_TYPE:
                    raise self._error_in(response)
                yield response
            except BaseException:
                connection.close()
                raise
        except (OSError, http.client.HTTPException) as error:
            is_lasting = isinstance(error, ssl.SSLError | socket.gaierror) and not isinstance(error, ssl.SSLEOFError)
            message = f"cannot reach the server {self._location}: {cause_of(error)}"
            if isinstance(error, ssl.SSLCertVerificationError):
                message += ". If your lab signs its own certificates, set SSL_CERT_FILE to the signer's"
            raise (MetranaStoreError if is_lasting else ServerAwayError)(message) from None
        if response.isclosed() and connection.sock is not None:
            self._idle.append(connection)
        else:
            connection.close()

    def greet(self) -> None:
        """Raise now if the address or the token is wrong."""
        self.ask("errands/greet", b"{}", _GREETING_SECS)

    def dispose(self) -> None:
        """The next request connects again."""
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def __del__(self) -> None:
        self.dispose()

    def __reduce__(self) -> Any:
        raise TypeError("a connection to a server holds a token, so it cannot be pickled")

    def _send(
        self, route: str, body: bytes, timeout_secs: float | None
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse]:
        # Not when the object is made: a pickled run that lacks its token must still be able to log, to its spool.
        headers = {"Authorization": f"Bearer {token_to_send(self._location)}", "Content-Type": MEDIA_TYPE}
        if self._process != os.getpid():  # the parent's sockets
            self._process = os.getpid()
            self.dispose()
        while True:
            try:
                connection, was_idle = self._idle.pop(), True
            except IndexError:
                connection, was_idle = self._connect(), False
            try:
                connection.sock.settimeout(timeout_secs)
                connection.request("POST", f"{self._root}/{route}", body, headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                # A server may drop a connection that is idle. That is no outage, so try again with another.
                if not (was_idle and isinstance(error, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError)):
                    raise

    def _connect(self) -> http.client.HTTPConnection:
        url = self._location.url
        connection: http.client.HTTPConnection
        if url.drivername == "https":
            context = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            connection = http.client.HTTPSConnection(url.host or "", url.port or 443, context=context)
        else:
            connection = http.client.HTTPConnection(url.host or "", url.port or 80)
        connection.timeout = _CONNECT_SECS
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    def _error_in(self, response: http.client.HTTPResponse) -> MetranaError:
        try:
            reply = json.loads(response.read(_LONGEST_ERROR_BYTES))
            message, kind = str(reply["message"]), str(reply.get("error"))
        except (ValueError, KeyError, TypeError):
            return self._foreign_error(response.status)
        if kind == RunGoneError.__name__:
            return RunGoneError(message)
        if response.status in (404, 405) and kind not in vars(errors):
            return self._foreign_error(response.status)
        if response.status >= 500:
            return MetranaStoreError(f"the server {self._location} failed: {message}")
        known = vars(errors).get(kind)
        if isinstance(known, type) and issubclass(known, MetranaError) and known is not RefusedError:
            return known(message)
        return RefusedError(f"the server {self._location} refused: {message}")

    def _foreign_error(self, status: int) -> MetranaError:
        """For an answer that came from a proxy, or from some other program."""
        if status in (502, 503, 504):
            return ServerAwayError(f"cannot reach the server {self._location}: its proxy answered {status}")
        if status == 413:
            return RefusedError(f"a proxy in front of {self._location} refused a large request: raise its limit")
        advice = "Give the address that it redirects to." if 300 <= status < 400 else "Is `metrana serve` there?"
        return MetranaStoreError(f"{self._location} answered {status}, and not as a team's server does. {advice}")


@functools.lru_cache(maxsize=4)
def _tls_context(*_trusted: str | None) -> ssl.SSLContext:
    """Kept, since reading the system's certificates is slow. OpenSSL itself reads the variables that name them."""
    return ssl.create_default_context()


def run_errand(location: StoreLocation, errand: str, *, insist: bool = False, **arguments: object) -> Any:
    """Have the server do something that needs no writer, such as renaming a run. It takes as long as it takes."""
    connection = ServerConnection(location)
    try:
        return connection.ask(f"errands/{errand}", json.dumps(arguments).encode(), None, insist=insist)
    finally:
        connection.dispose()
