"""Writing the episodes table, whose rows are derived from the points. `spans.py` has the arithmetic."""

from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.arrays import Ints, group_starts
from metrana.store import tables
from metrana.store.databases.bulk import copy_rows, delete_rows, insert_rows, replacing
from metrana.store.databases.expressions import whole
from metrana.store.databases.joins import join_in_order
from metrana.store.episodes import reach
from metrana.store.episodes import spans as s
from metrana.store.episodes.episode_search import is_evaluation, row_start, step_streams
from metrana.store.episodes.result_rows import is_for_evaluation
from metrana.store.episodes.value_lists import search_listed
from metrana.store.ids import RunIds
from metrana.store.points import ENVIRONMENT_MASK, SERIES_SHIFT, Points
from metrana.store.tables import FOREVER, NONE, episode_counts, episodes

# The table's columns, in the order of the rows of an array of spans. The owner stands for the first two of its key.
_COLUMNS = (
    "episode", "count", "first_env_step", "first_step_at", "first_result_at", "last_result_at", "last_step_at",
    "last_env_step", "growing", "stride", "jump",
)  # fmt: skip
# A row with this many spans is not rewritten merely to append to it. More would save rows, and cost rewrites.
_ENOUGH_STRIDES = 16
_ADD_COUNTS = "DO UPDATE SET " + ", ".join(
    f"{name} = {episode_counts.name}.{name} + excluded.{name}" for name in ("episodes", "completed")
)


