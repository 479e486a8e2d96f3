// A table with one row an episode, where each stands beside its own attributes.

import { column, rowNumbers } from "../api.js";
import { button, h } from "../dom.js";
import { integer } from "../format.js";
import { openEpisode } from "../navigation.js";
import { go } from "../state.js";
import { table } from "../widgets/table.js";
import { episodeTick } from "./ticks.js";

/** `chosen` are the columns between the episode's number and its RL steps. */
export function episodeRows(frame, chosen, { order, sort } = {}) {
  const [names, episodes, firsts, lasts] = ["environment_id", "episode", "first_rl_step", "last_rl_step"].map((name) =>
    column(frame, name),
  );
  const steps = (row) =>
    lasts[row] > firsts[row] ? `${integer(firsts[row])}–${integer(lasts[row])}` : integer(firsts[row]);
  const ticked = (row, name) => [
    episodeTick(names[row], episodes[row], `${names[row]}, episode ${episodes[row]}`),
    name,
  ];
  const columns = [
    { label: "environment", sort, values: names, cell: ticked },
    { label: "episode", values: episodes },
    ...chosen,
    { label: "RL steps", values: firsts, cell: steps },
  ];
  const keys = names.map((name, row) => `${episodes[row]}:${name}`);
  return table(columns, rowNumbers(frame), { order, keys, open: (row) => openEpisode(names[row], episodes[row]) });
}

/** Says that a list holds only one group's rows, if it does. */
export const lineNote = ({ line }) =>
  line && ["Only the line where ", h("code", {}, line), " ", button("Show all", () => go({ line: null }))];
