"""Postgres as other people have set it up."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psycopg
import pytest
import sqlalchemy as sa

import metrana
from metrana.query import QueryClient, RLStepRange
from metrana.store.access import open_for_writing
from metrana.store.databases.bulk import copy_rows, replacing
from metrana.store.location import StoreLocation
from tests.store.released_formats import restore
from tests.support.parts import missing_part
from tests.support.postgres import free_port

AWKWARD = 0.1 + 0.2


def assert_round_trip(store, name="run é✓"):
    with metrana.init(name, store=store, config={"x": AWKWARD}) as run:
        for step in range(8):  # a driver prepares a statement after five uses
            run.log_rl_environment_step("reward", AWKWARD, step, episode=0, env_id="日本")
            run.log("loss", AWKWARD)
            run.flush()
    with QueryClient(store, timeout_secs=600) as client:
        for _ in range(8):
            assert client.fetch_float_series(name, "loss")["loss"].tolist() == [AWKWARD] * 8
        assert client.aggregate_rl_env_series(name, "reward(scale=ENV_STEP):max", RLStepRange())["avg"][0] == AWKWARD
        assert client.fetch_rl_envs(name)["environment_id"].tolist() == ["日本"]


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def schemas_with_our_tables(url):
    return {schema for (schema,) in execute(url, "SELECT schemaname FROM pg_tables WHERE tablename ~ '^mt_'")}


def test_floats_are_exact_whatever_the_server_prints(postgres_server):
    assert_round_trip(postgres_server.new_store() + "%20-cextra_float_digits%3D0")


def test_a_sql_ascii_database_holds_any_text(postgres_server):
    assert_round_trip(postgres_server.url(postgres_server.new_database("ENCODING 'SQL_ASCII'")))


def test_an_encoding_that_lacks_characters_is_named(postgres_server):
    with pytest.warns(metrana.MetranaWarning, match="is in LATIN1"):
        metrana.init(store=postgres_server.url(postgres_server.new_database("ENCODING 'LATIN1'"))).close()


def test_a_store_further_down_the_search_path_warns_and_a_schema_can_be_chosen(postgres_server):
    url = postgres_server.url(postgres_server.new_database())
    restore("0001", url)
    execute(url, "CREATE SCHEMA team")
    both = f"{url}?options=-csearch_path%3Dteam,public"

    with pytest.warns(metrana.MetranaWarning, match="in the schema public.*add schema=public or schema=team"):
        metrana.init("in-public", store=both).close()
    assert schemas_with_our_tables(url) == {"public"}  # the upgrade's new tables too

    with warnings.catch_warnings():
        warnings.simplefilter("error", metrana.MetranaWarning)
        for schema in ("team", "%25s%22;%20Odd"):
            metrana.init("chosen", store=f"{both}&schema={schema}").close()
            with QueryClient(f"{both}&schema={schema}") as client:
                assert len(client.fetch_runs()) == 1
        with QueryClient(f"{both}&schema=public") as client:
            assert len(client.fetch_runs()) == 3
    assert schemas_with_our_tables(url) == {"public", "team", '%s"; Odd'}


@pytest.fixture
def pooled(postgres_server):
    """A database behind PgBouncer, whose clients take turns on one connection."""
    if (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        missing_part("PgBouncer was not found. Install it: apt-get install pgbouncer")
    port, database = free_port(), postgres_server.new_database()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "pool.ini").write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={postgres_server.port} user=metrana\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        user = ["-u", "nobody"] if os.geteuid() == 0 else []
        with subprocess.Popen([program, "-q", *user, f"{folder}/pool.ini"]) as pooler:
            try:
                while pooler.poll() is None:
                    with socket.socket() as probe:
                        if probe.connect_ex(("127.0.0.1", port)) == 0:
                            break
                    time.sleep(0.02)
                yield f"postgresql://metrana@127.0.0.1:{port}/{database}"
            finally:
                pooler.kill()


def test_behind_transaction_pooling_nothing_is_left_on_the_connection(pooled):
    state = "SELECT name, setting FROM pg_settings UNION SELECT name, statement FROM pg_prepared_statements ORDER BY 1"
    before = execute(pooled, state)

    for name in ("first", "second"):
        assert_round_trip(f"{pooled}?schema=team", name)
    metrana.reclaim_space(f"{pooled}?schema=team")

    assert execute(pooled, state) == before


@pytest.mark.parametrize("count", [3, 20_003])
def test_copied_rows_keep_their_values_and_nulls_and_replace_on_conflict(store, count):
    types = {"small": sa.Integer, "real": sa.Double, "flag": sa.Boolean, "text": sa.Text, "blob": sa.LargeBinary}
    key = sa.Column("key", sa.BigInteger, primary_key=True, autoincrement=False)
    table = sa.Table("copied", sa.MetaData(), key, *(sa.Column(name, type_) for name, type_ in types.items()))
    numbers = np.arange(count)
    rows = {
        "text": [[None, "", "é\n"][i % 3] for i in range(count)],
        "key": numbers + 2**40,
        "small": np.ma.masked_array(-numbers, numbers % 2 == 0),
        "real": numbers / 3,
        "flag": numbers % 3 == 0,
        "blob": [bytearray(i % 3) or None for i in range(count)],
    }
    expected = list(zip(*(c.tolist() if isinstance(c, np.ndarray) else c for c in rows.values()), strict=True))
    engine = open_for_writing(StoreLocation.of(store))
    with engine.begin() as connection:
        table.create(connection)
        copy_rows(connection, table, {"key": rows["key"][-1:], "text": ["replaced"], "small": [None]})
        for _ in range(2):
            copy_rows(connection, table, rows, replacing(*types))
            stored = connection.execute(sa.select(*(table.c[name] for name in rows)).order_by(key)).all()
            assert stored == expected
            connection.execute(sa.delete(table))
    engine.dispose()


def test_a_rewind_reads_each_environment_a_few_times_once_the_store_is_analysed(postgres_server):
    """The statistics then say that the new sibling has no environments, so that a scan of them all looks free."""
    store, count, rows_read = postgres_server.new_store(), 300, []
    with metrana.init("run", store=store) as run:
        for rl_step in range(2):
            ones = np.ones((2, count))
            run.log_rollout(ones, ones, rl_step=rl_step, time_axis=0, traces={"observation": ones})
    with psycopg.connect(store, autocommit=True) as connection:
        connection.execute("ANALYZE mt_environments")

    def note_rows_read(connection):
        tables = "'mt_environments', 'mt_environments_name', 'mt_environments_pkey'"
        counts = f"SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname IN ({tables})"
        rows_read.append(connection.connection.cursor().execute(counts).fetchone()[0])

    sa.event.listen(sa.Engine, "commit", note_rows_read)
    try:
        metrana.init("run", store=store, rewind_to_rl_step=0).close()
    finally:
        sa.event.remove(sa.Engine, "commit", note_rows_read)
    assert count < max(rows_read) < 100 * count
    with QueryClient(store) as client:
        assert len(client.fetch_rl_episodes("run.rewound-1", filter="has(trace)")) == 2 * count
