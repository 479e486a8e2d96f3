// Beside the step charts: each overlaid environment's attributes and results, and its history.

import { column, rowNumbers, rowsByValue, take } from "../api.js";
import { h, notice, swatch } from "../dom.js";
import { text } from "../format.js";
import { choices } from "../run.js";
import { quoted, selector } from "../selectors.js";
import { go } from "../state.js";
import { lineColor } from "../theme.js";
import { chart } from "../widgets/chart.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";

const MOST_RESULTS = 50;
const HISTORY_BUCKETS = 512;

export const amongNames = (names) => `attr(environment_id) IN [${names.map(quoted).join(", ")}]`;

export function factsPanel() {
  const panel = new Panel("facts");
  panel.update = (run, { names, episodes }) => {
    const results = run.metrics.filter(({ scale }) => scale === "EPISODE").slice(0, MOST_RESULTS);
    const loadOne = async (call, environment) => {
      const episode = episodes.get(environment);
      const at = { type: "Episode", values: [episode] };
      const [attributes, points] = await Promise.all([
        call("list_rl_env_attributes", { run: run.name, environment, episode }),
        episode != null &&
          results.length > 0 &&
          call("fetch_rl_env_points", {
            run: run.name,
            series: results.map(selector),
            environments: [environment],
            at,
          }),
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
        ...names.map((name, index) => ({
          label: h("span", {}, swatch(lineColor(index)), name),
          values: keys.map((key) => facts[index].get(key)),
          cell: (row) => text(facts[index].get(keys[row])),
        })),
      ];
      return { content: table(columns, rowNumbers(keys)), subtitle: "results and attributes", warnings: [] };
    };
    const load = (call) => Promise.all(names.map((name) => loadOne(call, name)));
    return panel.show({ title: "This episode", depends: [names, [...episodes]], load, draw });
  };
  return panel;
}

export function historyPanel() {
  const panel = new Panel("history");
  panel.update = (state, run, { names, axis, position, move }) => {
    const chosen = choices({ series: state.series, fn: state.fn, axis: axis.key }, run);
    const grid = chosen.grid(HISTORY_BUCKETS);
    const request = {
      run: run.name,
      series: chosen.summary,
      ...grid.arguments,
      filter: amongNames(names),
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
        height: 130,
        noun: chosen.axis.noun,
        width: grid.width,
        selected: onpick && position,
        onpick,
      });
      return { content, subtitle: `by ${chosen.axis.noun}, over the whole run`, warnings: [] };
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
