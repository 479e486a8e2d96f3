import pytest

pytest.register_assert_rewrite("tests.rllib.oracle")


@pytest.fixture
def sqlite_store(tmp_path):
    """For tests in which the kind of database plays no part."""
    return str(tmp_path / "metrana.db")


@pytest.fixture
def diary(tmp_path):
    folder = tmp_path / "diary"
    folder.mkdir()
    return folder


@pytest.fixture(params=[False, True], ids=["current-stack", "old-stack"])
def old_stack(request, ray_session):
    return request.param
