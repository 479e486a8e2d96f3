"""The commands that query a store."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metrana.cli import options
from metrana.cli.terminal import harmless

if TYPE_CHECKING:
    from pandas import DataFrame

    from metrana.query import QueryClient

_TABLE_ROWS = 50
_NON_FINITE_WORDS = {"nan": "nan", "inf": "inf", "neg_inf": "-inf"}


def _prints_a_frame(query: Callable[..., DataFrame]) -> Callable[..., None]:
    """Open the store, pass `query` the client, and print the frame that it returns."""

    @options.scope
    @options.output_format
    @click.option("--evaluation/--training", default=None, help="Read only evaluation data, or only training data.")
    @functools.wraps(query)
    def command(store: str | None, project_name: str, workspace_name: str, output_format: str, **given: Any) -> None:
        from metrana.cli.output import print_frame
        from metrana.query import QueryClient

        evaluation = given.pop("evaluation")
        if output_format == "table" and given.get("limit", 0) is None:
            given["limit"] = _TABLE_ROWS
        with QueryClient(store, project_name=project_name, workspace_name=workspace_name) as client:
            frame = query(client.scoped(evaluation=evaluation), **given)
        print_frame(frame, output_format)

    return command


def _columns(client: QueryClient, run: str, attributes: tuple[str, ...], summaries: tuple[str, ...]) -> dict[str, Any]:
    from metrana.query import AttributeFilter, MetricFilter

    if attributes or summaries:
        return {"attributes": list(attributes), "series_summaries": list(summaries)}
    has_results = client.list_rl_env_metric_definitions(run, scales=["EPISODE"])
    results = MetricFilter(scales="EPISODE", functions="avg") if has_results else None
    return {"attributes": AttributeFilter(), "series_summaries": results}


@click.command()
@click.option("--experiment", metavar="NAME", help="Only this experiment's runs.")
@click.option("--siblings", "include_siblings", is_flag=True, help="Also the runs of rewound or displaced data.")
@options.table
@_prints_a_frame
def runs(
    client: QueryClient, attributes: tuple[str, ...], summaries: tuple[str, ...], limit: int | None, **given: Any
) -> DataFrame:
    """List the runs, newest first.

    \b
    metrana runs -a config/lr -s episode_reward:final --order-by 'episode_reward:final DESC'
    metrana runs --filter 'attr(sys/status) == "crashed"'
    """
    return client.fetch_runs(attributes=list(attributes), series_summaries=list(summaries), max_runs=limit, **given)


@click.command()
@click.argument("run")
@click.option("--metrics", is_flag=True, help="List the environments' metrics instead.")
@click.option("--attributes", is_flag=True, help="List the environments' attributes instead.")
@_prints_a_frame
def info(client: QueryClient, run: str, metrics: bool, attributes: bool) -> DataFrame:
    """Show how far a run has come, or what it has logged."""
    from pandas import DataFrame

    if metrics and attributes:
        raise click.UsageError("give only one of --metrics and --attributes")
    if metrics:
        series = client.list_rl_env_metric_definitions(run)
        rows = [(metric.metric_name, str(metric.scale), list(metric.label_keys)) for metric in series]
        return DataFrame(rows, columns=["metric", "scale", "label_keys"])
    if attributes:
        paths = client.list_rl_env_attribute_definitions(run)
        return DataFrame([(attribute.path, str(attribute.kind)) for attribute in paths], columns=["path", "kind"])
    summary = client.get_rl_info(run)
    fields = ("environments_count", "latest_episode", "latest_rl_step")
    return DataFrame([{"run": run} | {field: getattr(summary, field) for field in fields}])


@click.command()
@click.argument("run")
@options.anchors
@options.ranges
@click.option("--exact", is_flag=True, help="Stay at the episode or RL step, even if its episode has not ended.")
@click.option("--per-episode", is_flag=True, help="A row for each episode there, with its own attributes.")
@options.ended_in
@options.table
@_prints_a_frame
def envs(
    client: QueryClient,
    run: str,
    exact: bool,
    per_episode: bool,
    ended_in: options.Ends | None,
    attributes: tuple[str, ...],
    summaries: tuple[str, ...],
    limit: int | None,
    filter: str | None,
    order_by: str | None,
    skip: int,
    **when: Any,
) -> DataFrame:
    """List a run's environments.

    Each row describes the last episode that the environment had completed at that point, or pools a range. Without -a
    or -s the columns are all attributes and all episode results.

    \b
    metrana envs ppo-1 --rl-step 40 --order-by 'episode_reward:avg ASC'
    """
    at = options.timeline(**when)
    pooled = when["episodes"] is not None or when["rl_steps"] is not None
    completed = not exact and (per_episode or not pooled) and client.get_rl_info(run).latest_episode is not None
    return client.fetch_rl_envs(
        run,
        at=at,
        filter=filter,
        order_by=order_by,
        max_environments=limit,
        skip=skip,
        completed=completed,
        per_episode=per_episode,
        ended_in=options.timeline(rl_steps=ended_in),
        **_columns(client, run, attributes, summaries),
    )


@click.command()
@click.argument("run")
@click.option("-e", "--env", "environments", metavar="ID", multiple=True, help="Only this environment. Repeatable.")
@options.ranges
@options.ended_in
@click.option("--running", is_flag=True, help="Include the episodes that have not ended.")
@options.table
@_prints_a_frame
def episodes(
    client: QueryClient,
    run: str,
    environments: tuple[str, ...],
    running: bool,
    attributes: tuple[str, ...],
    summaries: tuple[str, ...],
    limit: int | None,
    episodes: options.Ends | None,
    rl_steps: options.Ends | None,
    ended_in: options.Ends | None,
    **given: Any,
) -> DataFrame:
    """List a run's completed episodes.

    Without -a or -s the columns are all attributes and all episode results.

    \b
    metrana episodes ppo-1 --rl-steps 400: -n 10 --order-by 'episode_reward:avg ASC'
    """
    return client.fetch_rl_episodes(
        run,
        environments=list(environments) or None,
        x_range=options.timeline(episodes=episodes, rl_steps=rl_steps),
        ended_in=options.timeline(rl_steps=ended_in),
        max_episodes=limit,
        completed=not running,
        **_columns(client, run, attributes, summaries),
        **given,
    )


@click.command()
@click.argument("run")
@click.argument("series", nargs=-1, required=True)
@click.option("-e", "--env", "environments", metavar="ID", multiple=True, required=True, help="Repeatable.")
@options.anchors
@click.option("--buckets", "count", type=int, metavar="N", default=1000, show_default=True, help="Most buckets.")
@click.option("--timestamps", is_flag=True, help="Add the time and position of each bucket's last point.")
@_prints_a_frame
def buckets(
    client: QueryClient,
    run: str,
    series: tuple[str, ...],
    environments: tuple[str, ...],
    count: int,
    timestamps: bool,
    **when: Any,
) -> DataFrame:
    """Print the steps of one episode or RL step.

    \b
    metrana buckets ppo-1 reward -e env-7 --episode 120
    """
    at = options.timeline(**when)
    return _one_series_a_row(
        client.fetch_rl_env_float_series_buckets(
            run, list(environments), list(series), at=at, buckets_count=count, include_timestamps=timestamps
        )
    )


def _one_series_a_row(frame: DataFrame) -> DataFrame:
    import pandas as pd

    x_name = frame.index.names[1]
    non_finite = frame.attrs.get("non_finite_buckets", {})
    parts = []
    for key in frame.columns.unique(level=0):
        rows = frame[key].dropna(subset=["count"]).astype({"count": "int64"})
        rows.attrs = {}
        marks: dict[tuple[str, int], list[str]] = {}
        for environment in rows.index.unique(level=0):
            for kind, positions in non_finite.get((environment, key), {}).items():
                for position in positions:
                    marks.setdefault((environment, position), []).append(_NON_FINITE_WORDS[kind])
        rows["non_finite"] = [" ".join(marks.get(bucket, ())) or None for bucket in rows.index]
        rows = rows.reset_index()
        rows.insert(1, "series", key)
        if x_name == "env_step":
            # An environment that has not reached the episode gives its latest.
            rows.insert(2, "episode", rows["environment"].map(frame.attrs["current_episodes"]))
        parts.append(rows)
    header = ["environment", "series", x_name, "value", "min", "max", "count", "non_finite"]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=header)


@click.command()
@click.argument("run")
@click.argument("summaries", metavar="SUMMARY...", nargs=-1, required=True)
@options.ranges
@options.other_axes
@click.option(
    "--across",
    type=click.Choice(["environments", "episodes"]),
    default="environments",
    show_default=True,
    help="What counts once. Across episodes, avg is the usual mean return.",
)
@click.option("--overall", is_flag=True, help="One row a group for the whole run, across episodes.")
@click.option(
    "--within-episode", is_flag=True, help="Go by the step within the episode. The range says which episodes count."
)
@click.option(
    "--agg",
    "aggregations",
    metavar="NAMES",
    default="avg",
    show_default=True,
    help="Any of avg,min,max,sum,std,median, and quantiles such as p05.",
)
@options.filter
@click.option(
    "-g", "--group-by", metavar="GROUPING", multiple=True, help="attr(...), bins(...), label(...) or a condition."
)
@options.buckets
@_prints_a_frame
def aggregate(
    client: QueryClient,
    run: str,
    summaries: tuple[str, ...],
    across: str,
    overall: bool,
    within_episode: bool,
    aggregations: str,
    filter: str | None,
    group_by: tuple[str, ...],
    buckets_count: int | None,
    bucket_width: float | None,
    **when: Any,
) -> DataFrame:
    """Reduce a series across environments or episodes.

    The range gives the x axis; without one it is every RL step.

    \b
    metrana aggregate ppo-1 episode_reward:avg --agg avg,std -g map --buckets 20
    metrana aggregate ppo-1 'terms/*:avg' --overall -g 'bins(friction, 4)'
    """
    from metrana.query import RLStepRange

    x_range = options.timeline(**when)
    if overall and x_range is not None:
        raise click.UsageError("--overall takes no range")
    series = summaries[0] if len(summaries) == 1 else list(summaries)
    names = [name.strip() for name in aggregations.split(",")]
    asked: dict[str, Any] = {"aggregations": names, "filter": filter, "group_by": list(group_by)}
    if within_episode:
        if overall or buckets_count is not None or not float(bucket_width or 1).is_integer():
            raise click.UsageError("--within-episode takes a whole --bucket-width, and neither --buckets nor --overall")
        return client.aggregate_rl_episode_steps(
            run, series, during=x_range, bucket_width=int(bucket_width or 1), **asked
        )
    asked |= {"buckets_count": buckets_count, "bucket_width": bucket_width}
    if overall or across == "episodes":
        return client.aggregate_rl_episodes(run, series, None if overall else x_range or RLStepRange(), **asked)
    return client.aggregate_rl_env_series(run, series, x_range or RLStepRange(), **asked)


@click.command()
@click.argument("run")
@click.argument("name", required=False)
@click.option("--steps", type=options.RANGE, help="Only these steps.")
@click.option("--buckets", "count", type=int, metavar="N", default=20, show_default=True, help="Most rows.")
@_prints_a_frame
def histograms(client: QueryClient, run: str, name: str | None, count: int, steps: options.Ends | None) -> DataFrame:
    """Show how a distribution changed, or with no NAME list a run's histograms."""
    if name is None:
        listed = client.list_histograms(run)
        return listed.assign(labels=[[f"{key}={value}" for key, value in one.items()] for one in listed["labels"]])
    frame = client.fetch_histograms(run, name, x_range=options.timeline(steps=steps), buckets_count=count)
    return frame.drop(columns="counts")


