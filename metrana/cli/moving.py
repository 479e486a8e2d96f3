"""The commands that move runs in, out and between stores."""

from collections.abc import Iterable
from typing import Any

import click

from metrana import transfer
from metrana.cli import options
from metrana.cli.terminal import counted, harmless

# Reading these from `transfer` would load pandas for every command.
IMPORT_FORMATS = ("tune", "monitor", "tensorboard", "phantom", "table", "evaluations", "verl", "trl")
EXPORT_FORMATS = ("parquet", "csv")

_runs = click.option("--run", "runs", metavar="NAME", multiple=True, help="Repeatable.  [default: the whole project]")
_replace = click.option("--replace", is_flag=True, help="Delete an existing run of the same name first.")


def _roles(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str] | None:
    columns = {}
    for pair in pairs:
        role, equals, name = pair.partition("=")
        if not equals or role in columns:
            raise click.BadParameter(f"{pair!r}: give each role once, as ROLE=NAME")
        columns[role] = name
    return columns or None


def _report(results: "Iterable[transfer.Transferred]", verb: str) -> None:
    lines = [f"{harmless(result.run)}: {counted(result.points, 'point')} {verb}" for result in results]
    click.echo("\n".join(lines) or "There are no runs.")


@click.command("import")
@click.argument("path")
@click.option("--run-name", metavar="NAME", help="[default: the folder's name]")
@click.option("--experiment", "experiment_name", metavar="NAME")
@click.option("--format", type=click.Choice(IMPORT_FORMATS), help="[default: detected]")
@click.option(
    "--column",
    "columns",
    metavar="ROLE=NAME",
    multiple=True,
    callback=_roles,
    help="The table's column for a role, such as episode=ep; ROLE= says that there is none. Repeatable.",
)
@click.option("--label", "labels", metavar="NAME", multiple=True, help="A column that holds a label. Repeatable.")
@click.option("--metric", "metrics", metavar="NAME", multiple=True, help="A column that holds a metric. Repeatable.")
@click.option("--separator", metavar="CHARACTER", help="[default: detected]")
@click.option("--decimal", metavar="CHARACTER", help="[default: detected]")
@click.option("--encoding", metavar="NAME", help="[default: UTF-8, 16 or 32]")
@_replace
@options.scope
def import_(path: str, **given: Any) -> None:
    """Import a log file, or a tree of them.

    It reads the logs of Stable-Baselines3, Ray Tune, TensorBoard, W&B, Spinning Up, Transformers, TRL, verl
    and Phantom, and CSV, JSON or Parquet tables. A second import adds only what is new.
    """
    _report(transfer.import_path(path, **given), "added")


@click.command()
@click.argument("path")
@_runs
@click.option("--format", type=click.Choice(EXPORT_FORMATS), help="[default: csv for *.csv, else parquet]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export.")
@options.scope
def export(path: str, runs: tuple[str, ...], **given: Any) -> None:
    """Export runs to a Parquet folder or a CSV file."""
    _report(transfer.export_runs(list(runs) or None, path, **given), "written")


@click.command()
@click.argument("source")
@click.argument("destination")
@_runs
@_replace
@options.project
def copy(source: str, destination: str, runs: tuple[str, ...], **given: Any) -> None:
    """Copy runs from one store to another.

    Each store is a SQLite file or a Postgres URL.
    """
    _report(transfer.copy_runs(list(runs) or None, source, destination, **given), "copied")


COMMANDS = [import_, export, copy]
