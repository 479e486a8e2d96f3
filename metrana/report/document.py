"""The sections of a report."""

import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd

from metrana.diagnose.diagnosis import as_html
from metrana.explain import Explanation
from metrana.explain.calls import changes_explained
from metrana.model.errors import MetranaWarning, QueryValueError, suggest
from metrana.model.series import EVALUATION_LABEL, Scale
from metrana.query import QueryClient, RLStepRange, SeriesQuery, SeriesSummary
from metrana.read.display.charts import chart
from metrana.read.display.markup import Markup, frame_table, table, tag
from metrana.read.reader import Reader
from metrana.read.remote import runs_beside_the_store
from metrana.report.curves import environment_lines, run_level_lines

_Metric = tuple[bool, Scale, str]  # whether it is of evaluation, its scale and its name

_MOST_CHARTS = 24
_MOST_AGENTS = 8
_MOST_CHANGES = 5
_MOST_ATTRIBUTES = 12
_MOST_NON_FINITE = 100
_HEADINGS = {
    "rl_step": "RL step",
    "environment_id": "environment",
    "env_step": "step in the episode",
    "step": "own step",
}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; media-src data:; img-src data:"
_STYLE = """
:root { color-scheme: light dark; --muted: #646d7d; --border: #e0e3e9; --page: #fff; --text: #1c2230; }
@media (prefers-color-scheme: dark) { :root { --muted: #939dae; --border: #2a303b; --page: #14181e; --text: #e3e7ee; } }
body { max-width: 1040px; margin: 24px auto; padding: 0 16px; background: var(--page); color: var(--text);
  font: 14px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; } h2 { margin: 32px 0 8px; border-bottom: 1px solid var(--border); } h3 { font-size: 14px; }
p { margin: 4px 0; } .muted, th { color: var(--muted); font-weight: 400; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 16px; }
table { border-collapse: collapse; overflow-wrap: normal; }
th, td { padding: 3px 16px 3px 0; border-bottom: 1px solid var(--border); text-align: left; }
details { margin: 8px 0; } summary { cursor: pointer; } video { max-width: 100%; }
"""


