"""The tokens of a team's server. The store keeps only their digests."""

import hashlib
import secrets
from typing import NamedTuple

import sqlalchemy as sa

from metrana.model.clock import now_micros
from metrana.model.errors import MetranaValidationError, RefusedError
from metrana.model.text import TOKEN_PREFIX
from metrana.store.tables import tokens

_token = tokens.c
_FIND = sa.select(_token.user_name, _token.role, _token.workspace).where(
    _token.digest == sa.bindparam("digest"), _token.revoked_at.is_(None)
)


class Grant(NamedTuple):
    """What a token allows."""

    user: str
    role: str  # "read", "write" or "admin"
    workspace: str | None = None  # None for all

    def check_workspace(self, workspace: str) -> None:
        if self.workspace not in (None, workspace):
            raise RefusedError(f"the token of {self.user!r} is limited to the workspace {self.workspace!r}")

    def check_writes(self) -> None:
        if self.role == "read":
            raise RefusedError(f"the token of {self.user!r} only reads. Ask for one that is made with --write")


class StoredToken(NamedTuple):
    id: int
    user: str
    role: str
    workspace: str | None
    created_at: int  # in milliseconds
    revoked_at: int | None


def create_token(connection: sa.Connection, grant: Grant) -> str:
    token = TOKEN_PREFIX + secrets.token_hex(24)
    about = {"user_name": grant.user, "role": grant.role, "workspace": grant.workspace}
    connection.execute(sa.insert(tokens).values(digest=_digest(token), created_at=now_micros() // 1000, **about))
    return token


def find_grant(connection: sa.Connection, token: str) -> Grant | None:
    """None if the token is unknown or revoked."""
    row = connection.execute(_FIND, {"digest": _digest(token)}).first()
    return None if row is None else Grant(*row)


def list_tokens(connection: sa.Connection) -> list[StoredToken]:
    columns = _token.id, _token.user_name, _token.role, _token.workspace, _token.created_at, _token.revoked_at
    return list(map(StoredToken._make, connection.execute(sa.select(*columns).order_by(_token.id))))


def revoke_tokens(connection: sa.Connection, which: str) -> list[StoredToken]:
    """Revoke the token of this id, this very token, or all of this user's. Returns those that it revoked."""
    if which.startswith(TOKEN_PREFIX):
        chosen, named = _token.digest == _digest(which), "that is the one given"
    elif which.isascii() and which.isdigit():
        chosen, named = _token.id == min(int(which[:19]), 2**62), f"with the id {which}"
    else:
        chosen, named = _token.user_name == which, f"of a user {which!r}"
    ids = set(connection.scalars(sa.select(_token.id).where(chosen, _token.revoked_at.is_(None))))
    if not ids:
        raise MetranaValidationError(f"there is no live token {named}. `metrana tokens list` shows them.")
    connection.execute(sa.update(tokens).where(_token.id.in_(ids)).values(revoked_at=now_micros() // 1000))
    return [token for token in list_tokens(connection) if token.id in ids]


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
