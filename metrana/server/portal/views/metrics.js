// The run's own series, such as losses, its histograms, its machine's readings, and its attributes.

import { call, records } from "../api.js";
import { fill, h, notice } from "../dom.js";
import { moment } from "../format.js";
import { selection } from "../navigation.js";
import { newestOnly } from "../newest-only.js";
import { histogramCharts, showHistogram } from "../panels/histogram-chart.js";
import { diagnose } from "../panels/leads.js";
import { showMetric } from "../panels/metric-chart.js";
import { nonFiniteBanner } from "../panels/non-finite.js";
import { AXES, metricsOf } from "../selectors.js";
import { current, go } from "../state.js";
import { textBox } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { sections } from "../widgets/sections.js";
import { facts } from "../widgets/table.js";

const OPEN_AT_FIRST = 9;

/** An entry for each chart, as `sections` takes them. */
async function chartsOf(run) {
  const [logged, system, histograms] = await Promise.all([
    call("list_metric_definitions", { runs: [run.name] }),
    call("list_metric_definitions", { runs: [run.name], prefixes: "system/" }),
    call("list_histograms", { run: run.name }),
  ]);
  const metrics = metricsOf(logged.value);
  const names = new Set(metrics.map(({ metric }) => metric));
  const readings = metricsOf(system.value).filter(({ metric }) => !names.has(metric));
  return [
    ...metrics,
    ...readings.map((each) => ({ ...each, isAside: true, isSystem: true })),
    ...histogramCharts(records(histograms)),
  ];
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
      const metrics = (await chartsOf(run)).filter(({ title }) => matches(title));
      const advice = state.find ? "Clear the search." : "This run has logged no series of its own, such as a loss.";
      fill(footer, !metrics.length && notice("No metrics", advice));
      const draw = ({ value }) => {
        const entries = value
          .filter(([path]) => matches(path))
          .map(([path, held]) => [path, path === "sys/created_at" ? moment(held) : held]);
        return { content: entries.length ? h("div.scroller", {}, facts(entries)) : notice("No attribute matches") };
      };
      const show = ([metric, panel]) => (metric.newPanel ? showHistogram : showMetric)(panel, run, metric, at);
      const wanted = ["list_run_attributes", { run: run.name }];
      const [ends] = await Promise.all([
        Promise.all(charts.update(state, metrics).map(show)),
        attributes.show({ title: "Attributes", depends: state.find, call: wanted, draw }),
        banner.update(run),
      ]);
      const latest = run.info.latest_rl_step;
      const axis = latest == null ? { noun: "step" } : AXES.rl_step;
      scrub.set({
        axis,
        position: current().axis === "episode" ? undefined : current().at,
        latest: latest ?? Math.max(0, ...ends),
      });
      diagnose(run);
    }),
  };
}
