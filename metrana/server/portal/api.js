// Asks the server. Answers are remembered until `forget`.

import { current } from "./state.js";

const REMEMBERED = 300;
const ADVICE = {
  deadline_exceeded: "Zoom in, or filter the environments.",
  not_found: "Check the name, or pick a run under Runs.",
  unauthenticated: "Open the link that metrana ui printed.",
};
const answers = new Map();
let stamps = "";

/** The store's stamp and the run's. While they are the same, the server gives the answers that it has kept. */
export const sendStamps = (signedStamps = "") => (stamps = signedStamps);

// This page's half of the token for a team's server. `members.py` says why it has one.
export const KEY_ITEM = `metrana-key ${new URL(".", location).pathname}`;

// What lets this browser edit under `metrana ui`. `editing.py` says why it is no cookie.
export const EDIT_KEY_ITEM = `metrana-edit-key ${new URL(".", location).pathname}`;

/** The address with which a request for data proves that it comes from this page. */
export function signed(address) {
  const key = localStorage.getItem(KEY_ITEM);
  return key ? `${address}${address.includes("?") ? "&" : "?"}key=${key}` : address;
}

export async function post(route, body, moreHeaders) {
  let response;
  try {
    const editKey = localStorage.getItem(EDIT_KEY_ITEM);
    const proof = editKey && { "Metrana-Edit-Key": editKey };
    const headers = { "Content-Type": "application/json", ...proof, ...moreHeaders };
    response = await fetch(signed(route), { method: "POST", headers, body: JSON.stringify(body) });
  } catch {
    const advice = "Start metrana ui again, and this page will reconnect.";
    throw Object.assign(new Error("The server does not answer."), { advice, passing: true });
  }
  if (response.ok) return response;
  const { code, message } = await response.json().catch(() => ({ message: `HTTP ${response.status}` }));
  const needsSignIn = Boolean(response.headers.get("WWW-Authenticate")?.includes("team"));
  const advice = needsSignIn ? undefined : ADVICE[code];
  throw Object.assign(new Error(message), { advice, needsSignIn, passing: response.status >= 500 });
}

export function inProject(body) {
  const { workspace, project } = current();
  return { workspace, project, ...body };
}

/** Resolves to {request, text} and what `read` makes of the route's answer, by default {value}. */
export function ask(route, body, read = (value) => ({ value })) {
  const request = inProject(body);
  const key = JSON.stringify([route, request]);
  if (!answers.has(key)) {
    if (answers.size >= REMEMBERED) answers.delete(answers.keys().next().value);
    const answer = post(route, request, { "Metrana-Stamps": stamps }).then(async (response) => {
      const text = await response.text();
      return { ...read(JSON.parse(text)), request, text };
    });
    answers.set(key, { answer, run: (body.arguments ?? body).run });
  }
  return answers.get(key).answer;
}

/** Calls a method of QueryClient. Resolves to {python} with either {value} or a frame's {columns, length, attrs}. */
export const call = (method, args = {}, options = {}) =>
  ask("private/call", { method, arguments: args, ...options }, (answer) => {
    for (const column of answer.columns ?? []) if (column.kind === "f") column.values = column.values.map(float);
    return answer;
  });

/** JSON has no NaN or infinity, so they come as text. */
export const float = (value) => (typeof value === "string" ? Number(value) : value);

/** Forgets every answer but those about the run `kept`. */
export function forget(kept) {
  for (const [key, { run }] of answers) if (kept == null || run !== kept) answers.delete(key);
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

/** A frame as a list of objects. */
export const records = (frame) =>
  rowNumbers(frame).map((row) => Object.fromEntries(frame.columns.map(({ name, values }) => [name[0], values[row]])));
