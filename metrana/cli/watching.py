"""The command that follows a run or a project."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from metrana.cli import options
from metrana.cli.diagnosing import ALARM
from metrana.cli.terminal import harmless, harmless_lines
from metrana.model.errors import MetranaStoreError, QueryNotFoundError, RefusedError

if TYPE_CHECKING:
    from metrana.alerts.faults import RunWatcher
    from metrana.alerts.ledger import Ledger
    from metrana.alerts.project import ProjectWatcher
    from metrana.query import QueryClient

_IDLE_RATIO = 4  # a watcher rests this many times as long as it works, so that it does not slow the training


@click.command()
@click.argument("run", required=False)
@click.argument("series", default="episode_reward")
@options.filter
@options.evaluation
@options.max_episodes
@options.scope
@click.option(
    "--webhook", envvar="METRANA_WEBHOOK", metavar="URL", help="Post alerts here.  [default: $METRANA_WEBHOOK]"
)
@click.option("--command", metavar="COMMAND", help="Run this for each alert, which is on its standard input.")
@click.option(
    "--silence",
    type=click.FloatRange(min=0),
    default=1800,
    show_default=True,
    metavar="SECONDS",
    help="How long a running run may log nothing. 0 for ever.",
)
@click.option("--fail", is_flag=True, help=f"Exit with status {ALARM} at a fault, or a run that failed or crashed.")
@click.option(
    "--interval", type=click.FloatRange(0.01, 86_400), default=10, show_default=True, help="Seconds between looks."
)
@click.option(
    "--wait", type=click.FloatRange(min=0), default=0, metavar="SECONDS", help="How long to wait for the run to begin."
)
@click.option("--once", is_flag=True, help="Look once, and end.")
def watch(
    run: str | None,
    series: str,
    filter: str | None,
    evaluation: bool | None,
    max_episodes: int,
    webhook: str | None,
    command: str | None,
    silence: float,
    fail: bool,
    interval: float,
    wait: float,
    once: bool,
    **where: Any,
) -> None:
    """Follow a run until it ends, or a whole project, and tell each new finding once.

    With no RUN, or with a webhook or a command, it tells only of faults, crashes and silences.

    \b
    metrana watch --project sweep --webhook "$SLACK_URL"
    python train.py & metrana watch ppo-1 --wait 60 --fail
    [ $? = 3 ] && kill $!
    """
    from metrana.alerts.destinations import Command, Destination, Webhook
    from metrana.alerts.faults import RunWatcher
    from metrana.alerts.ledger import Ledger
    from metrana.alerts.project import ProjectWatcher

    destinations: list[Destination] = [Webhook(webhook)] if webhook else []
    destinations += [Command(command)] if command else []
    with _client_once_begun(run, where, time.monotonic() + wait) as client:

        def watch_run(name: str) -> RunWatcher:
            return RunWatcher(client, name, series, filter, evaluation, max_episodes)

        def rest(began: float) -> None:
            time.sleep(max(interval, _IDLE_RATIO * (time.monotonic() - began)))

        if run is not None and not destinations:
            _follow_run(client, run, watch_run(run), None if once else rest, fail)
            return
        subject = str(client._reader.location), where["workspace_name"], where["project_name"], run
        with closing(Ledger(subject, destinations)) as ledger:
            _raise_alerts(ProjectWatcher(client, ledger, watch_run, silence, run), ledger, None if once else rest, fail)


def _follow_run(
    client: QueryClient, run: str, watcher: RunWatcher, rest: Callable[[float], None] | None, fail: bool
) -> None:
    has_warned = False
    while True:
        began, status = time.monotonic(), client.list_run_attributes(run)["sys/status"]
        findings = watcher.look(is_live=status == "running")
        for one in findings:
            click.echo(harmless_lines(one.text) + "\n")
        if fail and any(one.check for one in findings):
            raise click.exceptions.Exit(ALARM)
        if status != "running" or rest is None:
            break
        if watcher.changes.missing and not has_warned:
            click.echo(f"Waiting: {harmless(str(watcher.changes.missing))}", err=True)
            has_warned = True
        rest(began)
    has_died = fail and status in ("failed", "crashed")
    if watcher.changes.missing and status != "running" and not has_died:
        raise watcher.changes.missing
    click.echo(f"The run is {status}.", err=True)
    if has_died:
        raise click.exceptions.Exit(ALARM)


def _raise_alerts(watcher: ProjectWatcher, ledger: Ledger, rest: Callable[[float], None] | None, fail: bool) -> None:
    """It outlasts a store or a destination that is away."""
    known_problems: list[str] = []
    while True:
        began, problems, has_alerted = time.monotonic(), ledger.send(), False
        try:
            for alert in watcher.look():
                click.echo(harmless_lines(alert.text) + "\n")
                problems, has_alerted = problems or ledger.send(), True
        except MetranaStoreError as error:
            if rest is None or isinstance(error, RefusedError):
                raise
            problems.append(str(error))
        for problem in (problem for problem in problems if problem not in known_problems):
            click.echo(f"Warning: {harmless(problem)}. No alert is lost: the next look tries again.", err=True)
        if fail and has_alerted:
            raise click.exceptions.Exit(ALARM)
        if rest is None or (watcher.is_over and not problems):
            raise click.exceptions.Exit(1 if problems else 0)
        known_problems = problems
        rest(began)


def _client_once_begun(run: str | None, where: dict[str, Any], deadline: float) -> QueryClient:
    from metrana.query import QueryClient

    while True:
        client = None
        try:
            client = QueryClient(**where)
            if run is not None:
                client.get_rl_info(run)
            return client
        except (MetranaStoreError, QueryNotFoundError):
            if client is not None:
                client.close()
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.5)
