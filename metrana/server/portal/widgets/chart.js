// Lines with bands, marks for values that are not finite, and a strip with the contributing count.

import uPlot from "../vendor/uplot/uPlot.esm.js";
import { h, swatch } from "../dom.js";
import { capitalised, count, number, span, ticks } from "../format.js";
import { token } from "../theme.js";
import { surface, tooltip } from "./surface.js";

export const RIGHT_MARGIN = 14;
const MOST_NAMED_LINES = 12;
const MOST_BANDS = 8;
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const FIELDS = ["y", "low", "high"];

/**
 * A line is {label, color, x, y} and optionally {low, high, counts, detail(i), marks: [{x, value}]}. `width` is that
 * of a bucket. `onpick(x, nearestLine)` hears a click, `onzoom(first, last)` a drag.
 */
export function chart(lines, options) {
  const joined = join(lines);
  const figure = surface((element, width) => {
    const plots = [linePlot(element, width, lines, joined, options)];
    if (options.counted) plots.push(countPlot(element, width, lines, joined, options));
    return () => plots.forEach((plot) => plot.destroy());
  });
  return h("figure.chart", { "aria-label": lines.map(({ label }) => label).join(", ") }, legend(lines), figure);
}

/** Every line's positions, and for each line the index of its point at each of them. */
function join(lines) {
  const xs = [...new Set(lines.flatMap(({ x }) => x))].sort((a, b) => a - b);
  const indexes = lines.map(({ x }) => new Map(x.map((position, index) => [position, index])));
  // uPlot draws across undefined, and leaves a gap at null.
  const values = (line, field) =>
    xs.map((x) => {
      const value = lines[line][field]?.[indexes[line].get(x)];
      return value === undefined || Number.isFinite(value) ? value : null;
    });
  return { xs, indexes, values };
}

function legend(lines) {
  const entries = lines.length > 1 ? lines.slice(0, MOST_NAMED_LINES) : [];
  return h(
    "figcaption",
    {},
    entries.map(({ label, color }) => h("span", { title: label }, swatch(color), label)),
    lines.length > MOST_NAMED_LINES && h("span", {}, `and ${lines.length - MOST_NAMED_LINES} more`),
    lines.some(({ marks }) => marks?.length) && h("span.non-finite", {}, "✕ NaN   ▲ +∞   ▼ -∞"),
  );
}

function frame(width, height, xs, { extent, gutter = 56, width: bucket = 1 }) {
  // Half a bucket to spare at each end puts each point above the middle of its column in the heatmap.
  const [first, last] = extent ?? [xs[0], xs.at(-1)];
  const range = [first - bucket / 2, first + Math.floor((last - first) / bucket) * bucket + bucket / 2];
  const axis = {
    stroke: token("muted"),
    font: `11px ${token("font")}`,
    grid: { stroke: token("grid"), width: 1 },
    ticks: { show: false },
    values: (_, values) => ticks(values),
  };
  return {
    width,
    height,
    padding: [8, RIGHT_MARGIN, 0, 0],
    legend: { show: false },
    scales: { x: { time: false, range: extent || last === first ? range : [first, last] } },
    axes: [
      {
        ...axis,
        size: 24,
        filter: (_, splits) => splits.map((x) => (x < 0 ? null : x)),
        incrs: WHOLE_STEPS,
        space: 70,
        grid: { show: false },
      },
      { ...axis, size: gutter, space: height < 180 ? 20 : 34 },
    ],
  };
}

function linePlot(element, width, lines, joined, options) {
  const { xs, values } = joined;
  const { onpick, onzoom, height = 220 } = options;
  const tip = tooltip(element);
  const banded = lines.map(({ low }) => low && lines.length <= MOST_BANDS);
  const edge = (show) => ({ show: Boolean(show), width: 0, stroke: "transparent", points: { show: false } });
  const series = lines.flatMap(({ color, x }, line) => [
    { stroke: color, width: 1.6, points: { show: x.length <= 24, size: 5, fill: color, width: 0 } },
    edge(banded[line]),
    edge(banded[line]),
  ]);
  const bands = lines
    .map(({ color }, line) => ({
      series: [3 * line + 3, 3 * line + 2],
      fill: color + (lines.length > 2 ? "1c" : "2b"),
    }))
    .filter((_, line) => banded[line]);
  let dragged = false;

  const setCursor = ({ cursor: { idx, left, top }, over }) => {
    if (idx == null || left < 0) tip.hide();
    else tip.show(over.offsetLeft + left, top, describe(xs[idx], lines, joined, options));
  };
  const setSelect = (plot) => {
    const { left, width: selected } = plot.select;
    if (!selected) return;
    dragged = true;
    plot.setSelect({ width: 0, height: 0 }, false);
    onzoom(Math.max(0, Math.floor(plot.posToVal(left, "x"))), Math.ceil(plot.posToVal(left + selected, "x")));
  };
  const settings = {
    ...frame(width, height, xs, options),
    series: [{}, ...series],
    bands,
    cursor: {
      y: false,
      // uPlot's own `click` would swallow one during which the mouse moved a pixel.
      drag: { x: Boolean(onzoom), y: false, setScale: false, dist: 6, click: () => {} },
      points: { size: (_, index) => (index % 3 === 1 ? 7 : 0), width: 0 },
    },
    hooks: {
      setCursor: [setCursor],
      setSelect: [setSelect],
      drawClear: [(plot) => drawSelection(plot, options)],
      draw: [(plot) => drawMarks(plot, lines)],
    },
  };
  const plot = new uPlot(
    settings,
    [xs, ...lines.flatMap((_, line) => FIELDS.map((field) => values(line, field)))],
    element,
  );
  plot.over.addEventListener("pointerdown", () => (dragged = false));
  if (onpick) {
    plot.over.classList.add("pickable");
    plot.over.onclick = ({ clientX, clientY }) => {
      const { left, top } = plot.over.getBoundingClientRect();
      const [x, y] = [xs[plot.posToIdx(clientX - left)], plot.posToVal(clientY - top, "y")];
      const distances = lines.map((line, index) => Math.abs(line.y[joined.indexes[index].get(x)] - y));
      const nearest = distances.indexOf(Math.min(...distances.filter(Number.isFinite)));
      if (!dragged) onpick(x, lines[Math.max(0, nearest)]);
    };
  }
  return plot;
}

