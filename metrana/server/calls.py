"""The route by which a `QueryClient` elsewhere has its calls run here. `metrana.read.remote` is the other end."""

import contextlib
import functools
import inspect
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from metrana.model.errors import MetranaError, MetranaStoreError, MetranaWarning, QueryValueError, RefusedError
from metrana.query import QueryClient
from metrana.query.forwarding import calls_of
from metrana.read import checks, values
from metrana.read.reader import collecting_warnings
from metrana.read.remote import MESSAGE_LENGTH
from metrana.server.members import read_body
from metrana.server.requests import client_for
from metrana.store.records.wire import MALFORMED
from metrana.store.server_connection import MEDIA_TYPE

router = APIRouter()

_MAX_REQUEST_BYTES = 16 << 20  # room for the names of a million environments
_END = object()


@router.post("/calls")
async def call(request: Request) -> Response:
    return await run_in_threadpool(_answer, request, await read_body(request, _MAX_REQUEST_BYTES))


def _answer(request: Request, body: bytes) -> Response:
    warnings, outcome = _attempt(lambda: _prepared(request, body)())
    if not isinstance(items := outcome.get("result"), Iterator):
        return Response(_message(warnings, **outcome), media_type=MEDIA_TYPE)

    def messages() -> Iterator[bytes]:
        yield _message(warnings, items=True)
        while True:
            later_warnings, later = _attempt(lambda: next(items, _END))
            if later.get("result", _END) is _END:
                yield _message(later_warnings, **(later if "error" in later else {"end": True}))
                return
            yield _message(later_warnings, item=later["result"])

    # A client that stops reading must not leave a snapshot open.
    closing = BackgroundTask(getattr(items, "close", lambda: None))
    return StreamingResponse(messages(), media_type=MEDIA_TYPE, background=closing)


def _attempt(work: Callable[[], object]) -> tuple[list[MetranaWarning], dict[str, Any]]:
    with collecting_warnings() as warnings:
        try:
            return warnings, {"result": work()}
        except RefusedError:
            raise
        except MetranaError as error:
            return warnings, {"error": error}


def _message(warnings: list[MetranaWarning], **content: object) -> bytes:
    encoded = values.encode({"warnings": warnings, **content})
    return MESSAGE_LENGTH.pack(len(encoded)) + encoded


def _prepared(request: Request, body: bytes) -> Callable[[], object]:
    try:
        name, settings, arguments, keywords = values.decode(body, as_arguments=True)
        function = _find(_client(request, **settings), name)
        inspect.signature(function).bind(*arguments, **keywords)
        return functools.partial(function, *arguments, **keywords)
    except MetranaError:
        raise
    except RecursionError:
        raise QueryValueError("the query is nested too deeply") from None
    except (*MALFORMED, ImportError, struct.error):
        raise MetranaStoreError("the server cannot read the call. It may run another version of metrana-sql") from None


def _client(
    request: Request,
    workspace: str,
    project: str,
    max_series: int,
    max_points: int,
    timeout_secs: float | None,
    evaluation: bool | None,
) -> QueryClient:
    """With the caller's own limits, so that it gets what it would from the database."""
    client = client_for(request, workspace, project)
    client = client.scoped(max_series=max_series, max_points=max_points, evaluation=evaluation)
    if timeout_secs is not None and not 0 < checks.number(timeout_secs, "timeout_secs") < 1e9:
        raise ValueError(timeout_secs)
    client._reader = replace(client._reader, timeout_secs=timeout_secs, advice_for=None)
    return client


def _find(client: QueryClient, name: str) -> Callable[..., object]:
    if name in calls_of(QueryClient):
        return getattr(client, name)
    with contextlib.suppress(LookupError, AttributeError, ImportError):
        if getattr(function := values.import_ours(*name.partition(":")[::2]), "runs_beside_the_store", False):
            return functools.partial(function, client._reader)
    raise MetranaStoreError(f"the server has no call {name[:100]!r}. It may run an older version of metrana-sql")
