// The lines of an aggregate: how it is split, each line's rows and name, and the condition that selects its episodes.

import { rowNumbers, rowsByValue, take } from "../api.js";
import { number, verbatim } from "../format.js";
import { attribute, equals, label as byLabel, pathsIn } from "../selectors.js";

// With more agents than this, a curve pools them, and says so.
const MOST_AGENTS = 12;

/** {groupings, split, pooled}: the argument `group_by`, the labels' keys in it, and the labels that stay mixed. */
export function groupingOf(state, series) {
  const usual = series.parts <= MOST_AGENTS ? series.mixed.map(([key]) => byLabel(key)) : [];
  const groupings = [...new Set([state.group, ...usual].filter(Boolean))];
  const isSplit = ([key]) => groupings.includes(byLabel(key));
  return {
    groupings,
    split: series.mixed.filter(isSplit).map(([key]) => key),
    pooled: series.mixed.filter((each) => !isSplit(each)),
  };
}

function kindOf(grouping) {
  const [path] = pathsIn(grouping);
  if (/^(bins|label)\(/i.test(grouping)) return grouping.split("(")[0].toLowerCase();
  return path != null && grouping === attribute(path) ? "attribute" : "condition";
}

/** A bin comes as an interval, such as "[0.25, inf)". */
const edgesOf = (key) => /^\[(.+), (.+)\)$/.exec(key)?.slice(1) ?? [];

function groupName(grouping, key) {
  if (key == null) return "unset";
  if (kindOf(grouping) === "condition") return key ? grouping : "the rest";
  const [low, high] = kindOf(grouping) === "bins" ? edgesOf(key) : [];
  if (low == null) return verbatim(key);
  return high === "inf" ? `${number(Number(low))} and up` : `${number(Number(low))} to under ${number(Number(high))}`;
}

/** Null for a label, which is picked instead. `keys` are those of all groups, and `kind` is their column's. */
function conditionOf(grouping, key, keys, kind) {
  const [path] = pathsIn(grouping);
  switch (kindOf(grouping)) {
    case "label":
      return null;
    case "condition":
      return key ? grouping : `NOT (${grouping})`;
  }
  if (key == null) {
    const others = keys.filter((other) => other != null);
    if (kindOf(grouping) === "attribute" || !others.length) return `NOT ${attribute(path)} EXISTS`;
    return `NOT (${others.map((other) => conditionOf(grouping, other)).join(" OR ")})`;
  }
  if (kindOf(grouping) === "attribute") return equals(path, key, kind);
  const [low, high] = edgesOf(key);
  return `${attribute(path)} >= ${low} AND ${attribute(path)} < ${high}`;
}

/**
 * {label, condition, population, keys, rows} for each group. The frame has a column for each grouping, from `offset` on.
 * `condition` is that of the first grouping.
 */
export function groupsOf(frame, groupings, offset = 0) {
  const levels = frame.columns.slice(offset, offset + groupings.length);
  const keysAt = (row) => levels.map(({ values }) => values[row]);
  const texts = rowNumbers(frame).map((row) => JSON.stringify(keysAt(row)));
  const firstKeys = [...new Set(levels[0]?.values)];
  return [...rowsByValue(texts).values()].map((rows) => {
    const keys = keysAt(rows[0]);
    return {
      label: keys.map((key, level) => groupName(groupings[level], key)).join(" · "),
      condition: keys.length ? conditionOf(groupings[0], keys[0], firstKeys, levels[0].kind) : null,
      population: JSON.stringify(keys.filter((_, level) => kindOf(groupings[level]) !== "label")),
      keys,
      rows,
    };
  });
}

/** The last column of this name, since an attribute before it may be called the same. */
export const valuesAt = (frame, name, rows) =>
  take(frame.columns.findLast((each) => each.name[0] === name).values, rows);

/** Breaks a line wherever all that was logged is NaN or infinite, so that it is not drawn across. */
export function withGaps(line, frame) {
  const indexes = new Map(line.x.map((position, index) => [position, index]));
  const gaps = (frame.attrs.non_finite_positions ?? []).filter((position) => !indexes.has(position));
  if (!gaps.length) return line;
  const x = [...line.x, ...gaps].sort((a, b) => a - b);
  const spread = (values, absent = null) => values && x.map((position) => values[indexes.get(position)] ?? absent);
  return {
    ...line,
    x,
    y: spread(line.y),
    low: spread(line.low),
    high: spread(line.high),
    counts: spread(line.counts, 0),
  };
}
