"""Where a process is in a Ray cluster. Ray is never started for the answer."""

import ray


def this_node() -> str | None:
    return ray.get_runtime_context().get_node_id() if ray.is_initialized() else None


def home_node(remembered: str | None) -> str | None:
    """The node of the user's script. One remembered from another cluster, as by a checkpoint, gives way to this."""
    here = this_node()
    if here is None or remembered in (None, here):
        return here or remembered
    return remembered if any(node["NodeID"] == remembered for node in ray.nodes()) else here


def has_other_nodes() -> bool:
    return ray.is_initialized() and sum(node["Alive"] for node in ray.nodes()) > 1
