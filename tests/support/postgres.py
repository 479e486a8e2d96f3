"""A throw-away Postgres server on loopback."""

import glob
import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

HOW_TO_GET_POSTGRES = (
    "Postgres's server programs were not found. Install them (apt-get install postgresql, brew install postgresql, "
    "or conda install postgresql) and put initdb on PATH."
)


def find_programs():
    """The folder that holds initdb, or None."""
    found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in found if path), None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    """Use as a context manager. `durable=False` turns fsync off, for speed."""

    def __init__(self, durable=False):
        self._programs = find_programs()
        if self._programs is None:
            raise RuntimeError(HOW_TO_GET_POSTGRES)
        self._durable = durable
        self._names = itertools.count()
        # Postgres refuses to run as root.
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="metrana-postgres-"))
        if self._user:
            os.chown(self._folder, self._user.pw_uid, self._user.pw_gid)
        self.port = free_port()
        self._run("initdb", "-U", "metrana", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync={'on' if self._durable else 'off'}"
        self._run("pg_ctl", "start", "-w", "-l", str(self._folder / "log"), "-o", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-w", "-m", mode)

    @property
    def pid(self):
        return int((self._folder / "data" / "postmaster.pid").read_text().split()[0])

    def url(self, database="postgres"):
        return f"postgresql://metrana@127.0.0.1:{self.port}/{database}"

    def new_store(self):
        """The URL of an empty schema, which is much quicker to make than a database."""
        import psycopg

        name = f"store_{next(self._names)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.url()}?options=-csearch_path%3D{name}"

    def new_database(self, options=""):
        """The name of a new database, for what cannot be set for a schema."""
        import psycopg

        name = f"database_{next(self._names)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
        return name

    def _run(self, program, *arguments):
        identity = {"user": self._user.pw_uid, "group": self._user.pw_gid} if self._user else {}
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **identity)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}")
