// One step's value of a trace with several axes: a table of its numbers if it is small, and otherwise a picture.

import { h, swatch } from "../dom.js";
import { integer, number } from "../format.js";
import { lineColor, token } from "../theme.js";
import { wholeRange } from "../widgets/chart-math.js";
import { tooltip } from "../widgets/surface.js";

// Whole numbers below this are taken for codes, such as the kinds of a grid's cells. As brightness they would be black.
const CODES = 32;
// Three channels of small numbers are a dark photograph, and not three grids of codes, beyond this many pixels.
const LARGEST_GRID = 40 * 40;
// Rows and columns whose numbers still fit a panel.
const LONGEST_TABLE = { codes: 16, numbers: 10 };
const MOST_PLANES = 8;
const PICTURE_HEIGHT = { alone: 180, several: 96 };

export const sizeOf = (shape) => shape.reduce((total, length) => total * Number(length), 1);
const upTo = (length) => Array.from({ length }, (_, index) => index);

/** The array as {name, height, width, index(y, x)} for each plane, in a list for each image. `index` is into the flat. */
function imagesOf(shape, offset = 0, before = []) {
  if (shape.length > 3)
    return upTo(Math.min(shape[0], MOST_PLANES)).flatMap((at) =>
      imagesOf(shape.slice(1), offset + at * sizeOf(shape.slice(1)), [...before, at]),
    );
  const [a, b, c] = shape;
  const plane = (place, height, width, index) => ({
    name: `[${[...before, ...place].join(", ")}]`,
    height,
    width,
    index,
  });
  if (c == null) return [[plane([":", ":"], a, b, (y, x) => offset + y * b + x)]];
  const areChannelsLast = a === b || (b !== c && c <= a);
  return [
    upTo(areChannelsLast ? c : a).map((at) =>
      areChannelsLast
        ? plane([":", ":", at], a, b, (y, x) => offset + (y * b + x) * c + at)
        : plane([at, ":", ":"], b, c, (y, x) => offset + (at * b + y) * c + x),
    ),
  ];
}

const codeColor = (code) => (code ? lineColor(code - 1) : token("neutral"));
const bytesOf = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));

/** `tint(value)` is a cell's background. */
function numberTable(values, { height, width, index }, tint) {
  const cell = (value) =>
    h(
      Number.isFinite(value) ? "td" : "td.non-finite",
      { title: String(value), style: { background: Number.isFinite(value) ? tint(value) : "" } },
      number(value, 3),
    );
  const row = (y) => h("tr", {}, ...upTo(width).map((x) => cell(values[index(y, x)])));
  return h("table.matrix", {}, h("tbody", {}, upTo(height).map(row)));
}

/** `colorOf` takes a pixel's value in each of `planes`, and gives its red, green and blue. */
function canvasOf(values, planes, colorOf, shownHeight) {
  const [{ height, width }] = planes;
  const [image, broken] = [new ImageData(width, height), bytesOf(token("danger"))];
  const pixel = (y, x) => planes.map(({ index }) => values[index(y, x)]);
  for (let at = 0; at < width * height; at++) {
    const parts = pixel(Math.floor(at / width), at % width);
    image.data.set([...(parts.every(Number.isFinite) ? colorOf(...parts) : broken), 255], 4 * at);
  }
  const canvas = h("canvas.picture", { width, height, style: { width: `${(shownHeight * width) / height}px` } });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const element = h("div", {}, canvas);
  const tip = tooltip(element);
  canvas.onmouseleave = tip.hide;
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const cellAt = (offset, room, cells) => Math.max(0, Math.min(cells - 1, Math.floor((offset / room) * cells)));
    const [y, x] = [cellAt(offsetY, canvas.clientHeight, height), cellAt(offsetX, canvas.clientWidth, width)];
    const shown = pixel(y, x).map((value) => number(value));
    tip.show(offsetX, offsetY, h("span", {}, `Row ${y}, column ${x}: `), h("b", {}, shown.join(", ")));
  };
  return element;
}

export function arrayPicture(values, shape, dtype) {
  const images = imagesOf(shape);
  const [[{ height, width }]] = images;
  const finite = values.filter(Number.isFinite);
  const [least, most] = finite.length ? wholeRange(finite) : [0, 0];
  const hasThree = images[0].length === 3;
  const areCodes =
    !/^(float|complex)/.test(dtype) && least >= 0 && most < CODES && !(hasThree && height * width > LARGEST_GRID);
  const isTable = Math.max(height, width) <= LONGEST_TABLE[areCodes ? "codes" : "numbers"];
  const isColor = hasThree && !areCodes && !isTable;
  const isPhotograph = isColor && dtype === "uint8";
  const level = (value) => (isPhotograph ? value : (255 * (value - least)) / (most - least || 1));
  const palette = areCodes && upTo(most + 1).map(codeColor);
  const paletteBytes = areCodes && palette.map(bytesOf);

  const tint = (value) => {
    if (areCodes) return `${palette[value]}55`;
    const share = Math.abs(value) / (Math.max(-least, most) || 1);
    return `color-mix(in srgb, var(${value < 0 ? "--below" : "--above"}) ${40 * share}%, transparent)`;
  };
  const colorOf = (value) => (areCodes ? paletteBytes[value] : Array(3).fill(level(value)));
  const planes = isColor ? images : images.flat();
  const size = PICTURE_HEIGHT[planes.length > 2 ? "several" : "alone"];
  const figures = planes.slice(0, MOST_PLANES).map((each) => {
    if (isColor)
      return h(
        "figure",
        {},
        canvasOf(values, each, (...parts) => parts.map(level), size),
      );
    const drawing = isTable ? numberTable(values, each, tint) : canvasOf(values, [each], colorOf, size);
    return h("figure", {}, drawing, planes.length > 1 && h("figcaption", {}, each.name));
  });

  const total = values.length / (height * width * (isColor ? 3 : 1));
  const present = new Set(areCodes && !isTable ? finite : []);
  const key = [
    [...present].sort((a, b) => a - b).map((code) => h("span", {}, swatch(palette[code]), String(code))),
    !areCodes && !isTable && !isPhotograph && h("span", {}, `black is ${number(least, 4)}, white ${number(most, 4)}`),
    !isTable && finite.length < values.length && h("span.non-finite", {}, "red is NaN or infinite"),
    total > figures.length && h("span", {}, `the first ${figures.length} of ${integer(total)}`),
  ];
  return [h("div.planes", {}, figures), h("div.planes-key", {}, key)];
}
