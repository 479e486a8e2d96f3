"""The commands that find and explain the changes of a run."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from metrana.cli import options
from metrana.cli.terminal import harmless

if TYPE_CHECKING:
    from metrana.query import QueryClient


_what = options.together(
    click.argument("run"),
    click.argument("series", default="episode_reward"),
    options.filter,
    options.evaluation,
    options.max_episodes,
    options.scope,
)


def _client(store: str | None, project_name: str, workspace_name: str) -> QueryClient:
    from metrana.query import QueryClient

    return QueryClient(store, project_name=project_name, workspace_name=workspace_name)


@click.command()
@_what
@click.option(
    "--at", "--rl-steps", type=options.RANGE, help="The RL steps to explain.  [default: the most marked change]"
)
@click.option("--baseline", type=options.RANGE, help="The RL steps to compare with.  [default: the recent past]")
@click.option("-n", "--max-findings", type=int, default=3, show_default=True, metavar="N")
@click.option("--plot", type=click.Path(dir_okay=False), metavar="FILE.png", help="Also save a figure.")
@click.option("--format", "output_format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def explain(
    run: str,
    series: str,
    at: Any,
    baseline: Any,
    plot: str | None,
    output_format: str,
    store: str | None,
    project_name: str,
    workspace_name: str,
    **given: Any,
) -> None:
    """Say why a run's return changed.

    SERIES is any result of an episode, or a run-level series; by default episode_reward.

    \b
    metrana explain ppo-1
    metrana explain ppo-1 success --at 412:430 --plot why.png
    """
    ranges = {"at": options.timeline(rl_steps=at), "baseline": options.timeline(rl_steps=baseline)}
    with _client(store, project_name, workspace_name) as client:
        found = client.explain(run, series, **ranges, **given)
    if output_format == "json":
        click.echo(json.dumps(found.to_dict(), indent=2))
    else:
        click.echo("\n".join(map(harmless, found.sentences)))
    if plot:
        figure = found.plot()
        try:
            figure.savefig(plot)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--plot") from None


@click.command()
@_what
@options.output_format
def changes(
    run: str, series: str, output_format: str, store: str | None, project_name: str, workspace_name: str, **given: Any
) -> None:
    """List a run's dips, lasting drops and jumps."""
    from metrana.cli.output import print_frame

    with _client(store, project_name, workspace_name) as client:
        found = client.find_changes(run, series, **given)
    print_frame(found.drop(columns=["series", "text"]) if output_format == "table" else found, output_format)
    if found.attrs["sampled"] < 1:
        click.echo(f"From a sample of {found.attrs['episodes']:,} episodes. --max-episodes reads more.", err=True)


COMMANDS = [explain, changes]
