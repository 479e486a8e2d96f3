"""A team's server: the portal and the JSON API behind users' tokens, and the routes that Python clients use."""

import asyncio
import contextlib
import gc
import logging
import os
import ssl
import warnings
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import uvicorn
from fastapi import FastAPI

from metrana.model.errors import MetranaError, MetranaWarning
from metrana.server import calls, exports, members, writing
from metrana.server.app import new_app, served_store
from metrana.server.kept_answers import share_with_workers
from metrana.server.member_link import MemberLinks
from metrana.server.members import MemberGuard
from metrana.server.serving import DEFAULT_PORT, listen
from metrana.store.access import open_for_reading, open_for_writing
from metrana.store.location import StoreLike, StoreLocation, is_loopback
from metrana.store.server_connection import ROUTES
from metrana.store.tokens import list_tokens

# Batches that are being unpacked or written at one time. More would take more memory, and only wait for each other.
_WRITES_AT_ONCE = 8
_KEEP_ALIVE_SECS = 75  # longer than between a writer's heartbeats, so that it stays with the worker that knows it
_SHUTDOWN_SECS = 10
_TIDYING_SECS = 5.0
_STORE_VARIABLE = "METRANA_SERVED_STORE"


def create_team_app(store: StoreLike = None) -> FastAPI:
    """What `metrana serve` runs, for any ASGI server. It creates or upgrades the store if need be.

    Args:
        store: A SQLite path or a Postgres URL. The default is `$METRANA_URL`, else `./metrana.db`.

    Returns:
        The application. It keeps no state of its own, so any number may serve one Postgres store.

    Examples:
        >>> from metrana.server import create_team_app
        >>> create_team_app("team.db").title
        'metrana'
    """
    location = StoreLocation.of(store)
    open_for_writing(location).dispose()
    served, engine = served_store(location), open_for_reading(location)
    served.log = logging.getLogger("metrana.server")

    async def tidy() -> None:
        while True:
            await asyncio.sleep(_TIDYING_SECS)
            served.links.cut_if_stuck()
            served.links.forget_silent_writers()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        served.links, served.writing_threads = MemberLinks(location), anyio.CapacityLimiter(_WRITES_AT_ONCE)
        tidying = asyncio.create_task(tidy())
        yield
        tidying.cancel()
        served.release()
        engine.dispose()
        served.links.close()

    app = new_app(served, lifespan)
    for module in (writing, calls, exports):
        app.include_router(module.router, prefix=ROUTES, include_in_schema=False)
    app.include_router(members.router, include_in_schema=False)
    app.add_middleware(MemberGuard, engine=engine)
    return app


def serve_team(
    store: StoreLike = None,
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    workers: int = 1,
    certificate: Path | None = None,
    key: Path | None = None,
) -> None:
    """`metrana serve`. Without a `key`, the certificate's file holds it."""
    location = StoreLocation.of(store)
    if certificate is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as error:
            message = f"cannot use the certificate {certificate}: it needs its unencrypted key, both as PEM ({error})"
            raise MetranaError(message) from None
    open_for_writing(location).dispose()
    engine = open_for_reading(location)
    with engine.connect() as connection:
        has_tokens = any(token.revoked_at is None for token in list_tokens(connection))
    engine.dispose()
    # Workers are new processes, and a command line would show the database's password to every user of the host.
    os.environ[_STORE_VARIABLE] = location.url.render_as_string(hide_password=False)
    share_with_workers()
    with listen(host, port) as listener:
        name = f"[{host}]" if ":" in host else host
        url = f"{'http' if certificate is None else 'https'}://{name}:{listener.getsockname()[1]}"
        print(f"Serving {location} at {url} (Ctrl-C to stop)", flush=True)
        if certificate is None and not is_loopback(host):
            print("Clients send no token over plain HTTP: pass --certificate, or use a proxy with TLS.", flush=True)
        if not has_tokens:
            print("Nobody has a token yet. Make one: metrana tokens create USER --write", flush=True)
        uvicorn.run(
            f"{__name__}:{_worker_app.__name__}",
            factory=True,
            fd=listener.fileno(),
            workers=workers,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_level="warning",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECS,
            timeout_graceful_shutdown=_SHUTDOWN_SECS,
        )


def _worker_app() -> FastAPI:
    warnings.simplefilter("ignore", MetranaWarning)  # they reach the page, or the caller, with each answer
    app = create_team_app(os.environ[_STORE_VARIABLE])
    gc.freeze()  # or now and then a request waits while every loaded module is searched for garbage
    return app
