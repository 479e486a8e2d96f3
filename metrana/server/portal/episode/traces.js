// An episode's traces: lines over its steps, or for a picture or a long vector, its value at the cursor.

import { ask, float } from "../api.js";
import { failure, fill, h } from "../dom.js";
import { integer } from "../format.js";
import { newestOnly } from "../newest-only.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { zoomAt } from "../widgets/looks.js";
import { CHART_HEIGHT } from "./step-charts.js";

const ROUTE = "v1/rl-episode-trace:get";
const MOST_LINES = 32;
const MOST_VALUES = 400_000;

const sizeOf = (shape) => shape.reduce((total, length) => total * Number(length), 1);
const isTerm = ({ name, shape }) => name.startsWith("terms/") && shape.length === 1;
// A complex value comes as its two parts.
const numbers = (values) =>
  values.map((value) => (Array.isArray(value) ? Math.hypot(...value.map(float)) : Number(float(value))));

/** A {title, traces} for each chart. The reward's terms share one. */
export function traceCharts(traces) {
  const terms = traces.filter(isTerm);
  const others = traces.filter((trace) => !isTerm(trace)).map((trace) => ({ title: trace.name, traces: [trace] }));
  return [...(terms.length ? [{ title: "Reward terms", traces: terms }] : []), ...others];
}

function lineOf(label, x, y) {
  return {
    label,
    x,
    y,
    marks: x.map((at, i) => ({ x: at, value: y[i] })).filter(({ value }) => !Number.isFinite(value)),
  };
}

function componentLines(name, { shape, envSteps, values }) {
  const [x, all, inner] = [envSteps.map(Number), numbers(values), shape.slice(1)];
  const size = sizeOf(inner);
  const indexes = (flat) => inner.map((length, axis) => Math.floor(flat / sizeOf(inner.slice(axis + 1))) % length);
  return Array.from({ length: size }, (_, flat) =>
    lineOf(
      inner.length ? `[${indexes(flat)}]` : name.replace(/^terms\//, ""),
      x,
      x.map((_, i) => all[i * size + flat]),
    ),
  );
}

/** [height, width, and the strides of a row, a pixel and a channel], if the shape is that of a picture. */
function pictureLayout(shape) {
  const [a, b, c] = shape.map(Number);
  if (shape.length === 2) return [a, b, b, 1, 0];
  if (shape.length !== 3) return null;
  return c <= 4 ? [a, b, b * c, c, c >= 3 ? 1 : 0] : [b, c, c, 1, a === 3 ? b * c : 0];
}

function picture(values, [height, width, row, pixel, channel], isBytes) {
  const finite = values.filter(Number.isFinite);
  const [low, high] = isBytes
    ? [0, 255]
    : [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0]));
  const image = new ImageData(width, height);
  image.data.forEach((_, byte) => {
    const [place, part] = [byte >> 2, byte & 3];
    const value = values[Math.floor(place / width) * row + (place % width) * pixel + part * channel];
    image.data[byte] = part === 3 ? 255 : (255 * (value - low)) / (high - low || 1);
  });
  const canvas = h("canvas.picture", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function atCursor(panel, place, { name, dtype, shape, firstStep, lastStep }, cursor) {
  const element = h("div.frame");
  const layout = pictureLayout(shape.slice(1));
  const show = newestOnly(async (at) => {
    const step = Math.max(Number(firstStep), Math.min(at ?? 0, Number(lastStep)));
    try {
      const values = numbers((await ask(ROUTE, { ...place, name, fromStep: step, toStep: step })).value.values);
      const line = { ...lineOf(name, [...values.keys()], values), color: lineColor(0) };
      const options = { title: name, height: CHART_HEIGHT, noun: "component", zoom: zoomAt([place, name]) };
      fill(element, layout ? picture(values, layout, dtype === "uint8") : chart([line], options));
    } catch (error) {
      fill(element, failure(new Error(error.message)));
    }
    panel.describe(`${dtype} [${shape.slice(1).join(", ")}] at step ${integer(step)}`);
  });
  cursor.watch(element, show);
  return element;
}

export function showTrace(panel, { title, traces }, place, cursor) {
  const [first] = traces;
  const fits = sizeOf(first.shape.slice(1)) <= MOST_LINES && sizeOf(first.shape) <= MOST_VALUES;
  const load = (_, fetch) => fits && Promise.all(traces.map(({ name }) => fetch(ROUTE, { ...place, name })));
  const draw = (answers) => {
    if (!fits) return { content: atCursor(panel, place, first, cursor) };
    const lines = answers.flatMap(({ value }, index) => componentLines(traces[index].name, value));
    const content = chart(
      lines.map((line, index) => ({ ...line, color: lineColor(index) })),
      {
        title,
        height: CHART_HEIGHT,
        noun: "step",
        named: isTerm(first),
        zoom: zoomAt([place, title]),
        cursor,
        leadsCursor: true,
        onpick: (step) => go({ step, of: null }, { replace: true }),
      },
    );
    return { content, subtitle: `trace of ${place.environment}, episode ${integer(place.episode)}` };
  };
  return panel.show({ title, depends: [place, traces], load, draw });
}
