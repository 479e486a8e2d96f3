// The chart of one run-level series, by its own steps. Those may count anything, such as frames or seconds.

import { ask, call } from "../api.js";
import { notice } from "../dom.js";
import { integer, number, span } from "../format.js";
import { moveSelection, selection } from "../navigation.js";
import { quoted } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { Cursor } from "../widgets/cursor.js";
import { zoomAt } from "../widgets/looks.js";
import { bucketLines, bucketWidth, labelsOf } from "./bucket-lines.js";
import { fineness } from "./curve.js";
import { timelineOf } from "./leads.js";

const BUCKETS = 512;
export const METRIC_HEIGHT = 150;

/** [x, first RL step, last RL step] for each bucket of a frame. `of` names its metric or its histogram. */
export async function rlStepsOf(run, of, frame) {
  if (!frame.length) return [];
  const steps = frame.columns.find(({ name }) => name.length === 1 && name[0] === "step").values;
  if (run.info.latest_rl_step == null && !of.isSystem)
    return steps.map((x) => [x, x, x + frame.attrs.grid.width - 1]).sort(([a], [b]) => a - b);
  const request = { run: run.name, metric: of.metric, histogram: Boolean(of.newPanel), ...frame.attrs.grid };
  return (await ask("private/rl-steps", request)).value;
}

/** Where an RL step lies among such buckets, or null beyond them. Between two, steps are taken to pass evenly. */
function placeOf(rlStep, places) {
  const next = places.findIndex(([, , last]) => last >= rlStep);
  if (next < 0) return null;
  const [x, first] = places[next];
  // A series often begins one RL step after the run.
  if (rlStep >= first || next === 0) return rlStep >= first - 1 ? x : null;
  const [earlier, , last] = places[next - 1];
  return earlier + ((x - earlier) * (rlStep - last)) / (first - last);
}

/** The run's timeline on a chart's own steps. */
export async function placedTimeline(run, of, wanted) {
  const events = timelineOf(run);
  const places = events.length ? await rlStepsOf(run, of, await call(...wanted)) : [];
  const noun = run.info.latest_rl_step == null ? "step" : "RL step";
  return events
    .map((event) => ({ ...event, x: placeOf(event.x, places), when: span(noun, event.x, event.x) }))
    .filter(({ x }) => x != null);
}

/** Chooses the RL steps in which a bucket was logged, and shows their environments if there are any. */
export async function pickBucket(panel, run, of, frame, x) {
  const [, first, last] = (await rlStepsOf(run, of, frame)).find(([label]) => label === x);
  if (!run.metrics.length) moveSelection(Math.max(0, first), 0);
  else if (first > run.info.latest_rl_step || last < 0)
    panel.describe(`${integer(x)} lies outside the environments' RL steps`);
  else go({ view: "environments", axis: null, large: null, line: null, ...selection(Math.max(0, first), last) });
}

/** Puts a chart's cursor at the RL step `at`, and its values there in the subtitle. Resolves to its last step. */
export async function readAt(panel, run, of, at, opening = "") {
  const { frame, lines } = panel.shown ?? {};
  if (!frame?.length) return 0;
  const places = at == null ? [] : await rlStepsOf(run, of, frame).catch(() => []);
  const [x] = places.findLast(([, first]) => first <= at) ?? [];
  const values = lines.map((line) =>
    number(line.y[x == null ? line.x.length - 1 : line.x.findLastIndex((each) => each <= x)], 4),
  );
  const { width, last } = frame.attrs.grid;
  const first = x ?? Math.max(...lines.map((line) => line.x.at(-1)));
  const where = `${width > 1 ? "in" : "at"} ${span(nounOf(of), first, Math.min(first + width - 1, last))}`;
  panel.cursor.pin(x ?? null);
  panel.describe(at != null && x == null ? "no point yet" : `${opening}${values.slice(0, 3).join(", ")} ${where}`);
  return of.isSystem ? 0 : last;
}

const nounOf = ({ isSystem }) => (isSystem ? "second" : "step");

export async function showMetric(panel, run, of, at) {
  const { metric } = of;
  const zoom = zoomAt([metric]);
  const request = {
    runs: [run.name],
    series: `${quoted(metric)}(scale=ML_STEP, filter=(evaluation IN ["false", "true"]))`,
    x_range: zoom.range && { type: "StepRange", values: zoom.range },
    buckets_count: BUCKETS * fineness(metric),
  };
  const cursor = (panel.cursor ??= new Cursor());
  const draw = (frame, timeline) => {
    const lines = bucketLines(frame).map((line, index) => ({
      ...line,
      label: [labelsOf(line), line.labels.evaluation && "evaluation"].filter(Boolean).join(", ") || metric,
      color: lineColor(index),
    }));
    panel.shown = { frame, lines };
    if (!lines.length && !zoom.range) return { content: notice("No points yet") };
    const content = chart(lines, {
      title: metric,
      height: METRIC_HEIGHT,
      noun: nounOf(of),
      width: bucketWidth(frame),
      zoom,
      named: lines.some(({ label }) => label !== metric),
      cursor,
      onpick: (x) => pickBucket(panel, run, of, frame, x),
      timeline,
    });
    return { content };
  };
  const wanted = ["fetch_float_series_buckets", request];
  await panel.show({ title: metric, call: wanted, beside: () => placedTimeline(run, of, wanted), draw });
  return readAt(panel, run, of, at);
}
