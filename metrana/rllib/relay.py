"""Ray's nodes, and the actor through which the others write to a SQLite file on the node of the user's script."""

import pickle
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import metrana
from metrana.model.errors import MetranaStoreError
from metrana.rllib.resuming import RunRequest
from metrana.store.location import StoreLocation
from metrana.write.control import control_of
from metrana.write.sending.relay import RelayServer

_TIMEOUT_SECS = 180.0  # long enough for the actor to start; a batch that times out is spooled and sent again


class Relay:
    """Serves writers, and holds the run itself for an algorithm on another node, as a Tune trial may be."""

    def __init__(self, store: StoreLocation) -> None:
        self._server = RelayServer(store)
        self._run: metrana.Run | None = None

    def serve(self, request: bytes) -> bytes:
        return self._server.serve(request)

    def open(self, request: RunRequest) -> bytes:
        self._run = request.open()
        return pickle.dumps(self._run)

    def rewind(self, handle: bytes, rl_step: int) -> bytes:
        self._run = self._run or pickle.loads(handle)
        control_of(self._run).reopen(rl_step)
        return pickle.dumps(self._run)

    def close(self, handle: bytes, status: str) -> None:
        if (
            self._run is None
        ):  # this actor was restarted, and an unpickled run cannot set the status until it is reopened
            self._run = pickle.loads(handle)
            control_of(self._run).reopen()
        self._run.close(status)


def start_relay(store: StoreLocation, node: str) -> Any:
    """It lives as long as the caller holds it, outside any placement group."""
    placement = NodeAffinitySchedulingStrategy(node, soft=False)
    actor: Any = ray.remote(Relay)
    return actor.options(num_cpus=0, max_restarts=-1, scheduling_strategy=placement).remote(store)


def call(method: Any, *arguments: Any) -> Any:
    """Call the relay, and raise what it raises."""
    try:
        return ray.get(method.remote(*arguments), timeout=_TIMEOUT_SECS)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise MetranaStoreError(f"cannot reach the node that has the SQLite store: {error}") from error


def relayed(handle: bytes, relay: Any) -> metrana.Run:
    run: metrana.Run = pickle.loads(handle)
    control_of(run).relay_through(lambda request: call(relay.serve, request))
    return run


def this_node() -> str | None:
    """None while Ray is not running: asking would start it."""
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


def home_node(remembered: str | None) -> str | None:
    """The node of the user's script. If the `remembered` one is of another cluster, it is this node."""
    here = this_node()
    if here is None or remembered in (None, here):
        return here or remembered
    return remembered if any(node["NodeID"] == remembered for node in ray.nodes()) else here


def has_other_nodes() -> bool:
    return ray.is_initialized() and sum(node["Alive"] for node in ray.nodes()) > 1
