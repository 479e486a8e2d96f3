"""The ASGI application."""

import mimetypes
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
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
)
from metrana.server.errors import handle_errors
from metrana.server.guard import Guard
from metrana.server.responses import Error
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
) -> FastAPI:
    """The portal and the JSON API over a store that exists, for any ASGI server.

    Without `token` it answers on loopback only. `allowed_hosts` are names, other than `localhost`, that a request's
    Host header may hold. The last three arguments limit each query, as they do for `QueryClient`.
    """
    if token is not None and not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
        raise MetranaValidationError("token must be one or more letters, digits and characters of _.~+/=-")
    location = StoreLocation.of(store)
    client = QueryClient(location, max_series=max_series, max_points=max_points, timeout_secs=timeout_secs)
    client._reader = "portal"

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with client:
            yield

    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(
        title="metrana", version="1", description=_DESCRIPTION, docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.state.client, app.state.location, app.state.max_points = client, location, max_points
    for module in (rpc_environments, rpc_definitions, rpc_series, rpc_episodes, rpc_explanations):
        app.include_router(module.router, prefix="/v1", responses={"4XX": {"model": Error}})
    app.include_router(private.router, prefix="/private", include_in_schema=False)
    app.add_api_route("/", lambda: FileResponse(_PORTAL / "index.html"), include_in_schema=False)
    app.add_api_route("/docs", lambda: FileResponse(_PORTAL / "docs.html"), include_in_schema=False)
    # The Windows registry often calls it text/plain, which browsers refuse for a module.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/portal", StaticFiles(directory=_PORTAL))
    handle_errors(app)
    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    app.add_middleware(Guard, token=token, allowed_hosts=hosts)
    return app
