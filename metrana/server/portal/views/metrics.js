// The run's own series, one point an update, and its attributes.

import { call } from "../api.js";
import { fill, h, notice } from "../dom.js";
import { bucketLines, bucketWidth, labelsOf } from "../panels/bucket-lines.js";
import { metricsOf, quoted } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { textBox } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { facts, pager } from "../widgets/table.js";

const PAGE = 12;
const BUCKETS = 512;

function showChart(panel, state, run, metric) {
  const series = `${quoted(metric)}(filter=(evaluation IN ["false", "true"]))`;
  const draw = (frame) => {
    const lines = bucketLines(frame).map((line, index) => ({
      ...line,
      label:
        [labelsOf(line.key, metric), line.key.includes("evaluation=true") && "evaluation"].filter(Boolean).join(", ") ||
        metric,
      color: lineColor(index),
    }));
    if (!lines.length) return { content: notice("No points yet") };
    const width = bucketWidth(frame);
    const selected = state.axis === "episode" ? undefined : state.at;
    const onpick = run.metrics.length
      ? (at) => go({ view: "environments", axis: null, at, until: at + width - 1, page: null })
      : undefined;
    return { content: chart(lines, { height: 150, noun: "step", width, selected, onpick }) };
  };
  const load = (ask) => ask("fetch_float_series_buckets", { runs: [run.name], series, buckets_count: BUCKETS });
  return panel.show({ title: metric, depends: state.at, load, draw });
}

export function metricsView() {
  const search = textBox("Search", "Part of a metric's or an attribute's name", (value) =>
    go({ search: value, page: null }),
  );
  const attributes = new Panel("attributes");
  const [grid, footer] = [h("div.charts"), h("div")];
  let [panels, listed] = [[], null];
  attributes.element.classList.add("tall");
  const content = h("div.split.narrow", {}, h("div.stack", {}, grid, footer), attributes.element);

  return {
    element: h("div.view", {}, h("div.toolbar", {}, search), content),
    async update(state, run) {
      const matches = (name) => name.toLowerCase().includes((state.search ?? "").toLowerCase());
      const definitions = await call("list_metric_definitions", { runs: [run.name] });
      const all = metricsOf(definitions.value).filter(({ scale, metric }) => scale === "ML_STEP" && matches(metric));
      const page = state.page ?? 0;
      const metrics = all.slice(page * PAGE, (page + 1) * PAGE).map(({ metric }) => metric);
      search.set(state.search);
      if (listed !== JSON.stringify(metrics)) {
        listed = JSON.stringify(metrics);
        panels = metrics.map(() => new Panel("metric"));
        fill(
          grid,
          panels.map(({ element }) => element),
        );
      }
      const advice = state.search
        ? "Clear the search."
        : "Log losses and other values of the whole run with metrana.log.";
      fill(footer, !all.length && notice("No metrics", advice), all.length > PAGE && pager(page, PAGE, all.length));
      const draw = ({ value }) => {
        const entries = value.filter(([path]) => matches(path));
        return {
          content: entries.length
            ? h("div.scroller", {}, facts(entries))
            : notice("No attributes", "Log some with metrana.log_config."),
        };
      };
      await Promise.all([
        ...metrics.map((metric, index) => showChart(panels[index], state, run, metric)),
        attributes.show({
          title: "Attributes",
          depends: state.search,
          load: (ask) => ask("list_run_attributes", { run: run.name }),
          draw,
        }),
      ]);
    },
  };
}
