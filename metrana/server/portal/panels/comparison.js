// One series across the chosen runs: a line a run, or a line an experiment with its interval.

import { call as ask, column, rowsByValue, take } from "../api.js";
import { notice } from "../dom.js";
import { count } from "../format.js";
import { alignedGrid, metricOptions, selector, summary } from "../selectors.js";
import { freshLink, go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { select, toggle } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { bucketLines, bucketWidth, labelsOf } from "./bucket-lines.js";

const BUCKETS = 64;
const CELL_BUDGET = 131_072;
const AXES = {
  rl_step: { label: "RL step", noun: "RL step", range: "RLStepRange" },
  total_env_steps: { label: "Environment steps", noun: "environment step", range: "TotalStepRange" },
  wall_time: { label: "Wall time", noun: "second", range: "WallTimeRange" },
};

/** The arguments that put every run on one axis, and the width of a bucket where they share a grid. */
async function sharedGrid(runs, series, axis) {
  const infos = (await Promise.all(runs.map((run) => ask("get_rl_info", { run })))).map(({ value }) => value);
  const environments = infos.reduce((total, info) => total + info.environments_count, 0);
  const buckets =
    series.scale === "EPISODE" ? BUCKETS : Math.max(8, Math.min(BUCKETS, Math.floor(CELL_BUDGET / environments)));
  const x_range = { type: axis.range, values: [0, null] };
  if (axis !== AXES.rl_step) return { x_range, buckets_count: buckets };
  return {
    x_range,
    bucket_width: alignedGrid(0, Math.max(...infos.map((info) => info.latest_rl_step ?? 0)), buckets).width,
  };
}

async function runLevelLines(call, runs, series) {
  const frame = await call("fetch_float_series_buckets", {
    runs,
    series: selector(series),
    buckets_count: 4 * BUCKETS,
  });
  const name = ({ owner, key }) => [owner, labelsOf(key, series.metric)].filter(Boolean).join(" · ");
  const lines = bucketLines(frame).map((line) => ({
    ...line,
    label: name(line),
    color: lineColor(runs.indexOf(line.owner)),
  }));
  return { lines, noun: "step", width: bucketWidth(frame), subtitle: "by step" };
}

async function linePerRun(call, runs, series, axis) {
  const grid = await sharedGrid(runs, series, axis);
  const [method, unit] =
    series.scale === "EPISODE" ? ["aggregate_rl_episodes", "episode"] : ["aggregate_rl_env_series", "environment"];
  const frames = await Promise.all(runs.map((run) => call(method, { run, series: summary(series, "avg"), ...grid })));
  const lines = frames.map((frame, index) => ({
    label: runs[index],
    color: lineColor(index),
    x: frame.columns[0].values,
    y: column(frame, "avg"),
    detail: (row) => count(frame.columns.at(-1).values[row], unit),
  }));
  return { lines, noun: axis.noun, width: grid.bucket_width, subtitle: `mean across ${unit}s, by ${axis.noun}` };
}

async function linePerExperiment(call, runs, series, axis, experimentOf) {
  const grid = await sharedGrid(runs, series, axis);
  const members = rowsByValue(runs.map((run) => experimentOf.get(run) ?? run));
  const groups = Object.fromEntries([...members].map(([name, rows]) => [name, take(runs, rows)]));
  const frame = await call("compare_runs", { groups, series: summary(series, "avg"), ...grid });
  const lines = [...rowsByValue(frame.columns[0].values)].map(([label, rows], index) => {
    const [y, low, high, counts] = ["value", "low", "high", "runs"].map((name) => take(column(frame, name), rows));
    return {
      label,
      color: lineColor(index),
      x: take(frame.columns[1].values, rows),
      y,
      low,
      high,
      detail: (row) => count(counts[row], "run"),
    };
  });
  return {
    lines,
    noun: axis.noun,
    width: grid.bucket_width,
    subtitle: `interquartile mean and its 95% interval, by ${axis.noun}`,
  };
}

export function comparisonPanel() {
  const quiet = { showLabel: false };
  const seriesChoice = select("Series", (series) => go({ series }), quiet);
  const axisChoice = select("Along", (axis) => go({ axis }), quiet);
  const linesChoice = toggle("Lines", { run: "Runs", experiment: "Experiments" }, (lines) => go({ lines }), quiet);
  const panel = new Panel("comparison", { tools: [seriesChoice, axisChoice, linesChoice] });

  panel.update = (state, runs, metrics, experimentOf) => {
    const series = metrics.find(({ id }) => id === state.series) ?? metrics[0];
    const axisName = Object.hasOwn(AXES, state.axis) ? state.axis : "rl_step";
    const isRl = series != null && series.scale !== "ML_STEP";
    const byExperiment = isRl && state.lines === "experiment";
    seriesChoice.set(series?.id, metricOptions(metrics));
    axisChoice.set(
      axisName,
      Object.entries(AXES).map(([value, { label }]) => ({ value, label })),
    );
    linesChoice.set(byExperiment ? "experiment" : "run");
    seriesChoice.hidden = !series;
    axisChoice.hidden = linesChoice.hidden = !isRl;

    const linesOf = isRl ? (byExperiment ? linePerExperiment : linePerRun) : runLevelLines;
    const draw = (loaded) => {
      if (!runs.length) return { content: notice("No run is ticked", "Tick some in the table to compare them.") };
      const lines = loaded?.lines.filter(({ x }) => x.length);
      if (!lines?.length)
        return {
          content: notice("Nothing to draw yet", "These runs have no such points. Pick another series or axis."),
        };
      const { noun, width = 1, subtitle } = loaded;
      const leadsOn = isRl && !byExperiment && axisName === "rl_step";
      const open = (at, { label: run }) =>
        (location.hash = freshLink({ view: "environments", run, series: series.id, at, until: at + width - 1 }));
      return { subtitle, content: chart(lines, { height: 300, noun, width, onpick: leadsOn ? open : undefined }) };
    };
    const load = (call) => series && linesOf(call, runs, series, AXES[axisName], experimentOf);
    return panel.show({ title: series?.metric ?? "Curves", depends: [runs, axisName, byExperiment], load, draw });
  };
  return panel;
}
