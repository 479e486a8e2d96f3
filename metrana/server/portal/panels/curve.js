// An aggregate along the run, with a band, one line a group, and the contributing count.

import { column, rowNumbers, rowsByValue, take } from "../api.js";
import { notice } from "../dom.js";
import { count, text } from "../format.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { select } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { zoomOut } from "./toolbar.js";

export const GUTTER = 92;
// Few episodes end in a narrow bucket, so a curve of their results needs wider ones.
const BUCKETS = { ENVIRONMENT_STEP: 256, EPISODE: 64 };
// Environments times buckets that the database reduces in a fraction of a second.
const CELLS = 131_072;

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

/** `unit` is what the aggregate is across: "environment" or "episode". */
export function curvePanel(unit, height) {
  const { method, bands } = KINDS[unit];
  const bandChoice = select("Band", (value) => go({ band: value }), { showLabel: false });
  const whole = zoomOut();
  const panel = new Panel("curve", { tools: [whole, bandChoice] });

  panel.update = (state, run, chosen) => {
    const bandName = bands.includes(state.band) ? state.band : bands[0];
    const { aggregations, edges } = BANDS[bandName];
    const { axis, filter, summary, title } = chosen;
    const grid = unit === "episode" ? chosen.grid(BUCKETS.EPISODE) : chosen.grid(BUCKETS[chosen.series.scale], CELLS);
    bandChoice.set(
      bandName,
      bands.map((value) => ({ value, label: BANDS[value].label })),
    );
    whole.hidden = state.from == null && state.to == null;

    const draw = (frame) => {
      if (!frame.length)
        return { content: notice("No points here", "Loosen the filter, or go back to the whole run.") };
      const groups = state.group ? rowsByValue(frame.columns[0].values) : new Map([[title, rowNumbers(frame)]]);
      const lines = [...groups].map(([key, rows], index) => {
        const values = new Map(
          aggregations.map((name) => [name, take(frame.columns.findLast((c) => c.name[0] === name).values, rows)]),
        );
        const counts = take(frame.columns.at(-1).values, rows);
        const [low, high] = edges((name) => values.get(name), counts);
        const x = take(state.group ? frame.columns[1].values : column(frame, axis.key), rows);
        const label = key == null ? "unset" : text(key);
        return { label, color: lineColor(index), x, y: values.get(aggregations[0]), low, high, counts };
      });
      const content = chart(lines, {
        height,
        gutter: GUTTER,
        noun: axis.noun,
        width: grid.width,
        extent: [grid.first, grid.last],
        counted: unit,
        selected: state.at,
        onpick: (x) => go({ at: x, until: x + grid.width - 1, page: null }),
        onzoom: (from, to) => go({ from, to }),
      });
      const buckets = grid.width > 1 ? `, ${count(grid.width, axis.noun)} a point` : `, by ${axis.noun}`;
      return { content, subtitle: `across ${unit}s${buckets}`, note: chosen.series.description };
    };
    const request = { run: run.name, series: summary, ...grid.arguments, aggregations, filter, group_by: state.group };
    return panel.show({ title, depends: [bandName, state.at], load: (call) => call(method, request), draw });
  };
  return panel;
}
