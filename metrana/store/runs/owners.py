"""Whose a run is, and who may change it. Only a team's server asks, since a database's own users may do anything."""

import sqlalchemy as sa

from metrana.model.errors import RefusedError
from metrana.store.runs.rows import RunRow, update_run
from metrana.store.tables import run_owners, writer_users, writers
from metrana.store.tokens import Grant

# Every batch runs these, and building a statement takes longer than running it.
_OWNER = sa.select(run_owners.c.user_name).where(run_owners.c.run_id == sa.bindparam("run_id"))
_USER_OF_WRITER = sa.select(writer_users.c.user_name).where(
    writer_users.c.run_id == sa.bindparam("run_id"), writer_users.c.writer_uid == sa.bindparam("writer_uid")
)


def set_owner(connection: sa.Connection, run: RunRow, writer: str, user: str) -> None:
    """Make a new run, and its first writer, this user's."""
    if run.sibling_of is not None and connection.scalar(_OWNER, {"run_id": run.sibling_of}) != user:
        # An offline run with the name of another user's, who could otherwise delete the two together.
        update_run(connection, run.id, sibling_of=None)
    connection.execute(sa.insert(run_owners).values(run_id=run.id, user_name=user))
    connection.execute(sa.insert(writer_users).values(run_id=run.id, writer_uid=writer, user_name=user))


def check_may_change(connection: sa.Connection, run: RunRow, grant: Grant) -> None:
    grant.check_writes()
    grant.check_workspace(run.workspace)
    if grant.role != "admin" and (owner := connection.scalar(_OWNER, {"run_id": run.id})) != grant.user:
        whose = "has no owner, so only" if owner is None else f"belongs to {owner!r}, so only they or"
        raise RefusedError(f"the run {run.name!r} {whose} an administrator may change it, and not {grant.user!r}")


def bind_writer(connection: sa.Connection, run: RunRow, writer: str, grant: Grant) -> None:
    """Make a new writer this user's, and refuse one that is another's. The run must be locked.

    Whoever could send a batch in another's name could use up its sequence numbers, and the real batches would be
    taken for repeats.
    """
    key = {"run_id": run.id, "writer_uid": writer}
    if (user := connection.scalar(_USER_OF_WRITER, key)) is None:
        wrote_directly = sa.exists().where(writers.c.run_id == run.id, writers.c.uid == writer)
        if grant.role != "admin" and connection.scalar(sa.select(wrote_directly)):
            raise RefusedError(f"this writer of {run.name!r} began on the database, so it needs an administrator")
        connection.execute(sa.insert(writer_users), {**key, "user_name": grant.user})
    elif user != grant.user:
        raise RefusedError(f"this writer of {run.name!r} was started by {user!r}, and not by {grant.user!r}")
