import pytest

from metrana.transfer import points, text


@pytest.fixture
def database(tmp_path):
    """A SQLite store, for tests of reading files, in which the database plays no part."""
    return str(tmp_path / "store" / "metrana.db")


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Makes small inputs cross every boundary that large ones do."""
    monkeypatch.setattr(points, "CHUNK_POINTS", 64)
    monkeypatch.setattr(text, "BLOCK_BYTES", 301)
