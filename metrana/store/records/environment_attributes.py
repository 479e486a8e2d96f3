"""Attributes of environments: each version holds for a range of episodes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute
from metrana.model.series import Scale
from metrana.store.databases.bulk import among, as_columns, in_groups, insert_rows, read_rows
from metrana.store.records.kind import Records, Rows
from metrana.store.records.run_ids import ids_in_run
from metrana.store.tables import FOREVER, environments, series, streams
from metrana.store.tables import environment_attributes as versions

if TYPE_CHECKING:
    from metrana.store.records.applying import RunWriter
    from metrana.store.runs.rewinding import Move

_VALUE_COLUMNS = StoredAttribute._fields


class EnvironmentAttribute(NamedTuple):
    """With `or_current`, the episode is raised to the environment's current one in the store."""

    environment: str
    path: str
    episode: int
    rl_step: int | None
    value: StoredAttribute
    logged_at: int
    or_current: bool = False


class EnvironmentAttributes(Rows[EnvironmentAttribute]):
    """They may come in any order."""

    name = "environment_attributes"
    uses = (versions.c.environment_id,)

    @staticmethod
    def row(*fields: Any) -> EnvironmentAttribute:
        return EnvironmentAttribute(*fields)._replace(value=StoredAttribute(*fields[4]))

    def replayed(self) -> Records:
        """The store may have moved on to later episodes, so its current one is used only where the writer knew none."""
        return EnvironmentAttributes(a._replace(or_current=a.or_current and not a.episode) for a in self.rows)

    def write(self, connection: sa.Connection, writer: "RunWriter") -> None:
        attributes, named = self.rows, [attribute.environment for attribute in self.rows]
        environment_ids = dict(
            zip(named, writer.ids.environment_ids(connection, named, create=True).tolist(), strict=True)
        )
        unsure = {environment_ids[attribute.environment] for attribute in attributes if attribute.or_current}
        current = current_episodes(connection, unsure) if unsure else {}
        rows = []
        for environment, path, episode, rl_step, value, logged_at, or_current in attributes:
            environment_id = environment_ids[environment]
            episode = max(episode, current.get(environment_id, 0)) if or_current else episode
            rows.append((environment_id, path, episode, FOREVER, rl_step, *value, logged_at))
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

    @classmethod
    def has_gone_further(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        return bool(connection.scalar(sa.select(sa.exists().where(_later(run_id, rl_step)))))

    @classmethod
    def rewind(cls, move: "Move") -> None:
        connection, later = move.connection, _later(move.run_id, move.rl_step)
        ids = list(connection.scalars(sa.select(versions.c.environment_id).where(later).distinct()))
        twin = move.twin_environment(versions.c.environment_id, ids)
        connection.execute(sa.update(versions).where(later).values(environment_id=twin))
        mend_intervals(connection, among(versions.c.environment_id, ids + move.twin_environment_ids(ids)))


def _later(run_id: int, rl_step: int) -> sa.ColumnElement[bool]:
    return versions.c.environment_id.in_(ids_in_run(environments, run_id)) & (versions.c.rl_step > rl_step)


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
