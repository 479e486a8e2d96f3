"""Browsing the `/` hierarchy of names, and paging a sorted list."""

import base64
import bisect
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from metrana.model.errors import QueryValueError
from metrana.server.requests import Browsing, Message, Paged

_Entry = TypeVar("_Entry")
_Key = tuple[str, str]  # a name, and what tells entries of one name apart; empty for a directory


@dataclass(frozen=True)
class Listed(Generic[_Entry]):
    leaves: list[_Entry]
    directories: list[str] | None
    resume_token: str | None


def listed(entries: Iterable[tuple[_Key, _Entry]], request: Message) -> Listed[_Entry]:
    """The entries that the request asks for, sorted. Directories count towards a page's size."""
    by_key = dict(_one_level(entries, request.directory) if isinstance(request, Browsing) else entries)
    keys, token = _page(sorted(by_key), request) if isinstance(request, Paged) else (sorted(by_key), None)
    directories = [key[0] for key in keys if by_key[key] is None] if isinstance(request, Browsing) else None
    return Listed([entry for key in keys if (entry := by_key[key]) is not None], directories, token)


def _one_level(entries: Iterable[tuple[_Key, _Entry]], directory: str) -> Iterable[tuple[_Key, _Entry | None]]:
    prefix = directory.removesuffix("/") + "/" if directory else ""
    for key, entry in entries:
        if key[0].startswith(prefix):
            child, slash, _ = key[0][len(prefix) :].partition("/")
            # An empty part keeps its slash, or it would name its own parent.
            yield ((prefix + (child or slash), ""), None) if slash else (key, entry)


def _page(keys: list[_Key], request: Paged) -> tuple[list[_Key], str | None]:
    """A token is the last key given, so names that arrive between two pages shift nothing."""
    start = bisect.bisect_right(keys, _decode(request.resume_token)) if request.resume_token else 0
    page = keys[start : start + request.limit]
    more = start + request.limit < len(keys)
    return page, base64.urlsafe_b64encode(json.dumps(page[-1]).encode()).decode() if more else None


def _decode(token: str) -> _Key:
    try:
        name, detail = json.loads(base64.urlsafe_b64decode(token))
    except (ValueError, TypeError, RecursionError):
        raise QueryValueError("resumeToken is not one that this server gave") from None
    return str(name), str(detail)
