"""The tools. An assistant reads each one's signature and docstring."""

from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from metrana.assistant.answers import Answer
from metrana.model.errors import QueryValueError
from metrana.model.series import EVALUATION_LABEL
from metrana.query import (
    AttributeFilter,
    Episode,
    FetchedEpisode,
    Label,
    MetricDefinition,
    MetricFilter,
    QueryClient,
    RLStepRange,
    RunsSelection,
    SeriesQuery,
    SeriesSummary,
)

_RETURN = "episode_reward"
_BUCKETS = 12  # of a curve
_BUCKETS_BY_LABEL = 4  # of each agent's curve
_MOST_RUN_SERIES = 60
_MOST_LABELLED_COLUMNS = 8  # of returns, in a list of episodes

Run = Annotated[str, Field(description="The run's name")]
Limit = Annotated[int, Field(ge=1, le=100)]
Skip = Annotated[int, Field(ge=0, description="Rows to pass over first")]
Step = Annotated[int | None, Field(ge=0)]
Evaluation = Annotated[bool | None, Field(description="True reads evaluation in place of training")]
Attributes = Annotated[list[str] | None, Field(description="Paths of attributes to show as columns")]
Summaries = Annotated[list[str] | None, Field(description="Columns as SERIES:FUNCTION, such as 'episode_reward:avg'")]
RunFilter = Annotated[
    str | None, Field(description="Such as 'attr(config/lr) < 0.01 AND attr(sys/status) == \"crashed\"'")
]
EpisodeFilter = Annotated[str | None, Field(description="Such as 'attr(map) == \"maze\"', or a finding's condition")]


def list_runs(
    client: QueryClient,
    filter: RunFilter = None,
    order_by: Annotated[str | None, Field(description="Such as 'episode_reward:final DESC'")] = None,
    attributes: Attributes = None,
    summaries: Summaries = None,
    limit: Limit = 20,
    skip: Skip = 0,
) -> Answer:
    """List the runs of a project, newest first. `episode_reward:final` is the mean return over a run's last tenth."""
    has_returns = client.list_rl_env_metric_definitions_across_runs(None, regex=f"^{_RETURN}$", scales="EPISODE")
    usual = [f"{_RETURN}:final"] if has_returns else []
    runs = client.fetch_runs(
        filter=filter,
        order_by=order_by,
        attributes=attributes,
        series_summaries=usual if summaries is None else summaries,
        max_runs=limit,
        skip=skip,
    )
    return Answer({"runs": runs, "projects": client.fetch_projects()}, _other_pages("runs", runs, skip))


def describe_run(
    client: QueryClient,
    run: Run,
    curve: Annotated[str, Field(description="The result of episodes, or the metric, to show over time")] = _RETURN,
    evaluation: Evaluation = None,
) -> Answer:
    """A digest of one run: its state, config, one curve, the learner's metrics, and what else it logged."""
    evaluated = client.scoped(evaluation=True)
    has_evaluation = evaluated.list_rl_env_metric_definitions(run) or evaluated.list_metric_definitions(run)
    client = client.scoped(evaluation=bool(evaluation))
    info, attributes = client.get_rl_info(run), client.list_run_attributes(run)
    series = client.list_rl_env_metric_definitions(run)
    data: dict[str, object] = {
        "about": {path: value for path, value in attributes.items() if path.startswith("sys/")},
        "environments": info.environments_count,
        "latest_rl_step": info.latest_rl_step,
        "config": {path: value for path, value in attributes.items() if path.startswith("config/")},
    }
    left_out = []
    if others := sum(not path.startswith(("sys/", "config/")) for path in attributes):
        left_out.append(f"{others:,} attributes outside config/ and sys/, such as the code's provenance.")
    if has_evaluation and not evaluation:
        left_out.append("Its evaluation. Pass evaluation=true for that.")
    names = [one.metric_name for one in client.list_metric_definitions(run, scales="ML_STEP")]
    if result := next((one for one in series if one.metric_name == curve and one.scale == "EPISODE"), None):
        data |= _curve_of_result(client, run, result)
    elif curve in names:
        buckets = client.fetch_float_series_buckets(run, SeriesQuery(curve), buckets_count=_BUCKETS)
        data["curve"] = buckets.droplevel("run").rename(columns={"value": "last"}, level=1)
    elif curve != _RETURN:
        raise QueryValueError(f"it has no result or metric {curve!r}. Without curve, this tool lists their names.")
    if len(names) > _MOST_RUN_SERIES:
        left_out.append(f"metrics: {len(names) - _MOST_RUN_SERIES:,} of {len(names):,}, the last by name.")
    if names:
        chosen = [SeriesQuery(name) for name in names[:_MOST_RUN_SERIES]]
        summaries = client.fetch_series_summaries(run, chosen, functions=["first", "last", "min", "max"])
        data["metrics"] = summaries.droplevel("run")
    data |= {
        "series_of_steps": [one.metric_name for one in series if one.scale != "EPISODE"],
        "results_of_episodes": [one.metric_name for one in series if one.scale == "EPISODE"],
        "attributes_of_episodes": [one.path for one in client.list_rl_env_attribute_definitions(run)],
        "first_non_finite": client.find_first_non_finite(run, max_rows=3),
        "histograms": client.list_histograms(run)["name"].unique().tolist(),
    }
    if client.list_metric_definitions(run, prefixes="system/"):
        data["machine"] = client.fetch_series_summaries(run, "system/*", functions=["last", "max"]).droplevel("run")
    return Answer(data, left_out)


