"""Stored rows whose points the client unpacks: for raw points, buckets and the search for non-finite values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.series import Scale
from metrana.query.catalog import StoredSeries
from metrana.query.sql.windows import Window, ids_at
from metrana.store import tables
from metrana.store.databases.dialects import Dialect, Expression, among_ids, is_finite, join_in_order, whole
from metrana.store.segments.packing import packed_columns

NO_ENVIRONMENT = -1


@dataclass(frozen=True)
class StoredRows:
    """Rows of `packed_columns`, `series_id`, `value` and `bits`. A plain point has no packed values."""

    rows: sa.Subquery

    @classmethod
    def of(
        cls, dialect: Dialect, series: Sequence[StoredSeries], window: Window, *, non_finite: bool = False
    ) -> "StoredRows":
        joined, zone, segment = window.segments(ids_at(series, Scale.ENVIRONMENT_STEP))
        packed = packed_columns(segment, dialect.name)
        nothing = sa.cast(sa.null(), sa.Double).label("value"), sa.cast(sa.null(), sa.BigInteger).label("bits")
        steps = sa.select(*(column.label(column.name) for column in packed), segment.c.series_id, *nothing)
        steps = steps.select_from(joined)
        branches = [
            steps.where(zone.c.has_non_finite > whole(0), segment.c.non_finite > whole(0)) if non_finite else steps
        ]

        def add_plain(statement: sa.Select[Any], point: sa.FromClause, place: dict[str, Expression]) -> None:
            known = {**place, "timestamp": point.c.timestamp, "env_step": whole(0), "size": whole(1)}
            columns = [known.get(column.name, sa.null()) for column in packed]
            statement = statement.add_columns(*columns, point.c.series_id, point.c.value, point.c.bits)
            is_odd = sa.or_(point.c.value.is_(None), ~is_finite(point.c.value))
            branches.append(statement.where(is_odd) if non_finite else statement)

        if ids := ids_at(series, Scale.EPISODE):
            statement, point = window.episode_points(ids)
            add_plain(statement, point, {name: point.c[name] for name in ("environment_id", "episode", "rl_step")})
        if ids := ids_at(series, Scale.ML_STEP):
            point = tables.run_points
            place = {
                "environment_id": whole(NO_ENVIRONMENT),
                "episode": whole(tables.NO_EPISODE),
                "rl_step": point.c.step,
            }
            add_plain(sa.select().where(among_ids(point.c.series_id, ids)), point, place)
        return cls((sa.union_all(*branches) if len(branches) > 1 else branches[0]).subquery())

    def unordered(self) -> sa.Select[Any]:
        return sa.select(self.rows)

    def by_rl_step(self) -> sa.Select[Any]:
        return self.unordered().order_by(self.rows.c.rl_step)

    def by_stream(self, series_ids: Sequence[int]) -> sa.Select[Any]:
        """By environment name, series in the given order, episode and step."""
        c, environments = self.rows.c, tables.environments
        ranks = [(c.series_id == whole(id_), whole(rank)) for rank, id_ in enumerate(series_ids)]
        return (
            self.unordered()
            .select_from(join_in_order(self.rows, environments, environments.c.id == c.environment_id))
            .order_by(environments.c.name, *([sa.case(*ranks)] if len(ranks) > 1 else []), c.episode, c.env_step)
        )
