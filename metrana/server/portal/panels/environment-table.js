// The environments at one place on the timeline. The database filters, sorts and pages.

import { call, column, rowNumbers } from "../api.js";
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
import { allOf, episodesIn } from "../selectors.js";
import { go } from "../state.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { scrubber } from "../widgets/scrubber.js";
import { pager, table } from "../widgets/table.js";
import { episodeRows, lineNote } from "./episode-rows.js";
import { episodeTick, overlayButtons } from "./ticks.js";

const PAGE = 50;
const ID = attributeColumn("environment_id", "environment");
const LATEST = ["latest_episode", "latest_rl_step"].map((path) => ({ ...attributeColumn(path), isFixed: true }));

export function environmentTable() {
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const [scrub, overlay] = [scrubber(moveSelection), overlayButtons()];
  const panel = new Panel("environments", { tools: [overlay, menu], above: [scrub] });
  panel.keys = scrub.keys;

  panel.update = async (state, run, chosen, { conditions }) => {
    const { axis, at, latest, series } = chosen;
    const isRange = at.type === axis.range;
    const main = summaryColumn(series, chosen.fn);
    const keys = state.column ?? usualColumns(run, conditions);
    const picked = chooseColumns(menu, [...LATEST, ...runColumns(run)], keys, [main]);
    const order = ordering(state, [ID, ...picked.columns], main);
    const wantsBest = order.key === main.key && order.descending;
    const page = state.page ?? 0;
    // The latest episode is usually still running, so an anchor shows the last completed one, if any has ended.
    const completed = (!isRange && run.marksEnds) || undefined;
    const request = {
      ...run.scope,
      at,
      // Of a clicked point, it lists what the curve counts there.
      filter: allOf(chosen.filter, chosen.line, state.until != null && chosen.hasValue),
      order_by: order.text,
      ...picked.arguments,
      max_environments: PAGE,
      skip: page * PAGE,
      completed,
    };
    scrub.set({ axis, position: state.at, latest, width: at.values.at(-1) - at.values[0] + 1 });

    const areResults = series.scale === "EPISODE";
    let varying = [];
    const wanted = async () => {
      varying = (await call("fetch_rl_envs", request)).attrs.varying_attributes ?? [];
      if (!varying.length || !series.episodic) return ["fetch_rl_envs", request];
      const { x_range: place, ended_in } = episodesIn(axis, ...at.values, areResults);
      return ["fetch_rl_envs", { ...request, per_episode: true, completed: areResults, at: place, ended_in }];
    };
    const draw = (frame) => {
      const isByEpisode = frame.request.arguments.per_episode;
      const where = span(axis.noun, at.values[0], Math.min(at.values.at(-1), latest));
      const episodesThere = areResults ? "episodes that ended in" : "episodes under way in";
      const what = completed ? "last completed episodes," : isByEpisode ? episodesThere : "in";
      const total = frame.attrs.total_count;
      const apart = isByEpisode && `One row an episode, since ${listed(varying)} changed here.`;
      const shown = {
        subtitle: `${pinnedWords(series)}${what} ${where}`,
        note: [apart, mixingNote(series), lineNote(chosen)],
        // A row that pools episodes could put an attribute beside other episodes' numbers.
        csv: completed || isByEpisode ? { attributes: pathsOf(run) } : {},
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
    await panel.show({ title: "Environments", depends: [state.column, order, at, page], call: wanted, draw });
    overlay.update(panel, run, chosen, wantsBest);
  };
  return panel;
}