def diagnose(
    client: QueryClient,
    run: Run,
    against: Annotated[list[str] | None, Field(description="Runs to compare with; by default its seeds")] = None,
) -> Answer:
    """Name what broke a run. Ask this first. A fault is broken; a notice is true, and may be intended."""
    found = client.diagnose(run, against=against)
    return Answer(
        {
            "status": client.list_run_attributes(run)["sys/status"],
            "has_fault": found.has_fault,
            "findings": found.findings,
            "timeline": found.timeline[["rl_step", "kind", "text"]],
            "unchecked": found.unchecked,
            "compared_with": found.against,
        },
        _unsampled(found.sampled),
    )


def explain(
    client: QueryClient,
    run: Run,
    series: str = _RETURN,
    from_rl_step: Step = None,
    to_rl_step: Step = None,
    filter: EpisodeFilter = None,
    evaluation: Evaluation = None,
) -> Answer:
    """Say which episodes a change of a series comes from. With no RL steps it takes the most marked change."""
    at = _rl_steps(from_rl_step, to_rl_step)
    found = client.explain(run, series, at=at, filter=filter, evaluation=evaluation)
    described = found.to_dict()
    data = {name: described[name] for name in ("verdict", "sentences", "at", "baseline", "before", "expected", "after")}
    return Answer({**data, "findings": found.findings}, _unsampled(found.sampled))


def compare(
    client: QueryClient,
    runs: Annotated[list[str] | None, Field(description="Their names; by default all that pass the filter")] = None,
    filter: RunFilter = None,
    group_by: Annotated[str | None, Field(description="An attribute, such as 'config/lr'; by default each run")] = None,
    series: Annotated[str, Field(description="A result of episodes, or a metric of the run")] = _RETURN,
    best: Literal["highest", "lowest"] = "highest",
    evaluation: Evaluation = None,
) -> Answer:
    """Rank runs, or groups of seeds, by the mean over each run's last tenth. Of two runs it also lists what differs.

    A group's `value` is the interquartile mean of its runs, and `low` and `high` bound a 95% interval.
    """
    if runs is not None and filter is not None:
        raise QueryValueError("give either runs or a filter")
    scores = client.compare_scores(
        runs if filter is None else RunsSelection(filter),
        f"{series}:final",
        group_by=group_by or "sys/name",
        order="desc" if best == "highest" else "asc",
        evaluation=evaluation,
    )
    data = {"scores": scores[["value", "low", "high", "runs"] if group_by else ["value"]]}
    return Answer({**data, "differences": client.diff_runs(*runs)} if runs and len(runs) == 2 else data)


def list_episodes(
    client: QueryClient,
    run: Run,
    filter: EpisodeFilter = None,
    order_by: Annotated[str | None, Field(description="By default the lowest return first")] = None,
    from_rl_step: Step = None,
    to_rl_step: Step = None,
    attributes: Attributes = None,
    summaries: Summaries = None,
    limit: Limit = 10,
    skip: Skip = 0,
    evaluation: Evaluation = None,
) -> Answer:
    """List the episodes that ended in some RL steps, by default with all their results and attributes.

    With several agents a result is their mean, and each one's return has a column of its own.
    """
    client = client.scoped(evaluation=bool(evaluation))
    results = {one.metric_name for one in client.list_rl_env_metric_definitions(run, scales="EPISODE")}
    labelled = _labelled_returns(client, run) if summaries is None else []
    usual: list[MetricFilter | SeriesSummary] = [MetricFilter(scales="EPISODE", functions="avg")] if results else []
    usual += labelled[:_MOST_LABELLED_COLUMNS]
    episodes = client.fetch_rl_episodes(
        run,
        ended_in=_rl_steps(from_rl_step, to_rl_step),
        filter=filter,
        order_by=order_by or (f"{_RETURN}(scale=EPISODE):avg ASC" if _RETURN in results else None),
        attributes=AttributeFilter() if attributes is None else attributes,
        series_summaries=usual if summaries is None else summaries,
        max_episodes=limit,
        skip=skip,
        completed=True,
    )
    left_out = _other_pages("episodes", episodes, skip)
    if (others := len(labelled) - _MOST_LABELLED_COLUMNS) > 0:
        left_out.append(f"episodes: the returns of {others:,} more labels. get_episode has them all.")
    return Answer({"episodes": episodes}, left_out)


