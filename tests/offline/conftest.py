import pytest

from tests.write.conftest import _runs_closed_afterwards, file, only_explicit_flushes  # noqa: F401


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The offline folder, to which every run of the test goes."""
    monkeypatch.setenv("METRANA_OFFLINE", str(tmp_path / "offline"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "offline"
