// An aggregate along the run, with a band, one line a group, and the contributing count.

import { rowNumbers, rowsByValue, take } from "../api.js";
import { button, notice } from "../dom.js";
import { count, number } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { selection } from "../navigation.js";
import { label as byLabel } from "../selectors.js";
import { current, go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { select } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { askWhy, canExplain, changeFinder } from "./explanation.js";
import { relabelled } from "./label-picker.js";

export const GUTTER = 92;
// Few episodes end in a narrow bucket, so a curve of their results needs wider ones.
const BUCKETS = { ENVIRONMENT_STEP: 256, EPISODE: 64 };
// Environments times buckets that the database reduces in a fraction of a second.
const CELLS = 131_072;

// With more agents than this, the curve pools them, and says so.
const MOST_AGENTS = 12;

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

const ZOOM = {
  get range() {
    const { from, to } = current();
    return from == null && to == null ? undefined : [from, to];
  },
  set: ([from, to] = []) => go({ from, to }),
};

/** A group's key in words. A bin comes as an interval, such as "[0.25, inf)". */
function groupName(key, isBin) {
  const [, low, high] = (isBin && /^\[(.+), (.+)\)$/.exec(key)) || [];
  if (low == null) return key == null ? "unset" : String(key);
  return high === "inf" ? `${number(Number(low))} and up` : `${number(Number(low))} to under ${number(Number(high))}`;
}

/** A line for each group. The frame begins with a column for each grouping, and then x. */
function linesOf(frame, groupings, title, { aggregations, edges }) {
  const levels = frame.columns.slice(0, groupings.length);
  const keys = rowNumbers(frame).map((row) => JSON.stringify(levels.map(({ values }) => values[row])));
  return [...rowsByValue(keys)].map(([key, rows], index) => {
    const parts = JSON.parse(key);
    const read = (name) => take(frame.columns.findLast((each) => each.name[0] === name).values, rows);
    const values = new Map(aggregations.map((name) => [name, read(name)]));
    const counts = take(frame.columns.at(-1).values, rows);
    const [low, high] = edges((name) => values.get(name), counts);
    const label =
      parts.map((part, level) => groupName(part, groupings[level].startsWith("bins("))).join(" · ") || title;
    const x = take(frame.columns[levels.length].values, rows);
    return { label, parts, color: lineColor(index), x, y: values.get(aggregations[0]), low, high, counts };
  });
}

/** `unit` is what the aggregate is across: "environment" or "episode". */
export function curvePanel(unit, height) {
  const { method, bands } = KINDS[unit];
  const bandChoice = select("Band", (value) => go({ band: value }), { showLabel: false });
  const closer = button("Zoom in", () => ZOOM.set([current().at, current().until]), { title: "To the chosen range" });
  const panel = new Panel("curve", { tools: [closer, bandChoice] });
  let [redraw, found] = [null, { changes: [] }];
  const findChanges = changeFinder(() => panel.element.isConnected && redraw());

  panel.update = (state, run, chosen) => {
    const bandName = bands.includes(state.band) ? state.band : bands[0];
    const { axis, filter, series, summary, title } = chosen;
    const grid = unit === "episode" ? chosen.grid(BUCKETS.EPISODE) : chosen.grid(BUCKETS[series.scale], CELLS);
    const split = series.parts <= MOST_AGENTS ? series.mixed.map(([key]) => key) : [];
    const groupings = [...new Set([state.group, ...split.map(byLabel)].filter(Boolean))];
    const pooled = series.mixed.filter(([key]) => !groupings.includes(byLabel(key)));
    const question = JSON.stringify([summary, filter, axis.key]);
    const { changes = [], error } = found.question === question ? found : {};
    bandChoice.set(
      bandName,
      bands.map((value) => ({ value, label: BANDS[value].label })),
    );
    closer.hidden =
      !(state.until - state.at >= 2 * grid.width) || (state.from === state.at && state.to === state.until);

    const onpick = (x, line) => {
      const last = x + grid.width - 1;
      const change = changes.find((each) => each.first <= last && x <= each.last);
      // A click on one agent's line picks that agent, whose rows are then listed.
      const part = (key) => line.parts[groupings.indexOf(byLabel(key))];
      const label = split.reduce((labels, key) => relabelled(key, part(key), labels ?? []), state.label);
      go({ ...selection(x, last), label, ...(change && askWhy(chosen, change.first, change.last)) });
    };
    const explain = (first, last) => go({ ...selection(first, last), ...askWhy(chosen, first, last) });
    const draw = (frame) => {
      if (!frame.length)
        return {
          content: notice(
            "No points here",
            "Loosen the filter, or ",
            button("zoom out", () => ZOOM.set()),
          ),
        };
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
        sharesCounts: split.length > 0 && !state.group,
        selected: chosen.selection,
        onpick,
        onrange: canExplain(run, chosen) ? explain : undefined,
        changes,
        onchange: ({ first, last }) => explain(first, last),
      });
      const buckets = grid.width > 1 ? `, ${count(grid.width, axis.noun)} a point` : `, by ${axis.noun}`;
      const note = [
        series.description,
        mixingNote({ mixed: pooled }),
        error && `Changes are not marked: ${error.message}`,
      ];
      return { content, subtitle: `${pinnedWords(series)}across ${unit}s${buckets}`, note };
    };
    const { aggregations } = BANDS[bandName];
    const request = {
      ...run.scope,
      series: summary,
      ...grid.arguments,
      aggregations,
      filter,
      group_by: groupings.length ? groupings : undefined,
    };
    const depends = [bandName, chosen.selection, changes, error?.message, state.label, ZOOM.range];
    /** Called once the view is drawn, so that the search does not hold it up. */
    panel.markChanges = redraw = () => {
      found = { question, ...findChanges(run, chosen) };
      return panel.update(state, run, chosen);
    };
    return panel.show({ title, depends, load: (call) => call(method, request), draw });
  };
  return panel;
}
