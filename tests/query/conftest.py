import os
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from metrana.query import QueryClient
from metrana.store import tables
from tests.query.agreement import Interview
from tests.query.histories import History
from tests.support.served import database_behind

# For a longer search, with more questions of each history too: METRANA_TEST_SEEDS=20 pytest tests/query -k random
SEEDS = range(int(os.environ.get("METRANA_TEST_SEEDS", "1")))
THOROUGHNESS = 1 if len(SEEDS) == 1 else 3


@dataclass
class World:
    seed: int
    client: QueryClient
    runs: list  # oldest first
    odd_runs: list  # those set aside by rewinds, and one with no episodes


def _write_runs(store, seed):
    def history(name, environments, experiment=None):
        return History(store, name, f"{seed}/{name}", environments, experiment=experiment)

    runs = [
        history("ragged", 6, "first").ragged(14).one_long_rollout().ragged(2).close(),
        history("off-policy", 3, "first").ragged(2).long_episodes(66).long_episodes(30, jump=3).ragged(2).close(),
        history("bandit", 3, "second").short_episodes(2, 15, jump=2).short_episodes(1, 50).ragged(2).close(),
    ]
    rewound = history("rewound", 4).ragged(5).long_episodes(30).rewind().long_episodes(8).short_episodes(2, 12)
    runs.append(rewound.ragged(5).rewind().ragged(4).close())
    return runs, [*rewound.siblings, history("endless", 2).without_episodes(20).close()]


# By database and seed. Where tests run file by file, pytest makes `world` anew each time that the database changes.
_written = {}


@pytest.fixture(scope="session", params=SEEDS, ids="seed{}".format)
def world(request, new_store):
    """A store of random runs, beside the naive model of each."""
    store = new_store()
    if (key := (store.partition("://")[0] == "http", "://" in database_behind(store), request.param)) not in _written:
        _written[key] = store, *_write_runs(store, request.param)
    store, runs, odd_runs = _written[key]
    with QueryClient(store) as client:
        with client.engine.connect() as connection:
            began = dict(connection.execute(sa.select(tables.runs.c.name, tables.runs.c.created_at)).all())
        for run in runs:
            run.began = began[run.name]
        yield World(request.param, client, runs, odd_runs)


@pytest.fixture
def interview(world):
    return lambda count, runs=world.runs: Interview(world.seed, runs, count * THOROUGHNESS)
