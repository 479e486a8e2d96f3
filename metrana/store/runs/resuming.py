"""What a writer asks of the store in order to carry on a run. Arguments and answers are plain JSON values."""

from collections import defaultdict
from operator import itemgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.series import SeriesIdentity
from metrana.store.databases.bulk import in_groups, read_rows
from metrana.store.databases.engine import database_of
from metrana.store.databases.expressions import among_ids
from metrana.store.episodes.result_rows import is_for_evaluation
from metrana.store.ids import RunIds, series_digests
from metrana.store.names import identity_from_json, identity_to_json
from metrana.store.points import join_values
from metrana.store.runs.claims import claimed_environments, write_claims
from metrana.store.runs.delivery import lock_run
from metrana.store.runs.enrolment import enrol, store_time, update_writer
from metrana.store.runs.rows import RunRow, latest_rl_step
from metrana.store.tables import CRASHED_AFTER_MILLIS, environments, run_points, streams, writers
from metrana.store.tables import series as series_table

# `read_for_outage` leaves out a larger run. More would spare it the wait in an outage, and slow down every resume.
_MOST_STREAMS_READ_AHEAD = 200_000


def describe_run(connection: sa.Connection, run: str) -> dict[str, Any]:
    row = lock_run(connection, run, lock=False)
    return {
        "name": row.name,
        "rewinds": row.rewinds,
        "store_time": store_time(connection, row.id),
        "latest_rl_step": latest_rl_step(connection, row.id),
        "series": dict.fromkeys(series_digests(connection, row.id))
        | _last_points(connection, series_table.c.run_id == row.id),
    }


def read_positions(connection: sa.Connection, run: str, writer: str, series: Any) -> dict[str, Any]:
    """Where each stream of a series stands, and whether anybody else may still be writing."""
    row, identity = lock_run(connection, run, lock=False), identity_from_json(series)
    others = _others(connection, row, writer)
    contested = claimed_environments(connection, row.id, identity.digest, others.alive)
    positions = _positions(connection, row.id, identity)
    return {**positions, "rivals": others.unclosed, "contested": contested, "version": others.version}


def take_streams(
    connection: sa.Connection, run: str, writer: str, series: Any, names: list[str], version: int, at: int | None = None
) -> dict[str, Any]:
    """Claim a series in these environments, so that nobody else can add to it.

    The answer says where it stands, unless nothing has changed since `read_positions` gave this `version`.
    `at` is when an offline job made the claim.
    """
    row, identity = lock_run(connection, run), identity_from_json(series)
    enrolled = enrol(connection, row.id, writer)
    claimed_at = enrolled.store_time if at is None else min(at, enrolled.store_time)
    write_claims(connection, row.id, enrolled.id, {identity: names}, claimed_at)
    update_writer(connection, enrolled, claimed_at)
    others = _others(connection, row, writer)
    positions = {} if others.version == version else _positions(connection, row.id, identity, names)
    return {**positions, "rivals": bool(others.alive)}


class _Others(NamedTuple):
    unclosed: bool  # whether any other writer has not closed
    alive: list[int]  # those of them that have been heard from lately
    version: int  # rises with each batch that any of them stores, and with a rewind


def _others(connection: sa.Connection, run: RunRow, writer: str) -> _Others:
    since = store_time(connection, run.id) - CRASHED_AFTER_MILLIS * 1000
    columns = sa.select(writers.c.id, writers.c.closed, writers.c.latest_time, writers.c.sequence)
    rows = read_rows(connection, columns.where(writers.c.run_id == run.id, writers.c.uid != writer))
    alive = [writer_id for writer_id, closed, latest_time, _ in rows if not closed and latest_time > since]
    return _Others(not all(row[1] for row in rows), alive, run.generation + sum(row[3] for row in rows))


def has_live_rivals(connection: sa.Connection, run: RunRow, writer: str) -> bool:
    return bool(_others(connection, run, writer).alive)


def read_environments(connection: sa.Connection, run: str) -> dict[str, list[int]]:
    """Each environment's latest RL step and episode; -1 where it has none."""
    latest = (
        sa.func.coalesce(column, -1).label(column.name)
        for column in (environments.c.latest_rl_step, environments.c.latest_episode)
    )
    statement = sa.select(environments.c.name, *latest).where(
        environments.c.run_id == lock_run(connection, run, lock=False).id
    )
    return _by_name(read_rows(connection, statement))


