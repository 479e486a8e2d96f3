"""Where a run's series stood at each RL step: all that a job needs in order to resume it, or to rewind it."""

import json
from collections.abc import Iterable
from itertools import count

import numpy as np
import zstandard

from metrana.model.arrays import Ints, group_starts
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.episodes.result_rows import is_for_evaluation
from metrana.store.names import identity_from_json, identity_to_json, pick
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT
from metrana.store.records.batch import Batch
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.run_attributes import RunAttribute, RunAttributes
from metrana.store.records.run_points import RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.store.runs.rewinding import LaterData

# A *table* has a column for each point, and five rows. In an environment they are: its number, the RL step, the
# episode, the env step, and 0. For the run as a whole: the series' number, the RL step, the step, when it was logged,
# and the value's bits. Either way the third and fourth say which of two points is the later.
_ROWS = 5
_Group = tuple[SeriesIdentity, ...]  # series that share their positions
_RUN_LEVEL: _Group = ()
# Tables are merged once this many wait. More take memory; fewer sort the same points more often.
_MOST_TABLES = 64


class Positions:
    """With `by_rl_step`, it keeps each stream's last point in every RL step. Without, only its very last."""

    def __init__(self, *, by_rl_step: bool) -> None:
        self._by_rl_step = by_rl_step
        self._numbers: dict[str, int] = {}  # of environments' names, and of run-level series' digests
        self._tables: dict[_Group, list[Ints]] = {}
        self._attributes: dict[tuple[str, int | None], RunAttribute] = {}

    def add_batch(self, batch: Batch) -> None:
        for block in steps.blocks if (steps := batch.get(StepPoints)) else ():
            stream, episode, env_step, rl_step = block.points[:4]
            ends = np.flatnonzero(np.append((stream[1:] != stream[:-1]) | (rl_step[1:] != rl_step[:-1]), True))
            numbers = self._numbered(block.environments)
            for at in np.split(ends, group_starts(stream[ends] >> SERIES_SHIFT))[1:]:
                lead = stream[at[0]] >> SERIES_SHIFT
                rows = numbers[stream[at] & ENVIRONMENT_MASK], rl_step[at], episode[at], env_step[at], 0 * at
                self._add(tuple(block.series[lead : lead + block.points.width]), np.stack(rows))
        if results := batch.get(EpisodePoints):
            numbers = self._numbered(results.environments)
            for one in results.blocks:
                zeros = 0 * one.episode
                self._add(one.series, np.stack([numbers[one.environment], one.rl_step, one.episode, zeros, zeros]))
        if points := batch.get(RunPoints):
            c, numbers = points.columns, self._numbered(identity.digest for identity in points.series)
            self._add(_RUN_LEVEL, np.stack([numbers[c.series], c.rl_step, c.step, c.logged_at, c.value.view(np.int64)]))
        if attributes := batch.get(RunAttributes):
            self._add_attributes(attributes.rows)

    def add_encoded(self, data: bytes, up_to_rl_step: int) -> None:
        """Take in what `encode` gave."""
        line, _, body = zstandard.decompress(data).partition(b"\n")
        names, groups, sizes, attributes = json.loads(line)
        numbers, whole = self._numbered(names), np.frombuffer(body, "<i8").reshape(_ROWS, -1).cumsum(axis=1)
        whole[0] = numbers[whole[0]]
        for group, table in zip(groups, np.split(whole, np.cumsum(sizes, dtype=int), axis=1)[:-1], strict=True):
            self._add(tuple(map(identity_from_json, group)), _latest(table[:, table[1] <= up_to_rl_step], False))
        rows = (RunAttributes.row(*fields) for fields in attributes)
        self._add_attributes(row for row in rows if row.rl_step is None or row.rl_step <= up_to_rl_step)

    def encode(self) -> bytes:
        tables = list(map(self._table, self._tables))
        groups = [list(map(identity_to_json, group)) for group in self._tables]
        header = list(self._numbers), groups, [table.shape[1] for table in tables], list(self._attributes.values())
        differences = np.diff(_joined(tables), prepend=0).astype("<i8")  # which are small, and compress well
        data = json.dumps(header).encode() + b"\n" + differences.tobytes()
        return zstandard.ZstdCompressor(write_checksum=True).compress(data)

    def of_series(self, identity: SeriesIdentity) -> dict[str, list[int]]:
        """By environment, the episode, env step and RL step at which an RL series stands."""
        table = _latest(_joined(self._table(group) for group in self._tables if identity in group), False)
        return dict(zip(self._names(table), table[[2, 3, 1]].T.tolist(), strict=True))

    def of_environments(self) -> dict[str, list[int]]:
        """Each one's latest RL step and episode."""
        table = _latest(_joined(self._table(group) for group in self._tables if group), False)
        return dict(zip(self._names(table), table[1:3].T.tolist(), strict=True))

    def cut_off_episodes(self, evaluation: bool) -> dict[str, list[int]]:
        """As `read_cut_off_episodes`, for training or for evaluation."""

        def latest_episodes(scale: Scale) -> dict[str, int]:
            alike = (g for g in self._tables if g and (g[0].scale, is_for_evaluation(g[0])) == (scale, evaluation))
            table = _latest(_joined(map(self._table, alike)), False)
            return dict(zip(self._names(table), table[2].tolist(), strict=True))

        results, steps = latest_episodes(Scale.EPISODE), latest_episodes(Scale.ENVIRONMENT_STEP)
        return {name: [results.get(name, -1), step] for name, step in steps.items() if step > results.get(name, -1)}

    def last_points(self) -> dict[str, list[float]]:
        """By digest, each run-level series' highest step and its value."""
        table = self._table(_RUN_LEVEL)
        points = zip(table[2].tolist(), table[4].copy().view(np.float64).tolist(), strict=True)
        return dict(zip(self._names(table), map(list, points), strict=True))

    def series(self, scale: Scale | None = None) -> list[SeriesIdentity]:
        """The RL series."""
        every = dict.fromkeys(identity for group in self._tables for identity in group)
        return [identity for identity in every if scale in (None, identity.scale)]

    def latest_rl_step(self, *, run_level_too: bool = False) -> int | None:
        groups = (group for group in self._tables if group or run_level_too)
        return max((int(self._table(group)[1].max()) for group in groups), default=None)

    def later_than(self, rl_step: int) -> LaterData | None:
        """As `find_later_data`."""
        names = frozenset(name for name, (latest, _) in self.of_environments().items() if latest > rl_step)
        table = self._table(_RUN_LEVEL)
        digests = frozenset(self._names(table[:, table[1] > rl_step]))
        has_attributes = any(step is not None and step > rl_step for _, step in self._attributes)
        return LaterData(names, digests) if names or digests or has_attributes else None

    def attribute(self, path: str) -> RunAttribute | None:
        versions = (row for row in self._attributes.values() if row.path == path)
        return max(versions, key=lambda row: row.logged_at, default=None)

    def _numbered(self, names: Iterable[str]) -> Ints:
        names = list(names)
        new = [name for name in dict.fromkeys(names) if name not in self._numbers]
        self._numbers.update(zip(new, count(len(self._numbers))))
        return np.fromiter(map(self._numbers.__getitem__, names), np.int64, len(names))

    def _names(self, table: Ints) -> tuple[str, ...]:
        return pick(list(self._numbers), table[0])

    def _add(self, group: _Group, table: Ints) -> None:
        if table.shape[1]:
            self._tables.setdefault(group, []).append(table)
            if len(self._tables[group]) > _MOST_TABLES:
                self._table(group)

    def _add_attributes(self, rows: Iterable[RunAttribute]) -> None:
        for row in rows:
            if row.logged_at >= self._attributes.get((row.path, row.rl_step), row).logged_at:
                self._attributes[row.path, row.rl_step] = row

    def _table(self, group: _Group) -> Ints:
        pieces = self._tables.get(group, [])
        pieces[:] = [_latest(_joined(pieces), self._by_rl_step)]
        return pieces[0]


def _joined(tables: Iterable[Ints]) -> Ints:
    return np.concatenate([np.empty((_ROWS, 0), np.int64), *tables], axis=1)


def _latest(table: Ints, by_rl_step: bool) -> Ints:
    """The last point of each number, with the highest RL step of them all; or of each number in each RL step."""
    if not table.shape[1]:
        return table
    keys = [0, 1] if by_rl_step else [0]
    table = table[:, np.lexsort(table[[3, 2, *keys[::-1]]])]
    starts = np.flatnonzero(np.append(True, np.diff(table[keys]).any(axis=0)))
    last = table[:, np.append(starts[1:], table.shape[1]) - 1]
    last[1] = np.maximum.reduceat(table[1], starts)
    return last
