// What the server last said of the store. Remembered answers are dropped when it says that data has changed.

import { forget, inProject, post, sendStamps } from "./api.js";
import { keyOf } from "./state.js";

let known = null;

const visitOf = ({ workspace, project, run, uid }) => JSON.stringify([workspace, project, run, keyOf(uid)]);

/** Looks at the store again. Resolves to whether what this state shows may have changed. */
export async function lookAgain(state) {
  const before = known;
  const now = await (await post("private/store", inProject({ run: state.run, uid: keyOf(state.uid) }))).json();
  const isSameRun = now.run != null && now.run.stamp === before?.run?.stamp && now.run.uid === before.run.uid;
  // The address is about to gain the run's uid, or its new name.
  const reworded = now.run ? { ...state, run: now.run.name, uid: now.run.uid } : state;
  known = { ...now, visits: [state, reworded].map(visitOf) };
  sendStamps(now.signedStamps);
  if (now.stamp === before?.stamp) return false;
  forget(isSameRun ? now.run.name : null);
  return !isSameRun;
}

/** {location, user, exists, projects, stamp, run}, where `run` is null unless the state names one that exists. */
export async function storeFor(state) {
  // Another visit's answer may arrive in between.
  while (!known?.visits.includes(visitOf(state))) await lookAgain(state);
  return known;
}

/** It changes whenever any run's data may have. */
export const storeStamp = () => known?.stamp;
