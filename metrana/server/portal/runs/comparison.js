// One series across the ticked runs: a line a run, or a line a group with its interval.

import { call as lookUp, column, rowsByValue, take } from "../api.js";
import { notice } from "../dom.js";
import { count, listed } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { alignedGrid, range, selector, summary } from "../selectors.js";
import { freshLink } from "../state.js";
import { chart } from "../widgets/chart.js";
import { isEnlarged, zoomAt } from "../widgets/looks.js";
import { MOST_LINES } from "./grouping.js";

// With more runs than this, finer buckets and a band for each would only hide one another.
const MOST_DETAILED = 12;
const BUCKETS = 64;
const FINER = 4;
const FEWEST_BUCKETS = 8;
const CELL_BUDGET = 131_072; // environments times buckets. More would give a finer curve, and take longer.
export const AXES = {
  rl_step: { label: "Steps", noun: "RL step", range: "RLStepRange" },
  total_env_steps: { label: "Environment steps", noun: "environment step", range: "TotalStepRange" },
  wall_time: { label: "Wall time", noun: "second", range: "WallTimeRange" },
};
const OWN_STEPS = { noun: "step", range: "StepRange" };

// `ownSteps`, `eachRun` and `eachGroup` give the `call` that a panel shows, and how to `read` its frame.

/** A run-level series by its own steps, with a line for each set of labels. */
function ownSteps({ runs, series, grid }) {
  const isDetailed = runs.length <= MOST_DETAILED;
  const read = (frame) =>
    bucketLines(frame).map((line) => ({
      ...line,
      ...(!isDetailed && { low: undefined, high: undefined }),
      name: line.owner,
      label: [line.owner, labelsOf(line)].filter(Boolean).join(" · "),
    }));
  const buckets_count = (isDetailed ? FINER : 1) * grid.buckets_count;
  const request = { runs, series: selector(series), ...grid, buckets_count };
  return { call: ["fetch_float_series_buckets", request], read, keepsLabelsApart: true };
}

/** Buckets that line up with what the store has summed ahead, and fewer of them where there are many environments. */
async function quickGrid(runs, grid) {
  if (runs.length > MOST_DETAILED) return grid;
  const infos = await Promise.all(runs.map(async (run) => (await lookUp("get_rl_info", { run })).value));
  const environments = infos.reduce((total, info) => total + info.environments_count, 0);
  const buckets = Math.max(FEWEST_BUCKETS, Math.min(grid.buckets_count, Math.floor(CELL_BUDGET / environments)));
  if (grid.x_range.type !== AXES.rl_step.range) return { ...grid, buckets_count: buckets };
  const [from, to] = grid.x_range.values;
  const { first, width } = alignedGrid(from, to ?? Math.max(...infos.map((info) => info.latest_rl_step ?? 0)), buckets);
  return { ...grid, x_range: range(AXES.rl_step, first, to), buckets_count: undefined, bucket_width: width };
}

function eachRun({ runs, series, grid }) {
  const unit = { EPISODE: "episode", ENVIRONMENT_STEP: "environment", ML_STEP: "point" }[series.scale];
  const read = (frame) => {
    const rowsOf = rowsByValue(frame.columns[0].values);
    return runs.map((name) => {
      const [, x, y, counts] = frame.columns.map(({ values }) => take(values, rowsOf.get(name) ?? []));
      const marks = x.filter((_, row) => Number.isNaN(y[row])).map((at) => ({ x: at, value: NaN }));
      const detail = (row) => count(counts[row], unit);
      return { name, label: name, x, y: y.map((value) => (Number.isNaN(value) ? null : value)), marks, detail };
    });
  };
  const call = async () => {
    const buckets = unit === "environment" ? { ...(await quickGrid(runs, grid)), across: "environments" } : grid;
    return ["fetch_run_curves", { runs, series: summary(series, "avg"), ...buckets }];
  };
  return { call, read, what: `mean across ${unit}s` };
}

