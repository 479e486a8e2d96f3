// Calls methods of the server's QueryClient. Answers are remembered until `forget`.

import { current } from "./state.js";

const REMEMBERED = 200;
const ADVICE = {
  deadline_exceeded: "Zoom in, or filter the environments.",
  not_found: "Check the name, or pick a run under Runs.",
  unauthenticated: "Open the link that metrana ui printed.",
};
const answers = new Map();

export async function post(route, body) {
  let response;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch(`private/${route}`, { method: "POST", headers, body: JSON.stringify(body) });
  } catch {
    const advice = "Start metrana ui again, and this page will reconnect.";
    throw Object.assign(new Error("The server does not answer."), { advice, passing: true });
  }
  if (response.ok) return response;
  const { code, message } = await response.json().catch(() => ({ message: `HTTP ${response.status}` }));
  throw Object.assign(new Error(message), { advice: ADVICE[code], passing: response.status >= 500 });
}

/** Resolves to {request, text, python} with either {value} or a frame's {columns, length, attrs}. */
export function call(method, args = {}, options = {}) {
  const { workspace, project } = current();
  const request = { workspace, project, method, arguments: args, ...options };
  const key = JSON.stringify(request);
  if (!answers.has(key)) {
    if (answers.size >= REMEMBERED) answers.delete(answers.keys().next().value);
    answers.set(key, ask(request));
  }
  return answers.get(key);
}

export const forget = () => answers.clear();

async function ask(request) {
  const text = await (await post("call", request)).text();
  const answer = { ...JSON.parse(text), request, text };
  for (const column of answer.columns ?? []) {
    if (column.floats) column.values = column.values.map((value) => (typeof value === "string" ? +value : value));
  }
  return answer;
}

/** A frame's column, by its name or the parts of its name. */
export function column(frame, ...name) {
  const wanted = JSON.stringify(name);
  return frame.columns.find((candidate) => JSON.stringify(candidate.name) === wanted)?.values;
}

/** The row numbers of each distinct value, in order of first appearance. */
export function rowsByValue(values) {
  const groups = new Map();
  values.forEach((value, row) => (groups.get(value) ?? groups.set(value, []).get(value)).push(row));
  return groups;
}

export const take = (values, rows) => rows.map((row) => values[row]);

export const rowNumbers = (frame) => Array.from({ length: frame.length }, (_, row) => row);
