// The environments at one place on the timeline. The database filters, sorts and pages.

import { column, rowNumbers } from "../api.js";
import { attributeColumn, chooseColumns, ordering, runColumns, summaryColumn, usualColumns } from "../columns.js";
import { h, notice } from "../dom.js";
import { span } from "../format.js";
import { openEpisode, openExtreme, openRlStep } from "../navigation.js";
import { current, go } from "../state.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { pager, table } from "../widgets/table.js";

const PAGE = 50;
const ID = attributeColumn("environment_id", "environment");
const LATEST = ["latest_episode", "latest_rl_step"].map((path) => ({ ...attributeColumn(path), isFixed: true }));

/** Moves the selection, and keeps its width. */
export function moveSelection(position, width = current().until - current().at + 1) {
  go({ at: position, until: position != null && width ? position + width - 1 : null, page: null }, { replace: true });
}

function tickBox(name) {
  const flip = ({ target }) => {
    const others = (current().env ?? []).filter((other) => other !== name);
    go({ env: target.checked ? [...others, name] : others }, { replace: true });
  };
  const checked = current().env?.includes(name);
  return [h("input", { type: "checkbox", checked, onchange: flip, "aria-label": `Overlay ${name}` }), name];
}

export function environmentTable() {
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const scrub = scrubber(moveSelection);
  const panel = new Panel("environments", { tools: [menu], above: [scrub] });
  panel.keys = scrub.keys;

  panel.update = (state, run, chosen) => {
    const { axis, at, filter, latest, series } = chosen;
    const isRange = at.type === axis.range;
    const main = summaryColumn(series, chosen.fn);
    const picked = chooseColumns(menu, [...LATEST, ...runColumns(run)], state.column ?? usualColumns(run), [main]);
    const order = ordering(state, [ID, ...picked.columns], main);
    const page = state.page ?? 0;
    scrub.set({ axis, position: state.at, latest, width: at.values.at(-1) - at.values[0] + 1 });

    const request = {
      run: run.name,
      at,
      filter,
      order_by: order.text,
      ...picked.arguments,
      max_environments: PAGE,
      skip: page * PAGE,
    };
    const load = async (call) => {
      // The latest episode is usually still running, so an anchor shows the last completed one, if any has ended.
      const completed = !isRange && run.marksEnds;
      return [await call("fetch_rl_envs", completed ? { ...request, completed } : request), completed];
    };
    const draw = ([frame, completed]) => {
      const where = span(axis.noun, at.values[0], Math.min(at.values.at(-1), latest));
      const subtitle = completed ? `last completed episodes, ${where}` : `in ${where}`;
      const total = frame.attrs.total_count;
      if (!total)
        return { subtitle, content: notice("No environments here", "Loosen the filter, or move along the run.") };
      const [names, episodes] = [column(frame, "environment_id"), column(frame, "current_episode")];
      const open = (row) => {
        if (isRange) openExtreme(run, chosen, names[row], at.values, order.key === main.key && order.descending);
        else if (episodes[row] != null || axis.key === "episode")
          openEpisode(names[row], episodes[row] ?? at.values[0]);
        else openRlStep(names[row], at.values[0]);
      };
      const columns = [
        { label: ID.label, sort: ID.key, values: names, cell: (row) => tickBox(names[row]) },
        ...picked.read(frame),
        { label: isRange ? "to episode" : "episode", values: episodes },
      ];
      const place = axis.key === "episode" ? { by: null, episode: state.at } : { by: "rl_step", rlstep: state.at };
      const onclick = () => go({ view: "steps", ...place, step: null });
      const overlay = state.env?.length > 1 && h("button.accented", { onclick }, `Overlay ${state.env.length}`);
      const footer = pager(page, PAGE, total, undefined, overlay);
      return {
        subtitle,
        content: [table(columns, rowNumbers(frame), { order, open }), footer],
        warnings: relevant(frame),
      };
    };
    return panel.show({ title: "Environments", depends: [state.env, state.column, order, at], load, draw });
  };
  return panel;
}

// Advice about Python arguments is no use here.
const relevant = (frame) => frame.attrs.warnings.filter((message) => !message.includes("completed=True"));
