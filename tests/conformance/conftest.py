import pytest

pytest.register_assert_rewrite("tests.conformance.comparison")


@pytest.fixture
def store(tmp_path):
    """SQLite alone: an adapter does nothing that differs by database."""
    return str(tmp_path / "metrana.db")
