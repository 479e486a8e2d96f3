import pytest

from metrana.integrations import wandb
from metrana.write.api import open_runs


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """Writers join any open run, so none may be left from another test."""
    monkeypatch.chdir(tmp_path)
    for run in open_runs():
        run.close()
    yield
    wandb.teardown()
    for run in open_runs():
        run.close()
