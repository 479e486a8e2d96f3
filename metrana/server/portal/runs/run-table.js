// The table of runs. The database filters, sorts and pages.

import { column, rowNumbers } from "../api.js";
import { attributeColumn, chooseColumns, offeredColumns, ordering } from "../columns.js";
import { button, h, notice, swatch } from "../dom.js";
import { count, integer, moment } from "../format.js";
import { mixingNote } from "../labels.js";
import { equals } from "../selectors.js";
import { current, freshLink, go } from "../state.js";
import { lineColor } from "../theme.js";
import { checklist } from "../widgets/controls.js";
import { Panel } from "../widgets/panel.js";
import { pager, showTicks, statusPill, table, tickBox } from "../widgets/table.js";
import { MOST_LINES } from "./comparison.js";
import { tick, tickAll, tickNone, tickedAmong } from "./ticked.js";

const PAGE = 25;
const MOST_DIFFERENCES = 4;
const FIELDS = Object.fromEntries(
  ["name", "status", "experiment", "created_at"].map((name) => [name, attributeColumn(`sys/${name}`)]),
);
const FUNCTIONS = { EPISODE: ["final", "best"], ML_STEP: ["last", "min", "max", "avg", "final", "best"] };

export function runTable() {
  const menu = checklist("Columns", (keys) => go({ column: keys }));
  const siblings = button("Siblings", () => go({ siblings: current().siblings ? null : 1, page: null }), {
    title: "Also list the runs that hold rewound or displaced data",
  });
  const panel = new Panel("runs", {
    tools: [button("Tick all", tickAll), button("Tick none", tickNone), siblings, menu],
  });
  let latest = { matching: [] };

  /** Ticks and colours change in place, since a redraw would swallow the next click. */
  panel.showTicked = (surveyed = latest) => {
    latest = surveyed;
    const { matching, groups } = latest;
    const ticked = tickedAmong(matching);
    const lines = groups ? [...groups.values()] : ticked.slice(0, MOST_LINES).map((name) => [name]);
    showTicks(panel.element, (name) => ticked.includes(name));
    for (const each of panel.element.querySelectorAll(".swatch")) {
      const index = lines.findIndex((runs) => runs.includes(each.run));
      each.style.background = index < 0 ? "transparent" : lineColor(index);
    }
    panel.describe(`${integer(ticked.length)} of ${count(matching.length, "run")} ticked`);
  };

  panel.update = async (state, surveyed) => {
    const { attributes, listed, listing, scored } = surveyed;
    const paths = attributes.map(({ path }) => path);
    const differing = attributes
      .filter(({ path, values }) => values > 1 && path.startsWith("config/"))
      .sort((a, b) => a.values - b.values);
    const usual = [
      ...(scored ? FUNCTIONS.EPISODE.map((fn) => `${fn}:${scored.id}`) : []),
      "max:ML_STEP:total_env_steps",
      ...differing.slice(0, MOST_DIFFERENCES).map(({ path }) => attributeColumn(path).key),
    ];
    const picked = chooseColumns(menu, offeredColumns(paths, listed, FUNCTIONS), state.column ?? usual);
    const order = ordering(state, [...Object.values(FIELDS), ...picked.columns]);
    const page = state.page ?? 0;
    const request = { ...listing, order_by: order?.text, ...picked.arguments, max_runs: PAGE, skip: page * PAGE };
    siblings.ariaPressed = String(Boolean(state.siblings));

    const draw = (frame) => {
      if (!frame.attrs.total_count) return { content: notice("No run matches", "Loosen the search or the filter.") };
      const names = column(frame, "name");
      const address = (row) => freshLink({ run: names[row], label: current().label });
      const field = (name, label = name) => ({ label, sort: FIELDS[name].key, values: column(frame, name) });
      const filtering = (name) => ({ ...field(name), condition: (value) => equals(`sys/${name}`, value) });
      const nameCell = (row, name) => [
        tickBox(names[row], `Compare ${names[row]}`, (isTicked) => tick(latest.matching, names[row], isTicked)),
        Object.assign(swatch("transparent"), { run: names[row] }),
        h("a", { href: address(row) }, name),
      ];
      const columns = [
        { ...field("name", "run"), cell: nameCell },
        { ...filtering("status"), cell: (_, status) => statusPill(status) },
        filtering("experiment"),
        { ...field("created_at", "started"), cell: (row) => moment(column(frame, "created_at")[row]) },
        ...picked.read(frame),
      ];
      const rows = table(columns, rowNumbers(frame), { order, open: (row) => (location.hash = address(row)) });
      return {
        content: [rows, pager(page, PAGE, frame.attrs.total_count)],
        note: scored && mixingNote(scored, `Where a run has them, ${scored.title} is pooled`),
        exported: { attributes: paths },
      };
    };
    await panel.show({
      title: "Runs",
      depends: [order, state.label, scored?.mixed],
      load: (call) => call("fetch_runs", request),
      draw,
    });
    panel.showTicked();
  };
  return panel;
}
