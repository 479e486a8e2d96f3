"""The portal's one change to a store: a run's tags and notes."""

from typing import Any

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from pydantic import Field

from metrana import housekeeping
from metrana.model.errors import MetranaValidationError, QueryNotFoundError, RefusedError
from metrana.model.text import without_passwords
from metrana.read import listings
from metrana.read.scope import Scope
from metrana.server.requests import InProject, Items, grant_in
from metrana.store.public_tables import runs
from metrana.store.runs.owners import check_may_change

router = APIRouter()


class Edit(InProject):
    uid: str  # since another run may have taken the name that the page shows
    add: Items[str] = Field(default=[])
    remove: Items[str] = Field(default=[])
    notes: str | None = None
    notes_before: str = ""  # that the new notes were written over


def refusal_to_edit(request: Request, scope: Scope, run: Any) -> str | None:
    """Why the caller may not edit this run, which has an `id`, a `name` and a `workspace`; None if they may."""
    if (grant := grant_in(request)) is None:
        return None if request.app.state.allows_edits else "to change tags and notes, start metrana ui with --edit"
    try:
        check_may_change(scope.connection, run, grant)
    except RefusedError as error:
        return str(error)
    return None


@router.post("/edit", status_code=204)
def edit(body: Edit, request: Request) -> Response:
    # The guard already admits only JSON, which a browser lets no other site send. A proxy may have loosened that.
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise RefusedError("only the portal's own page may edit a run")
    with body.client(request)._reader.snapshot() as scope:
        by_uid = sa.select(runs.c.id, runs.c.name, runs.c.workspace).where(scope.in_project, runs.c.uid == body.uid)
        if (run := scope.connection.execute(by_uid).first()) is None:
            raise QueryNotFoundError("the run has been deleted")
        if refusal := refusal_to_edit(request, scope, run):
            raise RefusedError(refusal)
        stored = listings.run_attributes(scope, run.name, None).get(housekeeping.NOTES_PATH, "")
    if body.notes is not None and stored not in (body.notes_before, body.notes):
        raise MetranaValidationError("the notes were changed while you wrote. Copy your text, and edit them again")
    notes = None if body.notes is None else without_passwords(body.notes)
    place = request.app.state.location, run.name, body.project, body.workspace
    housekeeping.annotate_in_database(grant_in(request), *place, body.add, body.remove, notes)
    return Response(status_code=204)
