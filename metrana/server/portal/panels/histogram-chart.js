// A histogram over time: a column of shaded bins for each bucket of steps, under the median and its range.

import { column } from "../api.js";
import { notice } from "../dom.js";
import { count, number } from "../format.js";
import { lineColor, token } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { Cursor } from "../widgets/cursor.js";
import { zoomAt } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { labelsOf } from "./bucket-lines.js";
import { fineness } from "./curve.js";
import { METRIC_HEIGHT, pickBucket, placedTimeline, readAt } from "./metric-chart.js";

const BUCKETS = 96;
const MARKS = { nan: NaN, inf: Infinity, neg_inf: -Infinity };

/** An entry, as `sections` takes them, for each row of `list_histograms`. */
export const histogramCharts = (rows) =>
  rows.map(({ name, labels }) => ({
    id: JSON.stringify(["histogram", name, labels]),
    metric: name,
    labels,
    title: [name, labelsOf({ labels }), labels.evaluation && "evaluation"].filter(Boolean).join(", "),
    section: name.slice(0, Math.max(0, name.lastIndexOf("/"))) || "General",
    newPanel: () => new Panel("histogram"),
  }));

/** Each column is shaded against its own fullest bin, by the root, so that a thin tail can be seen. */
function shading(steps, counts, { edges, grid }, color) {
  return (plot) => {
    const { ctx, bbox } = plot;
    const [across, down] = ["x", "y"].map((axis) => (value) => Math.round(plot.valToPos(value, axis, true)));
    const heights = edges.map(down);
    ctx.save();
    ctx.clip(new Path2D(`M${bbox.left},${bbox.top}h${bbox.width}v${bbox.height}h${-bbox.width}z`));
    ctx.fillStyle = color;
    steps.forEach((step, row) => {
      // Histograms are often logged far apart, so a column reaches half-way to its neighbours.
      const [before, after] = [steps[row - 1], steps[row + 1]];
      const [left, right] = [
        before ?? 2 * step - (after ?? step + grid.width),
        after ?? 2 * step - (before ?? step - grid.width),
      ].map((neighbour) => across((step + neighbour) / 2));
      const fullest = Math.max(...counts[row]);
      counts[row].forEach((held, bin) => {
        ctx.globalAlpha = held ? 0.75 * Math.sqrt(held / fullest) : 0;
        ctx.fillRect(left, heights[bin + 1], right - left, heights[bin] - heights[bin + 1]);
      });
    });
    ctx.restore();
  };
}

function medianLine(frame) {
  const read = (name) => column(frame, name);
  const x = read("step");
  const marks = Object.entries(MARKS).flatMap(([name, value]) =>
    x.filter((_, row) => read(name)[row]).map((step) => ({ x: step, value })),
  );
  const detail = (row) =>
    [
      `middle half ${number(read("p25")[row], 4)} to ${number(read("p75")[row], 4)}`,
      count(Math.round(read("count")[row]), "value"),
    ].join(" · ");
  return {
    label: "median",
    color: token("muted"),
    x,
    y: read("median"),
    low: read("min"),
    high: read("max"),
    marks,
    detail,
  };
}

export async function showHistogram(panel, run, of, at) {
  const { metric: name, labels, title } = of;
  const zoom = zoomAt(["histogram", title]);
  const request = {
    run: run.name,
    name,
    labels: Object.keys(labels).length ? labels : undefined,
    x_range: zoom.range && { type: "StepRange", values: zoom.range },
    buckets_count: BUCKETS * fineness(`${title} (histogram)`),
  };
  const cursor = (panel.cursor ??= new Cursor());
  const draw = (frame, timeline) => {
    const lines = frame.length ? [medianLine(frame)] : [];
    panel.shown = { frame, lines };
    if (!frame.length && !zoom.range) return { content: notice("No histograms yet") };
    const content = chart(lines, {
      title: `${title} (histogram)`,
      height: METRIC_HEIGHT,
      noun: "step",
      width: frame.attrs.grid.width,
      zoom,
      cursor,
      onpick: (x) => pickBucket(panel, run, of, frame, x),
      underlay: shading(column(frame, "step"), column(frame, "counts"), frame.attrs, lineColor(0)),
      timeline,
    });
    return { content, note: frame.attrs.series.length > 1 && `Pooled over ${frame.attrs.series.join(", ")}.` };
  };
  const wanted = ["fetch_histograms", request];
  await panel.show({ title, call: wanted, beside: () => placedTimeline(run, of, wanted), draw });
  return readAt(panel, run, of, at, "median ");
}
