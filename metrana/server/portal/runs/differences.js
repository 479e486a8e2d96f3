// What differs between two runs: their config, their provenance and the rest.

import { rowNumbers } from "../api.js";
import { h, notice } from "../dom.js";
import { count, setting, text } from "../format.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";

// A longer text, such as the uncommitted changes, is cut. The CSV has all of it.
const LONGEST_TEXT = 400;

function shown(value, other) {
  if (value == null) return h("span.missing", {}, "unset");
  if (Array.isArray(value)) return text(value);
  // Rounded only while that keeps the two apart.
  const words = String(setting(value) === setting(other) ? value : setting(value));
  return words.length > LONGEST_TEXT ? `${words.slice(0, LONGEST_TEXT)}…` : words;
}

export function differencesPanel(tools = []) {
  const panel = new Panel("differences", { tools });
  const draw = (frame) => {
    if (!frame.length) return { content: notice("Nothing differs", "Their config and provenance are the same.") };
    const [paths, ...sides] = frame.columns;
    const columns = [
      { label: "attribute", values: paths.values, cell: (row) => paths.values[row] },
      ...sides.map(({ name, values }, side) => ({
        label: name[0],
        values: values.map((value) => (typeof value === "number" ? String(value) : value)),
        cell: (row) => shown(values[row], sides[1 - side].values[row]),
      })),
    ];
    return { subtitle: count(frame.length, "attribute"), content: table(columns, rowNumbers(frame)) };
  };
  panel.update = (run, other) => panel.show({ title: "Differences", call: ["diff_runs", { run, other }], draw });
  return panel;
}
