"""Moving what a run logged after an RL step to a sibling run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute
from metrana.model.series import SeriesIdentity
from metrana.store import tables
from metrana.store.databases.bulk import among, read_rows
from metrana.store.records.applying import RunWriter, positions_at
from metrana.store.records.attribute_versions import mend_intervals
from metrana.store.records.batch import Batch
from metrana.store.records.columns import stretch_starts
from metrana.store.records.stream_ids import ENVIRONMENT_MASK, Catalog, refresh_environments
from metrana.store.runs.rows import RunRow, create_sibling, latest_rl_step, select_run, update_run
from metrana.store.segments.rows import delete_segments, read_edges, read_segments, write_segments
from metrana.store.tables import environments, episode_points, rewinds, run_points, runs, segments, series, streams

_PAGE_SEGMENTS = 4000


def rewind(connection: sa.Connection, run: RunRow, rl_step: int) -> RunRow:
    """Rewind a locked run, and return its new row. No sibling is made if nothing has to move."""
    number = run.rewinds + 1
    connection.execute(sa.insert(rewinds).values(run_id=run.id, number=number, rl_step=rl_step))
    update_run(connection, run.id, rewinds=number, generation=run.generation + 1)
    if _has_gone_further(connection, run.id, rl_step):
        _Move(connection, run.id, rewound_sibling(connection, run, number).id, rl_step).run()
    return run._replace(rewinds=number, generation=run.generation + 1)


def rewound_sibling(connection: sa.Connection, run: RunRow, number: int) -> RunRow:
    """The run that holds what this rewind moved, made if need be."""
    this_rewind = (rewinds.c.run_id == run.id) & (rewinds.c.number == number)
    sibling = select_run(connection, runs.c.id == sa.select(rewinds.c.sibling_id).where(this_rewind).scalar_subquery())
    if sibling is None:
        sibling = create_sibling(connection, run, "rewound")
        connection.execute(sa.update(rewinds).where(this_rewind).values(sibling_id=sibling.id))
    return sibling


def _ids(table: sa.Table, run_id: int) -> sa.Select[Any]:
    return sa.select(table.c.id).where(table.c.run_id == run_id)


def _has_gone_further(connection: sa.Connection, run_id: int, rl_step: int) -> bool:
    owned = {
        run_points: run_points.c.series_id.in_(_ids(series, run_id)),
        tables.environment_attributes: tables.environment_attributes.c.environment_id.in_(_ids(environments, run_id)),
        tables.run_attribute_versions: tables.run_attribute_versions.c.run_id == run_id,
    }
    return (latest_rl_step(connection, run_id) or 0) > rl_step or any(
        connection.scalar(sa.select(sa.exists().where(of_run, table.c.rl_step > rl_step)))
        for table, of_run in owned.items()
    )


class _Move:
    def __init__(self, connection: sa.Connection, run_id: int, sibling_id: int, rl_step: int) -> None:
        self._connection = connection
        self._run_id = run_id
        self._rl_step = rl_step
        self._sibling = RunWriter(sibling_id)
        named = sa.select(environments.c.id, environments.c.name).where(environments.c.run_id == run_id)
        self._names: dict[int, str] = dict(read_rows(connection, named))

    def run(self) -> None:
        for row in self._connection.execute(sa.select(series).where(series.c.run_id == self._run_id)).all():
            identity = SeriesIdentity.from_row(row.metric, row.scale, row.labels)
            if row.scale == "ML_STEP":
                self._move_run_points(row, identity)
            elif further := self._environments_gone_further(row.id):
                move = self._move_episodes if row.scale == "EPISODE" else self._move_steps
                move(row, identity, further)
        self._sibling.merge(self._connection)
        self._move_environment_attributes()
        self._restore_run_attributes()
        for run_id in (self._run_id, self._sibling.run_id):
            refresh_environments(self._connection, environments.c.run_id == run_id)
        self._remove_what_is_empty()

    def _environments_gone_further(self, series_id: int) -> list[int]:
        statement = sa.select(streams.c.environment_id).where(
            streams.c.environment_id.in_(_ids(environments, self._run_id)),
            streams.c.series_id == series_id,
            streams.c.last_rl_step > self._rl_step,
        )
        return [environment_id for (environment_id,) in read_rows(self._connection, statement)]

    def _twin_series(self, row: sa.Row[Any], identity: SeriesIdentity) -> int:
        self._sibling.catalog.add_series(self._connection, {identity: row.episodic})
        twin = self._sibling.catalog.series[identity].id
        self._connection.execute(sa.update(series).where(series.c.id == twin).values(has_huge=row.has_huge))
        return twin

    def _twin_environment(self, environment_id: sa.ColumnElement[int], ids: list[int]) -> sa.ScalarSelect[int]:
        self._sibling.catalog.add_environments(self._connection, [self._names[i] for i in ids])
        old, new = environments.alias(), environments.alias()
        same_name = (old.c.id == environment_id, new.c.run_id == self._sibling.run_id, new.c.name == old.c.name)
        return sa.select(new.c.id).where(*same_name).scalar_subquery()

    def _move_run_points(self, row: sa.Row[Any], identity: SeriesIdentity) -> None:
        later = (run_points.c.series_id == row.id) & (run_points.c.rl_step > self._rl_step)
        if self._connection.scalar(sa.select(sa.exists().where(later))):
            self._connection.execute(
                sa.update(run_points).where(later).values(series_id=self._twin_series(row, identity))
            )

    def _move_episodes(self, row: sa.Row[Any], identity: SeriesIdentity, further: list[int]) -> None:
        points, twin = episode_points.c, self._twin_series(row, identity)
        self._connection.execute(
            sa.update(episode_points)
            .where(points.series_id == row.id, points.rl_step > self._rl_step)
            .values(series_id=twin, environment_id=self._twin_environment(points.environment_id, further))
        )
        self._delete_streams(row.id, list(self._names))
        key = points.environment_id, points.series_id
        maxima = sa.select(*key, sa.func.max(points.episode), sa.literal(0), sa.func.max(points.rl_step))
        maxima = maxima.where(points.series_id.in_([row.id, twin])).group_by(*key)
        self._connection.execute(sa.insert(streams).from_select(list(streams.c), maxima))

    def _move_steps(self, row: sa.Row[Any], identity: SeriesIdentity, further: list[int]) -> None:
        for batch in self._take_steps(row, identity):
            self._sibling.write(self._connection, batch)
        self._delete_streams(row.id, further)
        points = read_edges(self._connection, row.id, among(segments.c.environment_id, further), last=True).points
        if len(points.value):
            ends = np.append(stretch_starts(points.environment)[1:], len(points.value)) - 1
            positions = dict(zip(points.environment[ends].tolist(), positions_at(points, ends), strict=True))
            Catalog(self._run_id).move(self._connection, positions)

    def _take_steps(self, row: sa.Row[Any], identity: SeriesIdentity) -> Iterator[Batch]:
        """Take the later points out of the run, a page at a time."""
        since = self._rl_step - row.rl_span
        later = segments.c.rl_step + segments.c.rl_span > self._rl_step
        while True:
            page = read_segments(self._connection, row.id, segments.c.rl_step >= since, later, limit=_PAGE_SEGMENTS)
            if not len(page.starts_segment):
                return
            firsts = page.points.take(page.starts_segment)
            since = int(firsts.rl_step.max())
            delete_segments(self._connection, firsts)
            stays = page.points.rl_step <= self._rl_step
            write_segments(self._connection, page.points.take(stays), page.starts_episode[stays])
            moved = page.points.take(~stays)
            codes = np.unique(moved.environment).tolist()
            yield Batch({code: (identity, self._names[code & ENVIRONMENT_MASK]) for code in codes}, moved)

    def _delete_streams(self, series_id: int, environment_ids: list[int]) -> None:
        chosen = among(streams.c.environment_id, environment_ids)
        self._connection.execute(sa.delete(streams).where(chosen, streams.c.series_id == series_id))

    def _move_environment_attributes(self) -> None:
        versions = tables.environment_attributes
        later = versions.c.environment_id.in_(_ids(environments, self._run_id)) & (versions.c.rl_step > self._rl_step)
        ids = list(self._connection.scalars(sa.select(versions.c.environment_id).where(later).distinct()))
        twin = self._twin_environment(versions.c.environment_id, ids)
        self._connection.execute(sa.update(versions).where(later).values(environment_id=twin))
        twins = [self._sibling.catalog.environments[self._names[i]] for i in ids]
        mend_intervals(self._connection, among(versions.c.environment_id, ids + twins))

    def _restore_run_attributes(self) -> None:
        """The sibling was made with a copy of them all."""
        current, versions = tables.run_attributes, tables.run_attribute_versions
        of_run, later = versions.c.run_id == self._run_id, versions.c.rl_step > self._rl_step
        for path in set(self._connection.scalars(sa.select(versions.c.path).where(of_run, later))):
            self._connection.execute(sa.delete(versions).where(of_run, later, versions.c.path == path))
            self._connection.execute(sa.delete(current).where(current.c.run_id == self._run_id, current.c.path == path))
            names = ["run_id", "path", *StoredAttribute._fields, "logged_at"]
            last = sa.select(*(versions.c[name] for name in names)).where(of_run, versions.c.path == path)
            last = last.order_by(versions.c.logged_at.desc(), versions.c.rl_step.desc()).limit(1)
            self._connection.execute(sa.insert(current).from_select(names, last))

    def _remove_what_is_empty(self) -> None:
        holders = {
            series: [table.c.series_id for table in (run_points, episode_points, segments)],
            environments: [streams.c.environment_id, tables.environment_attributes.c.environment_id],
        }
        for table, columns in holders.items():
            unused = (~sa.exists().where(column == table.c.id) for column in columns)
            self._connection.execute(sa.delete(table).where(table.c.run_id == self._run_id, *unused))
