import pytest

from metrana.transfer import chunks
from metrana.transfer.files import text_files


@pytest.fixture
def database(tmp_path):
    """A SQLite store, for tests of reading files, in which the database plays no part."""
    return str(tmp_path / "store" / "metrana.db")


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Makes small inputs cross every boundary that large ones do."""
    monkeypatch.setattr(chunks, "CHUNK_POINTS", 64)
    monkeypatch.setattr(text_files, "BLOCK_CHARACTERS", 301)
