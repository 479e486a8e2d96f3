"""Options that several commands take."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

Ends = tuple[int | None, int | None]


class _Range(click.ParamType):
    """`FROM:TO` with either end left out, as a pair."""

    name = "FROM:TO"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Ends:
        try:
            low, high = (int(end) if end.strip() else None for end in value.split(":"))
        except ValueError:
            self.fail(f"{value!r} is not a range such as 10:20, 10: or :", param, ctx)
        return low, high


RANGE = _Range()
COUNT = click.IntRange(min=0)


def together(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


store = click.option(
    "--store", metavar="PATH|URL", help="SQLite file, Postgres or server.  [default: $METRANA_URL, else ./metrana.db]"
)
project = together(
    click.option("--project", "project_name", metavar="NAME", default="default", show_default=True),
    click.option("--workspace", "workspace_name", metavar="NAME", default="default", show_default=True),
)
scope = together(store, project)
output_format = click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table", show_default=True
)
filter = click.option("--filter", metavar="CONDITION", help="Such as 'attr(map) == \"maze\"'.")
evaluation = click.option("--evaluation", is_flag=True, default=None, help="Read evaluation, not training.")
max_episodes = click.option(
    "--max-episodes", type=int, default=200_000, show_default=True, metavar="N", help="Beyond this, read a sample."
)
table = together(
    filter,
    click.option("--order-by", metavar="ORDERING", help="Such as 'attr(seed) DESC', or a summary with DESC or ASC."),
    click.option("-a", "--attribute", "attributes", metavar="PATH", multiple=True, help="A column. Repeatable."),
    click.option(
        "-s", "--summary", "summaries", metavar="SUMMARY", multiple=True, help="A column: SERIES:FUNCTION. Repeatable."
    ),
    click.option(
        "-n", "--limit", type=COUNT, metavar="N", help="Most rows to print.  [default: 50 in a table, else all]"
    ),
    click.option("--skip", type=COUNT, metavar="N", default=0, help="Rows to pass over first."),
)
anchors = together(
    click.option("--episode", type=COUNT, metavar="N", help="At this episode.  [default: the latest]"),
    click.option("--rl-step", type=COUNT, metavar="N", help="At this RL step."),
)
ranges = together(
    click.option("--episodes", type=RANGE, help="Over these episodes. Both ends count, and either may be left out."),
    click.option("--rl-steps", type=RANGE, help="Over these RL steps."),
)
ended_in = click.option("--ended-in", type=RANGE, help="Only the episodes that ended in these RL steps.")
other_axes = together(
    click.option("--total-steps", type=RANGE, help="Over these total environment steps."),
    click.option("--wall-time", type=RANGE, help="Over these seconds since the run began."),
)
buckets = together(
    click.option("--buckets", "buckets_count", type=int, metavar="N", help="Most buckets on the x axis."),
    click.option("--bucket-width", type=float, metavar="W", help="A fixed width instead."),
)


def timeline(**given: Any) -> Any:
    """The one anchor or range among these options, or None."""
    from metrana import query

    chosen = {name: value for name, value in given.items() if value is not None}
    if not chosen:
        return None
    if len(chosen) > 1:
        raise click.UsageError(f"give only one of {' and '.join('--' + name.replace('_', '-') for name in chosen)}")
    ((name, value),) = chosen.items()
    kinds: dict[str, Any] = {
        "episode": query.Episode,
        "rl_step": query.RLStep,
        "episodes": query.EpisodeRange,
        "rl_steps": query.RLStepRange,
        "steps": query.StepRange,
        "total_steps": query.TotalStepRange,
        "wall_time": query.WallTimeRange,
    }
    return kinds[name](*value) if isinstance(value, tuple) else kinds[name](value)
