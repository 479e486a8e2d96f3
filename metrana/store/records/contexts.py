"""What a kind of record is given while a batch is written, and while a run is rewound."""

from typing import Any, TypeVar

import sqlalchemy as sa

from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import read_rows
from metrana.store.episodes.attribute_rows import AttributeWriter
from metrana.store.ids import RunIds, ids_in_run
from metrana.store.tables import environments, runs, series, streams

_T = TypeVar("_T")


class WriteContext:
    """What one writer remembers of its run from batch to batch, so that it need not read it again.

    Use it only while the run is locked. Discard it after a rollback, or when the run's generation changes.
    """

    def __init__(self, run_id: int) -> None:
        self.run_id = run_id
        self.ids = RunIds(run_id)
        self._memories: dict[type, Any] = {}

    def memory(self, kind: type[_T]) -> _T:
        """This writer's one instance of the class, for what a kind of record keeps from batch to batch."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        return self._memories[kind]

    def forget_environments(self) -> None:
        self.ids.forget_environments()
        self._memories.pop(AttributeWriter, None)


def next_generation(connection: sa.Connection, run_id: int) -> None:
    """Make every writer of the run discard its `WriteContext`."""
    connection.execute(sa.update(runs).where(runs.c.id == run_id).values(generation=runs.c.generation + 1))


class RewindContext:
    """One rewind: what the run logged after `rl_step` is moving to a sibling run.

    The methods `sibling_*` give the id that the same series or environment has there, and create it if need be.
    """

    def __init__(self, connection: sa.Connection, run_id: int, sibling_id: int, rl_step: int) -> None:
        self.connection = connection
        self.run_id = run_id
        self.rl_step = rl_step
        self.sibling = WriteContext(sibling_id)
        self.environment_ids = ids_in_run(environments, run_id)
        named = self.environment_ids.add_columns(environments.c.name)
        self.environment_names: dict[int, str] = dict(read_rows(connection, named))

    def series(self, scale: Scale) -> list[sa.Row[Any]]:
        return list(self.connection.execute(sa.select(series).filter_by(run_id=self.run_id, scale=scale.value)))

    def environments_with_later_points(self, series_id: int) -> list[int]:
        statement = sa.select(streams.c.environment_id).where(
            streams.c.environment_id.in_(self.environment_ids),
            streams.c.series_id == series_id,
            streams.c.last_rl_step > self.rl_step,
        )
        return [environment_id for (environment_id,) in read_rows(self.connection, statement)]

    def sibling_series_id(self, row: sa.Row[Any]) -> int:
        identity = SeriesIdentity.from_row(row.metric, row.scale, row.labels)
        in_sibling = self.sibling.ids.series_ids(self.connection, [identity], bool(row.episodic)).item()
        self.connection.execute(sa.update(series).where(series.c.id == in_sibling).values(has_huge=row.has_huge))
        return in_sibling

    def sibling_environment_ids(self, ids: list[int]) -> list[int]:
        names = [self.environment_names[i] for i in ids]
        return self.sibling.ids.environment_ids(self.connection, names, create=True).tolist()

    def sibling_environment_column(self, environment_id: sa.ColumnElement[int], ids: list[int]) -> sa.ScalarSelect[int]:
        """As SQL, for a column of environment ids. `ids` must list all those that the column holds."""
        self.sibling_environment_ids(ids)
        old, new = environments.alias(), environments.alias()
        # As a join, Postgres would scan the sibling's environments for each row: its statistics say there are none.
        name = sa.select(old.c.name).where(old.c.id == environment_id).correlate_except(old).scalar_subquery()
        return sa.select(new.c.id).where(new.c.run_id == self.sibling.run_id, new.c.name == name).scalar_subquery()
