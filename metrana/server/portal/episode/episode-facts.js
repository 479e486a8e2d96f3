// Beside the step charts: each overlaid environment's attributes and results, and its history.

import { column, float, rowNumbers, rowsByValue, take } from "../api.js";
import { h, notice, swatch } from "../dom.js";
import { text, verbatim } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { withGaps } from "../panels/grouping.js";
import { timelineOf } from "../panels/leads.js";
import { choices } from "../run.js";
import { AXES, among } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { zoomAt } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";
import { hasLabels } from "./contents.js";
import { episodesArgument } from "./locating.js";

const HISTORY_BUCKETS = 512;

/**
 * These rows of a long frame of episodes, with a column for each overlaid one. `describe(row)` gives {name, kind,
 * isVerbatim}, of which the first two say which row of the table it goes in. `first` are rows to put above them.
 */
export function overlayTable(frame, rows, shown, describe, first = []) {
  const [names, episodes, values] = ["environment_id", "episode", "value"].map((name) => column(frame, name));
  const isNumeric = frame.columns.at(-1).kind === "f";
  const entries = new Map(first.map((entry) => [entry, entry]));
  for (const row of rows) {
    const entry = { ...describe(row), values: [] };
    const key = `${entry.kind} ${entry.name}`;
    const index = shown.findIndex(({ name, episode = null }) => name === names[row] && episode === episodes[row]);
    // Every row has a value, so a missing one is NaN.
    const value = (isNumeric || !entry.isVerbatim ? float(values[row]) : values[row]) ?? NaN;
    (entries.get(key) ?? entries.set(key, entry).get(key)).values[index] = value;
  }
  const listed = [...entries.values()];
  const columns = shown.map(({ name, episode, label }, index) => ({
    // Its episode, if the label has one, goes on a second line.
    label: h(
      "span.overlaid",
      {},
      swatch(lineColor(index)),
      name,
      label !== name && h("small", {}, ` episode ${episode}`),
    ),
    values: listed.map((entry) => entry.values[index]),
    cell: (row) => (listed[row].isVerbatim ? verbatim : text)(listed[row].values[index]),
  }));
  const inFull = (row) => h("span.in-full", {}, listed[row].name);
  return table([{ label: "", values: listed.map(({ name }) => name), cell: inFull }, ...columns], rowNumbers(listed));
}

export function factsPanel() {
  const panel = new Panel("facts");
  panel.update = (run, { shown }) => {
    const draw = (frame) => {
      const [names, kinds] = [column(frame, "name"), column(frame, "kind")];
      const isResult = (row) => kinds[row] === "result";
      // The terms may be dozens, which would push the attributes out of sight.
      const rank = (row) =>
        !isResult(row) ? 2 : names[row].startsWith("terms/") ? 3 : Number(!/^episode_reward($|\{)/.test(names[row]));
      const rows = rowNumbers(frame).filter((row) => !isResult(row) || hasLabels(names[row], run.picked));
      const describe = (row) => ({ name: names[row], kind: kinds[row], isVerbatim: !isResult(row) });
      const numbers = { name: "episode", values: shown.map(({ episode }) => episode) };
      rows.sort((a, b) => rank(a) - rank(b));
      const [environments, episodes] = [column(frame, "environment_id"), column(frame, "episode")];
      const hasEnded = ({ name, episode }) =>
        kinds.some((_, row) => isResult(row) && environments[row] === name && episodes[row] === episode);
      const open = run.marksEnds ? shown.filter((each) => each.episode != null && !hasEnded(each)) : [];
      return {
        content: overlayTable(frame, rows, shown, describe, [numbers]),
        subtitle: "results and attributes",
        note: open.map(({ name, episode }) => `Episode ${episode} of ${name} has not ended, so it has no results.`),
      };
    };
    // An environment that has no episodes still has attributes.
    const listed = Object.entries(episodesArgument(shown)).map(([name, all]) => [name, all.length ? all : null]);
    const call = ["describe_episodes", { ...run.scope, episodes: Object.fromEntries(listed) }];
    return panel.show({ title: "This episode", call, depends: [shown, run.picked], draw });
  };
  return panel;
}

export function historyPanel() {
  const panel = new Panel("history");
  panel.update = (state, run, { shown, axis, position, move }) => {
    const names = shown.map(({ name }) => name);
    const zoom = zoomAt(["history", axis.key]);
    const [from, to] = zoom.range ?? [];
    const chosen = choices({ series: state.series, fn: state.fn, axis: axis.key, from, to }, run);
    const grid = chosen.grid(HISTORY_BUCKETS);
    const request = {
      ...run.scope,
      series: chosen.summary,
      ...grid.arguments,
      filter: among("environment_id", names),
      group_by: "environment_id",
    };
    const timeline = chosen.axis === AXES.rl_step ? timelineOf(run) : [];
    const draw = (frame) => {
      if (!frame.length && !zoom.range)
        return { content: notice("Nothing yet", `These environments have no ${chosen.series.metric}.`), warnings: [] };
      const lines = [...rowsByValue(frame.columns[0].values)].map(([label, rows]) => ({
        label,
        color: lineColor(names.indexOf(label)),
        x: take(column(frame, chosen.axis.key), rows),
        y: take(column(frame, "avg"), rows),
      }));
      const onpick = chosen.axis === axis ? (x) => go(move(x)) : undefined;
      const content = chart(
        lines.map((line) => withGaps(line, frame)),
        {
          timeline,
          title: `${chosen.title} of the environment`,
          zoom,
          height: 130,
          noun: chosen.axis.noun,
          width: grid.width,
          selected: onpick && [position, position],
          onpick,
        },
      );
      return {
        content,
        subtitle: `${pinnedWords(chosen.series)}by ${chosen.axis.noun}, ${zoom.range ? "zoomed in" : "over the whole run"}`,
        note: mixingNote(chosen.series),
        warnings: [],
      };
    };
    return panel.show({
      title: chosen.title,
      depends: [names, position, timeline],
      call: ["aggregate_rl_env_series", request],
      draw,
    });
  };
  return panel;
}
