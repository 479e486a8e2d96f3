import contextlib
import os
import pwd
import sqlite3
import tempfile
import threading
import warnings
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

import metrana
from metrana.store import tables
from metrana.store.access import open_for_reading
from metrana.store.databases import network
from metrana.store.location import StoreLocation
from tests.write.stored import Stored, reading


@pytest.fixture
def on_network(tmp_path, monkeypatch):
    """A store in a folder that the mount table says is on NFS."""
    folder = tmp_path / "shared disk"
    table = tmp_path / "self" / "mounts"
    table.parent.mkdir()
    escaped = str(folder).replace(" ", r"\040")
    table.write_text(f"/dev/a / ext4 rw 0 0\nserver:/x {escaped} nfs4 rw 0 0\n/dev/b {escaped}/local xfs rw 0 0\n")
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    return folder / "metrana.db"


def test_the_innermost_mount_decides(on_network, tmp_path):
    (tmp_path / "link").symlink_to(on_network.parent)
    assert network.is_on_network(on_network) and network.is_on_network(tmp_path / "link" / "other.db")
    assert not network.is_on_network(on_network.parent / "local" / "metrana.db")
    assert not network.is_on_network(tmp_path / "shared disk 2" / "metrana.db")


def test_a_network_store_takes_the_safe_mode_and_warns_once(on_network):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with metrana.init("run", store=on_network) as run:
            run.log("loss", 1)
        with reading(on_network) as connection:
            modes = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "mmap_size")]

    assert modes == ["delete", 0]
    assert sum("network file system" in str(warning.message) for warning in caught) == 1
    assert Stored(on_network).points == {"loss": {0: 1}}
    assert os.listdir(on_network.parent) == ["metrana.db"]


@pytest.mark.filterwarnings("ignore:.*network file system")
def test_a_network_store_takes_one_live_host(on_network, monkeypatch):
    on_network.parent.mkdir()
    lease, stop = on_network.with_name("metrana.db-host"), threading.Event()
    lease.write_text("another-host")

    def keep_renewing():
        while not stop.wait(0.02):
            lease.touch()

    rival = threading.Thread(target=keep_renewing, daemon=True)
    rival.start()
    with pytest.raises(metrana.MetranaStoreError, match="'another-host' is writing"):
        metrana.init("run", store=on_network)
    stop.set()
    rival.join()  # or one last renewal may come while the next writer watches the lease
    monkeypatch.setattr(network, "LEASE_SECS", 0.3)
    with metrana.init("run", store=on_network):
        assert lease.read_text() != "another-host"


@contextlib.contextmanager
def read_only(folder):
    """Root may write anywhere, so it becomes another user meanwhile."""
    is_root = os.geteuid() == 0
    folder.chmod(0o555)
    if is_root:
        os.seteuid(pwd.getpwnam("nobody").pw_uid)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        folder.chmod(0o755)


def test_a_store_in_a_read_only_folder_opens_for_reading():
    count = sa.select(sa.func.count()).select_from(tables.runs)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "metrana.db"
        metrana.init("run", store=store).close()
        with read_only(store.parent):
            with pytest.raises(sqlite3.OperationalError):
                sqlite3.connect(store).execute("SELECT * FROM mt_runs")
            engine = open_for_reading(StoreLocation.of(store))
            with engine.connect() as connection:
                assert connection.scalar(count) == 1
        metrana.init("later", store=store).close()
        with read_only(store.parent), engine.connect() as connection:
            assert connection.scalar(count) == 2
        engine.dispose()
