// Which runs are compared. The URL holds either a list of them, `pick`, or all that match but for `omit`.

import { current, go } from "../state.js";

const TICKED_AT_FIRST = 6;

/** Once the runs are narrowed or grouped, leaving some out unasked would mislead. */
const takesAll = (state) => !state.pick && Boolean(state.omit || state.filter || state.search || state.lines);

/** `matching` are the names that pass the search and the filter, newest first. A deleted run just drops out. */
export function tickedAmong(matching, state = current()) {
  if (takesAll(state)) {
    const omitted = new Set(state.omit);
    return matching.filter((name) => !omitted.has(name));
  }
  const existing = new Set(matching);
  return state.pick?.filter((name) => existing.has(name)) ?? matching.slice(0, TICKED_AT_FIRST);
}

/** It reads the URL afresh, so that ticks in quick succession add up. */
export function tick(matching, name, isTicked) {
  const state = current();
  const changed = (names, adds) => [...names.filter((other) => other !== name), ...(adds ? [name] : [])];
  const changes = takesAll(state)
    ? { omit: changed(state.omit ?? [], !isTicked) }
    : { pick: changed(state.pick ?? tickedAmong(matching), isTicked) };
  go(changes, { replace: true });
}

export const tickAll = () => go({ pick: null, omit: [] });

export const tickNone = () => go({ pick: [], omit: null });
