import os
from pathlib import PurePosixPath, PureWindowsPath

import pytest

import metrana
from metrana.store.databases.sqlite_connections import file_uri
from metrana.store.databases.sqlite_database import indexes_keyed_joins
from metrana.store.location import StoreLocation


@pytest.mark.parametrize(
    "address",
    [
        "host=h user=u password=SECRET dbname=d",
        "dbname=d password=SECRET",
        "host=/run/postgresql password=SECRET",
        "Server=h;Uid=u;Pwd=SECRET",
        "dbname=d",
        "postgresql:/u:SECRET@h/d",
        "postgresql//u:SECRET@h/d",
        "Postgres:u:SECRET@h/d",
        "postgresql+psycopg:/h/d",
        "sqlite:metrana.db",
        "u:SECRET@h/d",
        "u:SECRET/x@h:5432/d",
        "localhost:5432/d",
    ],
)
def test_a_misspelt_address_is_refused_without_showing_it(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(metrana.MetranaStoreError, match="looks like a database's address") as caught:
        metrana.init(store=address)
    assert "SECRET" not in str(caught.value)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "path",
    ["lr=0.1/m.db", "user=bob/m.db", "runs/port=3/m.db", "12:30/m.db", "me@lab/m.db", "postgres.db", r"C:\me@lab\m.db"],
)
def test_a_path_that_only_resembles_an_address_is_a_file(path):
    assert str(StoreLocation.of(path)) == os.path.abspath(path)


def test_a_store_that_already_has_such_a_name_still_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrana.init("old", store=tmp_path / "dbname=d").close()
    with pytest.raises(metrana.MetranaRunAlreadyExistsError):
        metrana.init("old", store="dbname=d")


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (PureWindowsPath(r"\\server\share\my runs.db"), "file:////server/share/my%20runs.db"),
        (PureWindowsPath(r"C:\runs\m.db"), "file:///C:/runs/m.db"),
        (PurePosixPath("/runs/m?.db"), "file:///runs/m%3F.db"),
    ],
)
def test_a_files_uri_has_no_host(path, uri):
    assert file_uri(path) == uri


def test_this_sqlite_indexes_keyed_joins():
    assert indexes_keyed_joins()
