// Runs in groups, by their experiment or any value of their config.

import { call, column, rowsByValue, take } from "../api.js";
import { naturalOrder, text, verbatim } from "../format.js";
import { among } from "../selectors.js";

export const EXPERIMENT = "sys/experiment";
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
  const names = starts.map(
    (start, bin) => `${verbatim(start)} to ${verbatim(numbers.findLast((each) => !(each >= starts[bin + 1])))}`,
  );
  return values.map((value) =>
    Number.isFinite(value) ? names[starts.findLastIndex((start) => start <= value)] : plain(value),
  );
}

/** Maps each group's name to its runs, in the order of their values. */
export async function groupsOf(runs, path) {
  const frame = await call("fetch_runs", { filter: among("sys/name", runs), attributes: [path] });
  const { values } = frame.columns.at(-1);
  const prefix = path === EXPERIMENT ? "" : `${path.replace(/^config\//, "")} `;
  const order = ([a, [first]], [b, [second]]) =>
    Number.isFinite(values[first]) && Number.isFinite(values[second])
      ? values[first] - values[second]
      : naturalOrder(a, b);
  const groups = [...rowsByValue(namesOf(values))].sort(order);
  return new Map(groups.map(([name, rows]) => [prefix + name, take(column(frame, "name"), rows)]));
}
