// The drawing of a chart: lines with bands, marks, highlights, and a strip with the contributing count.

import uPlot from "../vendor/uplot/uPlot.esm.js";
import { rowsByValue } from "../api.js";
import { button, h, swatch } from "../dom.js";
import { capitalised, count, number, shortNames, span, ticks } from "../format.js";
import { token } from "../theme.js";
import { logTicks, smoothed, usualRange, wholeRange } from "./chart-math.js";
import { tooltip } from "./surface.js";
import { addEventMarks, drawEventRules, eventsNear } from "./timeline-marks.js";

export const RIGHT_MARGIN = 14;
const MOST_IN_TOOLTIP = 12;
const LONGEST_LABEL = 40;
// With more points, a spike in a band is too thin for its fill to show, so the band gets an outline.
const MOST_WITHOUT_OUTLINE = 256;
const NO_OUTLINE = { width: 0, stroke: "transparent" };
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();

/** Every line's positions, and for each line the index of its point at each of them. */
function join(lines) {
  const xs = [...new Set(lines.flatMap(({ x }) => x))].sort((a, b) => a - b);
  const indexes = new Map(lines.map((line) => [line, new Map(line.x.map((position, index) => [position, index]))]));
  // uPlot draws across undefined, and leaves a gap at null.
  const spread = (line, values) =>
    xs.map((x) => {
      const value = values[indexes.get(line).get(x)];
      return value === undefined || Number.isFinite(value) ? value : null;
    });
  return { xs, indexes, spread };
}

function xRange(xs, { extent, zoom, width: bucket = 1 }) {
  if (zoom.range && !extent) return zoom.range;
  const [first, last] = extent ?? [xs[0], xs.at(-1)];
  // Half a bucket to spare at each end puts each point above the middle of its column in the heatmap.
  const padded = [first - bucket / 2, first + Math.floor((last - first) / bucket) * bucket + bucket / 2];
  return extent || last === first ? padded : [first, last];
}

function frame(width, height, xs, options) {
  const axis = {
    stroke: token("muted"),
    font: `11px ${token("font")}`,
    grid: { stroke: token("grid"), width: 1 },
    ticks: { show: false },
    values: (_, values) => ticks(values),
  };
  const notNegative = (_, splits) => splits.map((x) => (x < 0 ? null : x));
  return {
    width,
    height,
    padding: [options.changes?.length ? 24 : 8, RIGHT_MARGIN, 0, 0],
    legend: { show: false },
    scales: { x: { time: false, range: xRange(xs, options) } },
    axes: [
      { ...axis, size: 24, filter: notNegative, incrs: WHOLE_STEPS, space: 70, grid: { show: false } },
      { ...axis, size: options.gutter ?? 56, space: height < 180 ? 20 : 34 },
    ],
  };
}

/** uPlot's series, data and bands: a line may take five series. */
function layers(lines, { xs, spread }, { smoothing, log }, floor) {
  const [series, data, bands] = [[{}], [xs], []];
  for (const line of lines) {
    const { color, low, high, partial } = line;
    const add = (values, style) => {
      data.push(spread(line, log ? values.map((value) => (value > 0 ? value : null)) : values));
      return series.push({ points: { show: false }, ...style }) - 1;
    };
    if (low) {
      // A band is never smoothed: it says how far the values went. On a logarithmic axis it may reach the floor.
      const cut = (values) => (log ? values.map((value) => (value == null ? null : Math.max(value, floor))) : values);
      const outline = line.x.length > MOST_WITHOUT_OUTLINE ? { width: 1, stroke: `${color}66` } : NO_OUTLINE;
      const edges = [high, low].map((values) => add(cut(values), outline));
      bands.push({ series: edges, fill: color + (lines.length > 8 ? "14" : lines.length > 2 ? "1c" : "2b") });
    }
    const y = smoothing ? smoothed(line.y, smoothing) : line.y;
    if (smoothing) add(line.y, { stroke: `${color}40`, width: 1 });
    if (partial?.includes(true)) add(y, { stroke: color, width: 1.4, dash: [4, 4] });
    const points = { show: line.x.length <= 24 && lines.length <= 12, size: 5, fill: color, width: 0 };
    const solid = partial ? y.map((value, index) => (partial[index] ? null : value)) : y;
    add(solid, { stroke: color, width: lines.length > 20 ? 1 : 1.6, points, isMain: true });
  }
  return { series, data, bands };
}

