"""Moving environments that are no longer logged out of memory, and back if they come again.

A language model's every prompt is an environment, so a run may have millions. The store knows where each stands, but
it may be out of reach, and a call must be numbered on the spot. So they go to a temporary SQLite file.
"""

import sqlite3
from collections.abc import Mapping, Sequence

import numpy as np

from metrana.model.arrays import Ints, group_starts
from metrana.model.series import SeriesIdentity
from metrana.store.names import Names, pick
from metrana.store.points import SERIES_SHIFT
from metrana.write.calls.environments import Environments
from metrana.write.calls.series_groups import SeriesGroup

# An environment is saved as records of seven integers. The first says what the others are: -1 for its progress in
# training, -2 for that in evaluation, and else the number of a group's first series, which is followed by how many
# series it had and by its episode, env step and RL step.
_RECORD_SIZE = 7
_NAMES_IN_A_QUERY = 900  # older versions of SQLite take at most 999 parameters


class IdleEnvironments:
    def __init__(
        self, environments: Environments, names: Names, series_groups: Mapping[SeriesIdentity, SeriesGroup]
    ) -> None:
        self._environments, self._names, self._series_groups = environments, names, series_groups
        # With no path, SQLite makes a file that no other process sees, and that goes when this one ends.
        self._file = sqlite3.connect("", check_same_thread=False)
        self._file.execute("PRAGMA journal_mode = MEMORY")
        self._file.execute("CREATE TABLE idle (name TEXT PRIMARY KEY, records BLOB) WITHOUT ROWID")

    def __del__(self) -> None:
        self._file.close()

    def save(self, numbers: Ints) -> None:
        """Take these environments out of the series groups. If the file cannot be written, raise and change nothing."""
        series_groups = list(dict.fromkeys(self._series_groups.values()))
        owners, records = [], []
        for evaluation in self._environments.kinds:
            owners.append(np.arange(len(numbers)))
            records.append(_records(-1 - evaluation, self._environments.progress(evaluation).save(numbers)))
        for series_group in series_groups:
            met, positions = series_group.save(numbers)
            owners.append(met)
            records.append(
                _records(series_group.code >> SERIES_SHIFT, [np.full(len(met), len(series_group.series)), *positions])
            )
        owner = np.concatenate(owners)
        order = owner.argsort(kind="stable")
        data = np.concatenate(records)[order].tobytes()
        edges = [*(group_starts(owner[order]) * 8 * _RECORD_SIZE).tolist(), len(data)]
        blobs = map(data.__getitem__, map(slice, edges, edges[1:]))
        with self._file:
            rows = zip(pick(self._names.environments, numbers), blobs, strict=True)
            self._file.executemany("INSERT OR REPLACE INTO idle VALUES (?, ?)", rows)
        for series_group in series_groups:
            series_group.drop(numbers)

    def find(self, env_ids: Sequence[str]) -> dict[str, bytes]:
        """What was saved of those of these environments that are idle."""
        saved: dict[str, bytes] = {}
        for start in range(0, len(env_ids), _NAMES_IN_A_QUERY):
            some = env_ids[start : start + _NAMES_IN_A_QUERY]
            saved.update(self._file.execute(f"SELECT * FROM idle WHERE name IN ({','.join('?' * len(some))})", some))
        return saved

    def restore(self, saved: Mapping[str, bytes]) -> None:
        """Put back what `find` gave, once those environments have numbers again."""
        counts = [len(blob) // (8 * _RECORD_SIZE) for blob in saved.values()]
        numbers = np.repeat([self._environments.numbers[name] for name in saved], counts)
        records = np.frombuffer(b"".join(saved.values()), np.int64).reshape(-1, _RECORD_SIZE)
        for kind in np.unique(records[:, 0]).tolist():
            chosen = records[:, 0] == kind
            fields = records[chosen, 1:].T
            if kind < 0:
                self._environments.progress(kind == -2).restore(numbers[chosen], fields)
                continue
            # The series group may have been split since.
            for series_group in dict.fromkeys(
                map(self._series_groups.__getitem__, self._names.series[kind : kind + fields[0, 0]])
            ):
                series_group.restore(numbers[chosen], fields[1:4])


def _records(kind: int, fields: Sequence[Ints] | Ints) -> Ints:
    records = np.zeros((len(fields[0]), _RECORD_SIZE), dtype=np.int64)
    records[:, 0], records[:, 1 : 1 + len(fields)] = kind, np.transpose(fields)
    return records
