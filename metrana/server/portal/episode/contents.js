// Which traces, texts and videos an episode has, and which of them the search and the labels leave.

import { ask } from "../api.js";
import { withoutIndex } from "../selectors.js";

/** Those that the search finds, with the one that a link came for first. `lead` may have an index and labels. */
export function sought(items, nameOf, { search = "", lead = "" }) {
  const wanted = [lead, withoutIndex(lead)];
  const bare = (name) => name.split("{")[0];
  // Its namesakes of other agents come next.
  const isLead = (name) => wanted.some((each) => each === name || each.startsWith(`${name}{`));
  const leads = (item) => isLead(nameOf(item)) + wanted.map(bare).includes(bare(nameOf(item)));
  const found = items.filter((item) => nameOf(item).toLowerCase().includes(search.toLowerCase()));
  return found.sort((a, b) => leads(b) - leads(a));
}

/** Whether a name such as `reward{agent=red}` has the picked labels. One that lacks a label is shared by all. */
export function hasLabels(name, picked) {
  const pairs = name.slice(name.indexOf("{") + 1, -1).split(",");
  return picked.every(
    ([key, value]) => pairs.includes(`${key}=${value}`) || !pairs.some((pair) => pair.startsWith(`${key}=`)),
  );
}

/** It only says which panels there are. Each then makes its own call. */
export async function loadContents(run, place) {
  const nothing = { series: [], traces: [], texts: [], videos: [] };
  if (!place) return nothing;
  try {
    const { value } = await ask("v1/rl-episode:get", place);
    const [traces, texts, videos] = [value.traces, value.texts, value.videos].map((items) =>
      items.filter(({ name }) => hasLabels(name, run.picked)),
    );
    const { series, missingTraces } = value;
    return { series, traces, texts, videos, missingTraces, hasTraces: value.traces.length > 0 };
  } catch (error) {
    return { ...nothing, error };
  }
}
