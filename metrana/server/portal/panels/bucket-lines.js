// Reads a frame of buckets, of environments or of runs, as chart lines.

import { column, rowsByValue, take } from "../api.js";

const MARKS = { nan: NaN, inf: Infinity, neg_inf: -Infinity };

/** One line for each (owner, series key) with a point. An owner is an environment or a run. */
export function bucketLines(frame) {
  const [owners, xs] = frame.columns.map(({ values }) => values);
  const keys = [...new Set(frame.columns.filter(({ name }) => name.length === 2).map(({ name }) => name[0]))];
  const broken = new Map(
    Array.from(frame.attrs.non_finite_buckets).map(([key, kinds]) => [JSON.stringify(key), kinds]),
  );
  return [...rowsByValue(owners)].flatMap(([owner, ownerRows]) =>
    keys.flatMap((key) => {
      const rows = ownerRows.filter((row) => column(frame, key, "count")[row] != null);
      const read = (quantity) => take(column(frame, key, quantity), rows);
      const kinds = Object.entries(broken.get(JSON.stringify([owner, key])) ?? {});
      const marks = kinds.flatMap(([kind, positions]) => positions.map((x) => ({ x, value: MARKS[kind] })));
      return rows.length
        ? { owner, key, read, marks, x: take(xs, rows), y: read("value"), low: read("min"), high: read("max") }
        : [];
    }),
  );
}

export const bucketWidth = (frame) => frame.attrs.grid?.width ?? 1;

/** The labels in a series key such as `reward{agent=a1,evaluation=true}`, without the one that the toolbar shows. */
export const labelsOf = (key, metric) =>
  key
    .slice(metric.length + 1, -1)
    .split(",")
    .filter((pair) => pair && pair !== "evaluation=true")
    .join(", ");
