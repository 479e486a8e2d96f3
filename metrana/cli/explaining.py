"""The commands that find and explain the changes of a run."""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING, Any

import click

from metrana.cli import options
from metrana.cli.terminal import harmless
from metrana.model.errors import MetranaStoreError, QueryNotFoundError

if TYPE_CHECKING:
    from metrana.query import QueryClient

ALARM = 3  # the exit status of `watch --fail`; click uses 1 and 2 for errors
_IDLE_RATIO = 4  # a watcher rests this many times as long as it works, so that it does not slow the training

_what = options.together(
    click.argument("run"),
    click.argument("series", default="episode_reward"),
    options.filter,
    click.option("--evaluation", is_flag=True, default=None, help="Read evaluation, not training."),
    click.option(
        "--max-episodes", type=int, default=200_000, show_default=True, metavar="N", help="Beyond this, read a sample."
    ),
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


@click.command()
@_what
@click.option(
    "--fail",
    is_flag=True,
    help=f"Exit with status {ALARM} at a NaN, a fall that lasts, or a run that failed or crashed.",
)
@click.option(
    "--interval", type=click.FloatRange(0.01, 86_400), default=10, show_default=True, help="Seconds between looks."
)
@click.option(
    "--wait", type=click.FloatRange(min=0), default=0, metavar="SECONDS", help="How long to wait for the run to begin."
)
@click.option("--once", is_flag=True, help="Look once, and end.")
def watch(
    run: str,
    series: str,
    filter: str | None,
    evaluation: bool | None,
    max_episodes: int,
    fail: bool,
    interval: float,
    wait: float,
    once: bool,
    **where: Any,
) -> None:
    """Follow a run until it ends, and print each new finding and its first NaN.

    \b
    python train.py & metrana watch ppo-1 --wait 60 --fail
    [ $? = 3 ] && kill $!
    """
    from metrana.explain.watching import Watcher

    with _client_once_begun(run, where, time.monotonic() + wait) as client:
        watcher = Watcher(client.scoped(evaluation=evaluation)._reader, run, series, filter, max_episodes)
        has_warned = False
        while True:
            began, status = time.monotonic(), client.list_run_attributes(run)["sys/status"]
            news = watcher.look(is_live=status == "running")
            for one in news:
                click.echo("\n".join(map(harmless, one.text.split("\n"))) + "\n")
            if fail and any(one.is_fatal for one in news):
                raise click.exceptions.Exit(ALARM)
            if status != "running" or once:
                break
            if watcher.missing and not has_warned:
                click.echo(f"Waiting: {harmless(str(watcher.missing))}", err=True)
                has_warned = True
            time.sleep(max(interval, _IDLE_RATIO * (time.monotonic() - began)))
    has_died = fail and status in ("failed", "crashed")
    if watcher.missing and status != "running" and not has_died:
        raise watcher.missing
    click.echo(f"The run is {status}.", err=True)
    if has_died:
        raise click.exceptions.Exit(ALARM)


def _client_once_begun(run: str, where: dict[str, Any], deadline: float) -> QueryClient:
    while True:
        client = None
        try:
            client = _client(**where)
            client.get_rl_info(run)
            return client
        except (MetranaStoreError, QueryNotFoundError):
            if client is not None:
                client.close()
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.5)


COMMANDS = [explain, changes, watch]