function countPlot(element, width, lines, { xs, values }, options) {
  const counts = lines.map((_, line) => values(line, "counts"));
  const totals = xs.map((_, index) => counts.reduce((total, line) => total + (line[index] ?? 0), 0));
  const most = Math.max(1, ...totals);
  const settings = frame(width, 28, xs, options);
  settings.padding = [6, RIGHT_MARGIN, 2, 0];
  settings.scales.y = { range: [0, most] };
  settings.axes[0].show = false;
  Object.assign(settings.axes[1], {
    splits: () => [most],
    values: () => [`n = ${ticks([most])}`],
    grid: { show: false },
  });
  const bars = {
    fill: token("border"),
    width: 0,
    paths: uPlot.paths.bars({ size: [0.88, 48] }),
    points: { show: false },
  };
  const plot = new uPlot({ ...settings, series: [{}, bars], cursor: { show: false } }, [xs, totals], element);
  plot.root.title = `How many ${options.counted}s contribute at each position`;
  return plot;
}

function describe(x, lines, { indexes }, { noun, width = 1, counted, extent }) {
  const present = lines.map((line, number) => [line, indexes[number].get(x)]).filter(([, index]) => index != null);
  const row = ([{ label, color, y, low, high, counts, marks = [], detail }, index]) => {
    const marked = marks.filter((mark) => mark.x === x).map(({ value }) => number(value));
    const notes = [
      low?.[index] != null && low[index] !== high[index] && `${number(low[index], 4)} to ${number(high[index], 4)}`,
      counts && count(counts[index], counted),
      detail?.(index),
    ];
    const value = [...(y[index] == null && marked.length ? [] : [number(y[index])]), ...marked].join(", ");
    return h(
      "div.row",
      {},
      swatch(color),
      h("span", {}, label),
      h("b", {}, value),
      h("small", {}, notes.filter(Boolean).join(" · ")),
    );
  };
  const heading = capitalised(span(noun, x, Math.min(x + width - 1, extent?.[1] ?? Infinity)));
  return [h("strong", {}, heading), h("div.rows", {}, present.slice(0, MOST_NAMED_LINES).map(row))];
}

/** A bucket is drawn at its first position, so that is where its highlight goes. */
function drawSelection(plot, { selected }) {
  const { ctx, bbox } = plot;
  const x = plot.valToPos(selected, "x", true);
  if (selected == null || x < bbox.left - 1 || x > bbox.left + bbox.width + 1) return;
  ctx.save();
  ctx.fillStyle = `${token("accent")}22`;
  ctx.fillRect(x - 5 * uPlot.pxRatio, bbox.top, 10 * uPlot.pxRatio, bbox.height);
  ctx.fillStyle = token("accent");
  ctx.fillRect(Math.round(x - uPlot.pxRatio / 2), bbox.top, uPlot.pxRatio, bbox.height);
  ctx.restore();
}

function drawMarks(plot, lines) {
  const { ctx, bbox } = plot;
  ctx.save();
  Object.assign(ctx, { font: `${11 * uPlot.pxRatio}px ${token("font")}`, textAlign: "center", textBaseline: "middle" });
  for (const { x, value } of lines.flatMap(({ marks }) => marks ?? [])) {
    const left = plot.valToPos(x, "x", true);
    ctx.fillStyle = `${token("danger")}30`;
    ctx.fillRect(left - uPlot.pxRatio / 2, bbox.top, uPlot.pxRatio, bbox.height);
    ctx.fillStyle = token("danger");
    const glyph = Number.isNaN(value) ? "✕" : value > 0 ? "▲" : "▼";
    ctx.fillText(glyph, left, value < 0 ? bbox.top + bbox.height : bbox.top);
  }
  ctx.restore();
}
