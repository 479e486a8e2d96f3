// What the views of one run share: its extent, what it logged, and the choices made in the toolbar.

import { call, column } from "./api.js";
import { summaryColumn } from "./columns.js";
import { AXES, FUNCTIONS, alignedGrid, anchor, isEvaluation, metricsOf, quoted, range, summary } from "./selectors.js";

// Environments times buckets that the database can reduce in a fraction of a second.
const CELL_BUDGET = 32_768;
const FINE_FACTOR = 16;
const FEWEST_BUCKETS = 8;

export async function loadRun(state) {
  const run = state.run;
  const [info, series, attributes, row] = await Promise.all([
    call("get_rl_info", { run }),
    call("list_rl_env_series", { run }),
    call("list_rl_env_attribute_definitions", { run }),
    call("fetch_runs", { filter: `attr(sys/name) == ${quoted(run)}` }),
  ]);
  const hasEvaluation = series.value.some(isEvaluation);
  const hasTraining = !series.value.every(isEvaluation);
  const evaluation = hasEvaluation && (state.data === "evaluation" || !hasTraining);
  return {
    name: run,
    info: info.value,
    status: column(row, "status")[0],
    attributes: [...new Map(attributes.value.map((definition) => [definition.path, definition])).values()],
    metrics: metricsOf(series.value.filter((stored) => isEvaluation(stored) === evaluation), evaluation),
    hasBothKinds: hasEvaluation && hasTraining,
    evaluation,
  };
}

/** The state's choices, each replaced by its default where it is absent or does not apply to this run. */
export function choices(state, run, metrics = run.metrics) {
  const series = metrics.find(({ id }) => id === state.series) ?? metrics[0];
  const fn = FUNCTIONS.includes(state.fn) ? state.fn : "avg";
  const axis = state.axis === "episode" && series.episodic ? AXES.episode : AXES.rl_step;
  const latest = run.info[axis.latest] ?? 0;
  const selection = state.at == null ? null : [state.at, Math.max(state.at, state.until ?? 0)];
  return {
    series,
    fn,
    axis,
    latest,
    selection,
    summary: summary(series, fn),
    title: summaryColumn(series, fn).label,
    filter: state.filter,
    at: selection && state.until != null ? range(axis, ...selection) : anchor(axis, state.at ?? latest),
    /** The visible range in at most `buckets`, or fewer where the run has too many environments for that. */
    grid(buckets) {
      const environments = run.info.environments_count;
      const budget = CELL_BUDGET * (state.detail === "fine" ? FINE_FACTOR : 1);
      const isSparse = series.scale === "EPISODE" && environments * (run.info.latest_episode + 1) <= 2 * budget;
      const affordable = isSparse ? buckets : Math.max(FEWEST_BUCKETS, budget / environments);
      const grid = alignedGrid(state.from ?? 0, state.to ?? latest, Math.min(buckets, affordable));
      const isCoarsened = affordable < buckets && grid.width > 1;
      return { ...grid, isCoarsened, arguments: { x_range: range(axis, grid.first, grid.last), bucket_width: grid.width } };
    },
  };
}