// uPlot would give a line of zeros an axis up to 100.
const linearRange = (low, high) => (!low && !high ? [-1, 1] : uPlot.rangeNum(low, high, 0.1, true));

/** The y scale with its `floor`, and as {x, color, isAbove} the points whose line or band lies off it. */
function yScale(lines, [first, last], { log, trim }) {
  if (!log && !trim) return { scale: { range: (_, low, high) => linearRange(low, high) }, outside: [] };
  const points = lines.flatMap(({ x, y, low = y, high = y, color }) =>
    x.flatMap((at, i) => (at >= first && at <= last ? { x: at, color, y: y[i], low: low[i], high: high[i] } : [])),
  );
  // Each edge of the bands has its own usual range. Pooled with the lines, a wide band would count as outliers.
  const ends = ["y", "low", "high"].flatMap((part) => {
    const values = points.map((point) => point[part]).filter((value) => Number.isFinite(value) && (!log || value > 0));
    return values.length ? (trim ? usualRange : wholeRange)(values) : [];
  });
  const [least, most] = ends.length ? wholeRange(ends) : [1, 10];
  const range = log ? [least / 1.15, most * 1.15] : linearRange(least, most);
  const outside = points.flatMap(({ x, color, ...parts }) => {
    const values = Object.values(parts).filter(Number.isFinite);
    const sides = [values.some((value) => value < range[0]), values.some((value) => value > range[1])];
    return sides.flatMap((isOff, side) => (isOff ? { x, color, isAbove: side === 1 } : []));
  });
  return { scale: { distr: log ? 3 : 1, range: () => range }, floor: range[0], outside };
}