def get_episode(
    client: QueryClient,
    run: Run,
    environment: Annotated[str, Field(description="Its id")],
    episode: int,
    from_step: Annotated[Step, Field(description="The first step to list; by default the last steps are")] = None,
    limit: Limit = 10,
    traces: Annotated[list[str] | None, Field(description="Traces to list with the steps, such as 'action'")] = None,
    evaluation: Evaluation = None,
) -> Answer:
    """One episode: its results, attributes and texts, the range of all that it logged, and some of its steps."""
    found = client.fetch_episode(run, environment, episode, evaluation=evaluation)
    if unknown := [name for name in traces or () if name not in found.traces]:
        raise QueryValueError(f"it has no trace {unknown[0]!r}. {found.missing_traces or f'It has {[*found.traces]}.'}")
    series = _step_series(client, found)
    columns = series | {name: (found.traced_steps[name], values) for name, values in found.traces.items()}
    shown = {name: columns[name] for name in [*series, *(traces or ())]}
    index = sorted({step for steps, _ in shown.values() for step in steps.tolist()})
    # As objects, so that a logged NaN stays apart from a step that has no value.
    by_step = {name: dict(zip(steps.tolist(), values, strict=True)) for name, (steps, values) in shown.items()}
    steps = pd.DataFrame({name: [*map(values.get, index)] for name, values in by_step.items()}, index, dtype=object)
    listed = steps.tail(limit) if from_step is None else steps.loc[from_step:].head(limit)
    left_out = ["Its videos."] if found.videos else []
    if len(listed) < len(steps):
        left_out.append(f"steps: {len(steps) - len(listed):,} of {len(steps):,}. Pass from_step for others.")
    data = {
        "results": found.results,
        "attributes": found.attributes,
        "over_all_steps": pd.DataFrame([_range_of(name, *column) for name, column in columns.items()]),
        "observations_and_actions": found.summaries,
        "steps": listed.rename_axis("env_step"),
        "texts": found.texts,
        "missing_traces": found.missing_traces,
    }
    return Answer(data, left_out)


TOOLS = (list_runs, describe_run, diagnose, explain, compare, list_episodes, get_episode)


def _curve_of_result(client: QueryClient, run: str, result: MetricDefinition) -> dict[str, object]:
    """The mean over agents can hide that one wins as another loses, so each has a coarser curve of its own."""
    mean = SeriesSummary(result.metric_name, "avg").with_scale("EPISODE")
    curve = client.aggregate_rl_episodes(
        run, mean, RLStepRange(), aggregations=["avg", "min", "max"], buckets_count=_BUCKETS
    )
    data = {"curve": curve, "rl_steps_in_each_row_of_curve": curve.attrs["grid"]["width"]}
    if labels := [Label(key) for key in result.label_keys if key != EVALUATION_LABEL]:
        data["curve_by_label"] = client.aggregate_rl_episodes(
            run, mean, RLStepRange(), group_by=labels, buckets_count=_BUCKETS_BY_LABEL
        )
    return data


def _labelled_returns(client: QueryClient, run: str) -> list[SeriesSummary]:
    """One for each agent or policy."""
    summaries = []
    for series in client.list_rl_env_series(run):
        labels = {key: value for key, value in series.labels.items() if key != EVALUATION_LABEL}
        if labels and (series.metric_name, series.scale) == (_RETURN, "EPISODE"):
            summary = SeriesSummary(_RETURN, "avg").with_scale("EPISODE")
            for key, value in labels.items():
                summary = summary.with_label(key, value)
            summaries.append(summary)
    return summaries


def _step_series(client: QueryClient, found: FetchedEpisode) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each one's steps and values. `found.steps` would not tell a gap from a NaN."""
    if found.steps.empty:
        return {}
    points = client.fetch_rl_env_points(
        found.run,
        MetricFilter(scales="ENVIRONMENT_STEP"),
        environments=found.environment,
        at=Episode(found.episode),
        evaluation=found.evaluation,
    )
    groups = points.groupby("series", observed=True)
    return {str(name): (rows["env_step"].to_numpy(), rows["value"].to_numpy()) for name, rows in groups}


def _range_of(name: str, steps: np.ndarray, values: np.ndarray) -> dict[str, object]:
    is_finite = np.isfinite(values)
    finite, faulty = values[is_finite].real, steps[~is_finite.reshape(len(values), -1).all(axis=1)]
    numbers = (finite.min(), finite.mean(dtype=float), finite.max()) if finite.size else (None,) * 3
    first = int(faulty[0]) if len(faulty) else None
    names = "name", "shape", "min", "mean", "max", "first_non_finite_step"
    return dict(zip(names, (name, values.shape[1:], *numbers, first), strict=True))


def _rl_steps(first: int | None, last: int | None) -> RLStepRange | None:
    return None if first is None and last is None else RLStepRange(first, last)


def _other_pages(place: str, page: pd.DataFrame, skip: int) -> list[str]:
    others = page.attrs["total_count"] - len(page)
    return [f"{place}: {others:,} of {others + len(page):,} that match. Pass skip or limit for them."] if others else []


def _unsampled(share: float) -> list[str]:
    return [f"Episodes: the run is large, so a sample of {share:.0%} was read."] if share < 1 else []
