"""Tagging, renaming and deleting runs, reclaiming their space, and upgrading a store. `metrana` exports these."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from metrana.model.attributes import encode_attribute
from metrana.model.errors import MetranaStoreError, MetranaValidationError
from metrana.model.limits import MAX_ATTRIBUTE_LENGTH, MAX_RUN_NAME_LENGTH, MAX_SCOPE_NAME_LENGTH
from metrana.model.text import without_passwords
from metrana.store.access import open_for_writing, open_in_any_format
from metrana.store.databases.engine import database_at
from metrana.store.formats.revisions import REVISIONS, revision_of
from metrana.store.location import StoreLike, StoreLocation
from metrana.store.records.batch import Batch
from metrana.store.records.contexts import WriteContext
from metrana.store.records.kind import write_records
from metrana.store.records.run_attributes import RunAttribute, RunAttributes, TagChange, Tags
from metrana.store.runs.deleting import hide_family, purge_deleted_runs
from metrana.store.runs.enrolment import store_time
from metrana.store.runs.owners import check_may_change
from metrana.store.runs.rows import RunRow
from metrana.store.runs.siblings import lock_family, rename_family
from metrana.store.server_connection import run_errand
from metrana.store.tokens import Grant
from metrana.write.calls.flattening import check_tags
from metrana.write.calls.validation import check_name, check_text

__all__ = ["delete_run", "reclaim_space", "rename_run", "set_notes", "tag_run", "upgrade"]

NOTES_PATH = "sys/notes"


def tag_run(
    run_name: str,
    add: str | Iterable[str] = (),
    *,
    remove: str | Iterable[str] = (),
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
) -> None:
    """Change a run's tags without opening it. Its status stays as it is, and its writers carry on.

    Args:
        run_name: The run.
        add: A tag, or several.
        remove: Likewise. One that the run does not have is ignored.
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        project_name: The project that holds the run.
        workspace_name: The workspace that holds the project.

    Examples:
        >>> metrana.init("ppo-1", tags="draft").close()
        >>> metrana.tag_run("ppo-1", "paper", remove="draft")
        >>> QueryClient().list_run_attributes("ppo-1")["sys/tags"]
        {'paper'}
    """
    names = _checked_names(run_name, project_name, workspace_name)
    _annotate(store, names, add=check_tags(add), remove=check_tags(remove), notes=None)


def set_notes(
    run_name: str,
    notes: str,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
) -> None:
    """Replace a run's notes, the attribute `sys/notes`, without opening it. No resume or rewind changes them.

    Args:
        run_name: The run.
        notes: Any text. An empty one removes the notes.
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        project_name: The project that holds the run.
        workspace_name: The workspace that holds the project.

    Examples:
        >>> metrana.init("ppo-1").close()
        >>> metrana.set_notes("ppo-1", "Figure 2")
        >>> QueryClient().list_run_attributes("ppo-1")["sys/notes"]
        'Figure 2'
    """
    text = without_passwords(check_text("notes", notes, MAX_ATTRIBUTE_LENGTH))
    _annotate(store, _checked_names(run_name, project_name, workspace_name), add=[], remove=[], notes=text)


def _annotate(store: StoreLike, names: dict[str, Any], add: list[str], remove: list[str], notes: str | None) -> None:
    if (location := StoreLocation.of(store)).is_server:
        run_errand(location, "annotate_run", add=add, remove=remove, notes=notes, **names)
    else:
        annotate_in_database(None, location, add=add, remove=remove, notes=notes, **names)


def annotate_in_database(
    grant: Grant | None,
    location: StoreLocation,
    name: str,
    project: str,
    workspace: str,
    add: list[str],
    remove: list[str],
    notes: str | None,
) -> None:
    """With a `grant`, only if it allows that. None leaves the notes as they are."""
    _checked_names(name, project, workspace)
    if both := set(add := check_tags(add)) & set(remove := check_tags(remove)):
        raise MetranaValidationError(f"the tag {min(both)!r} is both to be added and to be removed")
    texts = [] if notes is None else [check_text("notes", notes, MAX_ATTRIBUTE_LENGTH)]
    with changing(location) as engine, engine.begin() as connection:
        run = _lock_family_as(connection, name, project, workspace, grant)[0]
        now = store_time(connection, run.id)
        tags = Tags([*(TagChange(tag, True, now) for tag in add), *(TagChange(tag, False, now) for tag in remove)])
        noted = RunAttributes(RunAttribute(NOTES_PATH, None, encode_attribute(text or None), now) for text in texts)
        write_records(connection, WriteContext(run.id), Batch(tags, noted))


def rename_run(
    run_name: str,
    new_name: str,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
) -> None:
    """Rename a run, and its siblings such as `<run_name>.rewound-1`. Its writers, if it has any, carry on.

    Args:
        run_name: The name that it has now.
        new_name: The name that it is to have.
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        project_name: The project that holds the run.
        workspace_name: The workspace that holds the project.

    Raises:
        MetranaRunAlreadyExistsError: if one of the new names is taken. Nothing is changed.

    Examples:
        >>> metrana.init("ppo-1").close()
        >>> metrana.rename_run("ppo-1", "baseline")
    """
    location = StoreLocation.of(store)
    if not location.is_server:
        return rename_in_database(None, location, run_name, project_name, workspace_name, new_name)
    check_name("new_name", new_name, MAX_RUN_NAME_LENGTH)
    run_errand(location, "rename_run", new_name=new_name, **_checked_names(run_name, project_name, workspace_name))


def rename_in_database(
    grant: Grant | None, location: StoreLocation, name: str, project: str, workspace: str, new_name: str
) -> None:
    """With a `grant`, only if it allows that."""
    check_name("new_name", new_name, MAX_RUN_NAME_LENGTH)
    _checked_names(name, project, workspace)
    with changing(location) as engine, engine.begin() as connection:
        rename_family(connection, _lock_family_as(connection, name, project, workspace, grant), new_name)


def delete_run(
    run_name: str,
    *,
    store: StoreLike = None,
    project_name: str = "default",
    workspace_name: str = "default",
    force: bool = False,
) -> list[str]:
    """Delete a run and its siblings for good.

    They disappear at once, and their data is then removed a little at a time, so that hardly any free disk space is
    needed. If that is interrupted, the next `delete_run` or `reclaim_space` finishes it.

    Args:
        run_name: The run.
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        project_name: The project that holds the run.
        workspace_name: The workspace that holds the project.
        force: Delete it even if it is still running.

    Returns:
        The names of the deleted runs.

    Examples:
        >>> metrana.init("ppo-1").close()
        >>> metrana.delete_run("ppo-1")
        ['ppo-1']
    """
    location = StoreLocation.of(store)
    if not location.is_server:
        return delete_in_database(None, location, run_name, project_name, workspace_name, force)
    names = _checked_names(run_name, project_name, workspace_name)
    return run_errand(location, "delete_run", force=bool(force), **names)


def delete_in_database(
    grant: Grant | None, location: StoreLocation, name: str, project: str, workspace: str, force: bool
) -> list[str]:
    """With a `grant`, only if it allows that."""
    _checked_names(name, project, workspace)
    with changing(location) as engine:
        with engine.begin() as connection:
            family = _lock_family_as(connection, name, project, workspace, grant)
            hide_family(connection, family, force=force)
        purge_deleted_runs(engine)
    return [member.name for member in family]


def reclaim_space(store: StoreLike = None) -> int:
    """Rewrite the store without its unused space. Writers wait or spool meanwhile.

    Args:
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.

    Returns:
        The bytes freed.

    Examples:
        >>> with metrana.init("ppo-1") as run:
        ...     run.log("loss", np.ones(10_000))
        >>> metrana.delete_run("ppo-1")
        ['ppo-1']
        >>> metrana.reclaim_space() > 0
        True
    """
    location = StoreLocation.of(store)
    if location.is_server:
        return run_errand(location, "reclaim_space")
    with changing(location) as engine:
        purge_deleted_runs(engine)
        return max(database_at(location).vacuum(engine, location), 0)


def upgrade(store: StoreLike = None, *, progress: bool = False) -> bool:
    """Bring a store that an earlier version wrote to the current format. Stopped half-way, it changes nothing.

    Logging to a store upgrades it too. Afterwards, earlier versions cannot open the store.

    Args:
        store: A SQLite path, or the URL of Postgres or a server. The default is `$METRANA_URL`, else `./metrana.db`.
        progress: Show progress bars on standard error.

    Returns:
        Whether the store had an older format.

    Examples:
        >>> metrana.init("ppo-1").close()
        >>> metrana.upgrade()
        False
    """
    location = StoreLocation.of(store)
    if location.is_server:
        run_errand(location, "greet")
        return False  # a server upgrades its store when it starts
    engine = open_in_any_format(location)
    with engine.connect() as connection:
        is_older = revision_of(connection) != REVISIONS[-1]
    engine.dispose()
    if is_older:
        open_for_writing(location, progress_after_secs=0 if progress else None).dispose()
    return is_older


@contextmanager
def changing(location: StoreLocation, *, create: bool = False) -> Iterator[sa.Engine]:
    if not create:
        open_in_any_format(location).dispose()  # a writer would create a mistyped store
    engine = open_for_writing(location)
    try:
        yield engine
    except sa.exc.DBAPIError as error:
        raise MetranaStoreError(f"cannot change the store {location}: {error.orig}") from error
    finally:
        engine.dispose()


def _lock_family_as(
    connection: sa.Connection, name: str, project: str, workspace: str, grant: Grant | None
) -> list[RunRow]:
    if grant is not None:
        grant.check_workspace(workspace)  # first, since the error for a wrong name suggests others
    family = lock_family(connection, name, project, workspace)
    if grant is not None:
        check_may_change(connection, family[0], grant)
    return family


def _checked_names(name: str, project: str, workspace: str) -> dict[str, Any]:
    return {
        "name": check_name("run_name", name, 2 * MAX_RUN_NAME_LENGTH),  # a sibling's name is longer than its run's
        "project": check_name("project_name", project, MAX_SCOPE_NAME_LENGTH),
        "workspace": check_name("workspace_name", workspace, MAX_SCOPE_NAME_LENGTH),
    }
