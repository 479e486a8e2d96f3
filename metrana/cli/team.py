"""The commands that run a team's server, and say who may use it."""

from pathlib import Path

import click

from metrana.cli import options
from metrana.cli.terminal import harmless
from metrana.housekeeping import changing
from metrana.model.limits import MAX_SCOPE_NAME_LENGTH
from metrana.model.text import TOKEN_PREFIX
from metrana.store import tokens as stored
from metrana.store.access import open_for_reading
from metrana.store.location import StoreLocation
from metrana.write.calls.validation import check_name

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_database = click.option(
    "--store", metavar="PATH|URL", help="A SQLite file or a Postgres URL.  [default: $METRANA_URL, else ./metrana.db]"
)


@click.command()
@_database
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, show_default=True, help="0 for any.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", default=1, show_default=True, help="Processes.")
@click.option("--certificate", type=_FILE, help="Serve HTTPS with this certificate, in PEM form.")
@click.option("--key", type=_FILE, help="The certificate's private key, if it has a file of its own.")
def serve(store: str | None, host: str, port: int, workers: int, certificate: Path | None, key: Path | None) -> None:
    """Serve a store to a team, for logging and for queries.

    Every request needs a token from `metrana tokens create`, the portal's too. Jobs and clients then set METRANA_URL
    to this server, and METRANA_TOKEN.
    """
    from metrana.server.team import serve_team

    if key is not None and certificate is None:
        raise click.UsageError("--key needs --certificate")
    serve_team(store, host=host, port=port, workers=workers, certificate=certificate, key=key)


@click.group()
def tokens() -> None:
    """Say who may use `metrana serve`.

    These commands work on the database itself, and a running server follows them at once.
    """


@tokens.command()
@click.argument("user")
@click.option("--write", is_flag=True, help="May also log runs, and change the user's own.")
@click.option("--admin", is_flag=True, help="May also change anybody's runs.")
@click.option("--workspace", metavar="NAME", help="Only in this workspace.  [default: all]")
@_database
def create(user: str, write: bool, admin: bool, workspace: str | None, store: str | None) -> None:
    """Print a new token for a user. It cannot be shown again."""
    check_name("USER", user, MAX_SCOPE_NAME_LENGTH)
    if user.isdigit() or user.startswith(TOKEN_PREFIX):
        raise click.BadParameter("it would be taken for a token, or for a token's id", param_hint="USER")
    if workspace is not None:
        check_name("--workspace", workspace, MAX_SCOPE_NAME_LENGTH)
    grant = stored.Grant(user, "admin" if admin else "write" if write else "read", workspace)
    with changing(StoreLocation.of(store), create=True) as engine, engine.begin() as connection:
        token = stored.create_token(connection, grant)
    click.echo(token)


@tokens.command("list")
@options.output_format
@_database
def list_(output_format: str, store: str | None) -> None:
    """List the tokens, without their secrets."""
    import pandas as pd

    from metrana.cli.output import print_frame

    engine = open_for_reading(StoreLocation.of(store))
    with engine.connect() as connection:
        frame = pd.DataFrame(stored.list_tokens(connection), columns=stored.StoredToken._fields)
    engine.dispose()
    for time in ("created_at", "revoked_at"):
        frame[time] = pd.to_datetime(frame[time], unit="ms", utc=True)
    print_frame(frame, output_format)


@tokens.command()
@click.argument("which", metavar="ID|USER|TOKEN")
@_database
def revoke(which: str, store: str | None) -> None:
    """Revoke one token, or all of a user's. Their runs stay theirs."""
    with changing(StoreLocation.of(store)) as engine, engine.begin() as connection:
        revoked = stored.revoke_tokens(connection, check_name("ID|USER|TOKEN", which))
    for token in revoked:
        click.echo(harmless(f"Revoked token {token.id} of {token.user}."))


COMMANDS = [serve, tokens]
