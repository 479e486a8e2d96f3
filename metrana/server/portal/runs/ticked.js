// Which runs are compared. The URL holds either those that were picked by hand, `pick`, or all that match but for
// `omit`. It knows a run by its key, which outlasts a rename; a link may also give names.

import { ask } from "../api.js";
import { current, go, reword } from "../state.js";

const TICKED_AT_FIRST = 6;
// More would make the address too long to share, so a rule stands for them.
const MOST_PICKED = 100;

/** Once the runs are narrowed or grouped, leaving some out unasked would mislead. */
const takesAll = (state) => !state.pick && Boolean(state.omit || state.search || isRule(state));

/** Runs to come must follow a filter or a grouping. A search is only a way to find some. */
const isRule = (state) => state.filter || state.faults || state.lines;

function finder(runs) {
  let byWord;
  return (word) =>
    (byWord ??= new Map(["name", "key"].flatMap((field) => runs.map((run) => [run[field], run])))).get(word);
}

/** The runs that `pick` names and that do not match. They stay ticked while the user searches for others. */
export async function pickedElsewhere(matching, { pick = [] }, groupBy) {
  const among = finder(matching);
  const runs = pick.filter((word) => !among(word));
  return runs.length ? (await ask("private/picked-runs", { runs, groupBy })).value : [];
}

/** Puts keys in place of the names in the address. */
export function followRenames({ matching, elsewhere }) {
  const [find, { pick, omit }] = [finder([...matching, ...elsewhere]), current()];
  const keys = (words) => words?.map((word) => find(word)?.key ?? word);
  reword({ pick: keys(pick), omit: keys(omit) });
}

/** `matching` are the runs that pass the search and the filter, newest first. A deleted run just drops out. */
export function tickedAmong({ matching, elsewhere }, state = current()) {
  const find = finder([...matching, ...elsewhere]);
  if (state.pick) return [...new Set(state.pick.map(find).filter(Boolean))];
  const omitted = new Set(state.omit?.map(find));
  return takesAll(state) ? matching.filter((run) => !omitted.has(run)) : matching.slice(0, TICKED_AT_FIRST);
}

/** It reads the URL afresh, so that ticks in quick succession add up. */
export function tick(listed, key, isTicked) {
  const state = current();
  const ticked = tickedAmong(listed).map((run) => run.key);
  const changed = (keys, adds) => [...keys.filter((other) => other !== key), ...(adds ? [key] : [])];
  const keepsRule = takesAll(state) && (state.omit || isRule(state) || ticked.length > MOST_PICKED);
  const changes = keepsRule
    ? { omit: changed(state.omit ?? [], !isTicked) }
    : { pick: changed(state.pick ?? ticked, isTicked) };
  go(changes, { replace: true });
}

/** It adds to the runs that were picked under another search. */
export function tickAll({ matching, elsewhere }) {
  const keys = [...elsewhere, ...matching].map((run) => run.key);
  go(elsewhere.length && keys.length <= MOST_PICKED ? { pick: keys, omit: null } : { pick: null, omit: [] });
}

export const tickNone = () => go({ pick: [], omit: null });
