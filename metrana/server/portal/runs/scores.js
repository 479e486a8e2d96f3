// Each group's final score, the best first.

import { column, rowNumbers } from "../api.js";
import { h, swatch } from "../dom.js";
import { count, listed } from "../format.js";
import { summary } from "../selectors.js";
import { go } from "../state.js";
import { toggle } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { table } from "../widgets/table.js";

const COSTS = /(^|[^a-z])(loss|losses|error|regret|cost|mse|mae|rmse|perplexity)([^a-z]|$)/i;

/** A guess from its name, which the user can overrule. */
export const isLowerBetter = ({ metric }) => COSTS.test(metric);

export function scoresPanel() {
  const first = toggle("First", { desc: "Highest", asc: "Lowest" }, (rank) => go({ rank }), { showLabel: false });
  const panel = new Panel("scores", { tools: [first] });

  panel.update = (state, series, { groups, colors }) => {
    const order = ["asc", "desc"].includes(state.rank) ? state.rank : isLowerBetter(series) ? "asc" : "desc";
    first.set(order);
    const draw = (frame) => {
      const names = frame.columns[0].values;
      const remark = (row, kind, words) => {
        const runs = Object.hasOwn(frame.attrs[kind], names[row]) && frame.attrs[kind][names[row]];
        return (
          runs &&
          h("span.remark", { title: `${count(runs.length, "run")}: ${listed(runs, 20)}` }, `${runs.length} ${words}`)
        );
      };
      const runs = (row, shown) => [
        remark(row, "short_runs", "short"),
        remark(row, "unscored_runs", "left out"),
        shown,
      ];
      const columns = [
        { label: "group", values: names, cell: (row, name) => [swatch(colors.get(names[row])), name] },
        {
          label: "final [95% interval]",
          values: column(frame, "value"),
          cell: (row) => column(frame, "text")[row] ?? "–",
        },
        { label: "runs", values: column(frame, "runs"), cell: runs },
      ];
      return { subtitle: "over each run's last tenth", content: table(columns, rowNumbers(frame)) };
    };
    const request = { groups: Object.fromEntries(groups), series: summary(series, "final"), order };
    return panel.show({ title: "Scores", depends: [...colors], call: ["compare_scores", request], draw });
  };
  return panel;
}