def report_of(client: QueryClient, run: str, *, series: str | None = None, episodes: int = 5) -> str:
    """A run's diagnosis, its curves, the findings on its changes and its worst episodes, as one HTML document.

    Args:
        client: A client of the run's store and project.
        run: The run's name.
        series: The name of the episode result to go by. The default is `episode_reward`, or else the first.
        episodes: How many of the worst episodes to show, each with its steps, traces, text and video.

    Returns:
        The document's text.

    Examples:
        >>> from metrana.report import report_of
        >>> with metrana.init("ppo") as run:
        ...     run.log_rl_episode("episode_reward", [1.0, 5.0], rl_step=0, env_id=["a", "b"])
        >>> "The worst episodes" in report_of(QueryClient(), "ppo")
        True
    """
    with warnings.catch_warnings():
        # What they warn of, such as skipped NaNs, the report says itself.
        warnings.simplefilter("ignore", MetranaWarning)
        body = list(_Sections(client, run).sections(series, episodes))
    head = [
        Markup(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Markup('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", f"{run} · metrana"),
        tag("style", Markup(_STYLE)),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', head), tag('body', body), lang='en')}\n"


class _Sections:
    def __init__(self, client: QueryClient, run: str) -> None:
        self._client, self._run = client, run
        self._attributes = client.list_run_attributes(run)
        # The labels of each metric's series.
        self._metrics: dict[_Metric, list[dict[str, str]]] = {}
        for one in client.list_rl_env_series(run):
            labels = {key: value for key, value in one.labels.items() if key != EVALUATION_LABEL}
            self._metrics.setdefault((labels != one.labels, one.scale, one.metric_name), []).append(labels)

    def sections(self, series: str | None, episodes: int) -> Iterator[object]:
        results = sorted(
            (key for key in self._metrics if key[1] is Scale.EPISODE), key=lambda key: (key[2] != "episode_reward", key)
        )
        main = next((key for key in results if series in (None, key[2])), None)
        if series is not None and main is None:
            hint = suggest(series, (name for _, _, name in results))
            raise QueryValueError(f"run {self._run!r} has no episode result {series!r}.{hint}")
        yield from self._heading()
        yield from self._diagnosis()
        if main is not None:
            yield from self._story(main, episodes)
        yield from self._non_finite()
        others = [key for key in dict.fromkeys([*results, *self._metrics]) if key != main]
        others.sort(key=lambda key: key[0] and key[2] != "episode_reward")
        yield from _charts("Environments", others, self._curve)
        yield from _charts(
            "Metrics", [one.metric_name for one in self._client.list_metric_definitions(self._run)], self._metric
        )
        yield tag("h2", "Attributes"), table(["attribute", "value"], self._attributes.items())

    def _heading(self) -> Iterator[Markup]:
        info, known = self._client.get_rl_info(self._run), self._attributes
        facts = [known["sys/status"], f"started {known['sys/created_at']:%Y-%m-%d %H:%M %Z}"]
        if info.latest_rl_step is not None:
            training = self._client.get_rl_info(self._run, evaluation=False).environments_count
            others = info.environments_count - training
            environments = f"environments: {training:,}" + (f", and {others:,} for evaluation" if others else "")
            facts += [environments, f"RL steps up to {info.latest_rl_step:,}"]
        yield tag("h1", self._run)
        yield tag("p", " · ".join(facts), class_="muted")
        yield tag("p", known.get("sys/description", ""))

    def _diagnosis(self) -> Iterator[object]:
        yield tag("h2", "Diagnosis"), as_html(self._client.diagnose(self._run))

    def _curve(self, key: _Metric, **drawing: Any) -> Markup:
        evaluation, scale, name = key
        labels = self._metrics[key]
        apart = sorted({label for own in labels for label in own}) if 1 < len(labels) <= _MOST_AGENTS else []
        is_result = scale is Scale.EPISODE
        lines = environment_lines(
            self._client, self._run, name, scale, apart, evaluation=evaluation, band=bool(drawing)
        )
        note = f"mean across {'evaluation ' * evaluation}{'episodes' if is_result else 'environments'}"
        note += ", with 5% to 95%" * bool(drawing) + f", pooling {len(labels)} sets of labels" * (
            len(labels) > _MOST_AGENTS
        )
        return chart(name, f"{note}, by RL step", lines, **drawing)

    def _metric(self, name: str) -> Markup:
        lines = run_level_lines(self._client, self._run, name)
        note = "mean, min and max by step" if any(line.band for line in lines) else "by step"
        return chart(lines[0].label if len(lines) == 1 else name, note, lines)

    def _story(self, key: _Metric, episodes: int) -> Iterator[object]:
        """The main curve, the explanations of its most marked changes, and the worst episodes."""
        series, evaluation = SeriesQuery(key[2]).with_scale(Scale.EPISODE), key[0]
        changes, explanations = _changes_explained(self._client._reader, self._run, series, evaluation)
        marked = changes.nlargest(_MOST_CHANGES, "score")
        yield self._curve(key, marked=_ranges(changes), is_large=True)
        yield tag("h2", "Findings")
        for found in explanations:
            yield tag("h3", found.sentences[0]), [tag("p", sentence) for sentence in found.sentences[1:]]
            if len(rows := found.findings):
                slices = rows["condition"].where(rows["condition"] != "", rows["series"])
                yield frame_table(rows.assign(slice=slices)[["slice", "before", "after", "episodes"]])
            for row in rows[:episodes].itertuples():
                yield self._episode(row.environment_id, row.episode, evaluation, "The example: ")
        yield _left_out(len(changes) - len(marked), "changes")
        if episodes:
            # Over the whole run, the worst would only be those from before any learning.
            falls = _ranges(marked[marked["kind"].isin(["dip", "drop"])])
            latest = self._client.get_rl_info(self._run, evaluation=evaluation).latest_rl_step or 0
            yield from self._worst(key, episodes, falls[0] if falls else (latest // 2, latest))

    def _episode(self, environment: str, number: int, evaluation: bool, opening: str = "") -> Markup:
        episode = self._client.fetch_episode(self._run, environment, number, evaluation=evaluation)
        summary = tag("summary", f"{opening}{environment}, episode {number}")
        return tag("details", summary, Markup(episode._repr_html_()))

    def _non_finite(self) -> Iterator[object]:
        first = self._client.find_first_non_finite(self._run, max_rows=_MOST_NON_FINITE)
        if len(first):
            cells = first.drop(columns="timestamp").assign(value=list(map(str, first["value"])))
            yield tag("h2", "NaN and infinities")
            yield tag("p", "The first of each series and trace. The curves leave them out, and mark where in red.")
            yield frame_table(cells.dropna(axis="columns", how="all").rename(columns=_HEADINGS))
            yield _left_out(first.attrs["total_count"] - len(first), "series")

    def _worst(self, key: _Metric, most: int, steps: tuple[int, int]) -> Iterator[object]:
        evaluation, _, name = key
        paths = list(dict.fromkeys(one.path for one in self._client.list_rl_env_attribute_definitions(self._run)))
        # The mean of opposed agents says nothing, so an episode is as bad as its worst agent.
        has_agents = len(self._metrics[key]) > 1
        value = SeriesSummary(name, "min").with_scale(Scale.EPISODE)
        worst = self._client.fetch_rl_episodes(
            self._run,
            ended_in=RLStepRange(*steps),
            order_by=f"{value.render()} ASC",
            attributes=paths[:_MOST_ATTRIBUTES],
            series_summaries=value,
            max_episodes=most,
            completed=True,
            evaluation=evaluation,
        )
        yield (
            tag("h2", "The worst episodes"),
            tag("p", f"Of those that ended in RL steps {steps[0]:,} to {steps[1]:,}.", class_="muted"),
        )
        worst[value.render()] = (
            worst[value.render()].astype(object).where(worst[value.render()].notna(), "no finite value")
        )
        yield frame_table(worst.rename(columns={value.render(): f"{name}, of the worst agent" if has_agents else name}))
        for environment, number in worst.iloc[:, :2].itertuples(index=False):
            yield self._episode(environment, number, evaluation)


def _ranges(changes: pd.DataFrame) -> list[tuple[int, int]]:
    return list(zip(changes["from_rl_step"].tolist(), changes["to_rl_step"].tolist(), strict=True))


def _left_out(count: int, what: str) -> str:
    return tag("p", f"{count:,} more {what} are left out. The portal shows all.", class_="muted") if count > 0 else ""


def _charts(heading: str, items: list[Any], draw: Any) -> Iterator[object]:
    if items:
        yield tag("h2", heading), tag("div", list(map(draw, items[:_MOST_CHARTS])), class_="charts")
        yield _left_out(len(items) - _MOST_CHARTS, "series")


@runs_beside_the_store
def _changes_explained(
    reader: Reader, run: str, series: SeriesQuery, evaluation: bool
) -> tuple[pd.DataFrame, list[Explanation]]:
    return reader.answer(lambda scope: changes_explained(scope, run, series, _MOST_CHANGES), evaluation=evaluation)
