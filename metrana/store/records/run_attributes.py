"""What describes a run as a whole: its attributes, its tags and its metrics' descriptions."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.model.attributes import StoredAttribute, decode_attribute, encode_attribute
from metrana.store import tables
from metrana.store.databases.bulk import as_columns, in_groups, insert_rows, read_rows, replacing, replacing_older
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.events import CONFIG, Event, add_events
from metrana.store.records.kind import Rows
from metrana.store.tables import TAGS_PATH, run_attributes, series, tag_changes
from metrana.store.tables import run_attribute_versions as versions

_VALUE_COLUMNS = StoredAttribute._fields


class RunAttribute(NamedTuple):
    path: str
    rl_step: int | None
    value: StoredAttribute
    logged_at: int


class TagChange(NamedTuple):
    tag: str
    present: bool
    logged_at: int


class Description(NamedTuple):
    metric: str
    description: str


class RunAttributes(Rows[RunAttribute]):
    name = "run_attributes"

    @staticmethod
    def row(*fields: Any) -> RunAttribute:
        return RunAttribute(*fields)._replace(value=StoredAttribute(*fields[2]))

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        run_id, attributes = context.run_id, sorted(self.rows, key=lambda attribute: attribute.logged_at)
        add_events(connection, run_id, list(_config_changes(connection, run_id, attributes)))
        current: dict[str, tuple[Any, ...]] = {}
        history: dict[tuple[str, int], tuple[Any, ...]] = {}
        for path, logged_rl_step, value, logged_at in attributes:
            rl_step = -1 if logged_rl_step is None else logged_rl_step
            current[path] = (run_id, path, *value, logged_at)
            history[path, rl_step] = (run_id, path, rl_step, *value, logged_at)
        for table, rows in ((run_attributes, current.values()), (versions, history.values())):
            insert_rows(connection, table, as_columns(table.c.keys(), rows), replacing_older(table))

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        later = sa.exists().where(versions.c.run_id == run_id, versions.c.rl_step > rl_step)
        return bool(connection.scalar(sa.select(later)))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        """Bring back the earlier values. The sibling was made with a copy of the later ones."""
        connection, current = context.connection, run_attributes
        of_run, later = versions.c.run_id == context.run_id, versions.c.rl_step > context.rl_step
        for path in set(connection.scalars(sa.select(versions.c.path).where(of_run, later))):
            connection.execute(sa.delete(versions).where(of_run, later, versions.c.path == path))
            connection.execute(sa.delete(current).where(current.c.run_id == context.run_id, current.c.path == path))
            names = ["run_id", "path", *_VALUE_COLUMNS, "logged_at"]
            last = sa.select(*(versions.c[name] for name in names)).where(of_run, versions.c.path == path)
            last = last.order_by(versions.c.logged_at.desc(), versions.c.rl_step.desc()).limit(1)
            connection.execute(sa.insert(current).from_select(names, last))


def _config_changes(connection: sa.Connection, run_id: int, attributes: list[RunAttribute]) -> Iterator[Event]:
    """A value that replaces another, once training has begun. A new key is no change."""
    config = [attribute for attribute in attributes if attribute.path.startswith("config/")]
    c, latest = run_attributes.c, dict[str, tuple[int, StoredAttribute]]()
    for paths in in_groups(list({attribute.path for attribute in config if attribute.rl_step is not None})):
        stored = sa.select(c.path, c.logged_at, *c[_VALUE_COLUMNS]).where(c.run_id == run_id, c.path.in_(paths))
        latest |= {path: (at, StoredAttribute(*value)) for path, at, *value in connection.execute(stored)}
    for path, rl_step, value, logged_at in config:
        earlier_at, earlier = latest.get(path, (0, value))
        if logged_at >= earlier_at:
            latest[path] = logged_at, value
            before, after = _plain(earlier), _plain(value)
            if rl_step is not None and rl_step >= 0 and value != earlier and before != after:
                yield Event(rl_step, CONFIG, path, before, after, logged_at=logged_at)


def _plain(stored: StoredAttribute) -> object:
    value = decode_attribute(stored.kind, stored.int_value, stored.text_value)
    return sorted(value) if isinstance(value, set) else value.isoformat() if isinstance(value, datetime) else value


class Tags(Rows[TagChange]):
    name = "tags"
    row = staticmethod(TagChange)

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        run_id, changes = context.run_id, self.rows
        rows = {tag: (run_id, tag, int(present), logged_at) for tag, present, logged_at in changes}
        insert_rows(
            connection, tag_changes, as_columns(tag_changes.c.keys(), rows.values()), replacing_older(tag_changes)
        )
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
        # By its time readers tell that their kept answers are old, since `tag_run` sends no batch.
        changed = replacing(*_VALUE_COLUMNS, "logged_at")
        insert_rows(connection, run_attributes, as_columns(run_attributes.c.keys(), [row]), changed)


class Descriptions(Rows[Description]):
    name = "descriptions"
    row = staticmethod(Description)

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        run_id, descriptions = context.run_id, dict(self.rows)
        rows = as_columns(tables.descriptions.c.keys(), [(run_id, *item) for item in descriptions.items()])
        insert_rows(connection, tables.descriptions, rows, replacing("description"))
        for metric, description in descriptions.items():
            described = sa.update(series).where(series.c.run_id == run_id, series.c.metric == metric)
            connection.execute(described.values(description=description))
