"""The routes by which a team's server changes its store. `metrana.write.sending.server_link` is the other end."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import anyio
import pydantic
import sqlalchemy as sa
from fastapi import APIRouter, Query, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from metrana import housekeeping
from metrana.model import limits
from metrana.model.attributes import encode_attribute
from metrana.model.errors import MetranaError, MetranaStoreError, MetranaValidationError, RefusedError
from metrana.model.text import is_storable
from metrana.server.members import grant_of, read_body
from metrana.store import lookup
from metrana.store.databases.database import cause_of
from metrana.store.location import StoreLocation
from metrana.store.records import wire
from metrana.store.records.vetting import UID, decode_and_vet
from metrana.store.runs.questions import QUESTIONS
from metrana.store.server_connection import MEDIA_TYPE
from metrana.store.tokens import Grant
from metrana.write.calls.validation import check_name

router = APIRouter()

_MAX_QUESTION_BYTES = 64 << 20  # room for the names of the most environments that one call may have
_MAX_ERRAND_BYTES = 1 << 20
_LONGEST_PATIENCE_SECS = 120.0
_NAME_LENGTHS = {
    "name": limits.MAX_RUN_NAME_LENGTH,
    "parent": limits.MAX_RUN_NAME_LENGTH,
    "project": limits.MAX_SCOPE_NAME_LENGTH,
    "workspace": limits.MAX_SCOPE_NAME_LENGTH,
    "experiment": limits.MAX_NAME_LENGTH,
    "names": limits.MAX_NAME_LENGTH,
}


@router.post("/batches")
async def deliver(request: Request, late: bool, patience: Annotated[float, Query(ge=0)]) -> Response:
    (grant := grant_of(request)).check_writes()
    body = await read_body(request, wire.MAX_ENCODED_BYTES)
    # Postgres takes a limit of 0 for none.
    patience = min(max(patience, 0.01), _LONGEST_PATIENCE_SECS)
    links = request.app.state.links
    return await _work(request, lambda: links.deliver(grant, decode_and_vet(body), late=late, patience=patience))


@router.post("/questions/{question}")
async def ask(request: Request, question: str) -> Response:
    (grant := grant_of(request)).check_writes()
    if question not in QUESTIONS:
        raise RefusedError(f"it does not know the question {question[:100]!r}, and may need upgrading")
    body = await read_body(request, _MAX_QUESTION_BYTES)

    def work() -> object:
        arguments = arguments_in(body, QUESTIONS[question].answer, skipping=1)
        _check_bounds(arguments)
        return request.app.state.links.ask(grant, question, arguments)

    return await _work(request, work)


@router.post("/errands/{errand}")
async def run_errand(request: Request, errand: str) -> Response:
    if errand not in _ERRANDS:
        raise RefusedError(f"it does not know the errand {errand[:100]!r}, and may need upgrading")
    body, function = await read_body(request, _MAX_ERRAND_BYTES), _ERRANDS[errand]
    who_and_where = grant_of(request), request.app.state.location
    return await _work(request, lambda: function(*who_and_where, **arguments_in(body, function, 2)), is_brief=False)


async def _work(request: Request, work: Callable[[], object], *, is_brief: bool = True) -> Response:
    """Brief work has threads of its own, so that it neither waits for queries nor unpacks every batch at once."""

    def answer() -> bytes:
        # A writer that has given up has spooled the batch, and will send it again.
        if anyio.from_thread.run(request.is_disconnected):
            raise ClientDisconnect
        try:
            return json.dumps(work()).encode()
        except MetranaError:
            raise
        except (*wire.MALFORMED, sa.exc.IntegrityError, sa.exc.DataError) as error:
            request.app.state.log.warning("refused a request of %r", grant_of(request).user, exc_info=True)
            raise HTTPException(400, f"the store cannot take it ({type(error).__name__})") from None
        except Exception as error:  # bulk writes go straight to the driver, whose errors SQLAlchemy does not wrap
            raise MetranaStoreError(cause_of(error)) from error

    threads = request.app.state.writing_threads if is_brief else None
    return Response(await anyio.to_thread.run_sync(answer, limiter=threads), media_type=MEDIA_TYPE)


def arguments_in(body: bytes, function: Callable[..., object], skipping: int) -> dict[str, Any]:
    """The body's fields, which must be the function's arguments after its first few, and of their types."""
    try:
        return dict(_model_of(function, skipping).model_validate_json(body, strict=True))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}") from None


@functools.cache
def _model_of(function: Callable[..., object], skipping: int) -> type[pydantic.BaseModel]:
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())[skipping:]
    fields: dict[str, Any] = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
    return pydantic.create_model(function.__name__, __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def _check_bounds(arguments: dict[str, Any]) -> None:
    for argument, given in arguments.items():
        for value in given if isinstance(given, list) else [given]:
            if argument in ("run", "writer") and not UID.fullmatch(value):
                raise MetranaValidationError(f"{argument} is not a uid")
            if argument in _NAME_LENGTHS and value is not None:
                check_name(argument, value, _NAME_LENGTHS[argument])
            if isinstance(value, str) and not (len(value) <= limits.MAX_ATTRIBUTE_LENGTH and is_storable(value)):
                raise MetranaValidationError(f"{argument} is too long, or has a character that cannot be stored")
            if isinstance(value, int) and not -1 <= value <= limits.MAX_POSITION:
                raise MetranaValidationError(f"{argument} is out of range")


# Errands are what needs no writer. Each checks its own caller.


def _greet(grant: Grant, location: StoreLocation) -> str:
    return grant.user


def _find_run(
    grant: Grant,
    location: StoreLocation,
    name: str | None,
    uid: str | None,
    project_name: str,
    workspace_name: str,
    attributes: list[str],
) -> object:
    place = {"project_name": project_name, "workspace_name": workspace_name}
    if uid is None:
        grant.check_workspace(workspace_name)
    if (state := lookup.find_run(location, name, uid=uid, attributes=attributes, **place)) is None:
        return None
    grant.check_workspace(state.workspace)
    stored: dict[str, Any] = {path: encode_attribute(value) for path, value in state.attributes.items()}
    stored = {path: (kind, whole, text) for path, (kind, whole, _, text) in stored.items()}
    return state._replace(attributes=stored)


def _reclaim_space(grant: Grant, location: StoreLocation) -> int:
    if grant.role != "admin" or grant.workspace is not None:
        raise RefusedError("only an administrator of every workspace may vacuum the store")
    return housekeeping.reclaim_space(location)


_ERRANDS: dict[str, Callable[..., object]] = {
    "greet": _greet,
    "find_run": _find_run,
    "rename_run": housekeeping.rename_in_database,
    "delete_run": housekeeping.delete_in_database,
    "annotate_run": housekeeping.annotate_in_database,
    "reclaim_space": _reclaim_space,
}
