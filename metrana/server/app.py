"""The ASGI application."""

import contextlib
import mimetypes
import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from metrana.model.errors import MetranaValidationError
from metrana.query import QueryClient
from metrana.server import (
    limits,
    private,
    rpc_definitions,
    rpc_environments,
    rpc_episodes,
    rpc_explanations,
    rpc_series,
    surveys,
)
from metrana.server.errors import handle_errors
from metrana.server.guard import Guard
from metrana.server.responses import Error
from metrana.server.served_store import ReleaseWhenIdle, ServedStore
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

    def connect() -> QueryClient:
        client = QueryClient(location, max_series=max_series, max_points=max_points, timeout_secs=timeout_secs)
        client._reader = replace(client._reader, advice_for="portal")
        return client

    served = ServedStore(location, max_points, connect)
    with contextlib.suppress(*([NoStoreError] if wait else [])):
        served.client.close()  # so that a store that cannot be read is reported at once

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        served.release()

    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(
        title="metrana", version="1", description=_DESCRIPTION, docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.state = served
    for module in (rpc_environments, rpc_definitions, rpc_series, rpc_episodes, rpc_explanations):
        app.include_router(module.router, prefix="/v1", responses={"4XX": {"model": Error}})
    for module in (private, surveys):
        app.include_router(module.router, prefix="/private", include_in_schema=False)
    app.add_api_route("/", lambda: FileResponse(_PORTAL / "index.html"), include_in_schema=False)
    app.add_api_route("/docs", lambda: FileResponse(_PORTAL / "docs.html"), include_in_schema=False)
    # The Windows registry often calls it text/plain, which browsers refuse for a module.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/portal", StaticFiles(directory=_PORTAL))
    handle_errors(app)
    if location.path is not None:
        app.add_middleware(ReleaseWhenIdle, store=served)
    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    app.add_middleware(Guard, token=token, allowed_hosts=hosts)
    return app
