"""What a watcher has told, and what it has yet to send. It is on disk, so that it outlasts a restart."""

import hashlib
import json
import sqlite3
from collections.abc import Sequence
from typing import Any

import platformdirs

from metrana.alerts.destinations import Alert, Destination, UndeliveredError
from metrana.model.errors import MetranaValidationError

_TABLES = """
    PRAGMA locking_mode = EXCLUSIVE;
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS unsent (id INTEGER PRIMARY KEY, destination INTEGER, alert TEXT);
    COMMIT;
"""


class Ledger:
    """There is one for each `subject` and list of destinations. With none, it lasts only as long as the process."""

    def __init__(self, subject: Sequence[str | None], destinations: Sequence[Destination]) -> None:
        self._destinations, path = destinations, ":memory:"
        if destinations:
            name = hashlib.sha256(json.dumps([*subject, *(one.address for one in destinations)]).encode()).hexdigest()
            (folder := platformdirs.user_state_path("metrana") / "alerts").mkdir(
                mode=0o700, parents=True, exist_ok=True
            )
            path = str(folder / f"{name[:32]}.db")
        self._database = sqlite3.connect(path, timeout=0)
        try:
            self._database.executescript(_TABLES)
        except sqlite3.Error as error:
            self._database.close()
            if "locked" in str(error):
                raise MetranaValidationError("another `metrana watch` is already sending these alerts") from None
            raise MetranaValidationError(f"cannot open {path}, the record of sent alerts: {error}") from None

    def note(self, key: str) -> Any:
        """None if there is none."""
        row = self._database.execute("SELECT value FROM notes WHERE key = ?", [key]).fetchone()
        return row and json.loads(row[0])

    def record(self, notes: dict[str, Any], alerts: Sequence[Alert] = ()) -> None:
        """Both or neither."""
        unsent = [(number, json.dumps(alert)) for alert in alerts for number in range(len(self._destinations))]
        with self._database:
            self._database.executemany(
                "REPLACE INTO notes VALUES (?, ?)", [(k, json.dumps(v)) for k, v in notes.items()]
            )
            self._database.executemany("INSERT INTO unsent (destination, alert) VALUES (?, ?)", unsent)

    def send(self) -> list[str]:
        """Send what is waiting, in order. Returns why a destination still lacks some."""
        failures: dict[int, str] = {}
        for row, number, alert in self._database.execute("SELECT * FROM unsent ORDER BY id").fetchall():
            if number not in failures:
                try:
                    self._destinations[number].send(Alert(*json.loads(alert)))
                except UndeliveredError as error:
                    failures[number] = str(error)
                else:
                    with self._database:
                        self._database.execute("DELETE FROM unsent WHERE id = ?", [row])
        return list(failures.values())

    def close(self) -> None:
        self._database.close()
