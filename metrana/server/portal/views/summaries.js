// Each component of the observations and the actions along the run, from the episodes' summaries.

import { take } from "../api.js";
import { fill, h, notice } from "../dom.js";
import { count, naturalOrder, number } from "../format.js";
import { mixingNote, pinnedWords, withLabels } from "../labels.js";
import { newestOnly } from "../newest-only.js";
import { BUCKETS, ZOOM, fineness, pointPicked } from "../panels/curve.js";
import { groupingOf, groupsOf, valuesAt, withGaps } from "../panels/grouping.js";
import { labelPicker } from "../panels/label-picker.js";
import { diagnose, timelineOf } from "../panels/leads.js";
import { nonFiniteBanner } from "../panels/non-finite.js";
import { dataToggle, groupChoice } from "../panels/toolbar.js";
import { choices } from "../run.js";
import { summary } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { select, textBox } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { sections } from "../widgets/sections.js";

const OPEN_AT_FIRST = 12;
// The statistics of an episode that give a chart its line, the bottom of its band, and the top.
const STATISTICS = {
  mean: { label: "Mean, min to max", of: ["mean", "min", "max"] },
  std: { label: "Spread of actions", of: ["std", "std", "std"] },
  at_bound: { label: "Share of actions at a bound", of: ["at_bound", "at_bound", "at_bound"] },
};
const AGGREGATIONS = ["avg", "min", "max"];

/** The frame has the series, the groupings and the RL step first. */
function linesOf(frame, groupings, names, title) {
  const [series, steps] = [frame.columns[0].values, frame.columns[1 + groupings.length].values];
  return groupsOf(frame, groupings, 1).map(({ rows, ...group }, index) => {
    const [middle, ...edges] = names.map((name) => rows.filter((row) => series[row] === name));
    const x = take(steps, middle);
    const [low, high] = edges.map((edge, side) => {
      const values = valuesAt(frame, AGGREGATIONS[1 + side], edge);
      const byStep = new Map(edge.map((row, place) => [steps[row], values[place]]));
      return x.map((step) => byStep.get(step) ?? null);
    });
    const [y, counts] = ["avg", "episodes"].map((name) => valuesAt(frame, name, middle));
    const line = { ...group, label: group.label || title, color: lineColor(index), x, y, low, high, counts };
    return withGaps(line, frame);
  });
}

function showComponent(panel, { title, bounds }, statistic, state, run) {
  const names = STATISTICS[statistic].of.map((each) => `${title}/${each}`);
  const metrics = [...new Set(names)].map((name) => withLabels(run.summaries.get(name), run.picked));
  const [series] = metrics;
  const chosen = choices({ ...state, axis: null, ...(state.axis === "episode" && NO_PLACE) }, run, [series]);
  const grid = chosen.grid(BUCKETS.EPISODE * fineness(title));
  const grouping = groupingOf(state, series);
  const { groupings, pooled } = grouping;
  const request = {
    ...run.scope,
    series: metrics.map((each) => summary(each, "avg")),
    ...grid.arguments,
    aggregations: AGGREGATIONS,
    filter: state.filter,
    group_by: groupings.length ? groupings : undefined,
  };
  const timeline = timelineOf(run);
  const draw = (frame) => {
    if (!frame.length) return { content: notice("No summaries here", "Loosen the filter, or zoom out.") };
    const onpick = (x, line) => {
      const point = pointPicked(state, grouping, line, x, Math.min(x + grid.width - 1, state.to ?? Infinity));
      go({ view: "episodes", series: series.id, fn: null, axis: null, ...point });
    };
    const content = chart(linesOf(frame, groupings, names, title), {
      title,
      height: 150,
      noun: "RL step",
      width: grid.width,
      extent: [grid.first, grid.last],
      zoom: ZOOM,
      named: groupings.length > 0,
      counted: "episode",
      selected: chosen.selection,
      onpick,
      timeline,
    });
    const facts = [bounds, grid.width > 1 && `${count(grid.width, "RL step")} a point`].filter(Boolean);
    const subtitle = `${pinnedWords(series)}${[statistic.replace("_", " "), ...facts].join(", ")}`;
    return { content, subtitle, note: mixingNote({ mixed: pooled }) };
  };
  const depends = [chosen.selection, timeline, state.label, ZOOM.range];
  return panel.show({ title, call: ["aggregate_rl_episodes", request], depends, draw });
}

const NO_PLACE = { at: null, until: null, from: null, to: null };

/** An entry, as `sections` takes them, for each component that has the statistic. */
function chartsOf(run, statistic) {
  const having = run.components.filter(({ statistics }) => statistics.includes(statistic));
  const byName = new Map();
  for (const { component, low, high } of having) {
    const bounds = low != null && `bounds ${number(low)} to ${number(high)}`;
    // Agents may have bounds of their own.
    byName.set(component, byName.has(component) && byName.get(component) !== bounds ? false : bounds);
  }
  return [...byName.keys()].sort(naturalOrder).map((title) => ({
    id: title,
    title,
    bounds: byName.get(title),
    section: title.replace(/\[[\d, ]+\]$/, ""),
    newPanel: () => new Panel("summary"),
  }));
}

export function summariesView() {
  const onsearch = (component) => go({ component, closed: null }, { replace: true });
  const search = textBox("Search", "A component", onsearch, { asYouType: true });
  const statisticChoice = select("Show", (statistic) => go({ statistic }));
  const [labels, data, group] = [labelPicker(), dataToggle(), groupChoice()];
  const filter = textBox("Filter", "e.g. episode_reward:avg < 0", (value) => go({ filter: value, page: null }));
  const [banner, charts, footer] = [nonFiniteBanner(), sections(OPEN_AT_FIRST), h("div")];
  const tools = h("div.toolbar", {}, search, statisticChoice, labels, data, group, filter);
  return {
    element: h("div.view", {}, tools, banner, charts, footer),
    update: newestOnly(async (state, run) => {
      const offered = Object.keys(STATISTICS).filter((each) => chartsOf(run, each).length);
      const statistic = offered.includes(state.statistic) ? state.statistic : "mean";
      const wanted = (state.component ?? "").toLowerCase();
      const matching = chartsOf(run, statistic).filter(({ title }) => title.toLowerCase().includes(wanted));
      search.set(state.component);
      statisticChoice.set(
        statistic,
        offered.map((value) => ({ value, label: STATISTICS[value].label })),
      );
      labels.update(run.labels, run.picked);
      data.update(run);
      group.update(state, run);
      filter.set(state.filter);
      const advice = wanted
        ? "Clear the search."
        : "An integration, or log_rollout, makes them from observations and actions.";
      fill(footer, !matching.length && notice("No summaries", advice));
      const shown = charts
        .update(state, matching)
        .map(([each, panel]) => showComponent(panel, each, statistic, state, run));
      await Promise.all([...shown, banner.update(run)]);
      diagnose(run);
    }),
  };
}
