import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.support import postgres, served
from tests.support.offline_wandb import keep_wandb_offline
from tests.support.parts import missing_part
from tests.support.ray_session import ray_session  # noqa: F401  (keeps Ray on loopback before any test imports it)

keep_wandb_offline()
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items[:] = filter(served.is_wanted, items)


def pytest_collection_finish():
    # Otherwise a fifth of the tests' time goes to searching the imported libraries for garbage.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session")
def postgres_server():
    if postgres.find_programs() is None:
        missing_part(postgres.HOW_TO_GET_POSTGRES)
    with postgres.PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def team_servers():
    with served.TeamServers() as servers:
        yield servers


@pytest.fixture(scope="session", params=["sqlite", "postgres", "served-sqlite", "served-postgres"])
def new_store(request, tmp_path_factory):
    """Makes the address of an empty store, on each database in turn. `served.py` says which tests get a server's."""

    def new_database():
        if request.param.endswith("postgres"):
            return request.getfixturevalue("postgres_server").new_store()
        return str(tmp_path_factory.mktemp("store") / "metrana.db")

    if request.param.endswith("postgres"):
        request.getfixturevalue("postgres_server")
    if request.param.startswith("served"):
        servers = request.getfixturevalue("team_servers")
        return lambda: servers.serve(new_database())
    return new_database


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("METRANA_URL", "METRANA_DISABLED", "METRANA_SPOOL", "METRANA_TOKEN", "METRANA_ALLOW_HTTP"):
            patch.delenv(name, raising=False)
        for name in ("METRANA_OFFLINE", "METRANA_PROVENANCE", "METRANA_WEBHOOK"):
            patch.delenv(name, raising=False)
        patch.setenv("METRANA_SYSTEM_METRICS", "0")  # or what a test stores would depend on how long it took
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