@click.command()
@click.argument("run")
@_prints_a_frame
def system(client: QueryClient, run: str) -> DataFrame:
    """Show a run's use of CPU, memory, disk and GPUs."""
    return client.fetch_series_summaries(run, "system/*", functions=["last", "avg", "min", "max"]).droplevel("run")


@click.command("non-finite")
@click.argument("run")
@click.option(
    "-n", "--limit", type=options.COUNT, metavar="N", help="Most rows to print.  [default: 50 in a table, else all]"
)
@_prints_a_frame
def non_finite(client: QueryClient, run: str, limit: int | None) -> DataFrame:
    """List a run's NaN and infinite points, earliest first.

    For a run-level series, such as a loss, rl_step holds the series' own step, which may count frames.
    """
    frame = client.find_non_finite(run, max_rows=limit)
    return frame.assign(value=frame["value"].map(str))  # NaN would print as a missing value


_over_groups = options.together(
    click.option(
        "-g",
        "--group-by",
        metavar="PATH",
        multiple=True,
        default=["sys/experiment"],
        show_default=True,
        help="An attribute of runs, such as config/lr. Repeatable.",
    ),
    options.filter,
    click.option("--statistic", type=click.Choice(["iqm", "mean", "median"]), default="iqm", show_default=True),
    click.option("--confidence", type=float, default=0.95, show_default=True, help="Of the bootstrap interval."),
)


