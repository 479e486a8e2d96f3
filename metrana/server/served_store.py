"""The store behind a server. It may not exist yet, and may be deleted and made anew at any time."""

import threading
from collections.abc import Callable

from starlette.datastructures import State
from starlette.types import ASGIApp, Receive, Scope, Send

from metrana.query import QueryClient
from metrana.store.location import StoreLocation


class ServedStore(State):
    """An application's state, whose `client` is made at the first request that finds the store."""

    def __init__(self, location: StoreLocation, max_points: int, connect: Callable[[], QueryClient]) -> None:
        super().__init__({"location": location, "max_points": max_points})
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
