// What the views of one run share: its extent, what it logged, and the choices made in the toolbar.

import { call, records } from "./api.js";
import { summaryColumn } from "./columns.js";
import { pickedLabels, valuesByKey, withLabels } from "./labels.js";
import { AXES, FUNCTIONS, alignedGrid, anchor, isEvaluation, metricsOf, range, summary } from "./selectors.js";

const FINE_FACTOR = 8;
const FEWEST_BUCKETS = 8;

/** `survey` is what the server says of the run with each look at the store. */
export async function loadRun(state, survey) {
  const run = state.run;
  const [series, listed] = await Promise.all([
    call("list_rl_env_series", { run }),
    call("list_episode_summaries", { run }),
  ]);
  const hasEvaluation = series.value.some(isEvaluation);
  const hasTraining = !series.value.every(isEvaluation);
  const evaluation = hasEvaluation && (state.data === "evaluation" || !hasTraining);
  // Every call on environments takes these, so that none counts the other kind's episodes.
  const scope = { run, evaluation: hasEvaluation ? evaluation : undefined };
  const [info, attributes, definitions] = await Promise.all([
    call("get_rl_info", scope),
    call("list_rl_env_attribute_definitions", { run }),
    call("list_rl_env_metric_definitions_across_runs", { runs: [run] }),
  ]);
  const stored = series.value.filter((each) => isEvaluation(each) === evaluation);
  const labels = valuesByKey(stored.map((each) => each.labels));
  const picked = pickedLabels(state, labels);
  const descriptions = new Map(metricsOf(definitions.value).map(({ id, description }) => [id, description]));
  const components = records(listed).filter((each) => isEvaluation(each) === evaluation);
  // A run has hundreds of such values, so only the one that was asked for is offered as a series.
  const summaries = summaryMetrics(components, evaluation);
  const metrics = [...metricsOf(stored, evaluation), ...summaries.filter(({ id }) => id === state.series)];
  return {
    ...survey,
    name: run,
    scope,
    info: info.value,
    attributes: [...new Map(attributes.value.map((definition) => [definition.path, definition])).values()],
    metrics: metrics.map((each) => ({ ...withLabels(each, picked), description: descriptions.get(each.id) })),
    components,
    summaries: new Map(summaries.map((each) => [each.metric, each])),
    hasSummaries: listed.length > 0,
    // Of training and of evaluation.
    metricNames: new Set(series.value.map((each) => each.metric_name)),
    labels,
    picked,
    // Only an EPISODE point says that an episode has ended.
    marksEnds: metrics.some(({ scale }) => scale === "EPISODE"),
    hasBothKinds: hasEvaluation && hasTraining,
    evaluation,
  };
}

/** A metric for each statistic of each component of the observations and actions. */
function summaryMetrics(components, evaluation) {
  const stored = components.flatMap(({ component, labels, statistics }) =>
    statistics.map((statistic) => ({ metric_name: `${component}/${statistic}`, scale: "EPISODE", labels })),
  );
  return metricsOf(stored, evaluation).map((each) => ({ ...each, isSummary: true }));
}

/** Several agents have no one first or last point. */
export const functionsFor = ({ mixed }) => FUNCTIONS.filter((fn) => !mixed.length || !["first", "last"].includes(fn));

/** The state's choices, each replaced by its default where it is absent or does not apply to this run. */
export function choices(state, run, metrics = run.metrics) {
  const series = metrics.find(({ id }) => id === state.series) ?? metrics[0];
  const fn = functionsFor(series).includes(state.fn) ? state.fn : "avg";
  const axis = state.axis === "episode" && series.episodic ? AXES.episode : AXES.rl_step;
  const latest = run.info[axis.latest] ?? 0;
  const selection = state.at == null ? null : [state.at, Math.max(state.at, state.until ?? 0)];
  const hasLastCompleted = run.marksEnds && series.episodic;
  const isPooled = (selection && state.until != null) || (!hasLastCompleted && axis === AXES.rl_step);
  return {
    series,
    fn,
    axis,
    latest,
    selection,
    summary: summary(series, fn),
    // The condition under which a curve counts an episode or an environment.
    hasValue: `${summary(series, fn)} >= -inf`,
    title: summaryColumn(series, fn).label,
    filter: state.filter,
    // Of the group whose line was clicked. It narrows the lists, and leaves the curve its other lines.
    line: selection && state.group ? state.line : undefined,
    at: isPooled ? range(axis, ...(selection ?? [latest, latest])) : anchor(axis, state.at ?? latest),
    /** The visible range in at most `buckets`, or fewer if environments times buckets would exceed `cells`. */
    grid(buckets, cells = Infinity) {
      const environments = run.info.environments_count;
      const budget = cells * (state.detail === "fine" ? FINE_FACTOR : 1);
      const isSparse = series.scale === "EPISODE" && environments * (run.info.latest_episode + 1) <= 2 * budget;
      const affordable = isSparse ? buckets : Math.max(FEWEST_BUCKETS, budget / environments);
      const grid = alignedGrid(state.from ?? 0, state.to ?? latest, Math.min(buckets, affordable));
      const isCoarsened = affordable < buckets && grid.width > 1;
      return {
        ...grid,
        isCoarsened,
        arguments: { x_range: range(axis, grid.first, grid.last), bucket_width: grid.width },
      };
    },
  };
}
