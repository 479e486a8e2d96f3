// The lines that runs make, alone or in groups by their experiment or a value of their config, and their colours.

import { rowsByValue, take } from "../api.js";
import { naturalOrder, setting, text } from "../format.js";
import { lineColor } from "../theme.js";

export const EXPERIMENT = "sys/experiment";
export const MOST_LINES = 100;
const MOST_VALUES = 12;
const BINS = 4;

/** For each value, the name of its group. Many different numbers are cut at their quartiles. */
function namesOf(values) {
  const numbers = values.filter(Number.isFinite).sort((a, b) => a - b);
  const plain = (value) => (value == null ? "unset" : Array.isArray(value) ? text(value) : String(value));
  if (new Set(numbers).size <= MOST_VALUES) return values.map(plain);
  const starts = [
    ...new Set(Array.from({ length: BINS }, (_, bin) => numbers[Math.floor((bin * numbers.length) / BINS)])),
  ];
  const ends = starts.map((_, bin) => numbers.findLast((each) => !(each >= starts[bin + 1])));
  const bounds = new Set([...starts, ...ends]);
  const digits = [3, 5].find((n) => new Set([...bounds].map((each) => setting(each, n))).size === bounds.size);
  const names = starts.map((start, bin) => `${setting(start, digits)} to ${setting(ends[bin], digits)}`);
  return values.map((value) =>
    Number.isFinite(value) ? names[starts.findLastIndex((start) => start <= value)] : plain(value),
  );
}

/** Maps each group's name to its runs' names, in the order of their values. Each run has its `value` at `path`. */
export function groupsOf(runs, path) {
  const values = runs.map(({ value }) => setting(value));
  const prefix = path === EXPERIMENT ? "" : `${path.replace(/^config\//, "")} `;
  const order = ([a, [first]], [b, [second]]) =>
    Number.isFinite(values[first]) && Number.isFinite(values[second])
      ? values[first] - values[second]
      : naturalOrder(a, b);
  const groups = [...rowsByValue(namesOf(values))].sort(order);
  return new Map(groups.map(([name, rows]) => [prefix + name, take(runs, rows).map((run) => run.name)]));
}

// The palette's place of each run's key or group's name that has a line.
let places = new Map();

/** Maps each line's label to its colour. A line keeps it for as long as it is drawn, and a new one takes a free one. */
export function colorsOf(runs, groups) {
  const lines = groups ? [...groups.keys()].map((name) => ({ name, key: `group ${name}` })) : runs.slice(0, MOST_LINES);
  places = new Map(lines.filter(({ key }) => places.has(key)).map(({ key }) => [key, places.get(key)]));
  const taken = new Set(places.values());
  let free = 0;
  for (const { key } of lines.filter((line) => !places.has(line.key))) {
    while (taken.has(free)) free++;
    places.set(key, free++);
  }
  return new Map(lines.map(({ name, key }) => [name, lineColor(places.get(key))]));
}
