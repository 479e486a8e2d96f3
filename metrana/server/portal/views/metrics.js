// The run's own series, such as losses, and its attributes.

import { ask, call } from "../api.js";
import { fill, h, notice } from "../dom.js";
import { integer, moment, number, span } from "../format.js";
import { moveSelection, selection } from "../navigation.js";
import { newestOnly } from "../newest-only.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { nonFiniteBanner } from "../panels/non-finite.js";
import { AXES, metricsOf, quoted } from "../selectors.js";
import { current, go, refresh } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { textBox } from "../widgets/controls.js";
import { Cursor } from "../widgets/cursor.js";
import { zoomAt } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { sections } from "../widgets/sections.js";
import { facts } from "../widgets/table.js";

const OPEN_AT_FIRST = 9;
const BUCKETS = 512;

/** [x, first RL step, last RL step] for each bucket. A metric's own steps may count anything, such as frames. */
async function rlStepsOf(run, metric, frame) {
  if (run.info.latest_rl_step == null) return frame.columns[1].values.map((x) => [x, x, x]).sort(([a], [b]) => a - b);
  return (await ask("private/rl-steps", { run: run.name, metric, ...frame.attrs.grid })).value;
}

/** Draws a metric, and puts its cursor at the RL step `at`. Resolves to its last step. */
async function showMetric(panel, run, metric, at) {
  const zoom = zoomAt([run.uid, metric], refresh);
  const series = `${quoted(metric)}(scale=ML_STEP, filter=(evaluation IN ["false", "true"]))`;
  const request = {
    runs: [run.name],
    series,
    x_range: zoom.range && { type: "StepRange", values: zoom.range },
    buckets_count: BUCKETS,
  };
  const cursor = (panel.cursor ??= new Cursor());
  const draw = (frame) => {
    const lines = bucketLines(frame).map((line, index) => ({
      ...line,
      label: [labelsOf(line), line.labels.evaluation && "evaluation"].filter(Boolean).join(", ") || metric,
      color: lineColor(index),
    }));
    panel.shown = { frame, lines };
    if (!lines.length && !zoom.range) return { content: notice("No points yet") };
    const onpick = async (x) => {
      const [, first, last] = (await rlStepsOf(run, metric, frame)).find(([label]) => label === x);
      if (!run.metrics.length) moveSelection(first, 0);
      else if (first > run.info.latest_rl_step)
        panel.describe(`step ${integer(x)} lies beyond the environments' RL steps`);
      else go({ view: "environments", axis: null, ...selection(first, last) });
    };
    const named = lines.some(({ label }) => label !== metric);
    return {
      content: chart(lines, {
        title: metric,
        height: 150,
        noun: "step",
        width: bucketWidth(frame),
        zoom,
        named,
        cursor,
        onpick,
      }),
    };
  };
  await panel.show({ title: metric, load: (fetch) => fetch("fetch_float_series_buckets", request), draw });
  const { frame, lines } = panel.shown ?? {};
  if (!frame?.length) return 0;
  const [x] =
    (at != null && (await rlStepsOf(run, metric, frame).catch(() => [])).findLast(([, first]) => first <= at)) || [];
  const values = lines.map((line) =>
    number(line.y[x == null ? line.x.length - 1 : line.x.findLastIndex((each) => each <= x)], 4),
  );
  const { width, last } = frame.attrs.grid;
  const first = x ?? Math.max(...lines.map((line) => line.x.at(-1)));
  const where = `${width > 1 ? "in" : "at"} ${span("step", first, Math.min(first + width - 1, last))}`;
  cursor.pin(x ?? null);
  if (at != null && x == null) panel.describe("no point yet");
  else panel.describe(`${values.slice(0, 3).join(", ")} ${where}`);
  return last;
}

export function metricsView() {
  const search = textBox(
    "Search",
    "A metric or an attribute",
    (find) => go({ find, closed: null }, { replace: true }),
    { asYouType: true },
  );
  const [attributes, banner, charts, footer] = [
    new Panel("attributes"),
    nonFiniteBanner(),
    sections(OPEN_AT_FIRST),
    h("div"),
  ];
  const scrub = scrubber((to) => go({ ...selection(to, null), axis: null }, { replace: true }));
  attributes.element.classList.add("tall");
  const content = h("div.split.narrower", {}, h("div.stack", {}, charts, footer), attributes.element);
  const tools = h("div.toolbar.sticky", {}, search, h("div.panel.grown", {}, scrub));

  return {
    element: h("div.view", {}, tools, banner, content),
    keys: scrub.keys,
    update: newestOnly(async (state, run) => {
      const matches = (name) => name.toLowerCase().includes((state.find ?? "").toLowerCase());
      const at = state.axis === "episode" ? undefined : state.at;
      search.set(state.find);
      const definitions = await call("list_metric_definitions", { runs: [run.name] });
      const metrics = metricsOf(definitions.value).filter(({ metric }) => matches(metric));
      const advice = state.find ? "Clear the search." : "This run has logged no series of its own, such as a loss.";
      fill(footer, !metrics.length && notice("No metrics", advice));
      const draw = ({ value }) => {
        const entries = value
          .filter(([path]) => matches(path))
          .map(([path, held]) => [path, path === "sys/created_at" ? moment(held) : held]);
        return { content: entries.length ? h("div.scroller", {}, facts(entries)) : notice("No attribute matches") };
      };
      const load = (fetch) => fetch("list_run_attributes", { run: run.name });
      const [ends] = await Promise.all([
        Promise.all(charts.update(state, metrics).map(([{ metric }, panel]) => showMetric(panel, run, metric, at))),
        attributes.show({ title: "Attributes", depends: state.find, load, draw }),
        banner.update(run),
      ]);
      const latest = run.info.latest_rl_step;
      const axis = latest == null ? { noun: "step" } : AXES.rl_step;
      scrub.set({
        axis,
        position: current().axis === "episode" ? undefined : current().at,
        latest: latest ?? Math.max(0, ...ends),
      });
    }),
  };
}