def read_cut_off_episodes(connection: sa.Connection, run: str) -> list[dict[str, list[int]]]:
    """For training and for evaluation, the environments whose latest episodes have steps and no result.

    Each has its latest episode with a result, or -1, and its latest with a step.
    """
    c, run_id = series_table.c, lock_run(connection, run, lock=False).id
    ids: tuple[list[int], list[int]] = [], []
    of_episodes = sa.select(c.id, c.metric, c.scale, c.labels).where(c.run_id == run_id, c.scale != "ML_STEP")
    for series_id, *identity in read_rows(connection, of_episodes):
        ids[is_for_evaluation(SeriesIdentity.from_row(*identity))].append(series_id)
    result, step = (
        sa.func.max(sa.case((c.scale == scale, streams.c.last_episode), else_=-1))
        for scale in ("EPISODE", "ENVIRONMENT_STEP")
    )
    joined = environments.join(streams, streams.c.environment_id == environments.c.id)
    statement = (
        sa.select(environments.c.name, result.label("result"), step.label("step"))
        .select_from(joined.join(series_table, c.id == streams.c.series_id))
        .where(environments.c.run_id == run_id)
        .group_by(environments.c.name)
        .having(step > result)
    )
    return [_by_name(read_rows(connection, statement.where(among_ids(c.id, some)))) if some else {} for some in ids]


def read_last_points(connection: sa.Connection, run: str, series: list[Any]) -> list[list[Any] | None]:
    """The highest step of each run-level series, and its value."""
    digests = [identity_from_json(one).digest for one in series]
    of_run, points = series_table.c.run_id == lock_run(connection, run, lock=False).id, {}
    for group in in_groups(digests):
        points.update(_last_points(connection, of_run & series_table.c.digest.in_(group)))
    return [points.get(digest) for digest in digests]


def read_result_series(connection: sa.Connection, run: str, prefix: str) -> list[list[Any]]:
    """The run's series of episode results whose names begin with this."""
    c = series_table.c
    statement = sa.select(c.metric, c.scale, c.labels).where(
        c.run_id == lock_run(connection, run, lock=False).id, c.scale == "EPISODE"
    )
    rows = read_rows(connection, statement)
    return [identity_to_json(SeriesIdentity.from_row(*row)) for row in rows if row[0].startswith(prefix)]


def read_for_outage(connection: sa.Connection, run: str) -> dict[str, Any]:
    """What a resumed writer's first calls will ask: by question, and each RL series' positions by its digest."""
    c, run_id = series_table.c, lock_run(connection, run, lock=False).id
    ends = streams.c.last_episode, streams.c.last_env_step, streams.c.last_rl_step
    statement = (
        sa.select(streams.c.series_id, environments.c.name, *ends)
        .join_from(environments, streams, streams.c.environment_id == environments.c.id)
        .where(environments.c.run_id == run_id)
    )
    if len(rows := read_rows(connection, statement.limit(_MOST_STREAMS_READ_AHEAD + 1))) > _MOST_STREAMS_READ_AHEAD:
        return {}
    positions: dict[int, dict[str, list[int]]] = defaultdict(dict)
    for series_id, name, *position in rows:
        positions[series_id][name] = position
    answers: dict[str, Any] = {
        "read_environments": read_environments(connection, run),
        "read_cut_off_episodes": read_cut_off_episodes(connection, run),
        "read_result_series": read_result_series(connection, run, ""),
    }
    of_rl = sa.select(c.id, c.digest, c.episodic).where(c.run_id == run_id, c.scale != "ML_STEP")
    for series_id, digest, episodic in read_rows(connection, of_rl):
        answers[digest] = {"episodic": bool(episodic), "positions": positions[series_id]}
    return answers


def _last_points(connection: sa.Connection, which_series: sa.ColumnElement[bool]) -> dict[str, list[Any]]:
    def last(column: sa.ColumnElement[Any]) -> sa.ScalarSelect[Any]:
        of_series = sa.select(column).where(run_points.c.series_id == series_table.c.id)
        return of_series.order_by(run_points.c.step.desc()).limit(1).scalar_subquery()

    columns = map(last, (run_points.c.step, run_points.c.value, run_points.c.bits))
    statement = sa.select(series_table.c.digest, *columns).where(which_series, series_table.c.scale == "ML_STEP")
    return {
        digest: [step, join_values([value], [bits]).item()]
        for digest, step, value, bits in connection.execute(statement)
    }


def _positions(
    connection: sa.Connection, run_id: int, identity: SeriesIdentity, names: list[str] | None = None
) -> dict[str, Any]:
    ids = RunIds(run_id)
    ids.series_ids(connection, [identity])
    if (stored := ids.series.get(identity)) is None:
        return {"episodic": None, "positions": {}}
    statement = (
        sa.select(environments.c.name, streams.c.last_episode, streams.c.last_env_step, streams.c.last_rl_step)
        .join_from(environments, streams, streams.c.environment_id == environments.c.id)
        .where(environments.c.run_id == run_id, streams.c.series_id == stored.id)
    )
    if names is not None:
        statement = statement.where(environments.c.name.in_(database_of(connection).dialect.texts(names)))
    return {"episodic": stored.episodic, "positions": _by_name(read_rows(connection, statement))}


def _by_name(rows: list[tuple[Any, ...]]) -> dict[str, Any]:
    return dict(zip(map(itemgetter(0), rows), map(itemgetter(slice(1, None)), rows), strict=True))
