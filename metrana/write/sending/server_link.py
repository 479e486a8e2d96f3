"""Writing through a team's server."""

import json
from typing import Any

from metrana.store.location import StoreLocation
from metrana.store.records import wire
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import Receipt
from metrana.store.runs.questions import QUESTIONS
from metrana.store.server_connection import ServerConnection
from metrana.write.sending import link

# For the server's own work, beyond its wait for the store's lock. Less would send a busy server the same batches
# again; more would keep batches from the spool for longer when a server hangs.
_GRACE_SECS = 15.0


class ServerLink:
    """`metrana.server.writing` answers it. `insist` waits out a restart of the server, where nothing can be spooled."""

    def __init__(self, location: StoreLocation, *, insist: bool = False) -> None:
        self._connection, self._insist = ServerConnection(location), insist

    def ask(self, question: str, **arguments: object) -> Any:
        timeout_secs = (QUESTIONS[question].patience_secs or link.PATIENCE_SECS) + _GRACE_SECS
        body = json.dumps(arguments).encode()
        return self._connection.ask(f"questions/{question}", body, timeout_secs, insist=self._insist)

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        route, body = f"batches?late={late:d}&patience={patience:.3f}", wire.encode(envelope, batch)
        answer = self._connection.ask(route, body, patience + _GRACE_SECS, insist=self._insist)
        return Receipt(*answer[: len(Receipt._fields)])

    def cut_if_stuck(self) -> None:
        """Every request has a timeout."""

    def has_moved(self) -> bool:
        return False

    def close(self) -> None:
        self._connection.dispose()
