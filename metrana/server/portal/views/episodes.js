// The spread of episodes along the run, and the worst and the best of them.

import { chooseColumns, pathsOf, runColumns, summaryColumn, usualColumns } from "../columns.js";
import { h, notice } from "../dom.js";
import { span } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { moveSelection } from "../navigation.js";
import { curvePanel } from "../panels/curve.js";
import { episodeRows, lineNote } from "../panels/episode-rows.js";
import { explanationPanel } from "../panels/explanation.js";
import { leadsOf } from "../panels/leads.js";
import { nonFiniteBanner } from "../panels/non-finite.js";
import { overlayButtons } from "../panels/ticks.js";
import { toolbar } from "../panels/toolbar.js";
import { choices } from "../run.js";
import { allOf, episodesIn } from "../selectors.js";
import { go } from "../state.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { pager } from "../widgets/table.js";

const PAGE = 10;

function ranking(title, direction) {
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const overlay = overlayButtons();
  const tools = [overlay, menu];
  const panel = direction === "ASC" ? new Panel("worst", { tools }) : new Panel("best", { tools });
  panel.update = async (state, run, chosen, { conditions }) => {
    const { axis, fn, selection, series } = chosen;
    const main = summaryColumn(series, fn);
    const picked = chooseColumns(
      menu,
      runColumns(
        run,
        run.metrics.filter(({ episodic }) => episodic),
      ),
      state.column ?? usualColumns(run, conditions),
      [main],
    );
    const bounds = selection ?? (state.from != null ? [state.from, state.to] : null);
    const page = state.page ?? 0;
    const request = {
      ...run.scope,
      ...(bounds && episodesIn(axis, ...bounds, run.marksEnds)),
      // Of a clicked point, it lists what the curve counts there.
      filter: allOf(chosen.filter, chosen.line, selection && chosen.hasValue),
      order_by: `${main.text} ${direction}`,
      ...picked.arguments,
      completed: run.marksEnds,
      max_episodes: PAGE,
      skip: page * PAGE,
    };
    const draw = (frame) => {
      const subtitle = `${pinnedWords(series)}by ${main.label}, ${bounds ? `in ${span(axis.noun, ...bounds)}` : "in the whole run"}`;
      const total = frame.attrs.total_count;
      const note = [mixingNote(series), lineNote(chosen)];
      const advice = "Loosen the filter, or move along the run.";
      if (!total) return { subtitle, note, content: notice("No episodes have ended here", advice) };
      const columns = picked.read(frame).map((each) => ({ ...each, sort: null, bar: false }));
      const content = [episodeRows(frame, columns), pager(page, PAGE, total)];
      return { subtitle, content, note, csv: { attributes: pathsOf(run) } };
    };
    await panel.show({ title, depends: [bounds, main.key], call: ["fetch_rl_episodes", request], draw });
    overlay.update(panel, run, chosen);
  };
  return panel;
}

export function episodesView() {
  const [tools, banner, why] = [toolbar(), nonFiniteBanner(), explanationPanel()];
  const scrub = scrubber(moveSelection, { idle: "All" });
  const panels = [curvePanel("episode", 220), ranking("Worst", "ASC"), ranking("Best", "DESC")];
  const [curve, worst, best] = panels.map(({ element }) => element);
  const unended = notice(
    "No episode is known to have ended",
    "This run has logged no result of an episode, so running ones are listed too.",
  );
  const content = h(
    "div.stack",
    {},
    curve,
    why.element,
    unended,
    h("div.panel", {}, scrub),
    h("div.split.even", {}, worst, best),
  );
  const empty = notice(
    "This run has no episodes",
    "Its series are one endless stream. See them under Environments or Steps.",
  );
  return {
    element: h("div.view", {}, tools, banner, content, empty),
    keys: scrub.keys,
    async update(state, run) {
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
      const leads = leadsOf(state, run, chosen);
      const updates = [...shown, why].map((panel) => panel.update(state, run, chosen, leads));
      await Promise.all([...updates, banner.update(run)]);
      leads.search();
    },
  };
}
