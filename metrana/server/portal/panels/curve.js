// An aggregate along the run, with a band, one line a group, and the contributing count.

import { take } from "../api.js";
import { button, notice } from "../dom.js";
import { count } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { selection } from "../navigation.js";
import { label as byLabel } from "../selectors.js";
import { current, go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { select } from "../widgets/controls.js";
import { isEnlarged } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { askWhy } from "./explanation.js";
import { groupingOf, groupsOf, valuesAt, withGaps } from "./grouping.js";
import { relabelled } from "./label-picker.js";
import { canExplain } from "./leads.js";

export const GUTTER = 92;
// Few episodes end in a narrow bucket, so a curve of their results needs wider ones.
export const BUCKETS = { ENVIRONMENT_STEP: 256, EPISODE: 64 };
// Environments times buckets that the database reduces in a fraction of a second.
const CELLS = 131_072;
const ENLARGED_FACTOR = 4;

/** By how much the chart with this title asks for more buckets than usual. */
export const fineness = (title) => (isEnlarged(title) ? ENLARGED_FACTOR : 1);

const around = (halfWidth) => (read, counts) => {
  const edge = (sign) =>
    read("avg").map((avg, i) => (read("std")[i] == null ? avg : avg + sign * halfWidth(read("std")[i], counts[i])));
  return [edge(-1), edge(1)];
};
const between = (low, high) => (read) => [read(low), read(high)];

// The first aggregation is the line.
const BANDS = {
  std: { label: "Mean ± std", aggregations: ["avg", "std"], edges: around((std) => std) },
  ci: {
    label: "Mean, 95% interval",
    aggregations: ["avg", "std"],
    edges: around((std, n) => (1.96 * std) / Math.sqrt(n)),
  },
  range: { label: "Mean, min to max", aggregations: ["avg", "min", "max"], edges: between("min", "max") },
  median: { label: "Median, min to max", aggregations: ["median", "min", "max"], edges: between("min", "max") },
  quantiles: { label: "Median, 5% to 95%", aggregations: ["median", "p05", "p95"], edges: between("p05", "p95") },
};
const KINDS = {
  environment: { method: "aggregate_rl_env_series", bands: ["std", "ci", "range", "median"] },
  episode: { method: "aggregate_rl_episodes", bands: ["quantiles", "std", "ci", "range"] },
};

/** The views of a run share this range. */
export const ZOOM = {
  get range() {
    const { from, to } = current();
    return from == null && to == null ? undefined : [from, to];
  },
  set: ([from, to] = []) => go({ from, to }),
};

function linesOf(frame, groupings, title, { aggregations, edges }) {
  return groupsOf(frame, groupings).map(({ rows, ...group }, index) => {
    const values = new Map(aggregations.map((name) => [name, valuesAt(frame, name, rows)]));
    const counts = take(frame.columns.at(-1).values, rows);
    const [low, high] = edges((name) => values.get(name), counts);
    const [x, y] = [take(frame.columns[groupings.length].values, rows), values.get(aggregations[0])];
    return withGaps({ ...group, label: group.label || title, color: lineColor(index), x, y, low, high, counts }, frame);
  });
}

/** The changes to the state by which the lists hold what one point of a line counts: its bucket, agent and group. */
export function pointPicked(state, { groupings, split }, line, first, last) {
  const pick = (labels, key) => relabelled(key, line.keys[groupings.indexOf(byLabel(key))], labels ?? []);
  return { ...selection(first, last), label: split.reduce(pick, state.label), line: line.condition, large: null };
}

/** `unit` is what the aggregate is across: "environment" or "episode". `onward` is added to what a click changes. */
export function curvePanel(unit, height, onward = {}) {
  const { method, bands } = KINDS[unit];
  const bandChoice = select("Band", (value) => go({ band: value }), { showLabel: false });
  const closer = button("Zoom in", () => ZOOM.set([current().at, current().until]), { title: "To the chosen range" });
  const panel = new Panel("curve", { tools: [closer, bandChoice] });

  panel.update = (state, run, chosen, { changes, error, timeline }) => {
    const bandName = bands.includes(state.band) ? state.band : bands[0];
    const { axis, filter, series, summary, title } = chosen;
    const grid =
      unit === "episode"
        ? chosen.grid(BUCKETS.EPISODE * fineness(title))
        : chosen.grid(BUCKETS[series.scale] * fineness(title), CELLS * fineness(title));
    const grouping = groupingOf(state, series);
    const { groupings, pooled } = grouping;
    bandChoice.set(
      bandName,
      bands.map((value) => ({ value, label: BANDS[value].label })),
    );
    closer.hidden =
      !(state.until - state.at >= 2 * grid.width) || (state.from === state.at && state.to === state.until);

    const onpick = (x, line) => {
      const last = Math.min(x + grid.width - 1, state.to ?? Infinity);
      const change = changes.find((each) => each.first <= last && x <= each.last);
      const why = change && askWhy(change.first, change.last);
      go({ ...onward, ...pointPicked(state, grouping, line, x, last), ...why });
    };
    const explain = (first, last) =>
      go({ ...onward, ...selection(first, last), line: null, large: null, ...askWhy(first, last) });
    const draw = (frame) => {
      const zoomOut = button("zoom out", () => ZOOM.set());
      if (!frame.length) return { content: notice("No points here", "Loosen the filter, or ", zoomOut) };
      const content = chart(linesOf(frame, groupings, title, BANDS[bandName]), {
        title,
        height,
        gutter: GUTTER,
        noun: axis.noun,
        width: grid.width,
        extent: [grid.first, grid.last],
        zoom: ZOOM,
        named: groupings.length > 0,
        counted: unit,
        selected: chosen.selection,
        onpick,
        onrange: canExplain(run, chosen) ? explain : undefined,
        changes,
        onchange: ({ first, last }) => explain(first, last),
        timeline,
      });
      const buckets = grid.width > 1 ? `, ${count(grid.width, axis.noun)} a point` : `, by ${axis.noun}`;
      const note = [
        series.description,
        mixingNote({ mixed: pooled }),
        error && `Changes are not marked: ${error.message}`,
      ];
      return { content, subtitle: `${pinnedWords(series)}across ${unit}s${buckets}`, note };
    };
    const request = {
      ...run.scope,
      series: summary,
      ...grid.arguments,
      aggregations: BANDS[bandName].aggregations,
      filter,
      group_by: groupings.length ? groupings : undefined,
    };
    const depends = [bandName, chosen.selection, changes, error?.message, timeline, state.label, ZOOM.range];
    return panel.show({ title, depends, call: [method, request], draw });
  };
  return panel;
}
