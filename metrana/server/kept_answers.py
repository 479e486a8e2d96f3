"""The portal's answers, kept until their data changes, so that a second visit or a second user costs no query.

With each look at the store a page gets a *stamp* of it and one of its run, which change with their data. It sends
them back, signed, with each request.
An answer is computed after its stamp was issued, so it is never older than that stamp.
"""

import hmac
import os
import secrets
from collections.abc import Callable

from fastapi import Request, Response

from metrana.read.keeping import Cache, Entry
from metrana.server.requests import InProject, grant_in, shown_store

_HEADER = "Metrana-Stamps"
# About a hundred heatmaps. More would keep more views of more runs, and stay in the server's memory.
_MOST_BYTES = 64_000_000
_ENTRY_BYTES = 1000  # of Python's objects, so that the number of answers is bounded too

# Stamps are signed, so that nobody can have today's answer kept under a stamp that is yet to come.
_SECRET_VARIABLE = "METRANA_SERVER_STAMP_SECRET"
_SECRET = os.environ.get(_SECRET_VARIABLE) or secrets.token_hex()
_answers = Cache(_MOST_BYTES)


def share_with_workers() -> None:
    """Let the processes that this one starts accept each other's stamps."""
    os.environ[_SECRET_VARIABLE] = _SECRET


def signed(request: Request, stamp: str, *run: str) -> str:
    """For the stamp of all that the caller can see, or of the `run` that is given as workspace, project and name."""
    content = repr((_viewer(request), stamp, run)).encode(errors="backslashreplace")
    return f"{stamp}.{hmac.new(_SECRET.encode(), content, 'sha256').hexdigest()[:16]}"


def _viewer(request: Request) -> tuple[str, str, str | None]:
    """All that an answer depends on besides its request and the data."""
    grant = grant_in(request)
    return str(request.app.state.location), shown_store(request), grant and grant.workspace


def kept(request: Request, body: InProject, answer: Callable[[], Response], run: str | None = None) -> Response:
    """The response to a request for JSON. Name the `run` if the answer depends on no other."""
    if grant := grant_in(request):
        grant.check_workspace(body.workspace)
    sent = request.headers.get(_HEADER, "").split()[:2]
    subjects = [()] if run is None else [(body.workspace, body.project, run), ()]
    valid = [one for subject in subjects for one in sent if one == signed(request, one.partition(".")[0], *subject)]
    if not valid:
        return answer()
    question = repr(body)
    key = id(request.app), request.url.path, question, _viewer(request)
    with _answers.turn(key):
        entry = _answers.take(key)
        if entry is None or entry.versions != valid[:1]:
            content = bytes(answer().body)
            entry = Entry(valid[:1], content, {}, _ENTRY_BYTES + len(question) + len(content))
        _answers.put(key, entry)
    return Response(entry.answer, media_type="application/json")
