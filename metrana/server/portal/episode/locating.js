// Which episodes, or which RL step of which environments, the episode page shows.

import { call, column } from "../api.js";
import { NO_STEP, extremeEpisode, pinOf, readPin } from "../navigation.js";
import { choices } from "../run.js";
import { AXES, among, anchor, range, selector } from "../selectors.js";
import { current } from "../state.js";

const pinsIn = ({ pin = [] }) =>
  pin
    .map(readPin)
    .filter(({ name, episode }) => name && /^\d+$/.test(episode))
    .map(({ name, episode }) => ({ name, episode: Number(episode) }));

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

/** Pins keep their distances, so they stop together when one reaches the first or the last episode of its own. */
function shifted(pins, to, lastOf) {
  const back = Math.min(...pins.map(({ episode }) => episode));
  const ahead = Math.min(...pins.map(({ name, episode }) => (lastOf.get(name) ?? episode) - episode));
  const shift = Math.max(-back, to == null ? ahead : Math.min(to - pins[0].episode, Math.max(0, ahead)));
  return pins.map(({ name, episode }) => pinOf(name, episode + shift));
}

/**
 * Gives `shown`, a {name, episode, label} for each overlaid line, and among them `own`, whose table and media are
 * shown. Ticked episodes are pinned, each to its own number; otherwise all environments go by one position.
 */
export async function locate(state, run) {
  const byEpisode = state.by !== "rl_step" && run.metrics.some(({ episodic }) => episodic);
  const [axis, key] = byEpisode ? [AXES.episode, "episode"] : [AXES.rl_step, "rlstep"];
  const pins = pinsIn(state);
  const isPinned = byEpisode && pins.length > 0;
  const named = pins.length ? [...new Set(pins.map(({ name }) => name))] : state.env;
  const { names, position: found } = named?.length ? { names: named } : await unnamed(state, run, byEpisode);
  const asked = isPinned ? pins[0].episode : (state[key] ?? found);
  const at = anchor(axis, asked ?? run.info[axis.latest] ?? 0);
  const frame = await call("fetch_rl_envs", { ...run.scope, at, filter: among("environment_id", names) });
  const byName = (field) =>
    new Map(column(frame, "environment_id").map((name, row) => [name, column(frame, field)[row]]));
  const [episodes, lastOf] = [byName("current_episode"), byName(axis.latest)];
  const latest = Math.max(0, ...lastOf.values());
  const position = asked ?? latest;
  const places = isPinned ? pins : names.map((name) => ({ name, episode: episodes.get(name) }));
  const differ = byEpisode && places.some(({ episode }) => episode !== position);
  const shown = places.map(({ name, episode }) => ({
    name,
    episode,
    label: differ && episode != null ? `${name} · episode ${episode}` : name,
  }));

  /** What is overlaid now. The user may have changed it while this was loading, so every edit starts from here. */
  const overlaid = () => {
    const now = current();
    const pinned = pinsIn(now);
    if (byEpisode && pinned.length) return pinned;
    const listed = pinned.length ? pinned.map(({ name }) => name) : now.env?.length ? now.env : names;
    return [...new Set(listed)].map((name) => ({ name }));
  };
  const arePins = (list) => list[0].episode != null;
  const held = () => (arePins(overlaid()) ? overlaid()[0].episode : (current()[key] ?? found));
  const unpinned = (list) => ({ pin: null, env: list.map(({ name }) => name) });
  return {
    ...{ axis, byEpisode, isPinned, latest, names, position, shown, overlaid, held },
    own: shown[state.own] ?? shown[0],
    /** The changes to the URL that overlay this list. */
    overlaying: (list) => ({
      own: null,
      ...(arePins(list)
        ? { pin: list.map(({ name, episode }) => pinOf(name, episode)) }
        : { ...unpinned(list), [key]: held() ?? (byEpisode ? position : null) }),
    }),
    move: (to) => ({
      ...NO_STEP,
      ...(arePins(overlaid()) ? { pin: shifted(overlaid(), to, lastOf) } : { ...unpinned(overlaid()), [key]: to }),
    }),
  };
}

/** The argument that names these episodes to the library. */
export function episodesArgument(shown) {
  const of = (name) => shown.filter((one) => one.name === name && one.episode != null).map(({ episode }) => episode);
  return Object.fromEntries(shown.map(({ name }) => [name, of(name)]));
}

/** The first and the last RL step of what is shown, if it has any. */
export async function rlStepsOf(run, { own, byEpisode, position }) {
  if (!byEpisode) return [position, position];
  const x_range = range(AXES.episode, own.episode ?? position, own.episode ?? position);
  const frame = await call("fetch_rl_episodes", { ...run.scope, environments: [own.name], x_range }).catch(() => null);
  return frame?.length ? ["first_rl_step", "last_rl_step"].map((name) => column(frame, name)[0]) : null;
}
