"""A run's events. A writer logs some, and the store adds its own for resumes, rewinds and changes of config."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from metrana.store.databases.bulk import as_columns, insert_rows
from metrana.store.records.contexts import RewindContext, WriteContext
from metrana.store.records.kind import Rows
from metrana.store.records.parts import table_part
from metrana.store.tables import events

RESUME, REWIND, CONFIG, CHECKPOINT, SAMPLING = "resume", "rewind", "config", "checkpoint", "sampling"
FORK = "fork"  # its subject is the name that the parent had then
# The text of these is the error that ended the run.
OUT_OF_MEMORY, NAN_EXCEPTION, EXCEPTION = "out_of_memory", "nan_exception", "exception"
PROVENANCE = "provenance"  # a start or a resume, whose text is JSON. It is on no timeline.
NO_TERM_YET = "sys/no_term_yet"  # lists episodes for `new_terms.py`, and is on no timeline either

_RESUMES_BETWEEN = sa.delete(events).where(
    events.c.run_id == sa.bindparam("run"),
    events.c.logged_at > sa.bindparam("earlier"),
    events.c.logged_at < sa.bindparam("later"),
    events.c.kind == RESUME,
    events.c.text == "",  # so not one that a user logged
)


class Event(NamedTuple):
    """`rl_step` is the last one before the event, or -1. `before` and `after` are plain JSON values."""

    rl_step: int
    kind: str
    subject: str = ""
    before: Any = None
    after: Any = None
    text: str = ""
    logged_at: int = 0  # microseconds


class Events(Rows[Event]):
    name = "events"
    parts = (table_part(name, events, " ".join(Event._fields)),)
    row = staticmethod(Event)

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        add_events(connection, context.run_id, self.rows)

    @classmethod
    def has_data_after(cls, connection: sa.Connection, run_id: int, rl_step: int) -> bool:
        later = events.c.run_id == run_id, events.c.rl_step > rl_step
        is_logged = events.c.kind.not_in([RESUME, REWIND, FORK])  # these are not worth a sibling run by themselves
        return bool(connection.scalar(sa.select(sa.exists().where(*later, is_logged))))

    @classmethod
    def rewind(cls, context: RewindContext) -> None:
        later = events.c.run_id == context.run_id, events.c.rl_step > context.rl_step
        context.connection.execute(sa.update(events).where(*later).values(run_id=context.sibling.run_id))


def add_events(connection: sa.Connection, run_id: int, new: Iterable[Event]) -> None:
    rows = [(run_id, *one._replace(before=json.dumps(one.before), after=json.dumps(one.after))) for one in new]
    insert_rows(connection, events, as_columns(["run_id", *Event._fields], rows), "DO NOTHING")


def withdraw_resumes(connection: sa.Connection, run_id: int, earlier: int, later: int) -> None:
    """A writer was at work at both of these times, so a process that opened the run in between only joined it."""
    connection.execute(_RESUMES_BETWEEN, {"run": run_id, "earlier": earlier, "later": later})


def read_events(connection: sa.Connection, run_id: int) -> list[Event]:
    """In the order of their RL steps. Several resumes at one RL step are one event."""
    is_shown = events.c.kind.not_in([PROVENANCE, NO_TERM_YET])
    statement = sa.select(*events.c[Event._fields]).where(events.c.run_id == run_id, is_shown)
    distinct: dict[object, Event] = {}
    for row in connection.execute(statement.order_by(*events.c["rl_step", "logged_at", "kind", "subject"])):
        event = Event(*row)._replace(before=json.loads(row.before), after=json.loads(row.after))
        key = (event.rl_step, event.text) if event.kind == RESUME else len(distinct)
        distinct.setdefault(key, event)
    return list(distinct.values())
