"""Moving what a run logged after an RL step to a sibling run. Each kind of record moves its own."""

from typing import Any

import sqlalchemy as sa

from metrana.model.series import Scale, SeriesIdentity
from metrana.store.databases.bulk import read_rows
from metrana.store.episodes.ledger_rewinding import rewind_episodes
from metrana.store.records.applying import RunWriter
from metrana.store.records.batch import KINDS
from metrana.store.records.run_ids import ids_in_run, refresh_environments
from metrana.store.runs.rows import RunRow, create_sibling, latest_rl_step, select_run, update_run
from metrana.store.tables import environments, rewinds, runs, series, streams


def rewind(connection: sa.Connection, run: RunRow, rl_step: int) -> RunRow:
    """Rewind a locked run, and return its new row. No sibling is made if nothing has to move."""
    number = run.rewinds + 1
    connection.execute(sa.insert(rewinds).values(run_id=run.id, number=number, rl_step=rl_step))
    update_run(connection, run.id, rewinds=number, generation=run.generation + 1)
    if (latest_rl_step(connection, run.id) or 0) > rl_step or any(
        kind.has_gone_further(connection, run.id, rl_step) for kind in KINDS
    ):
        Move(connection, run.id, rewound_sibling(connection, run, number).id, rl_step).run()
    return run._replace(rewinds=number, generation=run.generation + 1)


def rewound_sibling(connection: sa.Connection, run: RunRow, number: int) -> RunRow:
    """The run that holds what this rewind moved, made if need be."""
    this_rewind = (rewinds.c.run_id == run.id) & (rewinds.c.number == number)
    sibling = select_run(connection, runs.c.id == sa.select(rewinds.c.sibling_id).where(this_rewind).scalar_subquery())
    if sibling is None:
        sibling = create_sibling(connection, run, "rewound")
        connection.execute(sa.update(rewinds).where(this_rewind).values(sibling_id=sibling.id))
    return sibling


class Move:
    """One rewind. A twin is the sibling's series or environment of the same name."""

    def __init__(self, connection: sa.Connection, run_id: int, sibling_id: int, rl_step: int) -> None:
        self.connection = connection
        self.run_id = run_id
        self.rl_step = rl_step
        self.sibling = RunWriter(sibling_id)
        self.environment_ids = ids_in_run(environments, run_id)
        named = self.environment_ids.add_columns(environments.c.name)
        self.environment_names: dict[int, str] = dict(read_rows(connection, named))

    def run(self) -> None:
        for kind in KINDS:
            kind.rewind(self)
        rewind_episodes(self.connection, self.run_id, self.rl_step)
        self.sibling.finish(self.connection)
        for run_id in (self.run_id, self.sibling.run_id):
            refresh_environments(self.connection, f"run_id = {run_id:d}")
        used = [streams.c.environment_id, *(column for kind in KINDS for column in kind.uses)]
        for table, name in ((series, "series_id"), (environments, "environment_id")):
            unused = (~sa.exists().where(column == table.c.id) for column in used if column.name == name)
            self.connection.execute(sa.delete(table).where(table.c.run_id == self.run_id, *unused))

    def series(self, scale: Scale) -> list[sa.Row[Any]]:
        return list(self.connection.execute(sa.select(series).filter_by(run_id=self.run_id, scale=scale.value)))

    def environments_gone_further(self, series_id: int) -> list[int]:
        statement = sa.select(streams.c.environment_id).where(
            streams.c.environment_id.in_(self.environment_ids),
            streams.c.series_id == series_id,
            streams.c.last_rl_step > self.rl_step,
        )
        return [environment_id for (environment_id,) in read_rows(self.connection, statement)]

    def twin_series(self, row: sa.Row[Any]) -> int:
        identity = SeriesIdentity.from_row(row.metric, row.scale, row.labels)
        twin = self.sibling.ids.series_ids(self.connection, [identity], bool(row.episodic)).item()
        self.connection.execute(sa.update(series).where(series.c.id == twin).values(has_huge=row.has_huge))
        return twin

    def twin_environment_ids(self, ids: list[int]) -> list[int]:
        names = [self.environment_names[i] for i in ids]
        return self.sibling.ids.environment_ids(self.connection, names, create=True).tolist()

    def twin_environment(self, environment_id: sa.ColumnElement[int], ids: list[int]) -> sa.ScalarSelect[int]:
        """SQL for the twin of the environment in a column, which holds only these ids."""
        self.twin_environment_ids(ids)
        old, new = environments.alias(), environments.alias()
        same_name = (old.c.id == environment_id, new.c.run_id == self.sibling.run_id, new.c.name == old.c.name)
        return sa.select(new.c.id).where(*same_name).scalar_subquery()
