// The raw points of one environment in one episode or RL step.

import { column, rowNumbers } from "../api.js";
import { notice } from "../dom.js";
import { anchor } from "../selectors.js";
import { go } from "../state.js";
import { Panel } from "../widgets/panel.js";
import { pager, table } from "../widgets/table.js";
import { withoutEvaluation } from "./step-charts.js";

const PAGE = 100;
const LEAD_IN = 3;

/** One row for each (episode, step), with a value for each series. */
function pivot(frame) {
  const [keys, episodes, steps, rlSteps, values] = ["series", "episode", "env_step", "rl_step", "value"].map((name) =>
    column(frame, name),
  );
  const rows = new Map();
  for (const row of rowNumbers(frame)) {
    const place = `${episodes[row]} ${steps[row]}`;
    if (!rows.has(place))
      rows.set(place, { episode: episodes[row], step: steps[row], rlStep: rlSteps[row], values: new Map() });
    // A stored point always has a value, so a missing one is NaN.
    rows.get(place).values.set(keys[row], values[row] ?? NaN);
  }
  return [[...new Set(keys)], [...rows.values()].sort((a, b) => a.episode - b.episode || a.step - b.step)];
}

export function stepTable() {
  const panel = new Panel("points");
  let paging = {};

  panel.update = async (state, run, slice) => {
    const { axis, own, position, selectors, byEpisode } = slice;
    const at = anchor(axis, byEpisode ? (own.episode ?? position) : position);
    const place = JSON.stringify([own, at, state.step, state.within, state.of]);
    const draw = (frame) => {
      if (!frame.length)
        return { content: notice("No steps here", "Move along the run, or pick another environment."), warnings: [] };
      const [keys, rows] = pivot(frame);
      // A click on a bucket gives its first position, at which a sparse series may have no point.
      const isMeant = ({ episode, step, values }) =>
        (byEpisode || episode === (state.within ?? null)) &&
        step >= state.step &&
        (!keys.includes(state.of) || values.has(state.of));
      const marked = rows.findIndex(isMeant);
      const page = paging.place === place ? paging.page : Math.floor(Math.max(0, marked) / PAGE);
      const turn = (to) => {
        paging = { place, page: to };
        panel.update(state, run, slice);
      };
      const field = (label, name) => ({ label, values: rows.map((row) => row[name]) });
      const values = (key) => rows.map((row) => row.values.get(key));
      const series = keys.map((key) => ({ label: withoutEvaluation(key), values: values(key) }));
      series.sort((a, b) => b.label.startsWith("reward") - a.label.startsWith("reward"));
      const columns = [
        field("step", "step"),
        ...series,
        byEpisode ? field("RL step", "rlStep") : field("episode", "episode"),
      ];
      const shown = rowNumbers(rows).slice(page * PAGE, (page + 1) * PAGE);
      const open = (row) =>
        go({ step: rows[row].step, within: byEpisode ? null : rows[row].episode, of: null }, { replace: true });
      const content = [
        table(columns, shown, { marked, open, keys: rows.map(({ episode, step }) => `${episode} ${step}`) }),
        pager(page, PAGE, rows.length, turn),
      ];
      return { content, subtitle: `of ${own.label}`, warnings: [] };
    };
    const request = { ...run.scope, series: selectors, environments: [own.name], at };
    await panel.show({
      title: "Steps",
      depends: [place, paging],
      call: ["fetch_rl_env_points", request],
      draw,
    });
    if (panel.revealed !== place) reveal(panel.element.querySelector("tr[aria-current]"));
    panel.revealed = place;
  };
  return panel;
}

function reveal(row) {
  const scroller = row?.closest(".scroller");
  const isInSight =
    row &&
    row.offsetTop > scroller.scrollTop &&
    row.offsetTop + row.offsetHeight < scroller.scrollTop + scroller.clientHeight;
  if (row && !isInSight) scroller.scrollTop = row.offsetTop - (LEAD_IN + 1) * row.offsetHeight;
}
