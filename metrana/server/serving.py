"""Running the application with uvicorn."""

import contextlib
import gc
import os
import secrets
import socket
import threading
import warnings
import webbrowser
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlencode

import uvicorn

from metrana.model.errors import MetranaError, MetranaWarning
from metrana.model.text import TOKEN_PREFIX
from metrana.server.app import create_app
from metrana.server.editing import EditKeys
from metrana.store.location import StoreLike, is_loopback

DEFAULT_PORT = 8000


class Access(NamedTuple):
    """What a server on some address demands, and the name under which a browser finds it."""

    token: str | None
    names: list[str]

    @classmethod
    def of(cls, host: str, token: str | None) -> "Access":
        token = token or os.environ.get("METRANA_TOKEN") or None
        if token is not None and token.strip().startswith(TOKEN_PREFIX):
            token = None  # a user's, for a team's server: the link would show it
        if is_loopback(host):
            return cls(token, [host])
        own_name = socket.gethostname()
        names = [own_name] if host in ("", "0.0.0.0", "::") else [host, own_name]
        return cls(token or secrets.token_urlsafe(24), names)

    def link(self, port: int) -> str:
        name = f"[{self.names[0]}]" if ":" in self.names[0] else self.names[0]
        return f"http://{name}:{port}/" + (f"?{urlencode({'token': self.token})}" if self.token else "")


def serve(
    store: StoreLike = None,
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    open_browser: bool = True,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    wait: bool = False,
) -> None:
    """Serve the portal and the JSON API until Ctrl-C, and print the link to them.

    The page that it opens, and a second link that it prints, may also edit tags and notes.

    Args:
        store: A SQLite path or a database URL. The default is `$METRANA_URL`, else `./metrana.db`.
        host: The address to listen on. Any but loopback demands a token, which the printed link holds.
        port: 0 takes any free one.
        open_browser: Whether to open the link.
        token: The default is `$METRANA_TOKEN`, else a random one where one is needed.
        allowed_hosts: Other names that lead to this server.
        wait: Accept a store that does not exist yet, as `metrana ui` does.

    Examples:
        >>> from metrana.server import serve
        >>> try:
        ...     serve("absent.db", port=0, open_browser=False)
        ... except metrana.MetranaStoreError:
        ...     print("nothing to serve")
        nothing to serve
    """
    access = Access.of(host, token)
    names = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
    app = create_app(store, token=access.token, allowed_hosts=[*access.names, *names], wait=wait)
    app.state.edit_keys = keys = EditKeys()
    with listen(host, port) as listener, warnings.catch_warnings():
        # They reach the page, or the caller, with each answer.
        warnings.simplefilter("ignore", MetranaWarning)
        link = access.link(listener.getsockname()[1])
        print(f"Serving {app.state.location} at {link} (Ctrl-C to stop)", flush=True)
        print(f"To edit tags and notes too, open {link}#edit={keys.lasting} and keep it to yourself.", flush=True)
        if app.state.location.path is not None and not app.state.location.path.exists():
            print("There is no store there yet. The page will show its first run.", flush=True)
        if open_browser:
            # A browser in the terminal would not return until it is closed.
            threading.Thread(target=webbrowser.open, args=[f"{link}#edit={keys.single_use}"], daemon=True).start()
        config = uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=2)
        gc.freeze()  # or now and then a request waits while every loaded module is searched for garbage
        try:
            with contextlib.suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
        finally:
            gc.unfreeze()


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise MetranaError(f"cannot listen on {host}:{port}: {cause}. Try another port, or 0 for any.") from None
    # Connections inherit it. Without it a small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
