"""The command that names what broke a training, and its part in `watch`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from metrana.cli import options
from metrana.cli.terminal import harmless

if TYPE_CHECKING:
    from metrana.query import QueryClient

ALARM = 3  # the exit status for a fault; click uses 1 and 2 for errors
# A live run is diagnosed again once it has grown by this factor. A smaller one finds a fault sooner, and costs more.
_GROWTH = 1.05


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
@click.option(
    "--max-episodes", type=int, default=200_000, show_default=True, metavar="N", help="Beyond this, read a sample."
)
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


class FaultWatcher:
    """Diagnoses a run as it grows, and tells each fault once."""

    def __init__(self, client: QueryClient, run: str, max_episodes: int) -> None:
        self._client, self._run, self._max_episodes = client, run, max_episodes
        self._next_look = 0.0  # an RL step
        self._suspected: set[str] = set()
        self._told = {"change", "non_finite"}  # `watch` has rules of its own for a fall and for a NaN

    def look(self, *, is_last: bool) -> list[dict[Any, Any]]:
        """The new faults, as rows of `findings`.

        Each look is another chance of a false alarm, so until the last one a fault must show twice in a row.
        """
        latest = self._client.get_rl_info(self._run).latest_rl_step or 0
        if latest < self._next_look and not is_last:
            return []
        self._next_look = max(latest * _GROWTH, latest + 1)
        findings = self._client.diagnose(self._run, max_episodes=self._max_episodes).findings
        faults = [one for one in findings.to_dict("records") if one["severity"] == "fault"]
        news = [
            one for one in faults if one["check"] not in self._told and (is_last or one["check"] in self._suspected)
        ]
        self._suspected = {one["check"] for one in faults}
        self._told |= {one["check"] for one in news}
        return news
