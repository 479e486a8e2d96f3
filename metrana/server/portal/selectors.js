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

export const label = (key) => `label(${name(key)})`;

export function selector({ metric, scale, evaluation }) {
  return `${name(metric)}(scale=${scale}${evaluation ? ', filter=(evaluation="true")' : ""})`;
}

export const summary = (series, fn) => `${selector(series)}:${fn}`;

export const anchor = (axis, position) => ({ type: axis.anchor, values: [position] });

export const range = (axis, first, last) => ({ type: axis.range, values: [first ?? null, last ?? null] });

export const isEvaluation = (stored) => stored.labels?.evaluation === "true";

/** One entry for each (scale, metric) of the stored series or definitions, the usual suspects first. */
export function metricsOf(stored, evaluation = false) {
  const found = new Map();
  for (const { metric_name: metric, scale, labels, description, episodic = true } of stored) {
    const id = `${scale}:${metric}`;
    if (!found.has(id)) found.set(id, { id, metric, scale, evaluation, episodic, description, labelKeys: new Set() });
    for (const key of Object.keys(labels ?? {})) if (key !== "evaluation") found.get(id).labelKeys.add(key);
  }
  const rank = ({ id, scale }) =>
    FAVOURITES.includes(id) ? FAVOURITES.indexOf(id) : FAVOURITES.length + Object.keys(SCALE_NAMES).indexOf(scale);
  return [...found.values()].sort((a, b) => rank(a) - rank(b) || naturalOrder(a.metric, b.metric));
}

export const metricOptions = (metrics) =>
  metrics.map(({ id, metric, scale }) => ({ value: id, label: metric, group: SCALE_NAMES[scale] }));

/** At most `buckets` over first..last. A power-of-two width from an aligned start lines up with stored segments. */
export function alignedGrid(first, last, buckets) {
  const width = 2 ** Math.max(0, Math.ceil(Math.log2(Math.max(1, last - first + 1) / buckets)));
  return { first: first - (first % width), last: Math.max(first, last), width };
}
