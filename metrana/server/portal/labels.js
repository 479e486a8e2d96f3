// Labels, such as the agent or the policy. The URL holds each picked one as `key=value`.

import { listed, naturalOrder } from "./format.js";
import { unquoted } from "./selectors.js";

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const LABEL_TESTS = new RegExp(String.raw`^(?:${QUOTED}|[^("]+)\(.*?filter=\((.*)\)\)`, "s");
const LABEL_TEST = new RegExp(String.raw`(${QUOTED}|[\w./*-]+)\s*(=|!=|IN)\s*(${QUOTED}|\[(?:${QUOTED}|[, ])*\])`, "g");

/** Maps each label's key to its values, among these sets of labels. Evaluation has a switch of its own. */
export function valuesByKey(labelSets) {
  const found = new Map();
  for (const [key, value] of labelSets.flatMap(Object.entries)) {
    if (key !== "evaluation") found.set(key, (found.get(key) ?? new Set()).add(value));
  }
  const sorted = new Map([...found].map(([key, values]) => [key, [...values].sort(naturalOrder)]));
  return Object.assign(sorted, { labelSets });
}

/** For each label that a selector tests, [key, values] among the sets of labels that pass all its tests. */
export function labelsMeantBy(selector, labelSets) {
  const tests = [...(LABEL_TESTS.exec(selector)?.[1] ?? "").matchAll(LABEL_TEST)].map(([, key, operator, values]) => ({
    key: unquoted(key),
    accepts: (value) => [JSON.parse(values)].flat().includes(value) !== (operator === "!="),
  }));
  const passing = labelSets.filter((labels) => tests.every(({ key, accepts }) => accepts(labels[key])));
  return [...valuesByKey(passing)].filter(([key]) => tests.some((test) => test.key === key));
}

/** The URL's `label` that picks those of these [key, values] that have one value. */
export function picksOf(labels) {
  const picks = labels.filter(([, values]) => values.length === 1).map(([key, [value]]) => `${key}=${value}`);
  return picks.length ? picks : null;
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

export const pinnedWords = ({ pinned, evaluation }) =>
  (evaluation ? "evaluation, " : "") + pinned.map(([key, value]) => `${key} ${value}, `).join("");
