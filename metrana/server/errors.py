"""Every failure as `{"code", "message"}`, with the status that fits its cause."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from metrana.model.errors import (
    MetranaError,
    MetranaQueryError,
    MetranaStoreError,
    QueryNotFoundError,
    QueryTimeoutError,
    RefusedError,
    worded_for,
)
from metrana.model.text import without_tokens
from metrana.store.records.wire import DamagedBatchError, NewerBatchError
from metrana.store.runs.delivery import RunGoneError
from metrana.store.server_connection import MEDIA_TYPE

_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    405: "method_not_allowed",
    413: "request_too_large",
    415: "unsupported_media_type",
    422: "deadline_exceeded",
    500: "internal",
    503: "unavailable",
}
_MOST_CAUSES = 5
_LONGEST_MESSAGE = 4_000


def error_response(
    status: int, message: str, headers: Mapping[str, str] | None = None, error: type[Exception] | None = None
) -> Response:
    """`error` is for a Python client to raise."""
    body = {"code": _CODES.get(status, "unknown"), "message": without_tokens(message[:_LONGEST_MESSAGE])}
    # ASCII, since a message may quote a lone surrogate.
    text = json.dumps(body if error is None else {**body, "error": error.__name__})
    return Response(text, status, headers, "application/json")


def _cause(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"the body is not JSON: {problem['ctx']['error']}, at character {problem['loc'][-1]}"
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"][1:]).lstrip(".")
    reason = "there is no such field" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{field or 'the body'}: {reason.removeprefix('Value error, ')}"


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(400, "; ".join(map(_cause, error.errors()[:_MOST_CAUSES])))
    if isinstance(error, ClientDisconnect):
        return error_response(400, "the caller has gone")
    if isinstance(error, RefusedError):
        return error_response(403, str(error))
    if request.headers.get("content-type") == MEDIA_TYPE and (response := _explain_to_python(error)):
        return response
    if isinstance(error, HTTPException):
        return error_response(error.status_code, f"{request.method} {request.url.path}: {error.detail}", error.headers)
    if isinstance(error, MetranaQueryError):
        status = 404 if isinstance(error, QueryNotFoundError) else 422 if isinstance(error, QueryTimeoutError) else 400
        return error_response(status, worded_for("portal", error))
    if isinstance(error, MetranaStoreError):
        return error_response(503, worded_for("portal", error))
    if isinstance(error, MetranaError):
        return error_response(400, worded_for("portal", error))
    return error_response(500, "metrana has a fault. The server's log has the details.")


def _explain_to_python(error: Exception) -> Response | None:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    if isinstance(error, DamagedBatchError):
        return error_response(400, str(error))
    if isinstance(error, NewerBatchError):
        return error_response(400, "the batch is from a newer version of metrana-sql than the server's")
    if isinstance(error, RunGoneError | QueryNotFoundError):
        return error_response(404, str(error), error=type(error))
    if isinstance(error, MetranaError) and not isinstance(error, MetranaStoreError):
        return error_response(400, str(error), error=type(error))
    return None


def handle_errors(app: FastAPI) -> None:
    for kind in (RequestValidationError, HTTPException, ClientDisconnect, MetranaError, Exception):
        app.add_exception_handler(kind, _explain)
