// The project's runs, and curves that compare the ticked ones.

import { ask } from "../api.js";
import { failure, fill, h, notice } from "../dom.js";
import { pickedLabels, valuesByKey, withLabels } from "../labels.js";
import { newestOnly } from "../newest-only.js";
import { labelPicker } from "../panels/label-picker.js";
import { AXES, showComparison } from "../runs/comparison.js";
import { differencesPanel } from "../runs/differences.js";
import { EXPERIMENT, colorsOf, groupsOf } from "../runs/grouping.js";
import { runTable } from "../runs/run-table.js";
import { scoresPanel } from "../runs/scores.js";
import { followRenames, pickedElsewhere, tickedAmong } from "../runs/ticked.js";
import { isSuspect } from "../runs/verdicts.js";
import { allOf, containing, metricOptions, metricsOf } from "../selectors.js";
import { go } from "../state.js";
import { select, textBox, toggle } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { sections } from "../widgets/sections.js";

const OPEN_AT_FIRST = 6;

/** A metric of evaluation is one of its own. Those of the machine come last. */
function metricsAmong(stored) {
  // Where training and evaluation share an environment, a call must say whose episodes it means.
  const hasEvaluation = stored.some(({ labels }) => labels.evaluation);
  const ofKind = (evaluation) =>
    metricsOf(
      stored.filter(({ labels }) => Boolean(labels.evaluation) === evaluation),
      evaluation,
    ).map((each) => ({ ...each, plainId: each.id, kind: hasEvaluation ? evaluation : undefined }));
  const marked = (each) => ({
    ...each,
    id: `evaluation:${each.id}`,
    title: `${each.metric} (evaluation)`,
    section: "Evaluation",
  });
  const isSystem = ({ metric }) => metric.startsWith("system/");
  return [...ofKind(false), ...ofKind(true).map(marked)].sort((a, b) => isSystem(a) - isSystem(b));
}

async function seriesOfTicked(ticked, { candidates, elsewhere }, ofMatching) {
  if (!ticked.length) return [];
  const areAlike = ticked.length === candidates.length || ofMatching.every(({ inAll }) => inAll);
  if (areAlike && !elsewhere.length) return ofMatching;
  return (await ask("private/series", { runs: ticked.map(({ name }) => name) })).value;
}

async function survey(state) {
  const named = state.search && `attr(sys/name) ~= ${containing(state.search)}`;
  const listing = { filter: allOf(state.filter, named), include_siblings: state.siblings ? true : undefined };
  const groupBy = state.lines === "experiment" ? EXPERIMENT : state.lines;
  const { runs: candidates, series: ofMatching, ...found } = (await ask("private/runs", { ...listing, groupBy })).value;
  const matching = state.faults ? candidates.filter(isSuspect) : candidates;
  const known = { candidates, matching, elsewhere: await pickedElsewhere(matching, state, groupBy) };
  const ticked = tickedAmong(known, state);
  const ofTicked = await seriesOfTicked(ticked, known, ofMatching);
  const labels = valuesByKey([...ofMatching, ...ofTicked].map((each) => each.labels));
  const picked = pickedLabels(state, labels);
  // The table has columns for what any run logged, and the charts offer what the ticked ones did.
  const [listed, metrics] = [ofMatching, ofTicked].map((all) =>
    metricsAmong(all).map((one) => withLabels(one, picked)),
  );
  const results = listed.filter(({ scale }) => scale === "EPISODE");
  const runs = groupBy ? ticked.filter(({ isSibling }) => !isSibling) : ticked;
  const groups = groupBy && groupsOf(runs, groupBy);
  return {
    ...found,
    ...known,
    byName: new Map(matching.map((run) => [run.name, run])),
    listing,
    runs: runs.map(({ name }) => name),
    siblings: ticked.filter(({ isSibling }) => groupBy && isSibling).map(({ name }) => name),
    groupBy,
    groups,
    colors: colorsOf(runs, groups),
    listed,
    metrics,
    series: metrics.find(({ id }) => id === state.series) ?? metrics[0],
    scored: results.find(({ id }) => id === state.series) ?? results[0],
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
      config.filter(({ differs }) => differs),
    ),
    ...options(
      "Other config",
      config.filter(({ differs }) => !differs),
    ),
  ];
}

