"""Who may use a team's server: every request shows a user's token, from whatever address it comes."""

import base64
import binascii

import anyio
import sqlalchemy as sa
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from metrana.model.errors import MetranaStoreError
from metrana.model.text import TOKEN_PREFIX
from metrana.server.errors import error_response
from metrana.server.guard import Guard
from metrana.store.databases.database import cause_of
from metrana.store.server_connection import MEDIA_TYPE, ROUTES
from metrana.store.tokens import Grant, find_grant

# Its own threads, so that slow queries keep no writer waiting at the door. More would only take more connections.
_LOOKUPS_AT_ONCE = 4


class MemberGuard(Guard):
    """ASGI middleware. It looks each token up anew, so one that is revoked stops working on every worker at once."""

    def __init__(self, app: ASGIApp, engine: sa.Engine) -> None:
        super().__init__(app, None, ())
        self._engine = engine
        self._threads = anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    async def _check_caller(self, request: Request) -> Response | None:
        """The Host header needs no check: a page that points its own name at this server has no token."""
        if not (token := _token_in(request)):
            return _challenge("this server needs a token. In a browser, give it as the password, with any user name")
        grant = None
        if token.startswith(TOKEN_PREFIX):
            try:
                grant = await anyio.to_thread.run_sync(self._find, token, limiter=self._threads)
            except (sa.exc.SQLAlchemyError, MetranaStoreError, OSError) as error:
                # The caller is not known yet, so the cause goes only to the log.
                request.app.state.log.error("cannot look up a token: %s", cause_of(error))
                return error_response(503, "its database is away")
        if grant is None:
            return _challenge("the token is unknown, or has been revoked")
        request.state.grant = grant
        return None

    def _reads_own_body(self, request: Request) -> bool:
        """A browser lets no other site's page send this type."""
        path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
        return request.headers.get("content-type") == MEDIA_TYPE and path.startswith(f"{ROUTES}/")

    def _find(self, token: str) -> Grant | None:
        with self._engine.connect() as connection:
            return find_grant(connection, token)


def _token_in(request: Request) -> str:
    """Never from the URL, which proxies log and people share."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip() if scheme.lower() == "bearer" else ""
    try:
        user, _, password = base64.b64decode(credentials).decode(errors="replace").partition(":")
    except (binascii.Error, ValueError):
        return ""
    return (password or user).strip()


def _challenge(message: str) -> Response:
    return error_response(401, message, {"WWW-Authenticate": 'Basic realm="metrana", charset="UTF-8"'})


def grant_of(request: Request) -> Grant:
    return request.state.grant


async def read_body(request: Request, limit: int) -> bytes:
    """For the routes that Python clients use, each of which has a limit of its own."""
    too_large = HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    pieces, size = [], 0
    async for piece in request.stream():
        if (size := size + len(piece)) > limit:
            raise too_large
        pieces.append(piece)
    return b"".join(pieces)
