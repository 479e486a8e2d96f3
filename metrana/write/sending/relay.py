"""Writing through another process, for a host that cannot reach a SQLite store's file or an offline folder."""

import json
import threading
from collections.abc import Callable
from typing import Any

from metrana.model.errors import MetranaStoreError
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import Receipt, RunGoneError
from metrana.write.sending.connecting import open_link
from metrana.write.sending.flusher import short_switch_interval
from metrana.write.sending.link import Link

Transport = Callable[[bytes], bytes]

_REMEMBERED_WRITERS = (
    256  # each costs the memory of its caches; a forgotten one costs reading them from the store again
)


class RelayLink:
    """A link whose requests a transport carries to a `RelayServer`. A request is a line of JSON, then any batch."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def ask(self, question: str, **arguments: object) -> Any:
        return self._request({"question": question, "arguments": arguments})

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        return Receipt(*self._request({"late": late, "patience": patience}, wire.encode(envelope, batch)))

    def cut_if_stuck(self) -> None:
        """Timing out is the transport's job."""

    def has_moved(self) -> bool:
        return False

    def close(self) -> None:
        """The transport is its owner's to close."""

    def _request(self, header: dict[str, object], body: bytes = b"") -> Any:
        reply = json.loads(self._transport(json.dumps(header).encode() + b"\n" + body))
        if "error" in reply:
            raise (RunGoneError if reply["gone"] else MetranaStoreError)(reply["error"])
        return reply["answer"]


class RelayServer:
    """Serves relayed writers beside an existing store. A request may be repeated, or sent to a new server."""

    def __init__(self, store: StoreLike) -> None:
        self._location = StoreLocation.of(store)
        self._links: dict[str, Link] = {}  # by writer, the least recently used first
        self._lock = threading.Lock()

    def serve(self, request: bytes) -> bytes:
        """The reply to one request. Errors travel in it."""
        try:
            with self._lock, short_switch_interval():
                return json.dumps({"answer": self._answer(request)}).encode()
        except Exception as error:
            return json.dumps({"error": cause_of(error), "gone": isinstance(error, RunGoneError)}).encode()

    def close(self) -> None:
        with self._lock:
            while self._links:
                self._links.popitem()[1].close()

    def _answer(self, request: bytes) -> object:
        line, _, body = request.partition(b"\n")
        header = json.loads(line)
        if "question" in header:
            return self._link("").ask(header["question"], **header["arguments"])
        envelope, batch = wire.decode(body)
        receipt = self._link(envelope.writer).deliver(envelope, batch, late=header["late"], patience=header["patience"])
        if envelope.closing:
            self._links.pop(envelope.writer).close()
        return receipt

    def _link(self, writer: str) -> Link:
        self._links[writer] = link = self._links.pop(writer, None) or open_link(self._location)
        if len(self._links) > _REMEMBERED_WRITERS:
            self._links.pop(next(iter(self._links))).close()
        return link
