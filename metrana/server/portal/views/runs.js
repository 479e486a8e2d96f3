// The project's runs, and curves that compare the ticked ones.

import { ask, call, column } from "../api.js";
import { failure, fill, h, notice } from "../dom.js";
import { pickedLabels, valuesByKey, withLabels } from "../labels.js";
import { newestOnly } from "../newest-only.js";
import { labelPicker } from "../panels/label-picker.js";
import { AXES, showComparison, showScores } from "../runs/comparison.js";
import { EXPERIMENT, groupsOf } from "../runs/grouping.js";
import { runTable } from "../runs/run-table.js";
import { tickedAmong } from "../runs/ticked.js";
import { allOf, containing, metricOptions, metricsOf } from "../selectors.js";
import { go } from "../state.js";
import { select, textBox, toggle } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { sections } from "../widgets/sections.js";

const MOST_RUNS = 10_000;
const OPEN_AT_FIRST = 6;

/** What these runs logged. A metric of evaluation is one of its own. */
async function metricsOfRuns(runs) {
  if (!runs.length) return [];
  const { value } = await ask("private/series", { runs });
  const ofKind = (evaluation) =>
    metricsOf(
      value.filter(({ labels }) => Boolean(labels.evaluation) === evaluation),
      evaluation,
    ).map((each) => ({ ...each, plainId: each.id }));
  const marked = (each) => ({
    ...each,
    id: `evaluation:${each.id}`,
    title: `${each.metric} (evaluation)`,
    section: "Evaluation",
  });
  return [...ofKind(false), ...ofKind(true).map(marked)];
}

async function survey(state) {
  const named = state.search && `attr(sys/name) ~= ${containing(state.search)}`;
  const listing = { filter: allOf(state.filter, named), include_siblings: state.siblings ? true : undefined };
  const frame = await call("fetch_runs", { ...listing, max_runs: MOST_RUNS });
  const matching = column(frame, "name");
  const runs = tickedAmong(matching, state);
  const path = state.lines === "experiment" ? EXPERIMENT : state.lines;
  const [ofAll, ofTicked, attributes, groups] = await Promise.all([
    metricsOfRuns(matching),
    metricsOfRuns(runs),
    ask("private/run-attributes", { runs: matching }),
    path && runs.length ? groupsOf(runs, path) : undefined,
  ]);
  const labels = valuesByKey(ofAll.flatMap(({ stored }) => stored));
  const picked = pickedLabels(state, labels);
  // The table has columns for what any run logged, and the charts offer what the ticked ones did.
  const [listed, metrics] = [ofAll, ofTicked].map((logged) => logged.map((each) => withLabels(each, picked)));
  const series = metrics.find(({ id }) => id === state.series) ?? metrics[0];
  const results = listed.filter(({ scale }) => scale === "EPISODE");
  const scored = results.find(({ id }) => id === state.series) ?? results[0];
  return {
    listing,
    matching,
    runs,
    groups,
    total: frame.attrs.total_count,
    attributes: attributes.value,
    listed,
    metrics,
    series,
    scored,
    labels,
    picked,
  };
}

function groupings(attributes) {
  const config = attributes.filter(({ path }) => path.startsWith("config/"));
  const options = (group, paths) =>
    paths.map(({ path }) => ({ value: path, label: path.slice("config/".length), group }));
  return [
    { value: "", label: "Nothing" },
    { value: "experiment", label: "Experiment" },
    ...options(
      "Config that differs",
      config.filter(({ values }) => values > 1),
    ),
    ...options(
      "Other config",
      config.filter(({ values }) => values <= 1),
    ),
  ];
}

export function runsView() {
  const [typed, quiet] = [{ asYouType: true }, { showLabel: false }];
  const anew = { page: null, pick: null, omit: null };
  const search = textBox(
    "Search",
    "Part of a run's name",
    (value) => go({ search: value, ...anew }, { replace: true }),
    typed,
  );
  const filter = textBox("Filter", 'e.g. attr(config/lr) < 0.001 AND attr(sys/status) == "finished"', (value) =>
    go({ filter: value, ...anew }),
  );
  const grouping = select("Group by", (lines) => go({ lines }));
  const axisChoice = select("Along", (axis) => go({ axis }));
  const chartsChoice = toggle("Charts", { one: "One metric", all: "All metrics" }, (value) =>
    go({ charts: value === "all" ? value : null }),
  );
  const find = textBox(
    "Metrics",
    "Part of a metric's name",
    (value) => go({ find: value, closed: null }, { replace: true }),
    typed,
  );
  const seriesChoice = select("Series", (series) => go({ series }), quiet);
  const [labels, list, many] = [labelPicker(), runTable(), sections(OPEN_AT_FIRST)];
  const [main, scores, fault] = [new Panel("comparison", { tools: [seriesChoice] }), new Panel("scores"), h("div")];
  const single = h("div.beside", {}, main.element, scores.element);
  const results = h("div.stack", {}, single, many, list.element);
  const content = h(
    "div.view",
    {},
    h("div.toolbar", {}, search, filter, grouping, labels, axisChoice, chartsChoice, find),
    fault,
    results,
  );
  const empty = notice(
    "No runs in this project yet",
    "Start a training, or run ",
    h("code", {}, "metrana demo"),
    ". They will appear here.",
  );
  empty.hidden = scores.element.hidden = find.hidden = true;

  function showCharts(state, { runs, groups, total, metrics, series }) {
    const axisName = Object.hasOwn(AXES, state.axis) ? state.axis : "rl_step";
    const compared = { runs, groups, total, axis: AXES[axisName], label: state.label };
    const showsAll = state.charts === "all";
    axisChoice.set(
      axisName,
      Object.entries(AXES).map(([value, { label }]) => ({ value, label })),
    );
    chartsChoice.set(showsAll ? "all" : "one");
    seriesChoice.set(series?.id, metricOptions(metrics));
    seriesChoice.hidden = !series;
    find.set(state.find);
    find.hidden = many.hidden = !showsAll;
    single.hidden = showsAll;
    scores.element.hidden = !groups || !series || series.scale === "ENVIRONMENT_STEP";
    if (!showsAll)
      return [
        showComparison(main, series, compared, { height: 280, isMain: true }),
        !scores.element.hidden && showScores(scores, series, compared),
      ];
    const sought = metrics.filter(({ title }) => title.toLowerCase().includes((state.find ?? "").toLowerCase()));
    return many
      .update(state, sought)
      .map(([metric, panel]) => showComparison(panel, metric, compared, { height: 170 }));
  }

  const update = newestOnly(async (state) => {
    let surveyed;
    try {
      surveyed = await survey(state);
    } catch (error) {
      if (error.passing) throw error;
      results.hidden = true;
      return fill(fault, failure(error));
    }
    fill(fault);
    results.hidden = false;
    content.hidden = !surveyed.total && !surveyed.listing.filter;
    empty.hidden = !content.hidden;
    grouping.set(state.lines ?? "", groupings(surveyed.attributes));
    labels.update(surveyed.labels, surveyed.picked);
    list.showTicked(surveyed);
    await Promise.all([list.update(state, surveyed), ...showCharts(state, surveyed)]);
  });

  return {
    element: h("div", {}, content, empty),
    update(state) {
      search.set(state.search);
      filter.set(state.filter);
      return update({ ...state, lines: state.lines === "run" ? undefined : state.lines });
    },
  };
}
