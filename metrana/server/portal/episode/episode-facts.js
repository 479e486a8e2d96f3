// Beside the step charts: each overlaid environment's attributes and results, and its history.

import { column, rowNumbers, rowsByValue, take } from "../api.js";
import { h, notice, swatch } from "../dom.js";
import { text, verbatim } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { choices } from "../run.js";
import { among, selector } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { zoomAt } from "../widgets/looks.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";

const MOST_RESULTS = 50;
const HISTORY_BUCKETS = 512;

export function factsPanel() {
  const panel = new Panel("facts");
  panel.update = (run, { shown }) => {
    const results = run.metrics.filter(({ scale }) => scale === "EPISODE").slice(0, MOST_RESULTS);
    const loadOne = async (call, { name: environment, episode }) => {
      const at = { type: "Episode", values: [episode] };
      const [attributes, points] = await Promise.all([
        call("list_rl_env_attributes", { run: run.name, environment, episode }),
        episode != null &&
          results.length > 0 &&
          call("fetch_rl_env_points", { ...run.scope, series: results.map(selector), environments: [environment], at }),
      ]);
      const result = (row) => [
        column(points, "series")[row].replace("{evaluation=true}", ""),
        column(points, "value")[row] ?? NaN,
      ];
      const entries = [["episode", episode], ...(points ? rowNumbers(points).map(result) : [])];
      // An attribute may share its name with a result.
      return new Map([
        ...entries.map(([key, value]) => [`r${key}`, value]),
        ...attributes.value.map(([path, value]) => [`a${path}`, value]),
      ]);
    };
    const draw = (facts) => {
      const keys = [...new Set(facts.flatMap((each) => [...each.keys()]))].sort(
        (a, b) => (a[0] === "a") - (b[0] === "a"),
      );
      const columns = [
        { label: "", values: keys.map((key) => key.slice(1)) },
        ...shown.map(({ label }, index) => ({
          label: h("span", {}, swatch(lineColor(index)), label),
          values: keys.map((key) => facts[index].get(key)),
          cell: (row) => (keys[row][0] === "a" ? verbatim : text)(facts[index].get(keys[row])),
        })),
      ];
      return { content: table(columns, rowNumbers(keys)), subtitle: "results and attributes", warnings: [] };
    };
    const load = (call) => Promise.all(shown.map((one) => loadOne(call, one)));
    return panel.show({ title: "This episode", depends: shown, load, draw });
  };
  return panel;
}

export function historyPanel() {
  const panel = new Panel("history");
  panel.update = (state, run, { shown, axis, position, move }) => {
    const names = shown.map(({ name }) => name);
    const chosen = choices({ series: state.series, fn: state.fn, axis: axis.key }, run);
    const grid = chosen.grid(HISTORY_BUCKETS);
    const request = {
      ...run.scope,
      series: chosen.summary,
      ...grid.arguments,
      filter: among("environment_id", names),
      group_by: "environment_id",
    };
    const draw = (frame) => {
      if (!frame.length)
        return { content: notice("Nothing yet", `These environments have no ${chosen.series.metric}.`), warnings: [] };
      const lines = [...rowsByValue(frame.columns[0].values)].map(([label, rows]) => ({
        label,
        color: lineColor(names.indexOf(label)),
        x: take(column(frame, chosen.axis.key), rows),
        y: take(column(frame, "avg"), rows),
      }));
      const onpick = chosen.axis === axis ? (x) => go(move(x)) : undefined;
      const content = chart(lines, {
        title: `${chosen.title} of the environment`,
        zoom: zoomAt([run.uid, "history", axis.key]),
        height: 130,
        noun: chosen.axis.noun,
        width: grid.width,
        selected: onpick && [position, position],
        onpick,
      });
      return {
        content,
        subtitle: `${pinnedWords(chosen.series)}by ${chosen.axis.noun}, over the whole run`,
        note: mixingNote(chosen.series),
        warnings: [],
      };
    };
    return panel.show({
      title: chosen.title,
      depends: [names, position],
      load: (call) => call("aggregate_rl_env_series", request),
      draw,
    });
  };
  return panel;
}
