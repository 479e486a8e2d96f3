// The view lives in the URL's fragment and nowhere else, so a link, a reload and the back button all restore it.

const LISTS = new Set(["env", "pin", "tick", "pick", "omit", "column", "label", "opened", "closed", "zoom"]);
const INTEGERS = new Set([
  "from",
  "to",
  "at",
  "until",
  "whyfrom",
  "whyto",
  "page",
  "episode",
  "rlstep",
  "within",
  "step",
  "own",
]);
// Browsers ignore a page that rewrites its address a hundred times in ten seconds, as scrubbing would.
const PROMPT_WRITES = 50;
const WINDOW_MILLIS = 10_000;
const DELAY_MILLIS = 250;
const KEY_LENGTH = 12; // as in run_listing.py
const listeners = [];
let recentWrites = 0;
let unwritten = null;

export function current() {
  const parameters = new URLSearchParams((unwritten ?? location.hash).slice(1));
  const state = {};
  for (const [key, value] of parameters) {
    if (LISTS.has(key)) state[key] = [...new Set(parameters.getAll(key))].filter(Boolean);
    else if (!INTEGERS.has(key)) state[key] = value;
    else if (/^\d{1,16}$/.test(value)) state[key] = Number(value);
  }
  return withoutStaleUid(state);
}

/** Four hex digits that depend on a name. */
const checksum = (name) =>
  [...name]
    .reduce((sum, letter) => (sum * 131 + letter.codePointAt(0)) % 65_521, 0)
    .toString(16)
    .padStart(4, "0");

/** `uid` is the start of the run's uid and a checksum of `run`. So it lapses when a link or a user names another run. */
function withoutStaleUid({ uid, ...state }) {
  return typeof state.run === "string" && uid?.slice(KEY_LENGTH) === checksum(state.run) ? { ...state, uid } : state;
}

/** The start of a uid, by which the address knows a run through any rename. */
export const keyOf = (uid) => uid?.slice(0, KEY_LENGTH);

export const naming = ({ name, uid }) => ({ run: name, uid: keyOf(uid) + checksum(name) });

/** The address of `base` with `changes` applied; null removes a key. */
export function link(changes, base = current()) {
  const parameters = new URLSearchParams();
  for (const [key, value] of Object.entries(withoutStaleUid({ ...base, ...changes }))) {
    if (value == null || value === "") continue;
    // An empty list is written out, since an absent one means the default.
    const items = Array.isArray(value) ? (value.length ? value : [""]) : [value];
    for (const item of items) parameters.append(key, item);
  }
  return `#${parameters}`;
}

/** A link that keeps only the project. */
export function freshLink(changes) {
  const { workspace, project } = current();
  return link(changes, { workspace, project });
}

export function go(changes, { replace = false } = {}) {
  const address = link(changes);
  if (replace && recentWrites >= PROMPT_WRITES) {
    if (!unwritten) setTimeout(() => unwritten && write("replaceState", unwritten), DELAY_MILLIS);
    unwritten = address;
  } else write(replace ? "replaceState" : "pushState", address);
  refresh();
}

/** Says the same thing in better words, such as a run's new name. Nothing is drawn again. */
export function reword(changes) {
  if (link(changes) !== link({})) write("replaceState", link(changes));
}

export function refresh() {
  for (const listener of listeners) listener();
}

function write(method, address) {
  history[method](null, "", address);
  unwritten = null;
  recentWrites++;
  setTimeout(() => recentWrites--, WINDOW_MILLIS);
}

export const onChange = (listener) => listeners.push(listener);

addEventListener("hashchange", () => {
  unwritten = null;
  refresh();
});
