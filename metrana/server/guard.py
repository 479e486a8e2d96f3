"""Who may ask, and how much they may send."""

import re
import secrets
from collections.abc import Iterable

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from metrana.server.errors import error_response
from metrana.server.limits import MAX_BODY_BYTES
from metrana.store.location import address_of, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::(\d{1,5}))?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Guard:
    """ASGI middleware that checks the Host header, the token and the body's size, in that order."""

    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Iterable[str]) -> None:
        self._app = app
        self._token = token
        self._allowed_hosts = {host.lower() for host in allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope)
        answer = await self._check_caller(request)
        if answer is None and self._reads_own_body(request):
            return await self._app(scope, receive, send_with_headers)
        answer = answer or _check_media_type(request)
        body = b"" if answer else await _read_body(receive)
        if len(body) > MAX_BODY_BYTES:
            answer = error_response(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await (answer or self._app)(scope, replay, send_with_headers)

    def _reads_own_body(self, request: Request) -> bool:
        return False

    async def _check_caller(self, request: Request) -> Response | None:
        header = request.headers.get("host", "")
        match = _HOST.fullmatch(header.lower())
        if not match or not self._knows(match[1] or match[2]):
            advice = "Use localhost or this machine's address, or add the name to allowed_hosts."
            return error_response(403, f"the Host header {header!r} does not name this server. {advice}")
        if self._token is not None:
            # Cookies ignore ports, and one machine may serve several stores.
            return self._check_token(request, self._token, f"metrana-token-{match[3] or ''}")
        # Checked here too, for an app that was handed to some other server.
        reached_at = (request.scope.get("server") or ("",))[0]
        if address_of(reached_at) is not None and not is_loopback(reached_at):
            return error_response(403, "this server has no token, so it answers on loopback only")
        return None

    def _knows(self, host: str) -> bool:
        """Another site's page can reach us only under that site's name, by pointing it at this machine."""
        return is_loopback(host) or host in self._allowed_hosts or bool(self._token and address_of(host))

    @staticmethod
    def _check_token(request: Request, token: str, cookie: str) -> Response | None:
        def is_right(offered: str) -> bool:
            return secrets.compare_digest(offered.encode(errors="replace"), token.encode())

        if request.method == "GET" and is_right(request.query_params.get("token", "")):
            # On to the same page without the token, which then stays out of copied links.
            response = RedirectResponse("./" + request.url.path.rpartition("/")[2], 303)
            response.set_cookie(cookie, token, httponly=True, samesite="lax")
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if (scheme.lower() == "bearer" and is_right(bearer)) or is_right(request.cookies.get(cookie, "")):
            return None
        advice = "Open the link that the server printed, or send the header 'Authorization: Bearer <token>'."
        return error_response(401, f"this server needs its token. {advice}", {"WWW-Authenticate": "Bearer"})


def _check_media_type(request: Request) -> Response | None:
    """A browser lets another site's page send a form here, but not JSON."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and media_type != "application/json":
        return error_response(415, "send the header 'Content-Type: application/json'")
    return None


async def _read_body(receive: Receive) -> bytes:
    """The body, or enough of it to tell that it is too large."""
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            break
    return bytes(body)
