"""An algorithm's open run, and each runner's way to it: direct, or through a relay."""

import pickle
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any

import metrana
from metrana.rllib.relay import call, has_other_nodes, home_node, relayed, start_relay, this_node
from metrana.rllib.resuming import RunRequest
from metrana.store.location import StoreLocation
from metrana.write.control import control_of
from metrana.write.handle import pickle_with_password


@dataclass(frozen=True)
class RunLink:
    """Two links are equal if they lead to the same run with no rewind in between.

    Attributes:
        shared: The algorithm's own `Run`, for a runner in its process.
        relay: For a runner that is not on `home`.
    """

    token: str
    handle: bytes = field(compare=False, repr=False)
    home: str | None = field(compare=False)
    relay: Any = field(compare=False)
    shared: metrana.Run | None = field(compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "shared": None}

    def open(self) -> metrana.Run:
        if self.shared is not None:
            return self.shared
        if self.relay is not None and this_node() != self.home:
            return relayed(self.handle, self.relay)
        return pickle.loads(self.handle)

    def release(self, run: metrana.Run) -> None:
        if run is not self.shared:
            run.close()


class OpenRun:
    """The run of one algorithm.

    Nodes are told apart by Ray's ids, not by whether they see the file: a shared disk would show it to all of them, and
    SQLite is safe on one host only. An offline folder is reached the same way, so the other nodes need not see it.
    """

    def __init__(self, request: RunRequest, remembered_home: str | None) -> None:
        self._store: StoreLocation | None = request.store
        self._home = home_node(remembered_home)
        self._relay: Any = None
        self._starting_relay = threading.Lock()  # parallel evaluation briefs from two threads
        self._through_relay = self._is_on_disk and self._home != this_node()
        if self._through_relay:
            self._take(call(self._start_relay().open, request))
            self._closes_run = request.run is None or control_of(self.run).uid != control_of(request.run).uid
        else:
            self._take(request.open())
            self._closes_run = self.run is not request.run

    def link(self, *, for_remote_runners: bool) -> RunLink:
        if self._relay is None and for_remote_runners and self._is_on_disk and has_other_nodes():
            self._start_relay()
        return RunLink(self._token, self._handle, self._home, self._relay, self.run)

    def rewind(self, rl_step: int) -> None:
        if self._through_relay:
            self.run.close()
            self._take(call(self._relay.rewind, self._handle, rl_step))
        else:
            control_of(self.run).reopen(rl_step)
            self._take(self.run)

    def set_status(self, status: str) -> None:
        """For a script that ends without closing the run."""
        if self._closes_run:
            control_of(self.run).set_status(status)

    def close(self, status: str) -> None:
        """A run that the user opened stays open."""
        if self._closes_run or self._through_relay:
            self.run.close(status)
        if self._closes_run and self._through_relay:
            call(self._relay.close, self._handle, status)

    @property
    def _is_on_disk(self) -> bool:
        return self._store is not None and (self._store.path or self._store.folder) is not None

    def _take(self, run: metrana.Run | bytes) -> None:
        self._token = uuid.uuid4().hex
        self._handle = run if isinstance(run, bytes) else pickle_with_password(run)
        self.run = relayed(run, self._relay) if isinstance(run, bytes) else run

    def _start_relay(self) -> Any:
        with self._starting_relay:
            if self._relay is None:
                self._home = self._home or this_node()
                assert self._store is not None
                assert self._home is not None
                self._relay = start_relay(self._store, self._home)
        return self._relay
