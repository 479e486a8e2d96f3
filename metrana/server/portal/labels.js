// Labels, such as the agent or the policy. The URL holds each picked one as `key=value`.

import { listed, naturalOrder } from "./format.js";

/** Maps each label's key to its values, among these sets of labels. Evaluation has a switch of its own. */
export function valuesByKey(labelSets) {
  const found = new Map();
  for (const [key, value] of labelSets.flatMap(Object.entries)) {
    if (key !== "evaluation") found.set(key, (found.get(key) ?? new Set()).add(value));
  }
  return new Map([...found].map(([key, values]) => [key, [...values].sort(naturalOrder)]));
}

/** The [key, value] pairs that are picked, among those that there are. */
export const pickedLabels = (state, labels) =>
  [...labels].flatMap(([key, values]) =>
    values.filter((value) => state.label?.includes(`${key}=${value}`)).map((value) => [key, value]),
  );

/**
 * Adds to a metric the picked labels that it has, as `pinned`, and as `mixed` the [key, values] of the labels in which
 * its remaining series still differ. A metric that lacks a label is shared by all its values, so it ignores the pick.
 */
export function withLabels(series, picked) {
  const own = valuesByKey(series.stored);
  const pinned = picked.filter(([key]) => own.has(key));
  const left = series.stored.filter((labels) => pinned.every(([key, value]) => labels[key] === value));
  const mixed = [...valuesByKey(left)].filter(([key]) => new Set(left.map((labels) => labels[key])).size > 1);
  return { ...series, pinned, mixed, parts: new Set(left.map((labels) => JSON.stringify(labels))).size };
}

/** The sentence that a number which mixes labels must carry, or false. */
export const mixingNote = ({ mixed }, opening = "Pooled") =>
  mixed.length > 0 &&
  `${opening} over ${mixed.map(([key, values]) => `${key} ${listed(values)}`).join(", and ")}. Pick one above to see it alone.`;

export const pinnedWords = ({ pinned }) => pinned.map(([key, value]) => `${key} ${value}, `).join("");
