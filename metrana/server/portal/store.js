// What the server last said of the store. Remembered answers are dropped when it says that data has changed.

import { forget, inProject, post } from "./api.js";

let known = null;

const visitOf = (state) => JSON.stringify([state.workspace, state.project, state.run]);

/** Looks at the store again. Resolves to whether what this state shows may have changed. */
export async function lookAgain(state) {
  const before = known;
  const now = { ...(await (await post("private/store", inProject({ run: state.run }))).json()), visit: visitOf(state) };
  const isSameRun = now.run != null && now.run.stamp === before?.run?.stamp && now.visit === before.visit;
  known = now;
  if (now.stamp === before?.stamp) return false;
  forget(isSameRun ? state.run : null);
  return !isSameRun;
}

/** {location, exists, projects, run}, where `run` is null unless the state names one that exists. */
export async function storeFor(state) {
  // Another visit's answer may arrive in between.
  while (known?.visit !== visitOf(state)) await lookAgain(state);
  return known;
}
