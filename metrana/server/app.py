"""The ASGI application, and its hold on the store."""

import contextlib
import mimetypes
import re
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import State
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from metrana.model.errors import MetranaStoreError, MetranaValidationError
from metrana.query import QueryClient
from metrana.server import (
    editing,
    limits,
    private,
    rpc_definitions,
    rpc_diagnosis,
    rpc_environments,
    rpc_episodes,
    rpc_explanations,
    rpc_series,
    run_listing,
    surveys,
)
from metrana.server.errors import handle_errors
from metrana.server.guard import Guard
from metrana.server.responses import Error
from metrana.store.formats.revisions import NoStoreError
from metrana.store.location import StoreLike, StoreLocation

_PORTAL = Path(__file__).parent / "portal"
_DESCRIPTION = (
    "Read-only access to a metrana store. Integers are returned as strings and accepted in either form. "
    'A float that is not finite is "NaN", "Infinity" or "-Infinity".'
)


def create_app(
    store: StoreLike = None,
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    timeout_secs: float | None = limits.TIMEOUT_SECS,
    max_series: int = limits.MAX_SERIES,
    max_points: int = limits.MAX_POINTS,
    wait: bool = False,
) -> FastAPI:
    """The portal and the JSON API over a store, for any ASGI server.

    Args:
        store: A SQLite path or a database URL. The default is `$METRANA_URL`, else `./metrana.db`.
        token: What every request must show. Without one, only loopback is answered.
        allowed_hosts: Names, other than `localhost`, that a request's Host header may hold.
        timeout_secs, max_series, max_points: The limits of each query, as for `QueryClient`.
        wait: Accept a store that does not exist yet. The portal shows its first run when that comes.

    Returns:
        The application.

    Examples:
        >>> from metrana.server import create_app
        >>> create_app("later.db", wait=True).title
        'metrana'
    """
    if token is not None and not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
        raise MetranaValidationError("token must be one or more letters, digits and characters of _.~+/=-")
    location = StoreLocation.of(store)
    if location.is_server:
        raise MetranaStoreError(f"{location} is a team's server, which has the portal itself: open it in a browser")
    served = served_store(location, timeout_secs, max_series, max_points)
    with contextlib.suppress(*([NoStoreError] if wait else [])):
        served.client.close()  # so that a store that cannot be read is reported at once

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        served.release()

    app = new_app(served, lifespan)
    if location.path is not None:
        app.add_middleware(ReleaseWhenIdle, store=served)
    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    app.add_middleware(Guard, token=token, allowed_hosts=hosts)
    return app


def served_store(
    location: StoreLocation,
    timeout_secs: float | None = limits.TIMEOUT_SECS,
    max_series: int = limits.MAX_SERIES,
    max_points: int = limits.MAX_POINTS,
) -> "ServedStore":
    def connect() -> QueryClient:
        client = QueryClient(location, max_series=max_series, max_points=max_points, timeout_secs=timeout_secs)
        client._reader = replace(client._reader, advice_for="portal")
        return client

    return ServedStore(location, max_points, connect)


def new_app(served: "ServedStore", lifespan: Lifespan[FastAPI]) -> FastAPI:
    """The routes that read. The caller adds a guard."""
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(
        title="metrana", version="1", description=_DESCRIPTION, docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.state = served
    for module in (rpc_environments, rpc_definitions, rpc_series, rpc_episodes, rpc_explanations, rpc_diagnosis):
        app.include_router(module.router, prefix="/v1", responses={"4XX": {"model": Error}})
    for module in (private, run_listing, surveys):
        app.include_router(module.router, prefix="/private", include_in_schema=False)
    app.include_router(editing.router, include_in_schema=False)
    app.add_api_route("/", lambda: FileResponse(_PORTAL / "index.html"), include_in_schema=False)
    app.add_api_route("/docs", lambda: FileResponse(_PORTAL / "docs.html"), include_in_schema=False)
    # The Windows registry often calls it text/plain, which browsers refuse for a module.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/portal", StaticFiles(directory=_PORTAL))
    handle_errors(app)
    return app


class ServedStore(State):
    """An application's state. The store may not exist yet, so `client` is made at the first request that finds it."""

    def __init__(self, location: StoreLocation, max_points: int, connect: Callable[[], QueryClient]) -> None:
        super().__init__({"location": location, "max_points": max_points, "edit_keys": None})
        self._connect, self._lock = connect, threading.Lock()
        self._client: QueryClient | None = None

    @property
    def client(self) -> QueryClient:
        with self._lock:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def release(self) -> None:
        """Close the connections. The next request opens new ones."""
        if self._client is not None:
            self._client.close()


class ReleaseWhenIdle:
    """ASGI middleware for a SQLite store.

    An open connection would go on reading a deleted file, and would share its stale index with a new one of that name.
    """

    def __init__(self, app: ASGIApp, store: ServedStore) -> None:
        self._app, self._store, self._requests = app, store, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            if not self._requests:
                self._store.release()
