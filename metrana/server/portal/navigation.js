// The ways from one view into the next.

import { call, column, rowNumbers } from "./api.js";
import { range } from "./selectors.js";
import { go } from "./state.js";

const toSteps = (environment, place) =>
  go({ view: "steps", env: [environment], by: null, episode: null, rlstep: null, step: null, ...place });

export const openEpisode = (environment, episode, step) => toSteps(environment, { episode, step });

export const openRlStep = (environment, rlstep) => toSteps(environment, { by: "rl_step", rlstep });

/** Opens the environment's worst (or best) episode among those that made the bucket `first`..`last`. */
export async function openExtreme({ name: run }, { series, summary, axis, filter }, environment, [first, last], best) {
  if (!series.episodic) return openRlStep(environment, first);
  const completed = series.scale === "EPISODE";
  const frame = await call("fetch_rl_episodes", {
    run,
    environments: [environment],
    x_range: range(axis, first, last),
    filter,
    order_by: `${summary} ${best ? "DESC" : "ASC"}`,
    completed,
    max_episodes: 2,
  }).catch(() => null);
  if (!frame?.length) return axis.key === "episode" ? openEpisode(environment, first) : openRlStep(environment, first);
  // An episode that overlaps the range but ends after it has its result in a later bucket.
  const counts = (row) => !completed || axis.key === "episode" || column(frame, "last_rl_step")[row] <= last;
  openEpisode(environment, column(frame, "episode")[rowNumbers(frame).find(counts) ?? 0]);
}
