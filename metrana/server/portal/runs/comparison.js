// One series across the ticked runs: a line a run, or a line a group with its interval.

import { call as callUnlisted, column, rowNumbers, rowsByValue, take } from "../api.js";
import { h, notice, swatch } from "../dom.js";
import { count, integer, listed } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { alignedGrid, selector, summary } from "../selectors.js";
import { freshLink, refresh } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { zoomAt } from "../widgets/looks.js";
import { table } from "../widgets/table.js";

export const MOST_LINES = 100;
// Up to this many runs are asked for one by one, which also gives how many episodes each point has.
const MOST_DETAILED = 12;
const BUCKETS = 64;
const CELL_BUDGET = 131_072;
export const AXES = {
  rl_step: { label: "RL step", noun: "RL step", range: "RLStepRange" },
  total_env_steps: { label: "Environment steps", noun: "environment step", range: "TotalStepRange" },
  wall_time: { label: "Wall time", noun: "second", range: "WallTimeRange" },
};
const OWN_STEPS = { noun: "step", range: "StepRange" };

async function runLevelLines(call, { runs, series, x_range }) {
  const request = {
    runs,
    series: selector(series),
    x_range,
    buckets_count: (runs.length > MOST_DETAILED ? 1 : 4) * BUCKETS,
  };
  const frame = await call("fetch_float_series_buckets", request);
  const lines = bucketLines(frame).map((line) => ({
    ...line,
    ...(runs.length > MOST_DETAILED && { low: undefined, high: undefined }),
    run: line.owner,
    label: [line.owner, labelsOf(line)].filter(Boolean).join(" · "),
    color: lineColor(runs.indexOf(line.owner)),
  }));
  return { lines, width: bucketWidth(frame), subtitle: "by step", keepsLabelsApart: true };
}

/** The arguments that put every run on one axis. */
async function sharedGrid(runs, series, axis, x_range) {
  const infos = (await Promise.all(runs.map((run) => callUnlisted("get_rl_info", { run })))).map(({ value }) => value);
  const environments = infos.reduce((total, info) => total + info.environments_count, 0);
  const buckets =
    series.scale === "EPISODE" ? BUCKETS : Math.max(8, Math.min(BUCKETS, Math.floor(CELL_BUDGET / environments)));
  if (axis !== AXES.rl_step) return { x_range, buckets_count: buckets };
  const [first, last] = x_range.values;
  return {
    x_range,
    bucket_width: alignedGrid(first, last ?? Math.max(...infos.map((info) => info.latest_rl_step ?? 0)), buckets).width,
  };
}

async function detailedLines(call, { runs, series, axis, x_range }) {
  const grid = await sharedGrid(runs, series, axis, x_range);
  const [method, unit] =
    series.scale === "EPISODE" ? ["aggregate_rl_episodes", "episode"] : ["aggregate_rl_env_series", "environment"];
  const frames = await Promise.all(runs.map((run) => call(method, { run, series: summary(series, "avg"), ...grid })));
  const lines = frames.map((frame, index) => ({
    run: runs[index],
    label: runs[index],
    color: lineColor(index),
    x: frame.columns[0].values,
    y: column(frame, "avg"),
    detail: (row) => count(frame.columns.at(-1).values[row], unit),
  }));
  return { lines, width: grid.bucket_width, subtitle: `mean across ${unit}s, by ${axis.noun}` };
}

/** A group's line goes on while any of its runs does, and is dashed where some have no value. */
async function groupLines(call, { runs, groups, series, axis, x_range }) {
  const members = groups ?? new Map(runs.map((run) => [run, [run]]));
  const request = {
    groups: Object.fromEntries(members),
    series: summary(series, "avg"),
    x_range,
    buckets_count: BUCKETS,
    min_runs: 1,
  };
  const frame = await call("compare_runs", request);
  const rowsOf = rowsByValue(frame.columns[0].values);
  const lines = [...members].map(([label, own], index) => {
    const rows = rowsOf.get(label) ?? [];
    const [y, low, high, counts] = ["value", "low", "high", "runs"].map((name) => take(column(frame, name), rows));
    const line = { label, color: lineColor(index), x: take(frame.columns[1].values, rows), y };
    if (!groups) return { ...line, run: label };
    const most = Math.max(0, ...counts);
    const detail = (row) => (counts[row] < own.length ? `${counts[row]} of ` : "") + count(own.length, "run");
    return { ...line, low, high, detail, partial: counts.map((present) => present < most), lacking: own.length - most };
  });
  const what = groups ? "interquartile mean and its 95% interval" : "mean across episodes";
  return { lines, width: bucketWidth(frame), subtitle: `${what}, by ${axis.noun}` };
}

