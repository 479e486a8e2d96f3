// The ways from one view into the next.

import { call, column } from "./api.js";
import { allOf, episodesIn } from "./selectors.js";
import { current, go } from "./state.js";

export const NO_STEP = { step: null, within: null, of: null };
const NO_EPISODE = { env: null, pin: null, own: null, by: null, episode: null, rlstep: null, lead: null, ...NO_STEP };
export const NO_EXPLANATION = { whyfrom: null, whyto: null, whyfilter: null, whyseries: null };

/** Chooses a place on the timeline. Steps then shows what lies there, and not the episode that it had open. */
export const selection = (at, until) => ({ at, until, page: null, ...NO_EPISODE });

/** Moves the selection, and keeps its width. */
export function moveSelection(position, width = current().until - current().at + 1) {
  go(selection(position, position != null && width ? position + width - 1 : null), { replace: true });
}

export function narrow(condition) {
  const { filter } = current();
  if (!filter?.endsWith(condition)) go({ filter: allOf(filter, condition), page: null });
}

/** An episode of an environment, as the URL holds it. */
export const pinOf = (name, episode) => `${episode}:${name}`;

export function readPin(pin) {
  const [, episode, name] = /^([^:]*):(.*)$/s.exec(pin) ?? [];
  return { name, episode };
}

export const toSteps = (place) => go({ view: "steps", ...NO_EPISODE, page: null, ...place });

export const openEpisode = (environment, episode, rest) => toSteps({ env: [environment], episode, ...rest });

export const openRlStep = (environment, rlstep, rest) =>
  toSteps({ env: [environment], by: "rl_step", rlstep, ...rest });

/** The worst (or best) {name, episode} among those that made the buckets `first`..`last`, if there is one. */
export async function extremeEpisode(run, { series, summary, axis, filter }, environment, [first, last], best) {
  const completed = series.scale === "EPISODE";
  const frame = await call("fetch_rl_episodes", {
    ...run.scope,
    environments: environment == null ? undefined : [environment],
    ...episodesIn(axis, first, last, completed),
    filter,
    order_by: `${summary} ${best ? "DESC" : "ASC"}`,
    completed,
    max_episodes: 1,
  }).catch(() => null);
  if (!frame?.length) return null;
  return { name: column(frame, "environment_id")[0], episode: column(frame, "episode")[0] };
}

export async function openExtreme(run, chosen, environment, bounds, best) {
  const clickedAt = location.hash;
  const found = chosen.series.episodic && (await extremeEpisode(run, chosen, environment, bounds, best));
  if (location.hash !== clickedAt) return; // the user has gone on
  if (found || chosen.axis.key === "episode") openEpisode(environment, found?.episode ?? bounds[0]);
  else openRlStep(environment, bounds[0]);
}
