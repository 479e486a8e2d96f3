// Reads a frame of buckets, of environments or of runs, as chart lines.

import { column, rowsByValue, take } from "../api.js";

const MARKS = { nan: NaN, inf: Infinity, neg_inf: -Infinity };

/** One line for each (owner, series key) with a point. An owner is an environment or a run. */
export function bucketLines(frame) {
  const [owners, xs] = frame.columns.map(({ values }) => values);
  const described = Object.entries(frame.attrs.series).map(([key, series]) => [
    key,
    series,
    column(frame, key, "count"),
  ]);
  const broken = new Map(
    Array.from(frame.attrs.non_finite_buckets).map(([key, kinds]) => [JSON.stringify(key), kinds]),
  );
  return [...rowsByValue(owners)].flatMap(([owner, ownerRows]) =>
    described.flatMap(([key, { metric_name: metric, labels }, counts]) => {
      const rows = ownerRows.filter((row) => counts[row] != null);
      const read = (quantity) => take(column(frame, key, quantity), rows);
      const kinds = Object.entries(broken.get(JSON.stringify([owner, key])) ?? {});
      const marks = kinds.flatMap(([kind, positions]) => positions.map((x) => ({ x, value: MARKS[kind] })));
      const band = bucketWidth(frame) > 1 ? { low: read("min"), high: read("max") } : {};
      return rows.length
        ? { owner, key, metric, labels, read, marks, x: take(xs, rows), y: read("value"), ...band }
        : [];
    }),
  );
}

export const bucketWidth = (frame) => frame.attrs.grid?.width ?? 1;

/** A line's labels in words, without the one that the toolbar shows. */
export const labelsOf = ({ labels }) =>
  Object.entries(labels)
    .filter(([key]) => key !== "evaluation")
    .map(([key, value]) => `${key}=${value}`)
    .join(", ");