export function linePlot(element, width, lines, options) {
  const { onpick, onrange, cursor, look, zoom, height = 220 } = options;
  const joined = join(lines);
  const { xs, indexes } = joined;
  const settings = frame(width, height, xs, options);
  const { scale, floor, outside } = yScale(lines, settings.scales.x.range, look);
  const { series, data, bands } = layers(lines, joined, look, floor);
  settings.scales.y = scale;
  if (look.log)
    Object.assign(settings.axes[1], { splits: (_, __, ...ends) => logTicks(...ends), filter: (_, all) => all });
  const tip = tooltip(element);
  let [dragged, shifted, isPointing] = [false, false, false];

  /** The lines that have a point at x, each with its index, nearest to `top` first. */
  const near = (plot, x, top) => {
    const distance = ([line, index]) => Math.abs(plot.valToPos(line.y[index], "y") - top) || 0;
    const present = lines.map((line) => [line, indexes.get(line).get(x)]).filter(([, index]) => index != null);
    return present.sort((a, b) => distance(a) - distance(b));
  };
  const setCursor = (plot) => {
    const { idx, left, top } = plot.cursor;
    const x = idx == null || left < 0 ? null : xs[idx];
    if (x == null) tip.hide();
    else {
      const values = describe(x, lines, near(plot, x, top), options);
      tip.show(plot.over.offsetLeft + left, top, values, eventsNear(plot, left, options));
    }
    if (options.leadsCursor && (x != null || isPointing)) cursor.move(x);
    isPointing = x != null;
  };
  const setSelect = (plot) => {
    const { left, width: selected } = plot.select;
    if (!selected) return;
    dragged = true;
    plot.setSelect({ width: 0, height: 0 }, false);
    const [from, to] = [left, left + selected].map((edge) => Math.max(0, plot.posToVal(edge, "x")));
    if (!onrange || shifted) return zoom.set([Math.floor(from), Math.ceil(to)]);
    const inside = xs.filter((x) => x >= from && x <= to);
    if (inside.length) onrange(inside[0], inside.at(-1) + (options.width ?? 1) - 1);
  };
  const plot = new uPlot(
    {
      ...settings,
      series,
      bands,
      cursor: {
        y: false,
        // uPlot's own `click` would swallow one during which the mouse moved a pixel.
        drag: { x: true, y: false, setScale: false, dist: 6, click: () => {} },
        bind: { dblclick: () => null },
        points: { size: (_, index) => (series[index].isMain && lines.length <= 20 ? 7 : 0), width: 0 },
      },
      hooks: {
        setCursor: [setCursor],
        setSelect: [setSelect],
        drawClear: [
          (drawn) => options.underlay?.(drawn),
          (drawn) => drawHighlights(drawn, options),
          (drawn) => drawEventRules(drawn, options),
        ],
        draw: [(drawn) => drawMarks(drawn, lines, outside)],
        ready: [(drawn) => addOverlays(drawn, options), (drawn) => addEventMarks(drawn, tip, options)],
      },
    },
    data,
    element,
  );
  plot.outside = outside.length;
  plot.over.addEventListener("pointerdown", ({ shiftKey }) => ([dragged, shifted] = [false, shiftKey]));
  if (onpick) {
    plot.over.classList.add("pickable");
    plot.over.onclick = ({ clientX, clientY }) => {
      const { left, top } = plot.over.getBoundingClientRect();
      const x = xs[plot.posToIdx(clientX - left)];
      if (!dragged && x != null) onpick(x, ...near(plot, x, clientY - top)[0]);
    };
  }
  return plot;
}

export function countPlot(element, width, lines, options) {
  const { xs, spread } = join(lines);
  const counts = lines.map((line) => spread(line, line.counts));
  // The lines of one `population`, such as its agents, count the same environments and episodes.
  const populations = [...rowsByValue(lines.map(({ population }, line) => population ?? line)).values()];
  const size = (members, index) => Math.max(...members.map((line) => counts[line][index] ?? 0));
  const totals = xs.map((_, index) => populations.reduce((total, members) => total + size(members, index), 0));
  const most = Math.max(1, ...totals);
  const settings = frame(width, 28, xs, options);
  settings.padding = [6, RIGHT_MARGIN, 2, 0];
  settings.scales.y = { range: [0, most] };
  settings.axes[0].show = false;
  Object.assign(settings.axes[1], {
    splits: () => [most],
    values: () => [`n ${totals.every((total) => !total || total === most) ? "=" : "≤"} ${ticks([most])}`],
    grid: { show: false },
  });
  const bars = {
    fill: token("border"),
    width: 0,
    paths: uPlot.paths.bars({ size: [0.88, 48] }),
    points: { show: false },
  };
  const plot = new uPlot({ ...settings, series: [{}, bars], cursor: { show: false } }, [xs, totals], element);
  plot.root.dataset.most = most;
  plot.root.title = `How many ${options.counted}s contribute at each position`;
  return plot;
}

