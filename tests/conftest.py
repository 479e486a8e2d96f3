import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.support import postgres
from tests.support.parts import missing_part
from tests.support.ray_session import ray_session  # noqa: F401  (keeps Ray on loopback before any test imports it)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def new_store(request, tmp_path_factory):
    """Makes the address of a store that does not exist yet, on each database in turn."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_server").new_store
    return lambda: str(tmp_path_factory.mktemp("store") / "metrana.db")


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("METRANA_URL", "METRANA_DISABLED", "METRANA_SPOOL"):
            patch.delenv(name, raising=False)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
