"""The commands that serve, fill and tidy a store."""

import shlex
from typing import Any

import click

import metrana
from metrana.cli import options
from metrana.cli.terminal import counted, harmless
from metrana.store.location import StoreLocation


@click.command()
@options.store
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, show_default=True, help="0 for any.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="Another name that leads here. Repeatable.")
def ui(store: str | None, host: str, port: int, no_browser: bool, allow_host: tuple[str, ...]) -> None:
    """Open a store in the browser.

    It serves the portal and the JSON API, read-only, until Ctrl-C. Any host but loopback demands a token:
    $METRANA_TOKEN, else a random one. The printed link holds it.
    """
    from metrana.server import serve

    serve(store, host=host, port=port, open_browser=not no_browser, allowed_hosts=allow_host, wait=True)


@click.command()
@options.scope
def demo(**scope: Any) -> None:
    """Fill a store with a few short trainings.

    They are a CartPole sweep, a game of two agents and a toy language model. It takes seconds, and needs only the
    gymnasium extra; with the video extra, some episodes get a film. Runs that are already there stay as they are.
    """
    from metrana.cli import demo_runs

    for name in [*demo_runs.TOYS, *demo_runs.RUNS]:
        try:
            demo_runs.train(name, **scope)
        except metrana.MetranaRunAlreadyExistsError:
            click.echo(f"{name}: already there")
        else:
            click.echo(f"{name}: trained")
    where = "" if scope["store"] is None else f" --store {shlex.quote(str(StoreLocation.of(scope['store'])))}"
    click.echo(f"\nThe return of {demo_runs.FAULTY_RUN!r} dips after RL step {demo_runs.FAULTY_UPDATES.start}.")
    click.echo(harmless(f"To find out why: metrana ui{where}"))


@click.command()
@options.store
def sync(store: str | None) -> None:
    """Store what was spooled while the database was away."""
    report = metrana.sync(store)
    if report.batches:
        click.echo(harmless(f"Stored {counted(report.points, 'point')} of {', '.join(report.runs)}."))
    elif not report.left:
        click.echo("Nothing was waiting.")
    if report.left:
        raise click.ClickException("\n  ".join(["some data is still in the spool:", *map(harmless, report.left)]))


@click.command()
@click.argument("run")
@click.argument("new_name")
@options.scope
def rename(run: str, new_name: str, **scope: Any) -> None:
    """Rename a run and its siblings."""
    metrana.rename_run(run, new_name, **scope)
    click.echo(harmless(f"Renamed {run} to {new_name}."))


@click.command()
@click.argument("run")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="Delete it even if it is still running.")
@options.scope
def delete(run: str, yes: bool, force: bool, **scope: Any) -> None:
    """Delete a run and its siblings, for good."""
    if not yes:
        question = f"Delete {run} and its siblings from {StoreLocation.of(scope['store'])}?"
        click.confirm(harmless(question), abort=True, err=True)
    names = metrana.delete_run(run, force=force, **scope)
    click.echo(harmless(f"Deleted {', '.join(names)}. To give the space back to the disk: metrana vacuum"))


@click.command()
@options.store
def vacuum(store: str | None) -> None:
    """Give a store's unused space back to the disk."""
    click.echo(f"Freed {metrana.reclaim_space(store) / 1e6:,.1f} MB.")


@click.command()
@options.store
def upgrade(store: str | None) -> None:
    """Bring a store to the current format.

    An older store can be read as it is, and logging to it upgrades it too. Stopped half-way, this changes nothing.
    """
    upgraded = metrana.upgrade(store, progress=True)
    click.echo(harmless(f"{StoreLocation.of(store)} {'now has' if upgraded else 'already has'} the current format."))


COMMANDS = [ui, demo, sync, upgrade, rename, delete, vacuum]