function describe(x, lines, nearest, { noun, width = 1, counted, extent }) {
  const listed = nearest.slice(0, MOST_IN_TOOLTIP).sort(([a], [b]) => lines.indexOf(a) - lines.indexOf(b));
  const short = shortNames(
    listed.map(([{ label }]) => label),
    LONGEST_LABEL,
  );
  const row = ([{ label, color, y, low, high, counts, marks = [], detail }, index]) => {
    const marked = marks.filter((mark) => mark.x === x).map(({ value }) => number(value));
    const notes = [
      low?.[index] != null && low[index] !== high[index] && `${number(low[index], 4)} to ${number(high[index], 4)}`,
      counts && count(counts[index], counted),
      detail?.(index),
    ];
    const value = [...(!Number.isFinite(y[index]) && marked.length ? [] : [number(y[index])]), ...marked].join(", ");
    const cells = [
      h("span", {}, short.get(label)),
      h("b", {}, value),
      h("small", {}, notes.filter(Boolean).join(" · ")),
    ];
    return h("div.row", {}, swatch(color), cells);
  };
  const heading = capitalised(span(noun, x, Math.min(x + Math.ceil(width) - 1, extent?.[1] ?? Infinity)));
  const rest = nearest.length > listed.length && h("small", {}, `and ${nearest.length - listed.length} further away`);
  return [h("strong", {}, heading), h("div.rows", {}, listed.map(row)), rest];
}

/** A bucket is drawn at its first position, so a range covers the labels of its buckets and half a bucket more. */
function edges(plot, first, last, { width = 1, extent }, inCanvas) {
  const label = (x) => (extent ? x - ((x - extent[0]) % width) : x);
  const clamped = (x) => Math.max(plot.scales.x.min, Math.min(plot.scales.x.max, x));
  return [label(first) - width / 2, label(last) + width / 2].map((x) => plot.valToPos(clamped(x), "x", inCanvas));
}

function drawHighlights(plot, options) {
  const { ctx, bbox } = plot;
  const shade = (first, last, color) => {
    const [left, right] = edges(plot, first, last, options, true);
    ctx.fillStyle = color;
    if (right > left) ctx.fillRect(left, bbox.top, Math.max(right - left, 2 * uPlot.pxRatio), bbox.height);
  };
  ctx.save();
  for (const { first, last } of options.changes ?? []) shade(first, last, `${token("change")}1f`);
  if (options.selected) shade(...options.selected, `${token("accent")}2b`);
  ctx.restore();
}

/** The flags of changes and the shared cursor. They are elements, to be clicked or moved without a redraw. */
function addOverlays(plot, options) {
  const { changes = [], onchange, cursor } = options;
  for (const change of changes) {
    const [left, right] = edges(plot, change.first, change.last, options, false);
    const style = { left: `${plot.over.offsetLeft + (left + right) / 2}px` };
    const flag = button(change.label, () => onchange(change), { className: "flag", title: change.text, style });
    if (right > left) plot.over.after(flag);
  }
  if (!cursor) return;
  const line = plot.over.appendChild(h("div.shared-cursor"));
  cursor.watch(line, (x) => {
    line.hidden = x == null || x < plot.scales.x.min || x > plot.scales.x.max;
    line.dataset.at = x;
    if (!line.hidden) line.style.left = `${plot.valToPos(x, "x")}px`;
  });
}

function drawMarks(plot, lines, outside) {
  const { ctx, bbox } = plot;
  const bottom = bbox.top + bbox.height;
  ctx.save();
  Object.assign(ctx, { font: `${11 * uPlot.pxRatio}px ${token("font")}`, textAlign: "center", textBaseline: "middle" });
  for (const { x, color, isAbove } of outside) {
    ctx.fillStyle = color;
    ctx.fillText(isAbove ? "△" : "▽", plot.valToPos(x, "x", true), isAbove ? bbox.top : bottom);
  }
  const danger = token("danger");
  for (const { x, value } of lines.flatMap(({ marks }) => marks ?? [])) {
    if (x < plot.scales.x.min || x > plot.scales.x.max) continue;
    const left = plot.valToPos(x, "x", true);
    ctx.fillStyle = `${danger}30`;
    ctx.fillRect(left - uPlot.pxRatio / 2, bbox.top, uPlot.pxRatio, bbox.height);
    ctx.fillStyle = danger;
    ctx.fillText(Number.isNaN(value) ? "✕" : value > 0 ? "▲" : "▼", left, value < 0 ? bottom : bbox.top);
  }
  ctx.restore();
}
