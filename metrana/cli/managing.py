"""The commands that serve, fill and tidy a store."""

import shlex
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

import metrana
from metrana.cli import options
from metrana.cli.terminal import counted, harmless, harmless_lines
from metrana.housekeeping import NOTES_PATH
from metrana.store.location import StoreLocation, offline_folder
from metrana.write.sending.folder_sync import FolderSync


@click.command()
@options.store
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, show_default=True, help="0 for any.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="Another name that leads here. Repeatable.")
def ui(store: str | None, host: str, port: int, no_browser: bool, allow_host: tuple[str, ...]) -> None:
    """Open a store in the browser.

    It serves the portal and the JSON API until Ctrl-C. Any host but loopback demands a token: $METRANA_TOKEN, else a
    random one. The printed link holds it. Only the page that it opens, and the link for editing that it prints, can
    change anything: a run's tags and notes.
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
@click.option("--from", "folder", metavar="FOLDER", help="An offline folder.  [default: $METRANA_OFFLINE]")
@click.option("--follow", is_flag=True, help="Go on storing what comes to the folder, until Ctrl-C.")
@click.option("--allow-gaps", is_flag=True, help="Store a run's rest even if an earlier part is damaged or gone.")
def sync(store: str | None, folder: str | None, follow: bool, allow_gaps: bool) -> None:
    """Store what offline jobs wrote, or what was spooled while the store was away."""
    path = offline_folder() if folder is None else Path(folder).expanduser().absolute()
    if follow:
        if path is None:
            raise click.UsageError("--follow needs --from FOLDER")
        _follow(path, StoreLocation.of(store), allow_gaps)
        return
    report = metrana.sync(store, folder=path, allow_gaps=allow_gaps)
    if report.batches:
        where = f" in {StoreLocation.of(store)}" if path else ""
        click.echo(harmless(f"Stored {counted(report.points, 'point')} of {', '.join(report.runs)}{where}."))
    elif not report.left:
        click.echo("Nothing was waiting.")
    if report.left:
        heading = f"some data is still in the {'folder' if path else 'spool'}:"
        raise click.ClickException("\n  ".join([heading, *map(harmless, report.left)]))


def _follow(folder: Path, location: StoreLocation, allow_gaps: bool) -> None:
    """Prints each run's name once, and each problem when it begins."""
    runs, problems = set[str](), tuple[str, ...]()
    with closing(FolderSync(folder, location, allow_gaps=allow_gaps)) as syncing, suppress(KeyboardInterrupt):
        click.echo(harmless(f"Following {folder} into {location}. Ctrl-C ends it."))
        for report in syncing.follow():
            for name in (name for name in report.runs if name not in runs):
                click.echo(harmless(f"Storing {name}."))
            for problem in (problem for problem in report.left if problem not in problems):
                click.echo(harmless(f"Waiting: {problem}"), err=True)
            runs, problems = runs.union(report.runs), report.left


@click.command()
@click.argument("run")
@click.argument("tags", nargs=-1)
@click.option("--remove", metavar="TAG", multiple=True, help="Take this tag away. Repeatable.")
@options.scope
def tag(run: str, tags: tuple[str, ...], remove: tuple[str, ...], **scope: Any) -> None:
    """Add tags to a run, and print all that it has."""
    if tags or remove:
        metrana.tag_run(run, tags, remove=remove, **scope)
    for one in sorted(_attributes(run, scope).get("sys/tags", ())):
        click.echo(harmless(one))


@click.command()
@click.argument("run")
@click.argument("text", required=False)
@options.scope
def note(run: str, text: str | None, **scope: Any) -> None:
    """Replace a run's notes, or with no TEXT print them. An empty TEXT removes them."""
    if text is not None:
        metrana.set_notes(run, text, **scope)
    elif notes := _attributes(run, scope).get(NOTES_PATH):
        click.echo(harmless_lines(notes))


def _attributes(run: str, scope: dict[str, Any]) -> dict[str, Any]:
    from metrana.query import QueryClient

    with QueryClient(**scope) as client:
        return client.list_run_attributes(run)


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
@click.argument("new_name")
@click.option("--rl-step", type=int, metavar="N", help="The last RL step to take.  [default: all]")
@options.scope
def fork(run: str, new_name: str, rl_step: int | None, **scope: Any) -> None:
    """Make a new run from a run's history, for a job to resume."""
    metrana.init(new_name, fork_from=run, fork_at_rl_step=rl_step, provenance=False, **scope).close("interrupted")
    click.echo(harmless(f"Forked {run} as {new_name}."))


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


COMMANDS = [ui, demo, sync, upgrade, tag, note, rename, fork, delete, vacuum]