class EpisodeRowWriter:
    """Is given a batch's points by `note_*`, and updates the table in `save`. It keeps nothing between batches."""

    def __init__(self) -> None:
        self._spans: list[Ints] = []
        self._replaced: list[Ints] = []
        self._left: list[Ints] = []  # episodes that a stream has left, and that may therefore have stopped growing
        self._results: list[Ints] = []
        self._lowest_rl_step = FOREVER

    def note_steps(self, ids: RunIds, points: Points, before: Ints | None, series_groups: Ints | None = None) -> None:
        """Each stream's points must stand together, and in order.

        `before` has each stream's episode, env step and RL step before them; it is None if they fill a gap. Each row of
        `series_groups` has the id of a series in the points, and then those of the series that share its positions.
        """
        codes, episode, env_step, rl_step = points[:4]
        self._lowest_rl_step = int(rl_step.min(initial=self._lowest_rl_step))
        begins = np.ones(len(episode), dtype=bool)
        np.not_equal(codes[1:], codes[:-1], out=begins[1:])
        heads, kept = np.flatnonzero(begins), None
        begins[1:] |= episode[1:] != episode[:-1]
        if before is not None:
            # A stream that stays in its episode changes no row. One that leaves it says where it had got to.
            moves = before[0] != episode[np.append(heads[1:], len(episode)) - 1]
            if not moves.any():
                return
            left, kept = moves & (before[0] >= 0), None if moves.all() else moves
            reached = {s.LAST_ENV_STEP: before[1, left], s.LAST_STEP_AT: before[2, left]}
            self._left += self._note_by_stream(
                ids, s.spans_of(codes[heads[left]], before[0, left], reached), series_groups
            )
        if kept is not None or not begins.all():
            first = np.flatnonzero(begins)
            last = np.append(first[1:], len(episode)) - 1
            if kept is not None:
                chosen = kept[np.searchsorted(heads, first, side="right") - 1]
                first, last = first[chosen], last[chosen]
            codes, episode, ends = codes[first], episode[first], [(c[first], c[last]) for c in (env_step, rl_step)]
        else:
            ends = [(env_step, env_step), (rl_step, rl_step)]
        rows = s.FIRST_ENV_STEP, s.LAST_ENV_STEP, s.FIRST_STEP_AT, s.LAST_STEP_AT
        facts = dict(zip(rows, (*ends[0], *ends[1]), strict=True))
        if before is not None:
            facts[s.GROWING] = np.append(codes[1:] != codes[:-1], True)
        spans = s.spans_of(codes, episode, facts)
        self._note_by_stream(ids, spans.compress(spans[s.EPISODE] >= 0, axis=1), series_groups)

    def _note_by_stream(self, ids: RunIds, spans: Ints, series_groups: Ints | None) -> list[Ints]:
        """Their owners are the codes of streams. Returns them as they were noted."""
        if not spans.size:
            return []
        series_ids = spans[s.OWNER] >> SERIES_SHIFT
        spans[s.OWNER] = (spans[s.OWNER] & ENVIRONMENT_MASK) * 2
        noted = [spans]
        if evaluation_ids := [row.id for key, row in ids.series.items() if key.labels and is_for_evaluation(key)]:
            series_groups = np.unique(series_ids)[:, None] if series_groups is None else series_groups
            has_kind = ((np.isin(series_groups, evaluation_ids) == kind).any(axis=1) for kind in (False, True))
            noted = [spans.compress(np.isin(series_ids, series_groups[chosen, 0]), axis=1) for chosen in has_kind]
            noted[1][s.OWNER] += 1
        self._spans += noted
        return noted

    def note_results(self, evaluation: bool, environment_id: Ints, episode: Ints, rl_step: Ints) -> None:
        facts = dict.fromkeys((s.FIRST_RESULT_AT, s.LAST_RESULT_AT), rl_step)
        self.note(spans := s.spans_of(environment_id * 2 + evaluation, episode, facts))
        self._results.append(spans)
        self._lowest_rl_step = int(rl_step.min(initial=self._lowest_rl_step))

    def note_replaced(self, owner: Ints, episode: Ints) -> None:
        """These completed episodes have lost an EPISODE point, so their results are read again."""
        self.note(spans := s.blank_spans(owner, episode))
        self._replaced.append(spans)

    def note(self, spans: Ints) -> None:
        if spans.size:
            self._spans.append(spans)

    def save(self, connection: sa.Connection, run_id: int, first_new_environment: int = FOREVER) -> None:
        """Call it once the points and their streams are stored. Environments from that id on have no rows yet."""
        if self._spans:
            self._save_spans(connection, run_id, first_new_environment)
        if self._lowest_rl_step < FOREVER:
            reach.record(connection, run_id, self._lowest_rl_step)
        self._results, self._lowest_rl_step = [], FOREVER

    def _save_spans(self, connection: sa.Connection, run_id: int, first_new_environment: int) -> None:
        noted, left, replaced = self._spans, self._left, self._replaced
        self._spans, self._left, self._replaced = [], [], []
        new = np.hstack(noted)
        old = _rows_around(connection, new[:3].compress(new[s.OWNER] // 2 < first_new_environment, axis=1))
        stored = s.from_rows(old)
        completed = stored.compress(stored[s.FIRST_RESULT_AT] != NONE, axis=1)
        if self._results and s.overlap(np.hstack(self._results), completed):
            self._lowest_rl_step = min(self._lowest_rl_step, int(completed[s.FIRST_RESULT_AT].min()))
        spans = s.merged(np.hstack([stored, new]))
        if left:
            owner, episode = np.hstack(left)[:2]
            spans[s.GROWING, s.find_among(owner, episode, *spans[:2])[0]] = 0
            still = search_listed(connection, _search_growing, owner // 2, owner % 2, episode)
            spans[s.GROWING, s.find_among(*still, *spans[:2])[0]] = 1
        if replaced:
            results = _read_results(connection, run_id, *np.unique(np.hstack(replaced)[:2], axis=1))
            spans[s.RESULTS, s.find_among(*results[:2], *spans[:2])[0]] = results[2:]
        replace_rows(connection, run_id, old, s.to_rows(spans))


def select_rows(row: sa.FromClause) -> sa.Select[Any]:
    owner = row.c.environment_id * whole(2) + row.c.evaluation
    return sa.select(owner.label("owner")).add_columns(*(row.c[name] for name in _COLUMNS))


def by_episode(table: Ints) -> Ints:
    """Its columns sorted by its first two rows, the owner and the episode."""
    return table.take(np.lexsort(table[1::-1]), axis=1)


def replace_rows(connection: sa.Connection, run_id: int, old: Ints, new: Ints) -> None:
    """Write what differs between these sorted rows, and keep the run's counts."""
    at, is_stored = s.find_among(*new[:2], *old[:2])
    gone = np.delete(old, at[is_stored], axis=1)
    delete_rows(connection, episodes, {**_key(gone), "episode": gone[s.EPISODE]})
    stored = new[:, is_stored]
    changed = stored[:, (stored != old[:, at[is_stored]]).any(axis=0)]
    insert_rows(connection, episodes, _as_columns(changed), replacing(*_COLUMNS[1:]))
    copy_rows(connection, episodes, _as_columns(new[:, ~is_stored]))
    gained = _counts(new) - _counts(old)
    kinds = np.flatnonzero(gained.any(axis=0))
    counts = {"run_id": [run_id] * len(kinds), "evaluation": kinds, "episodes": gained[0, kinds]}
    insert_rows(connection, episode_counts, {**counts, "completed": gained[1, kinds]}, _ADD_COUNTS)


def _key(rows: Ints) -> dict[str, Ints]:
    return {"environment_id": rows[s.OWNER] // 2, "evaluation": rows[s.OWNER] % 2}


def _as_columns(rows: Ints) -> dict[str, Ints]:
    return {**_key(rows), **dict(zip(_COLUMNS, rows[1:], strict=True))}


def _counts(rows: Ints) -> Ints:
    """All episodes and the completed ones, each for training and for evaluation."""
    counts = np.stack([rows[s.COUNT], rows[s.COUNT] * (rows[s.FIRST_RESULT_AT] != NONE)])
    return np.stack([counts[:, rows[s.OWNER] % 2 == kind].sum(axis=1) for kind in (0, 1)], axis=1)


def _rows_around(connection: sa.Connection, spans: Ints) -> Ints:
    """The rows from each owner's first of these episodes to its last, and those just before that they may continue."""
    owner, episode, count = spans.take(np.argsort(spans[s.OWNER], kind="stable"), axis=1)
    first = group_starts(owner)
    owner, low, high = (
        owner[first],
        np.minimum.reduceat(episode, first),
        np.maximum.reduceat(episode + count, first) - 1,
    )
    rows = by_episode(search_listed(connection, _search_rows, owner // 2, owner % 2, low, high))
    overlaps = rows[s.EPISODE] + rows[s.COUNT] > low[np.searchsorted(owner, rows[s.OWNER])]
    return rows[:, overlaps | (rows[s.COUNT] < _ENOUGH_STRIDES * rows[s.STRIDE])]


def _search_rows(ranges: sa.FromClause) -> sa.Select[Any]:
    environment_id, evaluation, first, last = ranges.c
    row = episodes.alias()
    of_owner = row.c.environment_id == environment_id, row.c.evaluation == evaluation
    near = row.c.episode >= row_start(environment_id, evaluation, first, back=2), row.c.episode <= last
    return select_rows(row).select_from(join_in_order(ranges, row, *of_owner, *near))


def _search_growing(named: sa.FromClause) -> sa.Select[Any]:
    """The episodes in which a stream has its latest step."""
    environment_id, evaluation, episode = named.c
    joined, stream, series = step_streams(named, environment_id)
    statement = sa.select(environment_id * whole(2) + evaluation, episode).select_from(joined)
    return statement.where(stream.c.last_episode == episode, is_evaluation(series) == evaluation)


def _read_results(connection: sa.Connection, run_id: int, owner: Ints, episode: Ints) -> Ints:
    """The owner, the episode, and the lowest and highest RL step of the EPISODE points of each."""
    named = np.full(len(owner), run_id), owner // 2, owner % 2, episode
    return by_episode(search_listed(connection, _search_results, *named))


def _search_results(named: sa.FromClause) -> sa.Select[Any]:
    run_id, environment_id, evaluation, episode = named.c
    place, row = tables.result_columns.alias(), tables.results.alias()
    of_episode = row.c.sheet_id == place.c.sheet_id, row.c.environment_id == environment_id, row.c.episode == episode
    joined = join_in_order(named, place, place.c.run_id == run_id, place.c.evaluation == evaluation)
    statement = sa.select(
        environment_id * whole(2) + evaluation, episode, sa.func.min(row.c.rl_step), sa.func.max(row.c.rl_step)
    )
    return statement.select_from(join_in_order(joined, row, *of_episode)).group_by(environment_id, evaluation, episode)
