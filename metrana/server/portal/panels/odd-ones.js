// The heatmap of environments against time.

import { call, column, rowsByValue } from "../api.js";
import { notice } from "../dom.js";
import { count, naturalOrder } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { openExtreme } from "../navigation.js";
import { judge } from "../oddness.js";
import { go } from "../state.js";
import { toggle } from "../widgets/controls.js";
import { heatmap } from "../widgets/heatmap.js";
import { Panel } from "../widgets/panel.js";
import { GUTTER } from "./curve.js";
import { nonFinitePoints } from "./non-finite.js";

const BUCKETS = 64;
// Fewer than the curve has, since each of these cells travels to the browser.
const CELLS = 32_768;

export function heatmapPanel() {
  const quiet = { showLabel: false };
  const colors = toggle("Colour", { deviation: "Deviation", value: "Value" }, (value) => go({ color: value }), quiet);
  const detail = toggle("Detail", { quick: "Quick", fine: "Fine" }, (value) => go({ detail: value }), quiet);
  const panel = new Panel("heatmap", { tools: [detail, colors] });

  panel.update = (state, run, chosen) => {
    const { axis, filter, series, summary } = chosen;
    const grid = chosen.grid(BUCKETS, CELLS);
    const byValue = state.color === "value";
    colors.set(byValue ? "value" : "deviation");
    detail.set(state.detail === "fine" ? "fine" : "quick");
    detail.hidden = state.detail !== "fine" && !grid.isCoarsened;

    const request = { ...run.scope, series: summary, ...grid.arguments, filter, group_by: "environment_id" };
    const wanted = ["aggregate_rl_env_series", request, { max_series: Math.max(1, run.info.environments_count) }];
    const beside = async () => ((await call(...wanted)).attrs.non_finite_points ? nonFinitePoints(run, series) : []);
    const draw = (frame, broken) => {
      if (!frame.length) return { content: notice("No environments here", "Loosen the filter."), warnings: [] };
      const bucketOf = (x) => Math.floor((x - grid.first) / grid.width);
      const [xs, values] = [column(frame, axis.key), column(frame, "avg")];
      const rows = new Map();
      for (const [name, numbers] of rowsByValue(frame.columns[0].values)) {
        rows.set(name, {
          name,
          cells: numbers.map((row) => ({ name, bucket: bucketOf(xs[row]), value: values[row] })),
        });
      }
      for (const point of broken.filter((each) => each[axis.key] >= grid.first && each[axis.key] <= grid.last)) {
        const [name, bucket] = [point.environment_id, bucketOf(point[axis.key])];
        if (!filter && !rows.has(name)) rows.set(name, { name, cells: [] });
        const cells = rows.get(name)?.cells ?? [];
        const cell = cells.find((each) => each.bucket === bucket) ?? cells[cells.push({ name, bucket }) - 1];
        cell.nonFinite = true;
      }
      const sorted = [...rows.values()].sort((a, b) => naturalOrder(a.name, b.name));
      judge(sorted);
      const onpick = (name, bounds, best) => openExtreme(run, chosen, name, bounds ?? [grid.first, grid.last], best);
      const content = heatmap(sorted, {
        grid,
        noun: axis.noun,
        gutter: GUTTER,
        byValue,
        selected: chosen.selection,
        onpick,
      });
      const width = grid.width > 1 ? `, ${count(grid.width, axis.noun)} a cell` : "";
      // The curve above already shows this query's warnings.
      const subtitle = `${pinnedWords(series)}among ${count(sorted.length, "environment")}${width}`;
      return { content, subtitle, note: mixingNote(series), warnings: [] };
    };
    return panel.show({ title: "The odd ones", depends: [byValue, chosen.selection], call: wanted, beside, draw });
  };
  return panel;
}