@click.command()
@click.argument("series", default="episode_reward:avg")
@_over_groups
@options.ranges
@options.other_axes
@click.option("--steps", type=options.RANGE, help="Over these steps of a run-level series.")
@options.buckets
@click.option("--min-runs", type=int, metavar="N", help="Keep positions that this many runs reach.  [default: all]")
@_prints_a_frame
def compare(client: QueryClient, series: str, filter: str | None, **given: Any) -> DataFrame:
    """Compare the learning curves of groups of runs, with intervals across seeds.

    SERIES is episode_reward:avg unless you name another, or a run-level series.

    \b
    metrana compare -g config/lr --total-steps : --buckets 10
    """
    from metrana.query import RunsSelection

    when = {name: given.pop(name) for name in ("episodes", "rl_steps", "total_steps", "wall_time", "steps")}
    return client.compare_runs(RunsSelection(filter), series, options.timeline(**when), **given)


@click.command()
@click.argument("series", default="episode_reward:final")
@_over_groups
@_prints_a_frame
def scores(client: QueryClient, series: str, filter: str | None, **given: Any) -> DataFrame:
    """Print a final score for each group of runs, with its interval across seeds.

    SERIES is episode_reward:final, the mean over each run's last tenth, unless you name another, or :best.

    \b
    metrana scores -g config/algorithm -g config/env
    """
    from metrana.query import RunsSelection

    return client.compare_scores(RunsSelection(filter), series, **given)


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


@click.command()
@click.argument("run")
@click.argument("other")
@_prints_a_frame
def diff(client: QueryClient, run: str, other: str) -> DataFrame:
    """Show what differs between two runs: config, commit, versions and so on."""
    return client.diff_runs(run, other)


COMMANDS = [runs, info, envs, episodes, buckets, aggregate, histograms, system, non_finite, compare, scores, diff]
