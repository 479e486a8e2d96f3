// Environments against time. The oddest get a named row each; the rest share lines, where the oddest cell wins.

import { h } from "../dom.js";
import { capitalised, count, integer, number, shortNames, span } from "../format.js";
import { token } from "../theme.js";
import { RIGHT_MARGIN } from "./line-plot.js";
import { surface, tooltip } from "./surface.js";

const ALL_NAMED_UP_TO = 20;
const NAMED = 8;
const ROW_HEIGHT = 15;
const SHARED_HEIGHT = 144;
const GAP = 10;
const FULL_COLOR_AT = 6;
const SHADES = 24;
const LONGEST_NAME = 11;

/** `rows` are {name, score, cells} as `judge` leaves them, in the order of their names. */
export function heatmap(rows, { grid, noun, gutter, byValue, selected, onpick }) {
  const lines = layOut(rows);
  const height = lines.at(-1).top + lines.at(-1).height;
  const buckets = Math.floor((grid.last - grid.first) / grid.width) + 1;
  const { paint, key } = byValue ? valueColors(rows) : deviationColors();
  const bounds = ({ bucket }) => [
    grid.first + bucket * grid.width,
    Math.min(grid.last, grid.first + (bucket + 1) * grid.width - 1),
  ];

  const figure = surface((element, width) => {
    const plotWidth = width - gutter - RIGHT_MARGIN;
    const left = (bucket) => Math.round((bucket * plotWidth) / buckets);
    const style = { width: `${plotWidth}px`, height: `${height}px`, marginLeft: `${gutter}px` };
    const canvas = h("canvas.pickable", {
      width: plotWidth * devicePixelRatio,
      height: height * devicePixelRatio,
      style,
    });
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    for (const { top, height, cells, name, crowd = 1 } of lines) {
      context.fillStyle = token("grid");
      if (name) context.fillRect(0, top + (height - 1) / 2, plotWidth, 1);
      const [across, down] = [name && plotWidth / buckets > 5 ? 1 : 0, name ? 1 : 0];
      cells.forEach((cell, bucket) => {
        context.fillStyle = paint(cell, crowd);
        context.fillRect(left(bucket), top, left(bucket + 1) - left(bucket) - across, height - down);
      });
    }
    if (selected && selected[1] >= grid.first && selected[0] <= grid.last) {
      const [first, last] = selected.map((x) =>
        Math.max(0, Math.min(buckets - 1, Math.floor((x - grid.first) / grid.width))),
      );
      context.strokeStyle = token("accent");
      context.strokeRect(left(first) + 0.5, 0.5, left(last + 1) - left(first) - 1, height - 1);
    }
    element.append(canvas, ...labels(lines, rows.length, gutter, onpick));

    const tip = tooltip(element);
    const cellAt = ({ offsetX, offsetY }) =>
      lines.find(({ top, height }) => offsetY >= top && offsetY < top + height)?.cells[
        Math.floor((offsetX * buckets) / plotWidth)
      ];
    canvas.onmouseleave = tip.hide;
    canvas.onmousemove = (event) => {
      const cell = cellAt(event);
      if (cell)
        tip.show(gutter + event.offsetX, event.offsetY, describe(cell, capitalised(span(noun, ...bounds(cell)))));
      else tip.hide();
    };
    canvas.onclick = (event) => {
      const cell = cellAt(event);
      if (cell) onpick(cell.name, bounds(cell), cell.deviation > 0);
    };
  });
  const ends = [
    h("span", {}, capitalised(span(noun, grid.first))),
    h("span.key", {}, key),
    h("span", {}, integer(grid.last)),
  ];
  return h(
    "figure.heatmap",
    { rows },
    figure,
    h("figcaption", { style: { margin: `6px ${RIGHT_MARGIN}px 0 ${gutter}px` } }, ends),
  );
}

