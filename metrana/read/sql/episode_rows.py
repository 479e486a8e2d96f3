"""The episodes of a run as rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.errors import Advice, MixedEvaluationWarning
from metrana.model.series import Scale
from metrana.read.catalog import Catalog, StoredSeries
from metrana.read.grid import Grid
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import info
from metrana.read.sql.windows import EACH, EPISODE, Window, ends_of, ids_at, results_of
from metrana.read.timeline import EpisodeRange, RLStepRange
from metrana.store import public_tables as tables
from metrana.store.databases.expressions import Expression, among_ids, unindexed, whole
from metrana.store.databases.joins import alias_of, join_by_keys, join_in_order
from metrana.store.episodes import episode_search as search
from metrana.store.episodes.result_search import episodes_with_results

SPAN = ("first_rl_step", "last_rl_step")

ASK_FOR_ONE = Advice("Pass evaluation=False or evaluation=True.", "Use --training or --evaluation.", "Ask for one.")
INDEX_COST = 10  # finding a result by its RL step takes about as long as passing over this many rows of episodes
_SAMPLED_ROWS = 20  # from which their usual number of episodes is judged; more would be surer and slower


class _Environment(NamedTuple):
    id: int
    name: str


@dataclass(frozen=True)
class EpisodeRows:
    """The episodes of the kind that the call asks for. An `RLStepRange` as `x_range` keeps those that overlap it."""

    scope: Scope
    run: StoredRun
    environment_ids: Sequence[int] | None = None
    x_range: EpisodeRange | RLStepRange | None = None
    completed: bool = False
    ended_in: RLStepRange | None = None

    @cached_property
    def series(self) -> list[StoredSeries]:
        return [one for one in Catalog(self.scope, [self.run.id]).everything() if one.episodic]

    @cached_property
    def kinds(self) -> list[int]:
        """0 for training and 1 for evaluation."""
        return sorted({int(one.is_evaluation) for one in self.series}) or [int(bool(self.scope.evaluation))]

    @cached_property
    def _shared_environment(self) -> _Environment | None:
        """An environment that has episodes of both kinds, or None."""
        return self._environment_with(*map(self._of_kind, self.kinds)) if len(self.kinds) > 1 else None

    @property
    def are_stored(self) -> bool:
        """Whether each is one episode of the table, and not a training episode merged with an evaluation episode."""
        return self._shared_environment is None

    def chosen(self, environments: sa.FromClause = tables.environments) -> list[Expression]:
        c = environments.c
        return [
            c.run_id == self.run.id,
            *([] if self.environment_ids is None else [among_ids(c.id, self.environment_ids)]),
        ]

    def warn_of_mixed_list(self, *, filtered: bool) -> None:
        if self._shared_environment is None:
            if (
                not filtered
                and len(self.kinds) > 1
                and all(map(self._environment_with, map(self._of_kind, self.kinds)))
            ):
                message = "this list has episodes of both training and evaluation."
                self.scope.warn(MixedEvaluationWarning, message, ASK_FOR_ONE)
            return
        # There is no need to warn if evaluation's episodes have the same numbers and RL steps as training's.
        # One shared environment is tried first, since it usually shows a difference and is quick to read.
        for environment_ids in ([self._shared_environment.id], self.environment_ids):
            kinds = (replace(self, scope=replace(self.scope, evaluation=kind)) for kind in (True, False))
            apart = (replace(one, environment_ids=environment_ids).select((*SPAN, "ended_at")) for one in kinds)
            if self.scope.rows(sa.except_(*apart).limit(1)):
                self._warn_of_sharing(self._shared_environment.name)
                return

    def warn_of_mixed_ends(self, series: Sequence[StoredSeries]) -> None:
        """Where an EPISODE point of the other kind may complete the episodes of these series."""
        for kind in {one.is_evaluation for one in series} if self._shared_environment is not None else ():
            other = ids_at([one for one in self.series if one.is_evaluation != kind], Scale.EPISODE)
            if environment := self._environment_with(other, [one.id for one in series if one.is_evaluation == kind]):
                self._warn_of_sharing(environment.name)

    def _warn_of_sharing(self, name: str) -> None:
        message = f"training and evaluation share the environment {name!r}, and here their episodes are mixed: "
        self.scope.warn(MixedEvaluationWarning, message + "two with the same number count as one.", ASK_FOR_ONE)

    def _of_kind(self, kind: int) -> list[int]:
        return [one.id for one in self.series if one.is_evaluation == kind]

    def _environment_with(self, *groups: list[int]) -> _Environment | None:
        """An environment that has a series from each of these groups of ids."""
        c, stream = tables.environments.c, tables.streams.c
        of_environment = stream.environment_id == c.id
        has = (
            sa.exists().where(of_environment, among_ids(unindexed(stream.series_id), ids)) for ids in reversed(groups)
        )
        statement = sa.select(c.id, c.name).where(*self.chosen(), *has).order_by(c.name).limit(1)
        return next(map(_Environment._make, self.scope.rows(statement)), None)

    @cached_property
    def window(self) -> Window:
        """A part of the timeline that holds every point of these episodes."""
        grid = Grid(*ends_of(self.x_range)) if isinstance(self.x_range, EpisodeRange) else EACH
        by_rl_step = isinstance(self.x_range, RLStepRange) or self.ended_in is not None
        if by_rl_step and self.are_stored and not self.scope.builds_only:
            ends = [
                sa.select(sa.func.min(row.c.episode), sa.func.max(search.last_episode(row))).select_from(joined)
                for joined, row in self.table_rows(tables.environments)
            ]
            spans = [row for one in ends for row in self.scope.rows(one.where(*self.chosen())) if row[0] is not None]
            grid = Grid(min((row[0] for row in spans), default=0), max((row[1] for row in spans), default=0))
        return Window({EPISODE: grid}, self.environment_ids)

    def select(self, names: Sequence[str] = SPAN) -> sa.Select[Any]:
        """`environment_key`, `environment_id`, `episode`, and these `Facts`."""
        if self.are_stored:
            return _union(list(self._stored(names)))
        spans = self._of_both_kinds().subquery()
        owner, c = tables.environments, spans.c
        facts = search.Facts(*(c[name] for name in search.Facts._fields))
        rows = sa.select(*_columns(owner, c.episode, facts, names)).where(*self._in_range(c.episode, facts))
        rows = rows.select_from(join_in_order(spans, owner, owner.c.id == c.environment_key))
        return rows.where(c.ended_at.is_not(None)) if self.completed else rows

    def select_listed(self, listed: sa.FromClause, names: Sequence[str] = SPAN) -> sa.Select[Any]:
        """As `select`, for the stored episodes named by rows of (environment's id, episode)."""
        (environment_id, episode), owner, branches = listed.c, tables.environments, []
        for kind in map(whole, self.kinds):
            row = alias_of(tables.episodes)
            join_on = row.c.environment_id == environment_id, row.c.evaluation == kind
            holding = row.c.episode == search.row_start(environment_id, kind, episode)
            joined = join_in_order(join_in_order(listed, owner, owner.c.id == environment_id), row, *join_on, holding)
            facts = search.facts_of(self.scope.dialect, row, episode, with_length="length" in names)
            branches.append(sa.select(*_columns(owner, episode, facts, names)).select_from(joined))
        return _union(branches)

    def table_rows(self, owners: sa.FromClause) -> Iterator[tuple[sa.FromClause, sa.FromClause]]:
        """For each kind, the environments joined with the table's rows that may hold such episodes, and their alias."""
        for kind in map(whole, self.kinds):
            row, left = alias_of(tables.episodes), owners
            c = row.c
            join_on = [c.environment_id == owners.c.id, c.evaluation == kind]
            if self.completed or self.ended_in is not None:
                join_on.append(c.first_result_at >= whole(0))
            if self.ended_in is not None:
                earliest, latest = map(whole, ends_of(self.ended_in))
                last_end = c.first_result_at + search.shift(row, search.last_episode(row))
                join_on += [c.first_result_at <= latest, last_end >= earliest]
                if self._indexed_sheets:
                    near = episodes_with_results(self._indexed_sheets, *ends_of(self.ended_in))
                    left = join_by_keys(owners, near, {"environment_id": owners.c.id})
                    join_on.append(
                        c.episode.between(search.row_start(owners.c.id, kind, near.c.lowest), near.c.highest)
                    )
            if self.x_range is not None:
                low, high = map(whole, ends_of(self.x_range))
            if isinstance(self.x_range, EpisodeRange):
                join_on += [c.episode >= search.row_start(owners.c.id, kind, low), c.episode <= high]
            elif self.x_range is not None:
                join_on.append((c.growing != whole(0)) | (search.last_stored_rl_step(self.scope.dialect, row) >= low))
                join_on.append(search.first_rl_step(self.scope.dialect, row) <= high)
            yield join_in_order(left, row, *join_on), row

    @cached_property
    def _indexed_sheets(self) -> set[int]:
        """The sheets of results whose index by RL step finds the episodes in `ended_in`, if that is the quicker way."""
        if self.ended_in is None or self.scope.builds_only:
            return set()
        sheets = {one.column.sheet_id for one in self.series if one.column}
        (low, high), latest = ends_of(self.ended_in), info.read(self.scope, self.run).latest_rl_step or 0
        if (cost := (min(high, latest) - low + 1) * len(sheets) * INDEX_COST) > latest:
            return set()
        # Episodes that are alike share rows, which makes a pass over the rows that much quicker.
        row, owner = alias_of(tables.episodes), tables.environments
        some = sa.select(row.c["count"]).select_from(join_in_order(owner, row, row.c.environment_id == owner.c.id))
        counts = self.scope.values(some.where(*self.chosen()).limit(whole(_SAMPLED_ROWS)))
        return sheets if cost * sum(counts) <= latest * len(counts) else set()

    def ended_at(self, environment_id: Expression, episode: Expression) -> Expression:
        """The RL step of an episode's earliest EPISODE point; NULL if it is not completed."""
        if self.are_stored:
            ends = [search.ended_at(environment_id, whole(kind), episode) for kind in self.kinds]
            return sa.func.coalesce(*ends, type_=sa.BigInteger) if len(ends) > 1 else ends[0]
        points = results_of(self.series)
        of_episode = points.select(points.c.environment_id == environment_id, points.c.episode == episode)
        return of_episode.add_columns(sa.func.min(unindexed(points.c.rl_step), type_=sa.BigInteger)).scalar_subquery()

    def _stored(self, names: Sequence[str]) -> Iterator[sa.Select[Any]]:
        for joined, row in self.table_rows(tables.environments):
            for statement, episode in search.each_episode(joined, row):
                facts = search.facts_of(self.scope.dialect, row, episode, with_length="length" in names)
                statement = statement.add_columns(*_columns(tables.environments, episode, facts, names))
                yield statement.where(*self.chosen(), *self._in_range(episode, facts))

    def _in_range(self, episode: Expression, facts: search.Facts) -> list[Expression]:
        """The conditions on one episode. Those of `table_rows` only keep the rows that may hold such an episode."""
        conditions: list[Expression] = []
        if isinstance(self.x_range, EpisodeRange):
            conditions.append(_within(episode, self.x_range))
        elif self.x_range is not None:
            low, high = map(whole, ends_of(self.x_range))
            conditions += [facts.first_rl_step <= high, facts.last_rl_step >= low]
        if self.ended_in is not None:
            conditions.append(_within(facts.ended_at, self.ended_in))
        return conditions

    def _of_both_kinds(self) -> sa.Select[Any]:
        x_range = self.x_range if isinstance(self.x_range, EpisodeRange) else None
        apart = EpisodeRows(self.scope, self.run, self.environment_ids, x_range)._stored(search.Facts._fields)
        c = sa.union_all(*apart).subquery().c
        ends: list[Callable[[Expression], Expression]] = [sa.func.min, sa.func.max, sa.func.min, sa.func.max]
        facts = (end(c[name]).label(name) for end, name in zip(ends, search.Facts._fields, strict=True))
        merged = sa.select(c.environment_key, c.episode, *facts)
        return merged.group_by(c.environment_key, c.episode)


def _columns(owner: sa.FromClause, episode: Expression, facts: search.Facts, names: Sequence[str]) -> list[Expression]:
    key = owner.c.id.label("environment_key"), owner.c.name.label("environment_id"), episode.label("episode")
    return [*key, *(getattr(facts, name).label(name) for name in names)]


def _within(position: Expression, span: EpisodeRange | RLStepRange) -> Expression:
    low, high = ends_of(span)
    return position.between(whole(low), whole(high))


def _union(branches: list[sa.Select[Any]]) -> sa.Select[Any]:
    return sa.select(sa.union_all(*branches).subquery()) if len(branches) > 1 else branches[0]
