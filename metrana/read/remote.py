"""Running a query on a team's server: the same function, on the server's own connection to the store.

An answer is a sequence of messages, each after its length. A message has the `warnings` so far, and one of `result`,
`error`, `items` (the result is an iterator), `item` and `end`.
"""

import functools
import http.client
import struct
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from metrana.model.errors import MetranaStoreError, QueryValueError
from metrana.read import values
from metrana.read.reader import Reader, warn_at_caller

MESSAGE_LENGTH = struct.Struct("<Q")
SETTINGS = ("workspace", "project", "max_series", "max_points", "timeout_secs", "evaluation")  # of a `Reader`

_GRACE_SECS = 60.0  # beyond a query's own time limit, for the server to get to it and to send its result

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def runs_beside_the_store(
    function: Callable[Concatenate[Reader, _P], _Result],
) -> Callable[Concatenate[Reader, _P], _Result]:
    """For a module's function of a `Reader`: if the store is a server, call it there. Anybody with a token then can."""

    @functools.wraps(function)
    def call(reader: Reader, /, *arguments: _P.args, **keywords: _P.kwargs) -> _Result:
        if reader.server is None:
            return function(reader, *arguments, **keywords)
        return ask_server(reader, f"{function.__module__}:{function.__name__}", arguments, keywords)

    vars(call)["runs_beside_the_store"] = True
    return call


def ask_server(reader: Reader, name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> Any:
    """`name` is that of a method of `QueryClient`, or `module:function`."""
    settings = {setting: getattr(reader, setting) for setting in SETTINGS}
    try:
        request = values.encode((name, settings, arguments, keywords), as_arguments=True)
    except RecursionError:
        raise QueryValueError("the query is nested too deeply") from None
    messages = _messages(reader, request)
    if "items" in (first := next(messages)):
        return (message["item"] for message in messages if "item" in message)
    next(messages, None)  # which leaves the connection free for the next call
    return first["result"]


def _messages(reader: Reader, request: bytes) -> Iterator[dict[str, Any]]:
    assert reader.server is not None
    timeout_secs = None if reader.timeout_secs is None else reader.timeout_secs + _GRACE_SECS
    with reader.server.request("calls", request, timeout_secs) as response:
        message: dict[str, Any] = {"items": True}
        while message.keys() & {"items", "item"}:
            data = _read(response, MESSAGE_LENGTH.unpack(_read(response, MESSAGE_LENGTH.size))[0])
            try:
                message = values.decode(data)
            except (LookupError, AttributeError, TypeError, ImportError) as error:
                cause = f"the server {reader.location} runs another version of metrana-sql than this one"
                raise MetranaStoreError(f"{cause}, and its answer cannot be read ({error})") from None
            if message.keys() & {"items", "item"}:
                warn_at_caller(message["warnings"])
                yield message
        response.read()
    warn_at_caller(message["warnings"])
    if "error" in message:
        raise message["error"]
    yield message


def _read(response: http.client.HTTPResponse, size: int) -> bytes:
    if len(data := response.read(size)) < size:
        raise http.client.IncompleteRead(b"", size)
    return data
