// The environments at one place on the timeline. The database filters, sorts and pages.

import { column, rowNumbers } from "../api.js";
import {
  attributeColumn,
  chooseColumns,
  ordering,
  pathsOf,
  runColumns,
  summaryColumn,
  usualColumns,
} from "../columns.js";
import { notice } from "../dom.js";
import { listed, span } from "../format.js";
import { mixingNote, pinnedWords } from "../labels.js";
import { moveSelection, openEpisode, openExtreme, openRlStep } from "../navigation.js";
import { go } from "../state.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { pager, table } from "../widgets/table.js";
import { episodeRows } from "./episode-rows.js";
import { episodeTick, overlayButtons } from "./ticks.js";

const PAGE = 50;
const ID = attributeColumn("environment_id", "environment");
const LATEST = ["latest_episode", "latest_rl_step"].map((path) => ({ ...attributeColumn(path), isFixed: true }));

export function environmentTable() {
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const [scrub, overlay] = [scrubber(moveSelection), overlayButtons()];
  const panel = new Panel("environments", { tools: [overlay, menu], above: [scrub] });
  panel.keys = scrub.keys;

  panel.update = async (state, run, chosen) => {
    const { axis, at, filter, latest, series } = chosen;
    const isRange = at.type === axis.range;
    const main = summaryColumn(series, chosen.fn);
    const picked = chooseColumns(menu, [...LATEST, ...runColumns(run)], state.column ?? usualColumns(run), [main]);
    const order = ordering(state, [ID, ...picked.columns], main);
    const wantsBest = order.key === main.key && order.descending;
    const page = state.page ?? 0;
    // The latest episode is usually still running, so an anchor shows the last completed one, if any has ended.
    const completed = (!isRange && run.marksEnds) || undefined;
    const request = {
      ...run.scope,
      at,
      filter,
      order_by: order.text,
      ...picked.arguments,
      max_environments: PAGE,
      completed,
    };
    scrub.set({ axis, position: state.at, latest, width: at.values.at(-1) - at.values[0] + 1 });

    const load = async (call) => {
      // The first page has a say too, so that the kind of row does not change while paging on.
      const pages = await Promise.all(
        [0, page].map((number) => call("fetch_rl_envs", { ...request, skip: number * PAGE })),
      );
      const varying = [...new Set(pages.flatMap(({ attrs }) => attrs.varying_attributes ?? []))];
      if (!varying.length || !series.episodic) return { frame: pages[1], varying };
      const apart = { ...request, per_episode: true, completed: series.scale === "EPISODE", skip: page * PAGE };
      return { frame: await call("fetch_rl_envs", apart), varying, isByEpisode: true };
    };
    const draw = ({ frame, varying, isByEpisode }) => {
      const where = span(axis.noun, at.values[0], Math.min(at.values.at(-1), latest));
      const what = completed ? "last completed episodes," : isByEpisode ? "episodes under way in" : "in";
      const total = frame.attrs.total_count;
      const shown = {
        subtitle: `${pinnedWords(series)}${what} ${where}`,
        source: frame,
        exported: { attributes: pathsOf(run) },
        note: [isByEpisode && `One row an episode, since ${listed(varying)} changed here.`, mixingNote(series)],
      };
      if (!total)
        return { ...shown, content: notice("No environments here", "Loosen the filter, or move along the run.") };
      const footer = pager(page, PAGE, total);
      const chosenColumns = picked.read(frame).filter(({ values }) => values);
      if (isByEpisode)
        return { ...shown, content: [episodeRows(frame, chosenColumns, { order, sort: ID.key }), footer] };

      const [names, episodes] = [column(frame, "environment_id"), column(frame, "current_episode")];
      const open = (row) => {
        if (isRange) openExtreme(run, chosen, names[row], at.values, wantsBest);
        else if (episodes[row] != null || axis.key === "episode")
          openEpisode(names[row], episodes[row] ?? at.values[0]);
        else openRlStep(names[row], at.values[0]);
      };
      const place = (row) => (isRange ? at.values : (episodes[row] ?? [at.values[0], at.values[0]]));
      const changing = new Set(varying.map((path) => attributeColumn(path).key));
      const columns = [
        {
          label: ID.label,
          sort: ID.key,
          values: names,
          cell: (row, name) => [episodeTick(names[row], place(row)), name],
        },
        ...chosenColumns.filter(({ sort }) => !changing.has(sort)),
        ...(isRange ? [] : [{ label: "episode", values: episodes }]),
      ];
      return { ...shown, content: [table(columns, rowNumbers(frame), { order, open }), footer] };
    };
    await panel.show({ title: "Environments", depends: [state.column, order, at, page], load, draw });
    overlay.update(panel, run, chosen, wantsBest);
  };
  return panel;
}
