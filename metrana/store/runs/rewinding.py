"""Moving what a run logged after an RL step to a sibling run. Each kind of record moves its own."""

from typing import NamedTuple

import sqlalchemy as sa

from metrana.store.episodes.episode_rewinding import rewind_episodes
from metrana.store.ids import refresh_environments
from metrana.store.records.batch import KINDS, finish_writing
from metrana.store.records.contexts import RewindContext
from metrana.store.records.environment_attributes import share_attributes
from metrana.store.records.events import REWIND, Event, add_events
from metrana.store.runs.enrolment import store_time
from metrana.store.runs.rows import RunRow, latest_rl_step, select_run, update_run
from metrana.store.runs.siblings import create_sibling
from metrana.store.tables import environments, rewinds, run_points, runs, series, streams


def rewind(connection: sa.Connection, run: RunRow, rl_step: int, at: int | None = None) -> RunRow:
    """Rewind a locked run, and return its new row. No sibling is made if nothing has to move."""
    number = run.rewinds + 1
    connection.execute(sa.insert(rewinds).values(run_id=run.id, number=number, rl_step=rl_step))
    update_run(connection, run.id, rewinds=number, generation=run.generation + 1)
    latest = latest_rl_step(connection, run.id)
    if (latest is not None and latest > rl_step) or any(
        kind.has_data_after(connection, run.id, rl_step) for kind in KINDS
    ):
        move_to_sibling(connection, run.id, rewound_sibling(connection, run, number).id, rl_step)
        event = Event(rl_step, REWIND, before=latest, after=rl_step, logged_at=at or store_time(connection, run.id))
        add_events(connection, run.id, [event])
    return run._replace(rewinds=number, generation=run.generation + 1)


def latest_rewind(connection: sa.Connection, run: RunRow) -> int | None:
    """The RL step to which the run was last rewound."""
    return connection.scalar(sa.select(rewinds.c.rl_step).filter_by(run_id=run.id, number=run.rewinds))


class LaterData(NamedTuple):
    environments: frozenset[str]
    run_series: frozenset[str]  # their digests


def find_later_data(connection: sa.Connection, run_id: int, rl_step: int) -> LaterData | None:
    """Where the run has points after this RL step. None if a rewind to it would move nothing at all."""
    later = environments.c.run_id == run_id, environments.c.latest_rl_step > rl_step
    names = frozenset(connection.scalars(sa.select(environments.c.name).where(*later)))
    if not names and not any(kind.has_data_after(connection, run_id, rl_step) for kind in KINDS):
        return None
    has_later_point = sa.exists().where(run_points.c.series_id == series.c.id, run_points.c.rl_step > rl_step)
    digests = connection.scalars(sa.select(series.c.digest).where(series.c.run_id == run_id, has_later_point))
    return LaterData(names, frozenset(digests))


def rewound_sibling(connection: sa.Connection, run: RunRow, number: int) -> RunRow:
    """The run that holds what this rewind moved, made if need be."""
    this_rewind = (rewinds.c.run_id == run.id) & (rewinds.c.number == number)
    sibling = select_run(connection, runs.c.id == sa.select(rewinds.c.sibling_id).where(this_rewind).scalar_subquery())
    if sibling is None:
        sibling = create_sibling(connection, run, "rewound")
        connection.execute(sa.update(rewinds).where(this_rewind).values(sibling_id=sibling.id))
    return sibling


def move_to_sibling(connection: sa.Connection, from_id: int, sibling_id: int, rl_step: int) -> None:
    context = RewindContext(connection, from_id, sibling_id, rl_step)
    for kind in KINDS:
        kind.rewind(context)
    rewind_episodes(connection, context.run_id, context.rl_step)
    finish_writing(connection, context.sibling)
    share_attributes(context)
    for run_id in (context.run_id, context.sibling.run_id):
        refresh_environments(connection, f"run_id = {run_id:d}")
    used = [streams.c.environment_id, *(column for kind in KINDS for column in kind.id_columns)]
    for table, name in ((series, "series_id"), (environments, "environment_id")):
        unused = (~sa.exists().where(column == table.c.id) for column in used if column.name == name)
        connection.execute(sa.delete(table).where(table.c.run_id == context.run_id, *unused))
