"""The command that names what broke a training."""

from __future__ import annotations

import json

import click

from metrana.cli import options
from metrana.cli.terminal import harmless

ALARM = 3  # the exit status for a fault; click uses 1 and 2 for errors


def _signals(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if wrong := [one for one in given if "=" not in one]:
        raise click.BadParameter(f"{wrong[0]!r} is not ROLE=NAME, such as kl=my/name")
    return {role: name for role, _, name in (one.partition("=") for one in given)}


@click.command()
@click.argument("run")
@click.option(
    "--against", multiple=True, metavar="RUN", help="A run to compare with. Repeatable.  [default: its seeds]"
)
@click.option(
    "--signal",
    "signals",
    multiple=True,
    metavar="ROLE=NAME",
    callback=_signals,
    help="The series of a role. Repeatable.",
)
@click.option("--timeline", is_flag=True, help="Also print what happened, in order.")
@options.max_episodes
@options.scope
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def diagnose(
    run: str,
    against: tuple[str, ...],
    signals: dict[str, str],
    timeline: bool,
    max_episodes: int,
    output_format: str,
    store: str | None,
    project_name: str,
    workspace_name: str,
) -> None:
    """Name what broke a training. The exit status is 3 if there is a fault.

    \b
    metrana diagnose ppo-1
    metrana diagnose ppo-1 --against ppo-0 --signal kl=my/kl --timeline
    """
    from metrana.query import QueryClient

    with QueryClient(store, project_name=project_name, workspace_name=workspace_name) as client:
        found = client.diagnose(run, against=list(against) or None, signals=signals, max_episodes=max_episodes)
    if output_format == "json":
        click.echo(json.dumps(found.to_dict(), indent=2))
    else:
        events = [f"{one.rl_step:>8}  {one.text}" for one in found.timeline.itertuples()] if timeline else []
        click.echo("\n".join(map(harmless, [*found.sentences, *(["", "Timeline:"] if events else []), *events])))
    if found.has_fault:
        raise click.exceptions.Exit(ALARM)
