"""Who may use a team's server: every request for data shows a user's token, from whatever address it comes.

A browser that has signed in holds its token as two random halves. One is in a cookie, which no script can read. The
other is in the page's storage, which no other site can read, not even one on another port of this host, though that
gets the cookie too. Neither is of any use alone, and the server keeps nothing.
"""

import secrets
from urllib.parse import urlencode

import anyio
import sqlalchemy as sa
from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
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
_KEY = "key"  # the page's half comes as this query parameter, since a video's request can have no header
_SIGNED_IN_SECS = 30 * 86_400

router = APIRouter()


class MemberGuard(Guard):
    """ASGI middleware. It looks each token up anew, so one that is revoked stops working on every worker at once."""

    def __init__(self, app: ASGIApp, engine: sa.Engine) -> None:
        super().__init__(app, None, ())
        self._engine = engine
        self._threads = anyio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    async def _check_caller(self, request: Request) -> Response | None:
        """The Host header needs no check: a page that points its own name at this server has no token."""
        if _is_public(request):
            return None
        if not (token := _bearer_in(request) or _joined_halves(request)):
            return _challenge("this server needs a token. Sign in, or send the header 'Authorization: Bearer <token>'")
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
        return request.headers.get("content-type") == MEDIA_TYPE and _path_of(request).startswith(f"{ROUTES}/")

    def _find(self, token: str) -> Grant | None:
        with self._engine.connect() as connection:
            return find_grant(connection, token)


def _path_of(request: Request) -> str:
    return request.scope["path"].removeprefix(request.scope.get("root_path", ""))


def _is_public(request: Request) -> bool:
    """The page's own files, which hold no data and have the form to sign in; and signing out with a revoked token."""
    path = _path_of(request)
    is_file = request.method in ("GET", "HEAD") and (path in ("/", "/docs") or path.startswith("/portal/"))
    return is_file or path == "/sign-out"


def _bearer_in(request: Request) -> str:
    """A token never comes in the URL, which proxies log and people share."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else ""


def _joined_halves(request: Request) -> str:
    """It also takes the page's half out of the request, whose route knows no such parameter."""
    if not (key := request.query_params.get(_KEY)):
        return ""
    others = [(name, value) for name, value in request.query_params.multi_items() if name != _KEY]
    request.scope["query_string"] = urlencode(others).encode()
    try:
        return _xor(bytes.fromhex(key), bytes.fromhex(request.cookies.get(_cookie_name(request), ""))).decode("ascii")
    except ValueError:
        return ""


def _xor(first: bytes, second: bytes) -> bytes:
    return bytes(one ^ other for one, other in zip(first, second, strict=True))


def _cookie_name(request: Request) -> str:
    """One host may run several servers."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"metrana-half-{port if port.isascii() and port.isdigit() else ''}"


def _challenge(message: str) -> Response:
    return error_response(401, message, {"WWW-Authenticate": 'Bearer realm="team"'})


@router.post("/sign-in")
def sign_in(request: Request) -> Response:
    """Splits the token in the Authorization header, which the guard has accepted."""
    token = _bearer_in(request).encode()
    key = secrets.token_bytes(len(token))
    response = JSONResponse({_KEY: key.hex()})
    is_secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    # With no path it goes to this route's folder, wherever a proxy has put that.
    response.set_cookie(
        _cookie_name(request),
        _xor(token, key).hex(),
        _SIGNED_IN_SECS,
        path=None,
        secure=is_secure,
        httponly=True,
        samesite="strict",
    )
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = Response(status_code=204)
    response.set_cookie(_cookie_name(request), max_age=0, path=None)
    return response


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
