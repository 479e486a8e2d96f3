"""Where each trace of an episode was first NaN or infinite."""

from typing import NamedTuple

from metrana.store import tables
from metrana.store.records.within_episodes import WithinEpisodes, whole_table


class TraceFault(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    name: str
    metric: str
    labels: str
    env_step: int
    rl_step: int
    timestamp: int
    components: str


class TraceFaults(WithinEpisodes[TraceFault]):
    name = "trace_faults"
    table = tables.trace_faults
    parts = (whole_table(name, table, 20_000),)
    uses = (table.c.environment_id,)
    row = TraceFault