function layOut(rows) {
  const few = rows.length <= ALL_NAMED_UP_TO;
  const named = few ? rows : rows.toSorted((a, b) => b.score - a.score || 0).slice(0, NAMED);
  const lines = named.map((row, index) => ({
    name: row.name,
    top: index * ROW_HEIGHT,
    height: ROW_HEIGHT,
    cells: oddest([row]),
  }));
  if (few) return lines;
  const shared = Math.min(rows.length, SHARED_HEIGHT / 2);
  const height = Math.floor(SHARED_HEIGHT / shared);
  for (let line = 0; line < shared; line++) {
    const members = rows.slice(
      Math.floor((line * rows.length) / shared),
      Math.floor(((line + 1) * rows.length) / shared),
    );
    lines.push({
      top: NAMED * ROW_HEIGHT + GAP + line * height,
      height,
      cells: oddest(members),
      crowd: members.length,
    });
  }
  return lines;
}

function oddest(rows) {
  const cells = [];
  for (const row of rows) {
    for (const cell of row.cells) {
      if (!(Math.abs(cells[cell.bucket]?.deviation) >= Math.abs(cell.deviation))) cells[cell.bucket] = cell;
    }
  }
  return cells;
}

function labels(lines, total, gutter, onpick) {
  const style = (top) => ({ top: `${top}px`, width: `${gutter - 8}px` });
  const named = lines.filter(({ name }) => name);
  const rest = lines[named.length];
  const short = shortNames(
    named.map(({ name }) => name),
    LONGEST_NAME,
  );
  return [
    ...named.map(({ name, top }) =>
      h("button.name", { style: style(top), title: name, onclick: () => onpick(name) }, h("bdi", {}, short.get(name))),
    ),
    ...(rest ? [h("span.rest", { style: style(rest.top) }, `all ${count(total, "environment")}`)] : []),
  ];
}

function describe({ name, value, middle, nonFinite }, where) {
  const notes = [middle != null && `median ${number(middle)}`, nonFinite && "holds NaN or ∞"].filter(Boolean);
  const row = h(
    "div.row",
    {},
    h("i"),
    h("span", {}, name),
    h("b", {}, number(value)),
    h("small", {}, notes.join(" · ")),
  );
  return [h("strong", {}, where), h("div.rows", {}, row)];
}

/** A function from 0..1 to a colour between two of the theme's. */
function ramp(from, to) {
  const [start, end] = [from, to].map((name) =>
    token(name)
      .match(/\w\w/g)
      .map((pair) => parseInt(pair, 16)),
  );
  const shade = (share) =>
    `rgb(${start.map((channel, index) => Math.round(channel + share * (end[index] - channel)))})`;
  const shades = Array.from({ length: SHADES + 1 }, (_, index) => shade(index / SHADES));
  return (share) => shades[Math.round(SHADES * Math.max(0, Math.min(1, share || 0)))];
}

function colorKey(low, high, ...stops) {
  const bar = h("i", { style: { background: `linear-gradient(90deg, ${stops.map((name) => `var(--${name})`)})` } });
  return [low, bar, high, h("i.broken"), "NaN or ∞"];
}

function deviationColors() {
  const [below, above, broken] = [ramp("neutral", "below"), ramp("neutral", "above"), token("broken")];
  // Steeper than linear, so that ordinary noise stays pale, and the more so where a cell is the oddest of a crowd.
  const share = (deviation, crowd) => (Math.abs(deviation) / FULL_COLOR_AT) ** (1.5 + Math.log10(crowd));
  const paint = ({ deviation }, crowd) =>
    deviation === Infinity ? broken : (deviation < 0 ? below : above)(share(deviation, crowd));
  return { paint, key: colorKey("below the median", "above", "below", "neutral", "above") };
}

function valueColors(rows) {
  let [low, high] = [Infinity, -Infinity];
  for (const { cells } of rows) {
    for (const { value } of cells)
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const [shade, broken] = [ramp("neutral", "above"), token("broken")];
  const paint = ({ value, deviation }) => (deviation === Infinity ? broken : shade((value - low) / (high - low)));
  return { paint, key: colorKey(number(low, 4), number(high, 4), "neutral", "above") };
}