function cautions(lines) {
  const named = (test) => listed(lines.filter(test).map(({ label }) => label));
  const [absent, dashed] = [named(({ x }) => !x.length), named(({ partial }) => partial?.includes(true))];
  const lacking = lines
    .filter((line) => line.lacking && line.x.length)
    .map((line) => `${count(line.lacking, "run")} of ${line.label}`);
  return [
    dashed && `Dashed where some of the group's runs have no value, so that the others alone count: ${dashed}.`,
    lacking.length > 0 && `Left out for lack of data: ${listed(lacking)}.`,
    absent && `No line, for lack of data: ${absent}.`,
  ];
}

/** `compared` is {runs, groups, total, axis, label}: the ticked runs, their groups if any, and how many match. */
export function showComparison(panel, series, compared, { height, isMain }) {
  const { groups, total } = compared;
  const runs = groups ? compared.runs : compared.runs.slice(0, MOST_LINES);
  const axis = series?.scale === "ML_STEP" ? OWN_STEPS : compared.axis;
  const zoom = zoomAt(["runs", freshLink({}), series?.id, axis.range], refresh);
  const x_range = { type: axis.range, values: zoom.range ?? [0, null] };
  const isDetailed = runs.length <= MOST_DETAILED && (isMain || series?.scale !== "EPISODE");
  const linesOf = groups ? groupLines : axis === OWN_STEPS ? runLevelLines : isDetailed ? detailedLines : groupLines;

  const draw = (loaded) => {
    if (!runs.length) return { content: notice("No run is ticked", "Tick some in the table to compare them.") };
    const lines = loaded?.lines.filter(({ x }) => x.length) ?? [];
    if (!loaded || (!lines.length && !zoom.range))
      return { content: notice("Nothing to draw yet", "These runs have no such points. Pick another series or axis.") };
    const { width = 1 } = loaded;
    const data = series.evaluation ? "evaluation" : null;
    const open = (at, { run }) => {
      const place = { series: series.plainId, data, label: compared.label, at, until: at + width - 1 };
      location.hash = freshLink({ view: "environments", run, ...place });
    };
    const onpick = !groups && axis === AXES.rl_step ? open : undefined;
    const which = runs.length < total ? `${integer(runs.length)} of ${count(total, "run")}` : count(total, "run");
    const cut =
      runs.length < compared.runs.length &&
      `Only the first ${MOST_LINES} ticked runs have a line. Group them to use all.`;
    const pooling = runs.length > 1 ? `Where a run has them, ${series.title} is pooled` : undefined;
    return {
      subtitle: `${which}; ${pinnedWords(series)}${loaded.subtitle}`,
      content: chart(lines, { title: series.title, height, noun: axis.noun, width, zoom, named: true, onpick }),
      note: [cut, !loaded.keepsLabelsApart && mixingNote(series, pooling), ...cautions(loaded.lines)],
      // The notes above say the same of runs that lack the series.
      ...(!isMain && { warnings: [] }),
    };
  };
  const load = (call) => series && runs.length > 0 && linesOf(call, { runs, groups, series, axis, x_range });
  return panel.show({
    title: series?.title ?? "Curves",
    depends: [runs, total, groups && [...groups], axis, x_range],
    load,
    draw,
  });
}

/** Each group's final score, best first. Its warnings name the runs that stopped early or have no data. */
export function showScores(panel, series, { groups }) {
  const draw = (frame) => {
    const [names, values] = [frame.columns[0].values, column(frame, "value")];
    const order = [...groups.keys()];
    const columns = [
      {
        label: "group",
        values: names,
        cell: (row, name) => h("span", {}, swatch(lineColor(order.indexOf(names[row]))), name),
      },
      { label: "final, with its 95% interval", values, cell: (row) => column(frame, "text")[row] ?? "–" },
      { label: "runs", values: column(frame, "runs") },
    ];
    const ranked = rowNumbers(frame).sort((a, b) => (values[b] ?? -Infinity) - (values[a] ?? -Infinity) || 0);
    return { subtitle: "over each run's last tenth", content: table(columns, ranked) };
  };
  const load = (call) =>
    call("compare_scores", { groups: Object.fromEntries(groups), series: summary(series, "final") });
  return panel.show({ title: "Scores", load, draw });
}
