// The spread of episodes along the run, and the worst and the best of them.

import { column, rowNumbers } from "../api.js";
import { chooseColumns, runColumns, summaryColumn, usualColumns } from "../columns.js";
import { h, notice } from "../dom.js";
import { integer, span } from "../format.js";
import { openEpisode } from "../navigation.js";
import { curvePanel } from "../panels/curve.js";
import { moveSelection } from "../panels/environment-table.js";
import { toolbar } from "../panels/toolbar.js";
import { choices } from "../run.js";
import { range } from "../selectors.js";
import { go } from "../state.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { pager, table } from "../widgets/table.js";

const PAGE = 10;

function ranking(name, title, direction) {
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const panel = new Panel(name, { tools: [menu] });
  panel.update = (state, run, { axis, filter, fn, selection, series }) => {
    const main = summaryColumn(series, fn);
    const picked = chooseColumns(menu, runColumns(run), state.column ?? usualColumns(run), [main]);
    const bounds = selection ?? (state.from != null ? [state.from, state.to] : null);
    const page = state.page ?? 0;
    const request = {
      run: run.name,
      x_range: bounds ? range(axis, ...bounds) : undefined,
      filter,
      order_by: `${main.text} ${direction}`,
      ...picked.arguments,
      completed: run.marksEnds,
      max_episodes: PAGE,
      skip: page * PAGE,
    };
    const draw = (frame) => {
      const subtitle = `by ${main.label}, ${bounds ? `in ${span(axis.noun, ...bounds)}` : "in the whole run"}`;
      const total = frame.attrs.total_count;
      if (!total)
        return {
          subtitle,
          content: notice("No episodes have ended here", "Loosen the filter, or move along the run."),
        };
      const [names, episodes, firsts, lasts] = frame.columns.map(({ values }) => values);
      const steps = (row) =>
        lasts[row] > firsts[row] ? `${integer(firsts[row])}–${integer(lasts[row])}` : integer(firsts[row]);
      const columns = [
        { label: "environment", values: names },
        { label: "episode", values: episodes },
        ...picked.read(frame).map((each) => ({ ...each, sort: null, bar: false })),
        { label: "RL steps", values: column(frame, "first_rl_step"), cell: steps },
      ];
      const open = (row) => openEpisode(names[row], episodes[row]);
      return { subtitle, content: [table(columns, rowNumbers(frame), { open }), pager(page, PAGE, total)] };
    };
    return panel.show({ title, depends: [bounds, main.key], load: (call) => call("fetch_rl_episodes", request), draw });
  };
  return panel;
}

export function episodesView() {
  const tools = toolbar();
  const scrub = scrubber(moveSelection, { idle: "All" });
  const panels = [curvePanel("episode", 220), ranking("worst", "Worst", "ASC"), ranking("best", "Best", "DESC")];
  const [curve, worst, best] = panels.map(({ element }) => element);
  const unended = notice(
    "No episode is known to have ended",
    "Running ones are listed too. log_rl_episode marks an end.",
  );
  const content = h("div.stack", {}, curve, unended, h("div.panel", {}, scrub), h("div.split.even", {}, worst, best));
  const empty = notice(
    "This run has no episodes",
    "Its series were logged with episode=None. See them under Environments or Steps.",
  );
  return {
    element: h("div.view", {}, tools, content, empty),
    keys: scrub.keys,
    update(state, run) {
      const metrics = run.metrics.filter(({ episodic }) => episodic);
      tools.hidden = content.hidden = !metrics.length;
      empty.hidden = metrics.length > 0;
      if (!metrics.length) return;
      const chosen = choices(state, run, metrics);
      const [first, last] = chosen.selection ?? [0, 0];
      tools.update(state, run, chosen, metrics);
      scrub.set({ axis: chosen.axis, position: state.at, latest: chosen.latest, width: last - first + 1 });
      curve.hidden = !run.marksEnds;
      unended.hidden = run.marksEnds;
      const shown = panels.filter(({ element }) => !element.hidden);
      return Promise.all(shown.map((panel) => panel.update(state, run, chosen)));
    },
  };
}
