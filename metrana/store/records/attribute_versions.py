"""Writing attributes, tags and descriptions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute, decode_attribute, encode_attribute
from metrana.model.series import Scale
from metrana.store import tables
from metrana.store.databases.bulk import (
    among,
    as_columns,
    in_groups,
    insert_rows,
    read_rows,
    replacing,
    replacing_older,
)
from metrana.store.records.batch import EnvironmentAttribute, RunAttribute, TagChange
from metrana.store.tables import FOREVER, TAGS_PATH, run_attributes, series, streams, tag_changes
from metrana.store.tables import environment_attributes as versions

_VALUE_COLUMNS = StoredAttribute._fields


def current_episodes(connection: sa.Connection, environment_ids: Iterable[int]) -> dict[int, int]:
    """Each environment's latest episode, or the next one if that has an EPISODE point."""
    current = streams.c.last_episode + sa.case((series.c.scale == Scale.EPISODE.value, 1), else_=0)
    statement = (
        sa.select(streams.c.environment_id, sa.func.max(current).label("episode"))
        .join_from(streams, series, series.c.id == streams.c.series_id)
        .where(among(streams.c.environment_id, environment_ids))
        .group_by(streams.c.environment_id)
    )
    return dict(read_rows(connection, statement))


def write_environment_attributes(
    connection: sa.Connection, attributes: Sequence[EnvironmentAttribute], environment_ids: Mapping[str, int]
) -> None:
    """Add versions, in any order. Call it before writing the same batch's points, which may be later ones."""
    unsure = {environment_ids[attribute.environment] for attribute in attributes if attribute.or_current}
    current = current_episodes(connection, unsure) if unsure else {}
    rows = []
    for environment, path, episode, rl_step, value, logged_at, or_current in attributes:
        environment_id = environment_ids[environment]
        episode = max(episode, current.get(environment_id, 0)) if or_current else episode
        rows.append((environment_id, path, episode, FOREVER, rl_step, *value, logged_at))
    if not rows:
        return
    names = ["environment_id", "path", "episode", "until_episode", "rl_step", *_VALUE_COLUMNS, "logged_at"]
    columns = as_columns(names, rows)
    insert_rows(connection, versions, columns)
    # Environments far apart in their episodes are mended apart, so that none has its history read again.
    earliest: dict[int, int] = {}
    for environment_id, episode in zip(columns["environment_id"], columns["episode"], strict=True):
        earliest[environment_id] = min(episode, earliest.get(environment_id, FOREVER))
    bands = defaultdict(list)
    for environment_id, episode in earliest.items():
        bands[episode // 64].append(environment_id)
    for ids in bands.values():
        since = min(earliest[environment_id] for environment_id in ids)
        for paths in in_groups(list(set(columns["path"]))):
            affected = among(versions.c.environment_id, ids), versions.c.path.in_(paths)
            mend_intervals(connection, *affected, versions.c.until_episode > since)


def mend_intervals(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    """Make each of these versions hold until the next of them. Within an episode, the one logged last holds."""
    following = sa.func.lead(versions.c.episode).over(
        partition_by=[versions.c.environment_id, versions.c.path],
        order_by=[versions.c.episode, versions.c.logged_at, versions.c.id],
    )
    due = sa.func.coalesce(following, FOREVER).label("due")
    chain = sa.select(versions.c.id, versions.c.until_episode, due).where(*conditions).subquery()
    wrong = read_rows(connection, sa.select(chain.c.id, chain.c.due).where(chain.c.due != chain.c.until_episode))
    for group in in_groups(wrong, 250):
        cases = " ".join(f"WHEN {version_id} THEN {until}" for version_id, until in group)
        ids = ",".join(str(version_id) for version_id, _ in group)
        connection.exec_driver_sql(
            f"UPDATE {versions.name} SET until_episode = CASE id {cases} END WHERE id IN ({ids})"
        )


def write_run_attributes(connection: sa.Connection, run_id: int, attributes: Sequence[RunAttribute]) -> None:
    current: dict[str, tuple[Any, ...]] = {}
    history: dict[tuple[str, int], tuple[Any, ...]] = {}
    for path, logged_rl_step, value, logged_at in sorted(attributes, key=lambda attribute: attribute.logged_at):
        rl_step = -1 if logged_rl_step is None else logged_rl_step
        current[path] = (run_id, path, *value, logged_at)
        history[path, rl_step] = (run_id, path, rl_step, *value, logged_at)
    for table, rows in ((run_attributes, current.values()), (tables.run_attribute_versions, history.values())):
        insert_rows(connection, table, as_columns(table.c.keys(), rows), replacing_older(table))


def write_tags(connection: sa.Connection, run_id: int, changes: Sequence[TagChange]) -> None:
    if not changes:
        return
    rows = {tag: (run_id, tag, int(present), logged_at) for tag, present, logged_at in changes}
    insert_rows(connection, tag_changes, as_columns(tag_changes.c.keys(), rows.values()), replacing_older(tag_changes))
    # An imported run has tags that no change stands for.
    stored = connection.scalar(
        sa.select(run_attributes.c.text_value).where(
            run_attributes.c.run_id == run_id, run_attributes.c.path == TAGS_PATH
        )
    )
    tags: Any = decode_attribute("string_set", None, stored) or set()
    latest = sa.select(tag_changes.c.tag, tag_changes.c.present).where(tag_changes.c.run_id == run_id)
    for tag, present in read_rows(connection, latest):
        (tags.add if present else tags.discard)(tag)
    row = (run_id, TAGS_PATH, *encode_attribute(tags), changes[-1].logged_at)
    insert_rows(connection, run_attributes, as_columns(run_attributes.c.keys(), [row]), replacing(*_VALUE_COLUMNS))


def write_descriptions(connection: sa.Connection, run_id: int, descriptions: Mapping[str, str]) -> None:
    rows = as_columns(tables.descriptions.c.keys(), [(run_id, *item) for item in descriptions.items()])
    insert_rows(connection, tables.descriptions, rows, replacing("description"))
    for metric, description in descriptions.items():
        described = sa.update(series).where(series.c.run_id == run_id, series.c.metric == metric)
        connection.execute(described.values(description=description))
