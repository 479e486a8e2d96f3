import pytest

from metrana.query import QueryClient
from tests.explain import runs


@pytest.fixture(scope="session")
def walker_store(new_store):
    store = new_store()
    runs.walker(store)
    return store


@pytest.fixture(scope="session")
def walker(walker_store):
    with QueryClient(walker_store) as client:
        yield client


@pytest.fixture(scope="session")
def found(walker):
    return walker.explain("walker")
