// Which episodes, or which RL step of which environments, the episode page shows.

import { call, column } from "../api.js";
import { NO_STEP, extremeEpisode, pinOf, readPin } from "../navigation.js";
import { choices } from "../run.js";
import { AXES, among, anchor, range, selector } from "../selectors.js";
import { current } from "../state.js";

/** With none named: the worst episode at the place and under the filter that the other views have. */
async function unnamed(state, run, byEpisode) {
  const chosen = choices(state, run);
  if (chosen.series.episodic && (chosen.selection || state.filter)) {
    const found = await extremeEpisode(run, chosen, null, chosen.selection ?? [0, null]);
    if (found) return { names: [found.name], position: byEpisode ? found.episode : state.at };
  }
  const filter = `${selector(run.metrics.at(-1))} EXISTS`;
  const some = await call("fetch_rl_envs", { ...run.scope, at: range(AXES.rl_step), filter, max_environments: 1 });
  const frame = some.length ? some : await call("fetch_rl_envs", { ...run.scope, max_environments: 1 });
  return { names: column(frame, "environment_id"), position: byEpisode ? undefined : state.at };
}

/**
 * Gives `shown`, a {name, episode, label, at} for each overlaid line, and among them `own`, whose table and media are
 * shown. Ticked episodes are pinned, each to its own number; otherwise all environments go by one position.
 */
export async function locate(state, run) {
  const byEpisode = state.by !== "rl_step" && run.metrics.some(({ episodic }) => episodic);
  const [axis, key] = byEpisode ? [AXES.episode, "episode"] : [AXES.rl_step, "rlstep"];
  const pins = (state.pin ?? []).map(readPin).filter(({ name, episode }) => name && /^\d+$/.test(episode));
  const isPinned = byEpisode && pins.length > 0;
  const named = pins.length ? [...new Set(pins.map(({ name }) => name))] : state.env;
  const { names, position: found } = named?.length ? { names: named } : await unnamed(state, run, byEpisode);
  const asked = isPinned ? Number(pins[0].episode) : (state[key] ?? found);
  const at = anchor(axis, asked ?? run.info[axis.latest] ?? 0);
  const frame = await call("fetch_rl_envs", { ...run.scope, at, filter: among("environment_id", names) });
  const episodes = new Map(
    column(frame, "environment_id").map((name, row) => [name, column(frame, "current_episode")[row]]),
  );
  const latest = Math.max(0, ...column(frame, axis.latest));
  const position = asked ?? latest;
  const places = isPinned
    ? pins.map(({ name, episode }) => ({ name, episode: Number(episode) }))
    : names.map((name) => ({ name, episode: episodes.get(name) }));
  const differ = byEpisode && places.some(({ episode }) => episode !== position);
  const shown = places.map(({ name, episode }) => ({
    name,
    episode,
    label: differ && episode != null ? `${name} · episode ${episode}` : name,
    at: anchor(axis, byEpisode ? (episode ?? position) : position),
  }));
  const shifted = (to) => places.map(({ name, episode }) => pinOf(name, Math.max(0, episode + to - position)));
  return {
    ...{ axis, byEpisode, isPinned, latest, names, position, shown },
    own: shown[state.own] ?? shown[0],
    // The scrubber may have moved on while this was loading.
    held: isPinned ? Number(readPin(current().pin?.[0] ?? "").episode ?? position) : (current()[key] ?? found),
    move: (to) => ({
      ...NO_STEP,
      ...(isPinned && to != null ? { pin: shifted(to) } : { pin: null, env: names, [key]: to }),
    }),
  };
}

/** The first and the last RL step of what is shown, if it has any. */
export async function rlStepsOf(run, { own, byEpisode, position }) {
  if (!byEpisode) return [position, position];
  const x_range = range(AXES.episode, own.at.values[0], own.at.values[0]);
  const frame = await call("fetch_rl_episodes", { ...run.scope, environments: [own.name], x_range }).catch(() => null);
  return frame?.length ? ["first_rl_step", "last_rl_step"].map((name) => column(frame, name)[0]) : null;
}
