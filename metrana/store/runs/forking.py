"""A *fork* is a new run that begins as a copy of another, its *parent*, rewound to an RL step.

It shares no row with its parent, so nothing that happens to one reaches the other.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import sqlalchemy as sa

from metrana.model.attributes import encode_attribute
from metrana.model.errors import MetranaValidationError
from metrana.model.limits import MAX_POSITION
from metrana.model.series import SeriesIdentity, is_system
from metrana.store import tables
from metrana.store.databases.bulk import read_rows
from metrana.store.names import NamedPoints
from metrana.store.points import SERIES_SHIFT, Points, concatenate, grouped
from metrana.store.records.batch import KINDS, Batch
from metrana.store.records.episode_points import EpisodePoints
from metrana.store.records.events import FORK, PROVENANCE, Event, add_events
from metrana.store.records.parts import RUN_PARTS
from metrana.store.records.run_points import RunColumns, RunPoints
from metrana.store.records.step_points import StepPoints
from metrana.store.records.within_episodes import WithinEpisodes
from metrana.store.runs.deleting import delete_at_once
from metrana.store.runs.enrolment import store_time
from metrana.store.runs.importing import RunImport
from metrana.store.runs.rewinding import move_to_sibling
from metrana.store.runs.rows import RunRow, latest_rl_step
from metrana.store.runs.siblings import create_named_after, lock_named
from metrana.store.runs.stored_points import all_points

PARENT_PATH, RL_STEP_PATH = "sys/fork/parent", "sys/fork/rl_step"

_NOT_INHERITED = ("imports", "run_owners")
_POINTS_PER_WRITE = 250_000  # more would make fewer statements, and take more memory


def fork(connection: sa.Connection, run: RunRow, parent_name: str, rl_step: int | None) -> None:
    """Fill a new run from another of its project, whose writers wait meanwhile. With no RL step, it takes all."""
    parent = lock_named(connection, parent_name, run.project, run.workspace)
    cut = MAX_POSITION if rl_step is None else rl_step
    _copy_parts(connection, parent.id, run.id, cut)
    _forget_the_parents_jobs(connection, run.id)
    writer = RunImport(connection, run)
    for batch in _points_up_to(connection, parent.id, cut):
        writer.write(batch)
    writer.finish()
    # What is left of later RL steps is taken out by a rewind's own code, so the two cannot come to differ.
    leftovers = create_named_after(connection, run, "leftovers")
    move_to_sibling(connection, run.id, leftovers.id, cut)
    delete_at_once(connection, leftovers)

    if rl_step is None:
        rl_step = latest_rl_step(connection, run.id)
    about: dict[str, str | int] = {PARENT_PATH: parent.name}
    if rl_step is not None:
        about[RL_STEP_PATH] = rl_step
    RunImport(connection, run).write_run_attributes({path: encode_attribute(value) for path, value in about.items()})
    where = "" if rl_step is None else " at its start" if rl_step < 0 else f" after RL step {rl_step}"
    text, now = f"The run was forked from {parent.name!r}{where}.", store_time(connection, run.id)
    add_events(
        connection, run.id, [Event(-1 if rl_step is None else rl_step, FORK, parent.name, text=text, logged_at=now)]
    )


def check_is_fork(connection: sa.Connection, run: RunRow, parent_name: str, rl_step: int | None) -> None:
    """A job that starts again resumes its fork. Another run of that name has a history that it did not ask for."""
    c = tables.run_attributes.c
    stored = sa.select(c.path, c.text_value, c.int_value).where(
        c.run_id == run.id, c.path.in_([PARENT_PATH, RL_STEP_PATH])
    )
    about = {path: text if path == PARENT_PATH else number for path, text, number in connection.execute(stored)}
    if about.get(PARENT_PATH) != parent_name or rl_step not in (None, about.get(RL_STEP_PATH)):
        where = "" if rl_step is None else f" at RL step {rl_step}"
        raise MetranaValidationError(
            f"the run {run.name!r} already exists, and is no fork of {parent_name!r}{where}. Choose another run_name."
        )


def _copy_parts(connection: sa.Connection, parent_id: int, run_id: int, rl_step: int) -> None:
    def begins_in_time(row: dict[str, Any]) -> bool:
        return bool(row.get("first_rl_step", row["rl_step"]) <= rl_step)

    # Traces and videos are large, so those that a rewind would move whole are not copied first.
    large = {part.name for kind in KINDS if issubclass(kind, WithinEpisodes) for part in kind.parts}
    for part in (*RUN_PARTS, *(part for kind in KINDS for part in kind.parts)):
        for rows in () if part.name in _NOT_INHERITED else part.read(connection, parent_id):
            if wanted := list(filter(begins_in_time, rows)) if part.name in large else rows:
                part.restore(connection, run_id, wanted)


def _forget_the_parents_jobs(connection: sa.Connection, run_id: int) -> None:
    """Its tags, notes, owner and provenance would all be untrue of the fork."""
    for table in (tables.run_attributes, tables.run_attribute_versions):
        connection.execute(
            sa.delete(table).where(table.c.run_id == run_id, sa.func.substr(table.c.path, 1, 4) == "sys/")
        )
    connection.execute(sa.delete(tables.events).filter_by(run_id=run_id, kind=PROVENANCE))


def _points_up_to(connection: sa.Connection, run_id: int, rl_step: int) -> Iterator[Batch]:
    """But for system metrics, which count the seconds of the parent's jobs."""
    stored = sa.select(*tables.series.c["id", "metric", "scale", "labels"]).filter_by(run_id=run_id)
    series = {key: SeriesIdentity.from_row(*identity) for key, *identity in sorted(read_rows(connection, stored))}
    named = sa.select(*tables.environments.c["id", "name"]).filter_by(run_id=run_id)
    environments = dict(sorted(read_rows(connection, named)))
    series_ids, environment_ids = np.array(list(series), np.int64), np.array(list(environments), np.int64)
    identities, names = list(series.values()), list(environments.values())
    system = [key for key, identity in series.items() if is_system(identity.metric)]
    kept = (
        part.take((part.rl_step <= rl_step) & ~np.isin(part.series_id, system))
        for part in all_points(connection, run_id)
    )
    for points in map(grouped, _in_chunks(kept)):
        is_run_level, is_result = points.environment_id == 0, points.env_step == tables.NONE
        index = series_ids.searchsorted(points.series_id)
        coded = points._replace(
            stream=index << SERIES_SHIFT | environment_ids.searchsorted(points.environment_id),
            env_step=np.maximum(points.env_step, 0),
        )
        _, _, step, at_rl_step, timestamp, value = points.take(is_run_level)
        yield Batch(
            StepPoints(NamedPoints(identities, names, coded.take(~is_run_level & ~is_result))),
            EpisodePoints.of_points(NamedPoints(identities, names, coded.take(is_result))),
            RunPoints(identities, RunColumns(index[is_run_level], step, at_rl_step, timestamp, 0 * step, value)),
        )


def _in_chunks(parts: Iterable[Points]) -> Iterator[Points]:
    waiting, count = [], 0
    for part in parts:
        waiting.append(part)
        if (count := count + len(part.value)) >= _POINTS_PER_WRITE:
            yield concatenate(waiting)
            waiting, count = [], 0
    if count:
        yield concatenate(waiting)
