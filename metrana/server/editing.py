"""The portal's one change to a store: a run's tags and notes."""

import secrets
import threading
from typing import Any

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from pydantic import Field

from metrana import housekeeping
from metrana.model.errors import MetranaValidationError, QueryNotFoundError, RefusedError
from metrana.model.text import without_passwords
from metrana.read import listings
from metrana.read.scope import Scope
from metrana.server.requests import InProject, Items, Message, grant_in
from metrana.store.public_tables import runs
from metrana.store.runs.owners import check_may_change

router = APIRouter()

_KEY_HEADER = "Metrana-Edit-Key"
_NEEDS_KEY = "to change tags and notes, open the link for editing that metrana ui printed"


class EditKeys:
    """What shows that a page belongs to whoever started `metrana ui`.

    The page keeps `lasting` in its own storage and sends it as a header. A cookie would also go to other users' servers
    on this host. The browser is started with `single_use`, since other users can read its command line.
    """

    def __init__(self) -> None:
        self.lasting, self.single_use = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self._unspent = threading.Semaphore()

    def accepts(self, offered: str) -> bool:
        return _is_same(offered, self.lasting)

    def redeems(self, offered: str) -> bool:
        """Whether a link with this key earns the lasting one."""
        return self.accepts(offered) or (_is_same(offered, self.single_use) and self._unspent.acquire(blocking=False))


def _is_same(offered: str, key: str) -> bool:
    return secrets.compare_digest(offered.encode(errors="replace"), key.encode())


class Link(Message):
    key: str


class Edit(InProject):
    uid: str  # since another run may have taken the name that the page shows
    add: Items[str] = Field(default=[])
    remove: Items[str] = Field(default=[])
    notes: str | None = None
    notes_before: str = ""  # that the new notes were written over


def refusal_to_edit(request: Request, scope: Scope, run: Any) -> str | None:
    """Why the caller may not edit this run, which has an `id`, a `name` and a `workspace`; None if they may."""
    if (grant := grant_in(request)) is None:
        if (keys := request.app.state.edit_keys) is None:
            return "this server changes nothing"
        return None if keys.accepts(request.headers.get(_KEY_HEADER, "")) else _NEEDS_KEY
    try:
        check_may_change(scope.connection, run, grant)
    except RefusedError as error:
        return str(error)
    return None


@router.post("/edit-key")
def redeem(body: Link, request: Request) -> dict[str, str]:
    if (keys := request.app.state.edit_keys) is None or not keys.redeems(body.key):
        raise RefusedError(_NEEDS_KEY)
    return {"key": keys.lasting}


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