/** A group's line goes on while any of its runs does, and is dashed where some have no value. */
function eachGroup({ groups, series, grid }) {
  const read = (frame) => {
    const rowsOf = rowsByValue(frame.columns[0].values);
    return [...groups].map(([name, { length }]) => {
      const rows = rowsOf.get(name) ?? [];
      const [y, low, high, counts] = ["value", "low", "high", "runs"].map((part) => take(column(frame, part), rows));
      const most = Math.max(0, ...counts);
      const detail = (row) => (counts[row] < length ? `${counts[row]} of ` : "") + count(length, "run");
      const [x, partial] = [take(frame.columns[1].values, rows), counts.map((present) => present < most)];
      return { name, label: name, x, y, low, high, detail, partial, lacking: length - most };
    });
  };
  const request = { groups: Object.fromEntries(groups), series: summary(series, "avg"), ...grid, min_runs: 1 };
  return { call: ["compare_runs", request], read, what: "interquartile mean and its 95% interval" };
}

function cautions(lines) {
  const dashed = listed(lines.filter(({ partial }) => partial?.includes(true)).map(({ label }) => label));
  const lacking = lines
    .filter((line) => line.lacking && line.x.length)
    .map((line) => `${count(line.lacking, "run")} of ${line.label}`);
  return [
    dashed && `Dashed where some of the group's runs have no value, so that the others alone count: ${dashed}.`,
    lacking.length > 0 && `Left out for lack of data: ${listed(lacking)}.`,
  ];
}

/**
 * `compared` is {runs, groups, siblings, colors, axis, label}: the names of the ticked runs, their groups if any, the
 * siblings that those leave out, and each line's colour.
 */
export function showComparison(panel, series, compared, height) {
  const { groups, siblings, colors } = compared;
  const runs = groups ? compared.runs : compared.runs.slice(0, MOST_LINES);
  const axis = series.scale === "ML_STEP" && compared.axis === AXES.rl_step ? OWN_STEPS : compared.axis;
  const zoom = zoomAt(["runs", series.id, axis.range]);
  const grid = {
    x_range: { type: axis.range, values: zoom.range ?? [0, null] },
    evaluation: series.kind,
    buckets_count: (isEnlarged(series.title) ? FINER : 1) * BUCKETS,
  };
  const kind = groups ? eachGroup : axis === OWN_STEPS ? ownSteps : eachRun;
  const { call, read, what, keepsLabelsApart } = kind({ runs, groups, series, grid });

  const draw = (frame) => {
    const all = read(frame);
    const lines = all.filter(({ x }) => x.length).map((line) => ({ ...line, color: colors.get(line.name) }));
    if (!lines.length && !zoom.range)
      return { content: notice("Nothing to draw yet", "These runs have no such points. Pick another series or axis.") };
    const width = bucketWidth(frame);
    const open = (at, { name }) => {
      const place = { series: series.plainId, label: compared.label, at, until: at + width - 1 };
      const data = series.evaluation ? "evaluation" : null;
      location.hash = freshLink({ view: "environments", run: name, data, ...place });
    };
    const onpick = !groups && axis === AXES.rl_step ? open : undefined;
    const drawn = new Set(lines.map(({ name }) => name));
    const absent = [...colors.keys()].filter((name) => !drawn.has(name));
    const pooling = runs.length > 1 ? `Where a run has them, ${series.title} is pooled` : undefined;
    return {
      subtitle: `${count(runs.length, "run")}; ${pinnedWords(series)}${what ? `${what}, ` : ""}by ${axis.noun}`,
      content: chart(lines, { title: series.title, height, noun: axis.noun, width, zoom, named: true, onpick }),
      note: [
        runs.length < compared.runs.length &&
          `Only the first ${MOST_LINES} ticked runs have a line. Group them to use all.`,
        siblings.length > 0 && `Rewound or displaced data is no seed, so the groups leave out ${listed(siblings)}.`,
        !keepsLabelsApart && mixingNote(series, pooling),
        ...cautions(all),
        absent.length > 0 && `No line, for lack of data: ${listed(absent)}.`,
      ],
      // The last note says as much.
      warnings: frame.warnings.filter((warning) => !warning.includes("there is no value in this range")),
    };
  };
  return panel.show({
    title: series.title,
    depends: [runs, groups && [...groups], grid, [...colors], siblings, compared.runs.length, compared.label],
    call,
    draw,
  });
}
