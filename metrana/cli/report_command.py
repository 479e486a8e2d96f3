"""The command that writes a run's report."""

import re
from pathlib import Path
from typing import Any

import click

from metrana.cli import options
from metrana.cli.terminal import harmless


@click.command()
@click.argument("run")
@click.option("-o", "--output", type=click.Path(dir_okay=False), metavar="FILE", help="[default: RUN.html]")
@click.option("--series", metavar="NAME", help="The episode result to go by.  [default: episode_reward]")
@click.option(
    "--episodes", type=click.IntRange(0, 100), default=5, show_default=True, metavar="N", help="How many of the worst."
)
@options.scope
def report(run: str, output: str | None, series: str | None, episodes: int, **scope: Any) -> None:
    """Write a run's report, as one HTML file.

    It holds the curves, the findings on each change and the worst episodes, and opens in any browser, offline.
    """
    from metrana.query import QueryClient
    from metrana.report import report_of

    with QueryClient(**scope) as client:
        document = report_of(client, run, series=series, episodes=episodes)
    path = Path(output or re.sub(r"[^\w.-]+", "_", run).lstrip(".")[:60] + ".html")
    path.write_text(document, encoding="utf-8")
    click.echo(harmless(f"Wrote {path}."))