export function runsView() {
  const [typed, quiet] = [{ asYouType: true }, { showLabel: false }];
  const search = textBox(
    "Search",
    "Part of a run's name",
    (value) => go({ search: value, page: null }, { replace: true }),
    typed,
  );
  const filter = textBox("Filter", 'e.g. attr(config/lr) < 0.001 AND attr(sys/status) == "finished"', (value) =>
    go({ filter: value, page: null }),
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
  const seriesChoice = select("Series", (series) => go({ series, rank: null }), quiet);
  const [labels, list, many] = [labelPicker(), runTable(), sections(OPEN_AT_FIRST, () => new Panel("comparison"))];
  const main = new Panel("comparison", { tools: [seriesChoice] });
  const [scores, differences, fault, nothing] = [scoresPanel(), differencesPanel(), h("div"), h("div.panel.nothing")];
  const single = h("div.beside", {}, main.element, scores.element, differences.element);
  const results = h("div.stack", {}, nothing, single, many, list.element);
  const content = h(
    "div.view.runs",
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
  empty.hidden = scores.element.hidden = differences.element.hidden = find.hidden = true;

  function showCharts(state, { runs, groups, siblings, colors, metrics, series }) {
    const axisName = Object.hasOwn(AXES, state.axis) ? state.axis : "rl_step";
    const compared = { runs, groups, siblings, colors, axis: AXES[axisName], label: state.label };
    const showsAll = state.charts === "all";
    axisChoice.set(
      axisName,
      Object.entries(AXES).map(([value, { label }]) => ({ value, label })),
    );
    chartsChoice.set(showsAll ? "all" : "one");
    seriesChoice.set(series?.id, metricOptions(metrics));
    find.set(state.find);
    find.hidden = !showsAll;
    const canDraw = Boolean(series) && runs.length > 0;
    const why = runs.length
      ? ["Nothing to draw yet", "These runs have logged no series."]
      : ["No run is ticked", "Tick some in the table to compare them."];
    fill(nothing, !canDraw && notice(...why));
    many.hidden = !showsAll || !canDraw;
    single.hidden = showsAll || !runs.length;
    main.element.hidden = !canDraw;
    scores.element.hidden = !canDraw || !groups || series.scale === "ENVIRONMENT_STEP";
    differences.element.hidden = runs.length !== 2 || Boolean(groups);
    if (!showsAll)
      return [
        canDraw && showComparison(main, series, compared, 280),
        !scores.element.hidden && scores.update(state, series, compared),
        !differences.element.hidden && differences.update(...runs),
      ];
    const sought = metrics.filter(({ title }) => title.toLowerCase().includes((state.find ?? "").toLowerCase()));
    return many
      .update(state, canDraw ? sought : [])
      .map(([metric, panel]) => showComparison(panel, metric, compared, 170));
  }

  const update = newestOnly(async (state) => {
    let surveyed;
    try {
      surveyed = await survey(state);
    } catch (error) {
      if (error.passing || error.needsSignIn) throw error;
      results.hidden = true;
      return fill(fault, failure(error));
    }
    fill(fault);
    results.hidden = false;
    content.hidden = !surveyed.total && !surveyed.listing.filter;
    empty.hidden = !content.hidden;
    grouping.set(state.lines ?? "", groupings(surveyed.attributes));
    labels.update(surveyed.labels, surveyed.picked);
    if (content.isConnected) followRenames(surveyed);
    list.showTicked(surveyed);
    await Promise.all([list.update(state, surveyed), ...showCharts(state, surveyed)]);
    list.diagnose();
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
