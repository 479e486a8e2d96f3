// Turns the view's state into arguments of QueryClient's methods.

import { naturalOrder } from "./format.js";

export const FUNCTIONS = ["avg", "sum", "min", "max", "std", "count", "first", "last"];
export const AXES = {
  rl_step: { key: "rl_step", noun: "RL step", anchor: "RLStep", range: "RLStepRange", latest: "latest_rl_step" },
  episode: { key: "episode", noun: "episode", anchor: "Episode", range: "EpisodeRange", latest: "latest_episode" },
};
const SCALE_NAMES = { EPISODE: "Per episode", ENVIRONMENT_STEP: "Per step", ML_STEP: "Per update" };
const KEYWORD = /^(all|and|any|asc|attr|bins|contains|desc|exists|false|in|inf|label|nan|not|or|timestamp|true)$/i;
const FAVOURITES = ["EPISODE:episode_reward", "EPISODE:episode_return", "ENVIRONMENT_STEP:reward"];

export const quoted = (text) => JSON.stringify(text);
const name = (text) => (/^[a-z_][\w./-]*$/i.test(text) && !KEYWORD.test(text) ? text : quoted(text));

export const attribute = (path) => `attr(${name(path)})`;

const PATH = /\b(?:attr|bins)\(\s*("(?:[^"\\]|\\.)*"|'[^']*'|[\w./*-]+)/gi;

/** A name or a value as an expression has it, with or without quotes. */
export function unquoted(text) {
  try {
    return text.startsWith('"') ? JSON.parse(text) : text.replace(/^'(.*)'$/s, "$1");
  } catch {
    return text; // the query says what is wrong with it
  }
}

/** The attributes that a condition or a grouping names. */
export const pathsIn = (expression) => [...(expression ?? "").matchAll(PATH)].map(([, path]) => unquoted(path));

export const label = (key) => `label(${name(key)})`;

/** `pinned` are the [key, value] of the labels that the picker chose. */
export function selector({ metric, scale, evaluation, pinned = [] }) {
  const tests = [...pinned, ...(evaluation ? [["evaluation", "true"]] : [])];
  const filter = tests.map(([key, value]) => `${name(key)}=${quoted(value)}`).join(", ");
  return `${name(metric)}(scale=${scale}${filter && `, filter=(${filter})`})`;
}

/** The name of a trace, from that of one of its components, such as observation[17]{agent=red}. */
export const withoutIndex = (component) => component.replace(/\[[\d, ]+\](?=\{|$)/, "");

export const bins = (path, count) => `bins(${name(path)}, ${count})`;

/** The condition that an attribute has this value. `kind` is NumPy's letter for the column that it came in. */
export function equals(path, value, kind) {
  if (Array.isArray(value)) return `${attribute(path)} CONTAINS ALL ${quoted(value)}`;
  if (Number.isNaN(value)) return null;
  const bare = typeof value !== "string" || kind === "i";
  const literal = bare ? String(value).replace("Infinity", "inf") : quoted(value);
  return `${attribute(path)} == ${kind === "M" ? `timestamp(${literal})` : literal}`;
}

export const among = (path, names) => `${attribute(path)} IN ${quoted(names)}`;

/** A pattern that finds this text, in any case. */
export const containing = (text) => quoted(`(?i)${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}`);

export function allOf(...conditions) {
  const given = conditions.filter(Boolean);
  return (
    given.map((each) => (given.length > 1 && /\bor\b/i.test(each) ? `(${each})` : each)).join(" AND ") || undefined
  );
}

export const summary = (series, fn) => `${selector(series)}:${fn}`;

export const anchor = (axis, position) => ({ type: axis.anchor, values: [position] });

export const range = (axis, first, last) => ({ type: axis.range, values: [first ?? null, last ?? null] });

/** The argument that lists a range's episodes. Curves and findings count an ended one in the RL step of its end. */
export const episodesIn = (axis, first, last, completed) => ({
  [completed && axis === AXES.rl_step ? "ended_in" : "x_range"]: range(axis, first, last),
});

export const isEvaluation = (stored) => stored.labels?.evaluation === "true";

/** One entry for each (scale, metric) of the stored series or definitions, the usual suspects first. */
export function metricsOf(stored, evaluation = false) {
  const found = new Map();
  for (const { metric_name: metric, scale, labels, description, episodic = true } of stored) {
    const id = `${scale}:${metric}`;
    const made = { id, metric, title: metric, scale, evaluation, episodic, description, stored: [] };
    (found.get(id) ?? found.set(id, made).get(id)).stored.push(labels ?? {});
  }
  const rank = ({ id, scale }) =>
    FAVOURITES.includes(id) ? FAVOURITES.indexOf(id) : FAVOURITES.length + Object.keys(SCALE_NAMES).indexOf(scale);
  return [...found.values()].sort((a, b) => rank(a) - rank(b) || naturalOrder(a.metric, b.metric));
}

export const metricOptions = (metrics) =>
  metrics.map(({ id, title, scale }) => ({ value: id, label: title, group: SCALE_NAMES[scale] }));

/** At most `buckets` over first..last. A power-of-two width from an aligned start lines up with stored segments. */
export function alignedGrid(first, last, buckets) {
  const width = 2 ** Math.max(0, Math.ceil(Math.log2(Math.max(1, last - first + 1) / buckets)));
  return { first: first - (first % width), last: Math.max(first, last), width };
}
